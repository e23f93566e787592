"""Chooses the stage whose device also holds the draft model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cake_planner.inventory.devices import Device
from cake_planner.layers import LayerRange
from cake_planner.model.shape import ModelShape
from cake_planner.placement.replan import Assignment, moved_layers
from cake_planner.placement.split import WORTH_STAYING, Plan

EXACT_HOSTS = 12
"""Up to this many different devices, each is tried as the draft model's."""


def likely_hosts(devices: Sequence[Device], preferred: Sequence[Device]) -> list[Device]:
    """In a large fleet, only the fastest of `preferred`, and the fastest and largest of all."""
    distinct: dict[object, Device] = {}
    for device in (*preferred, *sorted(devices, key=_fastest_first)):
        distinct.setdefault(device if device in preferred else replace(device, slot=0), device)
    if len(hosts := list(distinct.values())) <= EXACT_HOSTS:
        return hosts
    third, ranked = EXACT_HOSTS // 3, sorted(hosts, key=_fastest_first)
    largest = sorted(ranked, key=lambda device: -device.usable_bytes)
    rankings = sorted(preferred, key=_fastest_first), ranked, largest
    return list(dict.fromkeys(device for ranking in rankings for device in ranking[:third]))


def with_draft(devices: Sequence[Device], host: Device, draft: ModelShape) -> list[Device]:
    return [replace(device, draft=draft) if device == host else device for device in devices]


def beside_each_stage(
    split: Assignment, draft: ModelShape | None
) -> Iterator[list[tuple[Device, LayerRange]]]:
    """The split with the draft model where it is, and then on each device, the fastest first."""
    devices, layers = [replace(d, draft=None) for d, _ in split], [layers for _, layers in split]
    if not draft:
        yield list(zip(devices, layers, strict=True))
        return
    for host, _ in sorted(split, key=lambda s: (not s[0].draft, _fastest_first(s[0]))):
        yield list(zip(with_draft(devices, host, draft), layers, strict=True))


def best_plan(plans: Sequence[Plan], objective: str, previous: Assignment) -> Plan:
    """A replan moves as little as it can. Of equal plans, one wins whose draft is on the last
    stage, which is idle while guesses are needed, and then the one with the larger KV cache."""
    least = min(plan.cost(objective) for plan in plans)
    old_hosts = [device for device, _ in previous if device.draft]

    def rank(plan: Plan) -> tuple[float, ...]:
        moves = moved_layers(plan.assignment, previous), plan.draft_device not in old_hosts
        costs = (round(plan.cost(goal), 9) for goal in (objective, "latency"))
        return *moves, *costs, not plan.stages[-1].device.draft, -plan.kv_blocks

    return min((plan for plan in plans if plan.cost(objective) <= WORTH_STAYING * least), key=rank)


def _fastest_first(device: Device) -> tuple[float, int, float, str, int]:
    return -device.bandwidth, -device.usable_bytes, device.delay, device.node, device.slot

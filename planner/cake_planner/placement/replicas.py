"""Divides the devices among a cluster's replicas, and replans a replica that has a lost node."""

import heapq
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device
from cake_planner.placement.pins import Pins, PipelineRequirements, without
from cake_planner.placement.replan import Assignment
from cake_planner.placement.split import WORTH_MOVING, Plan


def plan_replicas(
    requirements: PipelineRequirements,
    devices: Sequence[Device],
    numbers: range,
    previous: Mapping[int, Assignment],
    pins: Pins,
) -> tuple[dict[int, Plan], str]:
    """Returns the pipelines that fit and why no more do, or raises NoFit if none fits.

    A pipeline in `previous` is kept if it still fits. One with a lost node is replanned around its
    surviving stages, with the help of `replan.py`. The pins apply to the first pipeline, and the
    others avoid the pinned nodes.
    """
    first = numbers[0]
    plans: dict[int, Plan] = {}
    previous = {n: sorted(stages, key=lambda stage: stage[1]) for n, stages in previous.items()}

    def free(but: int | None = None) -> list[Device]:
        taken = [stage for n, plan in plans.items() if n != but for stage in plan.assignment]
        return [d for d in without(devices, taken) if but == first or d.node not in pins]

    def pins_of(number: int) -> Pins:
        return pins if number == first else {}

    for number, stages in previous.items():
        is_on_pinned_node = number != first and any(device.node in pins for device, _ in stages)
        if not is_on_pinned_node and (kept := requirements.keep(stages, pins_of(number))):
            plans[number] = kept
    slowest = max(plans, key=lambda n: (plans[n].cost(requirements.objective), n), default=None)

    if pins and first not in plans:
        plans[first] = requirements.plan(free(first), pins)
    # Pipelines with a lost node are replanned first, so that their other workers keep their
    # weights.
    for number in sorted(previous.keys() - plans.keys()):
        survivors = [s for n in previous if n > number and n not in plans for s in previous[n]]
        with suppress(CakeError):
            plans[number] = requirements.plan(without(free(), survivors), {}, previous[number])

    spare = free()
    missing = list(islice((n for n in numbers if n not in plans), len(spare) + 1))
    fresh, shortage = _plan_new(requirements, spare, len(missing))
    plans |= zip(missing, fresh, strict=False)
    if not plans:
        raise CakeError(shortage, "NoFit")
    if slowest is not None:
        with suppress(CakeError):
            better = requirements.plan(free(slowest), pins_of(slowest))
            if better.cost(requirements.objective) < WORTH_MOVING * plans[slowest].cost(
                requirements.objective
            ):
                plans[slowest] = replace(plans[slowest], better=better)
    return plans, shortage


def plan_drafted_replicas(
    requirements: PipelineRequirements,
    devices: Sequence[Device],
    numbers: range,
    previous: Mapping[int, Assignment],
    pins: Pins,
    is_optional: bool,
) -> tuple[dict[int, Plan], str]:
    """Like `plan_replicas`, but a pipeline goes without the draft model if more can then serve.

    Unless the draft `is_optional`, some pipeline must have it, and it must not cost a running one.
    """
    drafted: dict[int, Plan] = {}
    try:
        drafted, lack = plan_replicas(requirements, devices, numbers, previous, pins)
    except CakeError:
        if not is_optional:
            raise
    if len(drafted) == len(numbers):
        return drafted, ""
    bare = replace(requirements, draft=None)
    plans, shortage = plan_replicas(bare, devices, numbers, previous, pins)
    if len(plans) > len(drafted):
        plans = _with_drafts_that_fit(requirements, devices, numbers[0], previous, pins, plans)
        if is_optional or any(plan.draft_device for plan in plans.values()):
            return plans, shortage
        if len(drafted) < len(previous):
            raise CakeError(
                f"only {len(drafted)} of {len(numbers)} replicas would fit with the draft model; "
                "add devices, lower replicas, or use a smaller draft model or none",
                "NoFit",
            )
    return drafted, lack


def _with_drafts_that_fit(
    requirements: PipelineRequirements,
    devices: Sequence[Device],
    first: int,
    previous: Mapping[int, Assignment],
    pins: Pins,
    bare: Mapping[int, Plan],
) -> dict[int, Plan]:
    """Gives the draft model to each pipeline that has room on its own and the spare devices."""
    plans = dict(bare)
    # The previous devices tell where the draft model was.
    old = {device: device for stages in previous.values() for device, _ in stages}
    for number in sorted(plans):
        own = [(old.get(device, device), layers) for device, layers in plans[number].assignment]
        taken = [stage for n, plan in plans.items() if n != number for stage in plan.assignment]
        own_pins = pins if number == first else {}
        free = [d for d in without(devices, taken) if own_pins or d.node not in pins]
        with suppress(CakeError):
            kept = requirements.keep(own, own_pins)
            plans[number] = kept or requirements.plan(free, own_pins, own)
    return plans


def _plan_new(
    requirements: PipelineRequirements, devices: Sequence[Device], count: int
) -> tuple[list[Plan], str]:
    """Plans greedily, unless an even partition gives more pipelines or throughput."""
    plans, shortage = _plan_greedily(requirements, devices, count)

    @cache
    def planned_evenly(parts: int) -> list[Plan]:
        with suppress(CakeError):
            return [requirements.plan(group, {}) for group in _partition(devices, parts)]
        return []

    fewest = max(len(plans) + (requirements.objective == "latency"), 2)
    if plans and fewest <= count and planned_evenly(fewest):
        more = range(fewest + 1, count + 1)
        even = planned_evenly(
            fewest + bisect_left(more, True, key=lambda parts: not planned_evenly(parts))
        )
        plans = max(plans, even, key=lambda option: (len(option), _rate(option)))
    return plans, shortage if len(plans) < count else ""


def _plan_greedily(
    requirements: PipelineRequirements, devices: Sequence[Device], count: int
) -> tuple[list[Plan], str]:
    plans: list[Plan] = []
    try:
        for _ in range(count):
            plans.append(requirements.plan(devices, {}))
            devices = without(devices, plans[-1].assignment)
    except CakeError as error:
        return plans, str(error)
    return plans, ""


def _partition(devices: Sequence[Device], count: int) -> list[list[Device]]:
    """Partitions the devices, largest first, each into the group with the least memory so far."""
    groups: list[list[Device]] = [[] for _ in range(count)]
    totals = [(0, index) for index in range(count)]
    for device in sorted(devices, key=lambda d: (-d.usable_bytes, d.slot, d.node)):
        total, index = totals[0]
        groups[index].append(device)
        heapq.heapreplace(totals, (total + device.usable_bytes, index))
    return groups


def _rate(plans: Sequence[Plan]) -> float:
    return sum(1 / plan.cost("throughput") for plan in plans)

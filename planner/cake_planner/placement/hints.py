"""Says when another `placement` would make one stream clearly faster, or free a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device
from cake_planner.inventory.ranks import rank_groups
from cake_planner.inventory.resource_slices import cards_of, is_claimed
from cake_planner.model.tensor_parallel import check_divisible
from cake_planner.placement.pins import Pins, PipelineRequirements
from cake_planner.placement.split import Plan

CLEARLY_FASTER = 1.25
"""The all-reduces are not measured, so a smaller gain may not be real."""
_USUAL_RANKS = 2, 4, 8
_SMALL_SHARE = 0.1


def idle_gpu_hints(present: Plan) -> Iterator[str]:
    """For an embedder or a reranker, which does not fill a GPU with its KV cache."""
    stage, device = present.stages[0], present.stages[0].device
    is_whole_gpu = device.kind == "gpu" and not (device.shared or device.share)
    if is_whole_gpu and stage.used_bytes < _SMALL_SHARE * device.memory_bytes:
        yield (
            f"the model needs under a tenth of the GPU that it holds on {device.node}; "
            "placement.cpuOnly: true leaves that GPU to others"
        )


def tensor_parallel_hints(
    requirements: PipelineRequirements, present: Plan, devices: Sequence[Device], pins: Pins
) -> Iterator[str]:
    """`devices` are those of the plan's own nodes that no other pipeline has."""
    if requirements.load.images:  # Ranks serve no images.
        return
    ranks, singles = present.stages[0].device.ranks, list(_ungrouped(devices))
    gpus = [device for device in singles if device.kind != "cpu"]
    options = {n: rank_groups(gpus, n) for n in _USUAL_RANKS} | {1: singles}
    gains = {}
    for count, groups in options.items():
        if groups and count != ranks:
            with suppress(CakeError):
                check_divisible(requirements.shape, requirements.load, count)
                other = replace(requirements, objective="latency").plan(groups, pins)
                gains[count] = present.cost("latency") / other.cost("latency")
    if gains.get(1, 0) > 1:
        yield (
            f"one stream is estimated {gains[1]:.2f} times as fast without "
            "placement.tensorParallel, because the ranks must exchange results in every layer"
        )
    elif (best := max(gains, key=gains.__getitem__, default=0)) and gains[best] >= CLEARLY_FASTER:
        yield (
            f"one stream is estimated {gains[best]:.2f} times as fast with "
            f"placement.tensorParallel: {best}, on the GPUs of the same nodes"
        )


def _ungrouped(devices: Sequence[Device]) -> Iterator[Device]:
    for device in devices:
        single = device.with_ranks(1)
        if device.kind == "cpu":
            yield single
            continue
        is_named = is_claimed(device.resource)
        cards = cards_of(device.resource) if is_named else [device.resource] * device.ranks
        for rank, card in enumerate(cards):
            yield replace(single, resource=card, slot=device.slot * device.ranks + rank)

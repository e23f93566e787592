"""Turns devices into the search's candidates: how many layers each holds, and how fast it is."""

import heapq
import operator
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from cake_planner.inventory.devices import Device
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import Workload
from cake_planner.model.shape import ModelShape
from cake_planner.placement.capacity import least_first_layers
from cake_planner.placement.estimates import all_reduce_seconds, draft_memory, shape_on
from cake_planner.placement.search import SECOND, Candidate, SplitSearch

_SMALL_FLEET = 64
_OFFLOAD_STEP = 256 * memory.MIB


def shortlist_of(devices: Sequence[Device], layer_count: int) -> Sequence[Device]:
    """Shortens a large fleet for the search.

    A device is dropped if enough others to fill any pipeline are at least as fast and as large.
    """
    if len(devices) <= _SMALL_FLEET:
        return devices
    best = best_devices(devices, max(layer_count, _SMALL_FLEET))
    return best + [device for device in devices if device.draft and device not in best]


def best_devices(devices: Sequence[Device], depth: int) -> list[Device]:
    """Drops each device for which `depth` others are at least as fast and as large."""
    neighbours = Counter(device.node for device in devices)
    ranked = sorted(
        devices,
        key=lambda d: (-d.bandwidth, -d.usable_bytes, d.delay, -neighbours[d.node], d.node, d.slot),
    )
    kept, largest = [], [0] * depth
    for device in ranked:
        if heapq.heappushpop(largest, device.usable_bytes) < device.usable_bytes:
            kept.append(device)
    return kept


def search_over(devices: Sequence[Device], layer_count: int, min_stages: int) -> SplitSearch:
    return SplitSearch(layer_count, min_stages, any(device.draft for device in devices))


def fitting_candidates(
    shape: ModelShape,
    workload: Workload,
    devices: Sequence[Device],
    span: LayerRange,
    search: SplitSearch,
) -> list[Candidate]:
    """The candidates with the fewest offloaded experts that hold these layers. Empty if none do."""

    def offloading(most: int) -> list[Candidate]:
        candidates = candidates_of(shape, workload, devices, span, most)
        return candidates if search.any_order(candidates) else []

    if not workload.expert_offload:
        return offloading(0)
    limits = range(
        0, max((d.host_bytes for d in devices), default=0) + _OFFLOAD_STEP, _OFFLOAD_STEP
    )
    least = bisect_left(limits, True, key=lambda most: bool(offloading(most)))
    return offloading(limits[least]) if least < len(limits) else []


def candidates_of(
    shape: ModelShape,
    workload: Workload,
    devices: Sequence[Device],
    span: LayerRange,
    most_offloaded: int = 0,
) -> list[Candidate]:
    """Each GPU may leave `most_offloaded` bytes of experts on its host."""
    converters = {
        ranks: _converter(shape_on(shape, ranks), workload, span, most_offloaded)
        for ranks in {device.ranks for device in devices}
    }
    return [
        converters[device.ranks](
            device, device.usable_bytes - draft_memory(shape, device, workload)
        )
        for device in devices
    ]


def _converter(
    shape: ModelShape, workload: Workload, span: LayerRange, most_offloaded: int
) -> Callable[[Device, int], Candidate]:
    """Returns the function that gives the candidate for a device with so many bytes for layers."""
    count, blocks = len(span), memory.needed_blocks(workload)
    singles = [LayerRange(index, index) for index in span.indices]
    layer = memory.read_bytes(shape, workload, [span]) / count
    head = memory.vocabulary_bytes(shape, workload) if span.last == shape.layer_count - 1 else 0
    sizes = [
        memory.layer_bytes(shape, workload, single.first)
        + memory.kv_cache_bytes(shape, workload, [single], blocks)
        for single in singles
    ]

    def need(*segments: LayerRange) -> int:
        return memory.stage_bytes(shape, workload, segments, blocks)

    overheads = need(singles[0]) - sizes[0], need(), need(singles[-1]) - sizes[-1]
    whole, runs = need(span), _largest_runs(sizes)
    least_first = 1 if span.first else least_first_layers(shape, workload)
    experts, bare_runs = [0], runs
    if most_offloaded:
        experts = [memory.expert_bytes(shape, workload, index) for index in span.indices]
        bare_runs = _largest_runs([*map(operator.sub, sizes, experts)])

    def candidate(device: Device, usable: int) -> Candidate:
        # A layer's experts move together, so the last may be larger than what is lacking.
        offloaded = max(min(most_offloaded, device.host_bytes - max(experts), sum(experts)), 0)
        rooms = (usable - overhead for overhead in overheads)
        as_first, as_middle, as_last = (
            min(bisect_right(runs, room + offloaded), bisect_right(bare_runs, room))
            for room in rooms
        )
        layer_time = layer * SECOND / device.rank_bandwidth + all_reduce_seconds(device) * SECOND
        return Candidate(
            node=device.node,
            memory=usable,
            layer_time=max(round(layer_time), 1),
            head_time=round(head * SECOND / device.rank_bandwidth),
            as_first=as_first * (as_first >= least_first),
            as_middle=as_middle,
            as_last=as_last,
            alone=usable + offloaded >= whole and count >= least_first,
            slot=device.slot,
            delay=round(device.delay * SECOND),
            has_draft=bool(device.draft),
            least_first=least_first,
        )

    return candidate


def _largest_runs(sizes: Sequence[int]) -> list[int]:
    """The most bytes that any 1, 2, 3... adjacent layers take, since the search only counts
    layers."""
    totals = [0, *accumulate(sizes)]
    if len(set(sizes)) == 1:
        return totals[1:]
    return [max(map(operator.sub, totals[length:], totals)) for length in range(1, len(totals))]

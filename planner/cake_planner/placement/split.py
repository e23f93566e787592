"""Splits a model's layers over devices, or says why they do not fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device, bandwidth_of
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import Workload
from cake_planner.model.shape import ModelShape
from cake_planner.placement.candidates import fitting_candidates, search_over, shortlist_of
from cake_planner.placement.capacity import MemoryBudget, least_first_layers, pipeline_kv_blocks
from cake_planner.placement.estimates import (
    all_reduce_seconds,
    draft_memory,
    draft_seconds,
    shape_on,
)
from cake_planner.placement.no_fit import why_no_fit
from cake_planner.placement.replan import (
    Assignment,
    in_old_order,
    moved_layers,
    visits_nodes_once,
    with_replacements,
)
from cake_planner.placement.search import LOCAL_HOP, NETWORK_HOP, SECOND, capacities

WORTH_MOVING = 0.95
"""A fresh plan counts as better if it takes less than this fraction of the kept plan's time."""
WORTH_STAYING = 1.25
"""After a lost node, a replan that moves fewer layers may be this many times as slow as the
best."""
OFFLOAD_SECONDS = 0.0002
"""The assumed time to pass a token to a layer's offloaded experts and back."""


@dataclass(frozen=True)
class StagePlan:
    """The sizes are those of one rank."""

    device: Device
    layers: LayerRange
    weight_bytes: int
    kv_bytes: int
    activation_bytes: int
    seconds: float
    """The stage's estimated time for one token."""
    host_bytes: int = 0
    """The offloaded experts, which are not part of `weight_bytes`."""
    draft_bytes: int = 0
    draft_seconds: float = 0.0
    """The draft model's time for each pass through the pipeline."""
    vision_bytes: int = 0
    """The vision tower's part of `weight_bytes`."""

    @property
    def used_bytes(self) -> int:
        return self.weight_bytes + self.kv_bytes + self.activation_bytes + self.draft_bytes


@dataclass(frozen=True)
class Plan:
    stages: tuple[StagePlan, ...]
    kv_blocks: int
    better: "Plan | None" = None
    """If this plan was kept from before, a fresh plan that is clearly faster, if there is one."""
    workload: Workload | None = None

    @property
    def assignment(self) -> Assignment:
        return [(stage.device, stage.layers) for stage in self.stages]

    @property
    def draft_device(self) -> Device | None:
        return next((stage.device for stage in self.stages if stage.device.draft), None)

    @property
    def token_seconds(self) -> float:
        """The estimated time of one token through every stage and hop."""
        nodes = [stage.device.node for stage in self.stages]
        hops = sum(LOCAL_HOP if here == there else NETWORK_HOP for here, there in pairwise(nodes))
        delays = {stage.device.node: stage.device.delay for stage in self.stages}
        return sum(s.seconds for s in self.stages) + hops / SECOND + 2 * sum(delays.values())

    def cost(self, objective: str) -> float:
        """Under load nothing is drafted, so the draft model's time counts only for latency."""
        if objective == "throughput":
            return max(stage.seconds for stage in self.stages)
        return self.token_seconds + sum(stage.draft_seconds for stage in self.stages)


def plan(
    shape: ModelShape,
    workload: Workload,
    devices: Sequence[Device],
    objective: str = "latency",
    min_stages: int = 1,
    previous: Assignment = (),
) -> Plan:
    """The best split, or `previous` if that still fits.

    If some of its devices are gone, as after a lost node, this replans: of the splits that are
    almost as fast as the best, it takes the one that moves the fewest layers. A device that has
    a draft model always gets layers.
    """
    if objective not in ("latency", "throughput"):
        raise CakeError(f"{objective!r} is not an objective; choose latency or throughput")
    if min_stages < 1:
        raise CakeError(f"a pipeline cannot have {min_stages} stages; ask for 1 or more")
    search = search_over(devices, shape.layer_count, min_stages)
    whole = LayerRange(0, shape.layer_count - 1)
    shortlist = shortlist_of(devices, shape.layer_count)
    if workload.expert_offload:  # A GPU with its host's CPU is faster than a CPU alone.
        gpus = [device for device in shortlist if device.kind != "cpu"]
        shortlist = gpus if fitting_candidates(shape, workload, gpus, whole, search) else shortlist
    if not (candidates := fitting_candidates(shape, workload, shortlist, whole, search)):
        raise CakeError(why_no_fit(shape, workload, devices, min_stages), "NoFit")
    if objective == "throughput":
        candidates = search.least_bottleneck(candidates)
    by_place = {(device.node, device.slot): device for device in devices}
    candidate_of = {by_place[candidate.node, candidate.slot]: candidate for candidate in candidates}
    chosen = [
        by_place[candidate.node, candidate.slot] for candidate in search.least_latency(candidates)
    ]
    present, holds = set(devices) if previous else set(), partial(_holds, shape, workload)
    drafting = {device: device for device in devices if device.draft}
    previous = [(drafting.get(d) or replace(d, draft=None), layers) for d, layers in previous]

    def shared(order: Sequence[Device]) -> Assignment:
        """Divides the layers among the devices in this order. Returns () if they do not fit."""
        line = [candidate_of[device] for device in order]
        if len(line) > 1 and (0 in capacities(line) or sum(capacities(line)) < shape.layer_count):
            return ()
        return _in_runs(order, search.share(line))

    def is_valid(split: Assignment) -> bool:
        here = present >= dict(split).keys() >= drafting.keys()
        return here and len(split) >= min_stages and fits(shape, workload, split)

    def cost(split: Assignment) -> float:
        return size_plan(shape, workload, split).cost(objective)

    best = kept = shared(chosen)
    if is_valid(previous):
        kept = previous
    elif survivors := [stage for stage in previous if stage[0] in present]:
        options = (
            best,
            shared(in_old_order(chosen, survivors, shape.layer_count)),
            with_replacements(survivors, devices, shape.layer_count, holds),
        )
        valid = (split for split in options if is_valid(split) and visits_nodes_once(split))
        quick = (split for split in valid if cost(split) <= WORTH_STAYING * cost(best))
        kept = min(quick, key=lambda split: moved_layers(split, survivors), default=best)
    better = size_plan(shape, workload, best) if cost(best) < WORTH_MOVING * cost(kept) else None
    return replace(size_plan(shape, workload, kept), better=better)


def assign(
    shape: ModelShape,
    workload: Workload,
    devices: Sequence[Device],
    span: LayerRange,
    objective: str,
    min_stages: int,
) -> Assignment:
    """The best split of a part of the model. Empty if that does not fit."""
    search = search_over(devices, len(span), min_stages)
    shortlist = shortlist_of(devices, len(span))
    if not (candidates := fitting_candidates(shape, workload, shortlist, span, search)):
        return ()
    if objective == "throughput":
        candidates = search.least_bottleneck(candidates)
    order = search.least_latency(candidates)
    by_place = {(device.node, device.slot): device for device in devices}
    chosen = [by_place[candidate.node, candidate.slot] for candidate in order]
    return _in_runs(chosen, search.share(order), span.first)


def can_hold(
    shape: ModelShape, workload: Workload, devices: Sequence[Device], min_stages: int
) -> bool:
    """Whether `plan` would find a split. It is much quicker than a refusal with its remedies."""
    count = shape.layer_count
    search, shortlist = search_over(devices, count, min_stages), shortlist_of(devices, count)
    return bool(fitting_candidates(shape, workload, shortlist, LayerRange(0, count - 1), search))


def fits(shape: ModelShape, workload: Workload, split: Assignment) -> bool:
    """Whether the split has each layer once and in order, each device once, and enough memory."""
    starts = [layers.first for _, layers in split]
    ends = [layers.last + 1 for _, layers in split]
    whole = [*starts, shape.layer_count] == [0, *ends] and len(dict(split)) == len(split)
    return whole and all(_holds(shape, workload, *stage) for stage in split)


def size_plan(shape: ModelShape, workload: Workload, assignment: Assignment) -> Plan:
    """The memory and time of a given split. It fits if its `kv_blocks` reach `needed_blocks`."""
    blocks = pipeline_kv_blocks(stage_budget(shape, workload, *stage) for stage in assignment)

    def stage(device: Device, layers: LayerRange) -> StagePlan:
        own = shape_on(shape, device.ranks)
        read = memory.read_bytes(own, workload, [layers])
        # A token reads the whole head, but only one row of the embedding.
        if layers.last == shape.layer_count - 1:
            read += memory.vocabulary_bytes(own, workload)
        offloaded = stage_budget(shape, workload, device, layers).offloaded
        on_host = sum(memory.expert_read_bytes(shape, workload, index) for index in offloaded)
        host_seconds = on_host / bandwidth_of("cpu", "", 0) + len(offloaded) * OFFLOAD_SECONDS
        all_reduces = len(layers) * all_reduce_seconds(device)
        return StagePlan(
            device,
            layers,
            memory.weight_bytes(own, workload, [layers]) - sum(offloaded.values()),
            memory.kv_cache_bytes(own, workload, [layers], blocks),
            memory.activation_bytes(own, workload, [layers]),
            (read - on_host) / device.rank_bandwidth + host_seconds + all_reduces,
            sum(offloaded.values()),
            draft_memory(shape, device, workload),
            draft_seconds(shape, device, workload),
            memory.vision_bytes(own, workload) * (layers.first == 0),
        )

    return Plan(tuple(stage(*pair) for pair in assignment), blocks, workload=workload)


def in_slot_order(shape: ModelShape, workload: Workload, best: Plan) -> Plan:
    """Gives devices of one product their stages in the order of their slots, if that costs nothing.

    `plan` orders them by usable memory. Where that is measured, it varies from run to run, and a
    restart would then move the weights.
    """
    unused = sorted((stage.device for stage in best.stages), key=lambda device: device.slot)
    assignment = []
    for stage in best.stages:
        unused.remove(device := next(d for d in unused if d.product == stage.device.product))
        assignment.append((device, stage.layers))
    ordered = size_plan(shape, workload, assignment)
    as_good = ordered.kv_blocks >= best.kv_blocks and ordered.token_seconds <= best.token_seconds
    return ordered if as_good else best


def stage_budget(
    shape: ModelShape, workload: Workload, device: Device, layers: LayerRange
) -> MemoryBudget:
    fills_memory = bool(shape.caches) and not shape.pooling
    exclusive = fills_memory and device.kind == "gpu" and not device.shared
    own, draft = shape_on(shape, device.ranks), partial(draft_memory, shape, device)
    return MemoryBudget(
        own, workload, device.usable_bytes, [[layers]], exclusive, device.host_bytes, draft
    )


def _holds(shape: ModelShape, workload: Workload, device: Device, layers: LayerRange) -> bool:
    is_long_enough = layers.first > 0 or len(layers) >= least_first_layers(shape, workload)
    return is_long_enough and stage_budget(shape, workload, device, layers).fits


def _in_runs(order: Sequence[Device], counts: Sequence[int], first: int = 0) -> Assignment:
    bounds = pairwise(accumulate(counts, initial=first))
    return [(d, LayerRange(a, b - 1)) for d, (a, b) in zip(order, bounds, strict=True)]

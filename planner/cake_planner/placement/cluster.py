"""Plans and replans a CakeCluster on a list of Nodes, for the operator and the kubectl plugin."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from statistics import median_low
from typing import Any

import msgspec

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device, MemoryCeiling, SkippedNode
from cake_planner.inventory.gpus import holder_names
from cake_planner.inventory.nodes import Fleet, NodeInventory, read_inventory
from cake_planner.inventory.occupancy import NOTHING_HELD, GpuOccupancy
from cake_planner.inventory.profiles import Profile
from cake_planner.layers import LayerRange
from cake_planner.model.draft import draft_workload
from cake_planner.model.memory import Workload, workload
from cake_planner.model.shape import ModelShape
from cake_planner.model.tensor_parallel import check_divisible
from cake_planner.placement.cluster_context import Splits, choose_context, keep_context
from cake_planner.placement.hints import idle_gpu_hints, tensor_parallel_hints
from cake_planner.placement.pins import PipelineRequirements, read_pins, without
from cake_planner.placement.replicas import plan_drafted_replicas, plan_replicas
from cake_planner.placement.running import with_running
from cake_planner.placement.split import Plan, StagePlan
from cake_planner.placement.vision_tower import tower_notes, with_tower
from cake_planner.schema.names import worker_name
from cake_planner.schema.quantity import parse_quantity
from cake_planner.schema.spec import ClusterSpec, PlacementSpec
from cake_planner.schema.status import StageStatus, read_stages

_TURN_ON_DISCOVERY = (
    "no node has NVIDIA's GPU labels, because GPU feature discovery is off by default; turn it on "
    "with `--set gfd.enabled=true` on the nvidia-device-plugin Helm chart, or install NVIDIA's GPU "
    "Operator, or give each node's card memory in placement.nodes"
)
_MOST_DOUBTS_NOTED = 3
WITHOUT_DRAFT = "has no room for the draft model, and serves without it until there is"


class NoFit(CakeError):
    """No plan exists. `skipped` is the JSON form of `status.skipped`."""

    def __init__(self, message: str, reason: str, skipped: Sequence[SkippedNode]) -> None:
        super().__init__(message, reason)
        self.skipped = _skipped_status(skipped)
        self.inventory: Mapping[str, NodeInventory] = {}


@dataclass(frozen=True)
class PipelinePlan:
    plan: Plan
    workers: dict[str, StagePlan]
    """The stages by the name of their StatefulSet, in layer order."""


@dataclass(frozen=True)
class ClusterPlan:
    workload: Workload
    pipelines: dict[int, PipelinePlan]
    """The pipelines by number. One that does not fit is absent, so the numbers may have gaps."""
    skipped: list[dict[str, str]]
    """The JSON form of `status.skipped`."""
    notes: list[str]
    stale_stages: Sequence[StageStatus] = ()
    """The old stages of pipelines that could not be replanned, and whose devices nobody took."""
    inventory: Mapping[str, NodeInventory] = field(default_factory=dict, compare=False, repr=False)
    """What was read from each node, for `plan_cluster`'s `known`."""
    missing_drafts: int = 0
    """How many pipelines have no room for the spec's draft model."""
    hints: Sequence[str] = ()
    """Settings that would be better. They are shown after the notes."""
    missing_towers: int = 0
    """How many pipelines have no room for the model's vision tower."""

    @property
    def extent(self) -> tuple[int, int]:
        """It is greater for more pipelines, and then for fewer that lack their draft model."""
        return len(self.pipelines), -self.missing_drafts

    @property
    def workers(self) -> dict[str, StagePlan]:
        """The workers of all pipelines."""
        return {n: s for pipeline in self.pipelines.values() for n, s in pipeline.workers.items()}

    @property
    def stage_statuses(self) -> list[StageStatus]:
        """The value of `status.stages` before any worker is ready."""
        return [
            StageStatus(
                name=name,
                pipeline=number,
                node=stage.device.node,
                product=stage.device.product,
                resource=stage.device.resource,
                layers=str(stage.layers),
                memory_bytes=stage.device.memory_bytes,
                used_bytes=stage.used_bytes,
                shared=stage.device.shared,
                host_bytes=stage.host_bytes,
                tensor_parallel=stage.device.ranks * (stage.device.ranks > 1),
                draft_bytes=stage.draft_bytes,
                vision_bytes=stage.vision_bytes,
            )
            for number, pipeline in self.pipelines.items()
            for name, stage in pipeline.workers.items()
        ]

    @property
    def stages(self) -> list[dict[str, Any]]:
        """The JSON form of `stage_statuses`, which `kubectl cake plan -o json` prints."""
        return [msgspec.to_builtins(stage) for stage in self.stage_statuses]


def plan_cluster(
    spec: ClusterSpec,
    shape: ModelShape,
    nodes: Iterable[Mapping[str, Any]],
    previous: Sequence[StageStatus | Mapping[str, Any]] = (),
    *,
    name: str,
    held: GpuOccupancy = NOTHING_HELD,
    ceilings: Mapping[str, MemoryCeiling] = {},
    profiles: Mapping[str, Profile | None] = {},
    pipeline: int = 0,
    serving: Collection[str] = (),
    known: Mapping[str, NodeInventory] = {},
    context: int = 0,
    draft: ModelShape | None = None,
    draft_is_optional: bool = False,
    delays: Mapping[str, float] = {},
    adapter_weights: int = 0,
) -> ClusterPlan:
    """Plans as many of `spec.replicas` pipelines as fit, numbered from `pipeline`.

    `previous` is `status.stages`, typed or as JSON. With it this is a replan: stages stay where
    they can, and `replicas.plan_replicas` moves the layers of a lost node. Without it the plan is
    made from scratch. The stages named in `serving` keep their devices on nodes that are skipped.
    `known` stands for further nodes, which have not changed since an earlier plan read them.
    `context` is the one that an earlier plan chose, because the spec sets none.
    `draft` is the shape of `spec.draft`, and `delays` are the measured ones, by node.
    `adapter_weights` is the `Workload.adapter_weights` of `spec.adapters`.
    """
    model = spec.model
    settings = model.dtype, model.quantization, model.kv_cache_dtype or "auto"
    load = workload(
        shape, spec.context, spec.concurrency, *settings, None, spec.placement.expert_offload
    )
    load = replace(load, adapter_weights=adapter_weights)
    check_divisible(shape, load, spec.placement.ranks)
    if draft:
        draft_workload(draft, shape, load)  # This refuses a pair that cannot work.
    if not spec.replicas:
        return ClusterPlan(load, {}, [], [])
    placement, numbers = spec.placement, range(pipeline, pipeline + spec.replicas)
    # A stage with other ranks cannot stay, because its GPUs may be part of a new device.
    old_stages = [s for s in read_stages(previous, pipeline) if s.ranks == placement.ranks]
    running: dict[str, list[StageStatus]] = defaultdict(list)
    for stage in old_stages or held.own_plan:
        running[stage.node].append(stage)

    def stage_on(device: Device) -> StageStatus | None:
        for stage in running.get(device.node, ()):
            if stage.pipeline in numbers and stage.name == _name(name, stage.pipeline, device):
                return stage
        return None

    limit = spec.worker.resources.get("limits", {}).get("memory", 0)
    limit = parse_quantity(limit, "worker.resources.limits.memory")
    default_image = not spec.worker.image
    inventory = {
        **known,
        **read_inventory(
            nodes,
            placement,
            limit,
            held,
            ceilings,
            lambda d: bool(stage_on(d)),
            profiles,
            default_image,
            shape.has_experts,
            {stage.resource for stages in running.values() for stage in stages},
        ),
    }
    fleet = with_running(Fleet.of(inventory), name, (s for s in old_stages if s.name in serving))
    fleet = _with_delays(fleet, delays)
    goals = placement.objective, placement.min_stages
    requirements = PipelineRequirements(shape, load, *goals, draft)

    def split_for(devices: Sequence[Device], load: Workload) -> Splits:
        before: dict[int, list[tuple[Device, LayerRange]]] = defaultdict(list)
        for device in devices if previous else ():
            if (old := stage_on(device)) and old.layers:
                as_it_was = replace(device, draft=draft if old.draft_bytes else None)
                before[old.pipeline].append((as_it_was, LayerRange.parse(old.layers)))
        try:
            needs, pins = replace(requirements, load=load), read_pins(placement, shape, fleet)
            if draft:
                return plan_drafted_replicas(
                    needs, devices, numbers, before, pins, draft_is_optional
                )
            return plan_replicas(needs, devices, numbers, before, pins)
        except CakeError as error:
            if error.reason != "NoFit":
                raise
            return {}, str(error)

    def with_any_context(devices: Sequence[Device], load: Workload) -> Splits:
        if spec.context or not shape.caches:
            return split_for(devices, load)
        if context:
            return keep_context(split_for, devices, load, min(context, shape.max_context))
        return choose_context(split_for, devices, load, shape, bool(previous))

    def unmoved(plans: Iterable[Plan]) -> tuple[int, int]:
        pairs = [[(stage_on(s.device) or StageStatus(), s) for s in plan.stages] for plan in plans]
        return (
            sum(all(old.layers == str(new.layers) for old, new in own) for own in pairs),
            sum(any(old.draft_bytes and new.draft_bytes for old, new in own) for own in pairs),
        )

    takes_images = bool(shape.vision) and spec.wants_images

    def split_over(devices: Sequence[Device]) -> Splits:
        split = partial(with_any_context, devices)
        if not takes_images:
            return split(load)
        return with_tower(split, shape, load, unmoved if previous else None, bool(context))

    def unless_relied_on(device: Device) -> Device:
        """A card may have been rebuilt with more memory, so a stage that uses that stays."""
        smaller = device.doubted()
        old = stage_on(device) if previous and smaller is not device else None
        return device if old and old.used_bytes > smaller.usable_bytes else smaller

    doubted = tuple(map(unless_relied_on, fleet.devices))
    plans, shortage = split_over(doubted)
    if shortage and doubted != fleet.devices:
        plans, shortage = max((plans, shortage), split_over(fleet.devices), key=lambda o: len(o[0]))
    if not plans:
        refusal = no_fit(shortage, fleet, placement)
        refusal.inventory = inventory
        raise refusal
    pipelines = {
        number: PipelinePlan(split, {_name(name, number, s.device): s for s in split.stages})
        for number, split in sorted(plans.items())
    }
    load = plans[min(plans)].workload or load
    notes = [*_notes(plans.values(), placement, fleet), *shape.notes]
    undrafted = [n for n, each in pipelines.items() if draft and not each.plan.draft_device]
    notes += [f"pipeline {number} {WITHOUT_DRAFT}" for number in undrafted]
    towerless = list(tower_notes(shape, load, plans)) if takes_images else []
    notes += towerless
    hints: list[str] = []
    if shape.pooling:
        hints += idle_gpu_hints(plans[min(plans)])
    elif placement.objective == "latency" or placement.ranks > 1:
        first, *others = (each.plan for each in pipelines.values())
        nodes_used = {stage.device.node for stage in first.stages}
        near = [device for device in doubted if device.node in nodes_used]
        near = without(near, [stage for other in others for stage in other.assignment])
        pins = read_pins(placement, shape, fleet) if pipeline in plans else {}
        hints += tensor_parallel_hints(replace(requirements, load=load), first, near, pins)
    if shortage:
        shortage += _held_by(fleet, shortage)
        notes.insert(
            0, f"only {len(plans)} of {spec.replicas} replicas fit; for the next, {shortage}"
        )
    taken = (stage_on(stage.device) for split in plans.values() for stage in split.stages)
    gone = plans.keys() | {stage.pipeline for stage in taken if stage}
    stale = [s for s in old_stages if s.pipeline in numbers and s.pipeline not in gone]
    skipped = _skipped_status(fleet.skipped)
    rest = inventory, len(undrafted), hints, len(towerless)
    return ClusterPlan(load, pipelines, skipped, notes, stale, *rest)


def no_fit(problem: str, fleet: Fleet, placement: PlacementSpec) -> NoFit:
    """Builds the error for too few devices, and adds why the other nodes were skipped."""
    if not fleet.labelled and not (placement.allow_cpu or placement.cpu_only):
        message = f"{_TURN_ON_DISCOVERY}; to run without GPUs, set placement.allowCPU"
        return NoFit(message, "NoGPULabels", fleet.skipped)
    if fleet.skipped:
        missed, others = fleet.skipped[0], len(fleet.skipped) - 1
        problem += f"; skipped {missed.node} ({missed.reason})"
        problem += f" and {others} more" * bool(others)
    problem += _held_by(fleet, problem)
    if not (fleet.labelled or placement.cpu_only):
        problem += f"; {_TURN_ON_DISCOVERY}"
    return NoFit(problem, "NoFit", fleet.skipped)


def _with_delays(fleet: Fleet, delays: Mapping[str, float]) -> Fleet:
    """A node that has not been measured is taken to be like most of the others."""
    if not any(delays.values()):
        return fleet
    usual = median_low(delays.values())
    devices = (replace(d, delay=delays.get(d.node, usual)) for d in fleet.devices)
    return replace(fleet, devices=tuple(devices))


def _held_by(fleet: Fleet, message: str) -> str:
    """Names the holders of GPUs that the message does not name yet."""
    named = set(re.findall(r"\w+ [\w.-]+/[\w.-]+", message))
    holders = [hold for hold in fleet.holders if hold.holder not in named]
    return f"; GPUs are held by {holder_names(holders)}" if holders else ""


def _name(cluster: str, pipeline: int, device: Device) -> str:
    return worker_name(cluster, pipeline, device.node, device.slot)


def _notes(plans: Collection[Plan], placement: PlacementSpec, fleet: Fleet) -> Iterator[str]:
    for split in plans:
        if split.better:
            gain = split.cost(placement.objective) / split.better.cost(placement.objective)
            yield (
                f"this plan still fits and stays, but a fresh one is estimated {gain:.2f} times as "
                "fast; `kubectl cake replan` plans afresh"
            )
    used = {stage.device.node for split in plans for stage in split.stages}
    doubted = dict.fromkeys(device.node for device in fleet.devices if device.plausible_bytes)
    used.update(islice(doubted, _MOST_DOUBTS_NOTED))  # The doubt may be why a node is not used.
    yield from dict.fromkeys(f"{node}: {text}" for node, text in fleet.warnings if node in used)
    if unknown := sorted(placement.nodes.keys() - fleet.names):
        yield f"placement.nodes names {', '.join(unknown)}, but the cluster has no such node"


def _skipped_status(skipped: Sequence[SkippedNode]) -> list[dict[str, str]]:
    return [{"node": entry.node, "reason": entry.reason} for entry in skipped]

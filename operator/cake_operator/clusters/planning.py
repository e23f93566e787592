"""Caches a cluster's plan, and revises it from the nodes that have changed.

Every change of a pod or a node causes a reconcile pass, and a full plan reads every node.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from cake_operator.kube.kinds import Object, name_of
from cake_planner.inventory.devices import MemoryCeiling, bandwidth_of
from cake_planner.inventory.gpus import device_kind
from cake_planner.inventory.nodes import NodeInventory, read_fleet
from cake_planner.inventory.occupancy import GpuOccupancy
from cake_planner.inventory.profiles import Profile
from cake_planner.model.shape import ModelShape
from cake_planner.placement.candidates import shortlist_of
from cake_planner.placement.cluster import ClusterPlan, NoFit, plan_cluster
from cake_planner.schema.spec import ClusterSpec
from cake_planner.schema.status import AdapterStatus, StageStatus

CACHED_SETTINGS = 2
"""A rollout plans for two numbers of replicas in one pass."""


@dataclass(frozen=True)
class PlanInputs:
    name: str
    spec: ClusterSpec
    shape: ModelShape
    ceilings: Mapping[str, MemoryCeiling]
    nodes: Sequence[Object]
    previous_stages: Sequence[StageStatus]
    held: GpuOccupancy
    profiles: Mapping[str, Profile | None] = field(default_factory=dict)
    serving: frozenset[str] = frozenset()
    """The stages that keep their devices, although the planner skips their nodes."""
    context: int = 0
    """The context that an earlier plan chose."""
    draft: ModelShape | None = None
    draft_is_optional: bool = False
    """Whether the cluster serves even if no pipeline has room for the draft model."""
    delays: Mapping[str, float] = field(default_factory=dict)
    adapters: Sequence[AdapterStatus] = ()
    adapter_weights: int = 0

    @property
    def setting(self) -> object:
        """The inputs whose change calls for reading every node again."""
        draft = self.draft and (self.draft, self.draft_is_optional)
        delays = self.delays if any(self.delays.values()) else None
        sizes = self.context, self.adapter_weights
        return self.spec, self.shape, self.ceilings, self.profiles, sizes, draft, delays


Planner = Callable[[PlanInputs], ClusterPlan]


def plan(inputs: PlanInputs, known: Mapping[str, NodeInventory] = {}) -> ClusterPlan:
    return plan_cluster(
        inputs.spec,
        inputs.shape,
        inputs.nodes,
        inputs.previous_stages,
        name=inputs.name,
        held=inputs.held,
        ceilings=inputs.ceilings,
        profiles=inputs.profiles,
        serving=inputs.serving,
        known=known,
        context=inputs.context,
        draft=inputs.draft,
        draft_is_optional=inputs.draft_is_optional,
        delays=inputs.delays,
        adapter_weights=inputs.adapter_weights,
    )


def could_speed_up(node: Object, spec: ClusterSpec, stages: Sequence[StageStatus]) -> bool:
    """Whether the node has a device with which these stages might be clearly faster.

    For latency, one that is neither faster nor larger than any of theirs is of no use.
    """
    devices = read_fleet([node], spec.placement, default_image=not spec.worker.image).devices
    if spec.placement.objective == "throughput":
        return bool(devices)
    return any(
        device.memory_bytes > stage.memory_bytes or device.bandwidth > _bandwidth(stage)
        for device in devices
        for stage in stages
    )


def _bandwidth(stage: StageStatus) -> float:
    kind = device_kind(stage.product) if stage.resource else "cpu"
    return bandwidth_of(kind, stage.product, stage.memory_bytes)


class CachedPlanner:
    """The planner of one cluster. It replans only if the last result may no longer hold."""

    def __init__(self) -> None:
        self._recent: list[tuple[PlanInputs, ClusterPlan | NoFit]] = []

    def __call__(self, inputs: PlanInputs) -> ClusterPlan:
        last = next((each for each in self._recent if each[0].setting == inputs.setting), None)
        others = [each for each in self._recent if each is not last]
        if last is None or not _is_still_valid(*last, inputs):
            result = (last and _revised(*last, inputs)) or _attempt(inputs)
            if isinstance(result, ClusterPlan) and _is_complete(result, inputs):
                result = replace(result, inventory=_worth_keeping(result, inputs))
            last = inputs, result
        self._recent = [last, *others][:CACHED_SETTINGS]
        if isinstance(result := last[1], NoFit):
            raise result.with_traceback(None)
        return result


def _attempt(inputs: PlanInputs, known: Mapping[str, NodeInventory] = {}) -> ClusterPlan | NoFit:
    try:
        return plan(inputs, known)
    except NoFit as shortage:
        return shortage


def _is_still_valid(old: PlanInputs, result: ClusterPlan | NoFit, new: PlanInputs) -> bool:
    if (old.nodes, old.serving) != (new.nodes, new.serving):
        return False
    is_running = _is_running(result, new)
    if is_running and _is_complete(result, new):
        # A complete plan is affected only by the GPUs that others take or free on its own nodes.
        nodes = {stage.node for stage in new.previous_stages}
        return _held_by_others(old.held, nodes) == _held_by_others(new.held, nodes)
    is_asked_again = _split(old.previous_stages) == _split(new.previous_stages)
    return (is_running or is_asked_again) and old.held == new.held


def _revised(
    old: PlanInputs, result: ClusterPlan | NoFit, new: PlanInputs
) -> ClusterPlan | NoFit | None:
    """Plans again, reading only the nodes that changed. Returns None if all must be read."""
    is_complete = _is_complete(result, new)
    if is_complete and not _is_running(result, new):
        return None
    before, after = ({id(node): node for node in each.nodes} for each in (old, new))
    stale = {name_of(before.get(key) or after[key]) for key in before.keys() ^ after.keys()}
    for inputs in old, new:
        stale.update(stage.node for stage in (*inputs.previous_stages, *inputs.held.own_plan))
    stale |= new.spec.placement.nodes.keys()
    known = {name: node for name, node in result.inventory.items() if name not in stale}
    for place in old.held.queues.keys() | new.held.queues.keys():
        was, now = old.held.queues.get(place), new.held.queues.get(place, ())
        if was != (now or None):
            node = known.pop(place[0], None)
            # Listing each node that others fill would rewrite the status of every running cluster.
            gpus = sum(device.ranks for device in node.devices) if node else 0
            is_filled = not was and sum(h.units for h in now) >= gpus
            if not (is_complete and is_filled):
                stale.add(place[0])
    changed = [node for node in new.nodes if name_of(node) in stale]
    revised = _attempt(replace(new, nodes=changed), known)
    # The inventory of a complete plan lacks most idle nodes, so it can only confirm that plan.
    is_confirmed = _is_running(revised, new) and _is_complete(revised, new)
    if isinstance(revised, ClusterPlan) and isinstance(result, ClusterPlan):
        is_confirmed &= revised.workload == result.workload
    return revised if is_confirmed or not is_complete else None


def _worth_keeping(result: ClusterPlan, inputs: PlanInputs) -> dict[str, NodeInventory]:
    """Drops the idle nodes that no faster plan would use, and that no note is about."""
    own = {stage.device.node for stage in result.workers.values()}
    devices = [
        d for name, node in result.inventory.items() if name not in own for d in node.devices
    ]
    best = shortlist_of([device.doubted() for device in devices], inputs.shape.layer_count)
    wanted = {d.node for d in best} | {d.node for d in devices if d.plausible_bytes}
    return {name: node for name, node in result.inventory.items() if node.skipped or name in wanted}


def _is_complete(result: ClusterPlan | NoFit, inputs: PlanInputs) -> bool:
    return isinstance(result, ClusterPlan) and result.extent == (inputs.spec.replicas, 0)


def _is_running(result: ClusterPlan | NoFit, inputs: PlanInputs) -> bool:
    """Whether the result has the stages that the inputs give as the previous ones."""
    previous = [stage for stage in inputs.previous_stages if stage.pipeline < inputs.spec.replicas]
    return isinstance(result, ClusterPlan) and _split(previous) == _split(
        [*result.stage_statuses, *result.stale_stages]
    )


def _split(stages: Sequence[StageStatus]) -> set[tuple[str, str, bool]]:
    return {(stage.name, stage.layers, bool(stage.draft_bytes)) for stage in stages}


def _held_by_others(held: GpuOccupancy, nodes: Collection[str]) -> object:
    queues = ((place, queue) for place, queue in held.queues.items() if place[0] in nodes)
    return {place: holds for place, queue in queues if (holds := [h for h in queue if not h.ours])}

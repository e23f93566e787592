"""Orders the steps from what runs to what is planned, so that something serves throughout. Pure.

- A change that restarts pods goes to one pipeline at a time, and stops at one that does not serve
  again. That pipeline first leaves the Service and finishes its requests, if another can serve.
- A new split restarts nothing. Its new workers start, then the master gets the topology, and the
  old workers go when the master has switched.
- A pipeline that is no longer planned goes last.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.live import LivePipeline, is_over_quota
from cake_operator.clusters.observed import Observed
from cake_operator.kube.drift import template_digest
from cake_operator.kube.kinds import CONFIG_MAP, STATEFUL_SET, Object, name_of
from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import gpu_requests
from cake_planner.schema.names import master_name, topology_name
from cake_planner.schema.status import DrainingStatus

SETTLE_SECONDS = 5.0
"""Covers the time for a change of the Service to reach every node, and for the next poll."""

Wanted = Mapping[int, Sequence[Object]]
"""The objects of each planned pipeline."""
Live = Mapping[int, LivePipeline]


@dataclass(frozen=True)
class RolloutStep:
    objects: list[Object] = field(default_factory=list)
    """The wanted objects whose turn has come."""
    kept: set[str] = field(default_factory=set)
    """The names of the other objects that must stay for now."""
    leaving: set[int] = field(default_factory=set)
    """The pipelines that stay for now, although they are not planned."""
    draining: list[DrainingStatus] = field(default_factory=list)
    waiting: CakeError | None = None
    """Set while some pipeline still runs an earlier spec."""


def replaced(wanted: Wanted, observed: Observed) -> dict[str, int]:
    """The workloads, with their pipelines, whose pods the wanted objects would replace."""
    return {
        name_of(item): number
        for number, objects in wanted.items()
        for item in objects
        if (live := observed.owned.get((item["kind"], name_of(item))))
        and template_digest(live) != template_digest(item)
    }


def next_step(
    cluster: CakeCluster,
    wanted: Wanted,
    unplanned: Collection[int],
    live: Live,
    observed: Observed,
    stale: Collection[int] = (),
) -> RolloutStep:
    """`unplanned` are pipelines without a place in the plan, whose devices it does not need.

    `stale` are those that stay as they are, because they cannot be replanned.
    """
    restarts = set(replaced(wanted, observed).values())
    planned = {name_of(item) for objects in wanted.values() for item in objects}
    unfinished = restarts | {n for n in wanted if not (live[n].route and live[n].route <= planned)}
    leaving = {number for number in unplanned if live[number].route}
    replicas = cluster.parsed_spec.replicas
    # A second pipeline that has lost its node has not shown that the change works.
    is_untried = any(n >= replicas and not live[n].has_served for n in stale)
    turn = set() if is_untried else _next_to_restart(restarts, wanted, live, replicas)
    draining, drained = _drain(cluster, turn if unfinished else leaving, live, observed.now)

    # Only the first unfinished pipeline takes GPUs from others, or two might stop each other.
    first = min(unfinished - (restarts - turn), default=None)
    shrinking = _shrinking(wanted, live)
    in_the_way = {} if first is None else _in_the_way(first, planned, shrinking, live)
    held = (restarts | leaving) - drained - set(in_the_way.values())

    objects: list[Object] = []
    kept: set[str] = set()
    for number in held:
        own = master_name(cluster.name, number), topology_name(cluster.name, number)
        kept |= {*own, *live[number].workers}
    for number in sorted(wanted.keys() - held):
        pipeline = live[number]
        route = set() if number in restarts else pipeline.route
        kept |= route - in_the_way.keys()
        names = (name_of(item) for item in wanted[number] if item["kind"] == STATEFUL_SET.name)
        if route and not all(n in pipeline.workers and pipeline.workers[n].ready for n in names):
            kept.add(topology_name(cluster.name, number))
            objects += [item for item in wanted[number] if item["kind"] != CONFIG_MAP.name]
        else:
            objects += wanted[number]
    waiting = _waiting(restarts & held, turn, replicas)
    return RolloutStep(objects, kept, leaving & held, draining, waiting)


def _next_to_restart(restarts: set[int], wanted: Wanted, live: Live, replicas: int) -> set[int]:
    if any(live[number].is_unknown for number in wanted):
        return set()
    if restarts == wanted.keys() and not any(live[number].has_served for number in wanted):
        return restarts
    down = {
        n for n in wanted if not live[n].route and not (n >= replicas and _lacks_quota(live[n]))
    }
    if down <= restarts:
        return set(sorted(down or restarts)[:1])
    # The change has not worked yet. Only a pipeline that cannot recover without it takes it too.
    return {n for n in down & restarts if live[n].workers.keys() - set(map(name_of, wanted[n]))}


def _lacks_quota(pipeline: LivePipeline) -> bool:
    """A pod that cannot be scheduled does not count, because the change itself may be the cause."""
    workloads = (pipeline.master, *(worker.workload for worker in pipeline.workers.values()))
    return any(map(is_over_quota, workloads))


def _shrinking(wanted: Wanted, live: Live) -> set[str]:
    """The planned workers whose next pod has fewer ranks."""
    return {
        name_of(item)
        for number, objects in wanted.items()
        for item in objects
        if item["kind"] == STATEFUL_SET.name and (worker := live[number].workers.get(name_of(item)))
        if gpu_requests(worker.workload.pod or {}) - gpu_requests(item["spec"]["template"])
    }


def _in_the_way(number: int, planned: set[str], shrinking: set[str], live: Live) -> dict[str, int]:
    """The old workers, with their pipelines, that hold a node or a quota that this one needs."""
    new = [worker for name, worker in live[number].workers.items() if name in planned]
    full = {worker.node for worker in new if worker.is_unschedulable}
    needs_quota = any(is_over_quota(worker.workload) for worker in new)
    return {
        name: other
        for other, pipeline in live.items()
        for name, worker in pipeline.workers.items()
        if name not in planned or name in shrinking
        if worker.node in full or (needs_quota and other == number)
    }


def _drain(
    cluster: CakeCluster, stopping: set[int], live: Live, now: datetime
) -> tuple[list[DrainingStatus], set[int]]:
    """Returns the pipelines to keep out of the Service, and those of `stopping` that may stop."""
    since = {entry.pipeline: entry.since for entry in cluster.parsed_status.draining}
    # One that has been stopped stays out until it serves again.
    out = {n: at for n, at in since.items() if live[n].master and not live[n].route}
    has_other = any(pipeline.route for n, pipeline in live.items() if n not in stopping)
    timeout, drained = cluster.parsed_spec.rollout.drain_timeout_seconds, set(stopping)
    for number in stopping:
        if has_other and live[number].route:
            out[number] = since.get(number, now.isoformat(timespec="milliseconds"))
            waited = (now - datetime.fromisoformat(out[number])).total_seconds()
            if waited < (min(SETTLE_SECONDS, timeout) if live[number].is_idle else timeout):
                drained.remove(number)
    return [DrainingStatus(*entry) for entry in sorted(out.items())], drained


def _waiting(held: set[int], turn: set[int], replicas: int) -> CakeError | None:
    if finishing := held & turn:
        return CakeError(f"pipeline {min(finishing)} is finishing its requests", "Updating")
    if not held:
        return None
    which = f"pipeline {min(held)} keeps" if len(held) == 1 else f"{len(held)} pipelines keep"
    way_out = "; rollout.surge: false replaces it in place" * (replicas == 1)
    return CakeError(f"{which} the previous spec until the others serve{way_out}", "Updating")

"""Finds the holders whose GPUs a cluster needs for its waiting requests. Pure."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from cake_operator.clusters import planning
from cake_operator.clusters.planning import PlanInputs, Planner
from cake_planner.placement.cluster import ClusterPlan, NoFit
from cake_planner.schema.spec import KIND
from cake_planner.schema.status import StageStatus


@dataclass(frozen=True)
class Preemption:
    holders: list[str]
    """Holders without which the cluster fits. It needs the GPUs of every one."""
    nominated: list[StageStatus]
    """If all of them may give way, the stages to reserve meanwhile. If not, none is asked to."""


def find(inputs: PlanInputs, idle: Sequence[str], planner: Planner) -> Preemption | None:
    """`idle` are the clusters that may give way, longest idle first.

    Returns None if the cluster needs nobody's GPUs, or if nobody's would be enough.
    """

    @cache
    def without(*holders: str) -> ClusterPlan | None:
        try:
            if not holders:
                return planner(inputs)
            return planning.plan(replace(inputs, held=inputs.held.without(holders)))
        except NoFit:
            return None

    present = without()
    is_whole = present and not (present.missing_drafts or present.missing_towers)
    if present and is_whole and present.workload.context >= inputs.context:
        return None
    # Clients rely on the context that they had, so it shrinks only if the idle cannot help.
    # The same goes for the draft model and the vision tower.
    best = without(*idle)
    context = min(inputs.context, best.workload.context) if best else 0
    missing_drafts = best.missing_drafts if best else inputs.spec.replicas
    missing_towers = best.missing_towers if best else inputs.spec.replicas

    def fit(holders: Sequence[str]) -> ClusterPlan | None:
        plan = without(*holders)
        is_enough = (
            plan
            and plan.workload.context >= context
            and plan.missing_drafts <= missing_drafts
            and plan.missing_towers <= missing_towers
        )
        return plan if is_enough else None

    others = {h.holder for queue in inputs.held.queues.values() for h in queue if not h.ours}
    busy = sorted(others.difference(idle), key=lambda name: (not name.startswith(KIND), name))
    order = list(idle) if best else [*idle, *busy]
    if fit([]) or not fit(order):
        return None
    needed = order[: bisect_left(range(len(order)), True, key=lambda n: bool(fit(order[:n])))]
    # Those on other nodes are spared in one step, since each trial plans the whole fleet.
    nodes = {stage.node for stage in _stages(fit(needed))}
    there = {h.holder for (n, _), queue in inputs.held.queues.items() if n in nodes for h in queue}
    for spared in ({*needed} - there, *({holder} for holder in reversed(needed))):
        if fit(fewer := [holder for holder in needed if holder not in spared]):
            needed = fewer
    return Preemption(needed, _stages(fit(needed)) if best else [])


def _stages(plan: ClusterPlan | None) -> list[StageStatus]:
    return plan.stage_statuses if plan else []

"""Plans a cluster's pipelines together with their context, where the spec sets none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cake_planner.inventory.devices import Device
from cake_planner.model.memory import Workload
from cake_planner.model.shape import ModelShape
from cake_planner.placement.capacity import MemoryBudget
from cake_planner.placement.context import (
    AGENT_CONTEXT,
    longest,
    longest_within,
    starts_offloading,
    with_context,
)
from cake_planner.placement.replan import Assignment
from cake_planner.placement.split import Plan, size_plan, stage_budget

Splits = tuple[dict[int, Plan], str]
"""The pipelines that fit, and why no more do."""
PlanSplits = Callable[[Sequence[Device], Workload], Splits]


def choose_context(
    split: PlanSplits,
    devices: Sequence[Device],
    shortest: Workload,
    shape: ModelShape,
    is_running: bool,
) -> Splits:
    """The shortest context picks the devices, so that a long one costs no further device.

    The layers of a cluster that `is_running` stay where they are.
    """
    plans, shortage = split(devices, shortest)
    if not plans:
        return plans, shortage
    better = {number: plan.better for number, plan in plans.items()}
    used = {stage.device for plan in plans.values() for stage in plan.stages}
    roomy = with_context(shortest, min(AGENT_CONTEXT, shape.max_context))
    moved = split([d for d in devices if d in used], roomy)[0]
    is_allowed = _stages(moved) == _stages(plans) if is_running else len(moved) == len(plans)
    before, after = _budgets(shape, shortest, plans), _budgets(shape, roomy, moved)
    is_allowed &= _drafts(moved) >= _drafts(plans)
    if is_allowed and not starts_offloading(before, after):
        plans, shortest = moved, roomy
    load = longest_within(shortest, _budgets(shape, shortest, plans))
    sized = {n: size_plan(shape, load, own) for n, own in _stages(plans).items()}
    return {n: replace(plan, better=better.get(n)) for n, plan in sized.items()}, shortage


def _stages(plans: Mapping[int, Plan]) -> dict[int, Assignment]:
    return {n: plan.assignment for n, plan in plans.items()}


def _drafts(plans: Mapping[int, Plan]) -> int:
    return sum(bool(plan.draft_device) for plan in plans.values())


def _budgets(shape: ModelShape, load: Workload, plans: Mapping[int, Plan]) -> list[MemoryBudget]:
    stages = (stage for plan in plans.values() for stage in plan.stages)
    return [stage_budget(shape, load, stage.device, stage.layers) for stage in stages]


def keep_context(
    split: PlanSplits, devices: Sequence[Device], shortest: Workload, context: int
) -> Splits:
    """Another context would restart the masters, so it shrinks only if more pipelines then fit."""
    kept = split(devices, with_context(shortest, context))
    if not kept[1]:
        return kept
    most = split(devices, shortest)
    if len(most[0]) <= len(kept[0]):
        return kept if kept[0] else most
    load = longest(shortest, context, lambda load: len(split(devices, load)[0]) >= len(most[0]))
    return split(devices, load)

"""Plans a cluster's pipelines with the model's vision tower, unless that would disturb them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from cake_planner.model.memory import Workload, gib, vision_bytes
from cake_planner.model.shape import ModelShape
from cake_planner.placement.cluster_context import Splits
from cake_planner.placement.split import Plan, fits, size_plan


def with_tower(
    split: Callable[[Workload], Splits],
    shape: ModelShape,
    load: Workload,
    unmoved: Callable[[Iterable[Plan]], tuple[int, int]] | None,
    keeps_context: bool,
) -> Splits:
    """A new cluster must have room for the tower. Beyond that, it never costs a replica, a draft
    model or a context that was chosen earlier, and it moves no layer of a pipeline that could stay.

    `unmoved` counts the pipelines that keep their layers, and the draft models that keep their
    place. It is None for a new cluster.
    """
    towered, lack = split(replace(load, images=True))
    if not unmoved and not (towered and lack):
        return towered, lack
    plain, shortage = split(load)

    def merits(plans: Mapping[int, Plan]) -> tuple[int, ...]:
        context = min((p.workload.context for p in plans.values() if p.workload), default=0)
        drafts = sum(bool(plan.draft_device) for plan in plans.values())
        kept = unmoved(plans.values()) if unmoved else ()
        return len(plans), drafts, context * keeps_context, *kept

    if all(a >= b for a, b in zip(merits(towered), merits(plain), strict=True)):
        return towered, lack if towered else shortage
    return {number: _with_tower_if_it_fits(shape, plan) for number, plan in plain.items()}, shortage


def _with_tower_if_it_fits(shape: ModelShape, plan: Plan) -> Plan:
    assert plan.workload
    if not fits(shape, load := replace(plan.workload, images=True), plan.assignment):
        return plan
    return replace(size_plan(shape, load, plan.assignment), better=plan.better)


def tower_notes(shape: ModelShape, load: Workload, plans: Mapping[int, Plan]) -> Iterator[str]:
    size = gib(vision_bytes(shape, replace(load, images=True)))
    for number, plan in sorted(plans.items()):
        if not plan.stages[0].vision_bytes:
            yield (
                f"the plan of pipeline {number} has no room for the vision tower ({size} on "
                f"{plan.stages[0].device.node}), so it may refuse images; lower context or "
                "concurrency, or run `kubectl cake replan`, which may need more devices"
            )

"""Decides which LoRA adapters the masters get. Pure.

The spec's adapters must pass the inspection and fit the plan that runs. Until they do, the cluster
goes on with those of its status, and is replanned, put to sleep and woken like any other.
"""

from dataclasses import replace

from msgspec import structs

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.decision import Decision
from cake_operator.clusters.planning import PlanInputs, Planner
from cake_operator.health.readiness import PROGRESS
from cake_operator.kube.kinds import JOB
from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import NOTHING_HELD
from cake_planner.model.memory import MIB
from cake_planner.placement.cluster import NoFit
from cake_planner.placement.split import stage_budget
from cake_planner.schema.status import AdapterStatus, InspectionStatus


def choose(
    cluster: CakeCluster,
    inputs: PlanInputs,
    inspected: tuple[list[AdapterStatus], int] | None,
    planner: Planner,
) -> tuple[PlanInputs, CakeError | None]:
    """Returns the inputs with their adapters, and the reason if the spec's are refused.

    `inspected` has the spec's adapters and their weights, once they have passed the inspection.
    """
    status = cluster.parsed_status
    last = replace(inputs, adapters=status.adapters, adapter_weights=status.adapter_weights)
    if inspected is None:
        return last, None
    wanted = replace(inputs, adapters=inspected[0], adapter_weights=inspected[1])
    try:
        _check_names(cluster)
        if wanted.adapter_weights > last.adapter_weights and inputs.previous_stages:
            _check_room(cluster, last, wanted.adapter_weights, planner)
    except CakeError as error:
        if not can_wait(cluster):
            raise
        return last, error
    return wanted, None


def can_wait(cluster: CakeCluster) -> bool:
    """Whether the last plan, with its adapters, is for the same model and sizes as the spec."""
    return cluster.parsed_status.context_digest == cluster.context_digest


def report(
    cluster: CakeCluster, decision: Decision, refusal: CakeError | None, inspecting: Decision | None
) -> Decision:
    """Adds the refusal, or the inspection of new adapters, which runs beside the plan."""
    if not inspecting:
        # An adapter that is added again later must be read again.
        is_gone = not cluster.manifest["spec"].get("adapters")
        return replace(_recording(decision, None) if is_gone else decision, adapters=refusal)
    wait = CakeError("checking the adapters", "Inspecting")
    if inspecting.blocker and inspecting.blocker.reason not in PROGRESS:
        wait = _not_served(str(inspecting.blocker))
    others = [item for item in decision.obsolete if item["kind"] != JOB.name]
    return replace(
        _recording(decision, inspecting.status.inspection),
        objects=[*decision.objects, *inspecting.objects],
        obsolete=[*others, *inspecting.obsolete],
        adapters=wait,
    )


def _recording(decision: Decision, found: InspectionStatus | None) -> Decision:
    """Takes only the adapters from an inspection, so that the model's shape stays."""
    if not (recorded := decision.status.inspection):
        return decision
    found = found or InspectionStatus()
    recorded = structs.replace(
        recorded,
        adapters=found.adapters,
        adapter_weights=found.adapter_weights,
        adapters_text_only=found.adapters_text_only,
    )
    return replace(decision, status=structs.replace(decision.status, inspection=recorded))


def _not_served(cause: str) -> CakeError:
    return CakeError(f"the edit of spec.adapters is not applied: {cause}", "AdaptersRefused")


def _check_names(cluster: CakeCluster) -> None:
    for adapter in cluster.parsed_spec.adapters:
        if adapter.name in (cluster.name, *cluster.aliases):
            raise _not_served(f"the adapter {adapter.name} has the model's own name; rename it")


def _check_room(cluster: CakeCluster, last: PlanInputs, weights: int, planner: Planner) -> None:
    """An adapter moves no layer, and costs neither context, a draft model nor a vision tower."""
    if not can_wait(cluster):
        return  # The edit changes the sizes too, so layers may move.
    try:
        # Others may hold the GPUs of a cluster that sleeps.
        plan = planner(last if cluster.parsed_status.stages else replace(last, held=NOTHING_HELD))
    except NoFit:
        return
    for pipeline in plan.pipelines.values():
        load = replace(pipeline.plan.workload or plan.workload, adapter_weights=weights)
        for device, layers in pipeline.plan.assignment:
            if not (budget := stage_budget(last.shape, load, device, layers)).fits:
                lacking = max(budget.needed_bytes - budget.usable_bytes, MIB) // MIB
                raise _not_served(
                    f"the running plan lacks {lacking:,} MiB for them on {device.node}; lower "
                    "context or concurrency, or run `kubectl cake replan`, which may move layers"
                )

"""Decides which objects a CakeCluster should have, from its spec and the observed state. Pure.

A lost node is replanned here. `lost_nodes.assess` holds the old plan for the grace period. Then
`decide` gives the previous stages to `cake_planner.placement.cluster.plan_cluster`, which keeps the
surviving workers and moves the lost node's layers. `serving.serve` turns the plan into objects.
"""

from dataclasses import replace

from msgspec import structs

from cake_operator.clusters import (
    adapters,
    corrections,
    features,
    images,
    inspection,
    links,
    planning,
    preemption,
    scale_up,
)
from cake_operator.clusters.claims import check_claim, is_single_node
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.context import context_to_keep, with_served_context
from cake_operator.clusters.decision import (
    MOST_SKIPPED_LISTED,
    OLD_PLAN_RUNS,
    Decision,
    listed,
    unwanted,
)
from cake_operator.clusters.lost_nodes import LostNodes, assess
from cake_operator.clusters.observed import Observed
from cake_operator.clusters.planning import PlanInputs, Planner
from cake_operator.clusters.serving import serve
from cake_operator.clusters.sleep import AWAKE, SleepDecision, new_sleep
from cake_operator.gateways.access import names_key
from cake_operator.kube.kinds import CLAIM, JOB, ROLE_LABEL, STATEFUL_SET, Object, dig, name_of
from cake_operator.resources.pods import Image
from cake_operator.resources.services import shared_objects
from cake_planner.errors import CakeError
from cake_planner.inventory.nodes import read_fleet
from cake_planner.inventory.occupancy import NOTHING_HELD
from cake_planner.model.shape import ModelShape
from cake_planner.placement.cluster import NoFit, no_fit
from cake_planner.schema.status import ClusterStatus, SkippedStatus, SleepStatus

__all__ = ["MOST_SKIPPED_LISTED", "OLD_PLAN_RUNS", "Decision", "decide"]

MOST_HOLDERS_LISTED = 16


def decide(
    cluster: CakeCluster,
    observed: Observed,
    default_image: Image,
    planner: Planner = planning.plan,
    sleep: SleepDecision = AWAKE,
) -> Decision:
    """Plans or replans. If that fails only Jobs are deleted, so a bad edit takes nothing down."""
    image = images.choose(cluster, observed, default_image)
    kept = _last_plan(cluster.parsed_status)
    if sleep.asleep:
        kept = structs.replace(kept, sleep=cluster.parsed_status.sleep)
    jobs = [item for (kind, _), item in observed.owned.items() if kind == JOB.name]
    # An edit of the placement, or `kubectl cake replan`, discards the stages and the corrections.
    is_current = cluster.parsed_status.placement_digest == cluster.placement_digest
    previous = cluster.parsed_status if is_current else ClusterStatus()
    lost, corrected, inputs = LostNodes(), previous.corrections, None
    refusal, inspecting = None, None
    measured = links.revise(cluster, observed)
    try:
        spec = cluster.parsed_spec
        stages = [stage for stage in previous.stages if stage.pipeline < spec.replicas]
        lost = assess(cluster, spec.placement, stages, observed)
        corrected = corrections.revise(cluster, spec.placement, corrected, observed)
        if not spec.replicas:
            decision = _stop(cluster, observed)
        else:
            check_claim(cluster, observed.claim)
            shape = inspection.recorded_shape(cluster)
            if not shape or _waits_for_inspection(cluster, observed, image):
                decision = _inspect(cluster, observed, image, kept, jobs)
            elif lost.hold and not sleep.asleep:
                raise lost.hold
            else:
                level = inspection.feature_level(cluster, observed)
                features.check_fields(cluster, level, default_image)
                inputs = PlanInputs(
                    cluster.name,
                    spec,
                    shape.at_level(level),
                    corrections.ceilings(corrected),
                    observed.nodes,
                    stages or previous.stopped_stages,
                    observed.held,
                    observed.profiles,
                    lost.serving,
                    context_to_keep(cluster, corrected),
                    draft=inspection.recorded_draft(cluster),
                    # An edit that does not fit is refused, but later the fleet may shrink.
                    draft_is_optional=kept.context_digest == cluster.context_digest,
                    delays=links.delays(measured),
                )
                if (inspected := inspection.recorded_adapters(cluster)) is None:
                    inspecting = _inspect_adapters(cluster, observed, image, kept, jobs)
                inputs, refusal = adapters.choose(cluster, inputs, inspected, planner)
                if sleep.asleep:
                    decision = _sleep(cluster, inputs, planner, observed, sleep.asleep)
                elif sleep.is_wanted and (
                    found := preemption.find(inputs, sleep.idle_holders, planner)
                ):
                    decision = _wait_for(found, kept, jobs)
                else:
                    decision = serve(cluster, inputs, planner, observed, image)
    except NoFit as error:
        status = structs.replace(kept, skipped=listed(error.skipped))
        decision = Decision(status, obsolete=jobs, blocker=error)
        if inputs and sleep.sleeps_without_room and _only_lacks_free_gpus(inputs):
            decision = _stop(cluster, observed, new_sleep(observed.now))
    except CakeError as error:
        decision = Decision(kept, obsolete=jobs, blocker=error)
    decision = adapters.report(cluster, decision, refusal, inspecting)
    decision = _with_placeholders(cluster, decision, inputs, observed, image)
    notes = [*decision.status.notes, *corrections.warnings(corrected).values()]
    if ignored := cluster.ignored_fields:
        notes.append(f"this operator is older than the CRD, and ignores {', '.join(ignored)}")
    status = structs.replace(
        decision.status,
        runtime_image=images.status_of(cluster, image),
        notes=notes + images.notes_on(cluster, image, default_image),
        lost=lost.entries,
        corrections=corrected,
        keyed=_has_unnamed_key(cluster, observed),
        links=measured,
        task=_task(decision.status),
    )
    return replace(decision, status=with_served_context(cluster, status), lost_nodes=lost)


def _last_plan(status: ClusterStatus) -> ClusterStatus:
    """The fields that describe what runs, which stay for as long as there is no new plan."""
    return ClusterStatus(
        inspection=status.inspection,
        feature_level=status.feature_level,
        revision=status.revision,
        placement_digest=status.placement_digest,
        stages=status.stages,
        stopped_stages=status.stopped_stages,
        context=status.context,
        context_digest=status.context_digest,
        adapters=status.adapters,
        adapter_weights=status.adapter_weights,
        notes=[OLD_PLAN_RUNS] if status.stages else [],
    )


def _stop(cluster: CakeCluster, observed: Observed, sleep: SleepStatus | None = None) -> Decision:
    """Removes the pods. The plan is saved, so workers later return to their weight caches."""
    objects, status = shared_objects(cluster), _last_plan(cluster.parsed_status)
    saved = status.stages or status.stopped_stages
    obsolete = [item for item in unwanted(objects, observed) if item["kind"] != CLAIM.name]
    status = structs.replace(status, stages=[], stopped_stages=saved, notes=[], sleep=sleep)
    return Decision(status, objects, obsolete)


def _sleep(
    cluster: CakeCluster,
    inputs: PlanInputs,
    planner: Planner,
    observed: Observed,
    sleep: SleepStatus,
) -> Decision:
    """A spec with which it could not wake is reported now, and not at the next request."""
    decision = _stop(cluster, observed, sleep)
    try:
        planner(replace(inputs, held=NOTHING_HELD))
    except CakeError as error:
        # An autoscaler removes the nodes of a sleeping cluster, and adds them when it wakes.
        if not (isinstance(error, NoFit) and inputs.spec.scale_up):
            return replace(decision, blocker=error)
    # A gateway must know an adapter's name, so that a request for it wakes the cluster.
    own = {"adapters": list(inputs.adapters), "adapter_weights": inputs.adapter_weights}
    return replace(decision, status=structs.replace(decision.status, **own))


def _only_lacks_free_gpus(inputs: PlanInputs) -> bool:
    """With `scaleUp` it lacks nodes, and goes on asking for them."""
    if inputs.spec.scale_up or not inputs.held.queues:
        return False
    try:
        return bool(planning.plan(replace(inputs, held=NOTHING_HELD)))
    except CakeError:
        return False


def _wait_for(found: preemption.Preemption, status: ClusterStatus, jobs: list[Object]) -> Decision:
    names = ", ".join(found.holders[:MOST_HOLDERS_LISTED])
    message = f"requests wait for the GPUs of {names}; "
    if found.nominated:
        message += "idle clusters are giving way"
    else:
        message += "only a cluster with idleSeconds and no open request gives way"
    status = structs.replace(status, waiting_for=found.holders)
    blocker = NoFit(message, "WaitingForGPUs", ())
    return Decision(status, obsolete=jobs, blocker=blocker, nominated=found.nominated)


def _task(status: ClusterStatus) -> str:
    """It is read from the shape, so that the status has it while no master runs."""
    return str(dig(status.inspection.shape if status.inspection else {}, "pooling", "task") or "")


def _has_unnamed_key(cluster: CakeCluster, observed: Observed) -> bool:
    """The status keeps it, since a gateway must also know it while no master runs."""
    reported = [answer.keyed for answer in observed.answers.values() if answer]
    return any(reported or [cluster.parsed_status.keyed]) and not names_key(cluster)


def _waits_for_inspection(cluster: CakeCluster, observed: Observed, image: Image) -> bool:
    return (
        inspection.is_draft_unread(cluster)
        or inspection.is_outdated(cluster, observed, image)
        or inspection.is_tower_unchecked(cluster)
        or (inspection.are_adapters_unread(cluster) and not adapters.can_wait(cluster))
    )


def _inspect_adapters(
    cluster: CakeCluster,
    observed: Observed,
    image: Image,
    status: ClusterStatus,
    jobs: list[Object],
) -> Decision:
    """The lack of a node for the Job holds back no plan, and asks no autoscaler for one."""
    try:
        return _inspect(cluster, observed, image, status, jobs)
    except NoFit as error:
        cause = "no usable node can read the model's volume; they are checked once there is one"
        return Decision(status, obsolete=jobs, blocker=CakeError(cause, error.reason))


def _inspect(
    cluster: CakeCluster,
    observed: Observed,
    image: Image,
    status: ClusterStatus,
    jobs: list[Object],
) -> Decision:
    spec = cluster.parsed_spec
    nodes: list[str] = []
    if spec.model.volume and not spec.master.node_selector:
        fleet = read_fleet(observed.nodes, spec.placement)
        nodes = sorted({device.node for device in fleet.devices})
        if not nodes:  # On any other node the mount would fail, with a misleading error.
            raise no_fit("no device is usable", fleet, spec.placement)
        if is_single_node(observed.claim):  # The claim may be attached where the last plan runs.
            nodes = [stage.node for stage in status.stages if stage.node in nodes] or nodes
        skipped = [SkippedStatus(s.node, s.reason) for s in fleet.skipped[:MOST_SKIPPED_LISTED]]
        status = structs.replace(status, skipped=skipped)
    job = inspection.inspection_job(cluster, image, nodes)
    running = observed.workload(JOB, name_of(job))
    outcome = inspection.outcome(running, bool(spec.draft), spec.adapters)
    if running and isinstance(outcome, ModelShape):
        # The next pass plans from the status, and deletes the Job only once the shape is stored.
        report, read_by = inspection.report_of(running), inspection.image_of(cluster, image)
        others = report.draft, report.adapters, report.adapter_weights
        found = inspection.status_of(cluster, outcome, read_by, *others)
        status = structs.replace(status, inspection=found, feature_level=report.feature_level)
    blocker = outcome if isinstance(outcome, CakeError) else inspection.UNDER_WAY
    if running and inspection.is_spent(running):
        return Decision(status, obsolete=jobs, blocker=blocker)
    return Decision(status, [job], [old for old in jobs if name_of(old) != name_of(job)], blocker)


def _with_placeholders(
    cluster: CakeCluster,
    decision: Decision,
    inputs: PlanInputs | None,
    observed: Observed,
    image: Image,
) -> Decision:
    """Asks an autoscaler for the GPUs that the plan lacks, if the spec allows that."""
    old = [
        i for i in observed.owned.values() if i["metadata"]["labels"][ROLE_LABEL] == scale_up.ROLE
    ]
    obsolete = [item for item in decision.obsolete if item not in old]
    # A placeholder could take the GPU of a worker that has just been planned.
    bound = {name_of(pod) for pod in observed.pods if dig(pod, "spec", "nodeName")}
    workers = (item for item in decision.objects if item["kind"] == STATEFUL_SET.name)
    is_settled = all(f"{name_of(worker)}-0" in bound for worker in workers)
    is_short = decision.wants_devices and not decision.nominated
    if not (is_short and is_settled and (limits := cluster.parsed_spec.scale_up)):
        return replace(decision, obsolete=[*obsolete, *old])
    # A model on a volume needs one node before its size is known.
    one_stage = cluster.parsed_spec.placement.ranks
    if missing := scale_up.missing_gpus(inputs, limits) if inputs else one_stage:
        objects = [
            *decision.objects,
            scale_up.placeholders(cluster, limits, missing, observed, image),
        ]
        decision = replace(decision, objects=objects, obsolete=obsolete)
        note = (
            f"placeholder pods ask the node autoscaler for {missing} more GPU{'s' * (missing > 1)}"
        )
    else:
        decision = replace(decision, obsolete=[*obsolete, *old])
        wanted = "the draft model" if decision.lacks_draft else "another pipeline"
        note = (
            f"no nodes are asked for, as {limits.max_gpus} more GPUs of {limits.gpu_memory} would "
            f"not make {wanted} fit; raise scaleUp.maxGPUs or scaleUp.gpuMemory"
        )
    status = structs.replace(decision.status, notes=[*decision.status.notes, note])
    return replace(decision, status=status)

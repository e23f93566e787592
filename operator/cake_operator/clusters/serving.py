"""Turns a plan into the objects to apply and delete in this pass. Pure."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from cake_operator.clusters import disruption, inspection, rollout
from cake_operator.clusters.claims import check_reach, is_single_node
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.decision import OLD_PLAN_RUNS, Decision, listed, unwanted
from cake_operator.clusters.live import live_pipelines
from cake_operator.clusters.observed import Observed
from cake_operator.clusters.planning import PlanInputs, Planner
from cake_operator.kube.drift import covers, template_digest
from cake_operator.kube.kinds import DEPLOYMENT, Object, name_of
from cake_operator.resources import caches, keys
from cake_operator.resources.objects import PipelineVersion, by_pipeline, master, pipeline_objects
from cake_operator.resources.pods import Image
from cake_operator.resources.services import shared_objects
from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.placement.cluster import ClusterPlan, PipelinePlan
from cake_planner.schema.names import topology_name, worker_name
from cake_planner.schema.status import ClusterStatus, StageStatus


@dataclass(frozen=True)
class _Target:
    """A plan, with the objects that would run it."""

    plan: ClusterPlan
    cache: caches.CacheVolumes
    pipelines: rollout.Wanted
    master: Callable[[int], Object]


def serve(
    cluster: CakeCluster, inputs: PlanInputs, planner: Planner, observed: Observed, image: Image
) -> Decision:
    spec, shape, plan = cluster.parsed_spec, inputs.shape, planner(inputs)
    live, target_of = (
        live_pipelines(cluster, observed),
        partial(_target, cluster, inputs, observed, image),
    )
    target = target_of(plan)
    # A node that keeps a worker only because it works would not take the worker's next pod.
    if stranded := inputs.serving & rollout.replaced(target.pipelines, observed).keys():
        inputs = replace(inputs, serving=inputs.serving - stranded)
        target = target_of(plan := planner(inputs))
    check_reach(observed.claim, plan)
    # A single pipeline has no other to serve while it restarts, so it gets one if there is room.
    may_surge = spec.replicas == 1 and spec.rollout.surge and not is_single_node(observed.claim)
    # Once it has begun, a failover of the first must not let an untried change through.
    is_needed = live[0].has_served or live[1].master
    if may_surge and is_needed and rollout.replaced(target.pipelines, observed):
        target = target_of(_with_surge(cluster, inputs, plan, planner))

    stale = _stale_stages(target, observed)
    unplanned = _unplanned(cluster, target.plan, stale)
    step = rollout.next_step(
        cluster, target.pipelines, unplanned, live, observed, by_pipeline(stale)
    )
    leaving = [stage for number in step.leaving for stage in unplanned[number]]
    objects = [*shared_objects(cluster), *target.cache.claims, *step.objects]
    kept = step.kept | {stage.name for stage in stale}
    for number in by_pipeline(stale):
        kept |= {name_of(target.master(number)), topology_name(cluster.name, number)}
    obsolete = [
        item
        for item in unwanted(objects, observed)
        if name_of(item) not in kept and not caches.is_worth_keeping(cluster, shape, item, observed)
    ]
    protected = disruption.protected(cluster, observed)
    notes = [f"pipeline {number}: {OLD_PLAN_RUNS}" for number in by_pipeline(stale)]
    notes += [
        f"pipeline {n} goes once the others serve and it is idle" for n in sorted(step.leaving)
    ]
    notes += [
        f"{name} is replaced, but the PodDisruptionBudget {protected[name]} does not let it go"
        for name in sorted(set(map(name_of, obsolete)))
        if name in protected
    ]
    stages = [*target.plan.stage_statuses, *stale, *leaving]
    status = ClusterStatus(
        inspection=cluster.parsed_status.inspection,
        feature_level=inspection.feature_level(cluster, observed),
        revision=(spec.model.id and shape.revision) or "",
        placement_digest=cluster.placement_digest,
        stages=sorted(stages, key=lambda stage: stage.pipeline),
        draining=step.draining,
        context=plan.workload.context,
        context_digest=cluster.context_digest,
        notes=[*plan.notes, *target.cache.notes, *notes, *plan.hints],
        skipped=listed(plan.skipped),
        adapters=list(inputs.adapters),
        adapter_weights=inputs.adapter_weights,
    )
    return Decision(
        status,
        objects,
        [item for item in obsolete if name_of(item) not in protected],
        shortfall=CakeError(plan.notes[0], "NoFit")
        if len(plan.pipelines) < spec.replicas
        else None,
        has_stale_pipeline=bool(stale),
        workloads=[
            item for own in target.pipelines.values() for item in own if template_digest(item)
        ],
        rollout=step.waiting,
        lacks_draft=bool(plan.missing_drafts) and len(plan.pipelines) == spec.replicas,
    )


def _target(
    cluster: CakeCluster, inputs: PlanInputs, observed: Observed, image: Image, plan: ClusterPlan
) -> _Target:
    spec, shape = cluster.parsed_spec, inputs.shape
    on_hosts = spec.model.volume and spec.model.volume.host_path and not spec.master.node_selector
    model_is_local = bool(on_hosts) or is_single_node(observed.claim)
    draft = inspection.recorded_draft(cluster)
    cache = caches.choose(cluster, shape, plan.stage_statuses, observed, draft)
    version = PipelineVersion(
        image,
        shape.revision or spec.model.revision,
        keys.secret_name(cluster, observed.pods),
        inspection.feature_level(cluster, observed),
        draft.revision if draft else "",
        inputs.adapters,
        bool(shape.vision) and spec.wants_images,
    )
    pipelines = {
        number: list(
            pipeline_objects(
                cluster,
                replace(plan, pipelines={number: pipeline}),
                version,
                caches=cache.volumes,
                nvidia_runtime=observed.nvidia_runtime,
                model_is_local=model_is_local,
            )
        )
        for number, pipeline in plan.pipelines.items()
    }
    load = plan.workload
    return _Target(
        plan,
        cache,
        pipelines,
        lambda n: master(cluster, n, load.context, version, model_is_local, load.kv_cache_tokens),
    )


def _with_surge(
    cluster: CakeCluster, inputs: PlanInputs, plan: ClusterPlan, planner: Planner
) -> ClusterPlan:
    """The plan with a second pipeline, if one fits and uses no CPU where the first uses none."""
    second = by_pipeline(cluster.parsed_status.stages).get(1, [])
    spec, previous = structs.replace(inputs.spec, replicas=2), [*plan.stage_statuses, *second]
    context = plan.workload.context
    both = planner(replace(inputs, spec=spec, previous_stages=previous, context=context))
    resources = [{bool(stage.resource) for stage in each.stage_statuses} for each in (plan, both)]
    first = both.pipelines.get(0)
    is_kept = first and _layers(first) == _layers(plan.pipelines[0])
    if not (is_kept and resources[1] <= resources[0] | {True}):
        return plan
    # On smaller GPUs, the second may have a shorter context.
    return replace(both, workload=plan.workload, pipelines=both.pipelines | plan.pipelines)


def _layers(pipeline: PipelinePlan) -> dict[str, LayerRange]:
    return {name: stage.layers for name, stage in pipeline.workers.items()}


def _stale_stages(target: _Target, observed: Observed) -> list[StageStatus]:
    """The stages of pipelines that cannot be replanned but may still serve, as on a cordoned node.

    After an edit of the spec they must go, or the Service would serve two models for ever.
    """
    stale = []
    for number, own in by_pipeline(target.plan.stale_stages).items():
        wanted = target.master(number)
        if covers(observed.owned.get((DEPLOYMENT.name, name_of(wanted))), wanted):
            stale += own
    return stale


def _unplanned(
    cluster: CakeCluster, plan: ClusterPlan, stale: list[StageStatus]
) -> dict[int, list[StageStatus]]:
    """The last plan's other pipelines, except those whose devices this plan takes."""
    devices = [stage.device for stage in plan.workers.values()]
    return {
        number: own
        for number, own in by_pipeline(cluster.parsed_status.stages).items()
        if number not in plan.pipelines.keys() | by_pipeline(stale).keys()
        and {stage.name for stage in own}.isdisjoint(
            worker_name(cluster.name, number, device.node, device.slot) for device in devices
        )
    }

"""The inspection Job, which reads a model's shape, and reports the runtime's feature level."""

import re
from collections.abc import Iterator, Sequence

import msgspec

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.live import live_pipelines
from cake_operator.clusters.observed import Observed
from cake_operator.health.pod_diagnostics import WorkloadState, last_exit
from cake_operator.kube.kinds import JOB, Object, condition_is_true, digest, name_of
from cake_operator.resources.objects import UNLIMITED
from cake_operator.resources.pods import (
    Image,
    adapter_argument,
    draft_argument,
    model_argument,
    on_nodes,
    pod_template,
    revision_options,
)
from cake_planner.errors import CakeError
from cake_planner.model.adapters import MAX_RANK, AdapterShape
from cake_planner.model.config import MAX_LAYERS
from cake_planner.model.memory import DTYPE_BYTES
from cake_planner.model.shape import MAX_LAYER_KINDS, Inspection, ModelShape
from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.names import object_name
from cake_planner.schema.spec import AdapterSpec
from cake_planner.schema.status import AdapterStatus, InspectionStatus

MOST_NODES_NAMED = 16
UNDER_WAY = CakeError("reading the model's shape", "Inspecting")


def source_of(cluster: CakeCluster) -> str:
    """A digest that changes when the spec names another checkpoint, and only then."""
    model = cluster.parsed_spec.model
    return digest([model.id, model.revision, cluster.verbatim_spec.model.volume])


def draft_source_of(cluster: CakeCluster) -> str:
    draft = cluster.parsed_spec.draft
    return digest([draft.id, draft.revision, draft.sub_path]) if draft else ""


def status_of(
    cluster: CakeCluster,
    shape: ModelShape,
    image: str = "",
    draft: ModelShape | None = None,
    adapters: Sequence[AdapterShape] = (),
    adapter_weights: int = 0,
) -> InspectionStatus:
    """The status stores the shape, so that a revision is resolved once and the Job can go."""
    of_draft = draft_source_of(cluster), msgspec.to_builtins(draft or {})
    entries = [
        AdapterStatus(*_source(given), commit=found.revision * bool(given.id), rank=found.rank)
        for given, found in zip(cluster.parsed_spec.adapters, adapters, strict=False)
    ]
    of_model = source_of(cluster), msgspec.to_builtins(shape), image
    text_only = bool(entries and shape.vision) and not cluster.parsed_spec.wants_images
    return InspectionStatus(*of_model, *of_draft, entries, adapter_weights, text_only)


def image_of(cluster: CakeCluster, default: Image) -> str:
    return cluster.parsed_spec.master.image or default.name


def is_outdated(cluster: CakeCluster, observed: Observed, default: Image) -> bool:
    """Whether the masters are to run another image than the one whose feature level is known."""
    recorded, image = cluster.parsed_status.inspection, image_of(cluster, default)
    if recorded and recorded.image:
        return recorded.image != image
    # Release 0.1.0 recorded no image. It ran the one that its masters still have.
    masters = _master_levels(cluster, observed)
    return any(running != image or level for running, level in masters)


def feature_level(cluster: CakeCluster, observed: Observed) -> int:
    """The inspection's level, or a master's lower one, as when a tag differs between nodes."""
    status = cluster.parsed_status
    image = status.inspection and status.inspection.image
    masters = _master_levels(cluster, observed)
    return min([status.feature_level, *(n for i, n in masters if i == image and n is not None)])


def _master_levels(cluster: CakeCluster, observed: Observed) -> Iterator[tuple[str, int | None]]:
    for pipeline in live_pipelines(cluster, observed).values():
        if pipeline.master:
            cake = pipeline.master.controller["spec"]["template"]["spec"]["containers"][0]
            yield cake["image"], pipeline.answer.feature_level if pipeline.answer else None


def recorded_shape(cluster: CakeCluster) -> ModelShape | None:
    recorded = cluster.parsed_status.inspection
    return _parsed(recorded.shape) if recorded and recorded.source == source_of(cluster) else None


def recorded_draft(cluster: CakeCluster) -> ModelShape | None:
    recorded, source = cluster.parsed_status.inspection, draft_source_of(cluster)
    return (
        _parsed(recorded.draft) if recorded and source and recorded.draft_source == source else None
    )


def is_draft_unread(cluster: CakeCluster) -> bool:
    """Whether the spec has a draft model that the image could read, and has not read yet."""
    can_read = cluster.parsed_status.feature_level >= FeatureLevel.SPECULATION
    return bool(cluster.parsed_spec.draft) and can_read and not recorded_draft(cluster)


def recorded_adapters(cluster: CakeCluster) -> tuple[list[AdapterStatus], int] | None:
    """The spec's adapters and their weights, or None if they have not passed an inspection."""
    wanted, recorded = cluster.parsed_spec.adapters, cluster.parsed_status.inspection
    if not wanted:
        return [], 0
    if recorded and list(map(_source, wanted)) == list(map(_source, recorded.adapters)):
        return recorded.adapters, recorded.adapter_weights
    return None


def are_adapters_unread(cluster: CakeCluster) -> bool:
    can_read = cluster.parsed_status.feature_level >= FeatureLevel.ADAPTERS
    return can_read and recorded_adapters(cluster) is None


def is_tower_unchecked(cluster: CakeCluster) -> bool:
    """Whether masters are to take images, and would exit if an adapter changed the vision tower."""
    spec, recorded = cluster.parsed_spec, cluster.parsed_status.inspection
    return bool(spec.adapters and spec.wants_images and recorded and recorded.adapters_text_only)


def _source(adapter: AdapterSpec | AdapterStatus) -> tuple[str, str, str, str]:
    revision = adapter.revision if adapter.id else ""
    return adapter.name, adapter.id or "", revision, adapter.sub_path or ""


def _parsed(shape: Object) -> ModelShape | None:
    try:
        return msgspec.convert(shape, ModelShape)
    except msgspec.ValidationError:
        return None  # Another version of the operator wrote this shape.


def inspection_job(cluster: CakeCluster, image: Image, nodes: Sequence[str]) -> Object:
    """Builds the Job, which runs on one of `nodes`, or on any node if that list is empty."""
    # A Job's pod template is immutable, so any change gives the Job a new name.
    version = digest(_template(cluster, image, nodes, workload=""))
    name = object_name(cluster.name, "inspect", version[:8])
    spec = {"backoffLimit": UNLIMITED, "template": _template(cluster, image, nodes, name)}
    return cluster.own(JOB, name, "inspect", spec=spec)


def outcome(
    job: WorkloadState | None, has_draft: bool = False, adapters: Sequence[AdapterSpec] = ()
) -> ModelShape | CakeError:
    """The shape, or why there is none yet."""
    ended = last_exit(job.pod) if job and job.pod else {}
    report = report_of(job) if job else Inspection()
    is_draft_due = has_draft and report.feature_level >= FeatureLevel.SPECULATION
    is_whole = _is_plausible(report.draft) if report.draft else not is_draft_due
    if report.feature_level >= FeatureLevel.ADAPTERS:
        is_whole &= [each.name for each in report.adapters] == [each.name for each in adapters]
        is_whole &= all(0 < each.rank <= MAX_RANK for each in report.adapters)
    if report.shape and _is_plausible(report.shape) and is_whole:
        return report.shape
    if re.fullmatch("[A-Za-z]{1,64}", report.reason):
        return CakeError(report.message, report.reason)
    if job and ended.get("exitCode") == 0:
        return CakeError(
            f"the Job {name_of(job.controller)} gave no report that this operator can read; "
            "use a runtime image of the operator's version",
            "InspectionFailed",
        )
    return (job and job.problem) or UNDER_WAY


def is_spent(job: WorkloadState) -> bool:
    """Whether the Job has finished and its pod, which held the report, is gone."""
    return not job.pods and (
        condition_is_true(job.controller, "Complete") or condition_is_true(job.controller, "Failed")
    )


def _template(cluster: CakeCluster, image: Image, nodes: Sequence[str], workload: str) -> Object:
    place = {"affinity": on_nodes(nodes[:MOST_NODES_NAMED])} if nodes else {}
    # An inspection for a new image must not move the model to a newer commit.
    known = recorded_shape(cluster)
    revision = (known and known.revision) or cluster.parsed_spec.model.revision
    # An older image would exit at a flag. It ignores a variable, and reports its feature level.
    variables = _draft_variables(cluster) | _adapter_variables(cluster)
    return pod_template(
        cluster,
        image,
        workload=workload,
        labels=cluster.selector("inspect"),
        settings=cluster.parsed_spec.master,
        tolerations=cluster.verbatim_spec.master.tolerations,
        args=[
            "inspect",
            *revision_options(cluster, revision),
            "--report=/dev/termination-log",
            "--",
            model_argument(cluster),
        ],
        env={name: value.replace("$", "$$") for name, value in variables.items()},
        secrets={},
        # The kubelet retries in the same pod, with its usual back-off, and keeps the last report.
        pod={"restartPolicy": "OnFailure", **place},
    )


def _draft_variables(cluster: CakeCluster) -> dict[str, str]:
    if not (draft := cluster.parsed_spec.draft):
        return {}
    variables, known = {"CAKE_DRAFT": draft_argument(draft)}, recorded_draft(cluster)
    if draft.id:
        variables["CAKE_DRAFT_REVISION"] = (known and known.revision) or draft.revision
    return variables


def _adapter_variables(cluster: CakeCluster) -> dict[str, str]:
    """An adapter that the masters have keeps its commit while others come and go."""
    known = {_source(adapter): adapter for adapter in cluster.parsed_status.adapters}
    sources = map(_source, cluster.parsed_spec.adapters)
    lines = [adapter_argument(known.get(source) or AdapterStatus(*source)) for source in sources]
    # Only a master that takes images refuses an adapter that changes the vision tower.
    images = {} if cluster.parsed_spec.wants_images else {"CAKE_IMAGES": "false"}
    return {"CAKE_ADAPTERS": "\n".join(lines), **images} if lines else {}


def report_of(job: WorkloadState) -> Inspection:
    return Inspection.decode(last_exit(job.pod).get("message", "") if job.pod else "")


def _is_plausible(shape: ModelShape) -> bool:
    """The user chooses the image, so its report must not be able to stall the planner."""
    fields = (getattr(shape, f.name) for f in msgspec.structs.fields(shape) if f.required)
    sizes = [field for field in (*fields, shape.value_dim) if type(field) is int]
    sizes += [layer.other_weights for layer in (shape.layer, *shape.other_kinds)]
    return (
        shape.layer_count <= MAX_LAYERS
        and max(len(shape.other_kinds), len(shape.caches)) <= MAX_LAYER_KINDS
        and shape.dtype in DTYPE_BYTES
        and all(0 < size < 2**48 for size in sizes)
    )

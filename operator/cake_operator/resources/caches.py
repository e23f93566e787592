"""Chooses the volumes of the workers' weight caches. Pure.

The workers of a node share one claim, so a layer that moves between its GPUs is not fetched again.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed
from cake_operator.kube.kinds import (
    CLAIM,
    NODE_ANNOTATION,
    STATEFUL_SET,
    Object,
    dig,
    digest,
    name_of,
)
from cake_operator.resources.pods import CACHE_VOLUME
from cake_planner.layers import LayerRange
from cake_planner.model.memory import DTYPE_BYTES, GIB, weight_bytes, workload
from cake_planner.model.shape import ModelShape
from cake_planner.schema.names import object_name
from cake_planner.schema.quantity import parse_quantity
from cake_planner.schema.status import StageStatus

DEFAULT_CLASS_ANNOTATION = "storageclass.kubernetes.io/is-default-class"
HEADROOM = 1.1
"""Covers the file system's overhead, and tensors that the model's shape does not count."""


@dataclass(frozen=True)
class CacheVolumes:
    volumes: Mapping[str, Object]
    """The volume of each worker. A worker without one caches in its home, which is an emptyDir."""
    claims: list[Object]
    """The claims still to be created. A claim is immutable, so none is applied twice."""
    notes: list[str]


def choose(
    cluster: CakeCluster,
    shape: ModelShape,
    stages: list[StageStatus],
    observed: Observed,
    draft: ModelShape | None = None,
) -> CacheVolumes:
    model = cluster.parsed_spec.model
    if not model.id:
        return CacheVolumes({}, [], [])
    if folder := model.cache.host_path:
        source: Object = {"hostPath": {"path": folder, "type": "DirectoryOrCreate"}}
        return CacheVolumes({stage.name: source for stage in stages}, [], [])
    named = model.cache.storage_class_name
    storage_class = named or _default_class(observed)
    volumes, claims = {}, {}
    for stage in stages:
        name = _claim_name(cluster, shape, stage.node)
        exists = (CLAIM.name, name) in observed.owned
        if named or ((exists or storage_class) and not _runs_without(stage.name, observed)):
            volumes[stage.name] = {"persistentVolumeClaim": {"claimName": name}}
            if not exists:
                claims[name] = _claim(cluster, shape, draft, stage.node, storage_class)
    notes = []
    if len(volumes) < len(stages):
        advice = "set model.cache, or scale to 0 and back once there is a default StorageClass"
        notes.append(
            f"weights are cached in an emptyDir, so a new worker pod downloads them again; {advice}"
        )
    if named and named not in map(name_of, observed.storage_classes):
        notes.append(f"there is no StorageClass {named}, so the caches wait for volumes of it")
    if draft and (full := _without_room_for_draft(cluster, shape, draft, stages, observed)):
        notes.append(
            f"the cache claim {full} cannot hold the draft model too, and the operator does not "
            "enlarge it; do that yourself, or set model.cache.size, which replaces the workers"
        )
    return CacheVolumes(volumes, list(claims.values()), notes)


def _without_room_for_draft(
    cluster: CakeCluster,
    shape: ModelShape,
    draft: ModelShape,
    stages: list[StageStatus],
    observed: Observed,
) -> str | None:
    """The first claim that is too small for the draft model and the layers of its node."""
    for node in (stage.node for stage in stages if stage.draft_bytes):
        name = _claim_name(cluster, shape, node)
        claim = observed.owned.get((CLAIM.name, name), {})
        size = dig(claim, "spec", "resources", "requests", "storage")
        layers = {i for s in stages if s.node == node for i in LayerRange.parse(s.layers).indices}
        own = weight_bytes(shape, workload(shape), [LayerRange(i, i) for i in sorted(layers)])
        if size and parse_quantity(size, "a claim's size") < own + _whole_bytes(draft):
            return name
    return None


def _whole_bytes(shape: ModelShape) -> int:
    """The cache stores the checkpoint's dtype."""
    load = workload(shape)
    tower = shape.vision.weights * DTYPE_BYTES[load.dtype] if shape.vision else 0
    return weight_bytes(shape, load, [LayerRange(0, shape.layer_count - 1)]) + tower


def is_worth_keeping(
    cluster: CakeCluster, shape: ModelShape, item: Object, observed: Observed
) -> bool:
    """A cache claim is kept until its node goes, or the checkpoint or model.cache changes.

    Even then it stays while a worker has it, as one does until a rollout reaches its pipeline.
    """
    if item["kind"] != CLAIM.name:
        return False
    node = dig(item, "metadata", "annotations", NODE_ANNOTATION)
    is_current = name_of(item) == _claim_name(cluster, shape, node) and observed.node(node)
    return bool(is_current) or any(
        dig(volume, "persistentVolumeClaim", "claimName") == name_of(item)
        for owned in observed.owned.values()
        for volume in dig(owned, "spec", "template", "spec", "volumes", default=[])
    )


def _claim_name(cluster: CakeCluster, shape: ModelShape, node: str) -> str:
    model = cluster.parsed_spec.model
    settings = [model.cache.storage_class_name, model.cache.host_path, model.cache.size]
    contents = digest([model.id, shape.revision, settings])
    return object_name(cluster.name, "cache", node, contents[:8])


def _claim(
    cluster: CakeCluster,
    shape: ModelShape,
    draft: ModelShape | None,
    node: str,
    storage_class: str | None,
) -> Object:
    # A later split may put any layer on this node.
    whole = _whole_bytes(shape) + (_whole_bytes(draft) if draft else 0)
    size = f"{math.ceil(HEADROOM * whole / GIB) + 1}Gi"
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": storage_class,
        "resources": {"requests": {"storage": cluster.parsed_spec.model.cache.size or size}},
    }
    claim = cluster.own(CLAIM, _claim_name(cluster, shape, node), "cache", spec=spec)
    claim["metadata"]["annotations"][NODE_ANNOTATION] = node
    return claim


def _default_class(observed: Observed) -> str | None:
    """The default StorageClass. If there are several, Kubernetes takes the newest."""
    defaults = [
        (item["metadata"]["creationTimestamp"], name_of(item))
        for item in observed.storage_classes
        if dig(item, "metadata", "annotations", DEFAULT_CLASS_ANNOTATION) == "true"
    ]
    return max(defaults)[1] if defaults else None


def _runs_without(worker: str, observed: Observed) -> bool:
    """Whether the worker runs on an emptyDir. It keeps that, so a new class restarts nothing."""
    live = observed.owned.get((STATEFUL_SET.name, worker), {})
    names = {v["name"] for v in dig(live, "spec", "template", "spec", "volumes", default=[])}
    return bool(live) and not names & {CACHE_VOLUME, "model"}

"""Refuses the fields of a spec that the cluster's runtime image is too old for. Pure."""

from collections.abc import Iterator

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.kube.kinds import UPGRADE_ANNOTATION
from cake_operator.resources.pods import Image
from cake_planner.errors import CakeError
from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.spec import NO_IMAGES, ClusterSpec

_MASTER_FLAGS = {
    **dict.fromkeys(("--cors-origin", "--strict"), FeatureLevel.CLIENT_PROTOCOLS),
    **dict.fromkeys(
        ("--pipelined-speculation", "--no-pipelined-speculation"), FeatureLevel.SPECULATION
    ),
    **dict.fromkeys(("--images", NO_IMAGES, "--image-host"), FeatureLevel.ADAPTERS),
}
"""An older master would exit at these flags, and its model would stop serving."""


def check_fields(cluster: CakeCluster, feature_level: int, default: Image) -> None:
    spec = cluster.parsed_spec
    if lacking := [name for name, level in _used_fields(spec) if level > feature_level]:
        upgrade = f"annotate the cluster with {UPGRADE_ANNOTATION}={default.name}"
        if spec.master.image or spec.worker.image:
            upgrade = "name a newer one in master.image and worker.image"
        raise CakeError(
            f"the cluster's runtime image is too old for {' and '.join(lacking)}; {upgrade}",
            "ImageTooOld",
        )


def _used_fields(spec: ClusterSpec) -> Iterator[tuple[str, FeatureLevel]]:
    if spec.model.kv_cache_dtype not in (None, "auto"):
        yield "model.kvCacheDtype", FeatureLevel.KV_CACHE_SPECS
    if spec.placement.expert_offload:
        yield "placement.expertOffload", FeatureLevel.KV_CACHE_SPECS
    if spec.idle_seconds:
        yield "idleSeconds", FeatureLevel.GATEWAY
    if spec.draft:
        yield "draft", FeatureLevel.SPECULATION
    if spec.placement.ranks > 1:
        yield "placement.tensorParallel", FeatureLevel.SPECULATION
    if spec.adapters:
        yield "adapters", FeatureLevel.ADAPTERS
    given = {argument.partition("=")[0] for argument in spec.master.args}
    for flag, level in _MASTER_FLAGS.items():
        if flag in given:
            yield f"{flag} in master.args", level

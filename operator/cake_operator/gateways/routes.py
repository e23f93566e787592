"""Builds a gateway's routing table from its clusters and their masters' pods. Pure."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.inspection import recorded_shape
from cake_operator.clusters.observed import Observed
from cake_operator.gateways.access import ClusterKeys, keys_of
from cake_operator.gateways.adapter_names import adapter_names
from cake_operator.health.polling import pod_url
from cake_operator.health.status import endpoint_of
from cake_operator.kube.kinds import (
    PIPELINE_LABEL,
    ROLE_LABEL,
    SERVICE,
    Object,
    dig,
    digest,
    name_of,
)
from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import ENDED
from cake_planner.schema.master_status import Task
from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_planner.schema.spec import KeyRef

KEYS_FOLDER = "/etc/cake-models"
LONGEST_MESSAGE = 512

NEEDS_A_PERSON = {
    "ClaimNotFound",
    "ClaimNotShareable",
    "ImageTooOld",
    "InspectionFailed",
    "Invalid",
    "InvalidAdapter",
    "InvalidModel",
    "InvalidSpec",
    "ModelGated",
    "ModelNotFound",
    "Refused",
    "ScaledToZero",
    "UnsupportedAdapter",
    "UnsupportedModel",
}
"""Reasons that no retry cures. The phase Failed says too little, as it also covers one crash."""


@dataclass(frozen=True)
class SelectedCluster:
    cluster: CakeCluster
    observed: Observed

    @cached_property
    def masters(self) -> list[Object]:
        pods = self.observed.pods
        return [pod for pod in pods if dig(pod, "metadata", "labels", ROLE_LABEL) == "master"]

    @cached_property
    def keys(self) -> ClusterKeys:
        return keys_of(self.cluster, (pod["spec"] for pod in self.masters))


def routing_table(clusters: Iterable[SelectedCluster], peers: Iterable[Object]) -> RoutingTable:
    selected = list(clusters)
    adapters = adapter_names([each.cluster for each in selected]).by_cluster
    entries = (_entry(each, adapters[each.cluster.name]) for each in selected)
    return RoutingTable(tuple(entries), tuple(sorted(map(_url, peers))))


def key_file(ref: KeyRef) -> str:
    """The name depends only on the Secret, so it means the same to old pods and to new ones."""
    return digest([ref.name, ref.key])


def has_address(pod: Object) -> bool:
    """A terminating pod counts, since it still finishes its requests."""
    return bool(dig(pod, "status", "podIP")) and pod["status"].get("phase") not in ENDED


def _entry(selected: SelectedCluster, adapters: tuple[str, ...]) -> ModelEntry:
    cluster, status = selected.cluster, selected.cluster.parsed_status
    ready = status.condition("Ready")
    reason, message = (ready.reason, ready.message) if ready else ("", "it has no status yet")
    is_current = status.observed_generation == cluster.generation
    return ModelEntry(
        name=cluster.name,
        aliases=cluster.aliases,
        backends=tuple(_backends(selected)),
        keyed=selected.keys.required,
        key_files=tuple(f"{KEYS_FOLDER}/{key_file(ref)}" for ref in selected.keys.secrets),
        context=status.context,
        asleep=status.sleep is not None,
        message="" if reason == "Serving" else message[:LONGEST_MESSAGE],
        # After a bad edit, the pods of the last plan still serve and restart.
        failed=is_current and reason in NEEDS_A_PERSON and not status.stages,
        adapters=adapters,
        task=_task(cluster),
        images=status.images or any(s.vision_bytes for s in status.stages or status.stopped_stages),
    )


def _task(cluster: CakeCluster) -> Task | None:
    """After an edit of the model, the last inspection no longer tells."""
    with suppress(CakeError):
        if shape := recorded_shape(cluster):
            return shape.pooling.task if shape.pooling else "generate"
    return None


def _backends(selected: SelectedCluster) -> Iterator[BackendEntry]:
    cluster = selected.cluster
    draining = {str(entry.pipeline) for entry in cluster.parsed_status.draining}
    for pod in sorted(filter(has_address, selected.masters), key=name_of):
        is_leaving = "deletionTimestamp" in pod["metadata"]
        is_draining = dig(pod, "metadata", "labels", PIPELINE_LABEL) in draining
        yield BackendEntry(_url(pod), _hostname(pod), standby=is_leaving or is_draining)
    # It is listed during sleep too, for a terminating gateway pod, which may get no newer table.
    # A Service of this name that the cluster does not own could be the gateway's own.
    if (SERVICE.name, cluster.name) in selected.observed.owned:
        yield BackendEntry(endpoint_of(cluster), standby=True)


def _url(pod: Object) -> str:
    return str(pod_url(pod["status"]["podIP"]))


def _hostname(pod: Object) -> str:
    """An admission webhook may have set one of the fields that change a pod's hostname."""
    fields = "hostNetwork", "hostname", "hostnameOverride", "setHostnameAsFQDN"
    return "" if any(map(pod["spec"].get, fields)) else name_of(pod)

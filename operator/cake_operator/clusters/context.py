"""Decides which context a new plan keeps, where the spec sets none. Pure."""

from collections.abc import Sequence

from msgspec import structs

from cake_operator.clusters.cluster import CakeCluster
from cake_planner.schema.status import ClusterStatus, MemoryCorrection


def context_to_keep(cluster: CakeCluster, corrections: Sequence[MemoryCorrection]) -> int:
    """Returns 0 if the planner is to choose again."""
    status = cluster.parsed_status
    if status.context_digest != cluster.context_digest:
        return 0
    if not status.served_context and list(corrections) != list(status.corrections):
        return 0  # It was chosen for memory that is not there, and must not cost a device.
    is_replanned = status.placement_digest != cluster.placement_digest
    # A cluster that wakes has no master that a longer context would restart.
    return max(status.context, status.served_context * (is_replanned or not status.stages))


def with_served_context(cluster: CakeCluster, status: ClusterStatus) -> ClusterStatus:
    old = cluster.parsed_status
    served = old.served_context * (old.context_digest == status.context_digest)
    note = (
        f"the context has shrunk from {served} to {status.context} tokens to fit; once there is "
        "room, `kubectl cake replan` restores it and replaces the masters"
    )
    notes = [*status.notes, *[note] * (status.context < served)]
    return structs.replace(status, served_context=served, notes=notes)

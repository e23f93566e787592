"""The observed state: a snapshot of all that one reconcile pass reads."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.health.pod_diagnostics import WorkloadState
from cake_operator.kube.kinds import (
    BUDGET,
    CLAIM,
    CONFIG_MAP,
    DEPLOYMENT,
    EVENT,
    NVIDIA_RUNTIME,
    OWNED,
    POD,
    RUNTIME_CLASS,
    STORAGE_CLASS,
    Kind,
    Object,
    controller_uid,
    name_of,
)
from cake_operator.kube.owner import Owner
from cake_operator.kube.store import ObjectStore
from cake_operator.resources.profiles import NAME as PROFILES
from cake_operator.resources.profiles import profiles_in
from cake_planner.inventory.occupancy import NOTHING_HELD, GpuOccupancy
from cake_planner.inventory.profiles import Profile
from cake_planner.schema.master_status import MasterStatus


@dataclass(frozen=True)
class Observed:
    nodes: Sequence[Object]
    """Sorted by name."""
    owned: Mapping[tuple[str, str], Object]
    """The objects that the cluster owns, by kind and name."""
    pods: Sequence[Object]
    events: Sequence[Object]
    claim: Object | None
    """The PersistentVolumeClaim that holds the model."""
    nvidia_runtime: bool
    now: datetime
    storage_classes: Sequence[Object] = ()
    mixed: Mapping[str, int] = field(default_factory=dict)
    """The memory in bytes of the smallest GPU, for each node with mixed GPUs."""
    held: GpuOccupancy = NOTHING_HELD
    answers: Mapping[int, MasterStatus | None] = field(default_factory=dict)
    """The latest `/status` of each pipeline's master."""
    profiles: Mapping[str, Profile | None] = field(default_factory=dict)
    budgets: Sequence[Object] = ()
    """The namespace's PodDisruptionBudgets that the cluster does not own."""

    def node(self, name: str) -> Object | None:
        at = bisect_left(self.nodes, name, key=name_of)
        return next((node for node in self.nodes[at : at + 1] if name_of(node) == name), None)

    def workload(self, kind: Kind, name: str) -> WorkloadState | None:
        controller = self.owned.get((kind.name, name))
        return WorkloadState.of(controller, self.pods, self.events) if controller else None

    @property
    def deployed_pods(self) -> set[str]:
        """The uids of the pods that run the current templates of the Deployments."""
        states = (self.workload(DEPLOYMENT, n) for kind, n in self.owned if kind == DEPLOYMENT.name)
        return {pod["metadata"]["uid"] for state in states if state and (pod := state.pod)}


def observe_parts(store: ObjectStore, owner: Owner, subject: str) -> Observed:
    """Only the nodes, and the objects, pods and Events that the store has under `subject`."""
    owned = {
        (kind.name, name_of(item)): item
        for kind in OWNED
        for item in store.find(kind, owner.namespace, subject)
        if controller_uid(item) == owner.uid
    }
    pods = store.find(POD, owner.namespace, subject)
    events = [
        event
        for item in (*pods, *owned.values())
        for event in store.find(EVENT, owner.namespace, item["metadata"]["uid"])
    ]
    return Observed(store.nodes(), owned, pods, events, None, False, datetime.now(UTC))


def observe(store: ObjectStore, cluster: CakeCluster) -> Observed:
    claim = cluster.model_claim_name
    return replace(
        observe_parts(store, cluster, cluster.name),
        claim=store.get(CLAIM, cluster.namespace, claim) if claim else None,
        nvidia_runtime=store.get(RUNTIME_CLASS, "", NVIDIA_RUNTIME) is not None,
        storage_classes=store.every(STORAGE_CLASS),
        mixed=dict(store.mixed_gpus.mixed),
        profiles=profiles_in(store.get(CONFIG_MAP, store.own_namespace, PROFILES)),
        budgets=[
            item
            for item in store.every(BUDGET)
            if item["metadata"]["namespace"] == cluster.namespace
            and controller_uid(item) != cluster.uid
        ],
    )

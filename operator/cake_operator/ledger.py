"""The GPU ledger: which GPUs each CakeCluster and CakeJob has reserved, and who waits for one."""

import asyncio
from collections.abc import Callable
from itertools import takewhile

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.jobs.job import CakeJob
from cake_operator.kube.gpu_pod_informer import GpuPodInformer
from cake_operator.kube.kinds import (
    CAKE_JOB,
    CLUSTER,
    POD,
    RESOURCE_CLAIM,
    ClusterKey,
    JobKey,
    Object,
)
from cake_operator.kube.store import ObjectStore
from cake_planner.inventory.occupancy import NOTHING_HELD, GpuOccupancy, gpu_occupancy
from cake_planner.placement.jobs import NO_GRANT, GpuAllocation
from cake_planner.schema.status import JobStatus, StageStatus

Key = ClusterKey | JobKey


class GpuLedger:
    """Keeps two reconcilers from handing out the same GPU.

    A reservation counts from the moment that it is planned, before its status is written.
    """

    def __init__(
        self, store: ObjectStore, gpu_pod_informer: GpuPodInformer, wake: Callable[[Key], None]
    ) -> None:
        self._gpu_pod_informer = gpu_pod_informer
        self._store = store
        self._wake = wake
        self._stages: dict[ClusterKey, list[StageStatus]] = {}
        self._allocations: dict[JobKey, GpuAllocation] = {}
        self._waiting: dict[Key, bool] = {}
        """The waiters, oldest first. True marks one that was woken and has not retried yet."""
        self._shared: tuple[object, GpuOccupancy] = None, NOTHING_HELD
        """The occupancy that all clusters share, and what it was computed from."""
        self.planning_lock = asyncio.Lock()
        """Held from reading the occupancy until the reservation, so that no two plans overlap."""

    def held(self, key: ClusterKey) -> GpuOccupancy:
        """The GPUs that this cluster must plan around. It counts as waiting until it reserves."""
        self.wait(key)
        return self.held_against(key)

    def wait(self, key: Key) -> None:
        self._waiting[key] = False

    def is_settled(self, key: ClusterKey) -> bool:
        """Whether the cluster's last pass left it with all the devices that it wants."""
        return key in self._stages and key not in self._waiting

    def is_behind(self, key: Key) -> bool:
        """Whether an older waiter was woken for a freed GPU and has not retried yet."""
        ahead = takewhile(lambda other: other != key, self._waiting)
        return any(self._waiting[other] for other in ahead)

    def held_against(self, key: Key) -> GpuOccupancy:
        pods = [*self._store.every(POD), *self._gpu_pod_informer.pods.values()]
        jobs, claims = self._store.every(CAKE_JOB), self._store.every(RESOURCE_CLAIM)
        # Only a cluster's metadata is read, so a new status alone is no change.
        clusters = [
            ({"metadata": cluster.manifest["metadata"]}, self._stages_of(cluster))
            for cluster in sorted(map(CakeCluster, self._store.every(CLUSTER)), key=lambda c: c.uid)
        ]
        if isinstance(key, JobKey):
            others = (job for job in map(CakeJob, jobs) if job.key != key)
            return gpu_occupancy(pods, clusters, map(self._with_status, others), None, claims)
        # The store replaces an object that changes, so nearly all of these compare by identity.
        sources = pods, clusters, jobs, claims, dict(self._allocations)
        if sources != self._shared[0]:
            statuses = map(self._with_status, map(CakeJob, jobs))
            self._shared = sources, gpu_occupancy(pods, clusters, statuses, None, claims)
        own = self._store.get(CLUSTER, *key)
        return self._shared[1].seen_by(key, self._stages_of(CakeCluster(own)) if own else ())

    def grant(self, key: JobKey, grant: GpuAllocation, waiting: bool) -> None:
        before, self._allocations[key] = self._allocations.get(key, NO_GRANT), grant
        if not waiting:
            self._waiting.pop(key, None)
        if before not in (NO_GRANT, grant):
            self.wake_waiting()

    def release_job(self, key: JobKey) -> None:
        """Frees the GPUs of a job that is gone, or whose status no longer lists them."""
        self._waiting.pop(key, None)
        self._allocations.pop(key, None)
        self.wake_waiting()

    def reserve(self, cluster: CakeCluster, stages: list[StageStatus], wants_more: bool) -> None:
        freed = _places(self._stages_of(cluster)) - _places(stages)
        self._stages[cluster.key] = stages
        if not wants_more:
            self._waiting.pop(cluster.key, None)
        if freed:
            self.wake_waiting()

    def release(self, key: ClusterKey) -> None:
        self._waiting.pop(key, None)
        if self._stages.pop(key, None) != []:
            self.wake_waiting()

    def gpu_pods_changed(self, node: str) -> None:
        self.wake_placed_on(node)
        self.wake_waiting()

    def wake_waiting(self) -> None:
        for key in self._waiting:
            self._waiting[key] = True
            self._wake(key)

    def wake_placed_on(self, node: str) -> None:
        """Queues the clusters and jobs that have a reservation on this node."""
        for key, stages in self._stages.items():
            if any(stage.node == node for stage in stages):
                self._wake(key)
        for job, grant in self._allocations.items():
            if node in grant.nodes:
                self._wake(job)

    def _with_status(self, job: CakeJob) -> tuple[Object, JobStatus]:
        granted = self._allocations.get(job.key)
        return job.manifest, job.parsed_status if granted is None else granted.status

    def _stages_of(self, cluster: CakeCluster) -> list[StageStatus]:
        reserved = self._stages.get(cluster.key)
        return cluster.parsed_status.stages if reserved is None else reserved


def _places(stages: list[StageStatus]) -> set[tuple[str, int]]:
    return {(stage.name, rank) for stage in stages for rank in range(stage.ranks)}

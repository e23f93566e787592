"""The informer: kopf's watches fill the object store and feed the work queues."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, cast

import aiohttp
import kopf
import msgspec

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.planning import could_speed_up
from cake_operator.jobs.job import CakeJob
from cake_operator.kube.api import PAGE_SIZE, KubeClient, KubeError
from cake_operator.kube.kinds import (
    BUDGET,
    CAKE_JOB,
    CLAIM,
    CLUSTER,
    DRA_KINDS,
    EVENT,
    GATEWAY,
    KINDS,
    NODE,
    POD,
    RESOURCE_CLAIM,
    RESOURCE_SLICE,
    WATCHED,
    ClusterKey,
    GatewayKey,
    JobKey,
    Kind,
    Object,
    dig,
    name_of,
)
from cake_operator.kube.store import ObjectStore, cluster_of, gateway_of, job_of
from cake_operator.ledger import GpuLedger, Key
from cake_planner.errors import CakeError
from cake_planner.inventory.occupancy import ENDED
from cake_planner.inventory.resource_slices import allocated_devices, with_slices

SWEEP_SECONDS = 600
RECONNECT_SECONDS = 2
FIRST_LIST_SECONDS = 15
SMALL_FLEET = 100
"""With up to this many nodes, `status.skipped` can list them all, and is kept complete."""

log = logging.getLogger(__name__)


class Informer:
    """Keeps the object store current, and queues the resources that a change affects."""

    def __init__(
        self, store: ObjectStore, ledger: GpuLedger, enqueue: Callable[[Key | GatewayKey], None]
    ) -> None:
        self._ledger = ledger
        self._store = store
        self._enqueue = enqueue
        self._first_listed: set[str] = set()
        """The uids that `fill` found and kopf has not listed yet."""
        self._relisted = asyncio.Event()
        self._kinds = list(WATCHED)

    def registry(self) -> kopf.OperatorRegistry:
        # Only event handlers are used, since any other makes kopf add finalizers or annotations.
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry)(kopf.login_via_client)
        for kind in self._kinds:
            kopf.on.event(kind.api_version, kind.plural, registry=registry)(self._on_event)
        return registry

    async def fill(self, api: KubeClient, kind: Kind) -> None:
        """Lists a kind into the store. A kopf index would do this in quadratic time."""
        try:
            async for page in api.pages(kind):
                for item in page["items"]:
                    self._first_listed.add(item["metadata"]["uid"])
                    self._store.put(item | {"apiVersion": kind.api_version, "kind": kind.name})
                    if kind in (CLUSTER, GATEWAY):
                        self._wake(item)
        except KubeError as error:
            if not (kind in (*DRA_KINDS, GATEWAY) and error.status == HTTPStatus.NOT_FOUND):
                raise
            if kind is GATEWAY:
                log.warning("There is no CakeGateway CRD; to use gateways, install it and restart")
            self._kinds.remove(kind)

    async def sweep(self, api: KubeClient) -> None:
        """Finds the deletions that a broken watch missed, which kopf's relist does not report."""
        await asyncio.sleep(FIRST_LIST_SECONDS)
        if self._first_listed:  # These objects were deleted between `fill` and kopf's own lists.
            self._relisted.set()
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._relisted.wait(), SWEEP_SECONDS)
            await asyncio.sleep(RECONNECT_SECONDS)  # One sweep serves all the watches that broke.
            self._relisted.clear()
            try:
                for kind in self._kinds:
                    held, existing = self._store.every(kind), await api.uids(kind)
                    for item in held:
                        if item["metadata"]["uid"] not in existing and self._store.drop(item):
                            self._wake(item)
            except (KubeError, aiohttp.ClientError, TimeoutError) as error:
                log.warning("Could not look for missed deletions: %s", error)
                self._relisted.set()

    async def _on_event(self, event: kopf.RawEvent, **_: Any) -> None:
        item = cast(Object, event["object"])
        take = self._store.drop if event["type"] == "DELETED" else self._store.put
        before = self._store.find_uid(KINDS[item["kind"]], item["metadata"]["uid"])
        if take(item):
            self._wake(item, before)
        if event["type"] is None and item["metadata"]["uid"] not in self._first_listed:
            self._relisted.set()
        self._first_listed.discard(item["metadata"]["uid"])

    def _wake(self, item: Object, before: Object | None = None) -> None:
        kind, namespace = KINDS[item["kind"]], item["metadata"].get("namespace", "")
        if kind is CLUSTER:
            self._enqueue(ClusterKey(namespace, name_of(item)))
        elif kind is CAKE_JOB:
            self._enqueue(JobKey(namespace, name_of(item)))
        elif kind is GATEWAY:
            self._enqueue(GatewayKey(namespace, name_of(item)))
        elif key := job_of(item) or gateway_of(item):
            self._enqueue(key)
        elif owner := cluster_of(item):
            self._enqueue(ClusterKey(namespace, owner))
        elif kind is EVENT:
            about = item["involvedObject"]
            subject = KINDS.get(about.get("kind"))
            held = subject and self._store.find_uid(subject, about.get("uid"))
            if held and (cluster_of(held) or job_of(held) or gateway_of(held)):
                self._wake(held)
        elif kind is NODE:
            self._wake_for_node([before, item] if before else [item])
        elif kind is RESOURCE_SLICE:
            if node := self._store.get(NODE, "", item["spec"].get("nodeName", "")):
                self._wake_for_node(with_slices([node], [item]))
        elif kind is RESOURCE_CLAIM:
            for name, _ in {*allocated_devices(item), *allocated_devices(before or {})}:
                self._ledger.gpu_pods_changed(name)
        else:
            for other in self._store.every(CLUSTER):
                if kind not in (CLAIM, BUDGET) or namespace == other["metadata"]["namespace"]:
                    self._wake(other)
            if kind is CLAIM:
                self.wake_jobs()
        if kind is POD and dig(item, "spec", "nodeName"):
            ended = dig(item, "status", "phase") in ENDED
            if ended or not self._store.has(item):
                self._ledger.wake_waiting()

    def _wake_for_node(self, versions: list[Object]) -> None:
        # Those on this node are queued first, since they must replan if it is lost.
        self._ledger.wake_placed_on(name_of(versions[0]))
        is_small = len(self._store.every(NODE)) <= SMALL_FLEET
        for cluster in map(CakeCluster, self._store.every(CLUSTER)):
            if is_small or self._is_affected(cluster, versions):
                self._enqueue(cluster.key)
        self.wake_jobs()

    def _is_affected(self, cluster: CakeCluster, versions: list[Object]) -> bool:
        """Whether a node's change can do more to a cluster than add to its `status.skipped`."""
        status, node = cluster.parsed_status, name_of(versions[0])
        stages = status.stages
        is_leaving = status.lost or {s.node for s in stages} & {s.node for s in status.skipped}
        if is_leaving or not (status.is_true("Planned") and self._ledger.is_settled(cluster.key)):
            return True
        # The spec, the status, a pod or a weight cache may name the node, each in several fields.
        parts = [self._store.find(kind, *cluster.key) for kind in (POD, CLAIM)]
        if msgspec.json.encode(node) in msgspec.json.encode([cluster.manifest, parts]):
            return True
        try:
            return any(could_speed_up(each, cluster.parsed_spec, stages) for each in versions)
        except CakeError:  # The pass reports it.
            return True

    def wake_jobs(self) -> None:
        """Queues the unfinished jobs, oldest first, so that the oldest gets a free GPU first."""
        jobs = (job for job in map(CakeJob, self._store.every(CAKE_JOB)) if not job.ended)
        for job in sorted(jobs, key=lambda job: job.manifest["metadata"]["creationTimestamp"]):
            self._enqueue(job.key)


def kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True
    # A watch must outlast any outage of the API server.
    settings.networking.error_backoffs = itertools.repeat(RECONNECT_SECONDS)
    settings.watching.reconnect_backoff = 1
    settings.watching.chunk_size = PAGE_SIZE
    for kind in WATCHED:
        if kind.labels:
            settings.watching.label_selectors[kind.api_version, kind.plural] = kind.labels
        if kind.fields:
            settings.watching.field_selectors[kind.api_version, kind.plural] = kind.fields
    return settings

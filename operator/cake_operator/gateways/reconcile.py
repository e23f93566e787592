"""The CakeGateway reconciler. Each pass polls the pods, applies the objects and reports."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

import aiohttp
import msgspec
from msgspec import structs

from cake_operator.clusters import images
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed, observe_parts
from cake_operator.gateways import objects
from cake_operator.gateways.access import can_wake
from cake_operator.gateways.gateway import ROLE, CakeGateway, gateways_in
from cake_operator.gateways.routes import SelectedCluster, has_address, routing_table
from cake_operator.gateways.status import status_of, waiting_for
from cake_operator.health.gateways import GatewayPoller
from cake_operator.health.readiness import PROGRESS
from cake_operator.health.status import event_about
from cake_operator.kube.api import KubeClient, KubeError
from cake_operator.kube.kinds import (
    CLUSTER,
    GATEWAY,
    ROUTES_ANNOTATION,
    ClusterKey,
    GatewayKey,
    Object,
    condition_is_true,
    name_of,
)
from cake_operator.kube.store import ObjectStore
from cake_operator.kube.workqueue import WorkQueue
from cake_operator.kube.writer import ObjectWriter
from cake_operator.resources import keys
from cake_operator.resources.pods import Image
from cake_operator.resources.services import service_for
from cake_planner.errors import CakeError
from cake_planner.schema.gateway_status import GatewayStatus
from cake_planner.schema.master_status import topology_digest
from cake_planner.schema.status import CakeGatewayStatus

REFRESH_RETRY_SECONDS = (2, 5, 15)
"""When to annotate a pod again. Its kubelet may see the annotation before the new ConfigMap."""

log = logging.getLogger(__name__)

Answers = Mapping[str, GatewayStatus | None]


@dataclass
class _LastPass:
    demand: dict[str, object] = field(default_factory=dict)
    """For each cluster, what its own pass reads from this gateway."""
    routes: str = ""
    routes_written_at: float = 0.0


class GatewayReconciler:
    def __init__(
        self,
        api: KubeClient,
        store: ObjectStore,
        poller: GatewayPoller,
        image: Image,
        queue: WorkQueue[GatewayKey],
        enqueue_cluster: Callable[[ClusterKey], None],
    ) -> None:
        self._api = api
        self._store = store
        self._writer = ObjectWriter(api, store)
        self._poller = poller
        self._image = image
        self._queue = queue
        self._enqueue_cluster = enqueue_cluster
        self._last: dict[GatewayKey, _LastPass] = {}

    def enqueue_all(self, namespace: str) -> None:
        for gateway in gateways_in(self._store, namespace):
            self._queue.add(gateway.key)

    async def reconcile(self, key: GatewayKey) -> bool:
        """Runs one pass. Returns False if it must be retried without waiting for a change."""
        manifest = self._store.get(GATEWAY, key.namespace, key.name)
        if manifest is None or "deletionTimestamp" in manifest["metadata"]:
            await self._poller.follow(key, {})
            self._last.pop(key, None)
            for item in self._store.present(CLUSTER, key.namespace):
                self._enqueue_cluster(CakeCluster(item).key)
            return True
        try:
            return await self._pass(CakeGateway(manifest))
        except (KubeError, aiohttp.ClientError, TimeoutError) as error:
            log.warning("%s: will try again: %s", key, str(error) or "no answer in time")
            return False

    async def _pass(self, gateway: CakeGateway) -> bool:
        last = self._last.setdefault(gateway.key, _LastPass())
        pods = {name_of(pod): pod for pod in self._observe(gateway).pods if has_address(pod)}
        answers = await self._poller.follow(gateway.key, pods)
        everyone = list(map(CakeCluster, self._store.present(CLUSTER, gateway.namespace)))
        self._pass_on_demand(gateway, everyone, answers, last)
        clusters = list(filter(gateway.selects, everyone))

        observed, secret = self._observe(gateway), gateway.parsed_status.peer_key_secret
        name, refusal = keys.current_secret(gateway, secret, observed.pods), None
        try:
            wanted = self._objects(gateway, clusters, observed, answers, name)
            if name != secret:
                await self._writer.create_secret(gateway, keys.new_secret(gateway, name))
                secret = name
            for item in wanted:
                live = observed.owned.get((item["kind"], name_of(item)))
                await self._writer.apply(gateway, item, live)
                if routes := item.get("data", {}).get(objects.ROUTES_FILE):
                    await self._refresh_routes(gateway, routes, pods, answers, last)
        except CakeError as error:
            refusal = error

        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        waiting = refusal or waiting_for(gateway, self._observe(gateway), answers)
        status = status_of(gateway, clusters, observed, waiting, self._image, now)
        await self._report(gateway, structs.replace(status, peer_key_secret=secret), now)
        return refusal is None

    def _observe(self, gateway: CakeGateway) -> Observed:
        return observe_parts(self._store, gateway, str(gateway.key))

    def _pass_on_demand(
        self, gateway: CakeGateway, clusters: list[CakeCluster], answers: Answers, last: _LastPass
    ) -> None:
        """Queues the clusters that this gateway may now wake or let sleep, or no longer."""
        models = [model for answer in answers.values() if answer for model in answer.models]
        listed, wanted = {m.name for m in models}, {m.name for m in models if m.waiting > 0}
        demand: dict[str, object] = {
            c.name: (gateway.selects(c), can_wake(gateway, c), c.name in listed, c.name in wanted)
            for c in clusters
        }
        for cluster in clusters:
            if demand[cluster.name] != last.demand.get(cluster.name):
                self._enqueue_cluster(cluster.key)
        last.demand = demand

    def _objects(
        self,
        gateway: CakeGateway,
        clusters: Sequence[CakeCluster],
        observed: Observed,
        answers: Answers,
        peer_secret: str,
    ) -> list[Object]:
        """The Service comes first, so that a name conflict shows before any pod is created."""
        selected = [SelectedCluster(c, observe_parts(self._store, c, c.name)) for c in clusters]
        # A pod that drains is not ready but answers, and still has its stored responses.
        peers = [
            pod
            for pod in filter(has_address, observed.pods)
            if condition_is_true(pod, "Ready") or answers.get(name_of(pod))
        ]
        image = images.choose(gateway, observed, self._image)
        cluster_keys = [ref for each in selected for ref in each.keys.secrets]
        return [
            service_for(gateway, ROLE, gateway.parsed_spec.api),
            objects.config_map(gateway, routing_table(selected, peers)),
            objects.deployment(gateway, image, peer_secret, cluster_keys),
            objects.budget(gateway),
        ]

    async def _refresh_routes(
        self,
        gateway: CakeGateway,
        text: str,
        pods: Mapping[str, Object],
        answers: Answers,
        last: _LastPass,
    ) -> None:
        if (routes := topology_digest(text)) != last.routes:
            last.routes, last.routes_written_at = routes, time.monotonic()
        waited = time.monotonic() - last.routes_written_at
        retries = [seconds - waited for seconds in REFRESH_RETRY_SECONDS if seconds > waited]
        stale = [pods[n] for n, answer in answers.items() if not answer or answer.routes != routes]
        for pod in stale:
            with suppress(KubeError):  # The pod may be gone, and the kubelet catches up anyway.
                await self._writer.refresh_volumes(
                    pod, ROUTES_ANNOTATION, f"{routes}-{len(retries)}"
                )
        if stale and retries:
            self._queue.add_later(gateway.key, retries[0])

    async def _report(self, gateway: CakeGateway, status: CakeGatewayStatus, now: str) -> None:
        if (written := msgspec.to_builtins(status)) == gateway.manifest.get("status"):
            return
        if self._store.put(await self._api.apply_status(gateway.manifest, written)):
            self._queue.add(gateway.key)  # The next pass builds on the new status.
        old, new = gateway.parsed_status.condition("Ready"), status.conditions[0]
        if not old or old.reason != new.reason:
            log.info("%s: %s: %r", gateway.key, new.reason, new.message)
            subject = gateway.reference | {"namespace": gateway.namespace}
            is_routine = new.reason in PROGRESS
            await self._api.create(event_about(subject, new.reason, new.message, is_routine, now))

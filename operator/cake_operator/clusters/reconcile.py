"""The CakeCluster reconciler. Each pass observes, decides, applies and writes the status."""

import asyncio
import logging
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime

import aiohttp
import msgspec
from msgspec import structs

from cake_operator.clusters import disruption
from cake_operator.clusters.admission import AdmissionCheck
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.decide import Decision, decide
from cake_operator.clusters.live import live_pipelines
from cake_operator.clusters.observed import Observed, observe
from cake_operator.clusters.planning import CachedPlanner
from cake_operator.clusters.sleep_tracker import SleepTracker
from cake_operator.health.gateways import GatewayPoller
from cake_operator.health.masters import MasterPoller
from cake_operator.health.readiness import PROGRESS, PipelineHealth, Readiness
from cake_operator.health.routing import routing_patches
from cake_operator.health.status import events_for, status_of
from cake_operator.kube.api import REFUSALS, KubeClient, KubeError
from cake_operator.kube.kinds import (
    BUDGET,
    CLUSTER,
    SERVICE,
    TOPOLOGY_ANNOTATION,
    ClusterKey,
    Object,
    name_of,
)
from cake_operator.kube.store import ObjectStore
from cake_operator.kube.workqueue import WorkQueue
from cake_operator.kube.writer import ObjectWriter
from cake_operator.ledger import GpuLedger
from cake_operator.resources import keys
from cake_operator.resources.pods import Image
from cake_planner.errors import CakeError
from cake_planner.schema.status import ClusterStatus

__all__ = ["REFUSALS", "ClusterReconciler"]

DRAIN_POLL_SECONDS = 1.0

log = logging.getLogger(__name__)


class ClusterReconciler:
    def __init__(
        self,
        api: KubeClient,
        store: ObjectStore,
        ledger: GpuLedger,
        masters: MasterPoller,
        image: Image,
        queue: WorkQueue[ClusterKey],
        gateways: GatewayPoller | None = None,
    ) -> None:
        self._api = api
        self._store = store
        self._writer = ObjectWriter(api, store)
        self._ledger = ledger
        self._masters = masters
        self._image = image
        self._queue = queue
        gateways = gateways or GatewayPoller(masters.session, lambda _: None, queue.add)
        self._sleep = SleepTracker(store, ledger, masters, gateways, queue.add)
        self._planners: dict[ClusterKey, CachedPlanner] = defaultdict(CachedPlanner)
        self._admission: dict[ClusterKey, AdmissionCheck] = defaultdict(lambda: AdmissionCheck(api))

    async def reconcile(self, key: ClusterKey) -> bool:
        """Runs one pass. Returns False if it must be retried without waiting for a change."""
        manifest = self._store.get(CLUSTER, *key)
        if manifest is None or "deletionTimestamp" in manifest["metadata"]:
            await self._masters.follow(key, {})
            self._planners.pop(key, None)
            self._admission.pop(key, None)
            self._sleep.forget(key)
            self._ledger.release(key)
            return True
        try:
            return await self._pass(key, CakeCluster(manifest))
        except (KubeError, aiohttp.ClientError, TimeoutError) as error:
            log.warning("%s: will try again: %s", key, str(error) or "no answer in time")
            return False

    async def _pass(self, key: ClusterKey, cluster: CakeCluster) -> bool:
        sleep = await self._sleep.review(cluster)
        async with self._ledger.planning_lock:
            sleep = replace(sleep, idle_holders=self._sleep.idle_holders(key))
            observed = observe(self._store, cluster)
            # A pass that fails may leave the poll of a master that has since been replaced.
            answers = self._masters.answers(key, observed.deployed_pods)
            observed = replace(observed, held=self._ledger.held(key), answers=answers)
            planner = self._planners[key]
            decision = await asyncio.to_thread(
                decide, cluster, observed, self._image, planner, sleep
            )
            reserved = self._sleep.record(cluster, observed, sleep, decision)
            self._ledger.reserve(cluster, reserved, decision.wants_devices)
        await self._delete(key, decision.lost_nodes.stranded, force=True)
        refusal, secret = None, cluster.parsed_status.cluster_key_secret
        try:
            await self._admission[key].check(decision.workloads, observed)
        except CakeError as error:
            refusal, decision = error, decision.refused(cluster, error)
            reserved = self._sleep.record(cluster, observed, sleep, decision)
            self._ledger.reserve(cluster, reserved, wants_more=False)
        budget, budget_seconds = disruption.budget(cluster, decision.status, observed)
        try:
            await self._set_budget(cluster, budget, observed)
            if (name := keys.secret_name(cluster, observed.pods)) != secret:
                await self._writer.create_secret(cluster, keys.new_secret(cluster, name))
                secret = name
            for wanted in decision.objects:
                await self._writer.apply(
                    cluster, wanted, observed.owned.get((wanted["kind"], name_of(wanted)))
                )
            await self._delete(key, decision.obsolete)
        except CakeError as error:
            refusal = error
        status = structs.replace(decision.status, cluster_key_secret=secret)
        decision = replace(decision, status=status)
        # No watch tells when a grace period ends, a drain is overdue, or a master becomes idle.
        live = live_pipelines(cluster, observed)
        is_finishing = any(live[entry.pipeline].route for entry in status.draining)
        timers = decision.lost_nodes.seconds_left, budget_seconds, is_finishing * DRAIN_POLL_SECONDS
        if seconds := min(filter(None, timers), default=None):
            self._queue.add_later(key, seconds)

        readiness = await self._route(key, cluster, status)
        if self._masters.answers(key).keys() - answers.keys():
            self._queue.add(key)  # A master's first status may call for a memory correction.
        blocker = decision.shortfall if decision.has_stale_pipeline else decision.blocker
        waiting = refusal or _with_scheduler(blocker, readiness.unscheduled)
        waiting = waiting or _with_rollout(readiness.waiting, decision.rollout)
        readiness = replace(readiness, waiting=waiting or decision.shortfall or decision.adapters)
        await self._report(key, cluster, decision, readiness)
        self._sleep.finish(cluster, sleep, decision, is_refused=refusal is not None)
        return refusal is None

    async def _set_budget(
        self, cluster: CakeCluster, budget: Object | None, observed: Observed
    ) -> None:
        live = [item for (kind, _), item in observed.owned.items() if kind == BUDGET.name]
        if budget:
            await self._writer.apply(cluster, budget, next(iter(live), None))
        else:
            await self._delete(cluster.key, live)

    async def _route(
        self, key: ClusterKey, cluster: CakeCluster, status: ClusterStatus
    ) -> Readiness:
        """Polls the masters, and points the Service at those that should get requests."""
        observed = observe(self._store, cluster)
        pipelines = PipelineHealth.of_stages(cluster, status.stages, observed)
        readiness = await self._check_readiness(key, pipelines)
        answers, draining = self._masters.answers(key), {each.pipeline for each in status.draining}
        if service := observed.owned.get((SERVICE.name, cluster.name)):
            for item, patch in routing_patches(service, pipelines, answers, draining):
                self._store.put(await self._api.merge(item, patch))
        # A pipeline also counts while its old split serves and the new one loads.
        live = live_pipelines(cluster, replace(observed, answers=answers))
        serving = sum(bool(live[number].route) for number in pipelines)
        return replace(readiness, replicas=max(readiness.replicas, serving))

    async def _check_readiness(
        self, key: ClusterKey, pipelines: dict[int, PipelineHealth]
    ) -> Readiness:
        await self._delete(key, [pod for each in pipelines.values() for pod in each.stuck_pods])
        pods = {number: pod for number, each in pipelines.items() if (pod := each.master_pod)}
        answers = await self._masters.follow(key, pods)
        for number, answer in answers.items():
            if answer and answer.topology != pipelines[number].topology:
                topology = pipelines[number].topology
                await self._writer.refresh_volumes(pods[number], TOPOLOGY_ANNOTATION, topology)
        return Readiness.of(pipelines, answers)

    async def _delete(self, key: ClusterKey, items: list[Object], force: bool = False) -> None:
        for item in items:
            await self._api.delete(item, force)
            self._store.drop(item)
            log.info("%s: deleted %s %s", key, item["kind"], name_of(item))
            self._queue.add(key)

    async def _report(
        self,
        key: ClusterKey,
        cluster: CakeCluster,
        decision: Decision,
        readiness: Readiness,
    ) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        status = status_of(cluster, decision, readiness, now)
        if (written := msgspec.to_builtins(status)) == cluster.manifest.get("status"):
            return
        latest = CakeCluster(self._store.get(CLUSTER, *key) or {})
        if latest.parsed_status.placement_digest != cluster.parsed_status.placement_digest:
            return  # A replan was requested during this pass, and must not be overwritten.
        if self._store.put(await self._api.apply_status(cluster.manifest, written)):
            self._queue.add(key)  # The next pass builds on the new status.
        for event in events_for(cluster, status, now):
            log.info("%s: %s: %r", key, event["reason"], event["message"])
            await self._api.create(event)


def _with_rollout(waiting: CakeError | None, rollout: CakeError | None) -> CakeError | None:
    if not (waiting and rollout):
        return waiting or rollout
    reason = rollout.reason if waiting.reason in PROGRESS else waiting.reason
    return CakeError(f"{str(waiting)[:900]}; {rollout}", reason)


def _with_scheduler(blocker: CakeError | None, stuck: CakeError | None) -> CakeError | None:
    """When no other plan fits, adds the scheduler's message about the last plan's pods."""
    if blocker and blocker.reason == "NoFit" and stuck:
        return CakeError(f"{str(stuck)[:400]}; {blocker}", blocker.reason)
    return blocker

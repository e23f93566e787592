"""Gives each cluster's pass what `sleep.py` needs, and remembers who may give way to whom.

A cluster never writes another's status. It asks, and the other's own pass checks and gives way.
All of this is rebuilt by the first passes after a restart of the operator.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from cake_operator.clusters import sleep
from cake_operator.clusters.activity import activity_of
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.decision import Decision
from cake_operator.clusters.live import live_pipelines
from cake_operator.clusters.observed import Observed, observe_parts
from cake_operator.clusters.sleep import SleepDecision, SleepInputs
from cake_operator.gateways.access import can_wake
from cake_operator.gateways.gateway import CakeGateway, gateways_in
from cake_operator.health.gateways import GatewayPoller
from cake_operator.health.masters import MasterPoller
from cake_operator.kube.kinds import CLUSTER, ClusterKey
from cake_operator.kube.store import ObjectStore
from cake_operator.ledger import GpuLedger
from cake_planner.schema.status import StageStatus

CLOCK_TOLERANCE_SECONDS = 1.0
"""Two polls of one idle master agree on the time of its last request at least this well."""
STOPPING = -math.inf
"""Sorts a sleeping cluster that still holds GPUs before every idle one."""


class SleepTracker:
    def __init__(
        self,
        store: ObjectStore,
        ledger: GpuLedger,
        masters: MasterPoller,
        gateways: GatewayPoller,
        enqueue: Callable[[ClusterKey], None],
    ) -> None:
        self._store = store
        self._ledger = ledger
        self._masters = masters
        self._gateways = gateways
        self._enqueue = enqueue
        self._idle_since: dict[ClusterKey, float] = {}
        """The clusters that may give way, each with the Unix time of its last request."""
        self._asked_by: dict[ClusterKey, ClusterKey] = {}
        self._settled: dict[ClusterKey, tuple[str, int]] = {}
        """The uid and generation of each cluster whose pods run that spec and no earlier one."""

    async def review(self, cluster: CakeCluster) -> SleepDecision:
        """A cluster falls asleep only on responses that were fetched for that decision."""
        gateways = [g for g in gateways_in(self._store, cluster.namespace) if g.selects(cluster)]
        if not gateways:
            return sleep.AWAKE
        decision = sleep.decide(self._inputs(cluster, gateways))
        if not decision.asleep or cluster.parsed_status.sleep:
            return decision
        answered = [await self._gateways.refresh(gateway.key) for gateway in gateways]
        if not all([*answered, await self._masters.refresh(cluster.key)]):
            return SleepDecision(recheck_seconds=sleep.RECHECK_SECONDS)
        # If it has had a request since it was asked, another may now be the longest idle.
        self._offer(cluster.key, sleep.decide(self._inputs(cluster, gateways)).idle_since)
        return sleep.decide(self._inputs(cluster, gateways))

    def idle_holders(self, waker: ClusterKey) -> list[str]:
        """The others that may give way, longest idle first, as the ledger names them."""
        in_order = sorted(self._idle_since, key=self._idle_since.__getitem__)
        return [_holder(key) for key in in_order if key != waker]

    def record(
        self, cluster: CakeCluster, observed: Observed, review: SleepDecision, decision: Decision
    ) -> list[StageStatus]:
        """Takes note of a pass's decision, and returns the stages to reserve in the ledger."""
        key, status = cluster.key, decision.status
        lacks_devices = decision.wants_devices or decision.blocker is decision.lost_nodes.hold
        if decision.rollout or (decision.blocker and not lacks_devices):
            self._settled.pop(key, None)
        elif status.lost or not decision.blocker:  # Otherwise an edit may be what does not fit.
            self._settled[key] = cluster.uid, cluster.generation
        self._ask(key, status.waiting_for if decision.nominated else [])
        if status.sleep and sleep.has_workers(observed):
            # Its GPUs come free together, or a waker would settle for whichever came first.
            self._offer(key, STOPPING)
            return status.stopped_stages
        if self._idle_since.get(key) == STOPPING:
            self._enqueue(key)  # It may wake, now that this pass releases its GPUs.
        self._offer(key, review.idle_since if status.stages and key in self._settled else None)
        return list({stage.name: stage for stage in (*status.stages, *decision.nominated)}.values())

    def forget(self, key: ClusterKey) -> None:
        self._settled.pop(key, None)
        self._ask(key, [])
        self._offer(key, None)

    def _offer(self, key: ClusterKey, idle_since: float | None) -> None:
        before = self._idle_since.get(key)
        if before == idle_since or (
            before and idle_since and abs(before - idle_since) < CLOCK_TOLERANCE_SECONDS
        ):
            return
        self._asked_by.pop(key, None)
        if idle_since is None:
            del self._idle_since[key]
        else:
            self._idle_since[key] = idle_since
        self._ledger.wake_waiting()  # The oldest waiter comes first, so that none starves.

    def _ask(self, waker: ClusterKey, holders: list[str]) -> None:
        before = self._asked_by
        self._asked_by = {key: other for key, other in before.items() if other != waker}
        for key in self._idle_since if holders else ():
            if _holder(key) in holders and key not in self._asked_by:
                self._asked_by[key] = waker
                if key not in before:
                    self._enqueue(key)

    def _inputs(self, cluster: CakeCluster, gateways: list[CakeGateway]) -> SleepInputs:
        observed = observe_parts(self._store, cluster, cluster.name)
        answers = self._masters.answers(cluster.key, observed.deployed_pods)
        live = live_pipelines(cluster, replace(observed, answers=answers))
        ages = self._masters.ages(cluster.key)
        wakers = [gateway for gateway in gateways if can_wake(gateway, cluster)]
        reports = [
            (gateway, model, self._gateways.ages(gateway.key)[pod])
            for gateway in gateways
            for pod, answer in self._gateways.answers(gateway.key).items()
            for model in (answer.models if answer else ())
            if model.name == cluster.name
        ]
        asker = self._asked_by.get(cluster.key)
        return SleepInputs(
            cluster.parsed_status,
            observed.now,
            cluster.idle_seconds if wakers else None,
            activity_of(
                ((pipeline, ages.get(number, 0)) for number, pipeline in live.items()),
                ((model, age) for _, model, age in reports),
            ),
            is_listed=any(gateway in wakers for gateway, _, _ in reports),
            is_updating=self._settled.get(cluster.key) != (cluster.uid, cluster.generation),
            holds_gpus=sleep.has_workers(observed) or self._idle_since.get(cluster.key) == STOPPING,
            asked_by=_holder(asker) if asker else "",
        )


def _holder(key: ClusterKey) -> str:
    return f"{CLUSTER.name} {key}"

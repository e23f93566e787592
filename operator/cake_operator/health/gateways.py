"""Polls each gateway pod's `/status`, in which the operator learns of waiting requests."""

from collections.abc import Callable

import aiohttp

from cake_operator.health.polling import StatusPoller
from cake_operator.kube.kinds import ClusterKey, GatewayKey
from cake_planner.schema.gateway_status import GatewayStatus

BUSY_POLL_SECONDS = 0.5
READY_POLL_SECONDS = 2.0


class GatewayPoller(StatusPoller[GatewayKey, str, GatewayStatus]):
    """Knows a gateway's pods by their names."""

    answer_type = GatewayStatus

    def __init__(
        self,
        session: aiohttp.ClientSession,
        wake: Callable[[GatewayKey], None],
        enqueue_cluster: Callable[[ClusterKey], None],
    ) -> None:
        super().__init__(session, wake)
        self._enqueue_cluster = enqueue_cluster

    def _period(self, last: GatewayStatus | None) -> float:
        is_steady = last and all(model.state == "ready" for model in last.models)
        return READY_POLL_SECONDS if is_steady else BUSY_POLL_SECONDS

    def _summary(self, answer: GatewayStatus | None) -> object:
        return answer and answer.routes

    def _changed(
        self, key: GatewayKey, before: GatewayStatus | None, after: GatewayStatus | None
    ) -> None:
        """A gateway's pass could not do this: it may miss a response that a cluster's has read."""
        for name, _ in sorted(_demand(before) ^ _demand(after)):
            self._enqueue_cluster(ClusterKey(key.namespace, name))


def _demand(answer: GatewayStatus | None) -> set[tuple[str, bool]]:
    """Each listed model, and whether requests wait for it."""
    return {(model.name, model.waiting > 0) for model in answer.models} if answer else set()

"""Polls each gateway pod's `/status`, in which the operator learns of waiting requests."""

from cake_operator.health.polling import StatusPoller
from cake_operator.kube.kinds import GatewayKey
from cake_planner.schema.gateway_status import GatewayStatus

BUSY_POLL_SECONDS = 0.5
READY_POLL_SECONDS = 2.0


class GatewayPoller(StatusPoller[GatewayKey, str, GatewayStatus]):
    """Knows a gateway's pods by their names."""

    answer_type = GatewayStatus

    def _period(self, last: GatewayStatus | None) -> float:
        is_steady = last and all(model.state == "ready" for model in last.models)
        return READY_POLL_SECONDS if is_steady else BUSY_POLL_SECONDS

    def _summary(self, answer: GatewayStatus | None) -> object:
        return answer and (answer.routes, [(m.name, m.waiting > 0) for m in answer.models])

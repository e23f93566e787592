"""Polls each master's `/status`, and queues its cluster when the response changes its status."""

from cake_operator.health.polling import (
    LARGEST_ANSWER_BYTES,
    MISSES_FORGIVEN,
    TIMEOUT,
    StatusPoller,
)
from cake_operator.health.readiness import status_summary
from cake_operator.kube.kinds import ClusterKey
from cake_planner.schema.master_status import MasterStatus

__all__ = ["LARGEST_ANSWER_BYTES", "MISSES_FORGIVEN", "TIMEOUT", "MasterPoller"]

BUSY_POLL_SECONDS = 1.0
READY_POLL_SECONDS = 3.0


class MasterPoller(StatusPoller[ClusterKey, int, MasterStatus]):
    """Knows a cluster's masters by the numbers of their pipelines."""

    answer_type = MasterStatus

    def _period(self, last: MasterStatus | None) -> float:
        is_steady = last and last.state == "ready" and not last.next_route
        return READY_POLL_SECONDS if is_steady else BUSY_POLL_SECONDS

    def _summary(self, answer: MasterStatus | None) -> object:
        return status_summary(answer)

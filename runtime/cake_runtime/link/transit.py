"""Measures how long a link's frames are in transit, from acks and the sender's clock. Pure."""

import math
from collections import deque

SAMPLE_SECONDS = 0.05
"""Small frames are timed at this interval. Those in between are assumed to take as long as the last
timed one."""
LARGE_BYTES = 128 << 10
"""A frame of this size is always timed, because an ack costs little beside it."""


class TransitTimer:
    def __init__(self) -> None:
        self.awaited: deque[tuple[float, bool]] = deque()
        """For each unacknowledged frame, when it was sent and whether it is small."""
        self._seconds = self._small_frame_seconds = 0.0
        self._counted_until = self._sampled_at = -math.inf
        self._best_round_trip = math.inf

    @property
    def fresh(self) -> bool:
        """Whether no small frame has been timed yet. One is needed to estimate an ack's own
        delay."""
        return self._sampled_at == -math.inf

    def sent(self, now: float, size: int) -> bool:
        """Records a frame, and returns whether to ask for an ack of it."""
        small = size < LARGE_BYTES
        if small and not self.awaited and now - self._sampled_at < SAMPLE_SECONDS:
            self._count(now, now + self._small_frame_seconds)
            return False
        if small:
            self._sampled_at = now
        self.awaited.append((now, small))
        return True

    def probed(self, now: float) -> None:
        """Records a request for an ack that follows no frame."""
        self._sampled_at = now
        self.awaited.append((now, True))

    def confirmed(self, now: float) -> None:
        sent, small = self.awaited.popleft()
        self._best_round_trip = min(self._best_round_trip, now - sent)
        arrived = now - self.ack_delay
        self._count(sent, arrived)
        if small:
            self._small_frame_seconds = arrived - sent

    def seconds(self, now: float) -> float:
        """The total time for which at least one frame has been in transit."""
        if not self.awaited:
            return self._seconds
        return self._seconds + self._uncounted(self.awaited[0][0], now - self.ack_delay)

    @property
    def ack_delay(self) -> float:
        return self._best_round_trip / 2 if self._best_round_trip < math.inf else 0.0

    def _uncounted(self, start: float, end: float) -> float:
        return max(end - max(start, self._counted_until), 0.0)

    def _count(self, start: float, end: float) -> None:
        self._seconds += self._uncounted(start, end)
        self._counted_until = max(self._counted_until, end)

"""Counts open requests, and the time since the last one ended."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Activity:
    def __init__(self) -> None:
        self.open = 0
        self._ended_at: float | None = None

    @contextmanager
    def request(self) -> Iterator[None]:
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1
            self._ended_at = time.monotonic()

    def idle_seconds(self) -> float | None:
        """None if there has been no request."""
        if self.open:
            return 0.0
        return None if self._ended_at is None else time.monotonic() - self._ended_at

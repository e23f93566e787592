"""A log for events that repeat, or that anyone on the network can cause."""

import logging
import math
import time

PERIOD_SECONDS = 3600.0
MAX_WARNINGS = 256


class ThrottledLog:
    """In each period, logs each distinct warning once, and at most `MAX_WARNINGS` of them."""

    def __init__(self, log: logging.Logger, period_seconds: float | None = None) -> None:
        self._log, self._period_seconds = log, period_seconds or PERIOD_SECONDS
        self._logged: set[str] = set()
        self._period_end = -math.inf

    def warning(self, text: str) -> None:
        if (now := time.monotonic()) >= self._period_end:
            self._logged, self._period_end = set(), now + self._period_seconds
        if text not in self._logged and len(self._logged) < MAX_WARNINGS:
            self._logged.add(text)
            self._log.warning("%s", text)

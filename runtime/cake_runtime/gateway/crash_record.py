"""Judges whether one request is what makes its masters crash. Pure.

A request that was open when a master crashed is a suspect until it has got further. Suspects resume
one at a time, so the one that crashes a second master is found without the others.
"""

from typing import Literal

from cake_runtime.api.relay.messages import MAX_ISOLATION_SECONDS

ISOLATION_SECONDS = 10.0
"""A suspect waits this long to run alone, and then runs beside the others."""
_GROWTH = 4
"""That time grows by this factor with each crash that the request shared with others."""
TOKENS_TO_CLEAR = 2
"""One would not do, because it comes from a prefill, and the fault may be in decoding."""
MAX_BREAKS = 8
"""The most broken connections, crashes among them, that a request may have at one position."""

Verdict = Literal["retry", "crashes", "breaks"]


class CrashRecord:
    def __init__(self) -> None:
        self._crashes = self._breaks = 0

    @property
    def suspect(self) -> bool:
        return self._crashes > 0

    @property
    def isolation_seconds(self) -> float:
        return float(min(ISOLATION_SECONDS * _GROWTH ** (self._crashes - 1), MAX_ISOLATION_SECONDS))

    def record_break(self, crashed: bool, alone: bool) -> Verdict:
        if crashed and alone and self.suspect:
            return "crashes"
        self._crashes, self._breaks = self._crashes + crashed, self._breaks + 1
        return "breaks" if self._breaks >= MAX_BREAKS else "retry"

    def record_progress(self, tokens: int) -> None:
        """`tokens` is how far the request's furthest choice has got since the last break."""
        if tokens >= TOKENS_TO_CLEAR:
            self._crashes = self._breaks = 0

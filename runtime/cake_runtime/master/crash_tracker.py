"""Finds the request that crashes a stage each time it runs, so that it alone fails. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

BREAKS_TO_ISOLATE = 2
"""A request that was in flight at this many breaks of the route is replayed alone."""
BREAKS_TO_FAIL = 4
LINK_BREAK_WEIGHT = 0.25
"""A break that every worker outlives is most likely the network's fault, so it counts this much."""
TOKENS_TO_CLEAR = 8
"""A request's breaks are forgotten once it has run this far past them. One token would not do,
because a replay gives its first from a prefill, and the fault may be in decoding."""


class Tracked(Protocol):
    computed: int
    """How many of its tokens have been through the pipeline."""

    @property
    def finish(self) -> str | None: ...


_R = TypeVar("_R", bound=Tracked)


@dataclass(slots=True)
class _Record:
    breaks: float = 0
    position: int = 0
    """The furthest token that was in flight at a break."""


class CrashTracker(Generic[_R]):
    def __init__(self) -> None:
        self._records: dict[_R, _Record] = {}
        self._last_break: list[_Record] = []
        self._processes: set[str] = set()

    def record_route(self, processes: Collection[str]) -> None:
        """Takes the ids of a new route's worker processes. An older worker's id is empty."""
        if "" not in processes and self._processes <= set(processes):
            for record in self._last_break:
                record.breaks -= 1 - LINK_BREAK_WEIGHT
        self._last_break, self._processes = [], set(processes)

    def record_break(self, in_flight: Mapping[_R, int]) -> list[_R]:
        """Counts a break against each request in flight, which comes with the tokens that it had
        sent. Returns the requests that must now fail."""
        for request, sent in in_flight.items():
            record = self._records.setdefault(request, _Record())
            record.breaks, record.position = record.breaks + 1, max(record.position, sent)
            self._last_break.append(record)
        failed = [r for r, record in self._records.items() if record.breaks >= BREAKS_TO_FAIL]
        if failed:  # That explains the breaks of the others.
            self._records.clear()
        return failed

    def isolated(self) -> _R | None:
        """The request that must run alone, if any. The one that is quickest to judge goes first."""
        self._records = {
            request: record
            for request, record in self._records.items()
            if not request.finish and request.computed < record.position + TOKENS_TO_CLEAR
        }
        suspects = (r for r, record in self._records.items() if record.breaks >= BREAKS_TO_ISOLATE)
        return min(suspects, key=lambda request: self._records[request].position, default=None)

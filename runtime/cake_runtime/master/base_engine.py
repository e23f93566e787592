"""What every engine that serves clients has: a bounded queue, a deadline for failovers, and a
search for the request that crashes a stage."""

import asyncio
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, Protocol, TypeVar

from cake_planner.errors import CakeError
from cake_runtime.activity import Activity
from cake_runtime.batch import Chunk
from cake_runtime.link.messages import SendStamp
from cake_runtime.master.crash_tracker import BREAKS_TO_FAIL, CrashTracker, Tracked
from cake_runtime.master.dispatcher import Dispatcher
from cake_runtime.master.limits import BatchLimits

FAILOVER_SECONDS = 900
"""This is long because a failover may have to download weights."""
MAX_QUEUE = 1024

_R = TypeVar("_R", bound=Tracked)


class RequestObserver(Protocol):
    """Follows one request, for tracing. All methods but `interrupted` are called at every step."""

    def sending(self, chunk: Chunk) -> None: ...

    def returned(self, chunk: Chunk, stamp: SendStamp) -> None: ...

    def advanced(self) -> None: ...

    def interrupted(self, cause: str) -> None: ...


class BaseEngine(ABC, Generic[_R]):
    def __init__(self, failover_seconds: float, max_queue: int) -> None:
        self.context: int | None = None
        """The context of the latest route."""
        self.first_ready_at: float | None = None
        self.crashes = CrashTracker[_R]()
        self._failover_seconds = failover_seconds
        self._max_queue = max_queue
        self._wakeups: dict[_R, asyncio.Event] = {}
        """The open requests, each with the event that its client waits for."""
        self._observers: dict[_R, RequestObserver] = {}
        self._dispatcher: Dispatcher | None = None
        """None while there is no route."""
        self._uploads = Activity()
        self._arriving = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._interrupted: dict[_R, int] = {}
        """The requests that were in flight when the route last ended, with their `sent`."""

    def busy(self) -> bool:
        return bool(self._uploads.open or self._arriving or self._wakeups)

    def upload(self) -> AbstractContextManager[None]:
        """Makes a drain wait for a request that is being received. It takes no queue space."""
        return self._uploads.request()

    @contextmanager
    def place_in_queue(self, count: int = 1) -> Iterator[None]:
        """Reserves queue space while a request is prepared, so a burst is refused before
        tokenizing."""
        if self._arriving + self._queued() + count > self._max_queue:
            raise CakeError(f"{self._max_queue} requests are waiting; try again soon", "QueueFull")
        self._arriving += count
        try:
            yield
        finally:
            self._arriving -= count

    def record_route(self, processes: Collection[str]) -> None:
        self.crashes.record_route(processes)

    def explain_pause(self, cause: str) -> None:
        """A cause means that a fault ended the route, and not a change of the topology."""
        for observer in self._observers.values():
            observer.interrupted(cause)
        if cause:
            interrupted = {r: sent for r, sent in self._interrupted.items() if not r.finish}
            self._interrupted = {}
            error = (
                f"a stage failed each of the {BREAKS_TO_FAIL} times that this request ran, "
                f"even alone ({cause}); change the request, and see the stage's log"
            )
            self._fail(self.crashes.record_break(interrupted), error, "RequestCrashedStage")

    def abort(self, error: str) -> None:
        self._fail(self._wakeups, error)
        self._cancel_deadline()

    @abstractmethod
    def _queued(self) -> int:
        """How many requests count against the queue's limit."""

    @abstractmethod
    def _fail(self, requests: Iterable[_R], error: str, reason: str = "GenerationFailed") -> None:
        """Ends those that are unfinished, and wakes their clients."""

    @abstractmethod
    def _fill_pipeline(self) -> None:
        """Sends every batch that the route has room for."""

    @contextmanager
    def _open(self, request: _R, observer: RequestObserver | None) -> Iterator[asyncio.Event]:
        """Keeps a request among the open ones, and yields the event that wakes its client."""
        wakeup = self._wakeups[request] = asyncio.Event()
        if observer:
            self._observers[request] = observer
        if not self._dispatcher:
            self._set_deadline()
        # Scheduling is deferred so that requests that arrive together share a batch.
        asyncio.get_running_loop().call_soon(self._fill_pipeline)
        try:
            yield wakeup
        finally:
            del self._wakeups[request]
            self._observers.pop(request, None)

    def _record_start(self, limits: BatchLimits | None) -> None:
        self.first_ready_at = self.first_ready_at or time.monotonic()
        if limits and limits.context < sys.maxsize:
            self.context = limits.context

    def _record_pause(self, interrupted: dict[_R, int]) -> None:
        self._dispatcher, self._interrupted = None, interrupted
        self._set_deadline()
        self.explain_pause("")

    def _set_deadline(self) -> None:
        if self._wakeups and not self._deadline:
            error = (
                f"the pipeline broke, and gave no token again within {self._failover_seconds:g} s"
            )
            loop = asyncio.get_running_loop()
            self._deadline = loop.call_later(self._failover_seconds, self.abort, error)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

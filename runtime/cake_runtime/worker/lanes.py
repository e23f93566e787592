"""Which threads do the work before and after a batch's compute."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LAUNCH_SECONDS = 0.001
"""Enough to replay a CUDA graph. The last step's tokens wait for no slower launch."""


class Lanes:
    """The compute thread does it all, which suits a device with nothing to transfer."""

    def ahead(self, work: Callable[[], T]) -> Callable[[], T]:
        """Gives a claim to the result. The compute thread must call every claim, once, in order."""
        return work

    def behind(self, work: Callable[[], None]) -> None:
        """Does the work after all that was handed over before it."""
        work()

    def yield_to_launch(self) -> None:
        """If a batch is queued, the work that next goes behind waits until it is `launched`.

        The card idles until then, and each of torch's calls would lose the GIL to that work.
        """

    def launched(self) -> None:
        """The device has its next step."""

    def drain(self) -> None:
        """Once all claims have been called, waits until no other thread has work."""


class SideLanes(Lanes):
    """One thread works a batch ahead of the compute thread, and one behind it."""

    def __init__(self) -> None:
        self._ahead = ThreadPoolExecutor(1, "upload")
        self._behind = ThreadPoolExecutor(1, "download")
        self._lead = threading.Semaphore()
        """One unclaimed result at most, so that a long queue does not fill the device."""
        self._handed = self._claimed = 0
        """Each is counted by one thread."""
        self._launch = threading.Event()

    def ahead(self, work: Callable[[], T]) -> Callable[[], T]:
        def begin() -> T:
            self._lead.acquire()
            return work()

        def claim() -> T:
            try:
                return future.result()
            finally:
                self._claimed += 1
                self._lead.release()

        self._handed += 1
        future = self._ahead.submit(begin)
        return claim

    def behind(self, work: Callable[[], None]) -> None:
        self._behind.submit(work)

    def yield_to_launch(self) -> None:
        if self._handed > self._claimed:
            self._launch = threading.Event()
            self._behind.submit(self._launch.wait, LAUNCH_SECONDS)

    def launched(self) -> None:
        self._launch.set()

    def drain(self) -> None:
        self._behind.submit(lambda: None).result()

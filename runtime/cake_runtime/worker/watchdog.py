"""Detects a step that hangs, as opposed to one that is only slow.

The link's heartbeat cannot, because the event loop answers pings whatever the compute thread does.
"""

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TICK_SECONDS = 1.0
STILL_TICKS = 8
"""A step has hung if it uses no CPU time for this many ticks. Even waiting for a GPU uses some."""
GPU_TICKS = 120
"""CUDA spins while it waits, even for a GPU that is stuck, so a GPU step has a time limit too."""
_STILL_SHARE = 0.02


class Watchdog:
    """Its thread ends when it is no longer referenced."""

    def __init__(self, on_gpu: bool, on_hang: Callable[[str], None]) -> None:
        self._step: list[object] = [None]
        dropped = threading.Event()
        weakref.finalize(self, dropped.set)
        arguments = self._step, dropped, on_gpu, on_hang, TICK_SECONDS
        threading.Thread(target=_watch, args=arguments, daemon=True).start()

    @contextmanager
    def step(self) -> Iterator[None]:
        self._step[0] = object()
        try:
            yield
        finally:
            self._step[0] = None


def _watch(
    current: list[object],
    dropped: threading.Event,
    on_gpu: bool,
    on_hang: Callable[[str], None],
    tick_seconds: float,
) -> None:
    # Counting ticks, not seconds, keeps a process that was suspended from looking hung.
    ticks = still = 0
    while still < STILL_TICKS and not (on_gpu and ticks >= GPU_TICKS):
        step, used = current[0], time.process_time()
        if dropped.wait(tick_seconds):
            return
        if step is None or step is not current[0]:
            ticks = still = 0
            continue
        ticks += 1
        still = still + 1 if time.process_time() - used < _STILL_SHARE * tick_seconds else 0
    on_hang(f"a step has hung for {ticks * tick_seconds:g} s")

"""Detects a step that hangs, as opposed to one that is only slow.

The link's heartbeat cannot, because the event loop answers pings whatever the compute thread does.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from cake_telemetry.sdk import exit_now

log = logging.getLogger(__name__)

TICK_SECONDS = 1.0
STILL_TICKS = 8
"""A step has hung if it uses no CPU time for this many ticks. Even waiting for a GPU uses some."""
GPU_TICKS = 120
"""CUDA spins while it waits, even for a GPU that is stuck, so a GPU step has a time limit too."""
_STILL_SHARE = 0.02


def exit_for_restart(cause: str) -> NoReturn:
    """Exits. The master sees the links close, and replays its requests once the worker is back."""
    log.critical("This worker exits, because %s", cause)
    exit_now(os.EX_TEMPFAIL)


class Watchdog:
    """Its thread runs only while there are steps, so an idle or abandoned one costs nothing."""

    def __init__(self, on_gpu: bool, on_hang: Callable[[str], None]) -> None:
        self._on_gpu = on_gpu
        self._on_hang = on_hang
        self._step: object = None
        self._last_step: object = None
        self._watching, self._lock = False, threading.Lock()

    @contextmanager
    def step(self) -> Iterator[None]:
        with self._lock:
            self._step = self._last_step = object()
            if not self._watching:
                threading.Thread(target=self._watch, daemon=True).start()
                self._watching = True
        try:
            yield
        finally:
            self._step = None

    def _watch(self) -> None:
        # Counting ticks, not seconds, keeps a process that was suspended from looking hung.
        ticks = still = 0
        while still < STILL_TICKS and not (self._on_gpu and ticks >= GPU_TICKS):
            step, used = self._last_step, time.process_time()
            time.sleep(TICK_SECONDS)
            with self._lock:
                if step is not self._last_step:
                    ticks = still = 0
                    continue
                if self._step is None:
                    self._watching = False
                    return
            ticks += 1
            still = still + 1 if time.process_time() - used < _STILL_SHARE * TICK_SECONDS else 0
        self._on_hang(f"a step has hung for {ticks * TICK_SECONDS:g} s")

"""What the processes that watch a child all need: why it ended, and whether it is suspended."""

import signal
from contextlib import suppress

import psutil


def cause_of_exit(code: int) -> str:
    if code == -signal.SIGALRM:  # See `exit_on_deadlock`.
        return "it had deadlocked"
    return f"{signal.strsignal(-code)}" if code < 0 else f"exit code {code}"


class SuspensionCounter:
    """Counting polls, not seconds, spares a child that was suspended together with its parent."""

    def __init__(self, pid: int) -> None:
        self._pid, self._polls = pid, 0

    def poll(self) -> int:
        """For how many polls in a row the process has been suspended."""
        polls, self._polls = self._polls, 0
        with suppress(psutil.Error):
            status = psutil.Process(self._pid).status()
            if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                self._polls = polls + 1
        return self._polls

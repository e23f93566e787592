"""Limits the memory that the log-probabilities of all open requests take."""

import asyncio
from collections import Counter
from collections.abc import Callable

MAX_HELD_LOGPROBS_BYTES = 256 << 20
EVICTION_SECONDS = 5.0
"""A request that is over the budget has this long to end, as its client may not be reading."""


class LogprobsBudget:
    """Charges as replies grow, because most end far short of the length that they may reach."""

    def __init__(self) -> None:
        self._held_bytes = 0
        self._by_task: Counter[asyncio.Task[object]] = Counter()

    def open_account(self) -> Callable[[int], str]:
        """Returns a function that charges bytes to the current task, or else returns an error.

        They are released when the task ends. Each request runs in its own task.
        """
        task = asyncio.current_task()
        assert task
        task.add_done_callback(self._release)
        self._by_task[task] = 0

        def charge(size: int) -> str:
            if task in self._by_task:
                self._held_bytes += size
                self._by_task[task] += size
            if self._held_bytes > MAX_HELD_LOGPROBS_BYTES:
                ((largest, _),) = self._by_task.most_common(1)
                self._release(largest)
                asyncio.get_running_loop().call_later(EVICTION_SECONDS, largest.cancel)
            if task in self._by_task:
                return ""
            return (
                f"the logprobs of all open requests take over {MAX_HELD_LOGPROBS_BYTES >> 20} MiB, "
                "and this one has the most; lower n, top_logprobs or max_tokens"
            )

        return charge

    def _release(self, task: asyncio.Task[object]) -> None:
        self._held_bytes -= self._by_task.pop(task, 0)

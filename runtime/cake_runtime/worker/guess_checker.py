"""Lets the last stage drop a speculative batch by itself. Pure.

Such a batch arrives just as the one before it is sampled, and so before the master can cancel it.
"""

from collections.abc import Iterable, Sequence

from cake_runtime.batch import Chunk
from cake_runtime.link.messages import MAX_REMEMBERED


class GuessChecker:
    """Only the compute thread may use it."""

    def __init__(self) -> None:
        self._latest: dict[int, tuple[int, int]] = {}
        """For each request, the position and the value of its last sampled token."""

    def refutes(self, chunk: Chunk) -> bool:
        first = chunk.start, chunk.tokens[0]
        return chunk.speculative and self._latest.get(chunk.request, first) != first

    def forget(self, requests: Iterable[int]) -> None:
        """A forgotten request may go on without its number, and so without being recorded."""
        for request in requests:
            self._latest.pop(request, None)

    def record(self, chunks: Sequence[Chunk], sampled: Sequence[int]) -> None:
        if len(self._latest) > MAX_REMEMBERED:
            self._latest.clear()
        row = 0
        for chunk in chunks:
            tokens, row = sampled[row : row + chunk.samples], row + chunk.samples
            if tokens and chunk.request and not self.refutes(chunk):
                accepted = chunk.accepted(tokens)
                self._latest[chunk.request] = chunk.end - len(tokens) + len(accepted), accepted[-1]

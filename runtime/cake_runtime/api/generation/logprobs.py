"""Formats log-probabilities as most protocols do, and finds those of a reply's text. No I/O."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from cake_runtime.batch import TokenLogprobs

TokenBytes = Callable[[int], bytes]


def logprobs_entry(token: int, score: TokenLogprobs, token_bytes: TokenBytes) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = token_bytes(token)
        return {"token": token_text(data), "logprob": logprob, "bytes": list(data)}

    return entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.top]}


def token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")


class TextLogprobs:
    """Picks the tokens that spell a reply's text, from among those of its reasoning and calls.

    The output parser holds text back, so a token may come in an earlier update than its text.
    """

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes = token_bytes
        self._written, self._read = bytearray(), 0
        self._unread: deque[tuple[range, int, TokenLogprobs]] = deque()
        """Each token, with its place in `_written`."""

    def add(self, scores: Iterable[tuple[int, TokenLogprobs]]) -> None:
        for token, score in scores:
            start = len(self._written)
            self._written += self._token_bytes(token)
            self._unread.append((range(start, len(self._written)), token, score))

    def take(self, text: str, opens: bool) -> list[dict[str, Any]]:
        """The entries of the next text. If it `opens` a run of text, other output precedes it."""
        data, written = text.encode(), self._written
        found = written.rfind(data, self._read) if opens else written.find(data, self._read)
        self._read = found + len(data) if found >= 0 else len(written)
        entries = []
        while self._unread and self._unread[0][0].start < self._read:
            place, token, score = self._unread.popleft()
            if not opens or place.stop > found:
                entries.append(logprobs_entry(token, score, self._token_bytes))
        return entries

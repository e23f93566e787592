"""Incremental detokenization and stop strings: turns tokens into text that is safe to stream."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_MAX_HELD_TOKENS = 64


class Detokenizer:
    """Decodes each token together with the previous ones, which can affect its spaces and bytes."""

    def __init__(self, decode: Callable[[list[int]], str], lead: Sequence[int] = ()) -> None:
        """`lead` holds the last tokens of the prompt that the reply continues."""
        self._decode = decode
        self._window = list(lead)
        # In some tokenizers, a partial character at the start corrupts all the bytes after it.
        while decode(self._window).startswith(_INCOMPLETE):
            del self._window[0]
        self._emitted_tokens, self._emitted_length = len(self._window), len(decode(self._window))

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        unfinished = len(text) <= self._emitted_length or text.endswith(_INCOMPLETE)
        if unfinished and len(self._window) - self._emitted_tokens < _MAX_HELD_TOKENS:
            return ""
        piece = text[self._emitted_length :]
        self._window = self._window[self._emitted_tokens :]
        self._emitted_tokens = len(self._window)
        self._emitted_length = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        return self._decode(self._window)[self._emitted_length :]


class StopStringFilter:
    """Cuts the text at the first stop string, and holds back any suffix that could start one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self.matched: str | None = None
        self._stops = stops
        self._held = ""

    def push(self, piece: str) -> str:
        if not self._stops:
            return piece
        text = self._held + piece
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.matched = min(found)
            self.stopped, self._held = True, ""
            return text[:end]
        safe = next(
            cut
            for cut in range(len(text) + 1)
            if any(stop.startswith(text[cut:]) for stop in self._stops)
        )
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held

"""Formats reply updates as the `choices` of OpenAI's chat and text completions. No I/O."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, Protocol

from cake_runtime.api.generation.reply import ReplyUpdate
from cake_runtime.api.text.output_parser import OutputPart

Json = dict[str, Any]
TokenBytes = Callable[[int], bytes]
Collect = Callable[[Iterator[Any]], Iterable[Any]]
"""Builds the arrays of logprobs: `list` does it at once, and `iter` leaves it to the encoder."""

_CALL_ID_LENGTH = 9
"""Mistral's chat templates reject tool call ids of any other length."""


class Choice(Protocol):
    """Formats one choice: its first stream chunk, its later chunks, or its whole response."""

    def opening(self) -> Json | None: ...

    def chunk(self, update: ReplyUpdate) -> Json: ...

    def whole(self, update: ReplyUpdate, collect: Collect = list) -> Json: ...


class ChatChoice:
    def __init__(self, index: int, token_bytes: TokenBytes | None) -> None:
        """Without `token_bytes`, the choice has no logprobs."""
        self._index, self._token_bytes = index, token_bytes
        self._calls = 0

    def opening(self) -> Json:
        return self.chunk(ReplyUpdate(self._index, [], [])) | {
            "delta": {"role": "assistant", "content": ""}
        }

    def chunk(self, update: ReplyUpdate) -> Json:
        return {
            "index": self._index,
            "delta": self._delta(update.parts),
            "logprobs": self._logprobs(update, list) if update.scores else None,
            "finish_reason": update.finish_reason,
        }

    def whole(self, update: ReplyUpdate, collect: Collect = list) -> Json:
        delta = self._delta(update.parts)
        for call in delta.get("tool_calls", []):
            del call["index"]
        return {
            "index": self._index,
            "message": {"role": "assistant", "content": None if self._calls else ""} | delta,
            "logprobs": self._logprobs(update, collect),
            "finish_reason": update.finish_reason,
        }

    def _delta(self, parts: Sequence[OutputPart]) -> Json:
        delta: Json = {}
        for kind, text in _joined(parts):
            if kind == "name":
                call = {
                    "index": self._calls,
                    "id": secrets.token_hex(_CALL_ID_LENGTH)[:_CALL_ID_LENGTH],
                    "type": "function",
                    "function": {"name": text, "arguments": ""},
                }
                delta.setdefault("tool_calls", []).append(call)
                self._calls += 1
            elif kind == "arguments":
                continued = [{"index": self._calls - 1, "function": {"arguments": ""}}]
                delta.setdefault("tool_calls", continued)[-1]["function"]["arguments"] += text
            else:
                delta[kind] = delta.get(kind, "") + text
        return delta

    def _logprobs(self, update: ReplyUpdate, collect: Collect) -> Json | None:
        if not (token_bytes := self._token_bytes):
            return None

        def entry(token: int, logprob: float) -> Json:
            data = token_bytes(token)
            return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

        content = collect(
            entry(token, score.logprob)
            | {"top_logprobs": [entry(*alternative) for alternative in score.top]}
            for token, score in update.scores
        )
        return {"content": content, "refusal": None}


class TextChoice:
    def __init__(self, index: int, token_bytes: TokenBytes | None, prompt: str, echo: bool) -> None:
        self._index, self._token_bytes = index, token_bytes
        self._unsent = prompt if echo else ""
        self._offset = len(prompt)

    def opening(self) -> None:
        return None

    def chunk(self, update: ReplyUpdate) -> Json:
        return self.whole(update)

    def whole(self, update: ReplyUpdate, collect: Collect = list) -> Json:
        text, self._unsent = self._unsent + "".join(part.text for part in update.parts), ""
        return {
            "index": self._index,
            "text": text,
            "logprobs": self._logprobs(update, collect),
            "finish_reason": update.finish_reason,
        }

    def _logprobs(self, update: ReplyUpdate, collect: Collect) -> Json | None:
        if not (token_bytes := self._token_bytes):
            return None
        offsets = []
        for token, _ in update.scores:
            offsets.append(self._offset)
            # Counts characters: every byte that is not a UTF-8 continuation byte starts one.
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token_bytes(token))
        return {
            "tokens": collect(_token_text(token_bytes(token)) for token, _ in update.scores),
            "token_logprobs": [score.logprob for _, score in update.scores],
            "top_logprobs": collect(
                {
                    _token_text(token_bytes(t)): logprob
                    for t, logprob in [*score.top, (token, score.logprob)]
                }
                for token, score in update.scores
            ),
            "text_offset": offsets,
        }


def _joined(parts: Sequence[OutputPart]) -> Iterator[OutputPart]:
    """Joins each run of text. Adding its pieces one by one would take quadratic time."""
    for kind, run in groupby(parts, attrgetter("kind")):
        texts = [part.text for part in run]
        for text in texts if kind == "name" else ["".join(texts)]:
            yield OutputPart(kind, text)


def _token_text(token: bytes) -> str:
    return token.decode(errors="backslashreplace")

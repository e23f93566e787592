"""Formats reply updates as the `choices` of OpenAI's chat and text completions. No I/O."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from math import isnan
from typing import Any, Protocol

from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.logprobs import TokenBytes, logprobs_entry, token_text
from cake_runtime.api.generation.output_blocks import joined
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.text.parsers.parts import OutputPart

Collect = Callable[[Iterator[Any]], Iterable[Any]]
"""Builds the arrays of logprobs: `list` does it at once, and `iter` leaves it to the encoder."""

_CALL_ID_LENGTH = 9
"""Mistral's servers reject any other length, and a client may take its history there."""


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
        for kind, text in joined(parts):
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

        content = collect(logprobs_entry(*scored, token_bytes) for scored in update.scores)
        return {"content": content, "refusal": None}


class TextChoice:
    def __init__(
        self,
        index: int,
        token_bytes: TokenBytes | None,
        prompt: str,
        echo: bool,
        prompt_tokens: int = 0,
    ) -> None:
        """The first `prompt_tokens` scores that the choice is given are those of the prompt."""
        self._index, self._token_bytes = index, token_bytes
        self._unsent = prompt if echo else ""
        self._offset = len(prompt)
        self._prompt_tokens = prompt_tokens
        self._prompt = prompt.encode() if prompt_tokens else b""
        self._prompt_bytes_read = self._prompt_offset = 0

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
        return {
            "tokens": collect(token_text(token_bytes(token)) for token, _ in update.scores),
            "token_logprobs": [None if isnan(s.logprob) else s.logprob for _, s in update.scores],
            "top_logprobs": collect(
                None
                if isnan(score.logprob)
                else {
                    token_text(token_bytes(t)): logprob
                    for t, logprob in [*score.top, (token, score.logprob)]
                }
                for token, score in update.scores
            ),
            "text_offset": [self._offset_of(token_bytes(token)) for token, _ in update.scores],
        }

    def _offset_of(self, token: bytes) -> int:
        if not self._prompt_tokens:
            self._offset += _characters(token)
            return self._offset - _characters(token)
        self._prompt_tokens -= 1
        # The prompt's text lacks what the tokenizer added: a BOS token, or a first space.
        spellings = (token, token.lstrip(), b"")
        spelt = next(s for s in spellings if self._prompt.startswith(s, self._prompt_bytes_read))
        self._prompt_bytes_read += len(spelt)
        self._prompt_offset += _characters(spelt)
        return self._prompt_offset - _characters(spelt)


def _characters(data: bytes) -> int:
    """Every byte that is not a UTF-8 continuation byte starts a character."""
    return sum(byte & 0xC0 != 0x80 for byte in data)

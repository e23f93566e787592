"""Writes the responses of Ollama's /api/chat and /api/generate, as lines of JSON."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Generation, ResponseWriter
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.logprobs import logprobs_entry
from cake_runtime.api.generation.output_blocks import (
    BlockEvent,
    BlockKind,
    BlockSplitter,
    OutputBlock,
)
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.ollama.context import pack_context
from cake_runtime.batch import TokenLogprobs


def error_body(error: ApiError) -> Json:
    return {"error": str(error)}


ERROR_BODIES = {"/api/v1/": ApiError.body, "/api/": error_body}
API_VERSION = "0.14.0"
"""Clients choose features by Ollama's version. This one has Responses and Messages too."""


class _Writer(ResponseWriter):
    content_type = "application/x-ndjson"

    def __init__(self, generation: Generation, load: bool = False) -> None:
        """With `load`, the response says only that the model is ready."""
        self.id = f"ollama-{generation.id}"
        self._generation, self._load, self._splitter = generation, load, BlockSplitter()
        self._call_indices = itertools.count()
        self._scores: list[tuple[int, TokenLogprobs]] = []
        self._began, self._first_token = time.monotonic_ns(), 0

    @abstractmethod
    def _output(self, text: str, thinking: str, calls: Sequence[OutputBlock]) -> Json: ...

    def push(self, update: ReplyUpdate) -> bytes:
        self._first_token = self._first_token or time.monotonic_ns()
        events = list(self._splitter.push(update.parts))
        if not self._generation.params.stream:
            self._scores += update.scores
            return b""
        return self._progress(events, update.scores)

    def finish(self) -> bytes:
        if not self._generation.params.stream:
            return b""
        last = self._head() | self._output("", "", []) | self._ending()
        return self._progress(list(self._splitter.close()), []) + _line(last)

    def fail(self, error: ApiError) -> bytes:
        return _line(error_body(error))

    def keep_alive(self) -> bytes:
        return _line(self._head() | self._output("", "", []))

    def whole(self) -> Json:
        calls = [block for block in self._splitter.blocks if block.kind == "call"]
        output = self._output(self._text("text"), self._text("reasoning"), calls)
        logprobs = {"logprobs": self._logprobs(self._scores)} if self._scores else {}
        return self._head() | output | logprobs | self._ending()

    def _progress(
        self, events: Sequence[BlockEvent], scores: Sequence[tuple[int, TokenLogprobs]]
    ) -> bytes:
        text, thinking = (
            "".join(event.text for event in events if event.block.kind == kind)
            for kind in ("text", "reasoning")
        )
        calls = [block for step, block, _ in events if step == "stop" and block.kind == "call"]
        if not (text or thinking or calls or scores):
            return b""
        logprobs = {"logprobs": list(self._logprobs(scores))} if scores else {}
        return _line(self._head() | self._output(text, thinking, calls) | logprobs)

    def _logprobs(self, scores: Sequence[tuple[int, TokenLogprobs]]) -> Iterable[Json]:
        token_bytes = self._generation.token_bytes
        assert token_bytes
        return (logprobs_entry(*scored, token_bytes) for scored in scores)

    def _text(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self._splitter.blocks if block.kind == kind)

    def _head(self) -> Json:
        model = self._generation.params.model or self._generation.model
        return {"model": model, "created_at": datetime.now(UTC), "done": False}

    def _ending(self) -> Json:
        if self._load:
            return {"done": True, "done_reason": "load"}
        reply, now = self._generation.replies[0], time.monotonic_ns()
        return {
            "done": True,
            "done_reason": "length" if reply.finish == "length" else "stop",
            "total_duration": now - self._began,
            "load_duration": 0,
            "prompt_eval_count": reply.prompt_tokens,
            "prompt_eval_duration": self._first_token - self._began,
            "eval_count": reply.reply_tokens,
            "eval_duration": now - self._first_token,
        }


class ChatWriter(_Writer):
    def _output(self, text: str, thinking: str, calls: Sequence[OutputBlock]) -> Json:
        extras = {"thinking": thinking, "tool_calls": [self._call(block) for block in calls]}
        present = {name: value for name, value in extras.items() if value}
        return {"message": {"role": "assistant", "content": text} | present}

    def _call(self, block: OutputBlock) -> Json:
        function = {
            "index": next(self._call_indices),
            "name": block.name,
            "arguments": block.arguments(),
        }
        return {"id": f"call_{block.id}", "function": function}


class GenerateWriter(_Writer):
    def __init__(
        self, generation: Generation, load: bool = False, history: Sequence[Json] = ()
    ) -> None:
        super().__init__(generation, load)
        self._history = history

    def _output(self, text: str, thinking: str, calls: Sequence[OutputBlock]) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})

    def _ending(self) -> Json:
        if not self._history:
            return super()._ending()
        answer = {"role": "assistant", "content": self._text("text")}
        return super()._ending() | {"context": pack_context([*self._history, answer])}


def _line(value: Json) -> bytes:
    return msgspec.json.encode(value) + b"\n"

"""Writes the response of Anthropic's Messages API, and its errors."""

from collections.abc import Iterable, Iterator

from cake_runtime.api.errors import ApiError, ContextOverflow
from cake_runtime.api.generation.adapter import Generation, ResponseWriter
from cake_runtime.api.generation.content import json_text
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.output_blocks import BlockEvent, BlockSplitter, OutputBlock
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.sse import typed_event

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def error_body(error: ApiError) -> Json:
    message = str(error)
    if isinstance(error, ContextOverflow):  # Claude Code compacts its history on these words.
        message = f"prompt is too long: {error.tokens} tokens > {error.context} maximum; {message}"
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


ERROR_BODIES = {"/v1/messages": error_body}


class MessageWriter(ResponseWriter):
    def __init__(self, generation: Generation) -> None:
        self.id = f"msg_{generation.id}"
        self._generation, self._splitter, self._started = generation, BlockSplitter(), False

    def push(self, update: ReplyUpdate) -> bytes:
        events = list(self._block_events(self._splitter.push(update.parts)))
        if not self._started:
            self._started = True
            message: Json = self._message() | {"stop_reason": None, "stop_sequence": None}
            message["usage"]["output_tokens"] = 1  # How many more have come depends on timing.
            events.insert(0, {"type": "message_start", "message": message})
        return self._frames(events)

    def finish(self) -> bytes:
        delta = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        closing = self._block_events(self._splitter.close())
        return self._frames([*closing, delta, {"type": "message_stop"}])

    def fail(self, error: ApiError) -> bytes:
        return typed_event(error_body(error))

    def keep_alive(self) -> bytes:
        return typed_event({"type": "ping"})

    def whole(self) -> Json:
        content = [_content(block, whole=True) for block in self._splitter.blocks]
        return self._message() | self._ending() | {"content": content}

    def _frames(self, events: Iterable[Json]) -> bytes:
        return b"".join(map(typed_event, events)) if self._generation.params.stream else b""

    def _block_events(self, events: Iterable[BlockEvent]) -> Iterator[Json]:
        for step, block, text in events:
            if step == "start":
                start = {"type": "content_block_start", "index": block.index}
                yield start | {"content_block": _content(block, whole=False)}
            elif step == "stop":
                # Clients raise on arguments that are not JSON, so they are sent once checked.
                if block.kind == "call":
                    yield _delta(block, "input_json", partial_json=json_text(block.arguments()))
                elif block.kind == "reasoning":
                    yield _delta(block, "signature", signature=block.id)
                yield {"type": "content_block_stop", "index": block.index}
            elif block.kind == "reasoning":
                yield _delta(block, "thinking", thinking=text)
            elif block.kind == "text":
                yield _delta(block, "text", text=text)

    def _message(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._generation.model,
            "content": [],
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reply = self._generation.replies[0]
        reason = "stop_sequence" if reply.stop_string else _STOP_REASONS[reply.finish or "stop"]
        return {"stop_reason": reason, "stop_sequence": reply.stop_string}

    def _usage(self) -> Json:
        usage = self._generation.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }


def _content(block: OutputBlock, whole: bool) -> Json:
    text = block.text if whole else ""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        # Nothing checks the signature, but some clients send back only thinking that has one.
        return {"type": "thinking", "thinking": text, "signature": block.id if whole else ""}
    call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
    return call | {"input": block.arguments() if whole else {}}


def _delta(block: OutputBlock, kind: str, **fields: str) -> Json:
    delta = {"type": f"{kind}_delta", **fields}
    return {"type": "content_block_delta", "index": block.index, "delta": delta}

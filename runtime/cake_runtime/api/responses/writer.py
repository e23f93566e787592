"""Writes the response of OpenAI's Responses API, and its stream's events."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Generation, ResponseWriter
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.logprobs import TextLogprobs
from cake_runtime.api.generation.output_blocks import BlockEvent, BlockSplitter, OutputBlock
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.responses.tools import CUSTOM_INPUT, ToolTable
from cake_runtime.api.sse import typed_event

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class _PartKind(NamedTuple):
    field: str
    type: str
    part_event: str
    text_event: str


_SUMMARY = _PartKind("summary", "summary_text", "reasoning_summary_part", "reasoning_summary_text")
_PARTS = {
    "reasoning": _PartKind("content", "reasoning_text", "content_part", "reasoning_text"),
    "text": _PartKind("content", "output_text", "content_part", "output_text"),
}


class ResponsesWriter(ResponseWriter):
    def __init__(
        self,
        generation: Generation,
        echoed: Json,
        tools: ToolTable,
        summarized: bool,
        keep: Callable[[Json], None] | None,
    ) -> None:
        """If `summarized`, the reasoning is its own summary, as some clients show only that."""
        self.id = f"resp_{generation.id}"
        self._generation, self._echoed, self._tools = generation, echoed, tools
        self._summarized, self._keep = summarized, keep
        self._splitter, self._sequence = BlockSplitter(), itertools.count()
        self._output: list[Json] = []
        self._logprobs: dict[int, list[msgspec.Raw]] = defaultdict(list)
        self._text_logprobs = generation.token_bytes and TextLogprobs(generation.token_bytes)
        self._started, self._result = False, echoed

    def push(self, update: ReplyUpdate) -> bytes:
        events = self._opening()
        if self._text_logprobs:
            self._text_logprobs.add(update.scores)
        for event in self._splitter.push(update.parts):
            events += self._events(event, "completed")
        return self._frames(events)

    def finish(self) -> bytes:
        cut = self._generation.replies[0].finish == "length"
        status = "incomplete" if cut else "completed"
        events = [e for stop in self._splitter.close() for e in self._events(stop, status)]
        self._result = self._response(status) | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": self._usage(),
        }
        if self._keep:
            self._keep(self._result)
        return self._frames([*events, {"type": f"response.{status}", "response": self._result}])

    def fail(self, error: ApiError) -> bytes:
        cause = {"code": "server_error", "message": str(error)}
        failed = {
            "type": "response.failed",
            "response": self._response("failed") | {"error": cause},
        }
        return self._frames([*self._opening(), failed])

    def keep_alive(self) -> bytes:
        """Codex ends a stream after five minutes without an event, and a comment is not one."""
        return self._frames(self._opening() or [self._progress("in_progress")])

    def whole(self) -> Json:
        return self._result

    def _opening(self) -> list[Json]:
        started, self._started = self._started, True
        return [] if started else [self._progress("created"), self._progress("in_progress")]

    def _progress(self, step: str) -> Json:
        return {"type": f"response.{step}", "response": self._response("in_progress")}

    def _frames(self, events: Iterable[Json]) -> bytes:
        if not self._generation.params.stream:
            return b""
        return b"".join(typed_event(e | {"sequence_number": next(self._sequence)}) for e in events)

    def _events(self, event: BlockEvent, status: str) -> list[Json]:
        step, block, _ = event
        where = {"item_id": _item_id(block), "output_index": block.index}
        inner = self._call_events(event) if block.kind == "call" else self._part_events(event)
        events = [{"type": f"response.{name}", **where, **fields} for name, fields in inner]
        if step == "delta":
            return events
        item = self._item(block, "in_progress" if step == "start" else status)
        fields = {"output_index": block.index, "item": item}
        if step == "start":
            return [{"type": "response.output_item.added", **fields}, *events]
        self._output.append(item)
        return [*events, {"type": "response.output_item.done", **fields}]

    def _part_events(self, event: BlockEvent) -> Iterator[tuple[str, Json]]:
        step, block, text = event
        for field, part_type, part_event, text_event in self._parts(block):
            where: Json = {f"{field}_index": 0}
            if step == "start":
                yield f"{part_event}.added", where | {"part": self._part(block, part_type, "")}
                continue
            scored = where | {"logprobs": self._scores(event)} if block.kind == "text" else where
            if step == "delta":
                yield f"{text_event}.delta", scored | {"delta": text}
            else:
                yield f"{text_event}.done", scored | {"text": block.text}
                yield (
                    f"{part_event}.done",
                    where | {"part": self._part(block, part_type, block.text)},
                )

    def _call_events(self, event: BlockEvent) -> Iterator[tuple[str, Json]]:
        step, block, text = event
        tool = self._tools.called(block.name)
        if tool.type == "custom":
            if step == "stop":
                yield "custom_tool_call_input.delta", {"delta": _custom_input(block)}
                yield "custom_tool_call_input.done", {"input": _custom_input(block)}
        elif step == "delta":
            yield "function_call_arguments.delta", {"delta": text}
        elif step == "stop":
            yield "function_call_arguments.done", {"name": tool.name, "arguments": block.text}

    def _item(self, block: OutputBlock, status: str) -> Json:
        item, done = {"id": _item_id(block), "status": status}, status != "in_progress"
        if block.kind == "call":
            tool = self._tools.called(block.name)
            item |= {"call_id": f"call_{block.id}", "name": tool.name}
            item |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.type == "custom":
                return item | {
                    "type": "custom_tool_call",
                    "input": _custom_input(block) if done else "",
                }
            return item | {"type": "function_call", "arguments": block.text if done else ""}
        parts = {
            kind.field: [self._part(block, kind.type, block.text)] if done else []
            for kind in self._parts(block)
        }
        if block.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], **parts}
        return {**item, "type": "message", "role": "assistant", **parts}

    def _parts(self, block: OutputBlock) -> list[_PartKind]:
        summarized = self._summarized and block.kind == "reasoning"
        return [_PARTS[block.kind], *[_SUMMARY] * summarized]

    def _part(self, block: OutputBlock, part_type: str, text: str) -> Json:
        part = {"type": part_type, "text": text}
        if block.kind != "text":
            return part
        return {**part, "annotations": [], "logprobs": self._logprobs[block.index] if text else []}

    def _scores(self, event: BlockEvent) -> list[msgspec.Raw]:
        """Those of a delta, or of a finished text. Encoded entries take a tenth of the memory."""
        step, block, text = event
        if step == "stop" or not self._text_logprobs:
            return self._logprobs[block.index]
        entries = self._text_logprobs.take(text, opens=len(block.pieces) == 1)
        encoded = [msgspec.Raw(msgspec.json.encode(entry)) for entry in entries]
        self._logprobs[block.index] += encoded
        return encoded

    def _response(self, status: str) -> Json:
        return self._echoed | {
            "id": self.id,
            "object": "response",
            "created_at": self._generation.created,
            "model": self._generation.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "truncation": "disabled",
            "output": list(self._output),
            "usage": None,
        }

    def _usage(self) -> Json:
        usage = self._generation.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }


def _item_id(block: OutputBlock) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.id}"


def _custom_input(block: OutputBlock) -> str:
    text = block.arguments().get(CUSTOM_INPUT)
    return text if isinstance(text, str) else block.text

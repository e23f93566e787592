"""Turns the items of a Responses conversation into chat messages. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.content import (
    ContentPart,
    json_text,
    message_parts,
    result_content,
    result_text,
    tool_call,
)
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.request import MessagePart
from cake_runtime.api.responses.tools import CUSTOM_INPUT, Tool, flat_name


class Item(msgspec.Struct, omit_defaults=True):
    """Clients may leave out the `type` of a message, and of a reference."""

    type: str | None = None
    id: str | None = None
    role: str | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: Any = None
    output: str | list[ContentPart] | Json | None = None
    tools: list[Tool] | Json = []

    @property
    def added_tools(self) -> list[Tool]:
        """Other items list the tools of a hosted server, or changes that are not applied here."""
        return (
            self.tools if self.kind == "additional_tools" and isinstance(self.tools, list) else []
        )

    @property
    def image_bytes(self) -> int:
        lists = (parts for parts in (self.content, self.output) if isinstance(parts, list))
        return sum(len(part.as_image() or "") for parts in lists for part in parts)

    @property
    def kind(self) -> str:
        return self.type or ("item_reference" if self.id and not self.role else "message")


def to_messages(items: Sequence[Item], ignored: list[str]) -> list[Json]:
    """An assistant's turn is several items: its reasoning, its text and each of its calls."""
    messages: list[Json] = []
    turn: Json | None = None

    def assistant(opens: bool = False) -> Json:
        nonlocal turn
        if turn is None or (opens and (turn["content"] or turn["tool_calls"])):
            turn = {"role": "assistant", "content": [], "tool_calls": [], "thoughts": []}
            messages.append(turn)
        return turn

    for item in items:
        match item.kind:
            case "reasoning":
                if thought := result_text(item.content or item.summary, "input", ignored):
                    assistant(opens=True)["thoughts"].append(thought)
            case "function_call" | "custom_tool_call":
                assistant()["tool_calls"].append(_call(item))
            case "message" if item.role == "assistant":
                parts = message_parts(item.content, "input")
                assistant()["content"] += (
                    [MessagePart("text", parts)] if isinstance(parts, str) else parts
                )
            case "message":
                turn = None
                messages.append(
                    {"role": item.role, "content": message_parts(item.content, "input")}
                )
            case "function_call_output" | "custom_tool_call_output":
                turn = None
                output = json_text(item.output) if isinstance(item.output, dict) else item.output
                result = result_content(output, "input", ignored)
                messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
            case "additional_tools":
                pass  # They join the request's tools.
            case "compaction":
                message = "only the server that compacted this conversation can read it"
                raise ApiError(f"{message}; start a new one", "input", "unsupported_content")
            case kind if kind.startswith(("input_", "output_")) or kind == "text":
                raise ApiError("put the parts of content in a message with a role", "input")
            case kind:
                ignored.append(f"input.{kind}")
    return [m | {"reasoning_content": "\n".join(m.get("thoughts", ()))} for m in messages]


def _call(item: Item) -> Json:
    arguments = {CUSTOM_INPUT: item.input} if item.kind == "custom_tool_call" else item.arguments
    return tool_call(item.call_id, flat_name(item.namespace, item.name or ""), arguments)

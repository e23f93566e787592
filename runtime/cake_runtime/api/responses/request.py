"""Translates a request of OpenAI's Responses API."""

from functools import partial
from typing import Annotated, Literal

import msgspec

from cake_runtime.api.bodies import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Translation
from cake_runtime.api.generation.content import schema_format
from cake_runtime.api.generation.leniency import Json, Leniency, convert
from cake_runtime.api.generation.request import (
    MAX_MESSAGES,
    NO_LIMIT,
    ChatRequest,
    SamplingParameters,
)
from cake_runtime.api.responses.items import Item, to_messages
from cake_runtime.api.responses.store import ResponseStore, key_of
from cake_runtime.api.responses.tools import Tool, ToolChoice, ToolTable
from cake_runtime.api.responses.writer import ResponsesWriter

MAX_ITEMS = 4 * MAX_MESSAGES

_LOGPROBS = "message.output_text.logprobs"
_REFERENCES = ("item_reference", None, "")
_LENIENCY = Leniency(
    aliases={"max_tokens": "max_output_tokens", "repeat_penalty": "repetition_penalty"},
    harmless={
        *("user", "safety_identifier", "prompt_cache_key", "client_metadata"),
        *(f"text.format.{name}" for name in ("name", "description", "strict")),
    },
    neutral={
        "background": [False],
        "truncation": ["disabled"],
        "service_tier": ["auto", "default"],
    },
    refused={
        "background": "stream the response instead",
        "conversation": "use previous_response_id, or send the whole conversation in `input`",
        "prompt": "send the prompt's text in `instructions` and `input`",
        "response_format": "send it as text.format",
    },
)
_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": {"effort": None, "summary": None},
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
"""The parameters that a response repeats, with their defaults."""


class _Reasoning(msgspec.Struct):
    effort: str | None = None
    summary: str | None = None


class _Format(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class _Text(msgspec.Struct):
    format: _Format | None = None


class _Request(SamplingParameters, kw_only=True):
    input: str | Annotated[list[Item], msgspec.Meta(max_length=MAX_ITEMS)] = msgspec.field(
        default_factory=list
    )
    model: str = ""
    instructions: str = ""
    previous_response_id: str = ""
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: str | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning | None = None
    think: bool | None = None
    text: _Text | None = None
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: int = 0
    metadata: Json = msgspec.field(default_factory=dict)
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)


def translate(store: ResponseStore, given: Json) -> Translation:
    ignored: list[str] = []
    request = _LENIENCY.read(given, _Request, ignored)
    ignored += [f"include.{name}" for name in request.include if name != _LOGPROBS]
    items = _conversation(request, store)
    added = [tool for item in items for tool in item.added_tools]
    tools = ToolTable([*request.tools, *added], ignored)
    instructions = [{"role": "system", "content": request.instructions}]
    reasoning, limit = request.reasoning or _Reasoning(), request.max_output_tokens
    fields = request.sampling_fields() | {
        "model": request.model,
        "stream": request.stream,
        "max_tokens": NO_LIMIT if limit == -1 else limit,
        "messages": instructions * bool(request.instructions) + to_messages(items, ignored),
        "tools": tools.functions,
        "tool_choice": tools.choice(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "response_format": _response_format(request.text.format if request.text else None),
        "think": request.think,
        "reasoning_effort": reasoning.effort,
        "logprobs": _LOGPROBS in request.include or bool(request.top_logprobs),
        "top_logprobs": request.top_logprobs,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    echoed = {name: _ECHOED[name] if given.get(name) is None else given[name] for name in _ECHOED}
    # Encoding here keeps it off the event loop.
    inputs = [msgspec.Raw(msgspec.json.encode(item)) for item in items if request.store]
    writer = partial(
        ResponsesWriter,
        echoed=echoed,
        tools=tools,
        summarized=reasoning.summary not in (None, "none"),
        keep=partial(store.put, inputs=inputs) if request.store else None,
    )
    return Translation(convert(fields, ChatRequest, _NAMES), writer, ignored, _NAMES)


def stored_keys(given: Json) -> list[str]:
    """The keys in the store that a request may refer to. The request need not be valid."""
    items = given.get("input")
    ids = [("conversation", given.get("previous_response_id"))]
    for item in items[:MAX_ITEMS] if isinstance(items, list) else ():
        if isinstance(item, dict) and (item.get("type") or item.get("role")) in _REFERENCES:
            ids.append(("item", item.get("id")))
    return [key_of(kind, stored) for kind, stored in ids if stored and isinstance(stored, str)]


def with_stored_items(store: ResponseStore, given: Json) -> Json:
    """The request, for a server that does not have this store."""
    if not stored_keys(given):
        return given
    items = _conversation(_LENIENCY.read(given, _Request, []), store)
    return given | {"input": items, "previous_response_id": None}


def _conversation(request: _Request, store: ResponseStore) -> list[Item]:
    """The stored items and then the request's, with each reference replaced by its item."""
    stored_bytes = image_bytes = 0

    def limited(data: bytes) -> list[Item]:
        nonlocal stored_bytes, image_bytes
        stored = msgspec.json.decode(data, type=list[Item])
        stored_bytes += len(data)
        image_bytes += sum(item.image_bytes for item in stored)
        if stored_bytes > min(MAX_BODY_BYTES + image_bytes, MAX_IMAGE_BODY_BYTES):
            message = (
                f"the stored conversation is over {MAX_BODY_BYTES >> 20} MiB, or "
                f"{MAX_IMAGE_BODY_BYTES >> 20} MiB with its images; start a new one"
            )
            raise ApiError(message, "input", status=413)
        return stored

    items = []
    if previous := request.previous_response_id:
        items = limited(store.conversation(previous))
    given = request.input
    for item in [Item(role="user", content=given)] if isinstance(given, str) else given:
        if item.kind == "item_reference":
            (item,) = limited(b"[%b]" % store.item(item.id or ""))
        items.append(item)
    if len(items) > MAX_ITEMS:
        raise ApiError(f"the conversation has over {MAX_ITEMS:,} items; start a new one", "input")
    return items


def _response_format(text_format: _Format | None) -> Json | None:
    if not text_format:
        return None
    if (text_format.type == "json_schema") != (text_format.schema is not None):
        raise ApiError("the type json_schema and the field schema go together", "text.format")
    schema = text_format.schema
    return {"type": text_format.type} if schema is None else schema_format(schema)

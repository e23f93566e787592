"""Translates Ollama's /api/chat and /api/generate. No I/O."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Generation, ResponseWriter, Translation
from cake_runtime.api.generation.content import SentCall, data_url, image_part, schema_format
from cake_runtime.api.generation.leniency import Json, Leniency, convert
from cake_runtime.api.generation.request import (
    MAX_MESSAGES,
    NO_LIMIT,
    ChatRequest,
    CompletionRequest,
    MessagePart,
    SamplingParameters,
)
from cake_runtime.api.ollama.context import unpack_context
from cake_runtime.api.ollama.writer import ChatWriter, GenerateWriter

_LENIENCY = Leniency(
    aliases={"options.repeat_penalty": "repetition_penalty"},
    neutral={"template": [""], "truncate": [False], "shift": [False]},
    refused={
        "template": "apply it yourself, and send the result with raw: true",
    },
)
_NAMES = {
    "max_tokens": "options.num_predict",
    "response_format": "format",
    "reasoning_effort": "think",
}
_LOAD = CompletionRequest(prompt=[0], max_tokens=0)
"""A request with no prompt asks to load the model. This one ends when the model can run."""


class _Options(SamplingParameters, kw_only=True):
    num_predict: int | None = None


class _Message(msgspec.Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None
    tool_calls: list[SentCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Request(msgspec.Struct, kw_only=True):
    model: Annotated[str, msgspec.Meta(max_length=1024)] = ""
    """Every line of a stream repeats it."""
    stream: bool = True
    options: _Options | None = None
    format: Literal["", "json"] | Json = ""
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0


class _Chat(_Request, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(max_length=MAX_MESSAGES)] = []
    tools: list[Json] = []


class _Generate(_Request, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: list[int] = []
    images: list[str] = []


def translate_chat(given: Json) -> Translation:
    ignored: list[str] = []
    request = _LENIENCY.read(given, _Chat, ignored)
    if not request.messages:
        return _load(request, ChatWriter, ignored)
    messages = [_message(message) for message in request.messages]
    last = messages[-1]
    fields = {
        "messages": messages,
        "tools": request.tools,
        "continue_final_message": last["role"] == "assistant" and not last["tool_calls"],
    }
    return Translation(_chat(request, fields), ChatWriter, ignored, _NAMES)


def translate_generate(given: Json) -> Translation:
    ignored: list[str] = []
    request = _LENIENCY.read(given, _Generate, ignored)
    if not (request.prompt or request.suffix or request.images):
        return _load(request, GenerateWriter, ignored)
    if request.raw or request.suffix:
        if request.images:
            raise ApiError("images need the chat template; leave out raw and suffix", "images")
        if request.raw and (request.system or request.context):
            raise ApiError("raw takes no system or context; put them in the prompt", "raw")
        ignored += [name for name in ("system", "context", "think") if getattr(request, name)]
        fields = _common(request) | {"prompt": request.prompt, "suffix": request.suffix}
        fields["logprobs"] = request.top_logprobs if request.logprobs else None
        completion = convert(fields, CompletionRequest, _NAMES)
        return Translation(completion, GenerateWriter, ignored, _NAMES)
    messages = [*unpack_context(request.context), {"role": "user", "content": request.prompt}]
    if request.system:
        turns = (message for message in messages if message["role"] != "system")
        messages = [{"role": "system", "content": request.system}, *turns]
    writer = partial(GenerateWriter, history=messages)
    names = _NAMES | {"messages": "prompt"}
    question = {"role": "user", "content": _content(request.prompt, request.images, "images")}
    return Translation(
        _chat(request, {"messages": [*messages[:-1], question]}), writer, ignored, names
    )


def _load(
    request: _Request, writer: Callable[[Generation, bool], ResponseWriter], ignored: list[str]
) -> Translation:
    params = msgspec.structs.replace(_LOAD, model=request.model)
    return Translation(params, lambda generation: writer(generation, True), ignored)


def _common(request: _Request) -> Json:
    options = request.options or _Options()
    limit = options.num_predict
    schema = {"type": "object"} if request.format == "json" else request.format
    return options.sampling_fields() | {
        "model": request.model,
        "stream": request.stream,
        "seed": None if options.seed == -1 else options.seed,
        "max_tokens": NO_LIMIT if limit is not None and limit <= 0 else limit,
        "response_format": schema_format(schema) if schema else None,
    }


def _chat(request: _Request, fields: Json) -> ChatRequest:
    think = request.think
    hint = {"reasoning_effort" if isinstance(think, str) else "think": think}
    logprobs = {"logprobs": request.logprobs, "top_logprobs": request.top_logprobs}
    return convert(_common(request) | hint | logprobs | fields, ChatRequest, _NAMES)


def _content(text: str | None, images: list[str] | None, param: str) -> str | list[MessagePart]:
    """As in Ollama, the images come before the text."""
    parts = [image_part(data_url(image), "images", param) for image in images or ()]
    return parts + [MessagePart("text", text or "")] * bool(text) if parts else text or ""


def _message(message: _Message) -> Json:
    return {
        "role": message.role.lower(),
        "content": _content(message.content, message.images, "messages"),
        "reasoning_content": message.thinking,
        "name": message.tool_name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [call.as_tool_call() for call in message.tool_calls or []],
    }

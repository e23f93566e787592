"""Translates a request of Anthropic's Messages API. No I/O."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec

from cake_runtime.api.anthropic.writer import MessageWriter
from cake_runtime.api.generation.adapter import Translation
from cake_runtime.api.generation.content import (
    ContentPart,
    data_url,
    json_text,
    message_parts,
    result_content,
    schema_format,
    texts_of,
    tool_call,
)
from cake_runtime.api.generation.leniency import Json, Leniency, convert
from cake_runtime.api.generation.request import (
    MAX_MESSAGES,
    NO_LIMIT,
    ChatRequest,
    MessagePart,
    SamplingParameters,
)

_LENIENCY = Leniency(
    aliases={"stop_sequences": "stop", "repeat_penalty": "repetition_penalty"},
    harmless={"metadata", "cache_control", "user_profile_id"},
    neutral={"service_tier": ["auto", "standard_only"], "thinking.display": ["summarized"]},
)
_NAMES = {"response_format": "output_config", "reasoning_effort": "output_config.effort"}
_ATTRIBUTION = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
"""Claude Code starts its system prompt with this line, whose hash would spoil the prefix cache."""
_WITHOUT_TEXT = {"redacted_thinking", "tool_addition", "tool_removal", "mcp_tool_listing"}


class _Source(msgspec.Struct):
    type: str
    data: str | None = None
    url: str | None = None
    content: "str | list[_Block] | None" = None


class _Block(ContentPart, kw_only=True):
    thinking: str | None = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: "str | list[_Block] | Json | None" = None
    is_error: bool | None = None
    source: _Source | str | None = None
    title: str | None = None
    context: str | None = None
    url: str | None = None

    def as_image(self) -> str | None:
        if self.type != "image":
            return None
        source = self.source if isinstance(self.source, _Source) else _Source("")
        return data_url(source.data or "") if source.type == "base64" else source.url or ""

    def as_text(self) -> str | None:
        match self.type, self.source:
            case "tool_reference", _:
                return f"The tool {self.tool_name} is available."
            case "document", _Source(type="text", data=data):
                body = data
            case "document", _Source(type="content", content=content):
                body = self._joined(content)
            case "search_result" | "web_search_result" | "compaction", _:
                body = self._joined(self.content)
            case _:
                return self.text
        source = self.source if isinstance(self.source, str) else self.url
        return "\n".join(filter(None, (self.title, source, self.context, body)))

    def result(self, ignored: list[str]) -> str | list[MessagePart]:
        content = json_text(self.content) if isinstance(self.content, dict) else self.content
        parts, flag = result_content(content, "messages", ignored), "Error: " * bool(self.is_error)
        if isinstance(parts, str):
            return flag + parts
        return [MessagePart("text", flag), *parts] if flag else parts

    @staticmethod
    def _joined(content: "str | list[_Block] | Json | None") -> str:
        return "\n".join(texts_of(None if isinstance(content, dict) else content, "messages"))


class _Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_Block] = ""


class _Tool(msgspec.Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class _ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(msgspec.Struct):
    type: str


class _Format(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: _Format | None = None


class _Request(SamplingParameters, kw_only=True):
    messages: Annotated[list[_Message], msgspec.Meta(min_length=1, max_length=MAX_MESSAGES)]
    model: str = ""
    system: str | list[_Block] = ""
    max_tokens: int | None = None
    stream: bool = False
    tools: list[_Tool] = msgspec.field(default_factory=list)
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    think: bool = False
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)


def translate(given: Json) -> Translation:
    ignored: list[str] = []
    request = _LENIENCY.read(given, _Request, ignored)
    messages = [*_system(request.system), *_messages(request.messages, ignored)]
    choice, output = request.tool_choice or _ToolChoice(), request.output_config or _OutputConfig()
    output_format = output.format or request.output_format
    last, limit = messages[-1] if messages else {}, request.max_tokens
    fields = request.sampling_fields() | {
        "model": request.model,
        "stream": request.stream,
        "max_tokens": NO_LIMIT if limit == -1 else limit or None,
        "messages": messages,
        "continue_final_message": last.get("role") == "assistant" and not last["tool_calls"],
        "tools": list(_tools(request.tools, ignored)),
        "tool_choice": _tool_choice(choice),
        "parallel_tool_calls": not choice.disable_parallel_tool_use,
        "response_format": output_format and schema_format(output_format.schema),
        # Anthropic's models think only when asked, and callers read `content[0].text`.
        "think": request.thinking.type != "disabled" if request.thinking else request.think,
        "reasoning_effort": output.effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    names = _NAMES | {"think": "thinking" if request.thinking else "think" * request.think}
    chat = convert(fields, ChatRequest, names)
    if limit == 0:  # This asks only to put the prompt in the prefix cache.
        chat = msgspec.structs.replace(chat, max_tokens=0)
    return Translation(chat, MessageWriter, ignored, names)


def _system(system: str | list[_Block]) -> list[Json]:
    texts = texts_of(system, "system")
    content = "\n".join(filter(None, (_ATTRIBUTION.sub("", text) for text in texts)))
    return [{"role": "system", "content": content}] if content else []


def _messages(messages: list[_Message], ignored: list[str]) -> Iterator[Json]:
    """A tool's result is a block of a turn here, and a message of its own in the result."""
    for index, message in enumerate(messages):
        content = message.content
        blocks = [_Block(text=content)] if isinstance(content, str) else content
        ignored += [f"messages.{block.type}" for block in blocks if block.type in _WITHOUT_TEXT]
        kept = [block for block in blocks if block.type not in _WITHOUT_TEXT]
        for is_result, run in groupby(kept, lambda block: block.type.endswith("tool_result")):
            if not is_result:
                yield _turn(message.role, list(run), f"messages[{index}].content")
                continue
            for block in run:
                result = block.result(ignored)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}


def _turn(role: str, blocks: list[_Block], param: str) -> Json:
    calls, thoughts, others = [], [], []
    for block in blocks:
        if block.type.endswith("tool_use"):
            calls.append(tool_call(block.id, block.name, block.input))
        elif block.type == "thinking":
            thoughts.append(block.thinking or "")
        else:
            others.append(block)
    return {
        "role": role,
        "content": message_parts(others, param),
        "reasoning_content": "\n".join(thoughts),
        "tool_calls": calls,
    }


def _tools(tools: list[_Tool], ignored: list[str]) -> Iterator[Json]:
    for tool in tools:
        if tool.type not in (None, "custom"):
            ignored.append(f"tools.{tool.type}")
            continue
        function = {"name": tool.name, "description": tool.description, "strict": tool.strict}
        yield {"function": function | {"parameters": tool.input_schema}}


def _tool_choice(choice: _ToolChoice) -> str | Json:
    if choice.type == "tool":
        return {"type": "function", "function": {"name": choice.name}}
    return "required" if choice.type == "any" else choice.type

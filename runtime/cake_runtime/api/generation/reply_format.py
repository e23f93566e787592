"""Decides what a chat's replies may hold: reasoning, calls to which tools, and a schema."""

from dataclasses import replace
from typing import Any

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.request import AllowedTools, ChatRequest, Function, Tool
from cake_runtime.api.text.dialects import (
    CHANNELS,
    DECLARED,
    HERMES,
    THINK,
    ReasoningFormat,
    ToolCallFormat,
)
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.parsers.response_template import turn_so_far
from cake_runtime.api.text.schemas import keywords
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.api.text.tools import ToolConfig, ToolDefinition

NO_PARAMETERS = {"type": "object", "properties": {}}
_TAIL_TOKENS = 32
"""More than a template writes between the last message and the reply."""
_LISTING_KEYWORDS = {"type", "properties", "required"}


class _FunctionParameters(msgspec.Struct):
    """The fields of a strict function's schema that are read here. llguidance checks the rest."""

    type: str = "object"
    properties: dict[str, Any] = {}
    required: list[str] = []


def native_call_format(chat: ChatRequest, tokenizer: Tokenizer) -> ToolCallFormat | None:
    """The model's own format of calls. With None, the server describes the tools in the prompt."""
    calls = tokenizer.dialect.calls
    if calls is DECLARED:
        config = _tool_config(chat, HERMES)
        return None if OutputGrammar(None, False, config, chat.schema).constrained else calls
    # Without an opener, a tool call and a JSON answer start alike.
    return None if calls and not calls.opener and chat.schema is not None else calls


def reply_format(chat: ChatRequest, tokenizer: Tokenizer, prompt: list[int]) -> OutputGrammar:
    dialect = tokenizer.dialect
    native_format = native_call_format(chat, tokenizer)
    tool_config = _tool_config(chat, native_format or HERMES, dialect.unprompted_calls)
    prefills = _prefills(chat)
    tail = ""
    if dialect.thinking or dialect.response_template or prefills:
        # A token holds at least one byte.
        length = _TAIL_TOKENS + sum(len(text.encode()) for text in prefills)
        tail = tokenizer.decode(prompt[-length:])

    # Some models reason although their template has no sign of it, or has closed the reasoning.
    # A forced reply does not get that option, since any model could then use it to write freely.
    thinking = dialect.thinking or THINK
    in_reasoning, prefilled, closed = _position(_own_turn(tail, prefills, thinking), thinking)
    forced = chat.schema is not None or (tool_config and tool_config.required)
    expected = in_reasoning or (dialect.thinking and (thinking.answer or not closed))
    if forced and prefilled and not in_reasoning:
        raise ApiError(
            "a reply that must match a schema or call a tool cannot go on from a prefilled answer; "
            "leave out one or the other",
            "messages",
        )

    output_grammar = OutputGrammar(
        thinking if expected or not forced else None,
        in_reasoning,
        tool_config,
        chat.schema,
        prefilled,
    )
    # The checkpoint's template knows neither our grammars' spellings nor our own format of calls.
    # Nor can it describe gpt-oss's headers in every order, and it drops what it does not match.
    template = dialect.response_template
    if not template or output_grammar.constrained or thinking == CHANNELS:
        return output_grammar
    if tool_config and not (native_format and "tool_calls" in template["fields"]):
        return output_grammar
    turn = turn_so_far(template, tail)
    if in_reasoning and not turn:  # The turn began before the tail, with calls and their results.
        return output_grammar
    return replace(output_grammar, response_template=template, prompt_tail=turn)


def _prefills(chat: ChatRequest) -> list[str]:
    """The texts of the assistant's turn that the reply continues: its reasoning and content."""
    if not chat.continue_final_message:
        return []
    last = chat.messages[-1]
    parts = last.content or ""
    content = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
    return [text.strip() for text in (last.reasoning_content or "", content) if text.strip()]


def _own_turn(tail: str, prefills: list[str], thinking: ReasoningFormat) -> str:
    """The part of the assistant's turn that the prompt holds. Tags before it are another's text."""
    start = len(tail)
    for text in reversed(prefills):
        found = tail.rfind(text, 0, start)
        start = found if found >= 0 else start
    before, turn = tail[:start].rstrip(), tail[start:]
    if prefills and not turn.strip() and not before.endswith((thinking.opener, thinking.closer)):
        return prefills[-1]  # Decoding has changed the text.
    markers = filter(None, (thinking.opener, thinking.closer, thinking.answer))
    return next((marker for marker in markers if before.endswith(marker)), "") + turn


def _position(turn: str, thinking: ReasoningFormat) -> tuple[bool, bool, bool]:
    """Whether the turn ends in the reasoning, in the middle of a text, and after the reasoning."""
    _, closer, rest = turn.rpartition(thinking.closer)
    # Only gpt-oss opens its reasoning again.
    if rest.lstrip().startswith(thinking.opener) and (not closer or thinking == CHANNELS):
        return True, bool(rest.lstrip().removeprefix(thinking.opener).strip()), False
    return False, bool(rest.strip()), bool(closer)


def _tool_config(
    chat: ChatRequest, call_format: ToolCallFormat, other_format: ToolCallFormat | None = None
) -> ToolConfig | None:
    tools = {tool.function.name: _tool_definition(tool.function) for tool in chat.tools}
    if len(tools) < len(chat.tools):
        raise ApiError("two tools have the same name", "tools")
    choice, parallel = chat.tool_choice, chat.parallel_tool_calls
    if isinstance(choice, Tool):
        mode, names, parallel = "required", [choice.function.name], False
    elif isinstance(choice, AllowedTools):
        mode = choice.allowed_tools.mode
        names = list(dict.fromkeys(tool.function.name for tool in choice.allowed_tools.tools))
    else:
        mode, names = choice, list(tools)
    if unknown := [name for name in names if name not in tools]:
        raise ApiError(f"tool_choice names {unknown[0]}, which is not in tools", "tool_choice")
    if mode == "required" and not names:
        raise ApiError("tool_choice requires a call, but there are no tools", "tool_choice")
    if mode == "none" or not names:
        return None
    allowed, exclusive = [tools[name] for name in names], not isinstance(choice, str)
    config = ToolConfig(call_format, allowed, mode == "required", parallel, exclusive, other_format)
    unlisted = next((tool for tool in allowed if tool.strict and not _lists_its_keys(tool)), None)
    if unlisted and _writes_keys_singly(call_format):
        raise ApiError(
            f"this model writes arguments one by one, so list all those of {unlisted.name} under "
            "`properties`, with no other keyword beside them but `required` and "
            "`additionalProperties: false`, or leave out `strict`",
            "tools",
        )
    if unlisted and other_format and _writes_keys_singly(other_format):
        return replace(config, other_format=None)
    return config


def _writes_keys_singly(call_format: ToolCallFormat) -> bool:
    return call_format.tagged or call_format.notation == "python"


def _lists_its_keys(tool: ToolDefinition) -> bool:
    return (
        keywords(tool.root) <= {*_LISTING_KEYWORDS, "additionalProperties"}
        and isinstance(tool.root.get("additionalProperties", False), bool)
        and tool.properties.keys() >= set(tool.required)
    )


def _tool_definition(function: Function) -> ToolDefinition:
    schema = function.parameters or NO_PARAMETERS
    try:
        if function.strict and msgspec.convert(schema, _FunctionParameters).type != "object":
            raise msgspec.ValidationError("their type must be object")
    except msgspec.ValidationError as error:
        raise ApiError(f"the parameters of {function.name} are wrong: {error}", "tools") from None
    # JSON Schema allows extra keys by default, but a function that lists its keys expects no
    # others.
    tool = ToolDefinition(function.name, schema, bool(function.strict))
    listed = "properties" in schema and tool.properties.keys() >= set(tool.required)
    if listed and keywords(schema) <= _LISTING_KEYWORDS:
        return replace(tool, parameters=schema | {"additionalProperties": False})
    return tool

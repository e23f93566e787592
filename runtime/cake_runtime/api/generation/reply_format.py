"""Decides what a chat's replies may hold: reasoning, calls to which tools, and a schema."""

from typing import Any

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.request import AllowedTools, ChatRequest, Function, Tool
from cake_runtime.api.text.dialects import HERMES, LLAMA, ToolCallFormat
from cake_runtime.api.text.output_grammar import OutputGrammar
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.api.text.tools import ToolConfig, ToolDefinition

NO_PARAMETERS = {"type": "object", "properties": {}}
_TAIL_TOKENS = 8


class _FunctionParameters(msgspec.Struct):
    """The fields of a function's schema that this module reads. llguidance validates the rest."""

    type: str = "object"
    properties: dict[str, Any] = {}
    required: list[str] = []


def native_call_format(chat: ChatRequest, tokenizer: Tokenizer) -> ToolCallFormat | None:
    """The model's own format of calls. With None, the server describes the tools in the prompt."""
    calls = tokenizer.dialect.calls
    # In Llama's format, a tool call and a JSON answer start alike, so the fallback is used.
    return None if calls is LLAMA and chat.schema is not None else calls


def reply_format(chat: ChatRequest, tokenizer: Tokenizer, prompt: list[int]) -> OutputGrammar:
    thinking, starts_in_reasoning = tokenizer.dialect.thinking, False
    if thinking:
        tail = tokenizer.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        starts_in_reasoning = tail.endswith(thinking.opener)
        thinking = None if tail.endswith(thinking.closer) and not thinking.answer else thinking
    tool_config = _tool_config(chat, native_call_format(chat, tokenizer) or HERMES)
    return OutputGrammar(thinking, starts_in_reasoning, tool_config, chat.schema)


def _tool_config(chat: ChatRequest, call_format: ToolCallFormat) -> ToolConfig | None:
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
    for name in names:
        if call_format.tagged and not _lists_its_keys(tools[name].parameters):
            raise ApiError(
                f"this model writes arguments one by one, so list all those of {name} under "
                "`properties`, at the top of its parameters, with no $ref, anyOf, oneOf, allOf, "
                "patternProperties or additionalProperties beside them",
                "tools",
            )
    return ToolConfig(call_format, [tools[name] for name in names], mode == "required", parallel)


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    indirect = ("$ref", "anyOf", "oneOf", "allOf", "patternProperties", "additionalProperties")
    listed = schema.get("properties", {})
    return not any(map(schema.get, indirect)) and all(
        k in listed for k in schema.get("required", [])
    )


def _tool_definition(function: Function) -> ToolDefinition:
    schema = function.parameters or NO_PARAMETERS
    try:
        if msgspec.convert(schema, _FunctionParameters).type != "object":
            raise msgspec.ValidationError("their type must be object")
    except msgspec.ValidationError as error:
        raise ApiError(f"the parameters of {function.name} are wrong: {error}", "tools") from None
    # JSON Schema allows extra keys by default, but a function that lists its keys expects no
    # others.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return ToolDefinition(
        function.name, {"type": "object"} | closed | schema, bool(function.strict)
    )

"""Turns a chat request into prompt tokens and the output grammar of its replies."""

from typing import Any

from cake_runtime.api.bodies import parse_object
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.reply_format import NO_PARAMETERS, native_call_format, reply_format
from cake_runtime.api.generation.request import (
    ChatMessage,
    ChatRequest,
    Function,
)
from cake_runtime.api.text.output_grammar import OutputGrammar
from cake_runtime.api.text.reasoning_controls import EFFORT
from cake_runtime.api.text.template_traits import TemplateTraits
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.api.text.tools import (
    Message,
    with_calls_as_text,
    with_instructions,
)


def prepare_chat(
    chat: ChatRequest, tokenizer: Tokenizer, context: int
) -> tuple[list[int], OutputGrammar]:
    dialect = tokenizer.dialect
    native_format = native_call_format(chat, tokenizer)
    tools = [_tool_for_template(tool.function) for tool in chat.tools if chat.tool_choice != "none"]
    messages = [_message_for_template(message) for message in chat.messages]
    if not (native_format and dialect.writes_calls):
        messages = with_calls_as_text(messages)
    if tools and not native_format:
        messages, tools = with_instructions(messages, tools), []
    prompt = tokenizer.prompt(messages, context, tools, _variables(chat, tokenizer.traits))
    return prompt, reply_format(chat, tokenizer, prompt)


def unused_settings(chat: ChatRequest, tokenizer: Tokenizer) -> list[str]:
    """The names of the request's settings that have no effect on the model's chat template."""
    controls, taken = tokenizer.traits.reasoning, _explicit_variables(chat, tokenizer.traits)
    unused = []
    if chat.think is not None and not controls.variables(chat.think, None):
        unused.append("think")
    if chat.reasoning_effort and not controls.variables(None, chat.reasoning_effort):
        unused.append(EFFORT)
    names = (name for name in chat.chat_template_kwargs if name not in taken)
    return unused + [f"chat_template_kwargs.{name}" for name in names]


def _variables(chat: ChatRequest, traits: TemplateTraits) -> dict[str, Any]:
    hints = traits.reasoning.variables(chat.think, chat.reasoning_effort)
    return hints | _explicit_variables(chat, traits)


def _explicit_variables(chat: ChatRequest, traits: TemplateTraits) -> dict[str, Any]:
    given = {k: v for k, v in chat.chat_template_kwargs.items() if k in traits.variables}
    if EFFORT in given and not traits.reasoning.accepts(given[EFFORT]):
        level = traits.reasoning.nearest(given.pop(EFFORT))
        return given | ({EFFORT: level} if level else {})
    return given


def _tool_for_template(function: Function) -> dict[str, Any]:
    fields = {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or NO_PARAMETERS,
    }
    return {"type": "function", "function": fields}


def _message_for_template(message: ChatMessage) -> Message:
    parts = message.content or ""
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.function.name,
                "arguments": _arguments(call.function.arguments),
            },
        }
        for call in message.tool_calls or []
    ]
    extras = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": parts if isinstance(parts, str) else "\n".join(part.text for part in parts),
    } | {name: value for name, value in extras.items() if value}


def _arguments(text: str) -> dict[str, Any]:
    """Chat templates take the arguments as an object, but the API sends them as a JSON string."""
    try:
        return parse_object(text.encode() or b"{}")
    except ApiError:
        raise ApiError("the arguments of a tool call must be a JSON object", "messages") from None

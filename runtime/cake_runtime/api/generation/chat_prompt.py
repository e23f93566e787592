"""Turns a chat request into prompt tokens and the output grammar of its replies."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any

from cake_runtime.api.bodies import parse_object
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.prefill import with_prefill
from cake_runtime.api.generation.reply_format import NO_PARAMETERS, native_call_format, reply_format
from cake_runtime.api.generation.request import MAX_MESSAGES, ChatMessage, ChatRequest, Function
from cake_runtime.api.images.chat_images import ChatImages
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.templates.chat_template import TemplateRefusal
from cake_runtime.api.text.templates.control_tokens import Escaped
from cake_runtime.api.text.templates.history import fit_history
from cake_runtime.api.text.templates.reasoning_controls import EFFORT
from cake_runtime.api.text.templates.template_traits import STRICTEST, HistoryRules, TemplateTraits
from cake_runtime.api.text.templates.tool_schemas import inlined, plain
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.api.text.tools import Message, Schema, with_instructions


def prepare_chat(
    chat: ChatRequest, tokenizer: Tokenizer, context: int, images: ChatImages | None = None
) -> tuple[list[int], OutputGrammar]:
    # Each call may become a message, and some templates take quadratic time in their number.
    if sum(len(message.tool_calls or ()) for message in chat.messages) > MAX_MESSAGES:
        raise ApiError(f"the messages hold over {MAX_MESSAGES} tool calls; send fewer", "messages")
    dialect, traits = tokenizer.dialect, tokenizer.traits
    native_format = native_call_format(chat, tokenizer)
    tools = [_tool_for_template(tool.function) for tool in chat.tools if chat.tool_choice != "none"]
    # The client's text is escaped first, so that the markup which is added below keeps its tokens.
    messages = tokenizer.escape([_message_for_template(message) for message in chat.messages])
    for message, given in zip(messages, chat.messages, strict=True):
        if images and given.images:
            message["content"] = _with_markers(given, tokenizer, images)
    continues = False
    if chat.continue_final_message:
        messages, continues = with_prefill(messages, dialect.thinking)
    if tools and (not native_format or traits.lists_tools is False):
        messages, tools = _with_tools_described(messages, tokenizer.escape(tools), traits), []
    rules = traits.with_tools if tools else traits.without_tools
    if not (native_format and dialect.writes_calls):
        rules = replace(rules, calls=None)
    variables = traits.reasoning.variables(chat.think, chat.reasoning_effort)
    variables |= _explicit_variables(chat, traits)
    options: dict[str, Any] = {"continue_final_message": True} if continues else {}
    forms = _forms(messages, tools, rules, traits)
    if images:
        options["expand"] = images.expand
        forms = ((form, listed) for history, listed in forms for form in images.forms(history))
    refusals = []
    for history, listed in forms:
        try:
            prompt = tokenizer.prompt(Escaped(history), context, listed, variables, **options)
        except TemplateRefusal as refusal:
            refusals.append(refusal)
            continue
        return prompt, reply_format(chat, tokenizer, prompt)
    raise refusals[0]


def unused_settings(chat: ChatRequest, tokenizer: Tokenizer) -> list[str]:
    """The names of the request's settings that have no effect on the model's chat template."""
    traits = tokenizer.traits
    controls, taken = traits.reasoning, set(_explicit_variables(chat, traits))
    has_system = chat.messages[0].role in ("system", "developer")
    has_tools = chat.tools and chat.tool_choice != "none"
    if (has_system and not traits.switches_with_system) or (
        has_tools and not traits.switches_with_tools
    ):
        controls, taken = replace(controls, switches=()), taken - set(controls.switches)
    unused = []
    if chat.think is not None and not controls.variables(chat.think, None):
        unused.append("think")
    if chat.reasoning_effort and not controls.variables(None, chat.reasoning_effort):
        unused.append(EFFORT)
    names = (name for name in chat.chat_template_kwargs if name not in taken)
    return unused + [f"chat_template_kwargs.{name}" for name in names]


def _explicit_variables(chat: ChatRequest, traits: TemplateTraits) -> dict[str, Any]:
    given = {k: v for k, v in chat.chat_template_kwargs.items() if k in traits.variables}
    if EFFORT in given and not traits.reasoning.accepts(given[EFFORT]):
        level = traits.reasoning.nearest(given.pop(EFFORT))
        return given | ({EFFORT: level} if level else {})
    return given


def _forms(
    messages: list[Message], tools: list[Schema], rules: HistoryRules, traits: TemplateTraits
) -> Iterator[tuple[list[Message], list[Schema]]]:
    """The forms to offer the template. The later ones are for what its probe did not foresee."""
    shown = tools if traits.whole_schemas else _with_schemas(tools, inlined)
    for strictness in (rules, STRICTEST):
        history = fit_history(messages, strictness)
        yield history, shown
        if tools:
            yield history, _with_schemas(shown, plain)


def _with_schemas(tools: list[Schema], change: Callable[[Schema], Schema]) -> list[Schema]:
    functions = (tool["function"] for tool in tools)
    changed = (function | {"parameters": change(function["parameters"])} for function in functions)
    return [{"type": "function", "function": function} for function in changed]


def _with_tools_described(
    messages: list[Message], tools: list[Schema], traits: TemplateTraits
) -> list[Message]:
    role = messages[0]["role"]
    # A template that lists tools may say in its default system message that there are none.
    if role == "tool" or (traits.lists_tools and role != "system"):
        opening = {"role": "system" if traits.lists_tools else "user", "content": ""}
        described = with_instructions([opening], tools)[0]
        return [opening | {"content": described["content"].rstrip()}, *messages]
    return with_instructions(messages, tools)


def _tool_for_template(function: Function) -> Schema:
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
            "id": call.id or "",
            "type": "function",
            "function": {
                "name": call.function.name,
                "arguments": _arguments(call.function.arguments),
            },
        }
        for call in message.tool_calls or []
    ]
    extras: Message = {"name": message.name, "tool_call_id": message.tool_call_id}
    if message.role == "assistant":
        extras |= {"reasoning_content": message.reasoning_content, "tool_calls": calls}
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": parts if isinstance(parts, str) else "\n".join(part.text for part in parts),
    } | {name: value for name, value in extras.items() if value}


def _with_markers(message: ChatMessage, tokenizer: Tokenizer, images: ChatImages) -> str:
    assert isinstance(message.content, list)
    pieces: list[str] = []
    for is_image, run in groupby(message.content, lambda part: bool(part.image)):
        if is_image:
            pieces += (images.next_marker() for _ in run)
        else:
            pieces.append(tokenizer.escape("\n".join(part.text for part in run)))
    return "".join(pieces)


def _arguments(text: str) -> dict[str, Any]:
    """Chat templates take an object. Any other text, such as a call that was cut, is put in one."""
    if text.strip() in ("", "null"):
        return {}
    with suppress(ApiError):
        return parse_object(text.encode())
    return {"invalid_arguments": text}

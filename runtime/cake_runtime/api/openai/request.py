"""Translates OpenAI's chat and text completions, with what other servers add to them. No I/O."""

from functools import partial
from typing import Any

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Translation
from cake_runtime.api.generation.content import (
    ContentPart,
    SentCall,
    SentFunction,
    message_parts,
    result_content,
    result_text,
    schema_format,
)
from cake_runtime.api.generation.leniency import Json, Leniency, convert
from cake_runtime.api.generation.request import (
    MAX_MESSAGES,
    NO_LIMIT,
    ChatRequest,
    CompletionRequest,
)
from cake_runtime.api.openai.writer import CompletionWriter

_LENGTH_ALIASES = ("n_predict", "num_predict", "max_new_tokens", "max_output_tokens")
_OTHER_GRAMMARS = ("grammar", "guided_grammar", "guided_regex", "guided_choice")
_LENIENCY = Leniency(
    aliases={
        "repeat_penalty": "repetition_penalty",
        "stop_sequences": "stop",
        "random_seed": "seed",
        "enable_thinking": "think",
        **dict.fromkeys(_LENGTH_ALIASES, "max_tokens"),
    },
    harmless={
        *("user", "metadata", "safety_identifier", "prompt_cache_key"),
        *(f"response_format.json_schema.{name}" for name in ("name", "description", "strict")),
    },
    neutral={
        "best_of": [1],
        "suffix": [""],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "store": [False],
        "grammar": [""],
        "logit_bias": [[]],
        "functions": [[]],
        "stream_options.include_obfuscation": [False],
    },
    refused={
        "audio": "this model writes only text, so leave it out",
        "modalities": 'this model writes only text, so send ["text"]',
        "best_of": "ask for `n` choices with logprobs, and pick one",
        **dict.fromkeys(
            (*_OTHER_GRAMMARS, "structured_outputs"), "send a JSON schema in response_format"
        ),
    },
)


class _Thinking(msgspec.Struct):
    """DeepSeek's and LiteLLM's `thinking`, or OpenRouter's `reasoning`."""

    type: str | None = None
    enabled: bool | None = None
    effort: str | None = None


class _Hints(msgspec.Struct):
    think: _Thinking | None = None
    thinking: _Thinking | None = None
    reasoning: _Thinking | None = None


class _Part(ContentPart, kw_only=True):
    thinking: str | list[ContentPart] | None = None
    """As Anthropic and Mistral write reasoning. LangChain has it in `reasoning`."""
    reasoning: str | None = None


class _Message(msgspec.Struct):
    """The fields of a message that clients spell in several ways."""

    role: str
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    tool_calls: list[SentCall] | None = None
    function_call: SentFunction | None = None


class _Chat(msgspec.Struct):
    messages: list[_Message]


def translate_chat(given: Json) -> Translation:
    ignored: list[str] = []
    given, legacy = _common(given, ignored), bool(given.get("functions"))
    names = _read_thinking(given, ignored)
    if legacy:
        _read_functions(given)
    if isinstance(tools := given.get("tools"), list):
        given["tools"] = [tool for tool in tools if _is_function(tool, ignored)]
    if given.get("tool_choice") == "any":
        given["tool_choice"] = "required"
    if isinstance(messages := given.get("messages"), list) and 0 < len(messages) <= MAX_MESSAGES:
        typed = convert({"messages": messages}, _Chat).messages
        given["messages"] = [
            raw | _message(message, f"messages[{index}].content", ignored)
            for index, (raw, message) in enumerate(zip(messages, typed, strict=True))
        ]
        if messages[-1].get("prefix") is True:  # Mistral's and DeepSeek's prefill.
            given["continue_final_message"] = True
    if given.get("add_generation_prompt") is (not given.get("continue_final_message")):
        del given["add_generation_prompt"]
    chat = _LENIENCY.read(given, ChatRequest, ignored)
    return Translation(chat, partial(CompletionWriter, function_call=legacy), ignored, names)


def translate_completion(given: Json) -> Translation:
    ignored: list[str] = []
    params = _LENIENCY.read(_common(given, ignored), CompletionRequest, ignored)
    return Translation(params, CompletionWriter, ignored)


def _common(given: Json, ignored: list[str]) -> Json:
    given = {name: value for name, value in given.items() if value is not None}
    for name in ("max_tokens", "max_completion_tokens", *_LENGTH_ALIASES):
        if given.get(name) == -1:
            given[name] = NO_LIMIT
    match given:
        case {"stream_options": {"include_obfuscation": True}}:
            ignored.append("stream_options.include_obfuscation")
    match given:
        case {"response_format": {"json_schema": dict()}}:
            return given
        case {"response_format": {"schema": schema}} if schema is not None:
            pass  # As llama.cpp and Fireworks take it.
        case {"structured_outputs": {"json": schema} as only} if len(only) == 1:
            del given["structured_outputs"]
        case {"guided_json": _}:
            schema = given.pop("guided_json")
        case {"json_schema": _}:
            schema = given.pop("json_schema")
        case _:
            return given
    return given | {"response_format": schema_format(schema)}


def _read_thinking(given: Json, ignored: list[str]) -> dict[str, str]:
    """Rewrites each spelling as `think` and `reasoning_effort`, and returns the client's names."""
    names = {"think": "enable_thinking"} if "enable_thinking" in given else {}
    for name in ("think", "thinking", "reasoning"):
        match value := given.pop(name, None):
            case bool():
                hints: Json = {"think": value}
            case str():
                hints = {"reasoning_effort": value}
            case None:
                continue
            case _:
                thinking = getattr(Leniency().read({name: value}, _Hints, ignored), name)
                think = thinking.enabled if thinking.type is None else thinking.type != "disabled"
                hints = {"think": think, "reasoning_effort": thinking.effort}
        for hint, setting in hints.items():
            if setting is not None and hint not in given:
                given[hint], names[hint] = setting, name
            elif setting not in (None, given.get(hint)):
                ignored.append(name)
    return names


def _read_functions(given: Json) -> None:
    """Rewrites the parameters that OpenAI had before `tools`."""
    if given.get("tools") or not isinstance(functions := given.pop("functions"), list):
        raise ApiError("functions is a list, and does not go with tools; send tools", "functions")
    choice = given.pop("function_call", "auto")
    given["tools"] = [{"function": function} for function in functions]
    given["tool_choice"] = (
        {"type": "function", "function": choice} if isinstance(choice, dict) else choice
    )
    given["parallel_tool_calls"] = False


def _is_function(tool: Any, ignored: list[str]) -> bool:
    match tool:
        case {"type": str(kind)} if kind != "function" and "function" not in tool:
            ignored.append(f"tools.{kind}")
            return False
    return True


def _message(message: _Message, param: str, ignored: list[str]) -> Json:
    role = "tool" if message.role == "function" else message.role
    content = message.content or message.refusal
    calls = message.tool_calls or [SentCall(call) for call in [message.function_call] if call]
    reasoning = message.reasoning if isinstance(message.reasoning, str) else None
    if role == "assistant" and isinstance(content, list):
        thoughts = (p.thinking or p.reasoning or p.text for p in content if _is_thought(p))
        reasoning = reasoning or "\n".join(result_text(t, "messages", ignored) for t in thoughts)
        content = [part for part in content if not _is_thought(part)]
    return {
        "role": role,
        "content": (
            result_content(content, "messages", ignored)
            if role == "tool"
            else message_parts(content, param)
        ),
        "reasoning_content": message.reasoning_content or reasoning or None,
        "tool_calls": [call.as_tool_call() for call in calls] or None,
    }


def _is_thought(part: _Part) -> bool:
    return part.type in ("thinking", "reasoning")

from types import SimpleNamespace

import msgspec
import pytest

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.reply_format import native_call_format, reply_format
from cake_runtime.api.generation.request import ChatRequest
from cake_runtime.api.text.dialects import COMMAND_R, Dialect
from tests.runtime.api.text.families import FAMILIES, parse

THINK, GRANITE = "<think>", "<think></think><response></response>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
LONG = "é word" * 50
TOOL = {"type": "function", "function": {"name": "f"}}


def tokenizer_of(template, response_template=None):
    return SimpleNamespace(
        dialect=Dialect.of(template, response_template),
        decode=lambda tokens: bytes(tokens).decode(errors="replace"),
    )


def chat_of(prefill=None, **fields):
    messages = [{"role": "user", "content": "<think>"}]
    if prefill is not None:
        messages.append({"role": "assistant"} | prefill)
    fields |= {"messages": messages, "continue_final_message": prefill is not None}
    return msgspec.convert(fields, ChatRequest)


def format_of(template, turn, prefill=None, **fields):
    prompt = list(f"user: <think> bot:{turn}".encode())
    return reply_format(chat_of(prefill, **fields), tokenizer_of(template), prompt)


@pytest.mark.parametrize(
    ("template", "turn", "prefill", "reply", "reasoning", "content"),
    [
        (THINK, "", None, "Hi", "", "Hi"),
        (THINK, "<think>\n", None, "\nHm</think>\nHi", "Hm", "Hi"),
        (THINK, "<think>\n", {"content": ""}, "Hm</think>Hi", "Hm", "Hi"),
        (THINK, "<think></think>", None, "Hi", "", "Hi"),
        (THINK, LONG, {"content": LONG}, " <think>b", "", " <think>b"),
        (THINK, "Use <think>", {"content": "Use <think>"}, " tags", "", " tags"),
        (THINK, f"<think>{LONG}", {"content": f"<think>{LONG}"}, " b</think>Hi", " b", "Hi"),
        (THINK, f"<think>\n{LONG}", {"reasoning_content": LONG}, " b</think>Hi", " b", "Hi"),
        (THINK, "<think>\na\n</think>\n\n", {"reasoning_content": "a"}, "Hi", "", "Hi"),
        (THINK, "<think>a</think>a", {"reasoning_content": "a", "content": "a"}, " b", "", " b"),
        (THINK, "<think>\n\n</think>\n\nIt", {"content": "It "}, " is", "", " is"),
        ("", "<think>a", {"content": "<think>a"}, " b</think>Hi", " b", "Hi"),
        (GRANITE, "<response>It", {"content": "<response>It"}, " is</response>", "", " is"),
        (FINAL, f"{FINAL}It", {"content": "It"}, " is", "", " is"),
        (FINAL, f"{ANALYSIS}a", {"reasoning_content": "a"}, f" b{NEXT}{FINAL}Hi", " b", "Hi"),
        (FINAL, f"{ANALYSIS}a{NEXT}{FINAL}", {"reasoning_content": "a"}, "to=x", "", "to=x"),
    ],
)
def test_a_reply_starts_where_the_prompt_ends(template, turn, prefill, reply, reasoning, content):
    assert parse(format_of(template, turn, prefill), reply) == (reasoning, content, [])


def test_a_schema_cannot_follow_a_prefilled_answer():
    as_json = {"response_format": {"type": "json_object"}}
    with pytest.raises(ApiError, match="prefilled"):
        format_of(THINK, "{", {"content": "{"}, **as_json)
    assert format_of(THINK, "<think>a", {"content": "<think>a"}, **as_json).starts_in_reasoning


def test_a_forced_reply_may_reason_only_where_the_template_leaves_room():
    forced = {"tools": [TOOL], "tool_choice": "required"}
    assert format_of(THINK, "", **forced).thinking
    assert not format_of(THINK, "<think></think>", **forced).thinking
    assert not format_of("", "", **forced).thinking


def test_a_grammar_runs_only_on_demand():
    strict = {"type": "function", "function": {"name": "g", "strict": True}}
    only_f = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
    for fields, constrained in [
        ({"tools": [TOOL], "parallel_tool_calls": False}, False),
        ({"tools": [TOOL, strict], "tool_choice": only_f}, False),
        ({"tools": [TOOL, strict], "tool_choice": "none"}, False),
        ({"tools": [TOOL, strict]}, True),
        ({"tools": [TOOL], "tool_choice": TOOL}, True),
    ]:
        assert format_of("", "", **fields).constrained == constrained


def test_command_r_is_not_given_the_template_that_always_demands_a_call():
    markers, write, _ = FAMILIES["command r"]
    assert native_call_format(chat_of(tools=[TOOL]), tokenizer_of(markers)) is COMMAND_R
    named = {"default": "", "tool_use": markers}
    assert native_call_format(chat_of(tools=[TOOL]), tokenizer_of(named)) is None
    assert parse(format_of(named, "", tools=[TOOL]), write([("f", {})]))[2] == [("f", {})]


@pytest.mark.parametrize(("template", "content"), [("", "llo"), (FINAL, "Hello")])
def test_a_response_template_comes_first_except_for_channels(template, content):
    declared = {"start_anchor": "bot:", "fields": {"content": {"open": "He"}}}
    grammar = reply_format(chat_of(), tokenizer_of(template, declared), list(b"bot:"))
    assert parse(grammar, "<|channel|>commentary<|message|>Hello") == ("", content, [])


def test_reasoning_that_the_prompt_opens_long_after_the_turns_start_is_reasoning():
    fields = {"reasoning_content": {"open": "<think>", "close": "</think>"}, "content": {}}
    tokenizer = tokenizer_of(THINK, {"start_anchor": "bot:", "fields": fields})
    grammar = reply_format(chat_of(), tokenizer, list(f"bot: call result {LONG}<think>".encode()))
    assert parse(grammar, "Hm.</think>Hi") == ("Hm.", "Hi", [])

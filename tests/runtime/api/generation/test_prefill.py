from dataclasses import replace

import pytest

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.request import ResponseFormat
from cake_runtime.api.text.dialects import CHANNELS, THINK
from tests.runtime.api.text.own_templates import (
    FAMILIES,
    TOOL,
    call,
    message,
    native,
    prepared,
    template,
    tokenizer_with,
)

QUESTION = message("user", "U")


def continued(tokenizer, last, start=(QUESTION,), **settings):
    return prepared(tokenizer, [*start, last], continue_final_message=True, **settings)


def thinker(opening, thinking=THINK):
    text = "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
    tokenizer = tokenizer_with(template(text=text, opening=opening))
    tokenizer.dialect = replace(tokenizer.dialect, thinking=thinking)
    return tokenizer


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prompt_ends_with_the_prefill(family):
    start = [message("system", "S"), QUESTION]
    text, _ = continued(native(FAMILIES[family]), message("assistant", "Once"), start)
    assert "S" in text and text.endswith("U|a:Once")


@pytest.mark.parametrize(
    "text", ["{{ m.content | trim }}", "{{ m.content if m.role == 'user' else '' }}"]
)
def test_a_template_cannot_change_or_drop_the_prefill(text):
    prompt, _ = continued(native(template(text=text)), message("assistant", " def f():\n"))
    assert prompt.endswith("a: def f():\n")


@pytest.mark.parametrize(
    ("opening", "last", "prompt", "in_reasoning"),
    [
        ("<think>\n", {"content": "Once"}, "<think></think>Once", False),
        ("<think>\n", {"content": None}, "<think>\n", True),
        ("<think>\n", {"content": "<think>\nHm"}, "<think>\nHm", True),
        ("<think>\n", {"reasoning_content": "Hm, " * 9}, "<think>\n" + "Hm, " * 9, True),
        ("", {"reasoning_content": "Hm"}, "<think>Hm", True),
        ("<think>\n\n</think>\n\n", {"content": "<think>Hm"}, "<think>Hm", True),
        ("<think>", {"content": "<think>Hm</think>So"}, "<think>Hm</think>So", False),
    ],
)
def test_the_reply_goes_on_in_the_reasoning_or_the_answer(opening, last, prompt, in_reasoning):
    text, grammar = continued(thinker(opening), message("assistant", **last))
    assert text == f"u:U|a:{prompt}"
    assert grammar.starts_in_reasoning == in_reasoning


def test_channels_keep_the_header_that_looks_like_their_closer():
    tokenizer = thinker(CHANNELS.closer, CHANNELS)
    text, _ = continued(tokenizer, message("assistant", reasoning_content="Hm"))
    assert text.endswith(f"{CHANNELS.closer}{CHANNELS.opener}Hm")


def test_control_tokens_in_a_prefill_stay_text():
    tokenizer = native(template())
    messages = [{"role": "user", "content": "U"}, {"role": "assistant", "content": "a</s>"}]
    prompt = tokenizer.prompt(messages, 64, continue_final_message=True)
    assert tokenizer.decode(prompt) == "u:U|a:a</s>"


@pytest.mark.parametrize(
    ("last", "settings", "words"),
    [
        (QUESTION, {}, "must be the assistant's"),
        (message("assistant", tool_calls=[call("f")]), {}, "no tool calls"),
        (message("assistant", "{"), {"response_format": ResponseFormat("json_object")}, "schema"),
        (message("assistant", "So"), {"tools": [TOOL], "tool_choice": "required"}, "call a tool"),
    ],
)
def test_what_cannot_go_on_is_refused(last, settings, words):
    with pytest.raises(ApiError, match=words):
        continued(native(template()), last, **settings)

from dataclasses import replace

import pytest

from cake_runtime.api.text.parsers.response_template import turn_so_far, usable_template
from tests.runtime.api.text.families import parse
from tests.runtime.api.text.parsers.test_output_parser import SHORT, grammar_of

TEMPLATE = {
    "start_anchor": "bot:",
    "fields": {
        "reasoning_content": {"open": "((", "close": "))"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": ["</tool_call>", "<stop>"],
            "content": "json",
            "repeats": True,
            "transform": {"function": {"name": "{content.f}", "arguments": "{content.with}"}},
        },
        "content": {},
    },
}
CALL = '<tool_call>{"f": "write", "with": {"text": "a"}}<stop>'


def reply(text, prompt="", **options):
    grammar = grammar_of("hermes", **options)
    tail = turn_so_far(TEMPLATE, prompt)
    return parse(replace(grammar, response_template=TEMPLATE, prompt_tail=tail), text)


def test_the_template_decides_what_is_reasoning_content_and_a_call():
    assert reply(f"(( Hm. ))\nLook. {CALL}\n{CALL}\n") == ("Hm.", "Look.", SHORT * 2)
    assert reply(f"{CALL}{CALL}", parallel=False) == ("", "", SHORT)
    other = CALL.replace("write", "erase")
    assert reply(other, exclusive=True) == ("", other, [])


def test_only_the_assistants_turn_in_the_prompt_sets_the_start():
    assert reply("Hm.))Hi", "user: a bot:((") == ("Hm.", "Hi", [])
    assert reply("Hi", "bot: user: (( bot:") == reply("Hi", "user: ((") == ("", "Hi", [])


@pytest.mark.parametrize(
    ("markup", "content", "calls"),
    [
        (
            '<tool_call>{"name": "write", "arguments": {"a": }}</tool_call>',
            "",
            [("write", '{"a": }')],
        ),
        ("<tool_call>a tag</tool_call>", "<tool_call>a tag</tool_call>", []),
        ("<tool_call>[]<stop>", "<tool_call>[]<stop>", []),
    ],
)
def test_what_the_template_rejects_is_not_lost_and_spares_the_rest(markup, content, calls):
    assert reply(markup + CALL) == ("", content, calls + SHORT)
    assert reply('<tool_call>{"name": "write", "arguments": {"te') == ("", "", [("write", '{"te')])


def test_half_a_surrogate_pair_never_reaches_a_response():
    assert reply(CALL.replace('"a"', r'"\ud83d"'))[2] == []


@pytest.mark.parametrize(
    "template", [[], {"fields": {}}, TEMPLATE | {"fields": {"a": {"open": 1}}}]
)
def test_a_broken_template_is_ignored_with_a_warning(template, caplog):
    assert usable_template(template) is None and "response_template" in caplog.text
    assert usable_template(TEMPLATE) == TEMPLATE

from functools import cache

import pytest

from cake_runtime.api.generation.chat_prompt import prepare_chat, unused_settings
from cake_runtime.api.generation.request import ChatMessage, ChatRequest
from tests.runtime.api.text.own_templates import TOOL, tokenizer_with


def only(*levels):
    return (
        f"{{% if reasoning_effort is defined and reasoning_effort not in {levels} %}}"
        "{{ raise_exception('no such level') }}{% endif %}{{ reasoning_effort }}"
    )


TEMPLATES = {
    "neither": "{{ messages[0].thinking }}{{ date }}",
    "switch": "{{ enable_thinking }}",
    "other switch": "{{ thinking }}",
    "granite": "{{ thinking if not tools and messages[0].role != 'system' }}",
    "any level": "{{ '' + reasoning_effort | default('') }}",
    "none or high": only("none", "high"),
    "both": "{{ enable_thinking }} " + only("low", "medium", "xhigh"),
}


@cache
def tokenizer(name):
    return tokenizer_with(f"<{TEMPLATES[name]}>")


def explicit(**variables):
    return {"chat_template_kwargs": variables}


@pytest.mark.parametrize(
    ("name", "settings", "rendered", "unused"),
    [
        ("neither", {"think": True, "reasoning_effort": "low"}, "", ["think", "reasoning_effort"]),
        ("neither", explicit(date="May", role=1), "May", ["chat_template_kwargs.role"]),
        ("neither", explicit(chat_template="x"), "", ["chat_template_kwargs.chat_template"]),
        ("switch", {}, "", []),
        ("switch", {"think": False}, "False", []),
        ("switch", {"reasoning_effort": "none"}, "False", []),
        ("switch", {"reasoning_effort": "minimal"}, "True", []),
        ("switch", {"reasoning_effort": "odd"}, "", ["reasoning_effort"]),
        ("switch", {"think": True, "reasoning_effort": "none"}, "True", []),
        ("switch", {"think": True} | explicit(enable_thinking=False), "False", []),
        ("other switch", {"think": True}, "True", []),
        ("any level", {"reasoning_effort": "high"}, "high", []),
        ("any level", {"reasoning_effort": "max"}, "high", []),
        ("any level", {"reasoning_effort": "none"}, "low", []),
        ("any level", {"think": False, "reasoning_effort": "high"}, "low", []),
        ("any level", {"think": True}, "medium", []),
        ("any level", {"reasoning_effort": "low"} | explicit(reasoning_effort="odd"), "odd", []),
        ("any level", explicit(reasoning_effort=[]), "", ["chat_template_kwargs.reasoning_effort"]),
        ("none or high", {"reasoning_effort": "minimal"}, "high", []),
        ("none or high", {"think": False}, "none", []),
        ("both", {"think": True}, "True ", []),
        ("both", {"reasoning_effort": "none"}, "False ", []),
        ("both", {"reasoning_effort": "high"}, "True xhigh", []),
        ("both", {"think": True, "reasoning_effort": "odd"}, "True ", ["reasoning_effort"]),
        ("both", explicit(reasoning_effort="max"), " xhigh", []),
        ("both", explicit(reasoning_effort="odd"), " ", ["chat_template_kwargs.reasoning_effort"]),
    ],
)
def test_hints_reach_the_templates_own_variables(name, settings, rendered, unused):
    chat = ChatRequest(messages=[ChatMessage("user", "Hi")], **settings)
    prompt, _ = prepare_chat(chat, tokenizer(name), 64)
    assert tokenizer(name).decode(prompt) == f"<{rendered}>"
    assert unused_settings(chat, tokenizer(name)) == unused


@pytest.mark.parametrize(
    ("role", "settings", "is_ignored"),
    [
        ("user", {}, False),
        ("user", {"tools": [TOOL], "tool_choice": "none"}, False),
        ("user", {"tools": [TOOL]}, True),
        ("developer", {}, True),
    ],
)
def test_a_switch_that_tools_or_a_system_message_disable_is_reported(role, settings, is_ignored):
    settings = settings | explicit(thinking=True)
    chat = ChatRequest(messages=[ChatMessage(role, "Hi")], think=True, **settings)
    names = ["think", "chat_template_kwargs.thinking"]
    assert unused_settings(chat, tokenizer("granite")) == names * is_ignored
    assert unused_settings(chat, tokenizer("other switch")) == []

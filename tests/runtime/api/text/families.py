"""How each family writes its calls, apart from the tables under test, and helpers to read them."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from cake_runtime.api.text.parsers.output_parser import OutputParser


def dumps(value, **options):
    return json.dumps(value, **{"ensure_ascii": False} | options)


def bare(value):
    return value if isinstance(value, str) else dumps(value)


def each(arguments, pattern, spell=bare):
    return "".join(pattern.format(key, spell(value)) for key, value in arguments.items())


def envelopes(calls, name="name", arguments="arguments", **more):
    return [{name: called, arguments: given} | more for called, given in calls]


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def qwen_xml(name, arguments):
    def spell(value):
        return dumps(value) if isinstance(value, dict | list) else str(value)

    tags = each(arguments, "<parameter={}>\n{}\n</parameter>\n", spell)
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def dsml(name, arguments):
    tags = "".join(
        f'<｜DSML｜parameter name="{key}" string="{dumps(isinstance(value, str))}">{bare(value)}'
        "</｜DSML｜parameter>\n"
        for key, value in arguments.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{tags}</｜DSML｜invoke>\n'


def joined(call, separator="", opener="", closer=""):
    return lambda calls: opener + separator.join(call(*pair) for pair in calls) + closer


class Family(NamedTuple):
    markers: str
    """What its chat template holds."""
    write: Callable
    parallel: bool = True


_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
FAMILIES = {
    "hermes": Family(
        "tools <tool_call> arguments",
        lambda calls: "\n".join(f"<tool_call>\n{dumps(e)}\n</tool_call>" for e in envelopes(calls)),
    ),
    "qwen xml": Family("tools <tool_call><function=<parameter=", joined(qwen_xml, "\n")),
    "llama": Family(
        "tools <|start_header_id|>ipython",
        lambda calls: "; ".join(map(dumps, envelopes(calls, arguments="parameters"))),
        parallel=False,
    ),
    "llama 4": Family(
        "tools <|header_start|> Respond in the format",
        lambda calls: "".join(map(dumps, envelopes(calls, arguments="parameters"))),
        parallel=False,
    ),
    "mistral nemo": Family(
        "tools [TOOL_CALLS]", lambda calls: f"[TOOL_CALLS]{dumps(envelopes(calls, id='a1b2c3d4e'))}"
    ),
    "devstral": Family(
        "tools [TOOL_CALLS][ARGS]", joined(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{dumps(a)}")
    ),
    "mistral small 3.2": Family(
        "tools [TOOL_CALLS][CALL_ID][ARGS]",
        joined(lambda n, a: f"[TOOL_CALLS]{n}[CALL_ID]a1b2c3d4e[ARGS]{dumps(a)}"),
    ),
    "granite 3.1": Family(
        "<|start_of_role|>tools <|tool_call|>",
        lambda calls: f"<tool_call>{dumps(envelopes(calls))}",
    ),
    "granite 3.3": Family(
        "tools <|start_of_role|>available_tools <|tool_call|> <think></think><response></response>",
        lambda calls: "<|tool_call|>" + dumps([{"arguments": a, "name": n} for n, a in calls]),
    ),
    "nemotron nano 2": Family(
        "tools <TOOLCALL>", lambda calls: f"<TOOLCALL>{dumps(envelopes(calls))}</TOOLCALL>"
    ),
    "command r": Family(
        "tools Action: tool_name",
        lambda calls: (
            f"Action: ```json\n{dumps(envelopes(calls, 'tool_name', 'parameters'), indent=4)}\n```"
        ),
    ),
    "deepseek v3": Family(
        "<｜tool▁calls▁begin｜> ```json </think>",
        joined(
            lambda n, a: (
                f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{n}\n```json\n{dumps(a)}\n```"
                "<｜tool▁call▁end｜>"
            ),
            "\n",
            *_DEEPSEEK,
        ),
    ),
    "deepseek v3.1": Family(
        "<｜tool▁calls▁begin｜> </think>",
        joined(
            lambda n, a: f"<｜tool▁call▁begin｜>{n}<｜tool▁sep｜>{dumps(a)}<｜tool▁call▁end｜>",
            "",
            *_DEEPSEEK,
        ),
    ),
    "deepseek v3.2": Family(
        "tools ｜DSML｜ function_calls> <think>",
        joined(dsml, "", "<｜DSML｜function_calls>\n", "</｜DSML｜function_calls>"),
    ),
    "kimi": Family(
        "tools <|tool_calls_section_begin|>",
        joined(
            lambda n, a: (
                f"<|tool_call_begin|>functions.{n}:0<|tool_call_argument_begin|>{dumps(a)}"
                "<|tool_call_end|>"
            ),
            "",
            "<|tool_calls_section_begin|>",
            "<|tool_calls_section_end|>",
        ),
    ),
    "glm": Family(
        "tools <tool_call> <arg_key> arguments <think>",
        joined(
            lambda n, a: (
                f"<tool_call>{n}\n"
                + each(a, "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
                + "</tool_call>"
            ),
            "\n",
        ),
    ),
    "minimax": Family(
        "tools <minimax:tool_call> <think> <response>",
        joined(
            lambda n, a: (
                f'<invoke name="{n}">\n'
                + each(a, '<parameter name="{}">{}</parameter>\n')
                + "</invoke>\n"
            ),
            "",
            "<minimax:tool_call>\n",
            "</minimax:tool_call>",
        ),
    ),
    "olmo 3": Family(
        "tools <functions> <function_calls>",
        joined(
            lambda n, a: f"{n}({each(a, '{}={}, ', dumps)[:-2]})",
            "\n",
            "<function_calls>",
            "</function_calls>",
        ),
    ),
    "gemma 4": Family(
        "tools <|tool_call>call: <|channel>thought",
        joined(lambda n, a: f"<|tool_call>call:{n}{gemma(a)}<tool_call|>"),
    ),
    "gpt-oss": Family(
        "tools <|channel|>final<|message|> functions.",
        joined(
            lambda n, a: (
                f"<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{dumps(a)}"
            ),
            "<|call|><|start|>assistant",
        ),
        parallel=False,
    ),
}

_WRITTEN = " ".join(family.write([("f", {"k": "v"})] * 2) for family in FAMILIES.values())
SPECIAL_TOKENS = sorted(
    {
        *re.findall(r"<\|[\w\"]+\|?>|<\w+\|>|<｜tool[^>]+>|\[[A-Z_]+\]", _WRITTEN),
        *re.findall(r"</?(?:tool_call|arg_\w+|minimax:\w+|function_calls)>", _WRITTEN),
        *("<think>", "</think>", "<|end|>", "<|channel>", "<channel|>", "｜DSML｜"),
    }
)
"""The markers that are single tokens in the published models."""


def read(output_grammar, *pieces):
    """Returns the reasoning, the content, and each call's name and the text of its arguments."""
    parser, texts, calls = OutputParser(output_grammar), {}, []
    for kind, text in [*(part for piece in pieces for part in parser.push(piece)), *parser.flush()]:
        assert text
        if kind == "name":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + text
        else:
            texts[kind] = texts.get(kind, "") + text
    return texts.get("reasoning_content", ""), texts.get("content", ""), calls


def parse(output_grammar, text):
    """Like `read`, with valid arguments decoded. It checks that streaming gives the same."""
    reasoning, content, calls = whole = read(output_grammar, text)
    assert read(output_grammar, *text) == whole
    return reasoning, content, [(name, _decoded(arguments)) for name, arguments in calls]


def _decoded(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments

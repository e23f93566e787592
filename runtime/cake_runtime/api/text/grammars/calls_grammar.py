"""Writes the grammar of tool calls in one format, in each spelling that the parser reads alike."""

import json
import re
from collections.abc import Iterable

from cake_runtime.api.text.dialects import ARGUMENT_KEYS, ToolCallFormat
from cake_runtime.api.text.grammars.arguments_grammar import ArgumentsWriter
from cake_runtime.api.text.grammars.lark import SPACE, SPACE_PATTERN, LarkRules, one_of, spaced
from cake_runtime.api.text.tools import ToolConfig

_ID = "/[A-Za-z0-9]{1,32}/"
_PROSE = "/ ?[A-Za-z.,]|`[^`<]/"


def object_start(keys: Iterable[str]) -> str:
    """An object up to its first key. As one terminal, it can be told apart from other text."""
    return rf'/{SPACE_PATTERN}?\{{{SPACE_PATTERN}?"({"|".join(keys)})"/'


def arguments_by_name(
    rules: LarkRules, tool_config: ToolConfig, call_format: ToolCallFormat
) -> dict[str, str]:
    """The rule for each tool's arguments.

    Beside a strict tool, the others stay free. Where a call is forced, their schemas guide it.
    """
    writer = ArgumentsWriter(rules, call_format)
    return {
        tool.name: writer.arguments(tool if tool_config.required else tool.unconstrained())
        for tool in tool_config.tools
    }


def calls_after(
    rules: LarkRules, tool_config: ToolConfig, call_format: ToolCallFormat
) -> dict[str, str]:
    """The rule for what follows each marker that starts calls. That marker may be empty."""
    arguments = arguments_by_name(rules, tool_config, call_format)
    head, tail = rules.words(call_format.head), call_format.tail
    if call_format.enveloped:
        body, tail = _envelope(rules, call_format, arguments), tail.removeprefix("}")
        call = rules.rule(spaced(body, rules.words(tail)))
    else:
        body = _named(rules, call_format, arguments)
        call = rules.rule(f"{SPACE} {spaced(head, body, rules.words(tail))}")
    # A call starts with its own optional whitespace.
    lead = f"{SPACE} {rules.words(call_format.lead)}" if call_format.lead.strip() else ""
    more = ""
    if tool_config.parallel and call_format.shares_opener:
        separator = rules.words(call_format.separator or "")
        more = f"({f'{SPACE} {separator}' if separator else ''} {call})*"
    calls = rules.rule(spaced(f"{lead} {call} {more}", rules.words(call_format.closer)))
    after = dict.fromkeys(call_format.openers or [""], calls)
    if call_format.head_opens:
        needed, _, last = tail.rpartition("\n")
        ending = f"({SPACE} {rules.literal(last)})?"
        after[call_format.head.strip()] = rules.rule(
            f"{spaced(body, rules.words(needed))} {ending}"
        )
    return after


def mentions(rules: LarkRules, call_format: ToolCallFormat) -> list[str]:
    """Matches text up to an opener, and enough after it to show that it starts no call."""
    head = call_format.head.strip()
    if not head or head[0].isalpha():  # There a word may start a call.
        return []
    closing_tag = f"</{call_format.opener[1:]}"
    is_closed = closing_tag in call_format.tail + call_format.closer
    prose = one_of(_PROSE, *[rules.literal(closing_tag)] * is_closed)
    return [f"{rules.text_through(opener)} {prose}" for opener in call_format.openers]


def _named(rules: LarkRules, call_format: ToolCallFormat, arguments: dict[str, str]) -> str:
    call_id = f"({rules.literal(call_format.id_prefix)} {_ID})?" if call_format.id_prefix else ""
    middle = rules.words(call_format.middle)
    if middle and call_format.middle[0].isspace():
        middle = f"{SPACE} {middle}"
    calls = (
        spaced(f"{rules.plain(call_format.namespace + name)} {call_id} {middle}", rule)
        for name, rule in arguments.items()
    )
    return rules.rule(one_of(*calls))


def _envelope(rules: LarkRules, call_format: ToolCallFormat, arguments: dict[str, str]) -> str:
    """An object with the name and the arguments in either order, and perhaps a type and an id."""
    name_key = re.findall(r"\w+", call_format.head)[0]
    colon, comma = rules.rule(f'{SPACE} ":" {SPACE}'), rules.rule(f'{SPACE} "," {SPACE}')

    def quoted(*texts: str) -> str:
        return one_of(*(rules.plain(json.dumps(text)) for text in texts))

    def start(*keys: str) -> str:
        typed = f"{object_start(['type'])} {colon} {quoted('function')} {comma} {quoted(*keys)}"
        return f"{one_of(object_start(keys), typed)} {colon}"

    to_arguments = rules.rule(f"{comma} {quoted(*ARGUMENT_KEYS)} {colon}")
    to_name = rules.rule(f"{comma} {quoted(name_key)} {colon}")
    name_first = (f"{quoted(name)} {to_arguments} {rule}" for name, rule in arguments.items())
    name_last = (f"{rule} {to_name} {quoted(name)}" for name, rule in arguments.items())
    either = one_of(
        f"{start(name_key)} {one_of(*name_first)}", f"{start(*ARGUMENT_KEYS)} {one_of(*name_last)}"
    )
    call_id = f'({comma} {quoted("id")} {colon} /"{_ID[1:-1]}"/)?' if call_format.with_id else ""
    return rules.rule(f'{either} {call_id} {SPACE} "}}"')

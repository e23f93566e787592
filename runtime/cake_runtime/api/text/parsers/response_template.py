"""Reads replies with a checkpoint's own response template, through transformers' parser.

That parser raises an error on a malformed call, and cannot go on after it. So it first only finds
the regions of a reply, and then parses each region of calls alone.
"""

import json
import logging
import re
from collections.abc import Callable
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.parsers.parts import PartCollector

_CALLS = "tool_calls"
_REASONING = ("reasoning_content", "reasoning", "thinking")
_ANCHORS = ("open", "open_pattern", "close", "close_pattern")
_ERRORS = (ValueError, KeyError, TypeError, AttributeError, RecursionError)

log = logging.getLogger(__name__)


def usable_template(template: Any) -> dict[str, Any] | None:
    """A checkpoint's response template, or None if it has none that transformers accepts."""
    if template is None:
        return None
    try:
        load_response_template(template)
        load_response_template(_regions(template))
    except _ERRORS as error:
        log.warning("ignoring the tokenizer's response_template: %s", error)
        return None
    return dict(template)


def turn_so_far(template: dict[str, Any], prompt: str) -> str:
    """The end of a prompt, from the last start of an assistant's turn on."""
    anchor = load_response_template(template).start_anchor_re
    starts = [found.start() for found in anchor.finditer(prompt)]
    return prompt[starts[-1] :] if starts else ""


class TemplateReader:
    def __init__(
        self, output_grammar: OutputGrammar, parts: PartCollector, rejected: Callable[[str], None]
    ) -> None:
        """`rejected` gets the markup of the calls that the template cannot parse."""
        assert output_grammar.response_template
        self._template, self._parts = output_grammar.response_template, parts
        self._rejected = rejected
        self._parser = ResponseParser(_regions(self._template), prefix=output_grammar.prompt_tail)
        if self._parser.initial_events and not output_grammar.prefilled:
            parts.markup()

    def push(self, piece: str) -> None:
        for event in self._parser.feed(piece):
            self._handle(event, last=False)

    def flush(self) -> None:
        for event in self._parser.finalize()[1]:
            self._handle(event, last=True)

    def _handle(self, event: dict[str, Any], last: bool) -> None:
        field, parts = event["field"], self._parts
        if field == _CALLS:
            if event["type"] == "region_close":
                self._calls("".join(event["value"]))
        elif event["type"] == "region_chunk":
            (parts.reasoning if field in _REASONING else parts.content)(event["text"])
        elif _pattern(self._template["fields"][field], "open") and not last:
            parts.markup()

    def _calls(self, markup: str) -> None:
        try:
            calls = self._parse(markup)
        except _ERRORS:
            calls = []
        if not calls:
            self._rejected(markup)
        for name, arguments in calls:
            if not self._parts.call(name):
                self._parts.content(markup)
                markup = ""
            self._parts.arguments(arguments)

    def _parse(self, markup: str) -> list[tuple[str, str]]:
        template = self._template | {"fields": {_CALLS: self._template["fields"][_CALLS]}}
        tools: list[Any] = [
            {"name": tool.name, "parameters": tool.root} for tool in self._parts.tools.values()
        ]
        pending, calls = [parse_response(markup, template, prefix="", tools=tools)[_CALLS]], []
        while pending:
            if isinstance(found := pending.pop(), list):
                pending += reversed(found)
                continue
            function = found.get("function", found)
            arguments = function.get("arguments", function.get("parameters", {}))
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            arguments.encode()  # Raises for half of a surrogate pair, which no response can hold.
            calls.append((str(function["name"]), arguments))
        return calls


def _regions(template: dict[str, Any]) -> dict[str, Any]:
    """The template with every field as plain text. Calls keep their delimiters."""
    fields: dict[str, Any] = {}
    for name, field in template["fields"].items():
        anchors = {key: field[key] for key in _ANCHORS if key in field}
        fields[name] = anchors | {"content_args": {"strip": False}, "transform": ["{content}"]}
    if opener := _pattern(template["fields"].get(_CALLS, {}), "open"):
        closer = _pattern(template["fields"][_CALLS], "close")
        fields[_CALLS] = {
            "open_pattern": f"(?P<opener_>{opener})(?P<closer_>)",
            "close_pattern": f"(?P<closer_>{closer or '(?!)'})",
            "content_args": {"strip": False},
            "transform": ["{opener_}", "{content}", "{closer_}"],
        }
    return template | {"fields": fields}


def _pattern(field: dict[str, Any], anchor: str) -> str:
    literals = field.get(anchor, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return str(field.get(f"{anchor}_pattern") or "|".join(map(re.escape, literals)))

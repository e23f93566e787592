"""The building blocks of a grammar in llguidance's Lark syntax. No I/O."""

import json
import re
from collections.abc import Mapping, Sequence

from cake_runtime.api.text.schemas import Schema

# Whitespace is bounded, because a model that may emit any amount of it can do so forever.
SPACE_PATTERN = r"(?:[ \t]{1,8}|[ \t]?(?:\r?\n){1,2}[ \t]{0,64})"
SPACE = "SPACE?"
GAP = "GAP?"
"""After a call. A model that may not say what it wants there writes all the whitespace it can."""
_TERMINALS = (r"TEXT: /(?s:.*)/", f"SPACE: /{SPACE_PATTERN}/", r"GAP: /[ \n]{1,2}/")
_JSON_OPTIONS = {
    "whitespace_pattern": SPACE_PATTERN,
    "json_allow_general_unicode_escapes": True,
}
_PARAMETER_BITS = 64
"""The width of a rule's parameter, which holds a bit for each element that has occurred."""


def one_of(*alternatives: str) -> str:
    return f"({' | '.join(dict.fromkeys(alternatives))})"


def spaced(*items: str) -> str:
    """The items in order, with optional whitespace between them."""
    return f" {SPACE} ".join(filter(None, items))


class LarkRules:
    """Collects rules. `special` tokens match by id, never as text."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.special = special
        self._splitter = re.compile(f"({'|'.join(map(re.escape, special)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *_TERMINALS, *self._lines])

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        """Equal bodies share one rule."""
        if (body, options) not in self._names:
            name = self._names[body, options] = self.new_name()
            self.define(name + options, body)
        return self._names[body, options]

    def terminal(self, body: str) -> str:
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def literal(self, text: str) -> str:
        return " ".join(
            f"<[{self.special[part]}]>" if part in self.special else self.plain(part)
            for part in self._splitter.split(text)
            if part
        )

    def plain(self, text: str) -> str:
        """Matches the text in ordinary tokens, even where it spells a special one."""
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")

    def words(self, text: str) -> str:
        """Matches the text with any whitespace, or none, in place of its own."""
        return spaced(*map(self.literal, text.split()))

    def text_through(self, marker: str) -> str:
        """Matches any text up to and including the marker, as a special token or spelled out."""
        spelled = self.rule(f"TEXT {self.plain(marker)}", "[lazy]")
        if self._splitter.match(marker):
            return self.rule(f"TEXT {self.literal(marker)} | {spelled}")
        return spelled

    def json(self, schema: Schema, strict: bool) -> str:
        """Leaves the schema to llguidance, which writes keys in the schema's order."""
        options = _JSON_OPTIONS | ({} if strict else {"lenient": True, "coerce_one_of": True})
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def any_order(
        self, required: Sequence[str], optional: Sequence[str], separator: str, other: str = ""
    ) -> str:
        """Each element at most once, in any order, and any number of `other`.

        Beyond the parameter's width, required elements come first, and optional ones may repeat.
        """
        first, required = required[_PARAMETER_BITS:], required[:_PARAMETER_BITS]
        elements = [*required, *optional, *filter(None, [other])]
        if not elements:
            return ""
        tracked = min(len(required) + len(optional), _PARAMETER_BITS)
        if len(elements) == tracked == 1:
            return elements[0] if required else f"({elements[0]})?"
        some, rest = self.new_name(), self.new_name()
        choices = (
            f"{element} {rest}::set_bit({bit}) %if bit_clear({bit})"
            if bit < tracked
            else f"{element} {rest}::_"
            for bit, element in enumerate(elements)
        )
        complete = f" %if is_ones([0:{len(required)}])" if required else ""
        # A separator after the last possible element would lead into a dead end.
        room = f" %if not(is_ones([0:{tracked}]))" if tracked == len(elements) else ""
        self.define(f"{some}::_", " | ".join(choices))
        self.define(f"{rest}::_", f'""{complete} | {separator} {some}::_{room}')
        start = self.rule(f" {separator} ".join([*first, f"{some}::0x0"]))
        return start if required else f"{start}?"

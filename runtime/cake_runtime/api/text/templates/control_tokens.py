"""Keeps the control tokens that a client writes as plain text.

They are wrapped in transformers' marks, which pass through a chat template to the encoder.
"""

import re
from collections.abc import Collection, Iterator
from typing import Any

from transformers.utils.chat_template_utils import mark_control_tokens

_THINKING = ("<think>", "</think>")
"""Chat templates search earlier replies for these tags, so they must not be escaped."""
_DELIMITERS = "[<>|｜]"
"""Templates put names and keys in tags, where `<function=` and `>` could complete a token."""


class Escaped(list[dict[str, Any]]):
    """Messages whose client's text is marked already. Any other control token in them is meant."""


class ControlTokens:
    def __init__(self, tokenizer: Any, more: Collection[str] = ()) -> None:
        template = str(tokenizer.chat_template)
        added = tokenizer.added_tokens_decoder.values()
        tokens = {token.content for token in added if token.special or token.content in more}
        tokens |= {
            text
            for text in (token.content for token in added)
            if text.strip() and text in template and text not in _THINKING
        }
        pattern = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(pattern)
        self._in_names = re.compile(f"{pattern}|{_DELIMITERS}")
        start, end = mark_control_tokens(" ", re.compile(" ")).split(" ")
        self._marked = rf"{start}\1{end}"
        self._printed = re.compile(
            f"{re.escape(repr(start)[1:-1])}({self._in_names.pattern}){re.escape(repr(end)[1:-1])}"
        )

    def escape(self, value: Any) -> Any:
        """Marks the control tokens in the strings and the keys of a JSON value."""
        if isinstance(value, dict):
            marked = {self._name(key): self.escape(item) for key, item in value.items()}
            is_call = value.keys() == {"name", "arguments"} and isinstance(value["name"], str)
            return marked | {"name": self._name(value["name"])} if is_call else marked
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return mark_control_tokens(value, self._pattern)

    def restore_marks(self, prompt: str) -> str:
        """A template that prints a dict, as SmolLM3's does its tools, spells the marks out."""
        return self._printed.sub(self._marked, prompt)

    def in_keys(self, value: Any) -> str | None:
        found = self._pattern.search("\n".join(set(_keys(value))))
        return found[0] if found else None

    def _name(self, name: str) -> Any:
        return mark_control_tokens(name, self._in_names)


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _keys(item)

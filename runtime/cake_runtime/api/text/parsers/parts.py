"""Collects the parts of a reply from a reader, and applies the request's rules for tool calls."""

import re
from typing import Literal, NamedTuple

from cake_runtime.api.text.scanner import MAX_HELD_CHARACTERS
from cake_runtime.api.text.tools import ToolConfig, ToolDefinition

PartKind = Literal["reasoning_content", "content", "name", "arguments"]
MAX_NAME_CHARACTERS = 128
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]")


class OutputPart(NamedTuple):
    kind: PartKind
    """A part of kind "name" starts a new tool call."""
    text: str


class PartCollector:
    """Drops the whitespace around markup, and joins the texts that it parts with a blank line."""

    def __init__(self, tool_config: ToolConfig | None) -> None:
        self.tools = {tool.name: tool for tool in tool_config.tools} if tool_config else {}
        self.calls = 0
        self._tool_config = tool_config
        self._parts: list[OutputPart] = []
        self._kind: PartKind | None = None
        self._space = ""
        """Held back until more text of the same kind follows."""
        self._begun: set[PartKind] = set()
        self._after_markup = self._muted = False

    def drain(self) -> list[OutputPart]:
        parts, self._parts = self._parts, []
        return parts

    def reasoning(self, text: str) -> None:
        self._text("reasoning_content", text)

    def content(self, text: str) -> None:
        self._text("content", text)

    def markup(self) -> None:
        """Notes a marker that starts or ends a section."""
        self._after_markup = True

    def call(self, name: str) -> bool:
        """Starts a call. Returns False if the request rules it out, which makes it text."""
        name = self.tool(name).name
        config = self._tool_config
        self._muted = True
        if not config or not name or (config.exclusive and name not in self.tools):
            return False
        self.markup()
        # A call beyond the only one allowed is dropped, as if the reply had ended before it.
        if config.parallel or not self.calls:
            self._muted, self.calls = False, self.calls + 1
            self._parts.append(OutputPart("name", name))
        return True

    def arguments(self, text: str) -> None:
        if text and not self._muted:
            self._parts.append(OutputPart("arguments", text))

    def tool(self, name: str) -> ToolDefinition:
        """The tool that a model means. An unknown one gets a name that clients may send back."""
        if name not in self.tools:
            name = _NOT_IN_A_NAME.sub("_", name.removeprefix("functions.")[:MAX_NAME_CHARACTERS])
        return self.tools.get(name) or ToolDefinition(name, {})

    def close(self) -> None:
        if self._kind and self._space and not self._after_markup:
            self._parts.append(OutputPart(self._kind, self._space))
        self._space = ""

    def _text(self, kind: PartKind, text: str) -> None:
        if self._after_markup:
            text = text.lstrip()
        if not text:
            return
        if self._after_markup:
            self._space = "\n\n" if kind in self._begun else ""
        self._kind, self._after_markup = kind, False
        self._begun.add(kind)
        text = self._space + text
        holds = self._tool_config or kind == "reasoning_content"
        cut = max(len(text.rstrip()), len(text) - MAX_HELD_CHARACTERS) if holds else len(text)
        self._space = text[cut:]
        if cut:
            self._parts.append(OutputPart(kind, text[:cut]))

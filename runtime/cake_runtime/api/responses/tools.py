"""The tools of a Responses request, as the plain functions that a chat template knows. No I/O."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json

CUSTOM_INPUT = "input"
"""A custom tool takes free text, which the model writes as a function's only argument."""
_CALLABLE = ("function", "custom")
_Name = Annotated[str, msgspec.Meta(max_length=128)]
"""A namespace's name is copied into that of each of its tools."""


class ToolFormat(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class Tool(msgspec.Struct):
    type: str = "function"
    name: _Name = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: ToolFormat | None = None
    tools: "list[Tool]" = []

    @property
    def flat_name(self) -> str:
        return flat_name(self.namespace, self.name)


class ToolChoice(Tool):
    mode: Literal["auto", "required"] = "auto"


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class ToolTable:
    def __init__(self, tools: Sequence[Tool], ignored: list[str]) -> None:
        self.functions: list[Json] = []
        self._by_name: dict[str, Tool] = {}
        for tool in _flattened(tools):
            if tool.type not in _CALLABLE:
                ignored.append(f"tools.{tool.type}")
            elif self._by_name.get(tool.flat_name) != tool:  # A stored turn may have added it.
                self.functions.append({"function": _function(tool, ignored)})
                self._by_name[tool.flat_name] = tool
        counts = Counter(tool.name for tool in self._by_name.values())
        self._by_bare_name = {t.name: t for t in self._by_name.values() if counts[t.name] == 1}

    def called(self, name: str) -> Tool:
        """A model may leave out the namespace."""
        return self._by_name.get(name) or self._by_bare_name.get(name) or Tool(name=name)

    def choice(self, choice: str | ToolChoice) -> str | Json:
        if isinstance(choice, str):
            return choice
        if choice.type != "allowed_tools":
            return self._named(choice)
        whole = {tool.name for tool in choice.tools if tool.type == "namespace" and not tool.tools}
        members = (tool for tool in self._by_name.values() if tool.namespace in whole)
        listed = (tool for tool in _flattened(choice.tools) if tool.type in _CALLABLE)
        if allowed := [self._named(tool) for tool in (*members, *listed)]:
            tool_list = {"mode": choice.mode, "tools": allowed}
            return {"type": "allowed_tools", "allowed_tools": tool_list}
        if choice.mode == "required":
            raise ApiError("this server runs no hosted tool; allow a function", "tool_choice")
        return "none"

    def _named(self, choice: Tool) -> Json:
        if choice.type not in _CALLABLE:
            message = f"this server runs no {choice.type[:32]!r} tool; choose a function"
            raise ApiError(message, "tool_choice", "unsupported_parameter")
        return {"type": "function", "function": {"name": self.called(choice.flat_name).flat_name}}


def _flattened(tools: Sequence[Tool]) -> Iterator[Tool]:
    """Replaces each namespace with its tools, of which the first gets its description."""
    for tool in tools:
        if tool.type != "namespace":
            yield tool
            continue
        for index, member in enumerate(tool.tools):
            description = _paragraphs(None if index else tool.description, member.description)
            yield msgspec.structs.replace(member, namespace=tool.name, description=description)


def _function(tool: Tool, ignored: list[str]) -> Json:
    parameters, note = tool.parameters, ""
    if tool.type == "custom":
        properties = {CUSTOM_INPUT: {"type": "string"}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
        if tool.format and (grammar := tool.format.definition):
            note = f"The input follows this {tool.format.syntax} grammar:\n{grammar}"
            ignored.append("tools.format")  # It is described, but not enforced.
    return {
        "name": tool.flat_name,
        "description": _paragraphs(tool.description, note),
        "parameters": parameters,
        "strict": tool.strict,
    }


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))

"""The tools of a Responses request, as the plain functions that a chat template knows. No I/O."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json

CUSTOM_INPUT = "input"
"""A custom tool takes free text, which the model writes as a function's only argument."""


class ToolFormat(msgspec.Struct):
    syntax: str = ""
    definition: str = ""


class Tool(msgspec.Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: ToolFormat | None = None
    tools: "list[Tool]" = []


class ToolChoice(Tool):
    mode: Literal["auto", "required"] = "auto"


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class ToolTable:
    def __init__(self, tools: Sequence[Tool], ignored: list[str]) -> None:
        self.functions: list[Json] = []
        self._by_name: dict[str, Tool] = {}
        for tool in tools:
            if tool.type != "namespace":
                self._add(tool, "", ignored)
            for index, member in enumerate(tool.tools if tool.type == "namespace" else ()):
                introduction = "" if index else tool.description or ""
                member = msgspec.structs.replace(member, namespace=tool.name)
                self._add(member, introduction, ignored)
        # A model may leave out the namespace.
        counts = Counter(tool.name for tool in self._by_name.values())
        bare = {tool.name: tool for tool in self._by_name.values() if counts[tool.name] == 1}
        self._by_name = bare | self._by_name

    def called(self, name: str) -> Tool:
        return self._by_name.get(name) or Tool("function", name)

    def choice(self, choice: str | ToolChoice) -> str | Json:
        if isinstance(choice, str):
            return choice
        if choice.type != "allowed_tools":
            return self._named(choice)
        members = (
            msgspec.structs.replace(member, namespace=tool.name) if member is not tool else tool
            for tool in choice.tools
            for member in self._members(tool)
        )
        allowed = [self._named(tool) for tool in members]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _members(self, tool: Tool) -> Sequence[Tool]:
        if tool.type == "namespace":
            return tool.tools or [t for t in self._by_name.values() if t.namespace == tool.name]
        return [tool] if tool.type in ("function", "custom") else []

    def _named(self, choice: Tool) -> Json:
        if choice.type not in ("function", "custom"):
            message = f"this server runs no {choice.type[:32]!r} tool; choose a function"
            raise ApiError(message, "tool_choice", "unsupported_parameter")
        tool = self.called(flat_name(choice.namespace, choice.name))
        return {"type": "function", "function": {"name": flat_name(tool.namespace, tool.name)}}

    def _add(self, tool: Tool, introduction: str, ignored: list[str]) -> None:
        if tool.type not in ("function", "custom"):
            ignored.append(f"tools.{tool.type}")
            return
        name, parameters = flat_name(tool.namespace, tool.name), tool.parameters
        notes = [introduction, tool.description]
        if tool.type == "custom":
            properties = {CUSTOM_INPUT: {"type": "string"}}
            parameters = {"type": "object", "properties": properties, "required": [CUSTOM_INPUT]}
            if tool.format and (grammar := tool.format.definition):
                notes.append(f"The input follows this {tool.format.syntax} grammar:\n{grammar}")
                ignored.append("tools.format")  # It is described, but not enforced.
        function = {"name": name, "description": "\n\n".join(filter(None, notes))}
        self.functions.append(
            {"function": function | {"parameters": parameters, "strict": tool.strict}}
        )
        self._by_name[name] = tool

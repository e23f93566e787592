"""Tool definitions, and a prompt-based fallback for chat templates without tool support. No I/O."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cake_runtime.api.text.dialects import HERMES, ToolCallFormat
from cake_runtime.api.text.literals import as_string, string_in, to_json
from cake_runtime.api.text.schemas import Schema as Schema
from cake_runtime.api.text.schemas import branches_of, dereferenced, keywords, members_of, types_of

Message = dict[str, Any]

_CONSTANT_TYPES = {"True": "boolean", "False": "boolean", "None": "null"}
_TYPES_BY_INITIAL = {
    '"': "string",
    "{": "object",
    "[": "array",
    "t": "boolean",
    "f": "boolean",
    "n": "null",
}


@dataclass(frozen=True)
class ToolDefinition:
    """A function that the model may call. Unless it is strict, its schema may be any object."""

    name: str
    parameters: Schema
    strict: bool = False

    @property
    def root(self) -> Schema:
        """The schema of the parameters, after any reference at its top."""
        return dereferenced(self.parameters, self.parameters)

    @property
    def properties(self) -> dict[str, Schema]:
        return {key: self.schema_of(key) for key in self._listed}

    @property
    def required(self) -> list[str]:
        keys = self.root.get("required")
        return [key for key in keys if isinstance(key, str)] if isinstance(keys, list) else []

    def schema_of(self, key: str) -> Schema:
        schema = self._listed.get(key)
        return schema if isinstance(schema, dict) else {}

    def types(self, key: str) -> set[str]:
        """The JSON types of an argument. Empty if it may have any."""
        each = [types_of(branch) for branch in self._branches(key)]
        return set().union(*each) if all(each) else set()

    def choices(self, key: str) -> list[str] | None:
        """The strings that an argument may be, or None if it is not limited to a list of them."""
        listed = [members_of(b) for b in self._branches(key) if "string" in types_of(b)]
        if not listed or None in listed:
            return None
        return [each for members in listed for each in members or [] if isinstance(each, str)]

    def is_unquoted(self, key: str) -> bool:
        """Whether a tagged argument has no quotes, as with plain and nullable strings.

        A grammar can enforce more than a type and an enum only on a string in quotes.
        """
        plain = all(keywords(b) <= {"type", "enum", "const"} for b in self._branches(key))
        return self.types(key) - {"null"} == {"string"} and (plain or not self.strict)

    def python_literals(self, key: str) -> list[str]:
        """The Python literals that a tagged argument may use in place of JSON."""
        branches = self._branches(key)
        if any(not keywords(branch) for branch in branches):
            return list(_CONSTANT_TYPES)
        free = {kind for b in branches if keywords(b) == {"type"} for kind in types_of(b)}
        return [literal for literal, kind in _CONSTANT_TYPES.items() if kind in free]

    def as_json(self, key: str, text: str) -> str:
        """Converts the text of a tagged argument to JSON. What fits no other type is a string."""
        types, choices = self.types(key), self.choices(key) or []
        for spelling in text, text.strip(), string_in(text):
            if spelling in choices:
                return as_string(spelling or "")
        if converted := to_json(text):
            others = types - {"string"} if self.is_unquoted(key) else types
            if "string" not in types or _fits(converted, others):
                return converted
        return as_string(text)

    def loosened(self) -> "ToolDefinition":
        """A copy that accepts any value for each key. A strict tool is returned unchanged."""
        if self.strict:
            return self
        values = {
            key: {"type": sorted(self.types(key))} if self.is_unquoted(key) else {}
            for key in self._listed
        }
        return ToolDefinition(
            self.name, {"type": "object", "properties": values, "required": self.required}
        )

    def unconstrained(self) -> "ToolDefinition":
        """A copy that accepts any arguments. A strict tool is returned unchanged."""
        return self if self.strict else ToolDefinition(self.name, {"type": "object"})

    @property
    def _listed(self) -> Schema:
        listed = self.root.get("properties")
        return listed if isinstance(listed, dict) else {}

    def _branches(self, key: str) -> list[Schema]:
        return branches_of(self.schema_of(key), self.parameters)


def _fits(converted: str, types: set[str]) -> bool:
    """Whether a JSON text has one of the types."""
    number = "integer" if converted.lstrip("-").isdigit() and "integer" in types else "number"
    return _TYPES_BY_INITIAL.get(converted[0], number) in types


@dataclass(frozen=True)
class ToolConfig:
    """The tools that a reply may call, and the format of the calls."""

    call_format: ToolCallFormat
    tools: Sequence[ToolDefinition]
    required: bool = False
    parallel: bool = True
    exclusive: bool = False
    """Whether a call to any other tool is text. Otherwise the client gets it, and can object."""
    other_format: ToolCallFormat | None = None
    """A format that the model may use although the prompt asks for `call_format`."""

    @property
    def formats(self) -> list[ToolCallFormat]:
        return [self.call_format, *filter(None, [self.other_format])]

    @property
    def constrained(self) -> bool:
        return self.required or any(tool.strict for tool in self.tools)


def with_instructions(messages: Sequence[Message], tools: Sequence[Schema]) -> list[Message]:
    """Describes the tools in the first message, because some templates reject a system message."""
    listing = "\n".join(_json(tool["function"]) for tool in tools)
    # Small models copy an example that is valid JSON, and write any other tag that is named here.
    instructions = (
        f"You can call these functions:\n{listing}\n\n"
        "To call one, write its name and its arguments as JSON in <tool_call> tags:\n"
        '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>\n'
        "You will then get its result. If you need none, just answer."
    )
    first, *rest = messages
    if first["role"] == "assistant":
        return [{"role": "user", "content": instructions}, *messages]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """Rewrites tool calls as assistant text, and consecutive tool results as one user message."""
    turns: list[list[Message]] = []
    for message in messages:
        if turns and message["role"] == turns[-1][0]["role"] == "tool":
            turns[-1].append(message)
        else:
            turns.append([message])
    return [_as_text(turn) for turn in turns]


def _as_text(turn: list[Message]) -> Message:
    message = dict(turn[0])
    if message["role"] == "tool":
        results = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in turn)
        return {"role": "user", "content": "\n".join(results)}
    calls = [_call_text(**call["function"]) for call in message.pop("tool_calls", [])]
    return message | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _call_text(name: str, arguments: Schema) -> str:
    return f"{HERMES.opener}{HERMES.head}{name}{HERMES.middle}{_json(arguments)}{HERMES.tail}"


def _json(value: Schema) -> str:
    return json.dumps(value, ensure_ascii=False)

"""Simpler forms of a tool's JSON schema, for chat templates that walk it. No I/O.

They change only what the model is shown. Calls are checked against the client's own schema.
"""

import json
from typing import Any

from cake_runtime.api.text.tools import Schema

_DEFINITIONS = ("$defs", "definitions")
_UNIONS = ("anyOf", "allOf")
_TYPES = ("string", "number", "integer", "boolean", "array", "object")
_MAX_DEPTH = 24
_MAX_INLINED_CHARACTERS = 1 << 16
"""References can multiply a schema's size."""


def inlined(schema: Schema) -> Schema:
    """Replaces references by their targets, and a union of one type and null by that type."""
    root = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
    result: Schema = _Inliner(schema).inline(root, ())
    return result


class _Inliner:
    def __init__(self, root: Schema) -> None:
        self._targets = {
            f"#/{key}/{name}": (target, len(json.dumps(target)))
            for key in _DEFINITIONS
            if isinstance(root.get(key), dict)
            for name, target in root[key].items()
            if isinstance(target, dict)
        }
        self._budget = _MAX_INLINED_CHARACTERS

    def inline(self, schema: Any, path: tuple[str, ...]) -> Any:
        """`path` has an entry for each level above, which is the reference if it was one."""
        if not isinstance(schema, dict) or len(path) > _MAX_DEPTH:
            return schema
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference in self._targets and reference not in path:
            target, size = self._targets[reference]
            if size <= self._budget:
                self._budget -= size
                return self.inline(target | _without(schema, "$ref"), (*path, reference))
        below = (*path, "")
        for key in _UNIONS:
            if isinstance(branches := schema.get(key), list):
                match [branch for branch in branches if branch != {"type": "null"}]:
                    case [dict() as only]:
                        nullable = {"nullable": True} if len(branches) > 1 else {}
                        return self.inline(only | _without(schema, key) | nullable, below)
        schema = dict(schema)
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {k: self.inline(v, below) for k, v in properties.items()}
        if "items" in schema:
            schema["items"] = self.inline(schema["items"], below)
        for key in (*_UNIONS, "oneOf"):
            if isinstance(schema.get(key), list):
                schema[key] = [self.inline(branch, below) for branch in schema[key]]
        return schema


def plain(schema: Any, type_if_none: str = "object") -> Schema:
    """Gives every value one type and a description, which holds the other keywords as JSON."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    given = rest.get("type")
    types = [kind for kind in (given if isinstance(given, list) else [given]) if kind in _TYPES]
    simple: Schema = {"type": types[0] if types else type_if_none}
    if given in _TYPES:
        del rest["type"]
    if simple["type"] == "array":
        simple["items"] = plain(_taken(rest, "items", dict), "string")
    if simple["type"] == "object":
        properties = _taken(rest, "properties", dict)
        simple["properties"] = {key: plain(value, "string") for key, value in properties.items()}
        simple["required"] = [key for key in _taken(rest, "required", list) if isinstance(key, str)]
        simple["additionalProperties"] = bool(rest.get("additionalProperties", not properties))
    texts = _taken(rest, "description", str), json.dumps(rest, ensure_ascii=False) if rest else ""
    return simple | {"description": " ".join(filter(None, texts))}


def _taken(schema: Schema, key: str, kind: type) -> Any:
    return schema.pop(key) if isinstance(schema.get(key), kind) else kind()


def _without(schema: Schema, key: str) -> Schema:
    return {name: value for name, value in schema.items() if name != key}

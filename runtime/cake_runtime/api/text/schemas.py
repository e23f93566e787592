"""Answers questions about a client's JSON schema, however malformed it is. No I/O."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPE_KEYWORDS = {
    "object": {
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    },
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems"),
        *("minItems", "maxItems", "contains", "minContains", "maxContains"),
    },
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "boolean": set(),
    "null": set[str](),
}
"""The keywords that apply to only one type of value."""
TYPE_KEYWORDS["integer"] = TYPE_KEYWORDS["number"]
GENERAL_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "oneOf", "allOf", "not", "if", "then", "else"),
    *("$ref", "$dynamicRef", "$recursiveRef"),
}
_KEYWORDS = GENERAL_KEYWORDS.union(*TYPE_KEYWORDS.values())
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
}
_MAX_STEPS = 64
"""Bounds a walk through references, which may form a cycle."""


def keywords(schema: Schema) -> set[str]:
    """The keywords that limit a value, as opposed to annotations such as `description`."""
    return schema.keys() & _KEYWORDS


def referenced(schema: Schema, root: Schema) -> Schema | None:
    """The part of `root` that the schema's `$ref` points to."""
    pointer = schema.get("$ref")
    if not isinstance(pointer, str) or pointer.partition("/")[0] != "#":
        return None
    target: Any = root
    for part in unquote(pointer).split("/")[1:]:
        key = part.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def dereferenced(schema: Schema, root: Schema) -> Schema:
    """Follows references, as long as they stand alone or only repeat their target's type."""
    for _ in range(_MAX_STEPS):
        target = referenced(schema, root)
        if target is None or keywords(schema) - {"$ref", "type"}:
            break
        if "type" in schema and schema["type"] != target.get("type"):
            break
        schema = target
    return schema


def union_of(schema: Schema) -> list[Any] | None:
    """The alternatives of a schema that is nothing but a union. `oneOf` counts as one."""
    match [(keyword, schema[keyword]) for keyword in keywords(schema)]:
        case [("anyOf" | "oneOf", [_, *_] as branches)] | [("allOf", [_] as branches)]:
            return list(branches)
    return None


def branches_of(schema: Schema, root: Schema) -> list[Schema]:
    """Flattens unions and references."""
    found: list[Schema] = []
    pending: list[Any] = [schema]
    for _ in range(_MAX_STEPS):
        branch = pending.pop()
        branch = dereferenced(branch, root) if isinstance(branch, dict) else {}
        if union := union_of(branch):
            pending += union[:_MAX_STEPS]
        else:
            found.append(branch)
        if not pending:
            return found
    return [schema]


def members_of(schema: Schema) -> list[Any] | None:
    """The values of an `enum` or a `const`."""
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    return members if isinstance(members, list) else None


def types_of(schema: Schema) -> set[str]:
    """The types that a schema names, or that its members have. Empty if it does not say."""
    named = schema.get("type", [])
    named = {n for n in (named if isinstance(named, list) else [named]) if isinstance(n, str)}
    if (members := members_of(schema)) is None:
        return named
    found = {_TYPE_NAMES.get(type(member), "null") for member in members}
    return found & named or named or found

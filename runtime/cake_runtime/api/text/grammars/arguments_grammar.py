"""Writes the grammar of a tool's arguments, with the keys of each object in any order. No I/O.

llguidance fixes the order of keys, and knows only JSON. So objects, arrays and unions are written
here, and it gets the other values, and any schema with a keyword that is not handled here.
"""

import json
from typing import Any

from cake_runtime.api.text.dialects import RAW_QUOTE, ToolCallFormat
from cake_runtime.api.text.grammars.lark import SPACE, LarkRules, one_of, spaced
from cake_runtime.api.text.literals import BARE_KEY, PYTHON_CONSTANTS, as_string
from cake_runtime.api.text.schemas import (
    GENERAL_KEYWORDS,
    TYPE_KEYWORDS,
    Schema,
    branches_of,
    keywords,
    members_of,
    referenced,
    types_of,
    union_of,
)
from cake_runtime.api.text.tools import ToolDefinition

_COMMA = f'{SPACE} "," {SPACE}'
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\bfnrt])*'/"""
_WORD = r"/[\p{L}\p{N}_$@.-]{1,128}/"


class ArgumentsWriter:
    def __init__(self, rules: LarkRules, call_format: ToolCallFormat) -> None:
        self._rules, self._format = rules, call_format
        self._tool = ToolDefinition("", {})
        self._references: dict[str, str] = {}
        self._anything = ""
        self._written: dict[str, str] = {}

    def arguments(self, tool: ToolDefinition) -> str:
        """Tools with equal schemas share a rule, which keeps hundreds of free ones small."""
        key = json.dumps([tool.parameters, tool.strict])
        if key not in self._written:
            self._written[key] = self._rules.rule(self._write(tool) or '""')
        return self._written[key]

    def _write(self, tool: ToolDefinition) -> str:
        self._tool, self._references = tool, {}
        root = {"type": "object"} | tool.root if tool.strict else tool.root | {"type": "object"}
        if self._format.tagged:
            return self._tagged()
        if self._format.notation == "python":
            return spaced('"("', self._members(root, "="), '")"')
        return self._value(root)

    def _value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._any() if schema is True else self._delegated({"allOf": [schema]})
        found = keywords(schema)
        if not found:
            return self._any()
        if found == {"$ref"} and (target := referenced(schema, self._tool.parameters)) is not None:
            if branches_of(schema, self._tool.parameters) == [schema]:  # It may be a mere cycle.
                return self._delegated(schema) if self._tool.strict else self._any()
            if not (name := self._references.get(schema["$ref"])):
                name = self._references[schema["$ref"]] = self._rules.new_name()
                self._rules.define(name, self._value(target))
            return name
        if (union := union_of(schema)) and not (self._tool.strict and "oneOf" in found):
            return self._rules.rule(one_of(*map(self._value, union)))
        types = sorted(types_of(schema))
        if found <= {"type", "enum"} or found <= {"type", "const"}:
            members = members_of(schema)
            if members and all(_type_name(member) in types for member in members):
                return self._rules.rule(one_of(*map(self._constant, members)))
        if found & GENERAL_KEYWORDS == {"type"} and types and set(types) <= set(TYPE_KEYWORDS):
            return self._rules.rule(one_of(*(self._typed(schema, kind) for kind in types)))
        return self._delegated(schema)

    def _typed(self, schema: Schema, kind: str) -> str:
        schema = {key: schema[key] for key in schema if key in TYPE_KEYWORDS[kind]} | {"type": kind}
        hint = not self._tool.strict
        if kind == "object" and _is_plain_object(schema, hint):
            return spaced('"{"', self._members(schema, ":"), '"}"')
        if kind == "array" and (items := self._items(schema)):
            return spaced('"["', items, '"]"')
        if kind == "string" and (len(schema) == 1 or (hint and self._format.notation != "json")):
            return self._string()
        if kind in ("boolean", "null"):
            return one_of(*map(self._constant, [True, False] if kind == "boolean" else [None]))
        return self._delegated(schema)

    def _members(self, schema: Schema, colon: str) -> str:
        tool = ToolDefinition("", schema)
        given = schema["properties"] if tool.properties else {}
        others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
        required = dict.fromkeys(tool.required, others)
        values = required | given
        elements = {
            key: spaced(self._key(key, colon), f'"{colon}"', self._value(value))
            for key, value in values.items()
            if value is not False or key in required
        }
        other = ""
        if others is not False:
            key = self._other_key(list(values), colon)
            other = spaced(key, f'"{colon}"', self._value(others))
        return self._any_order(elements, tool.required, _COMMA, other)

    def _any_order(
        self, elements: dict[str, str], required: list[str], separator: str, other: str
    ) -> str:
        needed = set(required)
        return self._rules.any_order(
            [element for key, element in elements.items() if key in needed],
            [element for key, element in elements.items() if key not in needed],
            separator,
            other,
        )

    def _bare_keys(self, colon: str) -> bool:
        return colon == "=" or self._format.notation == "gemma"

    def _key(self, key: str, colon: str) -> str:
        if self._bare_keys(colon) and key and BARE_KEY.fullmatch(key):
            return self._rules.plain(key)
        return self._constant(key)

    def _other_key(self, listed: list[str], colon: str) -> str:
        if not listed:
            return one_of(_WORD, self._string()) if self._bare_keys(colon) else self._string()
        # It has no escapes, which could spell a listed key.
        key = _WORD if self._bare_keys(colon) else r'/"[^"\\\x00-\x1f]*"/'
        spellings = listed if self._bare_keys(colon) else map(as_string, listed)
        taken = one_of(*(self._rules.plain(spelling) for spelling in spellings))
        return self._rules.terminal(f"{key} & ~{taken}")

    def _items(self, schema: Schema) -> str:
        """Empty if the array is left to llguidance."""
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if schema.keys() - _ARRAY_KEYWORDS or type(least) is not int or least < 0:
            return ""
        if most is not None and (type(most) is not int or most < max(least, 1)):
            return ""
        item = self._value(schema.get("items", True))
        bounds = f"{max(least - 1, 0)},{most - 1 if most else ''}"
        items = item if most == 1 else f"{item} ({_COMMA} {item}){{{bounds}}}"
        return items if least else f"({items})?"

    def _string(self) -> str:
        spellings = [self._rules.json({"type": "string"}, strict=True)]
        if self._format.notation == "python":
            spellings.append(_SINGLE_QUOTED)
        elif self._format.notation == "gemma":
            quote = self._rules.literal(RAW_QUOTE)
            spellings.append(f"{quote} {self._rules.text_through(RAW_QUOTE)}")
        return one_of(*spellings)

    def _constant(self, value: str | bool | None) -> str:
        plain = self._rules.plain
        spellings = [plain(json.dumps(value, ensure_ascii=escape)) for escape in (False, True)]
        if self._format.notation == "python":
            if str(value) in PYTHON_CONSTANTS or "\\" not in repr(value):
                spellings.append(plain(repr(value)))
        elif self._format.notation == "gemma" and isinstance(value, str) and RAW_QUOTE not in value:
            quote = self._rules.literal(RAW_QUOTE)
            spellings.append(f"{quote} {plain(value)} {quote}")
        return one_of(*spellings)

    def _any(self) -> str:
        if self._format.notation == "json":
            return self._rules.json({}, strict=True)
        if not self._anything:
            self._anything = self._rules.new_name()
            kinds = (self._typed({}, kind) for kind in TYPE_KEYWORDS if kind != "integer")
            self._rules.define(self._anything, one_of(*kinds))
        return self._anything

    def _delegated(self, schema: Schema) -> str:
        schema = {key: schema[key] for key in schema if key in keywords(schema)}
        if '"$ref": "#' in json.dumps(schema):
            # References point into the tool's whole schema, which therefore has to come along.
            root = {k: v for k, v in self._tool.parameters.items() if k not in ("$id", "$schema")}
            text = json.dumps(schema | {"$defs": {"root": root}})
            schema = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
        return self._rules.json(schema, self._tool.strict)

    def _tagged(self) -> str:
        rules, tags, tool = self._rules, self._format.tags, self._tool
        opener = rules.words(tags.opener)
        elements = {
            key: f"{opener} {rules.plain(key)} {self._tagged_value(key)}"
            for key in dict.fromkeys([*tool.properties, *tool.required])
        }
        other = ""
        if not tool.strict and tool.root.get("additionalProperties") is not False:
            middle = one_of(*map(rules.words, filter(None, [tags.middle, tags.string_middle])))
            other = f"{opener} {_WORD} {middle} {rules.text_through(tags.closer)}"
        return self._any_order(elements, tool.required, SPACE, other)

    def _tagged_value(self, key: str) -> str:
        """Matches what follows the key."""
        rules, tags, tool = self._rules, self._format.tags, self._tool
        padding = f"{rules.plain(tags.padding)}?" if tags.padding else ""
        middle, closer = rules.words(tags.middle), rules.literal(tags.closer)
        string_middle = rules.words(tags.string_middle or tags.middle)
        choices, types = tool.choices(key), tool.types(key)
        if tool.is_unquoted(key):
            free = not choices
            values = [rules.plain(word) for word in ("null", "None") if "null" in types]
        else:
            schema = tool.schema_of(key)
            guess = not types or ("string" in types and not choices)
            free = not keywords(schema) or (guess and not tool.strict)
            values = [*map(rules.plain, tool.python_literals(key)), self._value(schema)]
        endings = [f"{middle} {padding} {one_of(*values)} {padding} {closer}"] if values else []
        if free:
            endings.append(f"{string_middle} {rules.text_through(tags.closer)}")
        elif choices and tool.is_unquoted(key):
            members = one_of(*map(rules.plain, choices))
            endings.append(f"{string_middle} {padding} {members} {padding} {closer}")
        return rules.rule(one_of(*endings))


def _is_plain_object(schema: Schema, hint: bool) -> bool:
    """Whether an object's grammar can be written here. A hint's other keywords are ignored."""
    required = schema.get("required", [])
    return hint or (
        schema.keys() <= _OBJECT_KEYWORDS
        and isinstance(schema.get("properties", {}), dict)
        and isinstance(required, list)
        and all(isinstance(key, str) for key in required)
    )


def _type_name(member: Any) -> str:
    """The type of a member that `_constant` can write, or an empty string."""
    return {str: "string", bool: "boolean", type(None): "null"}.get(type(member), "")

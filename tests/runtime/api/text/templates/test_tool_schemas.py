import json

import pytest

from cake_runtime.api.generation.request import Function, Tool
from cake_runtime.api.text.templates.tool_schemas import inlined, plain
from tests.runtime.api.text.own_templates import message, native, rendered, template

PLACE = {"type": "object", "description": "A place.", "properties": {"city": {"type": "string"}}}
INDIRECT = {
    "properties": {"to": {"anyOf": [{"$ref": "#/$defs/place"}, {"type": "null"}]}},
    "$defs": {"place": PLACE},
}


def listing(argument):
    """A template that walks the schema, and writes this for each argument `p`."""
    loop = "{% for key, p in tools[0].function.parameters.properties.items() %}"
    return template(tools=f"{{{{ tools[0].function.name }}}} {loop}{argument}{{% endfor %}}")


def shown(source, schema):
    return rendered(native(source), [message("user")], tools=[Tool(Function("f", None, schema))])


def test_a_template_that_prints_the_schema_gets_it_as_it_is():
    assert json.dumps(INDIRECT) in shown(template(tools="{{ tools | tojson }}"), INDIRECT)


def test_a_template_that_walks_the_schema_sees_behind_references_and_unions():
    source = listing("{{ p.type }} {{ p.description }} {{ p.nullable }}")
    assert shown(source, INDIRECT).startswith("f object A place. True")


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        ({"type": "integer"}, "integer: "),
        ({}, "string: "),
        (True, "string: "),
        ({"type": ["integer", "null"]}, 'integer: {"type": ["integer", "null"]}'),
        ({"enum": [1], "description": "One."}, 'string: One. {"enum": [1]}'),
        ({"type": "array", "items": [{}]}, 'array: {"items": [{}]}'),
    ],
)
def test_a_template_that_needs_a_type_and_a_description_gets_them(argument, text):
    source = listing("{{ p.type + ': ' + p.description }}")
    assert shown(source, {"properties": {"a": argument}}) == f"f {text}u:|a:"


def test_a_template_that_needs_properties_gets_them():
    assert shown(listing("{{ key }}"), {"type": "object"}) == "f u:|a:"


def test_a_recursive_schema_is_inlined_once():
    node = {"properties": {"next": {"$ref": "#/$defs/node"}}}
    assert inlined({"$ref": "#/$defs/node", "$defs": {"node": node}}) == node


def test_references_cannot_multiply_a_schema():
    levels = {
        str(level): {"properties": {key: {"$ref": f"#/$defs/{level + 1}"} for key in "abcdefgh"}}
        for level in range(40)
    }
    assert len(json.dumps(plain(inlined({"$ref": "#/$defs/0", "$defs": levels})))) < 1 << 19

import itertools
import json
import random
from dataclasses import replace
from pathlib import Path

import jsonschema
import pytest
import tokenizers

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.grammars.grammar import GrammarCompiler
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar, to_lark
from cake_runtime.api.text.tools import ToolDefinition
from tests.runtime.api.text.families import FAMILIES, SPECIAL_TOKENS, parse
from tests.runtime.api.text.parsers.test_output_parser import each_family, grammar_of

END = 2


def closed(required=(), **properties):
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    return schema | {"required": list(required)}


SPAN = closed(["first", "last"], first={"type": "integer", "minimum": 0}, last={"type": "number"})
READ = closed(
    ["path"],
    offset={"type": "integer"},
    path={"type": "string"},
    mode={"$ref": "#/$defs/mode"},
    spans={"type": "array", "items": {"$ref": "#/$defs/span"}, "maxItems": 2},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
    force={"type": "boolean"},
) | {"$defs": {"span": SPAN, "mode": {"enum": ["text", "São"]}}}
STRICT = ToolDefinition("read", READ, strict=True)
LOOSE = ToolDefinition("read_all", closed(["depth"], depth={"type": "integer"}))
ARGUMENTS = {
    "force": True,
    "spans": [{"last": 2.5, "first": 1}],
    "note": None,
    "mode": "São",
    "path": 'a "b"\n/c',
    "offset": 3,
}


class Model:
    """A real vocabulary, with the families' markers as special tokens or as ordinary text."""

    def __init__(self, folder, special):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder) / "tokenizer.json"))
        self.tokenizer.add_tokens(special)
        added = {token: self.tokenizer.token_to_id(token) for token in special}
        size = self.tokenizer.get_vocab_size()
        self.compile = GrammarCompiler(self.tokenizer.to_str(), added, size, [END]).compile

    def can_write(self, grammar, text, whole=True):
        matcher = self.compile(grammar)
        for token in self.tokenizer.encode(text).ids + [END] * whole:
            if not allows(matcher, token):
                return False
            assert not matcher.advance(token)
        return True


def allows(matcher, token):
    return matcher.mask[token // 8] >> token % 8 & 1


@pytest.fixture(scope="module")
def model(smollm):
    return Model(smollm, SPECIAL_TOKENS)


@pytest.fixture(scope="module")
def plain_model(smollm):
    return Model(smollm, [])


@each_family
@pytest.mark.parametrize("required", [False, True])
def test_a_strict_call_takes_any_key_order_but_no_wrong_value(model, plain_model, family, required):
    grammar, write = grammar_of(family, [STRICT, LOOSE], required=required), FAMILIES[family].write
    calls = [("read", ARGUMENTS), ("read_all", {"depth": 1})][: 1 + FAMILIES[family].parallel]
    text = f"{grammar.thinking.opener}Hm.{grammar.thinking.closer}{write(calls)}"
    assert grammar.constrained and parse(grammar, text) == ("Hm.", "", calls)
    for each in model, plain_model:
        assert each.can_write(grammar, text) and each.can_write(grammar, write(calls))
        assert not each.can_write(grammar, write([("read", {"offset": 1})]))
    for wrong in {"offset": [1]}, {"mode": "tax"}, {"spans": [{"last": 1}]}, {"other": 1}:
        assert not model.can_write(grammar, write([("read", {"path": "a"} | wrong)])), wrong
    assert not model.can_write(grammar, write([("erase", {})]))
    assert model.can_write(grammar, write([("read_all", {"any": ["thing"]})])) != required
    assert model.can_write(grammar, f"{grammar.thinking.answer}Hello") != required
    single = grammar_of(family, [STRICT], required=required, parallel=False)
    assert not model.can_write(single, write(calls[:1] * 2))


@each_family
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(model, family):
    rng = random.Random(family)
    grammar = replace(grammar_of(family, [STRICT], required=True, parallel=False))
    sample = FAMILIES[family].write([("read", ARGUMENTS)]) + " \n\\u00e3'None"
    singles = (model.tokenizer.encode(character).ids for character in sample)
    tokens = sorted({END, *model.tokenizer.encode(sample).ids, *itertools.chain(*singles)})
    script, finished = (
        [*model.tokenizer.encode(FAMILIES[family].write([("read", ARGUMENTS)])).ids],
        0,
    )
    first = model.compile(grammar)
    for _ in range(25):
        matcher, written, pending = first.fork(), [], list(script)
        while END not in written and len(written) < 250:
            # It follows the script where it may, with a stray token now and then.
            wanted = next((t for t in pending if allows(matcher, t)), None)
            if wanted is None or rng.random() < 0.05:
                options = [t for t in tokens if allows(matcher, t)]
                wanted = rng.choice(options or [t for t in range(49152) if allows(matcher, t)])
            else:
                del pending[: pending.index(wanted) + 1]
            assert not matcher.advance(wanted)
            written.append(wanted)
        if END in written:
            text, finished = model.tokenizer.decode(written), finished + 1
            _, content, [(name, arguments)] = parse(grammar, text)
            assert (content, name) == ("", "read"), text
            jsonschema.validate(arguments, READ)
    assert finished >= 3


@pytest.mark.parametrize(
    "options", [{"separators": (",", ":")}, {"indent": 4}, {"indent": "\t"}, {"ensure_ascii": True}]
)
def test_any_json_spacing_and_escapes(model, options):
    arguments = ARGUMENTS | {"path": "São 😀"}
    options = {"ensure_ascii": False} | options
    call = json.dumps({"type": "function", "name": "read", "parameters": arguments}, **options)
    for required in False, True:
        assert model.can_write(grammar_of("llama", [STRICT], required=required), call)
    answer = json.dumps({"path": "São 😀", "list": [1, {}]}, **options)
    assert model.can_write(OutputGrammar(schema={"type": "object"}), answer)


@pytest.mark.parametrize("space", [" ", "\n", "\n  "])
@pytest.mark.parametrize("family", ["hermes", "qwen xml", "gemma 4", "olmo 3", "gpt-oss", None])
def test_whitespace_cannot_go_on_for_ever(model, family, space):
    arguments = {"spans": [{"first": 1}], "free": {"a": [1]}}
    schema = closed(spans={"type": "array", "items": closed(first={"type": "integer"})}, free={})
    if family:
        schema["properties"]["free"] = {"type": "object"}
        grammar = grammar_of(family, [ToolDefinition("f", schema, True)], required=True)
        text = FAMILIES[family].write([("f", arguments)])
    else:
        grammar, text = OutputGrammar(schema=schema), json.dumps(arguments)
    matcher, spaces = model.compile(grammar), model.tokenizer.encode(space).ids
    for token in model.tokenizer.encode(text).ids:
        assert not matcher.advance(token)
        probe, written = matcher.fork(), 0
        for each in spaces * 300:
            if not allows(probe, each):
                break
            written += not probe.advance(each)
        quote = model.tokenizer.decode([token])
        in_a_key = quote.strip("{[ ") in ('"', "a", '":{"', '": {"') or quote.endswith('"')
        assert written < 300 or in_a_key, quote


@each_family
@pytest.mark.parametrize("parallel", [False, True])
def test_a_forced_call_is_followed_by_little_whitespace(model, family, parallel):
    grammar = grammar_of(family, [STRICT], required=True, parallel=parallel)
    call = FAMILIES[family].write([("read", {"path": "a"})])
    assert model.can_write(grammar, call) and not model.can_write(grammar, f"{call}\n\n\t", False)


def test_natural_spellings_pass_the_grammar_too(model, plain_model):
    call = "<function=read>\n<parameter=path>\na\n</parameter>\n</function>"
    body = '<|message|>{"path":"a"}'
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    for family, text in [
        ("qwen xml", call),
        ("qwen xml", f"{call}\n</tool_call>"),
        ("qwen xml", f"<think>Hm.\n<tool_call>\n{call}\n</tool_call>"),
        ("olmo 3", "<function_calls>read(path='a')</function_calls>"),
        (
            "granite 3.3",
            '<think>Hm.</think><response><|tool_call|>[{"name":"read","arguments":{"path":"a"}}]</response>',
        ),
        ("gpt-oss", f" to=functions.read<|channel|>commentary json{body}"),
        ("gpt-oss", f"<|channel|>analysis to=functions.read{body}"),
        ("gpt-oss", f"{preamble}<|channel|>commentary to=functions.read<|constrain|>json{body}"),
    ]:
        for required, each in itertools.product([False, True], [model, plain_model]):
            grammar = grammar_of(family, [STRICT], required=required)
            assert each.can_write(grammar, text), text
            assert parse(grammar, text)[2] == [("read", {"path": "a"})]
            assert not each.can_write(grammar, text.replace("path", "mode")), text


@pytest.mark.parametrize("family", ["hermes", "qwen xml"])
@pytest.mark.parametrize("parallel", [False, True])
def test_text_may_mention_the_opener_of_a_call(model, plain_model, family, parallel):
    prose = "Use <tool_call> tags, `<tool_call>` or <tool_call></tool_call>."
    calls = [("read", {"path": "a"})]
    call = FAMILIES[family].write(calls)
    for required, text, reply in [
        (False, prose, ("", prose, [])),
        (False, prose + call, ("", prose, calls)),
        (True, f"<think>{prose}</think>{call}", (prose, "", calls)),
    ]:
        grammar = grammar_of(family, [STRICT], required=required, parallel=parallel)
        assert parse(grammar, text) == reply
        for each in model, plain_model:
            assert each.can_write(grammar, text), text
            assert not each.can_write(grammar, text.replace(call, "") + call.replace("path", "x"))


def test_a_required_call_may_be_the_one_that_ends_the_reasoning(model):
    grammar, calls = grammar_of("qwen xml", [STRICT], required=True), [("read", {"path": "a"})]
    text = f"<think>Hm.\n{FAMILIES['qwen xml'].write(calls)}\n</think>\n\n"
    assert model.can_write(grammar, text) and parse(grammar, text) == ("Hm.", "", calls)
    assert not model.can_write(grammar, "<think>Use <tool_call> tags.</think>")


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama", '{"city": "Oslo"}'),
        ("gpt-oss", '<|channel|>final <|constrain|>json<|message|>{"city": "Oslo"}'),
        ("command r", "Action: write a letter"),
    ],
)
def test_a_strict_tool_leaves_a_model_its_answers(model, family, text):
    assert model.can_write(grammar_of(family, [STRICT]), text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1}, {"a": "b"}),
        ({"type": "object", "properties": {"a": {"const": "x"}}}, {"b": 1, "a": "x"}, {"a": "y"}),
        ({"type": "array", "minItems": 2}, [1, "a", {}], [1]),
        ({"type": ["string", "null"], "maxLength": 2}, None, "abc"),
        ({"enum": [1, "a"]}, 1, 2),
        ({"type": "array", "items": {"$ref": "#"}}, [{"key": []}], [{"key": [1]}]),
        ({"type": "array", "prefixItems": [{"$ref": "#"}]}, [{"key": []}], [1]),
        (
            closed(map(str, range(66)), **{str(n): {"const": 0} for n in range(70)}),
            {str(n): 0 for n in (64, 65, 69, *reversed(range(64)))},
            {"64": 0, "65": 0, "0": 0},
        ),
    ],
)
def test_strict_schemas_are_enforced(model, schema, good, bad):
    grammar = grammar_of("hermes", [ToolDefinition("f", closed(["key"], key=schema), True)])
    assert model.can_write(grammar, FAMILIES["hermes"].write([("f", {"key": good})]))
    assert not model.can_write(grammar, FAMILIES["hermes"].write([("f", {"key": bad})]))


ODD_SCHEMAS = [
    {"properties": {"a": {"type": "string", "pattern": "^(?!x)"}}},
    {"properties": {"a": {"$ref": "https://example.com/a"}, "": False, '"\n\x7f': None}},
    {"properties": {"a": {"$ref": "#/properties/a"}}, "required": ["a"]},
    {"properties": {"a": {"enum": []}, "b": {"enum": [""]}}, "required": ["a"]},
    {"properties": {"a": {"type": "array", "items": [], "minItems": 10**30}}},
    {"type": ["x"], "properties": [1], "required": "a", "additionalProperties": 0},
    {"$ref": "#", "anyOf": [{"required": ["a"]}]},
]


@pytest.mark.parametrize("family", ["hermes", "qwen xml", "gemma 4", "olmo 3"])
def test_no_schema_of_a_tool_that_is_not_strict_is_refused(model, family):
    for schema in ODD_SCHEMAS:
        grammar = grammar_of(family, [ToolDefinition("f", schema)], required=True)
        assert model.can_write(grammar, FAMILIES[family].write([("f", {"a": "b"})])), schema
    with pytest.raises(ApiError, match="cannot be enforced"):
        model.compile(grammar_of(family, [ToolDefinition("f", ODD_SCHEMAS[0], True)]))


@pytest.mark.parametrize("family", ["granite 3.3", "qwen xml", "gpt-oss"])
@pytest.mark.parametrize("strict", [False, True])
def test_hundreds_of_tools(model, family, strict):
    def tool(n):
        keys = {f"key_{n}_{k}": {"type": "string", "description": "x" * 500} for k in range(5)}
        return ToolDefinition(f"mcp__server__tool_{n}", closed(list(keys)[:1], **keys), strict)

    grammar = grammar_of(family, [tool(n) for n in range(300)], required=True)
    call = ("mcp__server__tool_250", {"key_250_3": "a", "key_250_0": "b"})
    assert model.can_write(grammar, FAMILIES[family].write([call]))


def test_long_names_alone_do_not_fill_the_grammar(model):
    tools = [ToolDefinition(f"{n:0128}", closed(a={"const": n})) for n in range(700)]
    call = FAMILIES["hermes"].write([(tools[-1].name, {"a": 699})])
    assert model.can_write(grammar_of("hermes", tools, required=True), call)


@pytest.mark.parametrize(
    ("family", "value"), [("qwen xml", {"type": "integer"}), ("hermes", False)]
)
def test_the_keys_of_a_schema_are_not_listed_again_for_each_key(family, value, monkeypatch):
    reads = []
    for name in "properties", "required":
        read = getattr(ToolDefinition, name).fget
        counted = property(lambda tool, read=read: reads.append(1) or read(tool))
        monkeypatch.setattr(ToolDefinition, name, counted)
    schema = closed(**dict.fromkeys(map(str, range(100)), value))
    to_lark(grammar_of(family, [ToolDefinition("f", schema, True)]), {})
    assert len(reads) < 20

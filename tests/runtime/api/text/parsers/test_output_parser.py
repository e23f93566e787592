import random
import re
from dataclasses import replace

import pytest

from cake_runtime.api.text import dialects, scanner
from cake_runtime.api.text.dialects import THINK, Dialect
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.parsers.output_parser import MAX_HELD_CHARACTERS, OutputParser
from cake_runtime.api.text.tools import ToolConfig, ToolDefinition
from tests.runtime.api.text.families import FAMILIES, parse, read

TYPES = {"text": "string", "count": "integer", "force": "boolean", "more": "object"}
WRITE = ToolDefinition("write", {"properties": {k: {"type": kind} for k, kind in TYPES.items()}})
LONG_NAME = "mcp__my-server.v2__" + "x" * 109
TOOLS = [WRITE, ToolDefinition("write_all", {}), ToolDefinition(LONG_NAME, {})]
ARGUMENTS = {
    "more": {"list": [1.5, None, "it's", {"deep": True}], "none": {}},
    "force": False,
    "text": ' 12 "東京" }]) \\n <b>\n\tend\n',
    "count": -3,
}
CALLS = [("write", ARGUMENTS), ("write_all", {}), (LONG_NAME, {"n": 1})]
SHORT = [("write", {"text": "a"})]
each_family = pytest.mark.parametrize("family", FAMILIES)


def grammar_of(family, tools=TOOLS, **options):
    dialect = Dialect.of(FAMILIES[family].markers)
    config = ToolConfig(
        dialect.calls or dialects.HERMES, tools, other_format=dialect.unprompted_calls, **options
    )
    return OutputGrammar(dialect.thinking or THINK, False, config)


@each_family
def test_native_calls_are_read_after_reasoning_and_text(family):
    grammar, text = grammar_of(family), FAMILIES[family].write(CALLS)
    assert not grammar.constrained
    assert parse(grammar, text) == ("", "", CALLS)
    reasoning = f"{grammar.thinking.opener}\nHm.\n{grammar.thinking.closer}\n\n"
    assert parse(grammar, reasoning + text + "\n") == ("Hm.", "", CALLS)
    if grammar.tool_config.call_format.after_text:
        assert parse(grammar, f"Look.\n{text}\nDone.") == ("", "Look.\n\nDone.", CALLS)


@each_family
def test_the_requests_rules_hold_without_a_grammar(family):
    write, unknown = FAMILIES[family].write, [("erase", {"n": 1})]
    assert parse(grammar_of(family), write(unknown)) == ("", "", unknown)
    assert parse(grammar_of(family, parallel=False), write(CALLS)) == ("", "", CALLS[:1])
    exclusive = grammar_of(family, exclusive=True)
    _, content, calls = parse(exclusive, write(unknown + SHORT))
    assert calls == SHORT and "1" in content
    if family != "gpt-oss":  # Its headers are never content.
        assert parse(exclusive, write(unknown)) == ("", write(unknown), [])
        assert parse(OutputGrammar(THINK), write(SHORT)) == ("", write(SHORT), [])


@each_family
def test_a_call_that_is_cut_short_never_has_valid_but_partial_arguments(family):
    arguments = {"text": "ab", "count": 12}
    grammar, text = grammar_of(family), FAMILIES[family].write([("write", arguments)])
    for end in range(1, len(text)):
        _, content, calls = parse(grammar, text[:end])
        if calls:
            assert calls[0][1] == arguments or isinstance(calls[0][1], str), text[:end]
        elif family != "gpt-oss":
            assert content == text[:end]


@each_family
def test_damaged_replies_lose_no_word_and_read_alike_however_they_are_cut(family):
    rng, write = random.Random(family), FAMILIES[family].write
    grammar = grammar_of(family)
    thinking = grammar.thinking
    sample = (
        f"{thinking.opener} Hm {write(SHORT)}{thinking.closer}{thinking.answer}{write(CALLS[:2])}"
    )
    words = re.findall(r"<[^<>]*>|\w+|.", sample + thinking.answer_closer, re.DOTALL)
    for _ in range(100):
        damaged = list(words[rng.choice([0, words.index("Hm") + 1]) :])
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 3)] = rng.choices(words, k=rng.randint(0, 2))
        damaged.insert(rng.randrange(len(damaged) + 1), " Qzq! ")
        text = "".join(damaged)
        cuts = sorted(rng.sample(range(len(text)), 20))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = read(grammar, text)
        assert read(grammar, *pieces) == read(grammar, *text) == whole, text
        # A call's id, and a header's content type, are dropped on purpose.
        dropped = re.search(r'"id":[^}]*Qzq|<\|(channel|start|constrain|call|end)\|>', text)
        assert "Qzq" in str(whole) or dropped, text


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"text":"a"},"name":"write"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "write", "arguments": {"text": "a"}}'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"text": "a"}\n</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": {"text": "a"}}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "write", "arguments": "{\\"text\\": \\"a\\"}"}'),
        ("hermes", '<tool_call>{"name": "functions.write", "text": "a"}</tool_call>'),
        ("hermes", "<tool_call>{'name': 'write', 'arguments': {'text': 'a'}}</tool_call>"),
        ("hermes", '<tool_call>```json\n[{"name":"write","parameters":{"text":"a"}}]\n```'),
        ("llama", '{"type": "function", "name": "write", "parameters": {"text": "a"}}'),
        ("llama", '\n{\n  "name": "write",\n  "parameters": {\n    "text": "a"\n  }\n}'),
        ("llama", '{"type":"function","function":{"name":"write","arguments":{"text":"a"}}}'),
        ("qwen xml", "<function=write>\n<parameter=text>\na\n</parameter>\n</function>"),
        ("qwen xml", "<function=write><parameter=text>a</parameter></function></tool_call>"),
        (
            "qwen xml",
            "<tool_call>\n<function=write>\n<parameter=text>\na\n</function>\n</tool_call>",
        ),
        ("qwen xml", '<tool_call>\n{"name": "write", "arguments": {"text": "a"}}\n</tool_call>'),
        ("glm", "<tool_call>write<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>"),
        ("devstral", '[TOOL_CALLS][{"name": "write", "arguments": {"text": "a"}}]'),
        ("granite 3.3", '<tool_call>\n{"name": "write", "arguments": {"text": "a"}}\n</tool_call>'),
        ("deepseek v3", '<tool_call>\n{"name": "write", "arguments": {"text": "a"}}\n</tool_call>'),
        ("olmo 3", "<function_calls>[write(text = 'a')]</function_calls>"),
        ("gpt-oss", ' to=functions.write<|channel|>commentary json<|message|>{"text":"a"}'),
        ("gpt-oss", '<|channel|>analysis to=functions.write code<|message|>{"text":"a"}<|call|>'),
    ],
)
def test_other_spellings_of_a_call(family, text):
    assert parse(grammar_of(family), text) == ("", "", SHORT)


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", "Put it in <tool_call> tags, as in <tool_call></tool_call>. "),
        ("hermes", '<tool_call>\n{"text": "no name"}\n</tool_call>'),
        ("llama", '{"name": "Ann", "age": 3}'),
        ("llama", '{"name": "Ann"}'),
        ("llama", '{"name": "GPT-3", "parameters": "175B"}'),
        ("qwen xml", "Write `<function=write>`, then `<parameter=text>` tags."),
        ("llama", 'Send {"name": "write", "parameters": {}}.'),
        ("glm", "<tool_call>write is a tag"),
        ("command r", "Action: write a letter"),
        ("qwen xml", "a <function=> b"),
        ("gpt-oss", "to be"),
    ],
)
def test_what_only_resembles_a_call_is_content(family, text):
    assert parse(grammar_of(family), text) == ("", text, [])


def test_a_malformed_call_reaches_the_client_and_spares_the_next():
    broken = '<tool_call>{"name": "do it!", "arguments": {"text": a, "n": [1</tool_call>'
    reply = parse(grammar_of("hermes"), broken + FAMILIES["hermes"].write(SHORT))
    assert reply == ("", "", [("do_it_", '{"text": a, "n": [1'), *SHORT])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"enum": ["low", "high"]}, "low", "low"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/level"}, '"None"', "None"),
        ({"anyOf": [{"$ref": "#/$defs/level"}, {"type": "null"}]}, "None", "None"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "true", "true"),
        ({"type": "string", "minLength": 1}, '"a"', '"a"'),
        (
            {"type": "string"},
            "a\n</parameter>\nb\n<parameter=c>",
            "a\n</parameter>\nb\n<parameter=c>",
        ),
        ({"type": "object"}, "{'a': (True, None)}", {"a": [True, None]}),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/key"}, "[1]", [1]),
        ({"type": 3, "anyOf": "x", "enum": {}}, "NaN", "NaN"),
        (True, "1 apple", "1 apple"),
    ],
)
def test_a_tagged_value_gets_the_type_of_its_schema(schema, text, value):
    parameters = {"properties": {"key": schema}, "$defs": {"level": {"enum": ["None", "Low"]}}}
    grammar = grammar_of("qwen xml", [ToolDefinition("f", parameters)])
    call = FAMILIES["qwen xml"].write([("f", {"key": text})])
    assert parse(grammar, call) == ("", "", [("f", {"key": value})])


def test_a_forgotten_closing_tag_does_not_swallow_the_next_argument():
    call = FAMILIES["qwen xml"].write([("write", {"text": "a", "count": 1})])
    reply = parse(grammar_of("qwen xml"), call.replace("</parameter>\n", "", 1))
    assert reply == ("", "", [("write", {"text": "a", "count": 1})])


@pytest.mark.parametrize("family", ["hermes", "qwen xml"])
def test_a_call_that_ends_the_reasoning_counts_unless_it_is_a_draft(family):
    grammar = replace(grammar_of(family), starts_in_reasoning=True)
    call = FAMILIES[family].write(SHORT)
    assert parse(grammar, f"Hm.\n{call}") == ("Hm.", "", SHORT)
    assert parse(grammar, f"Hm.\n{call}\n{call}\n</think>\n") == ("Hm.", "", SHORT * 2)
    assert parse(grammar, f"Hm.\n{call}</think>Wait.") == ("Hm.", "Wait.", SHORT)
    assert parse(grammar, f"Hm.\n{call}\n</think>\n{call}") == (f"Hm.\n{call}", "", SHORT)
    assert parse(grammar, f"{call}\nNo.</think>Hi") == (f"{call}\nNo.", "Hi", [])
    unfinished = call[: call.rindex("a", 0, -10) + 1]
    assert parse(grammar, f"{unfinished}</think>Hi") == (unfinished, "Hi", [])


def test_gpt_oss_messages_go_where_their_channel_says():
    def reply(*messages):
        text = "<|end|><|start|>assistant".join(
            f"<|channel|>{channel}<|message|>{body}" for channel, body in messages
        )
        return parse(grammar_of("gpt-oss"), text)

    assert reply(("commentary", "Hello")) == ("", "Hello", [])
    assert reply(("final <|constrain|>json", "{}<|end|>")) == ("", "{}", [])
    notes = ("analysis", "A"), ("commentary", "One moment."), ("analysis", "B")
    assert reply(*notes, ("final", "Done.")) == ("A\n\nB", "One moment.\n\nDone.", [])
    assert reply(("analysis to=python", "1 + 1")) == ("", "", [("python", "1 + 1")])


def test_granites_response_tags_are_dropped_but_not_those_of_the_answer():
    grammar = OutputGrammar(dialects.THINK_RESPONSE)
    answer = "Use <response></response> here."
    assert parse(grammar, f"<think>Hm.</think><response>{answer}</response>") == ("Hm.", answer, [])
    assert parse(grammar, answer) == ("", answer, [])


def test_a_json_answer_may_mention_a_call():
    grammar = replace(grammar_of("olmo 3"), schema={})
    answer = '{"a": "<function_calls>write_all()"}'
    assert parse(grammar, answer) == ("", answer, [])


@pytest.mark.parametrize(
    ("opening", "piece"), [("", "  "), ("Well", "  "), ("<think>So", "\n"), ("<tool_call>", "ab")]
)
def test_only_the_end_of_an_endless_text_is_held_back(opening, piece):
    parser = OutputParser(grammar_of("qwen xml"))
    parts = [part for text in (opening, *[piece] * 5000) for part in parser.push(text)]
    assert sum(len(part.text) for part in parts) >= 5000 * len(piece) - MAX_HELD_CHARACTERS


@each_family
def test_a_long_argument_is_sent_while_it_is_written(family):
    text = FAMILIES[family].write([("write", {"text": "line " * 100 + "END"})])
    sent = OutputParser(grammar_of(family)).push(text[: text.index("END")])
    waits_for_its_name = family == "granite 3.3"
    assert "".join(part.text for part in sent).count("line") == (0 if waits_for_its_name else 100)


@each_family
def test_the_work_is_linear_in_the_text(family, monkeypatch):
    copied, feed, take = [0], scanner.Scanner.feed, scanner.Scanner.take

    def counting_feed(self, piece):
        feed(self, piece)
        copied[0] += len(self._text)

    def counting_take(self, length):
        copied[0] += length
        return take(self, length)

    monkeypatch.setattr(scanner.Scanner, "feed", counting_feed)
    monkeypatch.setattr(scanner.Scanner, "take", counting_take)
    call = FAMILIES[family].write(SHORT)
    for end in range(1, len(call), 7):
        for opening in "", "<think>":
            text, copied[0] = opening + call[:end] * 60, 0
            read(grammar_of(family), *re.findall("(?s).{1,5}", text))
            assert copied[0] < 20 * len(text), call[:end]

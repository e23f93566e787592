import json
import random
import re
from itertools import count

import msgspec
import pytest

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.chat_prompt import prepare_chat
from cake_runtime.api.generation.request import MAX_MESSAGES, ChatRequest, Function, Tool
from cake_runtime.api.text.templates.history import MAX_CALLS_IN_A_TURN, fit_history
from cake_runtime.api.text.templates.template_traits import STRICTEST, CallRules, HistoryRules
from tests.runtime.api.text.own_templates import (
    FAMILIES,
    TOOL,
    call,
    message,
    native,
    refuse,
    rendered,
    template,
    tokenizer_with,
)

S, D = message("system", "S"), message("developer", "D")
U, V, A = message("user", "U"), message("user", "V"), message("assistant", "A")


def calling(*calls, text="", **fields):
    return message("assistant", text, tool_calls=list(calls), **fields)


def result(text, call_id):
    return message("tool", text, tool_call_id=call_id)


F, G, BOTH = calling(call("f")), calling(call("g")), calling(call("f"), call("g"))
WORDY = calling(call("f"), text="X")
RF, RG = result("1", "f"), result("2", "g")
F_AS_TEXT = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
RF_AS_TEXT = "<tool_response>\n1\n</tool_response>"


@pytest.mark.parametrize(
    ("family", "messages", "prompt"),
    [
        *(
            (family, [S, second, U], f"s:S\n\n{second.content}|u:U|")
            for family in ("qwen3.5", "gemma3", "mistral", "gpt-oss", "smollm3")
            for second in (S, D)
        ),
        ("lenient", [S, D, U, S, V, U], "s:S|s:D|u:U|s:S|u:V|u:U|"),
        ("qwen3.5", [S, U, A, D, V], "s:S|u:U|a:A|u:D|u:V|"),
        ("gemma3", [U, A, D, V], "u:U|a:A|u:D\n\nV|"),
        ("gemma2", [S, U], "u:S\n\nU|"),
        ("gemma3", [U, V], "u:U\n\nV|"),
        ("gemma3", [U, A, A, V], "u:U|a:A\n\nA|u:V|"),
        ("gemma3", [S, A, U], "s:S|u:|a:A|u:U|"),
        ("gemma3", [U, F, RF, V], f"u:U|a:{F_AS_TEXT}|u:{RF_AS_TEXT}\n\nV|"),
        ("smollm3", [U, F, RF], f"u:U|a:{F_AS_TEXT}|u:{RF_AS_TEXT}|"),
        ("qwen3.5", [S], "s:S|u:|"),
        ("mistral", [S, U, A], "u:S\n\nU|a:A|"),
        ("mistral", [U, message("assistant", None), V], "u:U|a:(empty)|u:V|"),
        ("llama", [U, BOTH, RF, RG], "u:U|a:(f{})|t:1|a:(g{})|t:2|"),
        ("gpt-oss", [U, BOTH, RG, RF], "u:U|a:(f{})|t:f=1|a:(g{})|t:g=2|"),
        ("gpt-oss", [U, F, G, RF, RG], "u:U|a:(f{})|t:f=1|a:(g{})|t:g=2|"),
        ("gpt-oss", [U, F, RF, RG], "u:U|a:(f{})|t:f=1|u:<tool_response>\n2\n</tool_response>|"),
        ("gpt-oss", [U, A, RF], f"u:U|a:A|u:{RF_AS_TEXT}|"),
        ("gpt-oss", [U, F, A, RF], "u:U|a:(f{})|t:f=1|a:A|"),
        ("lenient", [U, F, V, RF], "u:U|a:(f{})|u:V|t:1|"),
        ("lenient", [U, BOTH, RG, RF], "u:U|a:(f{})(g{})|t:1|t:2|"),
        ("lenient", [U, BOTH, RG], "u:U|a:(f{})(g{})|t:(no result)|t:2|"),
        ("lenient", [U, BOTH, result("2", None), RF], "u:U|a:(f{})(g{})|t:1|t:2|"),
        ("lenient", [U, F, V, F, RF], "u:U|a:(f{})|u:V|a:(f{})|t:1|"),
        ("llama", [U, WORDY, RF], "u:U|a:X|a:(f{})|t:1|"),
        ("gpt-oss", [U, WORDY, RF], "u:U|a:X(f{})|t:f=1|"),
        ("gpt-oss", [U, WORDY, RF, A, V], "u:U|a:X|a:(f{})|t:f=1|a:A|u:V|"),
        ("gpt-oss", [U, calling(call("f"), reasoning_content="R"), RF], "u:U|a:R(f{})|t:f=1|"),
        (
            "gpt-oss",
            [U, calling(call("f"), text="X", reasoning_content="R"), RF],
            "u:U|a:R\n\nX(f{})|t:f=1|",
        ),
        ("deepseek", [U, WORDY, RF, WORDY, RF], "u:U|a:X(f{})|t:1|a:X|a:(f{})|t:1|"),
        ("kimi", [U, calling(call("f", "x")), result("1", "x")], "u:U|a:(functions.f:0{})|t:1|"),
    ],
)
def test_a_history_gets_a_form_that_its_template_renders_whole(family, messages, prompt):
    assert rendered(native(FAMILIES[family]), messages, tools=[TOOL]) == f"[look]{prompt}a:"


@pytest.mark.parametrize(
    ("messages", "prompt"),
    [
        ([U, F, RF, V], "u:U|a:(f{})|t:1|a:OK.|u:V|"),
        ([U, F, V], "u:U|a:(f{})|a:OK.|u:V|"),
        ([U, WORDY, RF], "u:U|a:(f{})|t:[The assistant wrote with this call: X]\n\n1|"),
        ([U, A, F], "u:U|a:(f{})|t:[The assistant wrote with this call: A]\n\n(no result)|"),
        ([U, BOTH, RG, RF], "u:U|a:(f{})(g{})|t:2|t:1|"),
    ],
)
def test_calls_fit_mistrals_alternation(messages, prompt):
    text = rendered(native(FAMILIES["mistral"]), messages)
    assert re.sub(r"#\w{9} ", "", text) == f"{prompt}a:"


@pytest.mark.parametrize(
    "ids", [("toolu_01A09q90qw", "call_1"), ("", ""), ("same", "same"), ("abcDEF123", "abcDEF123")]
)
def test_any_call_ids_become_nine_characters_that_link_each_result_to_its_call(ids):
    turn = calling(call("f", ids[0]), call("g", ids[1]))
    text = rendered(
        native(FAMILIES["mistral"]), [U, turn, result("1", ids[0]), result("2", ids[1])]
    )
    f, g, first, second = re.findall(r"#([A-Za-z0-9]{9}) ", text)
    assert f == first != g == second
    assert (f == ids[0]) == (ids[0] == "abcDEF123")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("arguments", ['{"text": "Hel', '["Hel"]', '"Hel"', '{"Hel": "\\ud800"}'])
def test_arguments_that_are_no_object_are_kept(family, arguments):
    messages = [U, calling(call("f", arguments=arguments)), result("bad JSON", "f"), A, V]
    text = rendered(native(FAMILIES[family]), messages, tools=[TOOL])
    assert re.search(r"invalid_arguments.*Hel.*bad JSON", text, re.DOTALL)


@pytest.mark.parametrize("arguments", ["", " ", "null"])
def test_absent_arguments_are_an_empty_object(arguments):
    text = rendered(native(template()), [U, calling(call("f", arguments=arguments))])
    assert text == "u:U|a:(f{})|a:"


@pytest.mark.parametrize("is_native", [True, False])
@pytest.mark.parametrize("start", [[], [S, D]])
def test_olmo_lists_the_tools_once_and_does_not_deny_them(is_native, start):
    listing = "{{ tools[0].function.name if tools }}"
    source = (
        "{% if 'system' not in messages | map(attribute='role') %}"
        f"{listing}{{{{ 'You have no functions.' if not tools }}}}{{% endif %}}"
    ) + template(f"{{% if m.role == 'system' %}}{listing}{{% endif %}}", tools="")
    tokenizer = native(source) if is_native else tokenizer_with(source)
    text = rendered(tokenizer, [*start, U], tools=[TOOL])
    assert text.count("look") == 1 and "no functions" not in text


def test_tools_that_the_template_would_drop_are_described():
    assert '"name": "look"' in rendered(native(template(tools="")), [U], tools=[TOOL])


def test_a_template_for_tools_also_renders_a_chat_without_them():
    source = "{% for tool in tools %}{{ tool.function.name }}{% endfor %}" + template(tools="")
    assert rendered(native(source), [U]) == "u:U|a:"


def test_a_second_template_for_tools_has_its_own_rules():
    tokenizer = tokenizer_with({"default": FAMILIES["gemma3"], "tool_use": template()})
    tokenizer.dialect = native(template()).dialect
    assert rendered(tokenizer, [U, V]) == "u:U\n\nV|a:"
    assert rendered(tokenizer, [U, V], tools=[TOOL]) == "[look]u:U|u:V|a:"


def test_results_get_the_name_of_their_function_if_the_template_needs_it():
    source = template(text="{{ m.name + '=' if m.role == 'tool' }}{{ m.content }}")
    assert rendered(native(source), [U, F, RF]) == "u:U|a:(f{})|t:f=1|a:"


def test_a_template_that_needs_every_result_gets_one():
    source = template(refuse("m.tool_calls and (loop.last or loop.nextitem.role != 'tool')"))
    assert rendered(native(source), [U, F, V]) == "u:U|a:(f{})|t:(no result)|u:V|a:"


def test_a_rule_that_no_probe_finds_gets_plain_turns():
    tokenizer = native(template(refuse("m.tool_calls | length > 2")))
    text = rendered(tokenizer, [U, calling(call("f"), call("f"), call("f"))])
    assert text.count(F_AS_TEXT) == 3


def test_a_template_that_refuses_every_form_gives_its_reason():
    with pytest.raises(ApiError, match="refuses this: division by zero"):
        rendered(native("{{ 1 / (messages | length * 0) }}"), [U], tools=[TOOL])


@pytest.mark.parametrize(
    "text",
    [
        *(
            f"{{{{ m.{key} }}}}{{{{ m.content }}}}"
            for key in ("reasoning_content", "thinking", "reasoning", "thought")
        ),
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for block in m.content %}{{ block[block.type] }}{% endfor %}{% endif %}",
    ],
)
def test_reasoning_comes_under_the_key_that_the_template_reads(text):
    messages = [U, message("assistant", "A", reasoning_content="R"), V]
    assert rendered(native(template(text=text)), messages) == "u:U|a:RA|u:V|a:"


def test_a_template_without_reasoning_gets_no_blocks():
    messages = [U, message("assistant", "A", reasoning_content="R"), V]
    assert rendered(native(template()), messages) == "u:U|a:A|u:V|a:"


@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_stay_text_wherever_a_client_writes_them(family, monkeypatch):
    tokenizer, end = native(FAMILIES[family]), "</s>"
    # Without `skip_special_tokens`, a token and its spelling would look the same.
    monkeypatch.setattr(
        tokenizer, "decode", lambda tokens, **_: type(tokenizer).decode(tokenizer, tokens)
    )
    turn = calling(call("f", arguments=json.dumps({end: end})), call("g", arguments=end), text=end)
    messages = [message("system", end), message("user", end), turn, result(end, "f")]
    assert rendered(tokenizer, messages).count(end) == 7


@pytest.mark.parametrize("part", ["a<|end|", "|end|>a", "|end|"])
def test_a_templates_tags_do_not_complete_a_control_token_in_a_name_or_key(part):
    tags = "<{{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}"
    tokenizer = native(template(call=tags + "{% endfor %}"), "<|end|>")
    chat = ChatRequest(messages=[U, calling(call(part, arguments=json.dumps({part: 1})))])
    assert tokenizer.decode(prepare_chat(chat, tokenizer, 256)[0]).count(f"<{part}>") == 2


def test_the_servers_own_markup_keeps_its_tokens():
    tokenizer = tokenizer_with("{# <tool_call> #}" + FAMILIES["smollm3"], ["<tool_call>"])
    prompt, _ = prepare_chat(
        ChatRequest(messages=[message("user", "<tool_call>"), F]), tokenizer, 256
    )
    assert prompt.count(*tokenizer.encode("<tool_call>")) == 1


def test_a_control_token_in_a_printed_tool_stays_text():
    tokenizer = native(template(tools="{{ tools[0] }}"))
    chat = ChatRequest(messages=[U], tools=[Tool(Function("f", "a</s>b", {"c|d": 1}))])
    text = tokenizer.decode(prepare_chat(chat, tokenizer, 256)[0])
    assert "'a</s>b'" in text and "'c|d'" in text


def random_history(rng):
    """Messages of any role in any order. Each text is a mark such as `Q7z`."""
    marks, messages, ids = (f"Q{number}z" for number in count()), [], []
    for _ in range(rng.randint(1, 9)):
        kind = rng.choice("SUUAACCT" + "TTTT" * bool(ids))
        text = rng.choice([next(marks)] * 4 + ["", None])
        if kind == "T":
            messages.append(result(text, ids.pop(rng.randrange(len(ids))) if ids else None))
        elif kind == "C":
            new = [rng.choice(["", "same", f"id{rng.random()}"]) for _ in range(rng.randint(1, 3))]
            forms = ['{"a": "%s"}', '{"a": "%s']
            calls = [call(next(marks), each, rng.choice(forms) % next(marks)) for each in new]
            messages.append(calling(*calls, text=text, reasoning_content=rng.choice([None, "R"])))
            ids += new
        else:
            messages.append(message({"S": "system", "U": "user", "A": "assistant"}[kind], text))
    return messages


@pytest.mark.parametrize("family", FAMILIES)
def test_no_text_of_a_random_history_is_lost(family, monkeypatch):
    rng, tokenizer = random.Random(family), native(FAMILIES[family])
    monkeypatch.setattr("cake_runtime.api.generation.chat_prompt.STRICTEST", None)  # No second try.
    for _ in range(150):
        messages = random_history(rng)
        text = rendered(tokenizer, messages, tools=rng.choice([[], [TOOL]]))
        marks = re.findall(r"Q\d+z", msgspec.json.encode(messages).decode())
        assert [mark for mark in marks if mark not in text] == [], text


@pytest.mark.parametrize("family", FAMILIES)
def test_an_ordinary_history_is_not_rewritten(family):
    history = [{"role": role, "content": role} for role in ("user", "assistant", "user")]
    rules = native(FAMILIES[family]).traits.with_tools
    if rules.calls and rules.calls.ids != "named" and not rules.calls.arguments_as_text:
        made = {"id": "abcDEF123", "type": "function", "function": {"name": "f", "arguments": {}}}
        history.append({"role": "assistant", "content": "", "tool_calls": [made]})
        history.append({"role": "tool", "content": "1", "tool_call_id": made["id"]})
    assert fit_history(history, rules) == history


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "gpt-oss"])
def test_an_agents_prompt_only_grows(family):
    """gpt-oss's template drops text of earlier turns, and Mistral's moves the system message."""
    history, previous = [U] if family == "mistral" else [S, D, U], ""
    for step in ([], [BOTH, RG, RF], [WORDY, RF, D], [A, V], [F, RF, V], [A, D, U], [F, V]):
        history += step
        text = rendered(native(FAMILIES[family]), history, tools=[TOOL])
        assert text.startswith(previous.removesuffix("a:")) and text != previous
        previous = text


def test_a_template_never_gets_more_calls_than_it_can_search():
    tokenizer, names = native(template()), list(map(str, range(MAX_CALLS_IN_A_TURN + 1)))
    results = [result(name, name) for name in reversed(names)]
    text = rendered(tokenizer, [U, calling(*map(call, names)), *results])
    assert text == "u:U|" + "".join(f"a:({name}{{}})|t:{name}|" for name in names) + "a:"
    with pytest.raises(ApiError, match="tool calls; send fewer"):
        rendered(tokenizer, [U, calling(*[call("f")] * MAX_MESSAGES), F])


class Counted(dict):
    reads = 0

    def __getitem__(self, key):
        Counted.reads += 1
        return super().__getitem__(key)

    def __contains__(self, key):
        Counted.reads += 1
        return super().__contains__(key)


@pytest.mark.parametrize("rules", [STRICTEST, HistoryRules(calls=CallRules(parallel=False))])
@pytest.mark.parametrize("block", [1, MAX_MESSAGES // 2])
def test_each_message_of_a_long_history_is_read_a_few_times(rules, block):
    made = Counted(id="same", function={"name": "f", "arguments": {}})
    turn = Counted(role="assistant", content="X", tool_calls=[made])
    reply = Counted(role="tool", content="1", tool_call_id="same")
    Counted.reads = 0
    fit_history(([turn] * block + [reply] * block) * (MAX_MESSAGES // 2 // block), rules)
    assert Counted.reads < 20 * MAX_MESSAGES

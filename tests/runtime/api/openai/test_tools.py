import itertools
import json

import openai
import pytest

from cake_runtime.api.text.grammars import grammar
from cake_runtime.api.text.tools import ToolDefinition
from tests.runtime.api.scripted_model import serve_scripted_model
from tests.runtime.api.text import families

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "unit": {"type": "string", "enum": ["C", "F"]},
        "days": {"type": "array", "items": {"$ref": "#/$defs/day"}},
    },
    "required": ["city"],
    "$defs": {"day": {"type": "integer"}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "weather_now"}},
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
ARGUMENTS = {"city": 'Zü}rich "東京"\\', "unit": "C", "days": [1, 2]}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
ONE, BOTH = [("weather", ARGUMENTS)], [("weather", ARGUMENTS), ("weather_now", {})]
NAMED = {"type": "function", "function": {"name": "weather"}}

HERMES = f'<tool_call>\n{{"name": "weather", "arguments": {JSON}}}\n</tool_call>'
HERMES_NOW = '<tool_call>\n{"name": "weather_now", "arguments": {}}\n</tool_call>'
TAGGED = (
    f"<tool_call>\n<function=weather>\n<parameter=city>\n{ARGUMENTS['city']}\n</parameter>\n"
    "<parameter=unit>\nC\n</parameter>\n<parameter=days>\n[1, 2]\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=weather_now>\n</function>\n</tool_call>"
)
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"

# Each entry: the template's markers, the special tokens, a reply with tool calls, the calls in it,
# and the prefix of a plain answer.
FAMILIES = {
    "no tools": ("", [], f"{HERMES}\n{HERMES_NOW}", BOTH, ""),
    "hermes": ("<tool_call> arguments", TAGS, f"{HERMES}\n{HERMES_NOW}", BOTH, ""),
    "tags": ("<tool_call><function=<parameter=", TAGS, TAGGED, BOTH, ""),
    "llama": (
        "<|start_header_id|>ipython",
        ["<|python_tag|>"],
        f'<|python_tag|>{{"name": "weather", "parameters": {JSON}}}',
        ONE,
        "",
    ),
    "mistral list": (
        "[TOOL_CALLS]",
        ["[TOOL_CALLS]"],
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {JSON}, "id": "a1b2c3d4e"}}, '
        '{"name": "weather_now", "arguments": {}}]',
        BOTH,
        "",
    ),
    "mistral": (
        "[TOOL_CALLS][ARGS]",
        ["[TOOL_CALLS]", "[ARGS]"],
        f"[TOOL_CALLS]weather[ARGS]{JSON}[TOOL_CALLS]weather_now[ARGS]{{}}",
        BOTH,
        "",
    ),
    "granite": (
        "<|start_of_role|>tools<|end_of_role|> <|tool_call|>",
        ["<|tool_call|>"],
        f'<tool_call>[{{"name": "weather", "arguments": {JSON}}}, '
        '{"name": "weather_now", "arguments": {}}]',
        BOTH,
        "",
    ),
    "harmony": (
        f"{FINAL} 'to=' + 'functions.'",
        CHANNELS,
        f"{ANALYSIS}<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{JSON}",
        ONE,
        ANALYSIS + FINAL,
    ),
}


def template(markers):
    if not markers:
        return "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}"
    return (
        f"{{# {markers} #}}"
        "{% for tool in tools or [] %}has {{ tool.function.name }};{% endfor %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ m.tool_call_id }}"
        "{% for call in m.tool_calls %}{{ call.function.arguments.unit }}{% endfor %};{% endfor %}"
        "{{ ending }}"
    )


async def complete(rig, runner, script, messages=({"role": "user", "content": "Hi"},), **options):
    """Returns the reasoning, content, tool calls and finish reason of a scripted reply, after
    checking that streaming gives the same.
    """
    params = {"model": "any", "messages": messages, **options}
    runner.set_script(script)
    whole = await rig.client.chat.completions.create(**params)
    runner.set_script(script)
    async with rig.client.chat.completions.stream(**params) as stream:
        await stream.until_done()
    first, second = (
        (
            getattr(choice.message, "reasoning_content", None),
            choice.message.content or "",
            [
                (call.function.name, json.loads(call.function.arguments))
                for call in choice.message.tool_calls or []
            ],
            choice.finish_reason,
        )
        for choice in (whole.choices[0], stream.current_completion_snapshot.choices[0])
    )
    assert first == second
    return first


def function(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters} | fields}


def raises_masked():
    return pytest.raises(openai.InternalServerError, match="MaskedToken")


@pytest.mark.parametrize("family", FAMILIES)
async def test_each_format_for_each_tool_choice(rig, smollm, tmp_path, family):
    markers, special, call_reply, calls, lead = FAMILIES[family]
    runner = await serve_scripted_model(rig, smollm, tmp_path, template(markers), special)
    reasoning, answer = "Hm." if lead else None, '{"na} <tool is fine. '

    for choice in ("auto", "required"):
        result = await complete(rig, runner, call_reply, tools=TOOLS, tool_choice=choice)
        assert result == (reasoning, "", calls, "tool_calls")
        assert ("has weather;" if markers else "You can call") in runner.prompt
    for choice in ("auto", "none"):
        result = await complete(rig, runner, lead + answer, tools=TOOLS, tool_choice=choice)
        assert result == (reasoning, answer, [], "stop")
    assert "weather" not in runner.prompt
    for script, choice in [
        (lead + answer, "required"),
        (call_reply.replace("weather", "whether"), "required"),
        (call_reply.replace("[1, 2]", "[true]"), "required"),
        (call_reply, {"type": "function", "function": {"name": "weather_now"}}),
    ]:
        with raises_masked():
            await complete(rig, runner, script, tools=TOOLS, tool_choice=choice)

    call = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": JSON}}
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "rain"}]},
    ]
    await complete(rig, runner, lead + "Wet.", history, tools=TOOLS)
    as_text = f"assistant: {HERMES};user: <tool_response>\nrain\n</tool_response>;"
    assert runner.prompt.endswith("assistant: C;tool: rainc1;" if markers else as_text)


READ_FILE = {
    "type": "object",
    "properties": {
        "offset": {"type": "integer"},
        "path": {"type": "string"},
        "limit": {"type": "integer"},
        "mode": {"enum": ["text", "bytes"]},
    },
    "required": ["path"],
}
READ = {"path": "São", "limit": 5, "offset": 9, "mode": "text"}
COMPACT = json.dumps(READ, separators=(",", ":"))
READ_TAGS = families.qwen_xml("read_file", READ)
NEXT = "<|end|><|start|>assistant"
LLAMA_CALL = {"name": "read_file", "parameters": READ}

# For each family, replies that call read_file, with their reasoning and their content.
NATURAL_CALLS = {
    "hermes": [(f'<tool_call>{{"name":"read_file","arguments":{COMPACT}}}</tool_call>', None, "")],
    "gpt-oss": [
        (f"<|channel|>commentary to=functions.read_file json<|message|>{COMPACT}", None, ""),
        (
            f"{ANALYSIS}<|channel|>commentary<|message|>Reading.{NEXT} to=functions.read_file"
            f"<|channel|>commentary <|constrain|>json<|message|>{COMPACT}",
            "Hm.",
            "Reading.",
        ),
        (f"<|channel|>analysis to=functions.read_file<|message|>{COMPACT}", None, ""),
    ],
    "llama": [
        (json.dumps({"type": "function"} | LLAMA_CALL), None, ""),
        (json.dumps(LLAMA_CALL, indent=4), None, ""),
    ],
    "qwen xml": [
        (READ_TAGS.removeprefix("<tool_call>\n").removesuffix("\n</tool_call>"), None, ""),
        (f"<think>Hm.\n{READ_TAGS}", "Hm.", ""),
    ],
    "deepseek v3": [],
    "granite 3.3": [],
    "olmo 3": [],
    "mistral small 3.2": [],
    "gemma 4": [],
    "glm": [],
    "kimi": [],
}


@pytest.mark.parametrize("family", NATURAL_CALLS)
async def test_calls_as_models_write_them_with_or_without_a_grammar(rig, smollm, tmp_path, family):
    markers, write, _ = families.FAMILIES[family]
    chat_template = template("") + f"{{# {markers} <think> #}}"
    runner = await serve_scripted_model(
        rig, smollm, tmp_path, chat_template, families.SPECIAL_TOKENS
    )
    calls = [("read_file", READ)]
    for script, reasoning, content in [(write(calls), None, ""), *NATURAL_CALLS[family]]:
        for strict, choice in (False, "auto"), (True, "auto"), (False, "required"):
            tools = [function("read_file", READ_FILE, strict=strict)]
            reply = await complete(rig, runner, script, tools=tools, tool_choice=choice)
            assert reply == (reasoning, content, calls, "tool_calls")


@pytest.mark.parametrize(
    ("markers", "script"),
    [
        (FINAL, f"{ANALYSIS}<|channel|>commentary<|message|>Hello"),
        ("<think></think><response></response>", "<think>Hm.</think><response>Hello</response>"),
        ("<|channel>thought", "<|channel>thought\nHm.\n<channel|>Hello"),
        ("no sign of reasoning", "<think>\nHm.\n</think>\n\nHello"),
    ],
)
async def test_no_markup_reaches_the_content(rig, smollm, tmp_path, markers, script):
    runner = await serve_scripted_model(
        rig, smollm, tmp_path, template(markers), families.SPECIAL_TOKENS
    )
    for options in {}, {"tools": TOOLS}, {"tools": STRICT}:
        assert await complete(rig, runner, script, **options) == ("Hm.", "Hello", [], "stop")
    answer = r'{"city":"S\u00e3o"}'
    plain = FINAL + answer if markers == FINAL else answer
    reply = await complete(rig, runner, plain, response_format={"type": "json_object"})
    assert reply == (None, answer, [], "stop")


async def test_a_checkpoints_own_response_template_reads_its_replies(rig, smollm, tmp_path):
    response_template = {
        "start_anchor": ";bot:",
        "fields": {
            "thinking": {"open": "<|muse|>", "close": "<|say|>"},
            "tool_calls": {
                "open_pattern": r"<\|do\|>(?P<name>\w+)",
                "close": "<|done|>",
                "content": "kv-lines",
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            },
            "content": {},
        },
    }
    runner = await serve_scripted_model(
        rig,
        smollm,
        tmp_path,
        template("unknown") + "bot:<|muse|>",
        ["<|muse|>", "<|say|>", "<|do|>", "<|done|>"],
        response_template,
    )
    script = "Hm.<|say|>Look.\n<|do|>weather\ndays: [1]\ncity: 7<|done|>"
    calls = [("weather", {"days": [1], "city": "7"})]
    reply = await complete(rig, runner, script, tools=TOOLS)
    assert reply == ("Hm.", "Look.", calls, "tool_calls") and "has weather;" in runner.prompt
    reply = await complete(rig, runner, HERMES, tools=TOOLS, tool_choice="required")
    assert reply[2] == ONE and "You can call" in runner.prompt


@pytest.mark.parametrize("special", [TAGS, []])
async def test_reasoning_text_calls_and_schemas_together(rig, smollm, tmp_path, special):
    markers = "<tool_call> arguments <think>"
    runner = await serve_scripted_model(rig, smollm, tmp_path, template(markers), special)
    reasoning = "<think>\nA <b> c.\n</think>\n\n"
    as_json = {"response_format": {"type": "json_object"}}
    opened_in_prompt = {"extra_body": {"chat_template_kwargs": {"ending": "<think>\n"}}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [NAMED]}}
    for script, options, content, calls in [
        (f"{reasoning}Hello", {}, "Hello", []),
        ("A <b> c.\n</think>Hello", opened_in_prompt, "Hello", []),
        ('A <b> c.\n</think>\n{"a": 1}', opened_in_prompt | as_json, '{"a": 1}', []),
        (f"{reasoning}Let me see.\n{HERMES}", {"tools": TOOLS}, "Let me see.", ONE),
        (reasoning + HERMES, {"tools": TOOLS, "tool_choice": NAMED}, "", ONE),
        (reasoning + HERMES, {"tools": TOOLS, "tool_choice": allowed}, "", ONE),
        (reasoning + HERMES, {"tools": TOOLS} | as_json, "", ONE),
        (reasoning + '{"a": " <b"}', {"tools": TOOLS} | as_json, '{"a": " <b"}', []),
    ]:
        assert (await complete(rig, runner, script, **options))[:3] == ("A <b> c.", content, calls)
    single = {"tools": TOOLS, "parallel_tool_calls": False}
    assert (await complete(rig, runner, f"{HERMES}\n{HERMES_NOW}", **single))[2] == ONE
    offered = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    reply = await complete(rig, runner, HERMES_NOW, tools=TOOLS, tool_choice=offered)
    assert reply == (None, HERMES_NOW, [], "stop")
    assert await complete(rig, runner, "<thin") == (None, "<thin", [], "stop")
    assert await complete(rig, runner, "<think>So </th") == ("So </th", "", [], "stop")
    for script, options in [
        (HERMES_NOW, {"tools": TOOLS, "tool_choice": allowed}),
        (f"{reasoning}Hello", as_json),
        ('{"a": 1', as_json),
    ]:
        with raises_masked():
            await complete(rig, runner, script, **options)
    runner.set_script(HERMES)
    [cut] = (await rig.ask("Hi", 19, tools=TOOLS)).choices
    assert cut.finish_reason == "length"
    assert JSON.startswith(cut.message.tool_calls[0].function.arguments)


async def test_unsupported_schemas_tools_and_messages_are_refused(rig, smollm, tmp_path):
    runner = await serve_scripted_model(
        rig, smollm, tmp_path, template("<tool_call> arguments chat_template"), TAGS
    )

    def schema(**fields):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": fields}}}

    def tool(**fields):
        return {"tools": [{"type": "function", "function": {"name": "f"} | fields}]}

    unique = {"type": "array", "uniqueItems": True}
    for fields, words in [
        (schema(**unique), "uniqueItems"),
        (schema(**unique, **{"x-guidance": {"lenient": True}}), "uniqueItems"),
        (schema(type="integer", minimum=2, maximum=1), "cannot be enforced"),
        (schema(**{"$ref": "#/$defs/none"}), "cannot be enforced"),
        (schema(description="x" * 300_000), "256 KiB"),
        (tool(strict=True, parameters={"properties": {"a": unique}}), "uniqueItems"),
        (tool(strict=True, parameters={"type": "string"}), "must be object"),
        (tool(parameters={"properties": {"<|im_end|>": {}}}), "control token"),
        (tool(name='a"b'), "regex"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tool_choice": "required"}, "no tools"),
        (tool() | {"tool_choice": NAMED}, "not in tools"),
        ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "reads only text"),
    ]:
        body = {"messages": [{"role": "user", "content": "Hi"}]} | fields
        response = await rig.http.post("/v1/chat/completions", json=body)
        message = (await response.json())["error"]["message"]
        assert response.status == 400 and words in message, message

    odd = {"properties": {"city": {"type": "string", "pattern": "^(?!x)"}}}
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        await rig.ask("Hi", 1, **tool(name="weather", parameters=odd, strict=True))
    for parameters, choice in itertools.product([odd, {"type": "string"}], ["auto", "required"]):
        options = tool(name="weather", parameters=parameters) | {"tool_choice": choice}
        script = '<tool_call>{"name": "weather", "arguments": {"city": "x"}}</tool_call>'
        assert (await complete(rig, runner, script, **options))[2] == [("weather", {"city": "x"})]


def test_python_literals_in_optional_loosened_and_enum_arguments():
    keys = {
        "count": {"anyOf": [{"type": "integer", "minimum": 0}, {"type": "null"}]},
        "risk": {"type": ["string", "null"], "enum": ["None", "Low"]},
        "urgent": {"type": "boolean"},
        "note": {"type": ["string", "null"]},
    }
    tool = ToolDefinition("report", {"properties": keys})
    assert tool.python_literals("count") == ["None"]
    assert tool.as_json("risk", "None") == '"None"'
    assert "True" in tool.loosened().python_literals("urgent")
    assert tool.loosened().types("note") == {"string", "null"}


async def test_tagged_arguments_accept_python_literals_and_only_listed_keys(rig, smollm, tmp_path):
    markers = FAMILIES["tags"][0] + "[THINK]"
    runner = await serve_scripted_model(
        rig, smollm, tmp_path, template(markers), [*TAGS, "[THINK]", "[/THINK]"]
    )
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    cases = {
        "a": ({"type": "boolean"}, "True", True),
        "b": ({"type": "boolean"}, "false", False),
        "c": ({"type": ["integer", "null"]}, "None", None),
        "d": (optional, "Oslo", "Oslo"),
        "e": (optional, "None", None),
        "f": ({"type": "string"}, "None", "None"),
    }

    def tools(**parameters):
        return [function("f", parameters, strict=True)]

    listed = tools(properties={key: schema for key, (schema, _, _) in cases.items()})
    tags = "".join(f"<parameter={k}>\n{text}\n</parameter>\n" for k, (_, text, _) in cases.items())
    script = f"[THINK]Hm.[/THINK]<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"
    wanted = {key: value for key, (_, _, value) in cases.items()}
    assert await complete(rig, runner, script, tools=listed) == (
        "Hm.",
        "",
        [("f", wanted)],
        "tool_calls",
    )
    with raises_masked():
        await complete(rig, runner, script.replace("True", "None"), tools=listed)
    for unlisted in {"anyOf": [WEATHER]}, {"required": ["a"]}, {"additionalProperties": optional}:
        with pytest.raises(openai.BadRequestError, match="one by one"):
            await rig.ask("Hi", 1, tools=tools(**unlisted))


async def test_the_grammar_budget_is_enforced_and_released_when_replies_end(
    rig, smollm, tmp_path, monkeypatch
):
    monkeypatch.setattr(grammar, "MAX_HELD_GRAMMAR_BYTES", 2 * grammar.LEAST_GRAMMAR_BYTES)
    runner = await serve_scripted_model(rig, smollm, tmp_path, template(""), [])
    runner.set_script("word " * 50)
    large = {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 17_000}}}
    with monkeypatch.context() as stalled:
        stalled.setattr(rig.engine, "_fill_pipeline", lambda: None)
        stream = await rig.ask("Hi", 1, tools=STRICT, stream=True)
        for options in {"tools": STRICT, "n": 2}, {"response_format": large}:
            body = {"messages": [{"role": "user", "content": "Hi"}], **options}
            async with rig.http.post("/v1/chat/completions", json=body) as response:
                assert response.status == 429 and "too many replies" in await response.text()
        free = await rig.ask("Hi", 1, tools=TOOLS, n=2, stream=True)
        assert free.response.status_code == 200
        await free.close()
    rig.engine._fill_pipeline()
    assert [chunk async for chunk in stream][-1].choices[0].finish_reason == "length"
    for _ in range(2):
        assert len((await rig.ask("Hi", 1, tools=STRICT, n=2)).choices) == 2


async def test_one_request_cannot_take_the_whole_grammar_budget(rig, smollm, tmp_path, monkeypatch):
    runner = await serve_scripted_model(rig, smollm, tmp_path, template(""), [])
    runner.set_script("word " * 50)
    large = {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 261_500}}}
    monkeypatch.setattr(rig.engine, "_fill_pipeline", lambda: None)
    repeated = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED] * 128}}
    described = [function("weather", WEATHER | {"title": "x" * 4000}, strict=True)]
    for options in {"response_format": large}, {"tools": described, "tool_choice": repeated}:
        stream = await rig.ask("Hi", 1, n=16, stream=True, **options)
        assert stream.response.status_code == 200

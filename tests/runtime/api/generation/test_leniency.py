"""What is ignored, honoured under another name, or refused."""

import asyncio
import logging

import openai
import pytest

from cake_runtime.api.generation.content import schema_format
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.request import NO_LIMIT
from cake_runtime.api.openai.request import translate_chat
from tests.runtime.api.agent_model import IGNORED, WEATHER, call
from tests.runtime.fakes import expected_text
from tests.runtime.rig import until

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
SCHEMA = {"type": "array"}


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("cake_runtime.api")]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_unknown_parameter_is_named_in_a_header_and_logged_once(rig, caplog, stream):
    await rig.serve({"a": "0-11"})
    unknown = {"mirostat": 1, "stream_options": {"x": 1}, "reasoning_effort": "high", "user": "u"}
    for _ in range(2):
        response = await rig.http.post(CHAT, json=HI | unknown | {"stream": stream})
        assert response.headers[IGNORED] == "mirostat, stream_options.x, reasoning_effort"
    assert sum("mirostat" in line for line in warnings(caplog)) == 1
    assert IGNORED not in (await rig.http.post(CHAT, json=HI | {"store": False})).headers


async def test_names_stay_text_in_the_header_and_are_bounded(rig):
    await rig.serve({"a": "0-11"})
    names = ["a\r\nSet-Cookie: é", *(f"{n}{'é' * 999}" for n in range(999))]
    response = await rig.http.post(CHAT, json=HI | dict.fromkeys(names, 1))
    header = response.headers[IGNORED]
    assert header.startswith("a%0D%0ASet-Cookie%3A%20%C3%A9, 0%C3") and len(header) < 4096


async def test_strict_refuses_all_that_would_be_ignored(rig):
    await rig.serve({"a": "0-11"}, strict=True)
    for path, body, param in [
        (CHAT, HI | {"temprature": 1}, "temprature"),
        (CHAT, HI | {"reasoning_effort": "low"}, "reasoning_effort"),
        (CHAT, HI | {"chat_template_kwargs": {"x": 1}}, "chat_template_kwargs"),
        ("/v1/completions", {"prompt": "a", "mirostat": 1}, "mirostat"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, "tools"),
        ("/tokenize", {"prompt": "a", "x": 1}, "x"),
    ]:
        error = (await (await rig.http.post(path, json=body)).json())["error"]
        assert (error["code"], error["param"]) == ("unsupported_parameter", param)
    for path in (CHAT, "/v1/messages", "/api/chat"):
        body = HI if path != "/api/chat" else {"messages": HI["messages"], "options": {"stop": "a"}}
        assert (await rig.http.post(path, json=body)).status == 200


@pytest.mark.parametrize(
    ("given", "field", "value"),
    [
        ({"repeat_penalty": 1.2}, "repetition_penalty", 1.2),
        ({"max_tokens": -1}, "max_tokens", NO_LIMIT),
        ({"max_tokens": None, "n_predict": 5}, "max_tokens", 5),
        ({"top_k": 40.0}, "top_k", 40),
        ({"logit_bias": []}, "logit_bias", {}),
        ({"functions": []}, "tools", []),
        ({"response_format": {"type": "text", "schema": None}}, "schema", None),
        ({"stop": ["", "a"]}, "stops", ["a"]),
        ({"think": False}, "think", False),
        ({"think": "low"}, "reasoning_effort", "low"),
        ({"enable_thinking": True}, "think", True),
        ({"thinking": {"type": "disabled"}}, "think", False),
        ({"reasoning": {"effort": "high"}}, "reasoning_effort", "high"),
        ({"tool_choice": "any"}, "tool_choice", "required"),
        ({"guided_json": SCHEMA}, "schema", SCHEMA),
        ({"json_schema": SCHEMA}, "schema", SCHEMA),
        ({"structured_outputs": {"json": SCHEMA}}, "schema", SCHEMA),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, "schema", SCHEMA),
        ({"messages": [{"role": "assistant", "prefix": True}]}, "continue_final_message", True),
    ],
)
def test_other_servers_names_are_honoured(given, field, value):
    translation = translate_chat(HI | given)
    assert (getattr(translation.params, field), translation.ignored) == (value, [])


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages"])
async def test_the_commonest_aliases_work_in_each_protocol(rig, model, path):
    aliases = {"repeat_penalty": 1.5, "think": True, "max_tokens": -1}
    assert (await rig.http.post(path, json=HI | {"input": "Hi"} | aliases)).status == 200
    chat = model.chats[-1]
    assert (chat.repetition_penalty, chat.think, chat.max_tokens) == (1.5, True, NO_LIMIT)


@pytest.mark.parametrize(
    ("own", "alias"),
    [
        ({"repetition_penalty": 1.3}, {"repeat_penalty": 1.2}),
        ({"reasoning_effort": "low"}, {"reasoning": {"effort": "high"}}),
        ({"think": True}, {"thinking": {"type": "disabled"}}),
        ({"response_format": schema_format(SCHEMA)}, {"guided_json": WEATHER}),
    ],
)
def test_an_alias_beside_the_own_name_is_reported(own, alias):
    both, alone = translate_chat(HI | alias | own), translate_chat(HI | own)
    assert (both.params, both.ignored) == (alone.params, list(alias))


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "reasoning": "Hm."},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_reasoning_among_an_assistants_parts_is_its_reasoning(part):
    turn = {"role": "assistant", "content": [part, {"type": "text", "text": "Yes."}]}
    [message] = translate_chat({"messages": [turn]}).params.messages
    assert (message.reasoning_content, [p.text for p in message.content]) == ("Hm.", ["Yes."])


async def test_what_would_make_the_answer_wrong_is_refused_in_plain_words(rig):
    await rig.serve({"a": "0-11"})
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}
    for given, words in [
        ({"modalities": ["text", "audio"]}, "writes only text"),
        ({"messages": [image]}, "reads only text; leave out the 'image_url' part"),
        ({"guided_regex": "a+"}, "send a JSON schema"),
        ({"structured_outputs": {"choice": ["a"]}}, "send a JSON schema"),
    ]:
        response = await rig.http.post(CHAT, json=HI | given)
        assert response.status == 400 and words in (await response.json())["error"]["message"]


async def test_no_limit_overrides_the_servers_default(rig):
    await rig.serve({"a": "0-11"}, defaults=RequestDefaults(sample_len=2))
    assert (await rig.ask("x" * 4090, -1)).usage.completion_tokens == 6


async def test_limits_are_above_what_continue_and_langchain_send(rig):
    await rig.serve({"a": "0-11"})
    prompts, stops = [f"p{n}" for n in range(20)], [f"<stop {n}>" for n in range(14)]
    reply = await rig.client.completions.create(model="m", prompt=prompts, stop=stops, max_tokens=3)
    assert [choice.text for choice in reply.choices] == [expected_text(p, 3) for p in prompts]


async def test_functions_from_before_tools_make_a_round_trip(rig, model):
    model.scripts = [call(city="Oslo"), "Sunny."]
    params = {"model": "m", "functions": [{"name": "weather", "parameters": WEATHER}]}
    create = rig.client.chat.completions.create
    [choice] = (await create(messages=HI["messages"], **params)).choices
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "weather")
    result = {"role": "function", "name": "weather", "content": "Sun"}
    await create(messages=[*HI["messages"], choice.message, result], **params)
    assert model.turns[1:] == [("assistant", "", ("weather", {"city": "Oslo"})), ("tool", "Sun")]


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/api/chat"])
async def test_a_stream_sends_nothing_before_its_first_token(rig, monkeypatch, path):
    await rig.serve({"a": "0-11"})
    fill_pipeline = rig.engine._fill_pipeline
    monkeypatch.setattr(rig.engine, "_fill_pipeline", lambda: None)
    response = await rig.http.post(path, json=HI | {"input": "Hi", "stream": True})
    await until(lambda: rig.engine.scheduler.waiting)
    await asyncio.sleep(0.05)
    assert response.content.read_nowait() == b""
    monkeypatch.undo()
    fill_pipeline()
    assert await response.content.readline()


async def test_a_refusal_is_logged_without_the_requests_text(rig, caplog):
    caplog.set_level(logging.INFO)
    await rig.serve({"a": "0-11"})
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="private"):
            await rig.client.chat.completions.create(
                model="m", messages=[{"role": "private", "content": "private"}]
            )
    expected = "POST '/v1/chat/completions' from 127.0.0.1 got 400 ('messages[0].role')"
    assert warnings(caplog) == [f"refusal {n}: {expected}" for n in (1, 2)]
    assert not any("private" in r.getMessage() for r in caplog.records if "cake" in r.name)

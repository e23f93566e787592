import json

import ollama
import pytest

from cake_runtime.api import sse
from cake_runtime.api.generation.request import NO_LIMIT
from tests.runtime.api.agent_model import IGNORED, call
from tests.runtime.fakes import SHAPE, expected_text

HI = [{"role": "user", "content": "Hi"}]


@pytest.fixture
async def client(rig, model):
    async with ollama.AsyncClient(rig.url) as client:
        yield client


def weather(city: str) -> str:
    """Gives the weather."""
    return f"{city}: sun"


async def test_the_ollama_client_finishes_a_streamed_tool_round_trip(model, client):
    model.scripts = [f"<think>Hm.</think>Looking.{call(city='Oslo')}{call(city='Rome')}"]
    params = {"model": "llama3:8b", "tools": [weather], "think": True}
    *chunks, last = [chunk async for chunk in await client.chat(messages=HI, stream=True, **params)]
    message = ollama.Message(
        role="assistant",
        content="".join(chunk.message.content for chunk in chunks),
        thinking="".join(chunk.message.thinking or "" for chunk in chunks),
        tool_calls=[c for chunk in chunks for c in chunk.message.tool_calls or []],
    )
    assert message == (await client.chat(messages=HI, **params)).message
    assert not any(chunk.done for chunk in chunks)
    assert (last.done, last.done_reason, last.model) == (True, "stop", "llama3:8b")
    assert (last.prompt_eval_count, last.eval_count) == (3, len(model.scripts[0]) + 1)
    assert last.total_duration == last.prompt_eval_duration + last.eval_duration > 0
    results = [
        {"role": "tool", "tool_name": "weather", "content": weather(**c.function.arguments)}
        for c in message.tool_calls
    ]
    model.scripts = ["Sunny."]
    stream = await client.chat(messages=[*HI, message, *results], stream=True, **params)
    assert "".join([chunk.message.content async for chunk in stream]) == "Sunny."
    calls = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
    assert model.turns[1:] == [
        ("assistant", "Looking.", "Hm.", *calls),
        ("tool", "Oslo: sun"),
        ("tool", "Rome: sun"),
    ]


async def test_a_request_streams_by_default_and_its_options_apply(rig, model):
    options = {"num_predict": 3, "repeat_penalty": 1.5, "seed": -1, "num_ctx": 99, "top_k": 7}
    body = {"messages": HI, "options": options, "keep_alive": "5m"}
    response = await rig.http.post("/api/chat", json=body)
    lines = [json.loads(line) async for line in response.content]
    assert response.content_type == "application/x-ndjson"
    assert response.headers[IGNORED] == "options.num_ctx, keep_alive"
    assert "".join(line["message"]["content"] for line in lines) == "Hel"
    assert lines[-1]["done_reason"] == "length"
    chat = model.chats[-1]
    assert (chat.repetition_penalty, chat.seed, chat.top_k) == (1.5, None, 7)
    await rig.http.post("/api/chat", json={"messages": HI, "options": {"num_predict": -1}})
    assert model.chats[-1].max_tokens == NO_LIMIT


async def test_generate_uses_the_chat_template_and_goes_on_from_its_context(model, client):
    first = await client.generate("m", "One?", system="Be brief.")
    assert first.response == "Hello." and all(0 <= word < 2**31 for word in first.context)
    await client.generate("m", "Two?", context=first.context)
    turns = [("system", "Be brief."), ("user", "One?"), ("assistant", "Hello."), ("user", "Two?")]
    assert model.turns == turns
    with pytest.raises(ollama.ResponseError, match="not from this server"):
        await client.generate("m", "Two?", context=[1, 2, 3])


async def test_raw_and_suffix_use_no_chat_template(rig):
    await rig.serve({"a": "0-11"})
    async with ollama.AsyncClient(rig.url) as client:
        raw = await client.generate("m", "abc", raw=True, options={"num_predict": 5})
        assert (raw.response, raw.context) == (expected_text("abc", 5), None)
        with pytest.raises(ollama.ResponseError, match="cannot fill in the middle"):
            await client.generate("m", "abc", suffix="z")


async def test_a_request_without_a_prompt_says_that_the_model_is_loaded(client):
    generated, chatted = await client.generate("m"), await client.chat("m")
    assert (generated.response, generated.done_reason) == ("", "load")
    assert (chatted.message.content, chatted.done_reason) == ("", "load")


async def test_the_model_is_listed_and_shown(rig, client):
    [listed], shown = (await client.list()).models, await client.show("any")
    assert (listed.model, listed.details.family) == ("tested", SHAPE.family) and listed.size > 0
    assert shown.capabilities == ["completion", "tools", "thinking"]
    assert shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"] == 4096
    assert [running.model for running in (await client.ps()).models] == ["tested"]
    version = (await (await rig.http.get("/api/version")).json())["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # Copilot's minimum.


@pytest.mark.parametrize("can_infill", [False, True])
async def test_the_template_tells_continue_whether_to_send_a_suffix(model, client, can_infill):
    model.can_infill = can_infill
    shown = await client.show("any")
    assert (".Suffix" in shown.template) == ("insert" in shown.capabilities) == can_infill


async def test_errors_are_plain_strings_but_not_on_cakes_routes(rig, client):
    for path, body, words in [
        ("/api/chat", {"messages": [HI[0] | {"images": ["AA"]}]}, "reads only text"),
        ("/api/chat", {"messages": HI, "options": {"top_p": 7}}, "options.top_p"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, "raw: true"),
        ("/api/generate", {"prompt": "a", "model": "m" * 2000}, "at `model`"),
        ("/api/embed", {"input": "a"}, "no embeddings"),
        ("/api/pull", {}, "no such route"),
    ]:
        assert words in (await (await rig.http.post(path, json=body)).json())["error"]
    response = await rig.http.post("/api/v1/chat/completions", json={})
    assert (await response.json())["error"]["param"] == "messages"


async def test_a_silent_stream_gets_empty_lines_and_a_broken_one_raises(rig, monkeypatch):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.01)
    await rig.serve({"a": "0-11"}, delay=0.2)
    async with ollama.AsyncClient(rig.url) as client:
        stream = await client.chat("m", HI, stream=True, options={"num_predict": 1})
        texts = [chunk.message.content async for chunk in stream]
        assert texts[0] == "" and "".join(texts) == expected_text("Hi", 1)
        rig.runners["a"].faults.append(MemoryError())
        with pytest.raises(ollama.ResponseError, match="out of memory"):
            [chunk async for chunk in await client.chat("m", HI, stream=True)]

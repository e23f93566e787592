import anthropic
import pytest

from cake_runtime.api import sse
from cake_runtime.api.anthropic.request import translate
from cake_runtime.api.generation.adapter import Generation
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.gateway.relay import RemoteReply
from tests.runtime.api.agent_model import IGNORED, WEATHER, AgentModel, call

TOOL = {"name": "weather", "input_schema": WEATHER}
HI = [{"role": "user", "content": "Hi"}]
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
async def connect(rig):
    """The strict client checks every response against its types."""

    async def connect(api_key="none"):
        client = anthropic.AsyncAnthropic(
            base_url=rig.url, api_key=api_key, max_retries=0, _strict_response_validation=True
        )
        return await rig.enter_async_context(client)

    return connect


async def both(client, **params):
    """Returns a message, after checking that its stream gives the same."""
    params = {"model": "any", "max_tokens": 500, "messages": HI} | params
    whole = await client.messages.create(**params)
    async with client.messages.stream(**params) as stream:
        streamed = await stream.get_final_message()
    varying = {"id": True, "usage": True, "content": {"__all__": {"id", "signature"}}}
    first, second = (m.model_dump(exclude=varying, exclude_none=True) for m in (whole, streamed))
    assert first == second and whole.usage.output_tokens == streamed.usage.output_tokens
    return streamed


async def test_the_anthropic_client_finishes_a_streamed_tool_round_trip(model, connect):
    client, params = await connect(), {"system": "Be brief.", "tools": [TOOL], "thinking": THINKING}
    model.scripts = [f"<think>Hm.</think>Looking.{call(city='Oslo')}{call(city='Rome')}"]
    first = await both(client, **params)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert first.stop_reason == "tool_use" and first.content[0].signature
    oslo, rome = ({"type": "tool_result", "tool_use_id": block.id} for block in first.content[2:])
    results = [
        oslo | {"content": [{"type": "text", "text": "Sun"}]},
        rome | {"content": "No such city", "is_error": True},
        {"type": "text", "text": "Well?"},
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    model.scripts = ["Sunny."]
    second = await both(client, messages=HI + turns, **params)
    assert (second.content[0].text, second.stop_reason) == ("Sunny.", "end_turn")
    calls = ("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})
    assert model.turns == [
        ("system", "Be brief."),
        ("user", "Hi"),
        ("assistant", "Looking.", "Hm.", *calls),
        ("tool", "Sun"),
        ("tool", "Error: No such city"),
        ("user", "Well?"),
    ]
    assert model.results_match_calls() and model.chats[-1].think is True


async def test_stop_sequences_and_the_limit_have_their_own_reasons(model, connect):
    client = await connect()
    stopped, cut = await both(client, stop_sequences=["x", "lo"]), await both(client, max_tokens=2)
    assert (stopped.content[0].text, stopped.stop_reason) == ("Hel", "stop_sequence")
    assert (stopped.stop_sequence, cut.stop_reason) == ("lo", "max_tokens")
    assert model.chats[-1].think is False


async def test_a_cut_call_is_an_object_that_keeps_its_text(model, connect):
    model.scripts = [call(city="Oslo")]
    cut = await both(await connect(), tools=[TOOL], max_tokens=model.scripts[0].index("lo"))
    assert (cut.stop_reason, cut.content[0].input) == (
        "max_tokens",
        {"invalid_arguments": '{"city": "Os'},
    )


async def test_a_limit_of_zero_only_fills_the_prefix_cache(model, connect):
    client, params = await connect(), {"model": "any", "messages": [HI[0] | {"content": "a" * 99}]}
    warmed = await both(client, max_tokens=0, **params)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    assert warmed.usage.cache_read_input_tokens > 0


async def test_a_summary_and_the_text_after_the_billing_line_reach_the_model(model, connect):
    text = "x-anthropic-billing-header: cch=1f3;\nBe brief."
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far."}]}
    for system in (text, [{"type": "text", "text": text}]):
        await both(await connect(), system=system, messages=[summary, *HI])
        assert model.turns[:2] == [("system", "Be brief."), ("assistant", "So far.")]


async def test_a_last_assistant_turn_is_continued(model, connect):
    await both(await connect(), messages=[*HI, {"role": "assistant", "content": "Well,"}])
    assert model.chats[-1].continue_final_message and model.turns[-1] == ("assistant", "Well,")


async def test_the_count_is_the_usage_with_its_cached_tokens_and_may_pass_the_context(
    model, connect
):
    client, params = await connect(), {"model": "any", "messages": [HI[0] | {"content": "a" * 99}]}
    usage = (await both(client, **params)).usage
    counted = await client.messages.count_tokens(**params)
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens == 100


async def test_what_claude_code_sends_is_accepted(rig, model):
    source = {"type": "text", "media_type": "text/plain", "data": "Body"}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    found = {"type": "tool_reference", "tool_name": "weather"}
    body = {
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: cch=1f3"},
            {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
        ],
        "messages": [
            {"role": "user", "content": [{"type": "document", "title": "Note", "source": source}]},
            {"role": "system", "content": [{"type": "text", "text": "It is noon."}]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [found, image]}]},
        ],
        "tools": [TOOL, {"type": "web_search_20250305", "name": "web_search"}],
        "max_tokens": 128_000,
        "metadata": {"user_id": "u"},
        "context_management": {"edits": []},
        "output_config": {"effort": "medium"},
    }
    response = await rig.http.post("/v1/messages?beta=true", json=body)
    assert set(response.headers[IGNORED].split(", ")) == {
        "context_management",
        "messages.redacted_thinking",
        "messages.image",
        "tools.web_search_20250305",
        "output_config.effort",
    }
    assert model.turns[:3] == [
        ("system", "Be brief."),
        ("user", "Note\nBody"),
        ("system", "It is noon."),
    ]
    assert model.turns[3][1].startswith("The tool weather is available.\n[The tool's image")


async def test_errors_have_anthropics_shape_and_the_key_its_header(rig, monkeypatch, connect):
    await AgentModel.serve(rig, monkeypatch, api_key="secret")
    client = await connect("secret")
    assert (await both(client)).content[0].text == "Hello."
    with pytest.raises(anthropic.AuthenticationError) as caught:
        await both(await connect("wrong"))
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["type"] == "authentication_error"
    image = {"type": "image", "source": {"type": "url", "url": "x"}}
    with pytest.raises(anthropic.BadRequestError, match=r"reads only text.*invalid_request_error"):
        await both(client, messages=[{"role": "user", "content": [image]}])


async def test_a_silent_stream_gets_pings_and_a_broken_one_raises(rig, monkeypatch, connect):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.01)
    await rig.serve({"a": "0-11"}, delay=0.2)
    body = {"model": "any", "messages": HI, "max_tokens": 1, "stream": True}
    assert (await (await rig.http.post("/v1/messages", json=body)).text()).startswith("event: ping")
    rig.runners["a"].faults.append(MemoryError())
    with pytest.raises(anthropic.APIStatusError, match="out of memory"):
        [event async for event in await (await connect()).messages.create(**body)]


async def test_the_model_is_listed(rig, model):
    async with anthropic.AsyncAnthropic(base_url=rig.url, api_key="none") as client:
        listed = [(m.id, m.display_name, m.type) async for m in client.models.list()]
    assert listed == [("tested", "tested", "model")]


def test_a_streams_first_event_does_not_depend_on_how_many_tokens_came_together():
    translation = translate({"messages": HI, "max_tokens": 9, "stream": True})

    def first_event(tokens):
        generation = Generation(translation.params, "m", [RemoteReply(0, 5, tokens)], id="same")
        return translation.writer(generation).push(ReplyUpdate(0, [], []))

    assert b"message_start" in first_event(1) == first_event(3)

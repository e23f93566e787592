import asyncio
import json
import threading

import openai
import pytest

from cake_runtime.api.bodies import MAX_BODY_BYTES
from cake_runtime.api.generation.request import CommonParameters
from cake_runtime.api.generation.sampling import sampling_of
from cake_runtime.api.text.tokenizer import GenerationConfig
from tests.runtime.fakes import FakeTokenizer, expected_text

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
TEXT = expected_text("hello", 60)


@pytest.fixture
async def api(rig):
    await rig.serve({"a": "0-11"})
    return rig


def body(**fields):
    return json.dumps({"messages": HELLO} | fields).encode()


async def test_a_short_chat_is_not_tokenised_behind_a_large_one(rig):
    begun, release = threading.Event(), threading.Event()

    class Slow(FakeTokenizer):
        def prompt(self, messages, *rest):
            if len(messages[0]["content"]) > 100:
                begun.set()
                release.wait(30)
            return super().prompt([{"content": "hello"}], *rest)

    await rig.serve({"a": "0-11"}, tokenizer=Slow())
    large = asyncio.create_task(rig.text("a" * 100_000, 7))
    await asyncio.to_thread(begun.wait)
    assert await rig.text("hello", 7) == TEXT[:7]
    assert rig.engine.busy() and not large.done()
    release.set()
    assert await large == TEXT[:7]


async def test_a_non_streamed_reply_has_exact_usage_and_a_finish_reason(api):
    reply = await api.ask("hello", 7)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        TEXT[:7],
        "length",
    )
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 7, 12)
    assert (reply.model, reply.object) == ("tested", "chat.completion")


async def test_a_stream_sends_role_content_finish_usage_and_done_in_order(api):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    response = await api.http.post(CHAT, data=body(max_completion_tokens=7, **options))
    assert response.content_type == "text/event-stream"
    *events, done, nothing = (await response.text()).split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    role, *content, finish = (chunk["choices"][0] for chunk in chunks)
    assert role["delta"]["role"] == "assistant"
    assert "".join(choice["delta"]["content"] for choice in content) == TEXT[:7]
    assert {choice["finish_reason"] for choice in (role, *content)} == {None}
    assert finish["finish_reason"] == "length"
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 7)
    assert {(chunk["id"], chunk["usage"]) for chunk in chunks} == {(usage["id"], None)}


async def test_a_stop_string_ends_the_reply_and_is_never_sent(api):
    stop = TEXT[30:36]
    cut = TEXT.index(stop)
    reply = await api.ask("hello", 60, stop=["zz", stop])
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        TEXT[:cut],
        "stop",
    )
    assert reply.usage.completion_tokens == cut + len(stop)
    assert await api.text("hello", 60, stop=stop) == TEXT[:cut]
    assert await api.text("hello", 9, stop=TEXT[7:9] + "z") == TEXT[:9]


async def test_an_end_token_stops_the_reply_and_counts_in_usage_but_adds_no_text(rig):
    tokenizer = FakeTokenizer()
    tokenizer.end_tokens = {ord(last := max("abc", key=TEXT.index))}
    await rig.serve({"a": "0-11"}, tokenizer=tokenizer)
    reply = await rig.ask("hello", 60)
    assert reply.choices[0].message.content == TEXT[: TEXT.index(last)]
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.completion_tokens == TEXT.index(last) + 1


async def test_without_a_limit_a_reply_runs_to_the_end_of_the_context(api):
    for max_tokens in (None, 10**30):
        reply = await api.ask("x" * 4090, max_tokens)
        assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")


async def test_no_op_parameters_content_parts_and_a_bom_are_accepted(api):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "hello"}]}]
    data = body(messages=parts, max_tokens=3, n=1, presence_penalty=0.0, stop=None, user="u")
    reply = await (await api.http.post(CHAT, data=b"\xef\xbb\xbf" + data)).json()
    assert reply["choices"][0]["message"]["content"] == TEXT[:3]


async def test_the_model_is_listed(api):
    assert [model.id async for model in api.client.models.list()] == ["tested"]


async def test_bad_requests_get_openais_error_shape_with_the_parameter(api):
    nested = json.loads("[" * 40 + "]" * 40)
    for data, param, words in [
        (b"{", None, "JSON object"),
        (b"[]", None, "JSON object"),
        (b'{"a": "\xff"}', None, "UTF-8"),
        (b"{}", "messages", "missing"),
        (body(messages=[]), "messages", "length >= 1"),
        (body(messages=HELLO * 4097), "messages", "length <= 4096"),
        (body(messages=[{"role": "robot", "content": ""}]), "messages[0].role", "robot"),
        (body(temperature=2.5), "temperature", "<= 2"),
        (body(max_tokens=0), "max_tokens", ">= 1"),
        (body(stop=["a"] * 65), "stop", "length <= 64"),
        (body(audio={"voice": "x"}), "audio", "writes only text"),
        (body(metadata=nested), None, "nested deeper"),
        (b'{"a":' + b"[" * 100_000, None, "nested deeper"),
    ]:
        response = await api.http.post(CHAT, data=data)
        error = (await response.json())["error"]
        assert (response.status, error["type"]) == (400, "invalid_request_error")
        assert error["param"] == param and words in error["message"], error


async def test_http_errors_get_openais_error_shape(api):
    async def huge():
        yield bytes(MAX_BODY_BYTES + 1)

    for method, path, data, status, words in [
        ("GET", "/chat/completions", None, 404, CHAT),
        ("GET", CHAT, None, 405, "POST"),
        ("POST", CHAT, b"[]," * 200_000, 413, "brackets and commas"),
        ("POST", CHAT, huge(), 413, "8 MiB"),
    ]:
        response = await api.http.request(method, path, data=data)
        assert response.status == status
        assert words in (await response.json())["error"]["message"]


async def test_a_request_before_the_pipeline_is_ready_gets_503_with_retry_after(rig):
    await rig.start_worker("a")
    await rig.stop_worker("a")
    rig.write_split({"a": "0-11"})
    await rig.start_master()
    with pytest.raises(openai.InternalServerError, match="not ready: waiting for a") as caught:
        await rig.ask("hello", 1)
    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "2")


def test_sampling_values_come_from_the_request_then_the_model_then_the_defaults():
    model = GenerationConfig(temperature=0.6, top_p=0.9)
    sampling = sampling_of(CommonParameters(top_p=0.5, seed=-1), model)
    assert (sampling.temperature, sampling.top_p, sampling.top_k) == (0.6, 0.5, 0)
    assert sampling.seed == 2**63 - 1
    assert sampling_of(CommonParameters(temperature=0), model) is None

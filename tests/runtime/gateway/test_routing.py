"""Which master a request reaches, and how it waits when there is none."""

import asyncio
import io
import itertools
import json
import socket
import tracemalloc
from functools import partial

import anthropic
import ollama
import openai
import pytest
from msgspec.structs import replace

from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.api import bodies
from cake_runtime.api.byte_cache import ByteCache
from cake_runtime.api.generation.request import ChatMessage, ChatRequest
from cake_runtime.api.openai.request import translate_chat
from cake_runtime.gateway import affinity, balancer, registry
from tests.runtime.api.bodies_by_route import BODIES
from tests.runtime.fakes import expected_text
from tests.runtime.gateway.fleet import table_of, until_generated
from tests.runtime.rig import until

HI = [{"role": "user", "content": "hi"}]
SIMPLE = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 2},
    "/v1/completions": {"prompt": "hi", "max_tokens": 2},
    "/v1/responses": {"input": "hi", "max_output_tokens": 2},
    "/v1/messages": {"messages": HI, "max_tokens": 2},
    "/api/chat": {"messages": HI, "stream": False, "options": {"num_predict": 2}},
    "/api/generate": {"prompt": "hi", "stream": False, "options": {"num_predict": 2}},
    "/v1/messages/count_tokens": {"messages": HI},
    "/v1/responses/input_tokens": {"input": "hi"},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [97]},
    "/api/show": {},
}
ASLEEP = RoutingTable((ModelEntry("tested", asleep=True, message="it waits for big's GPUs"),))


async def test_every_protocol_is_routed_by_its_model(fleet):
    masters = {name: await fleet.master(name=name) for name in ("org/one", "two")}
    gateway = await fleet.gateway(*masters.values())
    assert set(BODIES) <= set(SIMPLE)
    for path, body in SIMPLE.items():
        for name, master in masters.items():
            master.requests.clear()
            assert (await gateway.post(path, body | {"model": name}))[0] == 200
            assert master.requests
        status, refusal = await gateway.post(path, body | {"model": "three"})
        assert status == 404 and "no model 'three'; use one from" in str(refusal["error"])
    assert (await gateway.chat(["two"]))[0] == 400
    assert "names no model" in (await gateway.chat(None))[1]["error"]["message"]


async def test_the_gateway_has_the_masters_routes(fleet):
    gateway = await fleet.gateway(master := await fleet.master())

    def routes(app):
        found = {(route.method, route.resource.canonical) for route in app.router.routes()}
        return {route for route in found if not route[1].startswith("/relay/")}

    assert routes(master.rig.app) <= routes(gateway.gateway.app)


async def test_each_client_lists_the_models_without_waking_them(fleet):
    master = await fleet.master()
    entries = (
        ModelEntry("small", ("org/Small",), (BackendEntry(master.url),)),
        ModelEntry("spare", ("org/Small",), asleep=True, context=99),
    )
    gateway = await fleet.gateway(table=RoutingTable(entries))
    listed = {m.id: m.max_model_len async for m in gateway.client.models.list()}
    context = master.rig.pipeline.context
    assert listed == {"small": context, "spare": 99, "org/Small": context}
    assert (await gateway.client.models.retrieve("org/Small")).id == "org/Small"
    async with anthropic.AsyncAnthropic(base_url=gateway.url, api_key="none") as client:
        assert [m.display_name async for m in client.models.list()] == [*listed]
    async with ollama.AsyncClient(gateway.url) as client:
        assert [m.model for m in (await client.list()).models] == ["small", "spare"]
        assert [m.model for m in (await client.ps()).models] == ["small"]
        assert (await client.generate("small:latest")).done_reason == "load"
    assert (await gateway.chat("org/Small"))[0] == 200
    assert gateway.model("spare").idle_seconds is None


async def test_a_model_that_is_asleep_is_shown_as_it_last_was(fleet):
    gateway = await fleet.gateway(table=table_of(tested=[await fleet.master()]))
    shown = await gateway.post("/api/show", {"model": "tested"})
    gateway.gateway.registry.update(ASLEEP)
    assert await gateway.post("/api/show", {"model": "tested"}) == shown
    status = await (await gateway.http.get("/status?model=tested")).json()
    assert (status["reason"], status["message"]) == ("Asleep", "it waits for big's GPUs")


async def test_a_request_is_demand_until_its_model_has_woken(fleet):
    gateway = await fleet.gateway(table=ASLEEP)
    assert (await gateway.chat("tested", temperature=9))[0] == 400
    assert gateway.model().idle_seconds is None, "a bad request would have woken the model"
    reply = asyncio.create_task(gateway.text("hello", 9))
    await until(lambda: gateway.model().waiting)
    (model,) = (await (await gateway.http.get("/status")).json())["models"]
    assert (model["state"], model["open"], model["idleSeconds"]) == ("asleep", 1, 0)
    gateway.gateway.registry.update(table_of(tested=[await fleet.master()]))
    assert await reply == expected_text("hello", 9)
    await until(lambda: gateway.model().idle_seconds)


async def test_a_client_that_leaves_is_no_longer_demand_and_frees_its_master(fleet):
    gateway = await fleet.gateway(table=ASLEEP)
    waiting = asyncio.create_task(gateway.text("hello", 9))
    await until(lambda: gateway.model().waiting)
    waiting.cancel()
    await until(lambda: not (gateway.model().waiting or gateway.model().open))
    gateway.gateway.registry.update(table_of(tested=[master := await fleet.master(0.05)]))
    for call in gateway.text, gateway.ask:
        running = asyncio.create_task(call("hello", 4000))
        await until_generated([master], 8)
        running.cancel()
        await until(lambda: master.rig.all_blocks_free() and not gateway.model().open, 20)


async def test_waiting_has_limits_of_time_and_of_number_for_each_model(fleet):
    table = RoutingTable((*ASLEEP.models, ModelEntry("other")))
    gateway = await fleet.gateway(table=table, wait_seconds=1.5, max_queue=2)
    names = ["tested"] * 3 + ["other"]
    answers = await asyncio.gather(*map(gateway.chat, names))
    assert sorted((status, body["error"]["message"]) for status, body in answers) == [
        (429, "2 requests are waiting for tested; try again soon"),
        (503, "other is not ready after 1.5 s: no master answers"),
        *[(503, "tested is not ready after 1.5 s: it waits for big's GPUs")] * 2,
    ]


async def test_waiting_ends_when_the_model_fails_or_goes_or_the_gateway_stops(fleet):
    gateway = await fleet.gateway(table=ASLEEP)
    update = gateway.gateway.registry.update
    failed = RoutingTable((ModelEntry("tested", message="no such repository", failed=True),))
    for end, status, words in [
        (lambda: update(failed), 503, "no such repository"),
        (lambda: update(RoutingTable()), 404, "no longer served"),
        (gateway.gateway.close, 503, "was shut down"),
    ]:
        update(ASLEEP)
        answer = asyncio.create_task(gateway.chat("tested"))
        await until(lambda: gateway.model().waiting)
        end()
        assert (await answer)[0] == status and words in (await answer)[1]["error"]["message"]


async def test_a_gateway_that_stops_ends_its_streams_with_an_error(fleet):
    gateway = await fleet.gateway(master := await fleet.master(0.05))
    reply = asyncio.create_task(gateway.text("hello", 4000))
    await until_generated([master], 8)
    gateway.gateway.close()
    with pytest.raises(openai.APIError, match="the gateway was shut down"):
        await reply


async def test_a_gateway_may_start_before_its_masters(fleet, monkeypatch):
    first, second, never = [await fleet.master(name=name) for name in ("first", "second", "never")]
    for master in first, second, never:
        master.kill()
    gateway = await fleet.gateway(first, second, never)
    assert (await gateway.http.get("/ready")).status == 503
    answers = [asyncio.create_task(gateway.chat(name)) for name in ("first", "second")]
    first.revive()
    assert (await answers[0])[1]["model"] == "first"
    assert (await gateway.http.get("/ready")).status == 200
    second.revive()
    assert (await answers[1])[1]["model"] == "second"
    monkeypatch.setattr(registry, "DISCOVERY_SECONDS", 0.1)
    gateway = await fleet.gateway(first, never)
    assert (await gateway.chat("any name"))[1]["model"] == "first"


async def test_a_standby_serves_only_while_no_other_can_and_a_stranger_never(fleet):
    own, standby, stranger = [await fleet.master() for _ in range(3)]
    backends = (
        BackendEntry(own.url, socket.gethostname()),
        BackendEntry(standby.url, standby=True),
        BackendEntry(stranger.url, "the pod that had this address"),
    )
    gateway = await fleet.gateway(table=RoutingTable((ModelEntry("tested", (), backends),)))
    await asyncio.gather(*(gateway.text(f"p{n}", 5) for n in range(12)))
    assert own.requests and not standby.requests
    own.kill()
    await asyncio.gather(*(gateway.text(f"p{n}", 5) for n in range(12)))
    assert standby.requests and not stranger.requests


async def test_a_stream_stays_with_a_master_that_has_left_the_table(fleet):
    leaving, new = await fleet.master(0.004), await fleet.master()
    gateway = await fleet.gateway(table=table_of(tested=[leaving]))
    reply = asyncio.create_task(gateway.text("hello", 150))
    await until_generated([leaving], 10)
    gateway.gateway.registry.update(table_of(tested=[new]))
    assert await reply == expected_text("hello", 150)
    assert not new.requests


async def test_a_full_queue_sends_a_request_to_another_replica_or_back_to_its_client(fleet):
    masters = [await fleet.master(max_queue=1), await fleet.master(max_queue=1)]
    gateway = await fleet.gateway(*masters)
    for full in masters:
        with full.rig.engine.place_in_queue():
            assert (await gateway.chat("tested"))[0] == 200
    with masters[0].rig.engine.place_in_queue(), masters[1].rig.engine.place_in_queue():
        status, body = await gateway.chat("tested")
    assert (status, body["error"]["code"]) == (429, "queue_full")


async def test_later_turns_hit_the_prefix_cache_at_either_gateway(fleet):
    masters = [await fleet.master(), await fleet.master()]
    gateways = await fleet.peered_gateways(*masters)

    async def converse(number):
        messages = [{"role": "system", "content": "s" * 64}]
        for turn in range(4):
            messages.append({"role": "user", "content": f"{number} {turn} " * 20})
            _, reply = await gateways[turn % 2].chat("tested", messages=messages)
            yield reply["usage"]
            messages.append(reply["choices"][0]["message"])

    for number in range(24):
        usages = [usage async for usage in converse(number)]
        for earlier, later in itertools.pairwise(usages):
            assert later["prompt_tokens_details"]["cached_tokens"] > earlier["prompt_tokens"] - 16
    assert all(master.requests for master in masters)


def test_a_conversation_leaves_only_a_replica_that_is_much_busier():
    def choices(loads, *cached):
        return {balancer.choose(loads, str(key), cached, balancer.MAX_SLACK) for key in range(20)}

    assert choices({"a": 4, "b": 0}, "a") == choices({"a": 24, "b": 10}, "a") == {"a"}
    assert choices({"a": 5, "b": 0}, "a") == choices({"a": 25, "b": 10}, "a") == {"b"}
    assert choices({"a": 2, "b": 0}, "gone") == {"b"}
    assert choices({"a": 1, "b": 0}) == {"a", "b"}


@pytest.mark.parametrize(("system_bytes", "at_first"), [(20, 2), (300, 2), (5000, 5)])
def test_conversations_with_one_system_prompt_still_spread(system_bytes, at_first):
    cache, loads = ByteCache(), {"a": 0, "b": 0}
    cache.share = cache.write

    def choose(number):
        turns = [ChatMessage("system", "s" * system_bytes), ChatMessage("user", str(number))]
        return affinity.choose(cache, balancer.prefixes("m", ChatRequest(messages=turns)), loads)

    first = []
    for number in range(20):
        first.append(choose(number))
        loads[first[-1]] += 1
    assert len(set(first[: at_first + 1])) == 2 and abs(loads["a"] - loads["b"]) <= 2
    assert [choose(number) for number in range(20)] == first


async def test_a_body_has_the_masters_limits(fleet, monkeypatch):
    gateway = await fleet.gateway(table=ASLEEP)
    assert (await gateway.chat("tested", user="x" * bodies.MAX_BODY_BYTES))[0] == 413
    assert (await gateway.http.post("/v1/messages", data=b"[" * 99)).status == 400
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 150_000)
    waiting = asyncio.create_task(gateway.chat("tested", user="x" * 100_000))
    await until(lambda: gateway.model().waiting)
    assert (await gateway.chat("tested", user="x" * 100_000))[0] == 429
    waiting.cancel()


@pytest.mark.parametrize("role", ["system", "user", None])
async def test_questions_on_one_document_go_where_it_is_cached(fleet, role):
    gateways = await fleet.peered_gateways(*[await fleet.master() for _ in range(3)])
    document = "a long document " * 70

    async def cached_tokens(gateway, question):
        if role == "system":
            turns = [{"role": role, "content": document}, {"role": "user", "content": question}]
        else:
            turns = [{"role": "user", "content": document + question}]
        path, body = "/v1/chat/completions", {"messages": turns}
        if not role:
            path, body = "/v1/completions", {"prompt": document + question}
        _, reply = await gateway.post(path, body | {"max_tokens": 2})
        await until(lambda: not any(each.gateway.affinity._pushes for each in gateways))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    counts = [await cached_tokens(gateways[n % 2], f"question {n}") for n in range(10)]
    assert min(counts[1:]) > 1000


async def test_a_known_name_waits_for_no_other_backend(fleet):
    (never := await fleet.master()).kill()
    gateway = await fleet.gateway(await fleet.master(), never)
    assert (await asyncio.wait_for(gateway.chat("tested:latest"), 10))[0] == 200


async def test_only_ollamas_show_takes_a_name_for_the_model(fleet):
    gateway = await fleet.gateway(table=table_of(tested=[await fleet.master()], other=[]))
    assert (await gateway.post("/api/show", {"name": "tested"}))[0] == 200
    assert (await gateway.chat(None, name="tested"))[0] == 404


async def test_images_go_to_a_master_that_takes_them_and_tell_openings_apart(fleet, monkeypatch):
    def chat(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        return {"messages": [{"role": "user", "content": [image]}]}

    blind, seeing = await fleet.master(), await fleet.master()
    status = seeing.rig.pipeline.status
    monkeypatch.setattr(seeing.rig.pipeline, "status", lambda: replace(status(), images=True))
    backends = BackendEntry(blind.url), BackendEntry(seeing.url, standby=True)
    gateway = await fleet.gateway(table=RoutingTable((ModelEntry("tested", (), backends),)))
    await gateway.chat("tested", **chat("A" * (bodies.MAX_BODY_BYTES + 4)))
    assert seeing.requests and not blind.requests
    first, second = (balancer.prefixes("m", translate_chat(chat(d)).params) for d in ("AA", "BB"))
    assert first[0] != second[0]


def screenshot(size):
    image = {"type": "image_url", "image_url": {"url": "data:;base64," + "A" * size}}
    return [
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look"}}]},
        {"role": "tool", "tool_call_id": "a", "content": [image]},
    ]


async def test_a_gateway_of_text_models_reads_no_body_of_images(fleet):
    gateway = await fleet.gateway(table=ASLEEP)
    reply = gateway.chat("tested", messages=screenshot(bodies.MAX_BODY_BYTES))
    assert (await asyncio.wait_for(reply, 10))[0] == 413


async def test_an_older_master_gets_a_note_for_a_tools_image(fleet, monkeypatch):
    status = (master := await fleet.master()).rig.pipeline.status
    older = partial(replace, feature_level=FeatureLevel.ADAPTERS - 1)
    monkeypatch.setattr(master.rig.pipeline, "status", lambda: older(status()))
    gateway = await fleet.gateway(master)
    assert (await gateway.chat("tested", messages=screenshot(4)))[0] == 200
    assert b"is left out" in (sent := b"".join(master.requests)) and b"base64" not in sent


async def test_the_budget_counts_every_copy_of_an_image(fleet, monkeypatch):
    size = 3 << 20
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 11 * size // 2)
    gateway = await fleet.gateway(table=table_of(tested=[]))
    body = json.dumps({"messages": screenshot(size), "max_tokens": 200, "stream": True}).encode()
    post = partial(gateway.http.post, "/v1/chat/completions")
    waiting = asyncio.ensure_future(post(data=io.BytesIO(body)))
    await until(lambda: gateway.model().waiting)
    assert (await asyncio.wait_for(post(data=io.BytesIO(body)), 10)).status == 429

    gateway.gateway.registry.update(table_of(tested=[await fleet.master(0.05)]))
    async with await waiting:
        tracemalloc.start()
        async with await post(data=io.BytesIO(body)) as response:
            await response.content.readany()
            snapshot = tracemalloc.take_snapshot()
            tracemalloc.stop()
    # The master is in this process too, and keeps none for a model that reads only text.
    assert (response.status, sum(trace.size >= size for trace in snapshot.traces)) == (200, 1)

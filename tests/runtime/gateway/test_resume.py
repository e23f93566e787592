"""Replies that lose their master, with the fake model."""

import asyncio
import itertools
import json

import openai
import pytest

from cake_planner.model.memory import workload
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.gateway import backend, crash_record
from tests.runtime.api.agent_model import WEATHER, AgentModel, call
from tests.runtime.fakes import SHAPE, FakeTokenizer, expected_text
from tests.runtime.gateway.fleet import restart, table_of, until_generated
from tests.runtime.gateway.outputs import output_of
from tests.runtime.rig import until

DELAY = 0.004


@pytest.mark.parametrize("stream", [True, False])
async def test_a_reply_goes_on_at_another_replica(fleet, stream):
    masters = [await fleet.master(DELAY), await fleet.master(DELAY)]
    gateway = await fleet.gateway(*masters)
    reply = asyncio.create_task(gateway.text("hello", 120) if stream else gateway.ask("hello", 120))
    (lost := await until_generated(masters, 40)).kill()
    text = await reply if stream else (await reply).choices[0].message.content
    assert text == expected_text("hello", 120)
    (other,) = set(masters) - {lost}
    assert b'"tokens":"' in b"".join(other.requests), "the reply was generated again"
    await until(lost.rig.all_blocks_free)


async def test_a_reply_waits_for_its_only_master_to_be_replaced_with_another_context(fleet):
    gateway = await fleet.gateway(master := await fleet.master(DELAY))
    replies = [asyncio.create_task(gateway.text(f"prompt {n}", 150)) for n in range(8)]
    (await until_generated([master], 30)).kill()
    late = asyncio.create_task(gateway.text("late", 5))
    await until(lambda: gateway.model().waiting == 9)
    assert gateway.model().resuming == 8
    await restart(master, load=workload(SHAPE, context=300))
    assert await asyncio.gather(*replies) == [expected_text(f"prompt {n}", 150) for n in range(8)]
    assert await late == expected_text("late", 5)
    await until(lambda: not gateway.model().open)
    assert gateway.model().resuming == gateway.model().waiting == 0


async def test_a_master_that_ends_its_drain_hands_its_replies_over(fleet):
    masters = [await fleet.master(DELAY), await fleet.master(DELAY)]
    gateway = await fleet.gateway(*masters)
    reply = asyncio.create_task(gateway.text("hello", 120))
    leaving = (await until_generated(masters, 40)).rig
    leaving.pipeline.draining = True
    leaving.engine.abort("the server was shut down")
    assert await reply == expected_text("hello", 120)
    assert not any(b"isolation" in request for m in masters for request in m.requests)


async def test_a_frozen_master_loses_its_replies(fleet, monkeypatch):
    monkeypatch.setattr(backend, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(backend, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(backend, "_POLL_TIMEOUT_SECONDS", 0.3)
    masters = [await fleet.master(DELAY), await fleet.master(DELAY)]
    gateway = await fleet.gateway(*masters)
    reply = asyncio.create_task(gateway.text("hello", 120))
    (await until_generated(masters, 40)).flowing.clear()
    # Some of these reach the frozen master, and never get its headers.
    others = [asyncio.create_task(gateway.text(f"other {n}", 9)) for n in range(6)]
    assert await reply == expected_text("hello", 120)
    assert await asyncio.gather(*others) == [expected_text(f"other {n}", 9) for n in range(6)]


class OtherTokenizer(FakeTokenizer):
    digest = "EBCDIC"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokenizer": OtherTokenizer()}, "its tokenizer"),
        ({"load": workload(SHAPE, dtype="float16")}, "its dtype"),
        ({"load": workload(SHAPE, quantization="int8")}, "its quantization"),
        ({"load": workload(SHAPE, kv_cache_dtype="int8")}, "its KV cache dtype"),
        ({"load": workload(SHAPE, context=16)}, "context has no room"),
        ({"name": "another"}, "no longer served"),
    ],
)
async def test_a_reply_ends_with_an_error_where_it_could_not_be_the_same(fleet, change, cause):
    gateway = await fleet.gateway(master := await fleet.master(DELAY))
    reply = asyncio.create_task(gateway.text("hello", 200))
    (await until_generated([master], 40)).kill()
    await restart(master, **change)
    with pytest.raises(openai.APIError, match=cause):
        await reply
    assert await gateway.text("new", 3) == expected_text("new", 3)


async def test_a_reply_prefers_an_equal_replica_to_failing(fleet):
    first, unlike = await fleet.master(DELAY), await fleet.master(tokenizer=OtherTokenizer())
    equal = await fleet.master()
    unlike.kill(), equal.kill()
    gateway = await fleet.gateway(table=table_of(tested=[first, unlike, equal]))
    reply = asyncio.create_task(gateway.text("hello", 1500))
    await until_generated([first], 10)
    unlike.revive(), equal.revive()
    await until(lambda: gateway.model().ready_backends == 3)
    assert not reply.done()
    first.kill()
    assert await reply == expected_text("hello", 1500)
    assert equal.requests and not unlike.requests


async def test_a_request_that_crashes_two_masters_fails_alone_across_gateways(fleet):
    master = await fleet.master(DELAY)
    gateways = [await fleet.gateway(master), await fleet.gateway(master)]
    master.poison = b"hemlock"
    others = [asyncio.create_task(gateways[n % 2].text(f"p{n}", 300)) for n in range(8)]
    await until(lambda: len(master.rig.engine.scheduler.running) == 8)
    poisoned = asyncio.create_task(gateways[0].ask("hemlock", 5))
    for deaths in (1, 2):
        await until(lambda deaths=deaths: master.deaths == deaths)
        await restart(master)
    with pytest.raises(openai.InternalServerError, match="two masters stopped") as failure:
        await poisoned
    assert failure.value.response.headers["X-Should-Retry"] == "false"
    assert await asyncio.gather(*others) == [expected_text(f"p{n}", 300) for n in range(8)]
    assert master.deaths == 2


async def test_a_reply_outlives_any_number_of_masters_while_it_gets_further(fleet):
    gateway = await fleet.gateway(master := await fleet.master(DELAY))
    reply = asyncio.create_task(gateway.text("hello", 400))
    for length in range(30, 180, 30):
        await until_generated([master], length)
        await until(lambda: not gateway.model().resuming)
        master.kill()
        await restart(master)
    assert await reply == expected_text("hello", 400)


async def test_a_client_that_holds_the_isolation_lock_only_delays_a_resume(fleet, monkeypatch):
    monkeypatch.setattr(crash_record, "ISOLATION_SECONDS", 0.2)
    masters = [await fleet.master(DELAY), await fleet.master(DELAY)]
    gateway = await fleet.gateway(*masters)
    held = [await master.rig.http.post("/relay/v1/isolation?seconds=99") for master in masters]
    reply = asyncio.create_task(gateway.text("hello", 120))
    (await until_generated(masters, 40)).kill()
    assert await reply == expected_text("hello", 120)
    assert [response.status for response in held] == [200, 200]


async def test_a_connection_that_always_breaks_ends_the_request(fleet):
    gateway = await fleet.gateway(master := await fleet.master())
    master.cuts = itertools.repeat(10)
    status, body = await gateway.chat("tested")
    assert (status, body["error"]["code"]) == (502, "master_lost")
    assert master.cut_count == crash_record.MAX_BREAKS


SCRIPT = f"<think>\nOslo, then Bern.\n</think>\nI will look. {call(city='Oslo')}{call(city='Bern')}"
FUNCTION = {"name": "weather", "parameters": WEATHER}
ASKED = [{"role": "user", "content": "Weather?"}]
AGENT_BODIES = {
    "/v1/chat/completions": {
        "messages": ASKED,
        "tools": [{"type": "function", "function": FUNCTION}],
        "n": 2,
        "stream_options": {"include_usage": True},
    },
    "/v1/responses": {"input": ASKED, "tools": [{"type": "function", **FUNCTION}]},
    "/v1/messages": {
        "messages": ASKED,
        "tools": [{"name": "weather", "input_schema": WEATHER}],
        "max_tokens": 999,
    },
    "/api/chat": {"messages": ASKED, "tools": [{"type": "function", "function": FUNCTION}]},
}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", AGENT_BODIES)
async def test_reasoning_and_calls_resume_in_every_protocol(fleet, monkeypatch, path, stream):
    model = await AgentModel.serve(rig := await fleet.rig(), monkeypatch, delay=0.001)
    model.scripts = [SCRIPT]
    gateway = await fleet.gateway(master := await fleet.link(rig))
    body = AGENT_BODIES[path] | {"stream": stream}
    undisturbed = await output_of(rig.http, path, body)
    assert all(word in json.dumps(undisturbed) for word in ("then Bern", "I will look", "weather"))
    master.cuts = itertools.cycle([520, 700, 1100, 610])
    assert await output_of(gateway.http, path, body) == undisturbed
    assert master.cut_count >= 3


@pytest.mark.parametrize(
    "change",
    [
        {"defaults": RequestDefaults()},
        {"defaults": RequestDefaults(system_prompt="other ", sample_len=30, repeat_penalty=2)},
        {"strict": True},
    ],
)
async def test_a_reply_keeps_the_flags_of_the_master_that_began_it(fleet, change):
    defaults = RequestDefaults(system_prompt="first ", sample_len=150)
    gateway = await fleet.gateway(master := await fleet.master(DELAY, defaults=defaults))
    reply = asyncio.create_task(gateway.text("hello", None, extra_body={"unheard_of": 1}))
    (await until_generated([master], 50)).kill()
    await restart(master, **change)
    assert await reply == expected_text("first hello", 150)


async def test_a_suspect_is_not_blamed_while_another_runs_beside_it(fleet, monkeypatch):
    """The first suspect's replay takes longer than the second will wait."""
    master = await fleet.master(DELAY)
    gateway, impatient = (
        await fleet.gateway(master),
        await fleet.gateway(link := await fleet.link(master.rig)),
    )
    innocent = asyncio.create_task(gateway.text("hello", 200))
    poisoned = asyncio.create_task(impatient.text("hemlock", 200))
    await until(lambda: len(master.rig.engine.scheduler.running) == 2)
    await until_generated([master], 20)
    master.kill(), link.kill()
    await until(lambda: gateway.model().waiting and impatient.model().waiting)
    master.rig.engine.scheduler.next_batch = lambda: None
    await until(lambda: not master.rig.engine.busy())
    master.revive()
    await until(master.rig.engine.busy)
    monkeypatch.setattr(crash_record, "ISOLATION_SECONDS", 0.1)
    link.poison = b"hemlock"
    link.revive()
    await until(lambda: link.dead)
    master.kill()
    await until(lambda: innocent.done() or gateway.model().waiting)
    await restart(master)
    assert await innocent == expected_text("hello", 200)
    poisoned.cancel()


async def test_a_resumed_reply_counts_once_in_its_masters_load(fleet):
    gateway = await fleet.gateway(master := await fleet.master(DELAY))
    reply = asyncio.create_task(gateway.text("hello", 4000))
    (await until_generated([master], 20)).kill()
    await restart(master)
    await until_generated([master], 60)
    (only,) = gateway.gateway.registry.models["tested"].backends
    await until(lambda: only.load == 1, 5)
    reply.cancel()


async def test_the_wait_for_a_waking_model_does_not_shorten_a_later_one(fleet):
    master = await fleet.master()
    master.rig.engine.scheduler.next_batch = lambda: None
    gateway = await fleet.gateway(table=table_of(tested=[]), wait_seconds=2)
    reply = asyncio.create_task(gateway.text("hello", 9))
    await until(lambda: gateway.model().waiting)
    gateway.gateway.registry.update(table_of(tested=[master]))
    await until(lambda: master.rig.engine.scheduler.waiting)
    await asyncio.sleep(2)
    master.rig.pipeline.draining = True
    master.rig.engine.abort("the server was shut down")
    await until(lambda: reply.done() or gateway.model().waiting)
    await restart(master)
    assert await reply == expected_text("hello", 9)


@pytest.mark.parametrize("seconds", ["", "x", "nan", "-1", "1e9"])
async def test_a_suspects_wait_must_be_a_short_time(fleet, seconds):
    rig = (await fleet.master()).rig
    assert (await rig.http.post(f"/relay/v1/isolation?seconds={seconds}")).status == 400

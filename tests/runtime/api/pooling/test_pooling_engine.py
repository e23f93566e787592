"""Faults, limits and telemetry of a pooling master, with real workers on real sockets."""

import asyncio

import pytest

from cake_runtime.master import crash_tracker, pooling_engine
from cake_runtime.telemetry.worker import WorkerTelemetry
from cake_telemetry.sdk import Telemetry
from cake_telemetry.settings import TelemetrySettings
from tests.runtime.api.pooling.pooling_rig import GatedRunner, assert_close, hold
from tests.runtime.rig import until
from tests.runtime.telemetry.test_metrics import scrape
from tests.runtime.tiny_pooling import random_texts, save_embedder
from tests.telemetry.receiver import receiving

WHOLE, SPLIT = {"a": "0-3"}, {"a": "0-1", "b": "2-3"}
MANY = random_texts(*range(100, 300, 10))


@pytest.fixture
def encoder(tmp_path):
    save_embedder(tmp_path / "m", "bert")
    return tmp_path / "m"


async def status_of(rig):
    return await (await rig.http.get("/status")).json()


@pytest.mark.parametrize("family", ["bert", "qwen3"])
async def test_a_request_survives_the_loss_of_a_worker(rig, tmp_path, family):
    save_embedder(tmp_path / "m", family)
    await rig.serve_pooled(tmp_path / "m", SPLIT)
    expected = await rig.embed(MANY)
    rig.runners["b"].batches.clear()
    with hold(rig.runners["b"], after=3) as held:
        reply = asyncio.create_task(rig.embed(MANY))
        await until(held.is_set)
        stopping = asyncio.create_task(rig.stop_worker("b"))
        await until(lambda: not rig.pipeline.ready)
    await stopping
    await rig.start_worker("b", GatedRunner(tmp_path / "m"))
    assert_close(await reply, expected)
    again = sum(chunk.samples for batch in rig.runners["b"].batches for chunk in batch)
    assert 0 < again < len(MANY), "inputs that were done are not computed again"


async def test_the_request_that_breaks_every_route_fails_alone(rig, encoder, monkeypatch):
    monkeypatch.setattr(crash_tracker, "LINK_BREAK_WEIGHT", 1)
    await rig.serve_pooled(encoder, WHOLE)
    loop = asyncio.get_running_loop()

    def break_route(batch):
        if any(chunk.tokens == [9, 9] for chunk in batch.chunks):
            link = rig.pipeline.route._members["a"].link
            asyncio.run_coroutine_threadsafe(link.socket.close(), loop).result()

    rig.runners["a"].hook = break_route
    bad, good = await asyncio.gather(
        rig.post("/v1/embeddings", input=[9, 9]), rig.post("/v1/embeddings", input=MANY)
    )
    assert (bad[1]["error"]["code"], good[0]) == ("request_crashed_stage", 200)


async def test_a_client_that_leaves_cancels_its_inputs(rig, encoder):
    await rig.serve_pooled(encoder, WHOLE)
    with hold(rig.runners["a"]) as held:
        reply = asyncio.create_task(rig.embed(MANY))
        await until(held.is_set)
        status = await status_of(rig)
        assert (status["task"], status["running"], status["open"]) == ("embed", 1, 1)
        assert status["idleSeconds"] == 0 and rig.engine.busy()
        reply.cancel()
        await until(lambda: not rig.engine.busy())
    await rig.embed("w1")
    assert len(rig.runners["a"].batches) <= 3
    assert (await status_of(rig))["idleSeconds"] > 0


async def test_the_queue_and_the_memory_are_bounded(rig, encoder, monkeypatch):
    monkeypatch.setattr(pooling_engine, "MAX_HELD_BYTES", 50_000)
    monkeypatch.setattr(pooling_engine, "SMALL_JOB_BYTES", 1000)
    await rig.serve_pooled(encoder, WHOLE, max_queue=2)
    with hold(rig.runners["a"]) as held:
        large = asyncio.create_task(rig.embed(MANY))
        await until(held.is_set)
        status, body = await rig.post("/v1/embeddings", input=MANY)
        assert status == 429 and "too many inputs" in body["error"]["message"]
        small = asyncio.create_task(rig.embed("w1"))
        await until(lambda: len(rig.engine.scheduler.jobs) == 2)
        status, body = await rig.post("/v1/embeddings", input="w1")
        assert status == 429 and "2 requests are waiting" in body["error"]["message"]
    await asyncio.gather(large, small)
    await rig.embed(MANY)


async def test_a_failover_that_takes_too_long_ends_the_request(rig, encoder):
    await rig.serve_pooled(encoder, WHOLE, failover_seconds=0.1)
    with hold(rig.runners["a"]) as held:
        reply = asyncio.create_task(rig.post("/v1/embeddings", input=MANY))
        await until(held.is_set)
        stopping = asyncio.create_task(rig.stop_worker("a"))
        status, body = await reply
    await stopping
    assert status == 500 and "the pipeline broke" in body["error"]["message"]


async def test_requests_are_traced_and_counted(rig, encoder, monkeypatch):
    with receiving() as otlp:
        for name, value in otlp.environment.items():
            monkeypatch.setenv(name, value)
        sdk = Telemetry("cake-master", TelemetrySettings.of(otlp.environment))
        workers = WorkerTelemetry(otlp.environment)
        await rig.serve_pooled(encoder, SPLIT, (sdk, workers))
        await rig.embed(["w1", "w2 w3"])
        await rig.post("/v1/embeddings", input=[])
        total = await scrape(rig.url)
        await asyncio.gather(*(asyncio.to_thread(each.close) for each in (sdk, workers)))
    assert total("cake_tokens_total", gen_ai_token_type="input") == 7
    count = "gen_ai_server_request_duration_seconds_count"
    assert total(count, gen_ai_operation_name="embeddings") == 2
    assert total(count, error_type="400") == 1
    root = next(span for _, span in otlp.traces if span.name == "embeddings tested")
    below = {span.name for _, span in otlp.traces if span.parent_span_id == root.span_id}
    assert {"stage a", "stage b", "hop b -> (master)"} <= below

import asyncio
import gc
import tracemalloc

import openai
import pytest

from cake_planner.model.memory import workload
from cake_runtime.api import sse
from cake_runtime.api.generation import model_service
from cake_runtime.link import connection
from tests.runtime.fakes import SHAPE, FakeRunner, FakeTokenizer, expected_text
from tests.runtime.rig import until
from tests.runtime.wire import Wire

THREE = {"a": "0-2", "b": "3-8", "c": "9-11"}
PROMPTS = [f"stream {index} " * (1 + 9 * index) for index in range(8)]
TEXTS = [expected_text(prompt, 60) for prompt in PROMPTS]


async def streams_under_way(rig):
    replies = asyncio.gather(*(rig.text(prompt, 60) for prompt in PROMPTS))
    running = rig.engine.scheduler.running
    await until(lambda: len(running) == 8 and all(r.limit - len(r.tokens) < 58 for r in running))
    return replies


@pytest.fixture
def quick_heartbeat(monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.5)


@pytest.mark.parametrize("victim", THREE)
async def test_streams_outlive_a_worker_that_comes_back_empty(rig, victim):
    await rig.serve(THREE, delay=0.01)
    replies = await streams_under_way(rig)
    await rig.stop_worker(victim)
    await until(lambda: not rig.pipeline.ready)
    assert not replies.done()
    await rig.start_worker(victim)
    assert await replies == TEXTS
    assert rig.all_blocks_free()


async def test_a_new_request_waits_for_a_pause_to_end_but_not_for_ever(rig, monkeypatch):
    await rig.serve(THREE)
    await rig.stop_worker("b")
    await until(lambda: not rig.pipeline.ready)
    patient = asyncio.create_task(rig.text("hello", 9))
    await until(lambda: rig.engine._arriving or patient.done())
    await asyncio.sleep(0.1)
    monkeypatch.setattr(model_service, "PAUSE_WAIT_SECONDS", 0.1)
    with pytest.raises(openai.InternalServerError, match="not ready") as refusal:
        await rig.text("hello", 9)
    assert refusal.value.status_code == 503
    await rig.start_worker("b")
    assert await patient == expected_text("hello", 9)


async def test_streams_go_on_over_the_survivors(rig):
    await rig.serve(THREE, delay=0.01)
    replies = await streams_under_way(rig)
    await rig.stop_worker("b")
    rig.write_split({"a": "0-6", "c": "7-11"})
    assert await replies == TEXTS


async def test_a_silent_cut_is_noticed_and_outlived(rig, quick_heartbeat):
    await rig.start_worker("b", FakeRunner("b", 0.01))
    wire = await rig.enter_async_context(Wire(rig.hosts["b"]))
    rig.hosts["b"] = wire.host
    await rig.serve(THREE)
    replies = await streams_under_way(rig)
    wire.cut()
    await until(lambda: not rig.pipeline.ready)
    wire.restore()
    assert await replies == TEXTS


async def test_a_long_step_is_not_taken_for_death(rig, quick_heartbeat):
    await rig.serve({"a": "0-11"}, delay=2)
    assert await rig.text("slow", 1) == expected_text("slow", 1)
    assert len(rig.runners["a"].assignments) == 1


async def test_past_the_deadline_a_stream_ends_with_an_error_and_is_kept_alive_till_then(
    rig, monkeypatch
):
    monkeypatch.setattr(sse, "KEEP_ALIVE_SECONDS", 0.05)
    await rig.serve(THREE, delay=0.01, failover_seconds=0.5)
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True}
    raw = await rig.http.post("/v1/chat/completions", json=body)
    through_client = asyncio.create_task(rig.text("b", 4000))
    await until(lambda: len(rig.engine.scheduler.running) == 2)
    await rig.stop_worker("b")
    with pytest.raises(openai.APIError, match=r"no token again within 0\.5 s"):
        await through_client
    text = await raw.text()
    assert ": keep-alive" in text
    assert text.strip().splitlines()[-1].startswith('data: {"error"')
    assert "[DONE]" not in text and '"finish_reason":"' not in text


async def test_a_failed_allocation_fails_its_batch_and_the_worker_lives_on(rig):
    await rig.serve(THREE)
    rig.runners["b"].faults.append(RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"))
    with pytest.raises(openai.InternalServerError, match="b: the device ran out of memory"):
        await rig.ask("x" * 900, 5)
    assert await rig.text("x" * 900, 5) == expected_text("x" * 900, 5)
    assert len(rig.runners["b"].assignments) == 1
    assert rig.all_blocks_free()


async def test_a_small_pool_preempts_and_serves_everyone_in_the_end(rig):
    await rig.serve(THREE, load=workload(SHAPE, context=128, concurrency=1))
    replies = asyncio.gather(*(rig.text(prompt, 120) for prompt in "abcd"))
    await until(lambda: any(request.allocation for request in rig.engine.scheduler.waiting))
    assert await replies == [expected_text(prompt, 120) for prompt in "abcd"]


async def test_a_full_queue_answers_429(rig):
    await rig.serve({"a": "0-11"}, delay=0.05, max_queue=2)
    replies = await asyncio.gather(
        *(rig.ask("x" * 2000, 1) for _ in range(6)), return_exceptions=True
    )
    refused = [reply for reply in replies if isinstance(reply, openai.RateLimitError)]
    assert 0 < len(refused) <= 4
    assert refused[0].response.headers["Retry-After"] == "2"


async def test_a_reader_that_stalls_holds_up_no_one_and_loses_nothing(rig):
    class Wordy(FakeTokenizer):  # Far more than the sockets' buffers hold.
        def decode(self, tokens):
            return "".join(chr(t) * 100_000 for t in tokens)

    await rig.serve({"a": "0-11"}, tokenizer=Wordy())
    body = {"messages": [{"role": "user", "content": "a"}], "stream": True, "max_tokens": 300}
    stalled = await rig.http.post("/v1/chat/completions", json=body)
    await until(rig.all_blocks_free)
    assert (await rig.text("b", 5))[::100_000] == expected_text("b", 5)
    assert rig.engine.busy()
    assert len(await stalled.read()) > 300 * 100_000


async def test_one_master_at_a_time_and_the_next_takes_over(rig, tmp_path, quick_heartbeat):
    await rig.serve(THREE)
    async with type(rig)(tmp_path) as second:
        await second.start_master()
        await until(lambda: second.pipeline.status().reason == "WorkerBusy")
        assert await rig.text("a", 5) == expected_text("a", 5)
        await rig.stop_master()
        await until(lambda: second.pipeline.ready)
        assert await second.text("a", 5) == expected_text("a", 5)


async def test_requests_leave_nothing_behind(rig, monkeypatch):
    async def memory_after(requests):
        for wave in range(requests // 50):
            bodies = [
                {"messages": [{"role": "user", "content": f"{requests} {wave} {i} " * 4}]}
                | {"max_tokens": 2, "stream": i % 2 == 0}
                for i in range(50)
            ]
            asked = (rig.http.post("/v1/chat/completions", json=body) for body in bodies)
            for response in await asyncio.gather(*asked):
                assert b"finish_reason" in await response.read()
        await until(lambda: not any(map(len, rig._servers[0]._executor._decoders.values())))
        await asyncio.sleep(0)  # The callback that woke this task holds the last responses.
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    monkeypatch.setattr("cake_runtime.master.first_stage.FORGET_SECONDS", 0.02)
    await rig.serve({"a": "0-11"}, load=workload(SHAPE, context=256))
    tracemalloc.start()
    rig.callback(tracemalloc.stop)
    warm = await memory_after(300)
    assert await memory_after(1000) - warm < 100_000

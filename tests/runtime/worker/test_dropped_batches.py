"""Batches that are cancelled or fail, on a route of real sockets whose steps are deltas."""

import asyncio
import threading

import msgspec
import pytest

from cake_planner.batching import blocks_for
from cake_runtime.batch import Chunk, LogitsParams
from cake_runtime.link.connection import Link
from cake_runtime.link.messages import Cancel, Forward, WorkerReport
from cake_runtime.master import first_stage, layout
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.worker import link_server
from cake_runtime.worker.transfer_threads import TransferThreads
from tests.runtime.fakes import FakeRunner, expected_text, next_token
from tests.runtime.rig import until

SPLIT = {"a": "0-2,6-8", "b": "3-5", "c": "9-11"}
TOKENS = [97 + n % 3 for n in range(100)]


class Gated(FakeRunner):
    def __init__(self, device, threads):
        super().__init__(device)
        self.batches, self.open = [], threading.Event()
        self.open.set()
        self.transfer_threads = TransferThreads() if threads else None

    def execute(self, layers, batch, hidden):
        self.batches.append(batch)
        assert self.open.wait(30)
        return super().execute(layers, batch, hidden)


class Master:
    """Takes the engine's place on a real route."""

    def __init__(self, rig):
        self.rig, self.results = rig, {}
        rig.engine.start = lambda stage, *_: setattr(self, "stage", stage)
        rig.engine.handle_result = lambda batch, result, *_: self.results.update({batch: result})

    def send(self, batch, length, **changes):
        """Computes the whole prompt again, but its table and penalties build on the last ones."""
        params = LogitsParams(1.1, TOKENS[:length], {length: 1.0})
        fields = {"blocks": list(range(blocks_for(length))), "steering": params} | changes
        self.stage.send_batch(batch, [Chunk(TOKENS[:length], 0, samples=1, request=1, **fields)])

    async def result(self, batch):
        await until(lambda: batch in self.results, 20)
        return self.results[batch]

    async def expect_a_right_step(self, batch, length):
        self.send(batch, length)
        assert (await self.result(batch)).tokens == [next_token(TOKENS[:length])]
        params = self.rig.runners["c"].batches[-1].chunks[0].steering
        assert (list(params.seen), params.bias) == (TOKENS[:length], {length: 1.0})

    def ran(self, name):
        return {batch.batch for batch in self.rig.runners[name].batches}


def executors(rig):
    return dict(zip(rig.runners, (server._executor for server in rig._servers), strict=True))


@pytest.fixture(params=["direct", "relayed", "transfer threads"])
async def master(rig, request, monkeypatch):
    if request.param == "relayed":
        monkeypatch.setattr(layout, "_next_host", lambda *_: "")
    for name in SPLIT:
        await rig.start_worker(name, Gated(name, request.param == "transfer threads"))
    rig.write_split(SPLIT)
    await rig.start_master()
    master = Master(rig)
    await until(lambda: hasattr(master, "stage"))
    yield master
    for runner in rig.runners.values():
        runner.open.set()


@pytest.mark.parametrize("name", SPLIT)
async def test_a_cancelled_batch_is_not_computed_and_later_ones_are_right(master, rig, name):
    rig.runners[name].open.clear()
    for batch in range(3):
        master.send(batch, 20 * (batch + 1))
    waiting = executors(rig)[name]
    await until(lambda: waiting._decoders[min(waiting._decoders)]._number == 3 and master.ran(name))
    master.stage.cancel([1, 2])
    await until(lambda: all(executor._cancelled for executor in executors(rig).values()))
    rig.runners[name].open.set()
    await master.expect_a_right_step(3, 70)
    assert list(master.results) == [0, 3] and master.ran(name) == master.ran("c") == {0, 3}


@pytest.mark.parametrize("name", SPLIT)
async def test_a_batch_that_fails_at_any_stage_leaves_later_ones_right(master, rig, name):
    rig.runners[name].faults.append(RuntimeError("CUDA out of memory"))
    master.send(0, 40)
    assert (await master.result(0)).error.startswith(f"{name}: ")
    await master.expect_a_right_step(1, 50)


async def test_a_bad_value_fails_every_batch_that_still_has_it_and_no_other(master):
    for batch in range(2):
        master.send(batch, 20, blocks=[0, 1 << 30])
        assert "a: a frame was refused: a block number" in (await master.result(batch)).error
    for batch in range(2, 4):
        master.send(batch, 20, steering=LogitsParams(1.1, [128]))
        assert "c: a frame was refused: a steered token" in (await master.result(batch)).error
    await master.expect_a_right_step(4, 50)


async def test_a_forgotten_request_is_not_judged_by_its_old_samples(master):
    """Its chunks in between had no number, as when the stages remember too many requests."""
    await master.expect_a_right_step(0, 20)
    encoder = master.stage._encoder
    delta = encoder.forget_idle() or encoder.forget_idle()
    master.stage.link.send(Forward(master.stage.epoch, -1, 0, [], delta=delta, dropped=True))
    master.stage.send_batch(1, [Chunk(TOKENS[:30], 0, [0, 1], 1)])
    master.stage.send_batch(2, [Chunk(TOKENS[30:31], 30, [0, 1], 1, request=1, speculative=True)])
    assert (await master.result(2)).tokens == [next_token(TOKENS[:31])]


async def test_a_cancel_of_another_epoch_is_ignored(master):
    for link in master.stage.stages:
        link.send(Cancel((0, 0), [0]))
    await master.expect_a_right_step(0, 20)


async def test_each_stage_reports_its_seconds_in_the_order_of_the_route(master, rig):
    rig.runners["b"].delay = 0.05
    master.send(0, 20)
    seconds = (await master.result(0)).seconds
    assert len(seconds) == 4 and min(seconds) > 0 and seconds[1] >= 0.05


@pytest.fixture
def sent(monkeypatch):
    """Every batch's frame. A request is known by its first block, which later ones get again."""
    frames, send, send_batch = [], Link.send, FirstStage.send_batch

    def record(link, message):
        frames.extend([message] * isinstance(message, Forward))
        send(link, message)

    def numbered(stage, batch, chunks):
        for chunk in chunks:
            chunk.request = 1 + chunk.blocks[0]
        send_batch(stage, batch, chunks)

    monkeypatch.setattr(Link, "send", record)
    monkeypatch.setattr(FirstStage, "send_batch", numbered)
    return frames


async def expect_replies(rig):
    prompts = ["one", "two" * 9, "two" * 9 + "three"]
    replies = await asyncio.gather(*(rig.text(p, 40, frequency_penalty=0.1) for p in prompts))
    assert replies == [expected_text(prompt, 40) for prompt in prompts]


async def test_every_stage_forgets_the_requests_that_have_ended(rig, sent, monkeypatch):
    monkeypatch.setattr(first_stage, "FORGET_SECONDS", 0.02)
    await rig.serve(SPLIT)
    await expect_replies(rig)
    decoders = [
        each for executor in executors(rig).values() for each in executor._decoders.values()
    ]
    await until(lambda: not any(map(len, decoders)), 20)
    assert any(frame.delta.forgotten for frame in sent) and not any(frame.chunks for frame in sent)


async def test_one_older_worker_means_whole_chunks_for_all(rig, sent, monkeypatch):
    def report(name, *released, **newer):
        return WorkerReport(name, *released, **{} if name == "b" else newer)

    monkeypatch.setattr(link_server, "WorkerReport", report)
    await rig.serve(SPLIT)
    await expect_replies(rig)
    assert sent and all(frame.chunks and not frame.delta for frame in sent)


async def test_a_lost_delta_ends_the_route_and_the_next_starts_clean(rig, sent, monkeypatch):
    send = Link.send

    def lose_one(link, message):
        if isinstance(message, Forward) and (message.layer, message.delta.number) == (3, 9):
            gap = msgspec.structs.replace(message.delta, number=9 + (not rig.pipeline.failovers))
            message = msgspec.structs.replace(message, delta=gap)
        send(link, message)

    monkeypatch.setattr(Link, "send", lose_one)
    await rig.serve(SPLIT)
    await expect_replies(rig)
    assert rig.pipeline.failovers == 1

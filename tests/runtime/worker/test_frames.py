from contextlib import asynccontextmanager

import msgspec
import pytest
from hypothesis import given, settings

from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_runtime.batch import Chunk, LogitsParams, PromptScoring, SamplingParams
from cake_runtime.link import connection
from cake_runtime.link.connection import MASTER_PATH, LinkLost, dial
from cake_runtime.link.messages import (
    Activations,
    Assignment,
    BadFrame,
    BatchFailed,
    Forward,
    Hop,
    Loaded,
    Sampled,
    WorkerFailure,
    decode,
    encode,
)
from cake_runtime.worker.validation import check_batch
from tests.runtime.fakes import SHAPE, FakeRunner
from tests.runtime.fuzz import mutations
from tests.runtime.rig import KEY, credentials

EPOCH = (1, 1)
ASSIGN = Assignment(EPOCH, [Hop(LayerRange(6, 11), "")], workload(SHAPE, context=64), 4, False)
HIDDEN = Activations("float32", (2, 1), bytearray(8))


def batch(hidden=HIDDEN, layer=6, epoch=EPOCH, **changes):
    fields = {
        "tokens": [1, 2],
        "start": 15,
        "blocks": [3, 0],
        "samples": 1,
        "sampling": SamplingParams(1.0),
    }
    return Forward(epoch, 7, layer, [Chunk(**fields | changes)], hidden)


@asynccontextmanager
async def as_master(rig):
    async with dial(rig.hosts["a"], MASTER_PATH, credentials(KEY)) as link:
        link.send(ASSIGN)
        while not isinstance(await link.receive(), Loaded):
            pass
        yield link


@pytest.fixture
async def worker(rig, monkeypatch):
    monkeypatch.setattr("cake_runtime.worker.utilization.WINDOW_SECONDS", 3600)  # Answers only.
    await rig.start_worker("a")
    yield rig
    async with as_master(rig) as link:  # Whatever it was sent, it goes on.
        link.send(batch())
        assert isinstance(await link.receive(), Sampled)


async def test_a_batch_out_of_bounds_fails_alone(worker):
    async with as_master(worker) as link:
        for frame, words in [
            (batch(blocks=[4, 0]), "block number"),
            (batch(blocks=[-1, 0]), "block number"),
            (batch(blocks=[0]), "block table"),
            (batch(tokens=[1, 128]), "token is out"),
            (batch(start=63), "position"),
            (batch(slot=ASSIGN.workload.concurrency), "a slot"),
            (batch(samples=3), "rows that it lacks"),
            (batch(tokens=[1] * 513), "1 to 512"),
            (batch(hidden=None), "activations"),
            (batch(hidden=Activations("float32", (1, 2), bytearray(8))), "activations"),
            (batch(layer=0), "not here"),
            (batch(follows=0), "only a lone stage"),
            (batch(steering=LogitsParams(seen=[128])), "steered token"),
            (batch(steering=LogitsParams(bias={-1: 1.0})), "steered token"),
            (batch(steering=LogitsParams(bias={1: float("nan")})), "bias"),
            (batch(steering=LogitsParams(mask=bytes(15))), "mask"),
            (batch(steering=LogitsParams(top_logprobs=21)), "logprobs"),
            (batch(steering=LogitsParams(draft_masks=[bytes(16)])), "its masks"),
            (batch(steering=LogitsParams(repetition_penalty=0.0)), "penalty"),
            (batch(steering=LogitsParams(end_tokens=[-1])), "an end token"),
            (batch(scoring=PromptScoring([1, 2])), "scores rows that it lacks"),
            (batch(scoring=PromptScoring([])), "scores rows that it lacks"),
            (batch(scoring=PromptScoring([128])), "scored token"),
            (batch(scoring=PromptScoring([-1])), "scored token"),
            (batch(scoring=PromptScoring([1], 21)), "logprobs"),
            (batch(scoring=PromptScoring([1], -1)), "logprobs"),
            (batch(tokens=[1] * 257, scoring=PromptScoring([1] * 256)), "samples too much"),
        ]:
            link.send(frame)
            answer = await link.receive()
            assert isinstance(answer, BatchFailed) and words in answer.message


@pytest.mark.parametrize(
    ("change", "words"),
    [({"dtype": "object"}, "Invalid enum value"), ({"shape": [9, 1]}, "8 bytes are not")],
)
async def test_a_malformed_frame_is_refused_with_its_link(worker, change, words):
    frame = msgspec.msgpack.decode(encode(batch()))
    frame["hidden"] |= change
    async with as_master(worker) as link:
        link.send(frame)
        answer = await link.receive()
        assert isinstance(answer, WorkerFailure) and words in answer.message


async def test_a_frame_over_the_limit_is_refused(worker, monkeypatch):
    monkeypatch.setattr(connection, "MAX_FRAME_BYTES", 4096)
    async with as_master(worker) as link:
        link.send(batch(Activations("float32", (2048, 1), bytearray(8192))))
        with pytest.raises(LinkLost):
            await link.receive()


async def test_a_frame_of_another_epoch_is_dropped(worker):
    async with as_master(worker) as link:
        link.send(batch(epoch=(1, 0), samples=1))
        link.send(batch(samples=2))
        assert len((await link.receive()).tokens) == 2


@settings(max_examples=2000)
@given(mutations(encode(batch())) | mutations(encode(batch(scoring=PromptScoring([5], 2)))))
def test_any_frame_is_refused_or_safe_to_run(data):
    try:
        frame = decode(data)
        check_batch(frame, ASSIGN, SHAPE)
    except BadFrame:
        return
    runner = FakeRunner("a")
    runner.load(ASSIGN, lambda *_: None)
    assert len(runner.execute(ASSIGN.hops[0].layers, frame, frame.hidden).tokens) == sum(
        c.samples for c in frame.chunks
    )

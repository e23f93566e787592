"""A program written for release 0.1.0, where a step's result was a list of tokens or a str."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_planner.schema.feature_levels import FeatureLevel
from cake_runtime.batch import Chunk, LogitsParams, StepResult
from cake_runtime.link.connection import MASTER_PATH, dial
from cake_runtime.link.messages import Activations, Assignment, DeviceReport, Forward, Hop, Loaded
from cake_runtime.master.engine import Engine
from cake_runtime.master.kv_cache import BlockPool
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.master.scheduler import Request, Scheduler
from cake_runtime.model.backend import Backend
from cake_runtime.serving import address_of, listen
from cake_runtime.worker.runner import ModelRunner
from tests.runtime import tiny
from tests.runtime.fakes import SHAPE

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

EPOCH = (1, 1)


async def test_an_engine_takes_a_callback_and_lists_and_strings():
    engine, sent, request = Engine(Scheduler()), [], Request([1, 2], 9)
    with engine.generate(request):
        engine.resume(8, 1, lambda batch, chunks: sent.append((batch, chunks[0].tokens)))
        engine.settle(0, [5])
        engine.settle(1, "broken")
    assert sent == [(0, [1, 2]), (1, [5])]
    assert (request.tokens, request.error) == ([1, 2, 5], "broken")


def test_an_engine_needs_no_event_loop_and_ignores_the_batches_of_an_earlier_route():
    engine, sent, request = Engine(Scheduler()), [], Request([1, 2], 9)
    engine.scheduler.add(request)
    for _ in range(2):
        engine.pause()
        engine.resume(8, 1, lambda batch, chunks: sent.append(batch))
    engine.settle(0, "broken")
    assert sent == [0, 1] and not request.finish


def test_steering_gives_a_list_and_a_dict():
    params = LogitsState([4, 2], LogitsSettings({7: 1.0}, repetition_penalty=2)).steering()
    assert (params.seen, params.bias | {1: 0}) == ([4, 2], {7: 1.0, 1: 0})


def test_a_scheduler_takes_another_pool():
    scheduler = Scheduler()
    scheduler.reset(0, 1)
    scheduler.pool = pool = BlockPool(8)
    scheduler.add(Request([1], 9))
    assert scheduler.next_batch() and pool.free == 7


def test_a_scheduler_settles_and_fails():
    scheduler, request = Scheduler(), Request([1], 9)
    scheduler.reset(8, 1)
    scheduler.add(request)
    assert scheduler.next_batch() and scheduler.settle([5]) == [request]
    assert scheduler.next_batch() and scheduler.fail("broken") == [request]
    assert (request.tokens, request.error) == ([1, 5], "broken")


async def test_methods_that_a_subclass_overrides_under_their_old_names_are_called():
    calls = []

    class OwnScheduler(Scheduler):
        def settle(self, tokens):
            calls.append(tokens)
            return super().settle(tokens)

    class OwnEngine(Engine):
        def resume(self, blocks, depth, send):
            calls.append("resume")
            super().resume(blocks, depth, send)

        def settle(self, batch, outcome, stamp=None):
            calls.append(batch)
            super().settle(batch, outcome, stamp)

    class OwnState(LogitsState):
        def steering(self):
            return replace(super().steering(), bias={3: 1.0})

    engine, sent = OwnEngine(OwnScheduler()), []
    request = Request([1], 9, logits_state=OwnState([1], LogitsSettings()))
    with engine.generate(request):
        engine.start(SimpleNamespace(send_batch=lambda _, chunks: sent.extend(chunks)), 8, 1)
        engine.handle_result(0, StepResult([5]))
        engine.handle_result(1, StepResult(error="broken"))
    assert calls == ["resume", 0, [5], 1]
    assert (request.tokens, request.error, sent[0].steering.bias) == ([1, 5], "broken", {3: 1.0})


def test_a_stage_and_a_runner_give_lists_that_carry_their_scores(tmp_path):
    from cake_runtime.batch import scores_of

    model = tiny.tiny_model("llama")
    wanted = model(torch.tensor([[1, 2]])).logits[0, -1].log_softmax(0)
    chunks = [Chunk([1, 2], 0, [0], 1, steering=LogitsParams(top_logprobs=0))]
    hidden = None
    for stage, layers in tiny.stages_of(
        model, lambda meta: Backend(meta, torch.device("cpu"), torch.float32, "none"), ("0", "1-3")
    ):
        hidden = stage.run(layers, chunks, hidden)

    model.save_pretrained(tmp_path)
    runner, whole = ModelRunner(str(tmp_path), None, "cpu"), LayerRange(0, 3)
    load = workload(runner.shape, context=64, dtype="float32")
    runner.load(Assignment(EPOCH, [Hop(whole, "")], load, 4, True), lambda *_: None)
    for tokens in (hidden, runner.run(whole, Forward(EPOCH, 0, 0, chunks))):
        assert tokens == [wanted.argmax()]
        assert scores_of(tokens)[0].logprob == pytest.approx(wanted.max().item(), abs=1e-4)


class ReleasedRunner:
    shape = SHAPE

    def describe(self):
        return DeviceReport("a", "gpu", "Fake", 1 << 33, 1 << 33)

    def load(self, assign, progress):
        pass

    def run(self, layers, batch):
        if layers.first == 0:
            return Activations("float32", (1, 1), bytearray(b"1234"))
        return [batch.hidden.data[0]]


class PhasedRunner(ReleasedRunner):
    def __init__(self):
        from cake_runtime.worker.lanes import SideLanes

        from cake_runtime.worker.runner import Phases

        def upload(layers, batch):
            return lambda: lambda: ReleasedRunner.run(self, layers, batch)

        self.phases, self.run = Phases(SideLanes(), upload), None


@pytest.mark.parametrize("runner", [ReleasedRunner, PhasedRunner])
async def test_a_worker_serves_a_runner_of_the_release(runner):
    from cake_runtime.worker.server import WorkerServer

    listener = listen("127.0.0.1:0", "a worker")
    hops = [Hop(LayerRange(0, 5), ""), Hop(LayerRange(6, 11), "")]
    async with (
        asyncio.timeout(20),
        WorkerServer("a", runner()).serving_links(listener),
        dial(address_of(listener), MASTER_PATH, None) as link,
    ):

        async def answer(to):
            link.send(to)
            while not hasattr(message := await link.receive(), "batch") and message != Loaded(
                EPOCH
            ):
                assert getattr(message, "feature_level", 0) < FeatureLevel.SPECULATION
            return message

        await answer(Assignment(EPOCH, hops, workload(SHAPE, dtype="float32"), 4, True))
        halfway = await answer(Forward(EPOCH, 0, 0, [Chunk([1], 0, [0], 1)]))
        assert (await answer(halfway)).tokens == [ord("1")]

"""A real executor, runner and model on the CPU, with fakes for CUDA's streams and events."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import pytest
import torch

from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_runtime.batch import Chunk
from cake_runtime.link.messages import Activations, Assignment, BatchFailed, Forward, Hop, Loaded
from cake_runtime.model.stage import Stage
from cake_runtime.worker import executor, transfer_threads, watchdog
from cake_runtime.worker.executor import StageExecutor
from cake_runtime.worker.runner import ModelRunner
from tests.runtime import tiny
from tests.runtime.rig import until

EPOCH, MIDDLE, LAST = (1, 1), LayerRange(1, 2), LayerRange(3, 3)


class Gate:
    """Counts calls, blocks them while it is closed, and fails the ones listed in `failing`."""

    def __init__(self):
        self.threads, self.failing, self.open = [], set(), threading.Event()
        self.open.set()

    def __call__(self):
        self.threads.append(threading.current_thread())
        assert self.open.wait(10)
        if len(self.threads) in self.failing:
            raise RuntimeError("a fault")


class Bench:
    """A worker's executor. This object also plays the other end of all its links."""

    def __init__(self, folder):
        self.runner, self.thread = ModelRunner(str(folder), None, "cpu"), ThreadPoolExecutor(1)
        self.upload, self.compute, self.download = Gate(), Gate(), Gate()
        self.sent, self.executor = [], None

    def send(self, message):
        self.sent.append(message)

    def busy_seconds(self):
        return 0.0

    async def receive(self):
        await asyncio.Future()

    async def assign(self, hops=None):
        if self.executor:
            await self.executor.withdraw()
        load = workload(self.runner.shape, context=64, dtype="float32")
        assign = Assignment(EPOCH, hops or [Hop(MIDDLE, "next"), Hop(LAST, "")], load, 4, True)
        self.executor = StageExecutor(assign, self, self.runner, self.thread, None)

    def batch(self, number, layers=MIDDLE, token=1):
        seeded = torch.Generator().manual_seed(number)
        hidden = torch.randn(2, self.runner.shape.hidden_size, generator=seeded)
        activations = Activations("float32", tuple(hidden.shape), bytearray(hidden.numpy()))
        chunks = [Chunk([token] * 2, 0, [0], samples=1)]
        return Forward(EPOCH, number, layers.first, chunks, activations)

    def take(self, count):
        for number in range(count):
            self.executor.submit(self.batch(number))

    def alone(self, layers, batch):
        return self.runner.execute(layers, batch, self.runner.upload(batch))

    def loads(self):
        return sum(isinstance(message, Loaded) for message in self.sent)

    async def answers(self, count):
        def found():
            return [message for message in self.sent if hasattr(message, "batch")]

        await until(lambda: len(found()) >= count, 10)
        return found()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny.tiny_model("llama").save_pretrained(path)
    return path


@pytest.fixture
async def bench(folder, monkeypatch, request):
    it = Bench(folder)
    side = SimpleNamespace(
        synchronize=it.upload,
        wait_stream=lambda _: None,
        record_event=lambda: SimpleNamespace(synchronize=it.download),
    )
    default = SimpleNamespace(synchronize=it.compute)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: side)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: default)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(Stage, "release", lambda *_, **__: None)  # Its garbage collection is slow.
    monkeypatch.setattr(executor, "dial", lambda *_: nullcontext(it))
    if getattr(request, "param", "cuda") == "cuda":
        it.runner._overlap_transfers()
    await it.assign()
    await until(it.loads, 10)
    yield it
    for gate in (it.upload, it.compute, it.download):
        gate.open.set()
    await it.executor.withdraw()
    it.thread.shutdown()


async def test_one_batch_is_uploaded_while_another_computes(bench):
    bench.compute.open.clear()
    bench.take(4)
    await until(lambda: len(bench.upload.threads) >= 2 and bench.compute.threads, 10)
    await asyncio.sleep(0.05)
    assert (len(bench.upload.threads), len(bench.compute.threads)) == (2, 1)
    assert bench.executor.active_at == float("inf")


async def test_a_result_leaves_while_the_next_batch_computes(bench):
    bench.download.open.clear()
    bench.take(1)
    await until(lambda: bench.download.threads, 10)
    bench.compute.open.clear()
    bench.executor.submit(bench.batch(1))
    await until(lambda: len(bench.compute.threads) == 2, 10)
    bench.download.open.set()
    assert [answer.batch for answer in await bench.answers(1)] == [0]


async def test_a_single_stage_launches_its_queued_step_before_it_sends_tokens(bench, monkeypatch):
    await bench.assign([Hop(LayerRange(0, 3), "")])
    await until(lambda: bench.loads() == 2, 10)
    turns, given, forward = threading.Semaphore(0), [], Stage.forward

    def in_turn(stage, layers, chunks, hidden):
        given.append(chunks[0].tokens)
        assert turns.acquire(timeout=10)
        return forward(stage, layers, chunks, hidden)

    monkeypatch.setattr(Stage, "forward", in_turn)
    monkeypatch.setattr(transfer_threads, "LAUNCH_SECONDS", 60)
    bench.executor.submit(Forward(EPOCH, 0, 0, [Chunk([1, 2], 0, [0], 1)]))
    bench.executor.submit(Forward(EPOCH, 1, 0, [Chunk([0], 2, [0], 1, follows=0)]))
    turns.release()
    await until(lambda: len(given) == 2, 10)
    await asyncio.sleep(0.05)
    assert not await bench.answers(0)
    turns.release()
    first, _ = await bench.answers(2)
    assert given[1] == first.tokens != [0]


async def test_tokens_and_failures_do_not_overtake_a_download(bench):
    bench.download.open.clear()
    bench.upload.failing, bench.compute.failing = {3}, {2}
    batches = [bench.batch(0), bench.batch(1, LAST), bench.batch(2), bench.batch(3)]
    batches += [bench.batch(4, token=-1), bench.batch(5)]
    for batch in batches:
        bench.executor.submit(batch)
    await until(lambda: len(bench.compute.threads) == 3, 10)
    bench.download.open.set()
    answers = await bench.answers(6)
    assert [answer.batch for answer in answers] == list(range(6))
    assert [isinstance(answer, BatchFailed) for answer in answers] == [0, 0, 1, 1, 1, 0]
    assert answers[1].tokens == bench.alone(LAST, batches[1]).tokens
    for number in (0, 5):
        hidden = bench.runner.download(bench.alone(MIDDLE, batches[number]))
        changes = {"layer": 3, "hidden": hidden, "seconds": answers[number].seconds}
        assert answers[number] == msgspec.structs.replace(batches[number], **changes)


async def test_a_failed_download_loses_its_batch_alone(bench):
    bench.download.failing = {1}
    bench.take(2)
    assert [type(answer) for answer in await bench.answers(2)] == [BatchFailed, Forward]


@pytest.mark.parametrize("copy", ["upload", "download"])
async def test_a_load_waits_for_the_transfers_of_a_withdrawn_assignment(bench, copy):
    gate = getattr(bench, copy)
    gate.open.clear()
    bench.take(3)
    await until(lambda: gate.threads, 10)
    await bench.assign()
    await asyncio.sleep(0.1)
    assert bench.loads() == 1
    gate.open.set()
    await until(lambda: bench.loads() == 2, 10)
    bench.executor.submit(bench.batch(9))
    await until(lambda: any(getattr(message, "batch", 0) == 9 for message in bench.sent), 10)


@pytest.mark.parametrize("phase", ["upload", "compute", "download"])
async def test_a_watchdog_sees_each_phase_hang(bench, phase, monkeypatch):
    causes = []
    monkeypatch.setattr(watchdog, "TICK_SECONDS", 0.01)
    monkeypatch.setattr(watchdog, "GPU_TICKS", 10)
    name = "_watchdog" if phase == "compute" else f"_{phase}_watchdog"
    monkeypatch.setattr(bench.runner, name, watchdog.Watchdog(True, causes.append))
    getattr(bench, phase).open.clear()
    bench.take(1)
    await until(lambda: causes, 10)
    assert "hung" in causes[0]


@pytest.mark.parametrize("bench", ["cpu"], indirect=True)
async def test_a_cpu_worker_uses_its_compute_thread_alone(bench, monkeypatch):
    seen = Gate()
    monkeypatch.setattr(executor, "check_batch", lambda *_: seen())
    monkeypatch.setattr(bench.runner, "download", lambda _: seen())
    bench.executor.submit(bench.batch(0))
    await bench.answers(1)
    assert seen.threads == [bench.thread.submit(threading.current_thread).result()] * 2

"""A real `cake worker`, whose cards and draft model are processes, with a tiny model."""

import asyncio
import os
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest

from cake_planner.layers import LayerRange
from cake_planner.model.hub import read_model
from cake_planner.model.memory import Workload
from cake_runtime.batch import Chunk
from cake_runtime.link.connection import DRAFT_PREFIX, MASTER_PATH, LinkLost, dial
from cake_runtime.link.messages import (
    Activations,
    Assignment,
    BatchFailed,
    Forward,
    Hop,
    Loaded,
    Sampled,
    WorkerFailure,
    WorkerReport,
)
from cake_runtime.master.weight_server import WeightServer
from tests.runtime import tiny
from tests.runtime.cli.test_commands import free_address
from tests.runtime.rig import KEY, credentials, until

PROMPT = [5, 17, 3, 42, 8]


class Master:
    """One link of a master, which serves the model's weights."""

    def __init__(self, link):
        self.link, self._inbox = link, asyncio.Queue()

    async def read(self, weights):
        try:
            async with weights.session(self.link) as session:
                while True:
                    if isinstance(message := await self.link.receive(), WorkerReport):
                        session.offer()
                    if not session.handle(message):
                        self._inbox.put_nowait(message)
        except LinkLost as error:
            self._inbox.put_nowait(error)

    async def next(self, kind):
        async with asyncio.timeout(120):
            while not isinstance(message := await self._inbox.get(), kind):
                assert not isinstance(message, LinkLost | WorkerFailure | BatchFailed), message
        return message

    async def load(self, epoch, hops, dtype="float32"):
        hops = [Hop(LayerRange.parse(layers), host) for layers, host in hops.items()]
        self.link.send(Assignment(epoch, hops, Workload(64, 1, dtype), 4, True))
        await self.next(Loaded)


class Worker:
    def __init__(self, process, host, weights):
        self.process, self.host, self._weights = process, host, weights

    @asynccontextmanager
    async def master(self, prefix=""):
        async with AsyncExitStack() as stack:
            while self.process.poll() is None:
                with suppress(LinkLost):
                    dialling = dial(self.host + prefix, MASTER_PATH, credentials(KEY))
                    master = Master(await stack.enter_async_context(dialling))
                    break
                await asyncio.sleep(0.1)
            stack.callback(asyncio.create_task(master.read(self._weights)).cancel)
            master.report = await master.next(WorkerReport)
            yield master

    def children(self):
        return {each.cmdline()[-1]: each for each in psutil.Process(self.process.pid).children()}


@pytest.fixture(scope="module")
def model():
    return tiny.tiny_model("llama", tie_word_embeddings=True)


@pytest.fixture
def worker(model, tmp_path, request):
    model.save_pretrained(folder := tmp_path / "model")
    host = free_address()
    command = [sys.executable, "-m", "cake_runtime", "worker", "--name=w", "--no-discovery"]
    command += [f"--address={host}", *request.param]
    settings = {"CAKE_CLUSTER_KEY": KEY, "CAKE_CACHE": tmp_path / "cache"}
    with subprocess.Popen(command, env=os.environ | settings) as process:
        yield Worker(process, host, WeightServer(str(folder), read_model(str(folder))))
        process.kill()


async def first_token(first, last, epoch):
    first.link.send(Forward(epoch, 0, 0, [Chunk(PROMPT, 0, [0], samples=1)]))
    return (await last.next(Sampled)).tokens


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize("worker", [["--device=cpu,cpu"]], indirect=True)
async def test_two_cards_serve_as_two_processes_that_end_together(worker, model):
    async def route(zero, one, epoch):
        """Both cards fetch the tied embedding into one cache, and each sends to the other."""
        await asyncio.gather(
            zero.load(epoch, {"0": f"{worker.host}/1", "2": f"{worker.host}/1"}),
            one.load(epoch, {"1": worker.host, "3": ""}),
        )
        assert await first_token(zero, one, epoch) == tiny.greedy(model, PROMPT, 1)[0]

    async with worker.master() as zero:
        async with worker.master("/1") as one:
            assert [(m.report.name, m.report.cards) for m in (zero, one)] == [("w", 2), ("w/1", 1)]
            await route(zero, one, (1, 1))
            [card] = worker.children().values()
            assert card.net_connections("tcp") == []
            sockets = psutil.Process(worker.process.pid).net_connections("tcp")
            assert sum(bool(each.raddr) for each in sockets) == 2  # Only the master's links.

            hidden = Activations("float32", (1, model.config.hidden_size), bytearray(), bytes(24))
            one.link.send(Forward((1, 1), 1, 3, [Chunk([1], 0, [0], samples=1)], hidden))
            assert "not on another card" in (await one.next(BatchFailed)).message

            card.kill()
            await one.next(LinkLost)
            assert "lost the link" in (await zero.next(WorkerFailure)).message
        async with worker.master("/1") as again:
            assert again.report.process != one.report.process
            await route(zero, again, (1, 2))

    [card] = worker.children().values()
    folder = Path(max(each.laddr for each in card.net_connections("unix"))).parent
    card.suspend()
    worker.process.kill()
    await until(lambda: has_ended(card))
    assert not folder.exists()


@pytest.mark.parametrize("worker", [["--device=cpu", "--dtype=bfloat16"]], indirect=True)
async def test_a_draft_model_has_a_process_only_while_it_is_needed(worker, model):
    async with worker.master() as stage:
        await stage.load((1, 1), {"0-3": ""}, "bfloat16")
        assert worker.children() == {}
        async with worker.master(DRAFT_PREFIX) as draft:
            assert (draft.report.name, draft.report.shape) == ("w/draft", None)
            await draft.load((2, 1), {"0-3": ""})
            assert await first_token(draft, draft, (2, 1)) == tiny.greedy(model, PROMPT, 1)[0]
            worker.children()["w/draft"].kill()
            await draft.next(LinkLost)
        assert await first_token(stage, stage, (1, 1))
        async with worker.master(DRAFT_PREFIX) as draft:
            process = worker.children()["w/draft"]
            await draft.load((2, 2), {})
        await until(lambda: has_ended(process), 30)
    worker.process.terminate()
    assert await asyncio.to_thread(worker.process.wait, 60) == 0

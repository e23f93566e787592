"""Two real cards on the CPU, with fakes for CUDA's streams and for the driver's IPC calls."""

import asyncio
import ctypes
import logging
from collections import deque
from contextlib import AsyncExitStack, nullcontext
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cake_planner.layers import LayerRange
from cake_planner.model.memory import Workload
from cake_runtime.batch import Chunk
from cake_runtime.link.connection import MASTER_PATH, dial
from cake_runtime.link.messages import (
    Activations,
    Assignment,
    BatchFailed,
    Cancel,
    Forward,
    Hop,
    Loaded,
    Sampled,
)
from cake_runtime.model.cuda import ipc_buffer
from cake_runtime.model.stage import Stage
from cake_runtime.serving import address_of, listen
from cake_runtime.worker import ipc
from cake_runtime.worker.cards.sockets import dial_unix, listen_unix, socket_path
from cake_runtime.worker.ipc import Ring
from cake_runtime.worker.link_server import WorkerServer
from cake_runtime.worker.runner import ModelRunner
from tests.runtime import tiny
from tests.runtime.worker.test_cards import next_of


class Driver:
    """Its memory is the host's, and a handle is an address."""

    def __init__(self):
        self.allocations, self.open, self.failing, self.corrupts = [], 0, "", False

    def __getattr__(self, name):
        action = getattr(type(self), f"_{name}", lambda *_: None)
        return lambda *arguments: 217 if name == self.failing else action(self, *arguments)

    def _cuMemAlloc_v2(self, pointer, size):
        self.allocations.append(ctypes.create_string_buffer(size.value))
        pointer[0] = ctypes.addressof(self.allocations[-1])

    def _cuMemFree_v2(self, _):
        self.allocations.pop()

    def _cuIpcGetMemHandle(self, handle, pointer):
        ctypes.memmove(handle, bytes(pointer), 8)

    def _cuIpcOpenMemHandle_v2(self, pointer, handle, _):
        ctypes.memmove(pointer, bytes(handle), 8)
        self.open += 1

    def _cuIpcCloseMemHandle(self, _):
        self.open -= 1

    def _cuMemcpyAsync(self, target, source, size, _):
        ctypes.memmove(target.value, source.value, size.value)
        ctypes.memset(target.value, 0, 8 * self.corrupts)


class Cards:
    def __init__(self, model, driver):
        self.model, self.driver, self.epoch, self.handles = model, driver, (1, 0), []

    async def route(self, eager=False):
        self.epoch = 1, self.epoch[1] + 1
        for link, layers, host in (self.zero, "0-1", f"{self.host}/1"), (self.one, "2-3", ""):
            hops = [Hop(LayerRange.parse(layers), host)]
            link.send(Assignment(self.epoch, hops, Workload(64, 1, "float32"), 4, eager))
        await asyncio.gather(next_of(self.zero, Loaded), next_of(self.one, Loaded))

    def send(self, number):
        prompt = [number + 1, 7, 2 * number + 3]
        self.zero.send(Forward(self.epoch, number, 0, [Chunk(prompt, 0, [0], samples=1)]))
        return prompt

    async def run(self, *numbers):
        """Checks the tokens of these batches, and returns which ones went by IPC."""
        for number, prompt in [(number, self.send(number)) for number in numbers]:
            answer = await next_of(self.one, Sampled | BatchFailed)
            assert (answer.batch, answer.tokens) == (number, tiny.greedy(self.model, prompt, 1)[0])
        return [bool(handle) for handle in self.handles[-len(numbers) :]]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = tiny.tiny_model("llama"), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return model, str(folder)


@pytest.fixture
async def cards(saved, monkeypatch, tmp_path_factory):
    stream = SimpleNamespace(cuda_stream=0, synchronize=int, wait_stream=id)
    stream.record_event = lambda: stream
    for name in "Stream", "default_stream", "set_device":
        monkeypatch.setattr(torch.cuda, name, lambda _: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    monkeypatch.setattr(Stage, "release", lambda *_, **__: None)  # Its garbage collection is slow.
    it, folder = Cards(saved[0], Driver()), str(tmp_path_factory.mktemp("s"))
    monkeypatch.setattr(ipc_buffer, "_driver", lambda: it.driver)

    it.runners = sender, _ = [ModelRunner(saved[1], None, "cpu") for _ in range(2)]
    for runner in it.runners:
        runner._overlap_transfers()

    def download(hidden):
        it.handles.append((activations := ModelRunner.download(sender, hidden)).handle)
        return activations

    sender.download = download
    zero, one = (WorkerServer("w", runner, folder=folder) for runner in it.runners)
    listener, path = listen("127.0.0.1:0", "test"), socket_path(folder, "/1")
    it.host = address_of(listener)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(zero.serving_links(listener))
        await stack.enter_async_context(one.serving_privately(listen_unix(path)))
        it.zero = await stack.enter_async_context(dial(it.host, MASTER_PATH, None))
        it.one = await stack.enter_async_context(dial_unix(path, MASTER_PATH))
        yield it


async def test_every_route_shares_one_buffer_and_gives_transformers_tokens(cards, monkeypatch):
    for _ in range(3):
        await cards.route()
        assert await cards.run(0, 1, 2, 3) == [True] * 4
        assert (len(cards.driver.allocations), cards.driver.open) == (1, 1)
    await cards.route(eager=True)
    assert await cards.run(0) == [False] and cards.driver.open == 0
    monkeypatch.setenv(ipc.NO_IPC_VARIABLE, "1")
    await cards.route()
    assert await cards.run(0) == [False]


async def test_batches_that_the_receiver_drops_free_their_room(cards, monkeypatch):
    monkeypatch.setattr(ipc, "Ring", lambda _: Ring(2 * 3 * 4 * cards.model.config.hidden_size))
    await cards.route()
    cards.one.send(Cancel(cards.epoch, [0]))
    receiver = cards.runners[1]
    receiver.upload = lambda batch: (
        ModelRunner.upload(receiver, batch) if batch.batch > 1 else 1 / 0
    )
    cards.send(0), cards.send(1)
    while (await next_of(cards.one, BatchFailed)).batch != 1:
        pass
    assert await cards.run(2) == [False]  # The ring is full of batches that were never read.
    assert [await cards.run(number) for number in range(3, 8)] == [[True]] * 5


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"failing": "cuIpcGetMemHandle"}, "cuIpcGetMemHandle failed"),
        ({"failing": "cuIpcOpenMemHandle_v2"}, "cuIpcOpenMemHandle_v2 failed"),
        ({"corrupts": True}, "a copy between the two GPUs came out wrong"),
    ],
)
async def test_without_working_ipc_activations_go_through_the_host(cards, fault, cause, caplog):
    vars(cards.driver).update(fault)
    with caplog.at_level(logging.INFO, "cake_runtime"):
        await cards.route()
    assert await cards.run(0, 1) == [False] * 2
    assert f"through the host's memory: {cause}" in caplog.text and cards.driver.open == 0


async def test_a_handle_counts_only_from_the_sibling_of_this_route(cards):
    await cards.route()
    await cards.run(0)
    await cards.route()
    await cards.run(0)
    stale, secret = cards.handles[0], cards.handles[1][:16]
    for handle in stale, b"short", secret + (ipc.RING_BYTES - 1).to_bytes(8, "little"):
        hidden = Activations("float32", (1, cards.model.config.hidden_size), bytearray(), handle)
        cards.one.send(Forward(cards.epoch, 9, 2, [Chunk([1], 0, [0], samples=1)], hidden))
        assert "not on another card" in (await next_of(cards.one, BatchFailed)).message
    assert await cards.run(1) == [True]


@given(st.lists(st.tuples(st.integers(-2, 3), st.integers(1, 5000), st.integers(0, 2))))
def test_the_ring_never_overwrites_a_batch_that_is_still_to_be_read(steps):
    ring, unread, number, newest, read = Ring(4096), deque(), 0, -1, -1
    for advance, size, reads in steps:
        number = max(number + advance, 0)
        offset = ring.place(number, size, read)
        held = [span for _, span in unread if span]
        span = None if offset is None else range(offset, offset + size)
        if span:
            assert span.stop <= 4096 and offset % 256 == 0
            assert all(span.stop <= other.start or other.stop <= span.start for other in held)
        else:
            assert read < newest or size > 4096 or number <= newest
        newest = max(newest, number)
        unread.append((number, span))
        for _ in range(min(reads, len(unread))):
            read = unread.popleft()[0]

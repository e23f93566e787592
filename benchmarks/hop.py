"""The processor time that a decoding step costs outside the model, with deltas and without.

The real `FirstStage` and `StageExecutor` run on one thread, around a model that does nothing. The
activations are one number wide, and there are no sockets, because deltas change neither.
"""

import asyncio
import gc
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

import torch

from benchmarks.rows import Row
from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_planner.model.shape import LayerShape, ModelShape
from cake_runtime.batch import Chunk, SamplingParams, StepResult
from cake_runtime.link.connection import Link
from cake_runtime.link.messages import (
    Activations,
    Assignment,
    DeviceReport,
    Forward,
    Hop,
    Loaded,
    Message,
    Sampled,
    decode,
    encode,
)
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.logits_processors import process_logits
from cake_runtime.worker.executor import StageExecutor
from cake_runtime.worker.stage_runner import StageRunner

REQUESTS, TOKENS, STEPS = 64, 8000, 48
PROMPT_WORDS, NEW_SHARE = 1850, 0.15
"""How many different tokens a prompt has, and the share of a reply's that are new."""
REPLY_TOKENS = 1000
"""How many of each request's tokens are its reply so far, which counted penalties apply to."""
TARGET = 0.1

_EPOCH, _VOCABULARY, _CONTEXT = (1, 1), 49_152, 8192
_SHAPE = ModelShape(
    family="llama",
    dtype="bfloat16",
    layer_count=3,
    hidden_size=1,
    intermediate_size=1,
    vocab_size=_VOCABULARY,
    max_context=_CONTEXT,
    heads=1,
    kv_heads=1,
    head_dim=1,
    tied=False,
    layer=LayerShape(1, 1, 1),
)
_CASES = {
    "a repetition penalty": LogitsSettings(repetition_penalty=1.1),
    "all three penalties": LogitsSettings({}, 0.1, 0.5, 1.1),
    "no penalties": None,
}
_STAGES = ("the first stage", "a middle stage", "the last stage")


class _Outbox:
    """Stands in for a link, and keeps the frames of batches."""

    def __init__(self) -> None:
        self.frames: list[bytes] = []
        self.loaded = asyncio.Event()

    def send(self, message: Message) -> None:
        if isinstance(message, Forward | Sampled):
            self.frames.append(encode(message))
        elif isinstance(message, Loaded):
            self.loaded.set()

    def busy_seconds(self) -> float:
        return 0.0


class _SameThread(Executor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        future.set_result(function(*args, **kwargs))
        return future


class _NoModel(StageRunner[None, Activations]):
    """It keeps each batch's chunks, until the next batch frees them."""

    shape = _SHAPE

    def describe(self) -> DeviceReport:
        return DeviceReport("none", "cpu", "none", 0, 0)

    def load(self, *_: Any, **__: Any) -> None:
        pass

    def upload(self, batch: Forward) -> None:
        pass

    def execute(self, layers: LayerRange, batch: Forward, hidden: None) -> StepResult | Activations:
        self.chunks = batch.chunks
        if layers.last == _SHAPE.layer_count - 1:
            return StepResult([0] * REQUESTS)
        return Activations("float32", (REQUESTS, 1), bytearray(4 * REQUESTS))

    def download(self, hidden: Activations) -> Activations:
        return hidden


class _Request:
    def __init__(self, number: int, settings: LogitsSettings | None) -> None:
        self._number, self._random = number, random.Random(number)
        self._words = self._random.sample(range(_VOCABULARY), PROMPT_WORDS)
        # The lengths differ, so that each step begins a block for some of the requests.
        self._tokens = self._random.choices(self._words, k=TOKENS - REPLY_TOKENS + number % 16)
        self._state = settings and LogitsState(self._tokens, settings)
        self._sampling = SamplingParams(0.7, 0.9, seed=number)
        self._blocks = [*range(number - 1, REQUESTS * blocks_for(_CONTEXT), REQUESTS)]
        for _ in range(REPLY_TOKENS):
            self.advance()

    def advance(self) -> None:
        is_new = self._random.random() < NEW_SHARE
        token = self._random.choice(range(_VOCABULARY) if is_new else self._words)
        self._tokens.append(token)
        if self._state:
            self._state.advance(token, None)

    def chunk(self, as_lists: bool) -> Chunk:
        length = len(self._tokens)
        blocks, steering = self._blocks[: blocks_for(length)], self._state and self._state.params()
        if steering and as_lists:  # As before deltas, or the baseline would pay for converting.
            steering = replace(steering, seen=list(steering.seen), bias=dict(steering.bias))
        chunk = Chunk(self._tokens[-1:], length - 1, blocks, 1, self._sampling, steering=steering)
        chunk.request = self._number
        return chunk


class _Pipeline:
    def __init__(self, deltas: bool) -> None:
        self._figures: dict[str, list[float]] = defaultdict(list)
        self.outboxes = [_Outbox() for _ in range(1 + len(_STAGES))]
        first, *links = cast(list[Link], self.outboxes)
        self._first_stage = FirstStage(first, _EPOCH, links if deltas else ())
        self._runners = [_NoModel() for _ in links]
        load = workload(_SHAPE, context=_CONTEXT, concurrency=REQUESTS)
        self.executors = []
        for layer, (link, runner) in enumerate(zip(links, self._runners, strict=True)):
            hops, blocks = [Hop(LayerRange(layer, layer), "")], REQUESTS * blocks_for(_CONTEXT)
            assign = Assignment(_EPOCH, hops, load, blocks, False)
            self.executors.append(StageExecutor(assign, link, runner, _SameThread(), None))

    def __getitem__(self, name: str) -> float:
        """The median, which leaves out the first step, where a delta is as large as the chunks."""
        return statistics.median(self._figures[name])

    async def step(self, number: int, requests: list[_Request], logits: torch.Tensor) -> None:
        chunks = [request.chunk(not self._first_stage.stages) for request in requests]
        with self._timed("the master's sending"):
            self._first_stage.send_batch(number, chunks)
        self._figures["frame"].append(len(self.outboxes[0].frames[0]) / 1024)
        for name, inbox, executor in zip(_STAGES, self.outboxes, self.executors, strict=False):
            with self._timed(name):
                executor.receive(decode(inbox.frames.pop()))
                await asyncio.sleep(0)
        assert isinstance(decode(self.outboxes[-1].frames.pop()), Sampled)
        chunks = self._runners[-1].chunks
        with self._timed("building the ForwardBatch"):
            ForwardBatch.of(chunks, logits.device)
        with self._timed("applying the penalties on a CPU"):
            process_logits(logits, chunks)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._figures[name].append(1000 * (time.thread_time() - began))


async def _measure(settings: LogitsSettings | None) -> list[_Pipeline]:
    """Runs the same steps with deltas and without, in turn, so that noise affects both."""
    requests = [_Request(number, settings) for number in range(1, REQUESTS + 1)]
    pipelines, logits = [_Pipeline(True), _Pipeline(False)], torch.ones(REQUESTS, _VOCABULARY)
    await asyncio.gather(*(box.loaded.wait() for each in pipelines for box in each.outboxes[1:]))
    for number in range(STEPS):
        for pipeline in pipelines:
            await pipeline.step(number, requests, logits)
        for request in requests:
            request.advance()
    await asyncio.gather(*(e.withdraw() for each in pipelines for e in each.executors))
    return pipelines


def hop() -> Iterator[Row]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # Only this thread's time is counted.
    gc.disable()  # A collection would charge the lists of whole chunks to whatever runs next.
    try:
        results = {case: asyncio.run(_measure(settings)) for case, settings in _CASES.items()}
    finally:
        gc.enable()
        torch.set_num_threads(threads)
    for case, (ours, whole) in results.items():
        what = f"{REQUESTS} requests at {TOKENS:,} tokens with {case}"
        target = TARGET if _CASES[case] else None
        for name in ("the master's sending", *_STAGES[1:]):
            against = "a hop with whole chunks", whole["a middle stage"]
            yield Row(f"{what}: {name}", ours[name], *against, "ms", at_most=target, digits=2)
        yield Row(f"{what}: a frame", ours["frame"], "whole chunks", whole["frame"], "KiB")
        others = ["the master's sending", "building the ForwardBatch"]
        for name in others + ["applying the penalties on a CPU"] * bool(_CASES[case]):
            yield Row(f"{what}: {name}", ours[name], "whole chunks", whole[name], "ms", digits=2)

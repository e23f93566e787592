"""The real engines before simulated stages, on a clock that jumps from event to event."""

import asyncio
import math
import selectors
import zlib
from array import array
from collections import defaultdict, deque
from dataclasses import replace

from cake_runtime.batch import StepResult, TokenLogprobs
from cake_runtime.link.messages import Forward, decode, encode
from cake_runtime.master.draft_engine import DraftEngine
from cake_runtime.master.draft_scheduler import DraftScheduler
from cake_runtime.master.engine import Engine
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.scheduler import Request, Scheduler
from cake_runtime.worker.guess_checker import GuessChecker
from cake_runtime.worker.previous_step import PreviousStep
from tests.runtime.fakes import SHAPE, PagedHistory, expected_reply, next_token


class _Clock(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "nothing will ever happen"
        self.now += timeout
        return []


def simulate(coroutine):
    loop, faults = asyncio.SelectorEventLoop(clock := _Clock()), []
    loop.time = lambda: clock.now
    loop.set_exception_handler(lambda _, context: faults.append(context) or loop.stop())
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        try:
            return runner.run(coroutine)
        finally:
            if faults:
                raise faults[0]["exception"]


class Device:
    """Its processes share it equally, and each does one job at a time."""

    def __init__(self):
        self._queues, self._running = defaultdict(deque), {}
        self._updated, self._timer = 0.0, None

    def submit(self, process, job):
        """A job returns its seconds and what follows them, or None if it has been cancelled."""
        self._queues[process].append(job)
        self._advance()

    def _advance(self):
        loop = asyncio.get_running_loop()
        elapsed, self._updated = loop.time() - self._updated, loop.time()
        for job in self._running.values():
            job[0] -= elapsed / len(self._running)
        for process in [process for process, job in self._running.items() if job[0] < 1e-7]:
            self._running.pop(process)[1]()
        for process, queue in self._queues.items():
            while queue and process not in self._running:
                if started := queue.popleft()():
                    self._running[process] = list(started)
        if self._timer:
            self._timer.cancel()
        if left := [seconds * len(self._running) for seconds, _ in self._running.values()]:
            self._timer = loop.call_later(min(left), self._advance)


class Stages:
    """A `FirstStage`, with the pipeline behind it."""

    def __init__(self, engine, model, devices, step, row=0.0, link=0.0):
        self.stages, self.sent, self.dropped = devices, [], 0
        self.is_frozen = self.is_lost = False
        self.model, self.costs, self._engine, self._link = model, (step, row), engine, link
        self._cancelled, self._previous, self._arrival = set(), PreviousStep(), 0
        self._checker = GuessChecker()

    def send_batch(self, batch_id, chunks):
        self.sent.append(frame := decode(encode(Forward((0, 0), batch_id, 0, chunks))))
        self._later(self._arrive, frame, 0)

    def cancel(self, batch_ids):
        self._later(self._cancelled.update, batch_ids)

    def _later(self, call, *arguments):
        loop = asyncio.get_running_loop()
        self._arrival = max(loop.time() + self._link, self._arrival + 1e-9)  # A link keeps order.
        loop.call_at(self._arrival, call, *arguments)

    def _arrive(self, frame, stage):
        def job():
            is_last = stage + 1 == len(self.stages)
            is_refuted = is_last and all(map(self._checker.refutes, frame.chunks))
            if self.is_lost or self.is_frozen or frame.batch in self._cancelled or is_refuted:
                self.dropped += 1
                return None
            (step, row), began = self.costs, asyncio.get_running_loop().time()
            return step + row * (sum(len(c.tokens) for c in frame.chunks) - 1), lambda: done(began)

        def done(began):
            frame.seconds.append(asyncio.get_running_loop().time() - began)
            if stage + 1 < len(self.stages):
                return self._later(self._arrive, frame, stage + 1)
            self._previous.begin(frame)
            result = replace(self.model(frame.chunks), seconds=frame.seconds)
            self._previous.end(result.tokens)
            self._checker.record(frame.chunks, result.tokens)
            return self._later(self._return, frame.batch, result)

        self.stages[stage].submit(self, job)

    def _return(self, batch_id, result):
        if not self.is_lost:
            self._engine.handle_result(batch_id, result)


def served_model(blocks, window=0, short_context=0):
    history = PagedHistory(blocks, window, short_context)
    return lambda chunks: history.result(chunks, history.run(chunks))


def draft_model(blocks, acceptance, window=0):
    """Its confidence varies around `acceptance`, and is how likely it is to be right."""
    history = PagedHistory(blocks, window)

    def run(chunks):
        result = StepResult()
        sampling = [chunk for chunk in chunks if chunk.samples]
        for row, (chunk, token) in enumerate(zip(sampling, history.run(chunks), strict=True)):
            text = history._history(chunk)[: chunk.end]
            assert token == next_token(text), "the draft model's KV cache is unsound"
            noise = zlib.adler32(array("i", text)) * 0x9E3779B97F4A7C15 >> 20
            confidence = ((noise % 1000 + 0.5) / 1000) ** (1 / acceptance - 1)
            result.tokens.append(token if noise // 1000 % 1000 < 1000 * confidence else ord("z"))
            result.logprobs[row] = TokenLogprobs(math.log(max(confidence, 1e-9)), [])
        return result

    return run


class Cluster:
    def __init__(self, stages=1, step=0.02, row=0.0, link=0.0, blocks=500, window=0, **options):
        self.engine = Engine(Scheduler(**{"speculation": False} | options))
        self._short_context = options.get("short_context", 0)
        self.devices = [Device() for _ in range(stages)]
        self._costs, self._blocks, self._window = (step, row, link), blocks, window
        self.stages = self.draft = self.draft_engine = None
        self.fail_over()

    def fail_over(self):
        if self.stages:
            self.stages.is_lost = True
            self.engine.pause()
        model = served_model(self._blocks, self._window, self._short_context)
        depth = len(self.devices)
        self.stages = Stages(self.engine, model, self.devices, *self._costs)
        self.engine.start(self.stages, self._blocks, depth, self._limits(self._blocks, depth))

    def load_draft(self, step, acceptance=0.76, beside=None, blocks=500, row=0.0):
        """`beside` is the stage whose device it shares."""
        if not self.draft_engine:
            scheduler = DraftScheduler(SHAPE.vocab_size, SHAPE.vocab_size)
            self.draft_engine = DraftEngine(scheduler, self.engine.scheduler.speculation)
            self.engine.use_draft(self.draft_engine)
        self.lose_draft()
        device = Device() if beside is None else self.devices[beside]
        model = draft_model(blocks, acceptance, self._window)
        self.draft = Stages(self.draft_engine, model, [device], step, row, self._costs[2])
        self.draft_engine.start(self.draft, blocks, 1, self._limits(blocks, 1))
        self.engine.scheduler.speculation.draft.stage = beside

    def lose_draft(self):
        if self.draft:
            self.draft.is_lost = True
            self.draft_engine.pause()

    async def reply(self, prompt, count, **fields):
        """Checks the reply, and returns its seconds after the first token."""
        request, times = Request(list(prompt), len(prompt) + count, **fields), []
        with self.engine.generate(request) as arrivals:
            async for _ in arrivals:
                times.append(asyncio.get_running_loop().time())
        reply = request.tokens[len(prompt) :]
        assert reply == expected_reply(prompt, len(reply))
        assert len(reply) == count or reply[-1] in request.end_tokens
        return times[-1] - times[0]

    def assert_all_blocks_free(self):
        caches = [self.engine.scheduler, *([self.draft_engine.scheduler.kv] if self.draft else [])]
        for pool in [c.pool for c in caches] + [c.window.pool for c in caches if c.window]:
            assert pool.free == pool.size

    def _limits(self, blocks, depth):
        windows = {"window": self._window, "window_blocks": blocks} if self._window else {}
        return BatchLimits(async_scheduling=depth == 1, cancels=True, **windows)

"""Batches the inputs of all requests to a pooling model, without padding. Pure.

Requests take turns, input by input, so a small one never waits for a large one to finish.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from cake_planner.model.shape import ModelShape
from cake_runtime.batch import StepResult
from cake_runtime.master.kv_cache import BlockPool
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.pooling_job import PoolingJob
from cake_runtime.master.request import FinishReason, Request, ScheduledBatch
from cake_runtime.master.scheduler import Scheduler


@dataclass(eq=False, slots=True, kw_only=True)
class _OpenInput(Request):
    """An input from the time that it is taken from its job until it is done."""

    job: PoolingJob


class PoolingScheduler(ABC):
    def __init__(self, in_flight: deque[ScheduledBatch]) -> None:
        self.in_flight = in_flight
        self.jobs: dict[PoolingJob, dict[Request, int]] = {}
        """The unfinished jobs, in the order of their turns, each with its open inputs' indices."""
        self.isolated: PoolingJob | None = None
        """If set, only this job runs."""
        self._depth, self._limits = 0, BatchLimits()

    @property
    @abstractmethod
    def pool(self) -> BlockPool: ...

    @abstractmethod
    def next_batch(self) -> ScheduledBatch | None: ...

    def reset(self, blocks: int = 0, depth: int = 0, limits: BatchLimits | None = None) -> None:
        """Starts over on a new route. Inputs that are done keep their results."""
        for job, inputs in self.jobs.items():
            while inputs:
                request, index = inputs.popitem()
                self._drop(request)
                job.put_back(index)
        self.in_flight.clear()
        self._depth, self._limits = depth, limits or BatchLimits()

    def add(self, job: PoolingJob) -> None:
        self.jobs[job] = {}

    def end(self, job: PoolingJob, finish: FinishReason, error: str = "") -> None:
        if job.finish is None:
            job.finish, job.error = finish, error
            for request in self.jobs.pop(job):
                self._drop(request)

    def update(self, result: StepResult) -> list[PoolingJob]:
        """Applies the result of the oldest batch, and returns the jobs that it has ended."""
        batch, errors = self.in_flight[0], {}
        live = [*self.live(batch)]
        for position, job in live:
            chunk, (request, _) = batch.chunks[position], batch.owners[position]
            try:
                if result.error is not None:
                    raise ValueError(result.error)
                job.record(self.jobs[job][request], chunk, result.vectors[position])
            except ValueError as error:
                errors[job] = str(error)
            if chunk.samples:
                del self.jobs[job][request]
        self._retire(result.error)
        jobs = dict.fromkeys(job for _, job in live)
        ended = [job for job in jobs if job in errors or job.computed == job.tokens]
        for job in ended:
            self.end(job, "error" if job in errors else "stop", errors.get(job, ""))
        return ended

    def live(self, batch: ScheduledBatch) -> Iterator[tuple[int, PoolingJob]]:
        """The position and the job of each chunk whose result is still wanted."""
        for position, request in batch.live():
            assert isinstance(request, _OpenInput)
            yield position, request.job

    def _runnable(self) -> Collection[PoolingJob]:
        return [self.isolated] if self.isolated and not self.isolated.finish else self.jobs

    def _open(self, job: PoolingJob, index: int) -> Request:
        tokens = list(job.inputs[index].tokens)
        request = _OpenInput(tokens, len(tokens) + 1, job=job)
        self.jobs[job][request] = index
        return request

    @abstractmethod
    def _drop(self, request: Request) -> None:
        """Gives up an open input, whose chunks in flight are then stale."""

    @abstractmethod
    def _retire(self, error: str | None) -> None:
        """Takes the oldest batch out of flight."""


class EncoderScheduler(PoolingScheduler):
    """An encoder's input is one chunk, and needs no KV cache."""

    def __init__(self) -> None:
        super().__init__(deque())

    @property
    def pool(self) -> BlockPool:
        return BlockPool(0)

    def next_batch(self) -> ScheduledBatch | None:
        # A second batch for each device hides the links' latency.
        if len(self.in_flight) >= 2 * self._depth:
            return None
        batch, turns = ScheduledBatch(), deque(job for job in self._runnable() if job.pending)
        while turns and batch.spare_logits:
            job = turns.popleft()
            # The budget may be below the context, which a stage always has room for.
            room = self._limits.tokens - batch.rows if batch.chunks else sys.maxsize
            if (index := job.take(room)) is None:
                continue  # It keeps its place, and so is early in the next batch.
            request = self._open(job, index)
            batch.add(request, request.tokens, samples=1)
            chunk = batch.chunks[-1]
            chunk.request, chunk.second_segment = 0, job.inputs[index].second_segment
            self.jobs[job] = self.jobs.pop(job)
            turns.append(job)
        if not batch.chunks:
            return None
        self.in_flight.append(batch)
        return batch

    def _drop(self, request: Request) -> None:
        request.allocation += 1

    def _retire(self, error: str | None) -> None:
        self.in_flight.popleft()


class DecoderScheduler(PoolingScheduler):
    """Feeds inputs to a `Scheduler`, as prompts whose reply is one token that nobody reads.

    That gives them chunked prefill, KV blocks and the prefix cache.
    """

    def __init__(self, prompts: Scheduler) -> None:
        super().__init__(prompts.in_flight)
        self._prompts = prompts

    @property
    def pool(self) -> BlockPool:
        return self._prompts.pool

    def reset(self, blocks: int = 0, depth: int = 0, limits: BatchLimits | None = None) -> None:
        super().reset(blocks, depth, limits)
        self._prompts.reset(blocks, depth, replace(self._limits, async_scheduling=False))

    def next_batch(self) -> ScheduledBatch | None:
        jobs = self._runnable()
        for job in jobs:
            self._top_up(job, math.ceil(self._limits.tokens * self._depth / len(jobs)))
        return self._prompts.next_batch()

    def _top_up(self, job: PoolingJob, share: int) -> None:
        """A job queues only its share of the next batches, or later jobs would wait behind it."""
        unsent = sum(request.unsent for request in self.jobs[job])
        while unsent < share and (index := job.take(sys.maxsize)) is not None:
            self._prompts.add(request := self._open(job, index))
            unsent += request.unsent

    def _drop(self, request: Request) -> None:
        self._prompts.end(request, "cancelled")

    def _retire(self, error: str | None) -> None:
        self._prompts.update(StepResult([0] * self.in_flight[0].samples, error=error))


def pooling_scheduler(shape: ModelShape, prefix_cache: bool, state_slots: int) -> PoolingScheduler:
    assert shape.pooling
    if shape.pooling.encoder:
        return EncoderScheduler()
    # The other modes need the output of the tokens that a cached prefix would skip.
    prefix_cache &= shape.pooling.mode == "lasttoken"
    return DecoderScheduler(Scheduler(prefix_cache, False, state_slots, shape.short_context))

"""The engine of a pooling model: it keeps the pipeline full of all requests' inputs."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.batch import Chunk, StepResult
from cake_runtime.link.messages import SendStamp
from cake_runtime.master.base_engine import FAILOVER_SECONDS, MAX_QUEUE, BaseEngine, RequestObserver
from cake_runtime.master.dispatcher import Dispatcher
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.limits import DRAFT_ROWS, BatchLimits
from cake_runtime.master.pooling_job import PoolingJob
from cake_runtime.master.pooling_scheduler import PoolingScheduler
from cake_runtime.master.request import ScheduledBatch
from cake_runtime.master.step_costs import StepCosts

MAX_HELD_BYTES = 512 << 20
"""The total size of the open requests' tokens and vectors."""
SMALL_JOB_BYTES = 64 << 10
"""Large requests cannot lock out those of up to this size, which only the queue limits."""


class PoolingEngine(BaseEngine[PoolingJob]):
    def __init__(
        self,
        scheduler: PoolingScheduler,
        failover_seconds: float = FAILOVER_SECONDS,
        max_queue: int = MAX_QUEUE,
    ) -> None:
        super().__init__(failover_seconds, max_queue)
        self.scheduler = scheduler
        self._held_bytes = 0

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts a request's memory, from when it is tokenized until its response is sent."""
        if size > SMALL_JOB_BYTES and self._held_bytes and self._held_bytes + size > MAX_HELD_BYTES:
            raise CakeError("too many inputs are waiting; try again soon", "QueueFull")
        self._held_bytes += size
        try:
            yield
        finally:
            self._held_bytes -= size

    async def run(self, job: PoolingJob, observer: RequestObserver | None = None) -> None:
        """Returns once the job has all its vectors. Cancelling it drops the remaining inputs."""
        self.scheduler.add(job)
        try:
            with self._open(job, observer) as ended:
                self._fit_to_context([job])
                await ended.wait()
        finally:
            self.scheduler.end(job, "cancelled")
            self._fill_pipeline()
        if job.finish == "error":
            raise CakeError(job.error, job.error_reason)

    def report(self, status: MasterStatus) -> None:
        jobs, pool = self.scheduler.jobs, self.scheduler.pool
        status.running = sum(job.sent > 0 for job in jobs)
        status.waiting = len(jobs) - status.running
        status.kv_blocks, status.free_kv_blocks = pool.size, pool.free

    def start(
        self, first_stage: FirstStage, blocks: int, depth: int, limits: BatchLimits | None = None
    ) -> None:
        """Starts on a new route. The inputs that were in flight on the last one are sent again."""
        self._record_start(limits)
        self.scheduler.reset(blocks, depth, limits)
        self._dispatcher = Dispatcher(
            first_stage, self.scheduler.in_flight, StepCosts(DRAFT_ROWS), lambda batch: False
        )
        self._fit_to_context(self.scheduler.jobs)
        self._fill_pipeline()

    def pause(self) -> None:
        scheduler = self.scheduler
        interrupted = {j: j.sent for batch in scheduler.in_flight for _, j in scheduler.live(batch)}
        scheduler.reset()
        self._record_pause(interrupted)

    def handle_result(self, batch: int, result: StepResult, stamp: SendStamp | None = None) -> None:
        dispatcher = self._dispatcher
        if not (dispatcher and (scheduled := dispatcher.receive(batch, result, time.monotonic()))):
            return
        if stamp:
            for chunk, observer in self._observed(scheduled):
                observer.returned(chunk, stamp)
        # Only progress cancels the deadline, or a route that breaks at every replay would be
        # retried for ever.
        if any(scheduled.chunks[position].samples for position, _ in scheduled.live()):
            self._cancel_deadline()
        for each in dispatcher.results(pooled=True):
            for job in self.scheduler.update(each):
                self._wakeups[job].set()
        self._fill_pipeline()

    def _queued(self) -> int:
        return len(self.scheduler.jobs)

    def _fail(
        self, requests: Iterable[PoolingJob], error: str, reason: str = "GenerationFailed"
    ) -> None:
        for job in [job for job in requests if not job.finish]:
            job.error_reason = reason
            self.scheduler.end(job, "error", error)
            self._wakeups[job].set()

    def _fit_to_context(self, jobs: Iterable[PoolingJob]) -> None:
        """A route on fewer devices may have a shorter context than a request was accepted for."""
        if context := self.context:
            error = f"the context has shrunk to {context} tokens, as a device was lost"
            too_long = (job for job in jobs if job.longest > context)
            self._fail(too_long, f"{error}; shorten the inputs")

    def _fill_pipeline(self) -> None:
        scheduler = self.scheduler
        if not scheduler.jobs:
            self._cancel_deadline()
        scheduler.isolated = self.crashes.isolated()
        while self._dispatcher and (batch := scheduler.next_batch()):
            for chunk, observer in self._observed(batch):
                observer.sending(chunk)
            self._dispatcher.send(batch, time.monotonic())

    def _observed(self, batch: ScheduledBatch) -> Iterator[tuple[Chunk, RequestObserver]]:
        """One chunk of each job stands for all that it has in the batch."""
        if self._observers:
            positions = {job: position for position, job in self.scheduler.live(batch)}
            for job, position in positions.items():
                if observer := self._observers.get(job):
                    yield batch.chunks[position], observer

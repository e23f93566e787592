"""Sends a route's batches, cancels those that have become stale, and puts the results in order."""

from collections import deque
from collections.abc import Callable, Iterator

from cake_runtime.batch import StepResult
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.request import ScheduledBatch
from cake_runtime.master.step_costs import StepCosts

_CANCELLED = StepResult(error="cancelled")
"""It fails no request, because a batch is cancelled only if none wants it."""


class Dispatcher:
    def __init__(
        self,
        first_stage: FirstStage,
        in_flight: deque[ScheduledBatch],
        costs: StepCosts,
        is_step: Callable[[ScheduledBatch], bool] = lambda batch: batch.is_decoding,
        first_id: int = 0,
    ) -> None:
        """`in_flight` is a scheduler's, which adds each batch and removes it for its result.

        `costs` learns from each batch that `is_step`.
        """
        self.idle_at = 0.0
        """When the first stage is expected to want another batch."""
        self._first_stage, self._in_flight, self._costs = first_stage, in_flight, costs
        self._is_step, self._next_id = is_step, first_id
        self._sent_at: dict[int, float] = {}
        self._results: dict[int, StepResult] = {}

    def send(self, batch: ScheduledBatch, now: float) -> None:
        self._first_stage.send_batch(self._next_id, batch.chunks)
        self._sent_at[self._next_id] = now
        self._next_id += 1
        self.idle_at = max(self.idle_at, now) + self._costs.period(batch.rows)

    def overlap(self, now: float) -> float:
        """The share of a batch sent now that the first stage has left at the next result."""
        if not (self._in_flight and (sent_at := next(iter(self._sent_at.values()), None))):
            return 0
        rows = self._in_flight[0].rows
        return 1 - (sent_at + self._costs.latency(rows) - now) / self._costs.period(rows)

    def progress(self, now: float) -> Iterator[float]:
        """An estimate of how much of its way through the pipeline each batch has gone."""
        for batch_id, sent_at in self._sent_at.items():
            rows = self._in_flight[batch_id - self._next_id].rows
            yield (now - sent_at) / self._costs.latency(rows)

    def receive(self, batch_id: int, result: StepResult, now: float) -> ScheduledBatch | None:
        """Returns the result's batch, unless that has been cancelled."""
        if (sent_at := self._sent_at.pop(batch_id, None)) is None:
            return None
        batch = self._in_flight[batch_id - self._next_id]
        self._results[batch_id] = result
        if result.error is None and self._is_step(batch):
            self._costs.add(batch.rows, result.seconds, now - sent_at)
        self.idle_at = min(self.idle_at, now + self._costs.period(1))
        return batch

    def results(self, pooled: bool = False) -> Iterator[StepResult]:
        """The results that are due. The scheduler must apply each before it gets the next.

        An error comes straight from the stage that failed, so it can arrive out of order.
        """
        while True:
            self._cancel_stale()
            if not (result := self._results.pop(self._next_id - len(self._in_flight), None)):
                return
            yield (_checked_vectors if pooled else checked)(result, self._in_flight[0])

    def _cancel_stale(self) -> None:
        if not getattr(self._first_stage, "stages", None):
            return
        cancelled, is_followed = [], False
        for back, batch in enumerate(reversed(self._in_flight), 1):
            batch_id = self._next_id - back
            if batch_id in self._sent_at and not (is_followed or any(batch.live())):
                del self._sent_at[batch_id]
                self._results[batch_id] = _CANCELLED
                cancelled.append(batch_id)
            # A placeholder needs the batch before it to have run.
            is_followed = batch_id in self._sent_at and batch.has_placeholders
        if cancelled:
            self._first_stage.cancel(cancelled)


def checked(result: StepResult, batch: ScheduledBatch) -> StepResult:
    """The batch's placeholders must have been resolved, if it has drafts."""
    if result.error is None and len(result.tokens) != batch.samples:
        return StepResult(error="the last stage sent the wrong number of tokens")
    return result


def _checked_vectors(result: StepResult, batch: ScheduledBatch) -> StepResult:
    if result.error is None and len(result.vectors) != len(batch.chunks):
        return StepResult(error="the last stage sent the wrong number of vectors")
    return result

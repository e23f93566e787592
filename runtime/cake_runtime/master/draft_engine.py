"""Runs a draft model beside an engine. To its route, it is an engine of its own."""

import asyncio
import logging
import math
from collections.abc import Callable, Collection, Sequence

from cake_planner.schema.master_status import MasterStatus
from cake_runtime.batch import NOT_FINITE, StepResult
from cake_runtime.link.messages import SendStamp
from cake_runtime.master.dispatcher import Dispatcher, checked
from cake_runtime.master.draft_scheduler import DraftScheduler, is_step
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.limits import DRAFT_ROWS, BatchLimits
from cake_runtime.master.logits_state import NOT_FINITE_ERROR
from cake_runtime.master.request import Request, ScheduledBatch
from cake_runtime.master.speculation import DraftModel, SpeculationPolicy
from cake_runtime.master.step_costs import StepCosts

log = logging.getLogger(__name__)

_PATIENCE = 4
"""A batch waits for a guess for at most this many of the draft model's usual steps."""
LEAST_WAIT_SECONDS = 0.01
_RETRY_SECONDS = 10.0
_PREFILL_SHARE = 1 / 3
"""The most of a shared device's time that goes to reading prompts, since the reply may be short."""
_ROUND_TRIP_SHARE = 0.25
"""If the link takes more than this share of a step, a second step is queued behind the first."""


class DraftEngine:
    def __init__(self, scheduler: DraftScheduler, policy: SpeculationPolicy) -> None:
        self.scheduler = scheduler
        self.context: int | None = None
        self.on_change: Callable[[Sequence[Request]], None] = lambda guessed: None
        self._policy = policy
        self._dispatcher: Dispatcher | None = None
        self._busy_since = math.inf
        """When the draft model last answered or got work, if it has any now."""
        self._steps_from = self._prefills_from = 0.0

    def start(
        self, first_stage: FirstStage, blocks: int, depth: int, limits: BatchLimits | None = None
    ) -> None:
        limits = limits or BatchLimits()
        self.scheduler.reset(blocks, limits)
        self._policy.draft = draft = DraftModel(StepCosts(DRAFT_ROWS), limits.context)
        self._dispatcher = Dispatcher(first_stage, self.scheduler.in_flight, draft.costs, is_step)
        self._busy_since, self._steps_from = math.inf, 0.0

    def pause(self) -> None:
        self._policy.draft = self._dispatcher = None
        self.scheduler.reset()
        self.on_change([])

    def explain_pause(self, cause: str) -> None:
        """No request notices a pause."""

    def record_route(self, processes: Collection[str]) -> None:
        """No request is blamed for a crash."""

    def report(self, status: MasterStatus) -> None:
        pool, status.running = self.scheduler.kv.pool, len(self.scheduler.running)
        status.kv_blocks, status.free_kv_blocks = pool.size, pool.free

    def step(self, running: Sequence[Request], now: float) -> float:
        """Starts the steps that are worth it. Returns until when the next batch waits for them."""
        policy, scheduler, dispatcher = self._policy, self.scheduler, self._dispatcher
        if not (dispatcher and (draft := policy.draft)):
            return 0
        scheduler.synchronize()
        patience = _PATIENCE * (policy.draft_seconds + draft.costs.transit) + LEAST_WAIT_SECONDS
        draft.is_answering = self._steps_from <= now <= self._busy_since + patience
        if not draft.is_answering:
            return 0  # Cancelling and sending again would only lengthen its queue.
        self._apply_results(dispatcher)
        requests = policy.model_users(running)
        awaited = policy.awaited(requests)
        wanted = list(dict.fromkeys(awaited + policy.drafted_ahead(requests)))
        twice = set(policy.drafted_ahead(requests, 1) if draft.stage is None else ())
        if draft.costs.transit > _ROUND_TRIP_SHARE * policy.draft_seconds:
            twice.update(policy.awaited(requests, 1), policy.drafted_ahead(requests, 1))
        while batch := scheduler.next_batch(wanted, twice, now >= self._prefills_from):
            dispatcher.send(batch, now)
        self._busy_since = min(self._busy_since, now) if scheduler.in_flight else math.inf
        return self._busy_since + patience if any(map(scheduler.is_stepping, awaited)) else 0

    def handle_result(self, batch: int, result: StepResult, stamp: SendStamp | None = None) -> None:
        now = asyncio.get_running_loop().time()
        dispatcher, draft = self._dispatcher, self._policy.draft
        if not (dispatcher and draft and (scheduled := dispatcher.receive(batch, result, now))):
            return
        if error := _fault_of(result, scheduled):
            log.warning("Going on without the draft model for %g s: %s", _RETRY_SECONDS, error)
            self._steps_from = now + _RETRY_SECONDS
        elif is_step(scheduled):
            draft.missed_steps = 0
        elif draft.stage is not None:
            seconds = min(sum(result.seconds), now - self._busy_since)
            self._prefills_from = now + seconds * (1 / _PREFILL_SHARE - 1)
        self.scheduler.synchronize()
        guessed = self._apply_results(dispatcher)
        self._busy_since = now if self.scheduler.in_flight else math.inf
        self.on_change(guessed)

    def _apply_results(self, dispatcher: Dispatcher) -> list[Request]:
        guessed = []
        for result in dispatcher.results():
            for request, token, source in self.scheduler.update(result):
                self._policy.add(request, token, source)
                guessed.append(request)
        return guessed


def _fault_of(result: StepResult, batch: ScheduledBatch) -> str:
    return checked(result, batch).error or (NOT_FINITE_ERROR if NOT_FINITE in result.tokens else "")

"""The engine: it feeds the scheduler's batches to the pipeline, and streams each request's
tokens."""

import asyncio
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator
from contextlib import contextmanager

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.batch import Chunk, StepResult
from cake_runtime.link.messages import SendStamp
from cake_runtime.master.base_engine import FAILOVER_SECONDS as FAILOVER_SECONDS
from cake_runtime.master.base_engine import MAX_QUEUE as MAX_QUEUE
from cake_runtime.master.base_engine import BaseEngine
from cake_runtime.master.base_engine import RequestObserver as RequestObserver
from cake_runtime.master.dispatcher import Dispatcher
from cake_runtime.master.draft_engine import DraftEngine
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.output_coalescer import OutputCoalescer
from cake_runtime.master.scheduler import Request, ScheduledBatch, Scheduler

MASK_WAIT_SECONDS = 0.003
"""The next batch waits this long for the grammars' masks. A request whose mask is later misses
that batch, and slows no other."""


class Engine(BaseEngine[Request]):
    def __init__(
        self,
        scheduler: Scheduler,
        failover_seconds: float = FAILOVER_SECONDS,
        max_queue: int = MAX_QUEUE,
    ) -> None:
        super().__init__(failover_seconds, max_queue)
        self.scheduler = scheduler
        self._coalescer = OutputCoalescer()
        self._sent_batches = 0
        self._draft: DraftEngine | None = None
        self._refill: asyncio.TimerHandle | None = None
        self._awaited_masks: set[Request] = set()
        self._mask_timer: asyncio.TimerHandle | None = None

    def use_draft(self, draft: DraftEngine) -> None:
        self._draft, draft.on_change = draft, self._take_guesses

    @contextmanager
    def generate(
        self, request: Request, observer: RequestObserver | None = None
    ) -> Iterator[AsyncIterator[list[int]]]:
        """Yields the reply's tokens as they come. Leaving the context frees the request's KV
        blocks.

        Tokens stay in the request until they are read, so a slow client blocks no other.
        """
        self.scheduler.add(request)
        try:
            with self._open(request, observer) as wakeup:
                self._fit_to_route([request])
                yield _stream_tokens(request, len(request.tokens), wakeup)
        finally:
            self.cancel(request)

    def cancel(self, request: Request) -> None:
        self.scheduler.end(request, "cancelled")
        self._fill_pipeline()

    def mask_ready(self, request: Request, error: str = "") -> None:
        """Takes word that the request's grammar has its next mask, or cannot give one."""
        if error:
            self._fail([request], error)
        if not request.finish:
            self.scheduler.speculation.extend(request)
        if not _awaits_masks(request):
            self._awaited_masks.discard(request)
        self._fill_pipeline()

    def report(self, status: MasterStatus) -> None:
        scheduler = self.scheduler
        status.running, status.waiting = len(scheduler.running), len(scheduler.waiting)
        status.kv_blocks, status.free_kv_blocks = scheduler.pool.size, scheduler.pool.free

    def start(
        self, first_stage: FirstStage, blocks: int, depth: int, limits: BatchLimits | None = None
    ) -> None:
        """Starts on a new route with an empty KV cache. Open requests replay their tokens."""
        self._record_start(limits)
        self.scheduler.reset(blocks, depth, limits)
        costs = self.scheduler.speculation.costs
        self._dispatcher = Dispatcher(
            first_stage, self.scheduler.in_flight, costs, first_id=self._sent_batches
        )
        self._fit_to_route([request for request in self._wakeups if not request.finish])
        self._fill_pipeline()

    def pause(self) -> None:
        batches = self.scheduler.in_flight
        interrupted = {request: request.sent for batch in batches for _, request in batch.live()}
        self.scheduler.reset()
        self._record_pause(interrupted)

    def handle_result(self, batch: int, result: StepResult, stamp: SendStamp | None = None) -> None:
        """Takes a batch's result, applies results in order, and schedules the next batches."""
        dispatcher = self._dispatcher
        if not (dispatcher and (scheduled := dispatcher.receive(batch, result, _now()))):
            return
        if stamp:
            for chunk, observer in self._observed(scheduled):
                observer.returned(chunk, stamp)
        changed = [
            request for each in dispatcher.results() for request in self.scheduler.update(each)
        ]
        for observer in filter(None, map(self._observers.get, changed)):
            observer.advanced()
        self._awaited_masks.update(filter(_awaits_masks, changed))
        self._fill_pipeline()  # First, so that the stages compute while the replies are written.
        self._wake(changed)
        # Only progress cancels the failover deadline. Otherwise a route that breaks at every replay
        # would be retried for ever.
        if changed:
            self._cancel_deadline()

    def _queued(self) -> int:
        return len(self.scheduler.waiting)

    def _fail(
        self, requests: Iterable[Request], error: str, reason: str = "GenerationFailed"
    ) -> None:
        unfinished = [request for request in requests if not request.finish]
        for request in unfinished:
            request.error_reason = reason
            self.scheduler.end(request, "error", error)
        self._wake(unfinished)

    def _fit_to_route(self, requests: Collection[Request]) -> None:
        """A route on fewer devices may lack the vision tower, or have a shorter context."""
        if not self.scheduler.takes_images:
            error = "the pipeline has changed, and has no vision tower now; see notes in /status"
            self._fail((request for request in requests if request.images), error)
        for request in requests if (context := self.context) else ():
            request.limit = min(request.limit, context or request.limit)
            if len(request.tokens) >= request.limit == context:
                error = f"the context has shrunk to {context} tokens, as a device was lost"
                self._fail([request], f"{error}; shorten the prompt")

    def _fill_pipeline(self) -> None:
        if not self._wakeups:
            self._cancel_deadline()
        self.scheduler.isolate(self.crashes.isolated())
        if self._refill:
            self._refill.cancel()
        now, scheduler = _now(), self.scheduler
        if self._draft and self._dispatcher and (speculation := scheduler.speculation).pipelines:
            # The middle of a draft step that begins now.
            speculation.observe_progress(
                self._dispatcher.progress(now + speculation.draft_seconds / 2)
            )
        awaited_until = self._draft.step(scheduler.running, now) if self._draft else 0
        if self._waits_for_masks() or not (dispatcher := self._dispatcher):
            return
        if awaited_until > now:
            self._refill_in(awaited_until - now)
            return
        while batch := scheduler.next_batch():
            self._send(dispatcher, batch, now)
        if not scheduler.speculation.pipelines:
            return
        overlap = dispatcher.overlap(now)
        if dispatcher.idle_at <= now and (batch := scheduler.next_speculative_batch(overlap)):
            self._send(dispatcher, batch, now)
        if dispatcher.idle_at > now:
            self._refill_in(dispatcher.idle_at - now)

    def _send(self, dispatcher: Dispatcher, batch: ScheduledBatch, now: float) -> None:
        for chunk, observer in self._observed(batch):
            observer.sending(chunk)
        dispatcher.send(batch, now)
        self._sent_batches += 1

    def _refill_in(self, seconds: float) -> None:
        self._refill = asyncio.get_running_loop().call_later(seconds, self._fill_pipeline)

    def _take_guesses(self, requests: Iterable[Request]) -> None:
        self._awaited_masks.update(r for r in requests if r.unsent == 1 and _awaits_masks(r))
        self._fill_pipeline()

    def _waits_for_masks(self) -> bool:
        if self._awaited_masks and not self._mask_timer:
            loop = asyncio.get_running_loop()
            self._mask_timer = loop.call_later(MASK_WAIT_SECONDS, self._go_on_without_masks)
        elif self._mask_timer and not self._awaited_masks:
            self._mask_timer.cancel()
            self._mask_timer = None
        return bool(self._awaited_masks)

    def _go_on_without_masks(self) -> None:
        self._awaited_masks.clear()
        self._fill_pipeline()

    def _observed(self, batch: ScheduledBatch) -> Iterator[tuple[Chunk, RequestObserver]]:
        for chunk, (request, _) in zip(batch.chunks, batch.owners, strict=True):
            if observer := self._observers.get(request):
                yield chunk, observer

    def _wake(self, requests: Iterable[Request]) -> None:
        self._coalescer.set(self._wakeups[request] for request in requests)


def _now() -> float:
    try:
        return asyncio.get_running_loop().time()
    except RuntimeError:  # In release 0.1.0, only `generate` needed an event loop.
        return time.monotonic()


def _awaits_masks(request: Request) -> bool:
    state = request.logits_state
    return bool(state and (state.awaits_mask or state.awaits_look_ahead) and not request.finish)


async def _stream_tokens(
    request: Request, read: int, wakeup: asyncio.Event
) -> AsyncIterator[list[int]]:
    while True:
        if tokens := request.tokens[read:]:
            read += len(tokens)
            yield tokens
        elif request.finish == "error":
            raise CakeError(request.error, request.error_reason)
        elif request.finish:
            return
        else:
            wakeup.clear()
            await wakeup.wait()

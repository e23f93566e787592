"""The scheduler: continuous batching, chunked prefill, preemption and speculative decoding.

It is pure: it handles integers, and no tensor, socket or clock.

Batches pass through every stage in order. So the chunks of one prompt can follow each other down
the pipeline, and a freed KV block can go to another request at once.

A single stage would be idle while its tokens go to the master and the next batch comes back. Async
scheduling therefore keeps one more batch in flight, with placeholders that the worker resolves.
Several stages are idle when there are few requests, and speculative batches then fill them.
"""

import math
import sys
from bisect import insort
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from operator import attrgetter

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_SAMPLES, MAX_BATCH_TOKENS
from cake_runtime.batch import NOT_FINITE, Chunk, StepResult, TokenLogprobs
from cake_runtime.master.image_spans import cut_before, cut_by, end_within_budget
from cake_runtime.master.kv_cache import BlockPool
from cake_runtime.master.kv_manager import KvCacheManager
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.logits_state import NOT_FINITE_ERROR
from cake_runtime.master.request import FinishReason as FinishReason
from cake_runtime.master.request import Request as Request
from cake_runtime.master.request import ScheduledBatch as ScheduledBatch
from cake_runtime.master.sliding_window import SlidingWindowManager
from cake_runtime.master.speculation import SpeculationPolicy

MIN_PREFILL_TOKENS = 64
"""A smaller prefill chunk would spend most of its time reading weights."""
_BATCHES_PER_DEVICE = 4
"""Small batches fill and drain a pipeline sooner, so large ones need this many in the backlog."""

_ARRIVAL = attrgetter("arrival")


class Scheduler:
    def __init__(
        self,
        prefix_cache: bool = True,
        speculation: bool = True,
        state_slots: int = 0,
        short_context: int = 0,
        pipelined_speculation: bool = True,
    ) -> None:
        """`state_slots` is how many requests the recurrent layers hold, if the model has any.

        Recurrent state cannot be shared or rolled back, so it turns off prefix caching and
        speculation. A request that outgrows LongRoPE's `short_context` is computed again.
        """
        self._short_context = short_context or sys.maxsize
        self._state_slots = set(range(state_slots))
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.in_flight: deque[ScheduledBatch] = deque()
        self._depth = 0
        self._limits = BatchLimits()
        self._prefix_cache = prefix_cache and not state_slots
        self._kv = KvCacheManager(0, self._limits, self._prefix_cache)
        self.speculation = SpeculationPolicy(speculation and not state_slots, pipelined_speculation)
        self._arrivals = count()
        self._isolated: Request | None = None
        self._shortest_first = False
        """Whether it is the shorter prompts' turn to fill a batch."""
        self._lacks_room = False
        """Whether a group with no running choice could not be admitted to the last batch."""
        self._image_rows = 0
        """The rows that decoding leaves free, for an image that the last batch could not hold."""

    @property
    def pool(self) -> BlockPool:
        return self._kv.pool

    @pool.setter
    def pool(self, pool: BlockPool) -> None:
        self._kv.pool = pool

    @property
    def window(self) -> SlidingWindowManager | None:
        return self._kv.window

    @property
    def takes_images(self) -> bool:
        """While there is no route, a request with images waits for the next one."""
        return self._limits.images or not self._depth

    def reset(self, blocks: int = 0, depth: int = 0, limits: BatchLimits | None = None) -> None:
        """Starts over with an empty KV cache, on a route that runs `depth` batches at once.

        Running requests are preempted: they keep their tokens, and recompute them as a longer
        prompt.
        """
        while self.running:
            self._preempt(self.running[-1])
        self.in_flight.clear()
        self._depth, self._limits = depth, limits or BatchLimits()
        self._kv = KvCacheManager(blocks, self._limits, self._prefix_cache)
        self.speculation.reset(depth, self._limits)

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        request.long_rope = len(request.tokens) > self._short_context
        if self.waiting and (previous := self.waiting[-1]).has_input_of(request):
            # Hashing a long prompt again for each of its choices would stall every stream.
            request.block_hashes = list(self._kv.prefix_hashes(previous))
        self.waiting.append(request)

    def isolate(self, request: Request | None) -> None:
        """Runs only this request until it finishes, or every request again if it is None."""
        if request is not self._isolated:
            self._isolated = request
            while request and self.running:
                self._preempt(self.running[-1])

    def end(self, request: Request, finish: FinishReason, error: str = "") -> None:
        if request.finish is None:
            request.finish, request.error = finish, error
            (self.running if request.block_table else self.waiting).remove(request)
            self._kv.free(request)

    def next_batch(self) -> ScheduledBatch | None:
        ahead, busy = self._may_run_ahead(), self._busy
        # Extra batches in flight hide the links' latency. That pays off in prefill, which can fill
        # any number of batches. Decoding requests would only be spread thinner, and wait longer.
        is_full = busy >= self._depth and not ahead
        if is_full and (busy >= 2 * self._depth or any(r.unsent <= 1 for r in self.running)):
            return None
        if self._lacks_room and (extras := _firsts_and_extras(self.running)[1]):
            self._preempt(extras[-1])
        batch, self._lacks_room = ScheduledBatch(), False
        self._add_decodes(batch, self.in_flight[0] if ahead else ScheduledBatch())
        self._add_prefills(batch, admitting=ahead or busy < self._depth)
        # Prompts may hold all the windowed layers' blocks between them, and each need one more.
        while not (batch.chunks or self.in_flight) and self._is_stalled():
            self._preempt(self.running[-1])
            self._add_prefills(batch, admitting=False)
        if not batch.chunks:
            return None
        self.in_flight.append(batch)
        return batch

    def next_speculative_batch(self, overlap: float = 0) -> ScheduledBatch | None:
        """Guesses behind those in flight, for a first stage that `next_batch` leaves idle.

        If a guess in flight is wrong, the correction waits for the share `overlap` of this batch.
        """
        if not self.speculation.pipelines or len(self.in_flight) >= 2 * self._depth:
            return None
        batch = ScheduledBatch(speculative=True)
        for request in self.running:
            if not self.speculation.continues(request, overlap):
                continue
            room = self.speculation.spare_rows - batch.rows
            if room < 0 or request.sent + 1 >= self._limit(request):
                continue
            if self._kv.extend(request, request.sent + 1):
                self._add_decode(batch, request, room)
        if not batch.chunks:
            return None
        self.in_flight.append(batch)
        return batch

    def update(self, result: StepResult) -> list[Request]:
        """Applies the result of the oldest batch, and returns the requests that it changed."""
        batch = self.in_flight.popleft()
        if result.error is not None:
            return self._fail(batch, result.error, result.at_fault)
        tokens, scores, row, changed = result.tokens, result.logprobs, 0, []
        accepted = 0
        if batch.scored:
            changed = self._record_prompt_scores(batch, result)
        for chunk, (request, allocation) in zip(batch.chunks, batch.owners, strict=True):
            sampled, row = tokens[row : row + chunk.samples], row + chunk.samples
            if request.allocation != allocation:
                continue
            if sampled:
                own = (
                    map(scores.get, range(row - chunk.samples, row))
                    if request.logits_state
                    else None
                )
                accepted -= len(request.tokens)
                self._accept(request, chunk, sampled, own)
                accepted += len(request.tokens)
                changed.append(request)
            else:
                self._kv.record_computed(request, chunk.end)
        if self._limits.async_scheduling and self.in_flight:
            self.in_flight[0].resolve_placeholders(batch, tokens)
        self.speculation.observe_load(sum(request.unsent <= 1 for request in self.running))
        if accepted and batch.is_decoding:
            self.speculation.observe_step(batch, accepted)
        for request in changed if self.speculation.spare_rows else ():
            if request.block_table:
                self.speculation.extend(request)
        return changed

    @property
    def _busy(self) -> int:
        """How many batches in flight count against the pipeline's depth."""
        return sum(not batch.speculative for batch in self.in_flight)

    def _fail(self, batch: ScheduledBatch, error: str, at_fault: int | None) -> list[Request]:
        """If one chunk is at fault, the other requests are computed again."""
        failed, is_known = [], at_fault in range(len(batch.chunks))
        for index, request in list(batch.live()):
            if is_known and index != at_fault:
                self._preempt(request)
            else:
                self.end(request, "error", error)
                failed.append(request)
        return failed

    def _record_prompt_scores(self, batch: ScheduledBatch, result: StepResult) -> list[Request]:
        """Returns the requests that failed."""
        failed = []
        for index, request in batch.live():
            scoring, state = batch.chunks[index].scoring, request.logits_state
            if not (scoring and state):
                continue
            if error := state.add_prompt_scores(scoring, result.prompt_logprobs.get(index, [])):
                self.end(request, "error", error)
                failed.append(request)
        return failed

    def _is_stalled(self) -> bool:
        is_full = self.window is not None and self.window.pool.free < len(self.running)
        return is_full and len(self.running) > 1 and all(r.unsent > 1 for r in self.running)

    def _limit(self, request: Request) -> int:
        """The longest that the request may become with the keys that it has now."""
        return request.limit if request.long_rope else min(request.limit, self._short_context + 1)

    def _may_run_ahead(self) -> bool:
        if not self._limits.async_scheduling or len(self.in_flight) != 1:
            return False
        if self._limits.waits_for_drafts and any(c.samples > 1 for c in self.in_flight[0].chunks):
            return False
        # A grammar's mask depends on the last token. If the other requests ran ahead, a request
        # with a grammar would get only every other step.
        if any(r.logits_state and r.has_grammar and r.unsent <= 1 for r in self.running):
            return False
        return not self.speculation.model_users(self.running)  # A draft model needs that token too.

    def _add_decodes(self, batch: ScheduledBatch, previous: ScheduledBatch) -> None:
        pending = {
            request: index
            for index, request in previous.live()
            if request.unsent <= 0 and request.sent + 1 < self._limit(request)
        }
        # Each batch takes an even share. If the first took every request, other stages would be
        # idle.
        by_priority = list(chain(*_firsts_and_extras(self.running)))
        decoding = [request for request in by_priority if request.unsent <= 1]
        share = min(math.ceil(len(decoding) / self._depth), MAX_BATCH_SAMPLES)
        ready = [r for r in decoding if (r.unsent == 1 or r in pending) and not r.awaits_mask]
        spare_rows = self.speculation.spare_rows
        if self._image_rows:
            share = min(share, max(self._limits.tokens - self._image_rows - spare_rows, 0))
        del ready[share:]
        for number, request in enumerate(ready):
            follows = pending.get(request)
            # A step that is scheduled ahead may not be needed, and a chunk in flight may free a
            # window's blocks. So neither is a reason to preempt a request.
            has_room = False
            while request.block_table:
                has_room = self._kv.extend(request, request.sent + 1)
                if has_room or follows is not None or request.computed < request.sent:
                    break
                self._preempt(by_priority.pop())
            if has_room and request.guesses.tokens:
                left = spare_rows - (batch.rows - len(batch.chunks))
                self._add_decode(batch, request, math.ceil(left / (len(ready) - number)), follows)
            elif has_room:
                batch.add(request, request.tokens[-1:], 1, follows)

    def _add_prefills(self, batch: ScheduledBatch, admitting: bool) -> None:
        """Batches alternate between the oldest prompts and any much shorter ones behind them.

        So a short prompt never waits for a long one to finish, and a long one gets at least every
        other batch.
        """
        firsts, extras = _firsts_and_extras(self.waiting, self.running)
        waiting = (firsts or extras)[:MAX_BATCH_SAMPLES]
        if self._isolated and not self._isolated.finish:
            waiting = [] if self._isolated.block_table else [self._isolated]
        queue = sorted((*(r for r in self.running if r.unsent > 1), *waiting), key=_ARRIVAL)
        backlog = sum(request.unsent for request in queue)
        share = max(math.ceil(backlog / self._depth), MIN_PREFILL_TOKENS)
        end = min(batch.rows + share, self._limits.tokens)
        if self._depth > 1:
            end = min(end, max(backlog // (_BATCHES_PER_DEVICE * self._depth), MAX_BATCH_TOKENS))
        room = end - batch.rows
        shorter = self._shorter_prompts(queue) if self._shortest_first and len(queue) > 1 else []
        if self._fill(batch, shorter, room, admitting=True):
            self._shortest_first = False
        else:
            # A batch beyond the pipeline's depth admits no new request in this order, because it
            # would miss the prefix cache for blocks that are still in flight.
            self._image_rows = 0
            self._fill(batch, queue, room, admitting)
            self._shortest_first = True

    def _shorter_prompts(self, queue: Sequence[Request]) -> list[Request]:
        """The prompts with at most half as much left to compute as the oldest, shortest first."""
        # The first waiting request may lack KV blocks. Once the older requests have finished, no
        # other is admitted before it, or it could wait for ever.
        first = next((request for request in queue if not request.block_table), None)
        if first and not (self.running and self.running[0].arrival < first.arrival):
            queue = [request for request in queue if request.block_table or request is first]
        left = {request: self._cost_left(request) for request in queue}
        if sum(left.values()) <= self._limits.tokens:
            return []
        return sorted((r for r in queue if 2 * left[r] <= left[queue[0]]), key=left.__getitem__)

    def _cost_left(self, request: Request) -> int:
        """An estimate of the budget that the rest of a prompt needs, given the prefix cache."""
        start = request.sent if request.block_table else self._kv.cached_tokens(request)
        end = len(request.tokens)
        cost = (end - start) * self._limits.token_cost((start + end) // 2)
        if unscored := request.unscored:  # It fills a batch with logits, whatever the budget.
            rows = end - max(start, unscored.start)
            return max(cost, rows * self._limits.tokens // MAX_BATCH_SAMPLES)
        return cost

    def _fill(
        self, batch: ScheduledBatch, queue: Sequence[Request], room: int, admitting: bool
    ) -> bool:
        """Adds prefill chunks that cost up to `room` tokens. Returns whether it added any."""
        rows, cost = batch.rows, 0
        for request in queue:
            if cost >= room or batch.spare_logits <= 0:
                break
            if not (request.block_table or (admitting := admitting and self._admit(request))):
                continue
            # A scored token also goes through the LM head and a softmax.
            weight = self._limits.token_cost(request.sent) + bool(request.unscored)
            # A late chunk costs more for each token, so the whole budget is its limit.
            size = min(room - cost, max((self._limits.tokens - cost) // weight, MIN_PREFILL_TOKENS))
            # The last token is sampled, so it needs the mask.
            whole = request.unsent - request.awaits_mask
            end = request.sent + min(size, whole)
            if unscored := request.unscored:
                end = min(end, max(request.sent, unscored.start) + batch.spare_logits)
            if request.images:
                end = self._end_around_images(batch, request, end)
                size = end - request.sent
            # Each other request may need one block.
            end = self._kv.extend_window(request, end, spare=len(self.running) - 1)
            if tokens := request.tokens[request.sent : cut_before(request.images, end)]:
                batch.add(request, tokens, samples=int(len(tokens) == request.unsent))
                cost += len(tokens) * weight
            if size < whole:  # The next prompt may be equal, and would miss the prefix cache.
                break
        return batch.rows > rows

    def _end_around_images(self, batch: ScheduledBatch, request: Request, end: int) -> int:
        """A chunk takes all of a bidirectional image if the batch can hold that, or else none."""
        end = end_within_budget(request.images, request.sent, end, batch.image_bytes)
        if not (image := cut_by(request.images, end)):
            return end
        if batch.rows + image.end - request.sent <= self._limits.tokens:
            return image.end
        if image.start == request.sent:
            self._image_rows = image.end - image.start
        return image.start

    def _admit(self, request: Request) -> bool:
        if len(self.running) >= (len(self._state_slots) or MAX_BATCH_SAMPLES * self._depth):
            return self._refuse(request)
        hashes = self._kv.prefix_hashes(request)
        shared = self.pool.find_cached_prefix(hashes)
        ahead = self._limits.async_scheduling or self._busy >= self._depth
        if ahead and self._is_being_cached(hashes, len(shared)):
            return False
        # Keep a free block for each running request, or the new one would be preempted at once.
        if not self._kv.allocate(request, shared, spare=len(self.running)):
            return self._refuse(request)
        if self._state_slots:
            request.state_slot = min(
                self._state_slots - {other.state_slot for other in self.running}
            )
        if request.cached_tokens is None:
            request.cached_tokens = request.sent
        self.waiting.remove(request)
        insort(self.running, request, key=_ARRIVAL)
        return True

    def _refuse(self, request: Request) -> bool:
        self._lacks_room |= bool(_firsts_and_extras([request], self.running)[0])
        return False

    def _is_being_cached(self, hashes: Sequence[bytes], index: int) -> bool:
        """Whether a batch in flight is computing the block at `index` of the same prefix."""
        return index < len(hashes) and any(
            chunk.start < (index + 1) * BLOCK_TOKENS <= chunk.end
            and other.block_hashes[index : index + 1] == [hashes[index]]
            for batch in self.in_flight
            for chunk, (other, _) in zip(batch.chunks, batch.owners, strict=True)
        )

    def _add_decode(
        self, batch: ScheduledBatch, request: Request, most: int, follows: int | None = None
    ) -> None:
        """Adds the request's next row, which has a KV block, and up to `most` draft tokens."""
        # Beyond the last token comes a guess, or else a placeholder that the worker will replace.
        index = -request.unsent
        guessed = request.guesses.tokens[index : index + 1] if index >= 0 else []
        most = min(most, self._limit(request) - request.sent - 2, batch.spare_logits - 1)
        drafts = self.speculation.drafts(request, most)
        if drafts and not self._kv.extend(request, request.sent + 1 + len(drafts)):
            drafts = []
        batch.add(request, (guessed or request.tokens[-1:]) + drafts, 1 + len(drafts), follows)

    def _accept(
        self,
        request: Request,
        chunk: Chunk,
        sampled: Sequence[int],
        scores: Iterator[TokenLogprobs | None] | None,
    ) -> None:
        finish: FinishReason | None = None
        was_guessed, guesses = False, request.guesses
        for token in chunk.accepted(sampled):
            if token == NOT_FINITE:
                self.end(request, "error", NOT_FINITE_ERROR)
                return
            if (
                request.logits_state
                and scores
                and (fault := request.logits_state.advance(token, next(scores)))
            ):
                self.end(request, "error", fault)
                return
            was_sent = guesses.tokens and request.unsent < 0
            was_guessed = guesses.verify(token)
            if was_sent:
                self.speculation.outcomes["accepted" if was_guessed else "rejected"] += 1
            request.tokens.append(token)
            if token in request.end_tokens:
                finish = "stop"
            elif len(request.tokens) >= request.limit:
                finish = "length"
            if finish:
                break
        if not was_guessed and request.unsent <= 0:
            request.sent = len(request.tokens) - 1
            for later in self.in_flight:
                if later.speculative:
                    later.discard(request)
        self._kv.record_computed(request, len(request.tokens) - 1)
        if finish:
            self.end(request, finish)
        elif len(request.tokens) > self._short_context and not request.long_rope:
            request.long_rope, request.block_hashes = True, []
            self._preempt(request)

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        self._kv.free(request)
        insort(self.waiting, request, key=_ARRIVAL)


def _firsts_and_extras(
    requests: Iterable[Request], running: Iterable[Request] = ()
) -> tuple[list[Request], list[Request]]:
    """Separates each group's first choice, unless one is `running`, from its other choices.

    Extra choices are admitted last and preempted first, so a large `n` crowds out no other client.
    """
    seen = {request.group for request in running}
    firsts: list[Request] = []
    extras: list[Request] = []
    for request in requests:
        (extras if request.group is not None and request.group in seen else firsts).append(request)
        seen.add(request.group)
    return firsts, extras

"""The scheduler: continuous batching, chunked prefill, preemption and n-gram speculation.

It is pure: it handles integers, and no tensor, socket or clock.

Batches pass through every stage in order. So the chunks of one prompt can follow each other down
the pipeline, and a freed KV block can go to another request at once.

A single stage would be idle while its tokens go to the master and the next batch comes back. Async
scheduling therefore keeps one more batch in flight, with placeholders that the worker resolves.
"""

import math
import sys
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter
from typing import Literal

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_SAMPLES, MAX_BATCH_TOKENS, blocks_for
from cake_runtime.batch import (
    NOT_FINITE,
    Chunk,
    SamplingParams,
    StepResult,
    TokenLogprobs,
    resolve_placeholders,
)
from cake_runtime.master.kv_cache import BlockPool, extend_block_hashes
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.logits_state import NOT_FINITE_ERROR, LogitsState
from cake_runtime.master.ngram_proposer import NgramProposer
from cake_runtime.master.sliding_window import SlidingWindowManager, WindowTable

MIN_PREFILL_TOKENS = 64
"""A smaller prefill chunk would spend most of its time reading weights."""
_BATCHES_PER_DEVICE = 4
"""Small batches fill and drain a pipeline sooner, so large ones need this many in the backlog."""

FinishReason = Literal["stop", "length", "cancelled", "error"]

_ARRIVAL = attrgetter("arrival")


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]
    """The prompt, then the reply so far."""
    limit: int
    """The longest that `tokens` may become, prompt included."""
    sampling: SamplingParams | None = None
    end_tokens: Collection[int] = ()
    logits_state: LogitsState | None = None
    finish: FinishReason | None = None
    error: str = ""
    cached_tokens: int | None = None
    """How many of the prompt's tokens were found in the prefix cache."""
    block_table: list[int] = field(default_factory=list)
    state_slot: int = 0
    """The request's slot in the state of recurrent layers."""
    sent: int = 0
    """How many tokens are in the KV cache, or in a batch in flight."""
    allocation: int = 0
    """Rises whenever the request's blocks are freed, which marks its chunks in flight as stale."""
    block_hashes: list[bytes] = field(default_factory=list)
    cached_blocks: int = 0
    """How many of the request's blocks are in the prefix cache."""
    proposer: NgramProposer = field(default_factory=NgramProposer)
    arrival: int = 0
    """The order in which requests were added. `waiting` and `running` are sorted by it."""
    error_reason: str = "GenerationFailed"
    group: object = None
    """What the choices of one API request have in common. They count as one client."""
    computed: int = 0
    """How many tokens are in the KV cache, as of the last result."""
    window_table: WindowTable | None = None
    long_rope: bool = False

    @property
    def unsent(self) -> int:
        return len(self.tokens) - self.sent

    @property
    def has_grammar(self) -> bool:
        return self.logits_state is not None and self.logits_state.has_grammar

    @property
    def awaits_mask(self) -> bool:
        return self.logits_state is not None and self.logits_state.awaits_mask

    @property
    def unscored(self) -> range | None:
        """The positions of the prompt whose log-probabilities are still wanted, if any."""
        return self.logits_state.unscored if self.logits_state else None


@dataclass(slots=True)
class ScheduledBatch:
    chunks: list[Chunk] = field(default_factory=list)
    owners: list[tuple[Request, int]] = field(default_factory=list)
    """Each chunk's request, and that request's `allocation` when the chunk was scheduled."""
    rows: int = 0
    samples: int = 0
    scored: int = 0

    @property
    def spare_logits(self) -> int:
        """How many more positions may be sampled or scored, within the last stage's memory."""
        return MAX_BATCH_SAMPLES - self.samples - self.scored

    def add(
        self, request: Request, tokens: list[int], samples: int, follows: int | None = None
    ) -> None:
        start, request.sent = request.sent, request.sent + len(tokens)
        blocks = request.block_table[: blocks_for(request.sent)]
        chunk = Chunk(
            tokens, start, blocks, samples, request.sampling, request.state_slot, follows=follows
        )
        chunk.long_rope = request.long_rope
        if request.window_table:
            chunk.window_blocks = request.window_table.through(request.sent)
        if state := request.logits_state:
            chunk.steering = state.params() if samples else None
            chunk.scoring = state.scoring(start, request.sent)
            self.scored += chunk.scored
        self.chunks.append(chunk)
        self.owners.append((request, request.allocation))
        self.rows += len(tokens)
        self.samples += samples

    def resolve_placeholders(self, earlier: "ScheduledBatch", sampled: Sequence[int]) -> None:
        """Resolves this batch's placeholders, as the worker has done."""
        resolve_placeholders(self.chunks, earlier.chunks, sampled)
        self.rows = sum(len(chunk.tokens) for chunk in self.chunks)
        self.samples = sum(chunk.samples for chunk in self.chunks)
        for chunk, (request, allocation) in zip(self.chunks, self.owners, strict=True):
            if request.allocation == allocation:
                request.sent = chunk.end


class Scheduler:
    def __init__(
        self,
        prefix_cache: bool = True,
        speculation: bool = True,
        state_slots: int = 0,
        short_context: int = 0,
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
        self.pool = BlockPool(0)
        self.window: SlidingWindowManager | None = None
        self._depth = 0
        self._limits = BatchLimits()
        self._prefix_cache = prefix_cache and not state_slots
        self._speculation = speculation and not state_slots
        self._arrivals = count()
        self._isolated: Request | None = None
        self._shortest_first = False
        """Whether it is the shorter prompts' turn to fill a batch."""
        self._lacks_room = False
        """Whether a group with no running choice could not be admitted to the last batch."""

    def reset(self, blocks: int = 0, depth: int = 0, limits: BatchLimits | None = None) -> None:
        """Starts over with an empty KV cache, on a route that runs `depth` batches at once.

        Running requests are preempted: they keep their tokens, and recompute them as a longer
        prompt.
        """
        while self.running:
            self._preempt(self.running[-1])
        self.in_flight.clear()
        self.pool, self._depth = BlockPool(blocks), depth
        self._limits = limits = limits or BatchLimits()
        self.window = None
        if limits.window_blocks:
            self.window = SlidingWindowManager(limits.window, limits.window_blocks)

    def add(self, request: Request) -> None:
        request.arrival = next(self._arrivals)
        request.long_rope = len(request.tokens) > self._short_context
        if self.waiting and (previous := self.waiting[-1]).tokens == request.tokens:
            # Hashing a long prompt again for each of its choices would stall every stream.
            request.block_hashes = list(self._prefix_hashes(previous))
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
            self._free_blocks(request)

    def next_batch(self) -> ScheduledBatch | None:
        ahead = self._may_run_ahead()
        # Extra batches in flight hide the links' latency. That pays off in prefill, which can fill
        # any number of batches. Decoding requests would only be spread thinner, and wait longer.
        if (
            not ahead
            and len(self.in_flight) >= self._depth
            and (len(self.in_flight) >= 2 * self._depth or any(r.unsent <= 1 for r in self.running))
        ):
            return None
        if self._lacks_room and (extras := _firsts_and_extras(self.running)[1]):
            self._preempt(extras[-1])
        batch, self._lacks_room = ScheduledBatch(), False
        self._add_decodes(batch, self.in_flight[0] if ahead else ScheduledBatch())
        self._add_prefills(batch, admitting=ahead or len(self.in_flight) < self._depth)
        # Prompts may hold all the windowed layers' blocks between them, and each need one more.
        while not (batch.chunks or self.in_flight) and self._is_stalled():
            self._preempt(self.running[-1])
            self._add_prefills(batch, admitting=False)
        if not batch.chunks:
            return None
        self.in_flight.append(batch)
        return batch

    def update(self, result: StepResult) -> list[Request]:
        """Applies the result of the oldest batch, and returns the requests that it changed."""
        batch = self.in_flight.popleft()
        if result.error is not None:
            return self._fail(batch, result.error)
        tokens, scores, row, changed = result.tokens, result.logprobs, 0, []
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
                self._accept(request, chunk, sampled, own)
                changed.append(request)
            else:
                self._record_computed(request, chunk.end)
        if self._limits.async_scheduling and self.in_flight:
            self.in_flight[0].resolve_placeholders(batch, tokens)
        return changed

    def _fail(self, batch: ScheduledBatch, error: str) -> list[Request]:
        failed = [
            request for request, allocation in batch.owners if request.allocation == allocation
        ]
        for request in failed:
            self.end(request, "error", error)
        return failed

    def _record_prompt_scores(self, batch: ScheduledBatch, result: StepResult) -> list[Request]:
        """Returns the requests that failed."""
        failed = []
        for index, (request, allocation) in enumerate(batch.owners):
            scoring, state = batch.chunks[index].scoring, request.logits_state
            if not (scoring and state and request.allocation == allocation):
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
        return not any(r.unsent <= 1 and r.has_grammar for r in self.running)

    def _add_decodes(self, batch: ScheduledBatch, previous: ScheduledBatch) -> None:
        pending = {
            request: index
            for index, (request, allocation) in enumerate(previous.owners)
            if request.allocation == allocation
            and request.unsent <= 0
            and request.sent + 1 < self._limit(request)
        }
        # Each batch takes an even share. If the first took every request, other stages would be
        # idle.
        by_priority = list(chain(*_firsts_and_extras(self.running)))
        decoding = [request for request in by_priority if request.unsent <= 1]
        share = min(math.ceil(len(decoding) / self._depth), MAX_BATCH_SAMPLES)
        ready = [r for r in decoding if (r.unsent == 1 or r in pending) and not r.awaits_mask]
        del ready[share:]
        room = self._limits.draft_rows - len(ready) if self._speculation else 0
        for request in ready:
            follows = pending.get(request)
            # A step that is scheduled ahead may not be needed, and a chunk in flight may free a
            # window's blocks. So neither is a reason to preempt a request.
            has_room = False
            while request.block_table:
                has_room = self._extend_block_table(request, request.sent + 1)
                if has_room or follows is not None or request.computed < request.sent:
                    break
                self._preempt(by_priority.pop())
            if not has_room:
                continue
            tokens = self._decode_tokens(
                request, room, None if follows is None else previous.chunks[follows]
            )
            room -= len(tokens) - 1
            batch.add(request, tokens, len(tokens), follows)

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
        start = request.sent
        if not request.block_table:
            hashes = self._prefix_hashes(request)
            start = bisect_left(hashes, True, key=self.pool.lacks) * BLOCK_TOKENS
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
            if self.window and request.window_table:  # Each other request may need one block.
                end = self.window.extend(request.window_table, end, spare=len(self.running) - 1)
            if tokens := request.tokens[request.sent : end]:
                batch.add(request, tokens, samples=int(len(tokens) == request.unsent))
                cost += len(tokens) * weight
            if size < whole:  # The next prompt may be equal, and would miss the prefix cache.
                break
        return batch.rows > rows

    def _prefix_hashes(self, request: Request) -> list[bytes]:
        """Logits are not cached, so the last token always runs, as does each that is unscored."""
        if self._prefix_cache:
            _hash_blocks(request, len(request.tokens) - 1)
        if unscored := request.unscored:
            return request.block_hashes[: unscored.start // BLOCK_TOKENS]
        return request.block_hashes

    def _admit(self, request: Request) -> bool:
        if len(self.running) >= (len(self._state_slots) or MAX_BATCH_SAMPLES * self._depth):
            return self._refuse(request)
        hashes = self._prefix_hashes(request)
        shared = self.pool.find_cached_prefix(hashes)
        ahead = self._limits.async_scheduling or len(self.in_flight) >= self._depth
        if ahead and self._is_being_cached(hashes, len(shared)):
            return False
        if not self._allocate(request, shared):
            return self._refuse(request)
        if self._state_slots:
            request.state_slot = min(
                self._state_slots - {other.state_slot for other in self.running}
            )
        request.sent = request.cached_blocks * BLOCK_TOKENS
        if request.cached_tokens is None:
            request.cached_tokens = request.sent
        self.waiting.remove(request)
        insort(self.running, request, key=_ARRIVAL)
        return True

    def _allocate(self, request: Request, shared: list[int]) -> bool:
        """Gives a waiting request its block tables, which begin with the cached prefix."""
        hashes, tokens, cached = request.block_hashes, len(request.tokens), len(shared)
        # Keep a free block for each running request, or the new one would be preempted at once.
        spare = len(self.running)
        if self.window:
            cached = self.window.usable_prefix(hashes, cached)
        fresh = blocks_for(tokens) - cached
        if not self.pool.has_room(fresh + spare, shared[:cached]):
            return False
        if self.window:
            request.window_table = self.window.admit(hashes, cached, len(shared), tokens, spare)
            if request.window_table is None:
                return False
        request.block_table = self.pool.allocate(fresh, shared[:cached]) or []
        request.cached_blocks = cached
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

    def _decode_tokens(self, request: Request, room: int, previous: Chunk | None) -> list[int]:
        """The input of a decoding step: the last token or its placeholder, then any draft
        tokens."""
        plain, most = request.tokens[-1:], min(room, self._limit(request) - request.sent - 2)
        if most <= 0 or (request.logits_state and not request.logits_state.takes_drafts):
            return plain
        if previous:
            tokens = request.proposer.propose_ahead(request.tokens, previous.drafts, most) or plain
        else:
            tokens = plain + request.proposer.propose(request.tokens, most)
        return tokens if self._extend_block_table(request, request.sent + len(tokens)) else plain

    def _accept(
        self,
        request: Request,
        chunk: Chunk,
        sampled: Sequence[int],
        scores: Iterator[TokenLogprobs | None] | None,
    ) -> None:
        finish: FinishReason | None = None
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
            request.tokens.append(token)
            if token in request.end_tokens:
                finish = "stop"
            elif len(request.tokens) >= request.limit:
                finish = "length"
            if finish:
                break
        request.sent = len(request.tokens) - 1
        self._record_computed(request, request.sent)
        if finish:
            self.end(request, finish)
        elif len(request.tokens) > self._short_context and not request.long_rope:
            request.long_rope, request.block_hashes = True, []
            self._preempt(request)

    def _record_computed(self, request: Request, computed: int) -> None:
        """Caches the blocks that are now full, and frees those that have left the window."""
        request.computed, window, table = computed, self.window, request.window_table
        if self._prefix_cache and computed // BLOCK_TOKENS > request.cached_blocks:
            _hash_blocks(request, computed)
            for index in range(request.cached_blocks, computed // BLOCK_TOKENS):
                self.pool.cache_block(request.block_table[index], request.block_hashes[index])
                if window and table:
                    window.cache_block(table, index, request.block_hashes[index])
            request.cached_blocks = computed // BLOCK_TOKENS
        if window and table:
            window.advance(table, computed)

    def _extend_block_table(self, request: Request, tokens: int) -> bool:
        table = request.window_table
        if self.window and table and self.window.extend(table, tokens) < tokens:
            return False
        if (missing := blocks_for(tokens) - len(request.block_table)) <= 0:
            return True
        blocks = self.pool.allocate(missing)
        request.block_table += blocks or []
        return blocks is not None

    def _preempt(self, request: Request) -> None:
        self.running.remove(request)
        self._free_blocks(request)
        insort(self.waiting, request, key=_ARRIVAL)

    def _free_blocks(self, request: Request) -> None:
        self.pool.free_blocks(request.block_table)
        if self.window and request.window_table:
            self.window.pool.free_blocks(request.window_table.blocks)
        request.block_table, request.window_table = [], None
        request.sent = request.computed = 0
        request.allocation += 1


def _hash_blocks(request: Request, length: int) -> None:
    extend_block_hashes(request.block_hashes, request.tokens, length, b"long" * request.long_rope)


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

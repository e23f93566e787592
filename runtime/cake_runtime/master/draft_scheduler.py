"""Schedules a draft model's steps, so that it follows each request and guesses what is next. Pure.

The draft model has a KV cache of its own, and so a copy of each request. When a guess proves wrong,
the copy is cut back to where the two agree.
"""

import math
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_TOKENS, blocks_for
from cake_runtime.batch import LogitsParams, StepResult
from cake_runtime.master.guesses import CONFIDENCES, Source, source_for
from cake_runtime.master.kv_manager import KvCacheManager
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.request import Request, ScheduledBatch

STEP_TOKENS = 16
"""A request that is at most this far behind catches up in one quick step. More is a prefill."""
PREFILL_TOKENS = 256
_MAX_IN_FLIGHT = 2


def is_step(batch: ScheduledBatch) -> bool:
    """Whether a batch has no prefill."""
    return batch.rows <= STEP_TOKENS * batch.samples


@dataclass(slots=True)
class _Copy:
    request: Request
    verified: int
    """How many of its tokens are known to be the served request's own."""
    computed: int
    """How many are in the KV cache, as of the last result."""


class DraftScheduler:
    def __init__(self, vocab_size: int, served_vocab_size: int, prefix_cache: bool = True) -> None:
        self.in_flight: deque[ScheduledBatch] = deque()
        self._vocab_size, self._served_vocab_size = vocab_size, served_vocab_size
        self._prefix_cache = prefix_cache
        self.reset()

    def reset(self, blocks: int = 0, limits: BatchLimits | None = None) -> None:
        self.in_flight.clear()
        self.kv = KvCacheManager(blocks, limits or BatchLimits(), self._prefix_cache)
        self._copies: dict[Request, _Copy] = {}
        self._served: dict[Request, Request] = {}
        """The served request of each copy."""

    @property
    def running(self) -> Collection[Request]:
        return self._copies.keys()

    def synchronize(self) -> None:
        """Forgets the requests that have stopped running, and cuts wrong guesses off the others."""
        for served, copy in list(self._copies.items()):
            if served.block_table:
                self._cut_back(served, copy)
            else:
                self._forget(served)

    def is_stepping(self, served: Request) -> bool:
        """Whether a quick step in flight will give the request's next guess, or lead to it."""
        copy = self._copies.get(served)
        return bool(copy and 0 < copy.request.sent - copy.computed <= STEP_TOKENS)

    def next_batch(
        self, wanted: Sequence[Request], twice: Collection[Request], prefills: bool
    ) -> ScheduledBatch | None:
        """A step for the `wanted` requests. Those in `twice` may get one behind another."""
        if len(self.in_flight) >= _MAX_IN_FLIGHT:
            return None
        batch = ScheduledBatch()
        previous = {copy: index for earlier in self.in_flight for index, copy in earlier.live()}
        for served in wanted:
            if batch.rows + STEP_TOKENS > MAX_BATCH_TOKENS:
                break
            if not (copy := self._copies.get(served) or self._admit(served)):
                continue
            request = copy.request
            if (follows := previous.get(request)) is None:
                self._add_step(batch, served, request, prefills)
            elif served in twice and not (request.unsent or served.has_grammar):
                is_level = len(request.tokens) == len(served.tokens) + len(served.guesses)
                if is_level and self.kv.extend(request, request.sent + 1):
                    batch.add(request, [0], 1, follows)
                    batch.chunks[-1].steering = LogitsParams(top_logprobs=0)
        if not batch.chunks:
            return None
        self.in_flight.append(batch)
        return batch

    def update(self, result: StepResult) -> Iterator[tuple[Request, int, Source]]:
        """Applies the oldest batch's result, and yields each request that has a new guess."""
        batch = self.in_flight.popleft()
        rows = {i: row for row, i in enumerate(i for i, c in enumerate(batch.chunks) if c.samples)}
        for index, request in batch.live():
            served = self._served[request]
            if result.error is not None:
                self._forget(served)
                continue
            copy = self._copies[served]
            copy.computed = batch.chunks[index].end
            if (row := rows.get(index)) is not None:
                request.tokens.append(token := result.tokens[row])
            self._cut_back(served, copy)
            is_next = len(request.tokens) == len(served.tokens) + len(served.guesses) + 1
            if row is not None and is_next and 0 <= token < self._served_vocab_size:
                score = result.logprobs.get(row)
                probability = math.exp(min(score.logprob, 0)) if score else 0
                yield served, token, source_for(CONFIDENCES, probability)

    def _add_step(
        self, batch: ScheduledBatch, served: Request, request: Request, prefills: bool
    ) -> None:
        request.tokens += served.tokens[len(request.tokens) :]
        if request.unsent <= STEP_TOKENS:  # A wrong guess in a prefill would void all of it.
            request.tokens += _chain(served, len(request.tokens))
        if len(request.tokens) > len(served.tokens) + len(served.guesses):
            return  # Its last guess was of no use, and it would only make that one again.
        room = max(PREFILL_TOKENS - batch.rows, 0) * prefills
        if request.unsent > STEP_TOKENS and not room:
            return
        end = min(len(request.tokens), request.sent + max(room, STEP_TOKENS))
        end = self.kv.extend_window(request, end)
        samples, state = int(end == len(request.tokens)), served.logits_state
        mask = state.mask_after(served.guesses.tokens) if state and samples else b""
        if end <= request.sent or mask is None or not self.kv.extend(request, end):
            return
        # A token that only the served model has is read as some other.
        tokens = [token % self._vocab_size for token in request.tokens[request.sent : end]]
        batch.add(request, tokens, samples)
        if samples:
            size = -(-self._vocab_size // 8)
            mask = mask and mask[:size].ljust(size, b"\0")
            batch.chunks[-1].steering = LogitsParams(mask=mask, top_logprobs=0)

    def _admit(self, served: Request) -> _Copy | None:
        if self.kv.pool.free < blocks_for(len(served.tokens)):
            return None
        # With the same seed, the two models' draws tend to agree.
        request = Request(list(served.tokens), served.limit, served.sampling)
        if not served.long_rope:
            request.block_hashes = served.block_hashes[: (len(served.tokens) - 1) // BLOCK_TOKENS]
        shared = self.kv.pool.find_cached_prefix(self.kv.prefix_hashes(request))
        if not self.kv.allocate(request, shared, spare=len(self._copies)):
            return None
        self._served[request] = served
        copy = self._copies[served] = _Copy(request, len(request.tokens), request.sent)
        return copy

    def _cut_back(self, served: Request, copy: _Copy) -> None:
        request, agreed = copy.request, copy.verified
        for ours, theirs in zip(request.tokens[agreed:], _chain(served, agreed), strict=False):
            if ours != theirs:
                del request.tokens[agreed:]
                request.sent = copy.computed = min(copy.computed, agreed)
                request.allocation += 1
                break
            agreed += 1
        copy.verified = min(agreed, len(served.tokens))
        self.kv.record_computed(request, min(copy.computed, copy.verified))

    def _forget(self, served: Request) -> None:
        request = self._copies.pop(served).request
        del self._served[request]
        self.kv.free(request)


def _chain(request: Request, start: int) -> list[int]:
    """The request's tokens and then its guesses, from this position on."""
    return request.tokens[start:] + request.guesses.tokens[max(start - len(request.tokens), 0) :]

"""Turns the deltas that reach one range of layers back into whole chunks. Pure.

Tables are arrays, which are copied, here and into tensors, without touching an object for each
number.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ParamSpec

import msgspec

from cake_planner.model.shape import ModelShape
from cake_runtime.batch import Chunk, LogitsParams
from cake_runtime.bias import Bias
from cake_runtime.link.deltas import ChunkDelta, SamplerDelta, Settings, Splice, SteeringDelta
from cake_runtime.link.messages import MAX_REMEMBERED, Assignment, BadFrame, Delta, decode_with
from cake_runtime.worker.validation import check_bias, check_numbers, check_settings, require

P = ParamSpec("P")

_CHUNKS = msgspec.msgpack.Decoder(list[ChunkDelta])
_SAMPLER = msgspec.msgpack.Decoder(list[SamplerDelta])


@dataclass(slots=True)
class _Held:
    """One request, as of its last chunk."""

    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    window_blocks: "array[int]" = field(default_factory=lambda: array("i"))
    settings: Settings = field(default_factory=Settings)
    seen: "array[int]" = field(default_factory=lambda: array("q"))
    bias: Bias = field(default_factory=lambda: Bias({}))
    mask: bytes = b""


class DeltaDecoder:
    def __init__(self, assign: Assignment, shape: ModelShape, samples: bool) -> None:
        """Without `samples`, the chunks lack what only the sampler needs."""
        self.is_sound = True
        """Whether every value so far was in range. Once one is not, it may be in any later chunk,
        so those need `check_batch` in full. That fails a bad batch alone."""
        self._assign, self._vocabulary, self._samples = assign, shape.vocab_size, samples
        self._most_items = 2 * assign.workload.context + 2 * shape.vocab_size
        """More than any list of one request needs."""
        self._held: dict[int, _Held] = {}
        self._number: int | None = 0
        """The next delta's. It is None after a refusal, which may have applied half of one."""

    def __len__(self) -> int:
        return len(self._held)

    def decode(self, delta: Delta) -> list[Chunk]:
        """Raises BadFrame if the delta does not fit what is held, and then for every later one."""
        number, self._number = self._number, None
        require(delta.number == number, "a delta before it is missing")
        for request in delta.forgotten:
            self._held.pop(request, None)
        changes = decode_with(_CHUNKS, delta.chunks)
        # A few bytes can stand for a whole request, so the chunks are counted before any is built.
        require(len(changes) <= self._assign.batch_tokens, "it has too many chunks")
        named = [change.request for change in changes if change.request]
        require(len(set(named)) == len(named), "it has a request twice")
        held = [self._held.get(c.request) or self._add(c.request) for c in changes]
        chunks = list(map(self._chunk, held, changes))
        if self._samples:
            sampler = decode_with(_SAMPLER, delta.sampler)
            require(len(sampler) == len(chunks), "its sampler's part has other chunks")
            for each in zip(held, sampler, chunks, strict=True):
                self._complete(*each)
        self._number = delta.number + 1
        return chunks

    def _add(self, request: int) -> _Held:
        if not request:
            return _Held()
        require(len(self._held) < MAX_REMEMBERED, "it has too many requests to remember")
        return self._held.setdefault(request, _Held())

    def _chunk(self, held: _Held, change: ChunkDelta) -> Chunk:
        window = None
        if change.window_blocks:
            left, splice = change.window_blocks
            del held.window_blocks[:left]
            window = self._splice(held.window_blocks, splice, self._assign.window_blocks)
        return Chunk(
            change.tokens,
            change.start,
            self._splice(held.blocks, change.blocks, self._assign.blocks),
            change.samples,
            slot=change.slot,
            trace=change.trace,
            follows=change.follows,
            window_blocks=window,
            long_rope=change.long_rope,
            request=change.request,
            speculative=change.speculative,
            adapter=change.adapter,
            images=change.images,
            rope_shift=change.rope_shift,
            second_segment=change.second_segment,
        )

    def _complete(self, held: _Held, change: SamplerDelta, chunk: Chunk) -> None:
        if settings := change.settings:
            if params := settings.steering:
                lists = params.undrawn, params.end_tokens
                require(max(map(len, lists)) <= self._most_items, "a list is too long")
                whole = params.seen or params.bias or params.mask or params.draft_masks
                require(not whole, "its settings hold more than settings")
            self._check(check_settings, settings.sampling, params)
            held.settings = settings
        chunk.sampling, chunk.scoring = held.settings.sampling, change.scoring
        if change.steering:
            chunk.steering = self._steering(held, change.steering)

    def _steering(self, held: _Held, change: SteeringDelta) -> LogitsParams:
        if not ((settings := held.settings.steering) and change.masks):
            raise BadFrame("a frame was refused: a chunk's penalties are incomplete")
        if gone := set(change.unbiased):
            held.bias = Bias({t: v for t, v in held.bias.as_dict().items() if t not in gone})
        if change.bias:
            self._check(check_bias, change.bias, self._vocabulary)
            held.bias |= change.bias
            require(len(held.bias) <= self._most_items, "a list is too long")
        masks = []
        for mask in change.masks:
            if mask is not None:
                require(len(mask) <= self._most_items, "a list is too long")
                held.mask = mask
            masks.append(held.mask)
        return LogitsParams(
            settings.repetition_penalty,
            self._splice(held.seen, change.seen, self._vocabulary),
            Bias(held.bias) if held.bias else {},
            masks[0],
            settings.top_logprobs,
            settings.window,
            settings.frequency_penalty,
            settings.presence_penalty,
            settings.undrawn[:],
            settings.end_tokens,
            settings.min_length,
            masks[1:],
        )

    def _splice(self, numbers: "array[int]", splice: Splice, limit: int) -> "array[int]":
        """Returns a copy, because the chunk may still be queued when the next delta comes."""
        kept, added = splice
        if added or kept != len(numbers):
            require(kept <= len(numbers), "a delta keeps more than was sent")
            require(kept + len(added) <= self._most_items, "a list is too long")
            self._check(check_numbers, added, limit, "a number")
            del numbers[kept:]
            numbers.extend(added)
        return numbers[:]

    def _check(self, check: Callable[P, None], *args: P.args, **kwargs: P.kwargs) -> None:
        try:
            check(*args, **kwargs)
        except BadFrame:
            self.is_sound = False

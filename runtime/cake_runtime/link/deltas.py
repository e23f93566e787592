"""A batch's chunks as what has changed since each request's last chunk. Pure.

The master encodes a delta once, and each stage applies it and passes the same bytes on. The structs
here are arrays on the wire, so a field may only be added at the end, with a default.
"""

from collections.abc import Iterable, MutableSequence, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Annotated, Any

import msgspec

from cake_runtime.batch import (
    Chunk,
    ImageSpan,
    LogitsParams,
    PromptScoring,
    SamplingParams,
    TraceContext,
)
from cake_runtime.bias import Bias
from cake_runtime.link.messages import MAX_REMEMBERED, Delta, encode

_Int32 = Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

Splice = tuple[_Count, MutableSequence[_Int32]]
"""How many of a list's first items stay, and the items that follow them."""


class ChunkDelta(msgspec.Struct, array_like=True, gc=False):
    """What every stage needs of a `Chunk`."""

    request: int
    tokens: list[int]
    start: int
    samples: int
    slot: int
    long_rope: bool
    follows: int | None
    trace: TraceContext | None
    blocks: Splice
    window_blocks: tuple[_Count, Splice] | None
    """The splice applies once that many blocks have left the table's start."""
    speculative: bool = False
    adapter: _Count = 0
    rope_shift: _Int32 = 0
    second_segment: _Count = 0
    images: Sequence[ImageSpan] = ()
    """They lack their data, which is in `Forward.images`."""


class Settings(msgspec.Struct, array_like=True, gc=False):
    """What seldom changes. `steering` lacks the fields that a `SteeringDelta` has."""

    sampling: SamplingParams | None = None
    steering: LogitsParams | None = None


class SteeringDelta(msgspec.Struct, array_like=True, gc=False):
    seen: Splice
    bias: dict[int, float]
    """The entries that are new or have changed."""
    unbiased: list[int]
    """The tokens that have left the bias."""
    masks: list[bytes | None]
    """The mask and then the draft masks. None repeats the request's mask before it."""


class SamplerDelta(msgspec.Struct, array_like=True, gc=False):
    """What only the last stage needs of a `Chunk`."""

    settings: Settings | None
    """None keeps the request's last ones."""
    steering: SteeringDelta | None
    scoring: PromptScoring | None


@dataclass(slots=True)
class _Sent:
    """What the stages hold of one request."""

    blocks: list[int] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)
    window_first: int = 0
    settings: tuple[Any, ...] = (None,)
    seen: MutableSequence[int] = field(default_factory=list)
    bias: Bias | None = None
    mask: bytes = b""
    is_recent: bool = True


class DeltaEncoder:
    """Every delta that it returns must reach every stage, in order.

    It compares contents, so a `Chunk.request` that is wrong or missing costs only time.
    """

    def __init__(self) -> None:
        self._sent: dict[int, _Sent] = {}
        self._numbers = count()

    def encode(self, chunks: Iterable[Chunk]) -> Delta:
        number, common, sampler = next(self._numbers), [], []
        named: set[int] = set()
        for chunk in chunks:
            request = 0 if chunk.request in named else chunk.request
            named.add(request)
            if (sent := self._sent.get(request)) is None:
                sent = _Sent()
                if request and len(self._sent) < MAX_REMEMBERED:
                    self._sent[request] = sent
                else:
                    request = 0
            common.append(_chunk_delta(request, sent, chunk))
            steering = _steering_delta(sent, chunk.steering) if chunk.steering else None
            sampler.append(SamplerDelta(_new_settings(sent, chunk), steering, chunk.scoring))
            sent.is_recent = True
        return Delta(number, encode(common), encode(sampler))

    def forget_idle(self) -> Delta | None:
        """Forgets the requests that have had no chunk since the last call, if there are any."""
        idle = [request for request, sent in self._sent.items() if not sent.is_recent]
        for request in idle:
            del self._sent[request]
        for sent in self._sent.values():
            sent.is_recent = False
        return Delta(next(self._numbers), encode([]), encode([]), idle) if idle else None


def _chunk_delta(request: int, sent: _Sent, chunk: Chunk) -> ChunkDelta:
    window = None
    if (table := chunk.window_blocks) is not None:
        first = len(chunk.blocks) - len(table)
        left = max(first - sent.window_first, 0)
        del sent.window_blocks[:left]
        window, sent.window_first = (left, _splice(sent.window_blocks, table)), first
    return ChunkDelta(
        request,
        chunk.tokens,
        chunk.start,
        chunk.samples,
        chunk.slot,
        chunk.long_rope,
        chunk.follows,
        chunk.trace,
        _splice(sent.blocks, chunk.blocks),
        window,
        chunk.speculative,
        chunk.adapter,
        chunk.rope_shift,
        chunk.second_segment,
        chunk.images and [replace(image, data=b"") for image in chunk.images],
    )


def _new_settings(sent: _Sent, chunk: Chunk) -> Settings | None:
    settings: tuple[Any, ...] = (chunk.sampling,)
    if params := chunk.steering:
        settings += (
            params.repetition_penalty,
            params.top_logprobs,
            params.window,
            params.frequency_penalty,
            params.presence_penalty,
            params.undrawn[:],
            params.end_tokens[:],
            params.min_length,
        )
    if settings == sent.settings:
        return None
    sent.settings = settings
    bare = params and replace(params, seen=[], bias={}, mask=b"", draft_masks=[])
    return Settings(chunk.sampling, bare)


def _steering_delta(sent: _Sent, params: LogitsParams) -> SteeringDelta:
    masks: list[bytes | None] = []
    for mask in (params.mask, *params.draft_masks):
        masks.append(None if mask == sent.mask else mask)
        sent.mask = mask
    bias: dict[int, float] = {}
    unbiased: list[int] = []
    if params.bias or sent.bias:
        earlier, sent.bias = sent.bias or Bias({}), Bias(params.bias)
        bias, unbiased = sent.bias.since(earlier)
    if not sent.seen:  # A list never equals an array, so this takes on the chunks' type.
        sent.seen = params.seen[:0]
    return SteeringDelta(_splice(sent.seen, params.seen), bias, unbiased, masks)


def _splice(old: MutableSequence[int], new: MutableSequence[int]) -> Splice:
    """Makes `old` equal to `new`, and returns how.

    Comparing whole lists is many times as fast as searching them, and most differ only at the end.
    """
    if old == new:
        return len(old), []
    shared = min(len(old), len(new))
    for back in (0, 8, 128, shared):
        kept = max(shared - back, 0)
        added = new[kept:]
        del old[kept:]
        old.extend(added)
        if old == new:
            break
    return kept, added

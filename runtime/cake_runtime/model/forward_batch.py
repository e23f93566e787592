"""A batch as the kernels see it: flat tokens and positions, the slot mapping and block tables."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cake_planner.batching import BLOCK_TOKENS
from cake_runtime.batch import Chunk

_PACKED = (
    *("tokens", "positions", "slot_mapping", "sample_rows", "spans", "block_tables", "state_slots"),
    *("long_rope", "window_slot_mapping", "window_spans"),
    *("adapters", "rope_positions", "last_keys"),
)
"""The tensors of a `ForwardBatch`, in order."""
_OPTIONAL = slice(_PACKED.index("adapters"), len(_PACKED))


class ImageFeatures(NamedTuple):
    """What the vision tower gives the first stage's rows."""

    rows: Tensor
    features: Tensor
    """[depth, len(rows), hidden], in the activations' dtype. The first replaces the rows' scaled
    embeddings. Any later one, at index i, is added to the hidden state before layer i."""


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The chunks' tokens lie end to end, one in each row. Every tensor is int32."""

    chunks: Sequence[Chunk]
    tokens: Tensor
    positions: Tensor
    slot_mapping: Tensor
    """Each token's slot in the KV cache: its block's number * BLOCK_TOKENS + its offset there."""
    sample_rows: Tensor
    """The rows whose logits the sampler needs: every sampled row, and then every scored row."""
    spans: Tensor
    """Four numbers for each chunk: first row, length, first position, offset in `block_tables`."""
    block_tables: Tensor
    """The chunks' block tables, end to end."""
    state_slots: Tensor | None = None
    """Each chunk's state slot, where recurrent layers keep the state of the chunk's request."""
    long_rope: Tensor | None = None
    """For each row, 1 if LongRoPE uses its long factors."""
    window_slot_mapping: Tensor | None = None
    """This and `window_spans` are for the windowed layers; see `windowed`."""
    window_spans: Tensor | None = None
    adapters: Tensor | None = None
    """For each row, its `Chunk.adapter`. It is None if no row has an adapter."""
    rope_positions: Tensor | None = None
    """Under M-RoPE, each row's time, height and width, as [rows * 3]. It is None if all three are
    the row's position."""
    last_keys: Tensor | None = None
    """For each row, the last position that it sees. It is None if no row sees a later one."""
    table_offsets: Sequence[int] = ()
    """Each chunk's offset from `spans`, for the host."""
    window_table_offsets: Sequence[int] = ()
    image_features: ImageFeatures | None = None

    @property
    def long_rope_rows(self) -> Tensor:
        return torch.zeros_like(self.positions) if self.long_rope is None else self.long_rope

    @property
    def windowed(self) -> "ForwardBatch":
        """The batch as a windowed layer sees it. A table's offset is that of its index 0, although
        the entries before the window are missing."""
        if self.window_slot_mapping is None or self.window_spans is None:
            return self
        return replace(
            self,
            slot_mapping=self.window_slot_mapping,
            spans=self.window_spans,
            table_offsets=self.window_table_offsets,
        )

    @classmethod
    def of(cls, chunks: Sequence[Chunk], device: torch.device) -> "ForwardBatch":
        return PackedBatch.of(chunks).on(device, chunks)


class PackedBatch(NamedTuple):
    """The tensors of a `ForwardBatch` in one buffer, so a GPU or a rank gets them in one copy."""

    numbers: "array[int]"
    sizes: list[int]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "PackedBatch":
        tokens, positions, sample_rows, long_rope, block_tables = (array("i") for _ in range(5))
        scored_rows: list[int] = []
        for chunk in chunks:
            tokens.extend(chunk.tokens)
            positions.extend(range(chunk.start, chunk.end))
            sample_rows.extend(range(len(tokens) - chunk.samples, len(tokens)))
            long_rope.extend([chunk.long_rope] * len(chunk.tokens))
            if chunk.scoring:
                end = len(tokens) - chunk.samples
                scored_rows += range(end - chunk.scored, end)
        sample_rows.fromlist(scored_rows)
        paged = windowed = _page(chunks, [chunk.blocks for chunk in chunks], block_tables)
        if any(chunk.window_blocks for chunk in chunks):
            tables = [chunk.window_blocks or chunk.blocks for chunk in chunks]
            windowed = _page(chunks, tables, block_tables)
        (slot_mapping, spans), state_slots = paged, array("i", (chunk.slot for chunk in chunks))
        columns = [tokens, positions, slot_mapping, sample_rows, spans, block_tables, state_slots]
        columns += long_rope, *windowed
        columns += _adapters(chunks), _rope_positions(chunks), _last_keys(chunks)
        return cls(sum(columns, array("i")), [len(column) for column in columns])

    def columns(self) -> dict[str, "array[int]"]:
        """A copy of each tensor's numbers, by its name in `ForwardBatch`."""
        bounds = pairwise(accumulate(self.sizes, initial=0))
        return {name: self.numbers[a:b] for name, (a, b) in zip(_PACKED, bounds, strict=True)}

    def _column(self, name: str) -> "array[int]":
        start = sum(self.sizes[: _PACKED.index(name)])
        return self.numbers[start : start + self.size_of(name)]

    def size_of(self, name: str) -> int:
        return self.sizes[_PACKED.index(name)]

    def on(self, device: torch.device, chunks: Sequence[Chunk] = ()) -> ForwardBatch:
        """Without `chunks`, the batch's own have only tokens and positions. No layer needs more."""
        packed = staged(self.numbers, device).to(device, non_blocking=True)
        spans, window_spans = self._column("spans"), self._column("window_spans")
        chunks = chunks or [
            Chunk(self.numbers[row : row + length].tolist(), start, [])
            for row, length, start in zip(spans[0::4], spans[1::4], spans[2::4], strict=True)
        ]
        fields: list[Any] = [*packed.split(self.sizes), spans[3::4], window_spans[3::4]]
        fields[_OPTIONAL] = (tensor if len(tensor) else None for tensor in fields[_OPTIONAL])
        return ForwardBatch(chunks, *fields)


def staged(numbers: "array[int]", device: torch.device) -> Tensor:
    """The numbers on the host, in memory from which the device can copy them asynchronously."""
    tensor = torch.frombuffer(numbers, dtype=torch.int32)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _adapters(chunks: Sequence[Chunk]) -> "array[int]":
    adapters = array("i")
    for chunk in chunks if any(chunk.adapter for chunk in chunks) else ():
        adapters.extend([chunk.adapter] * len(chunk.tokens))
    return adapters


def _rope_positions(chunks: Sequence[Chunk]) -> "array[int]":
    positions = array("i")
    if not any(c.rope_shift or any(image.columns for image in c.images) for c in chunks):
        return positions
    for chunk in chunks:
        shift, position = chunk.rope_shift, chunk.start
        for image in (image for image in chunk.images if image.columns):
            positions.extend(p + shift for p in range(position, image.start) for _ in range(3))
            first, position = image.start + shift, min(image.end, chunk.end)
            for index in range(max(chunk.start - image.start, 0), position - image.start):
                row, column = divmod(index, image.columns)
                positions.extend((first, first + row, first + column))
            shift += image.rope_shift
        positions.extend(p + shift for p in range(position, chunk.end) for _ in range(3))
    return positions


def _last_keys(chunks: Sequence[Chunk]) -> "array[int]":
    last_keys = array("i")
    if not any(image.bidirectional for chunk in chunks for image in chunk.images):
        return last_keys
    for chunk in chunks:
        row = len(last_keys) - chunk.start
        last_keys.extend(range(chunk.start, chunk.end))
        for image in (image for image in chunk.images if image.bidirectional):
            ends = array("i", [image.end - 1] * (image.end - image.start))
            last_keys[row + image.start : row + image.end] = ends
    return last_keys


def _page(
    chunks: Sequence[Chunk], tables: Sequence[Sequence[int]], block_tables: "array[int]"
) -> tuple["array[int]", "array[int]"]:
    """Appends the chunks' tables to `block_tables`, and returns the slot mapping and the spans."""
    slot_mapping, spans = array("i"), array("i")
    for chunk, table in zip(chunks, tables, strict=True):
        first, span = len(chunk.blocks) - len(table), range(chunk.start, chunk.end)
        spans.extend((len(slot_mapping), len(span), chunk.start, len(block_tables) - first))
        slot_mapping.extend(
            table[p // BLOCK_TOKENS - first] * BLOCK_TOKENS + p % BLOCK_TOKENS for p in span
        )
        block_tables.extend(table)
    return slot_mapping, spans

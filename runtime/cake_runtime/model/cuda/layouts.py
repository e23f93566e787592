"""The layouts of a weight matrix in GPU memory. Kernels read these, never a checkpoint's format.

| Layout  | Codes in a halfword | Factors                                             |
| ------- | ------------------- | --------------------------------------------------- |
| FLOAT   | None: the weights   | None                                                |
| INT8    | 2                   | A float32 scale for each feature                    |
| FP8     | 2                   | A float32 scale for each 128 columns                |
| INT4    | 4                   | A 16-bit scale and offset, in an int32, for each 32 |
| GROUPED | See below           | One integer with all the factors of 32 columns      |

Eight halfwords make a chunk, and code j of its halfword i is column 8j + i. Threads feed a tensor
core in that order, so a word is dequantised without leaving its thread.

GROUPED is any other `GroupedLayout`. A kernel turns each word of a chunk into two words of bytes:
one with codes 0 and 2 of both halfwords, and one with codes 1 and 3. A row is stored to suit that:

- Codes of 8 bits are those words: all the first ones, and then all the second ones.
- Codes of 5 or 6 bits have their low nibbles first. Then a byte or a halfword for each word has the
  other bits, in an order that a few instructions spread over the bytes.
- Indices into a table are nibbles in the order of those bytes.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from cake_planner.model.layouts import FP8_GROUP, GROUPED, STEP, GroupedLayout
from cake_runtime.model.bits import pack_bits
from cake_runtime.model.cuda.ptx import BFLOAT16
from cake_runtime.model.quantize import empty_factors, from_fp8, int4_groups
from cake_runtime.model.weights import MatrixSource

CHUNK = 8

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


class WeightLayout(IntEnum):
    FLOAT = 0
    INT8 = 1
    FP8 = 2
    INT4 = 3
    GROUPED = 4


class PackedWeights(NamedTuple):
    layout: WeightLayout
    codes: Tensor
    factors: Tensor | None
    bias: Tensor | None
    kind: str = ""
    """For GROUPED, the name of its `GroupedLayout`."""
    outer: Tensor | None = None
    """For GROUPED, one integer with the factors of each block or row, if they have any."""

    @property
    def grouped(self) -> GroupedLayout | None:
        return GROUPED.get(self.kind)


def pack(
    source: MatrixSource, kind: str, device: torch.device, dtype: torch.dtype
) -> PackedWeights:
    bias = None if source.bias is None else source.bias.to(device, dtype)
    if kind.upper() not in WeightLayout.__members__:
        return _pack_grouped(source, kind, device, bias)
    layout, rows, columns = WeightLayout[kind.upper()], source.rows, source.columns
    if layout == WeightLayout.INT4:
        halfwords, groups = columns // 4, int4_groups(source.name, columns)
        factors = torch.empty(rows, groups, device=device, dtype=torch.int32)
    else:
        halfwords = -(-columns // (2 * CHUNK)) * CHUNK
        groups = 1 if layout == WeightLayout.INT8 else -(-columns // FP8_GROUP)
        factors = torch.empty(rows, groups, device=device)
    codes = torch.empty(rows, halfwords, device=device, dtype=torch.int16)
    for slab, (coded, scales, *offsets) in source.coded(kind, device):
        if layout == WeightLayout.INT4:
            codes[slab], factors[slab] = _nibbles(coded), _int4_factors(scales, offsets[0], dtype)
        else:
            padded = functional.pad(coded, (0, 2 * halfwords - columns))
            codes[slab] = _halfwords(*padded.unflatten(1, (-1, 2, CHUNK)).unbind(2))
            factors[slab] = scales.view(-1, groups)
    return PackedWeights(layout, codes, factors, bias)


def unpack(packed: PackedWeights, indices: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """Dequantises the given rows of an INT8, FP8 or INT4 matrix in plain torch."""
    assert packed.factors is not None
    chunks, factors = packed.codes[indices].unflatten(-1, (-1, CHUNK)), packed.factors[indices]
    if packed.layout == WeightLayout.INT4:
        narrow = dtype == torch.bfloat16
        codes = torch.cat([chunks >> shift & 15 for shift in (0, 4, 8, 12)], -1)
        scales, offsets = factors[..., None].view(dtype if narrow else torch.half).chunk(2, -1)
        steps = codes.float() - narrow * BFLOAT16.int4_zero
        return (steps * scales + offsets).flatten(-2).to(dtype)
    codes = chunks[..., None].view(torch.int8).mT.flatten(-3)[..., :columns]
    weights = codes * factors if packed.layout == WeightLayout.INT8 else from_fp8(codes, factors)
    return weights.to(dtype)


def _pack_grouped(
    source: MatrixSource, kind: str, device: torch.device, bias: Tensor | None
) -> PackedWeights:
    layout, rows, columns = GROUPED[kind], source.rows, source.columns
    codes = torch.empty(rows, columns * layout.bits // 16, device=device, dtype=torch.int16)
    factors = _factor_words(layout, empty_factors(layout, 1, columns, device))
    factors = [words.new_empty(rows, words.shape[1]) for words in factors]
    for slab, (coded, *own) in source.coded(kind, device):
        codes[slab] = _grouped_codes(layout, coded)
        for whole, words in zip(factors, _factor_words(layout, own), strict=True):
            whole[slab] = words
    return PackedWeights(WeightLayout.GROUPED, codes, factors[0], bias, kind, *factors[1:])


def _grouped_codes(layout: GroupedLayout, codes: Tensor) -> Tensor:
    # Column 8j + i is [chunk, j // 2, j % 2, word i // 2, halfword i % 2].
    split = torch.unflatten(codes, 1, (-1, 2, 2, 4, 2))
    if layout.table:
        parts = [pack_bits(split.permute(0, 1, 4, 3, 5, 2).flatten(1), 4)]
    elif layout.bits == 8:
        parts = [split.permute(0, 3, 1, 4, 5, 2).flatten(1)]
    else:
        parts = [_nibbles(codes & 15).view(torch.uint8)]
    if 4 < layout.bits < 8:
        order = (0, 1, 4, 3, 5, 2) if layout.bits == 5 else (0, 1, 4, 2, 5, 3)
        parts.append(pack_bits((split >> 4).permute(order).flatten(1), layout.bits - 4))
    return torch.cat(parts, 1).view(torch.int16)


def _factor_words(layout: GroupedLayout, factors: list[Tensor]) -> list[Tensor]:
    """Interleaves scales with offsets, in one integer for each step, block or row."""
    count, words = 1 + layout.offset, []
    for first, groups in zip(
        range(0, len(factors), count), (STEP // layout.group, 1), strict=False
    ):
        fields = torch.stack(factors[first : first + count], -1).flatten(1)
        words.append(fields.view(_INTEGERS[groups * count * fields.itemsize]))
    return words


def _nibbles(codes: Tensor) -> Tensor:
    a, b, c, d = torch.unflatten(codes, 1, (-1, 4, CHUNK)).unbind(2)
    return _halfwords(a | b << 4, c | d << 4)


def _halfwords(low: Tensor, high: Tensor) -> Tensor:
    return torch.stack([low, high], -1).flatten(1).view(torch.int16)


def _int4_factors(scales: Tensor, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.bfloat16:
        offsets = offsets.float() + BFLOAT16.int4_zero * scales.float()
        scales, offsets = scales.to(dtype), offsets.to(dtype)
    return torch.stack([scales, offsets], -1).flatten(1).view(torch.int32)

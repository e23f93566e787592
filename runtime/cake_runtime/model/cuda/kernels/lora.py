# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Batched LoRA as two kernels: `shrink` multiplies by A, and `expand` adds the product with B.

A program takes a tile of rows, and runs once for each adapter among them. The grid therefore does
not depend on the adapters in a batch, and a CUDA graph can replay it.
"""

from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.kernels.dequantize import prefetch_lines
from cake_runtime.model.decoder import Lora

_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(16)
_WIDTH = tl.constexpr(128)
"""The columns that `shrink` reads in each step, and the features that `expand` writes."""
_MAX_SPLITS = 16
"""A has so few rows that only split-K gives a GPU enough programs."""


def add_lora(lora: Lora, inputs: Tensor, outputs: Tensor, adapters: Tensor) -> None:
    """See `model.lora.add_lora`."""
    (rows, columns), (_, projections, rank, _) = inputs.shape, lora.a.shape
    row_tiles, ranks = triton.cdiv(rows, _ROWS.value), projections * rank
    splits = min(triton.cdiv(columns, _WIDTH.value), _MAX_SPLITS)
    shrunk = inputs.new_empty((splits, rows, ranks), dtype=torch.float32)
    options = launch.options(inputs)
    _shrink[row_tiles, triton.cdiv(ranks, _RANKS.value), splits](
        inputs.contiguous(), lora.a, adapters, shrunk, rows, ranks, columns, splits, **options
    )
    tiles = sum(triton.cdiv(stop - start, _WIDTH.value) for start, stop in pairwise(lora.bounds))
    _expand[row_tiles, tiles](
        *(shrunk, lora.b, adapters, outputs, rows, outputs.stride(0), rank, lora.bounds, splits),
        **options,
        num_stages=1,
    )


@triton.jit
def _tile_of_rows(adapters, row_count):
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    return rows.to(tl.int64), tl.load(adapters + rows, rows < row_count, other=0)


@triton.jit
def _next_adapter(numbers, number):
    return tl.max(tl.where(numbers < number, numbers, 0))


@triton.jit(do_not_specialize=["adapters", "row_count"])
def _shrink(
    inputs,
    a,
    adapters,
    shrunk,
    row_count,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    STEPS: tl.constexpr = (COLUMNS + SPLITS * _WIDTH - 1) // (SPLITS * _WIDTH)
    rows, numbers = _tile_of_rows(adapters, row_count)
    ranks, split = tl.program_id(1) * _RANKS + tl.arange(0, _RANKS), tl.program_id(2)
    lines, number = tl.minimum(ranks, RANKS - 1).to(tl.int64), tl.max(numbers)
    if PDL and number > 0:
        for step in tl.static_range(STEPS):
            first = (split * STEPS + step) * _WIDTH
            prefetch_lines(a, (number - 1) * RANKS + lines, first, COLUMNS, _WIDTH)
    launch.wait(PDL)

    while number > 0:
        own, sums = (numbers == number)[:, None], tl.zeros([_ROWS, _RANKS], tl.float32)
        starts = a + ((number - 1) * RANKS + lines)[:, None] * COLUMNS
        for step in range(STEPS):
            columns = (split * STEPS + step) * _WIDTH + tl.arange(0, _WIDTH)[None, :]
            x = tl.load(inputs + rows[:, None] * COLUMNS + columns, own & (columns < COLUMNS), 0.0)
            weights = tl.load(starts + columns, columns < COLUMNS, 0.0)
            sums = tl.dot(x, tl.trans(weights), sums, input_precision="ieee")
        targets = shrunk + (split * row_count + rows)[:, None] * RANKS + ranks[None, :]
        tl.store(targets, sums, own & (ranks < RANKS)[None, :])
        number = _next_adapter(numbers, number)


@triton.jit(do_not_specialize=["adapters", "row_count"])
def _expand(
    shrunk,
    b,
    adapters,
    outputs,
    row_count,
    output_stride,
    RANK: tl.constexpr,
    BOUNDS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    PROJECTIONS: tl.constexpr = len(BOUNDS) - 1
    RANKS: tl.constexpr = PROJECTIONS * RANK
    # Each projection begins a new tile, because it has its own product with A.
    tile, first, stop, projection = tl.program_id(1), 0, 0, 0
    for index in tl.static_range(PROJECTIONS):
        if tile >= 0:
            first, stop, projection = BOUNDS[index] + tile * _WIDTH, BOUNDS[index + 1], index
        tile -= (BOUNDS[index + 1] - BOUNDS[index] + _WIDTH - 1) // _WIDTH
    rows, numbers = _tile_of_rows(adapters, row_count)
    features, number = first + tl.arange(0, _WIDTH), tl.max(numbers)
    lines = tl.minimum(features, stop - 1).to(tl.int64)
    if PDL and number > 0:
        prefetch_lines(b, (number - 1) * BOUNDS[PROJECTIONS] + lines, 0, RANK, _RANKS)
    launch.wait(PDL)

    while number > 0:
        own = (numbers == number)[:, None]
        targets = outputs + rows[:, None] * output_stride + features[None, :]
        valid = own & (features < stop)[None, :]
        sums = tl.load(targets, valid, 0.0).to(tl.float32)
        starts = b + ((number - 1) * BOUNDS[PROJECTIONS] + lines)[:, None] * RANK
        for first_rank in range(0, RANK, _RANKS):
            ranks = first_rank + tl.arange(0, _RANKS)[None, :]
            sources = shrunk + rows[:, None] * RANKS + projection * RANK + ranks
            x = launch.sum_of_parts(sources, own & (ranks < RANK), row_count * RANKS, SPLITS)
            weights = tl.load(starts + ranks, ranks < RANK, 0.0)
            sums = tl.dot(x.to(weights.dtype), tl.trans(weights), sums, input_precision="ieee")
        tl.store(targets, sums, valid)
        number = _next_adapter(numbers, number)

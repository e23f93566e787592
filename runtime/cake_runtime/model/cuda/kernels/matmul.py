# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""One matmul (GEMM) kernel for every weight layout, for a matrix or a stack of experts.

The kernel supports split-K, and dequantises in registers only. The weights are the left operand, so
a few input rows waste little of a tensor core. A single row is multiplied element by element.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from cake_runtime.model.cuda import card
from cake_runtime.model.cuda.kernels import grouped, launch
from cake_runtime.model.cuda.kernels.dequantize import (
    FLOAT,
    FP8,
    INT8,
    prefetch,
    tile_of,
    times_row,
)
from cake_runtime.model.cuda.kernels.wgmma import finished_dot
from cake_runtime.model.cuda.layouts import PackedWeights, WeightLayout
from cake_runtime.model.cuda.tiles import Tile, cdiv

_BAND_ELEMENTS = 1 << 24
_EXPANSION_TILE = 32, 256


@dataclass(frozen=True, slots=True)
class ExpertGroups:
    """Assigns inputs to experts. Pair `rank * rows + row` is a row and one of its top-k experts."""

    expert_count: int
    pair_count: int
    experts: Tensor
    """The expert of each tile, or -1 for an unused tile."""
    pairs: Tensor | None
    """[tiles, tile_rows], padded with -1. It is None if a tile has one row, and so is one pair."""


def multiply(
    packed: PackedWeights,
    inputs: Tensor,
    tile: Tile,
    groups: ExpertGroups | None = None,
    topk_weights: Tensor | None = None,
    outputs: Tensor | None = None,
    routed: bool = False,
) -> Tensor:
    """Returns [splits, rows or pairs, features]. Pair p reads input row `p % len(inputs)`.

    `outputs`, if given, is some of the columns of a wider result. `routed` says that an earlier
    matmul has used the same `groups`, so that they may be read before the wait.
    """
    input_rows, columns = inputs.shape
    rows = groups.pair_count if groups else input_rows
    features = len(packed.codes) // (groups.expert_count if groups else 1)
    row_tiles = len(groups.experts) if groups else cdiv(rows, tile.rows)
    if outputs is None:
        outputs = _new_parts(inputs, tile.splits, rows, features)
    gpu = card.card_of(inputs.device, inputs.dtype)
    _multiply[row_tiles * cdiv(features, tile.features), tile.splits](
        *(inputs, packed.codes, packed.factors, packed.outer, packed.bias, outputs),
        *((groups.experts, groups.pairs) if groups else (None, None)),
        *(topk_weights, input_rows, rows, row_tiles, features, outputs.stride(1)),
        *(columns, packed.layout.value, packed.grouped, gpu.ptx, gpu.warpgroups),
        *(tile.rows, tile.features, tile.width, tile.prefetch, routed),
        **launch.options(inputs),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=tile.registers,
    )
    return outputs


def multiply_side_by_side(
    matrices: Sequence[PackedWeights], inputs: Tensor, tiles: Sequence[Tile]
) -> Tensor:
    """Works like `multiply` for the concatenated matrices, each of which writes its own columns."""
    splits, widths = min(tile.splits for tile in tiles), [len(packed.codes) for packed in matrices]
    outputs = _new_parts(inputs, splits, len(inputs), sum(widths))
    for packed, tile, own in zip(matrices, tiles, outputs.split_with_sizes(widths, 2), strict=True):
        multiply(packed, inputs, tile._replace(splits=splits), outputs=own)
    return outputs


def multiply_expanded(packed: PackedWeights, inputs: Tensor, features: range) -> Tensor:
    """Dequantises a band of weights at a time for cuBLAS, which is faster for many rows."""
    selected, columns = slice(features.start, features.stop), inputs.shape[1]
    bias = None if packed.bias is None else packed.bias[selected]
    if packed.layout == WeightLayout.FLOAT:
        return functional.linear(inputs, packed.codes[selected], bias)
    outputs = inputs.new_empty((len(inputs), len(features)))
    tile_height, _ = _EXPANSION_TILE
    height = max(1, _BAND_ELEMENTS // columns // tile_height) * tile_height
    scratch = inputs.new_empty((min(height, len(features)), columns))
    for first in range(0, len(features), height):
        band = scratch[: len(features) - first]
        expand(packed, band, features[first])
        torch.mm(inputs, band.T, out=outputs[:, first : first + height])
    return outputs if bias is None else outputs.add_(bias)


def expand(
    packed: PackedWeights, band: Tensor, start: int = 0, indices: Tensor | None = None
) -> None:
    """Fills `band` with the dequantised rows from `start` on, or with those at `indices`."""
    (rows, columns), (tile_height, tile_width) = band.shape, _EXPANSION_TILE
    ptx = card.card_of(band.device, band.dtype).ptx
    _expand[cdiv(rows, tile_height), cdiv(columns, tile_width)](
        *(packed.codes, packed.factors, packed.outer, indices, band, start, start + rows),
        *(columns, packed.layout.value, packed.grouped, ptx, *_EXPANSION_TILE),
    )


def _new_parts(inputs: Tensor, splits: int, rows: int, features: int) -> Tensor:
    dtype = inputs.dtype if splits == 1 else torch.float32
    return inputs.new_empty((splits, rows, features), dtype=dtype)


@triton.jit(do_not_specialize=["input_rows", "row_count", "row_tiles"])
def _multiply(
    inputs,
    codes,
    factors,
    outer,
    bias,
    outputs,
    experts,
    pairs,
    topk_weights,
    input_rows,
    row_count,
    row_tiles,
    feature_count,
    output_stride,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPED: tl.constexpr,
    PTX: tl.constexpr,
    WARPGROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    PREFETCH: tl.constexpr,
    ROUTED: tl.constexpr,
    PDL: tl.constexpr,
):
    DTYPE: tl.constexpr = inputs.dtype.element_ty
    STEPS: tl.constexpr = (COLUMNS + WIDTH - 1) // WIDTH
    # Neighbouring programs read the same weights, so all but the first hit the GPU's cache.
    row_tile, split = tl.program_id(0) % row_tiles, tl.program_id(1)
    features = tl.program_id(0) // row_tiles * FEATURES + tl.arange(0, FEATURES)
    lines = tl.minimum(features, feature_count - 1).to(tl.int64)
    steps_per_split = tl.cdiv(STEPS, tl.num_programs(1))
    first_step = split * steps_per_split
    last_step = tl.minimum((split + 1) * steps_per_split, STEPS)
    # A GEMV waits only after it has loaded its first weights, if it knows which ones it needs.
    LATE_WAIT: tl.constexpr = PDL and ROWS == 1 and (experts is None or ROUTED)
    if PDL and PREFETCH:
        if GROUPED is None:
            prefetch(codes, factors, lines, first_step * WIDTH, COLUMNS, PREFETCH, LAYOUT)
        else:
            grouped.prefetch(codes, factors, lines, first_step * WIDTH, COLUMNS, PREFETCH, GROUPED)
    if LATE_WAIT:
        launch.start_next(PDL)
    elif experts is None:
        launch.wait(PDL)
    else:  # In this order, the routing is complete before any later kernel starts.
        launch.wait_for_earlier(PDL)
        launch.start_next(PDL)

    rows = row_tile * ROWS + tl.arange(0, ROWS)
    if experts is not None:
        # Before the wait, L1 may still hold an earlier layer's routing.
        expert = tl.load(experts + row_tile, cache_modifier=".cg")
        if expert < 0:
            return
        lines += expert.to(tl.int64) * feature_count
        if pairs is not None:
            rows = tl.load(pairs + rows)
    valid = (rows >= 0) & (rows < row_count)
    if ROWS == 1:
        SPAN: tl.constexpr = 8 if LAYOUT == FLOAT else 16 if LAYOUT <= FP8 else 32  # A chunk.
        row = inputs + row_tile % input_rows * COLUMNS
        chunks = tl.zeros([FEATURES, WIDTH // SPAN], tl.float32)
        for k_step in range(first_step, last_step):  # Pipelining would load before the wait.
            if GROUPED is None:
                chunks += times_row(
                    codes, factors, lines, k_step, row, COLUMNS, WIDTH, LAYOUT, LATE_WAIT
                )
            else:
                chunks += grouped.times_row(
                    codes,
                    factors,
                    outer,
                    lines,
                    k_step,
                    row,
                    COLUMNS,
                    WIDTH,
                    GROUPED,
                    PTX,
                    LATE_WAIT,
                )
        sums = tl.sum(chunks, 1)[:, None]
    else:
        sources = inputs + (tl.maximum(rows, 0) % input_rows)[:, None] * COLUMNS
        sums = tl.zeros([FEATURES, ROWS], tl.float32)
        for k_step in range(first_step, last_step):
            weights = _tile(
                codes, factors, outer, lines, k_step, COLUMNS, WIDTH, LAYOUT, GROUPED, DTYPE, PTX
            )
            columns = k_step * WIDTH + tl.arange(0, WIDTH)[None, :]
            x = tl.load(sources + columns, valid[:, None] & (columns < COLUMNS), other=0.0)
            if PTX and LAYOUT != FLOAT and not WARPGROUPS:
                weights, x = _in_fours(weights), _in_fours(x)
            sums = finished_dot(weights, tl.trans(x), sums, WARPGROUPS)

    if LAYOUT == INT8:
        sums *= tl.load(factors + lines)[:, None]
    if bias is not None:
        sums += tl.where(split == 0, tl.load(bias + lines).to(tl.float32), 0.0)[:, None]
    if topk_weights is not None:
        sums *= tl.load(topk_weights + rows, valid, other=0.0)[None, :]
    targets = outputs + (split * row_count + rows).to(tl.int64)[None, :] * output_stride
    tl.store(
        targets + features[:, None], sums, valid[None, :] & (features < feature_count)[:, None]
    )


@triton.jit
def _tile(
    codes,
    factors,
    outer,
    lines,
    k_step,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPED: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
):
    if GROUPED is None:
        tile = tile_of(codes, factors, lines, k_step, COLUMNS, WIDTH, LAYOUT, DTYPE, PTX)
    else:
        tile = grouped.tile_of(
            codes, factors, outer, lines, k_step, COLUMNS, WIDTH, GROUPED, DTYPE, PTX
        )
    return tile


@triton.jit
def _in_fours(tile):
    """Reorders columns for GPUs without wgmma, where a thread gets four in a row instead of two.

    Reordering both operands alike changes no sum, and keeps the weights out of shared memory.
    """
    pairs = tl.reshape(tile, tile.shape[0], tile.shape[1] // 16, 2, 4, 2)
    return tl.reshape(tl.permute(pairs, 0, 1, 3, 2, 4), tile.shape)


@triton.jit(do_not_specialize=["start", "stop"], do_not_specialize_on_alignment=["indices"])
def _expand(
    codes,
    factors,
    outer,
    indices,
    band,
    start,
    stop,
    COLUMNS: tl.constexpr,
    LAYOUT: tl.constexpr,
    GROUPED: tl.constexpr,
    PTX: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    features, k_step = tl.program_id(0) * FEATURES + tl.arange(0, FEATURES), tl.program_id(1)
    lines = tl.minimum(start + features, stop - 1).to(tl.int64)
    if indices is not None:
        lines = tl.load(indices + lines).to(tl.int64)
    DTYPE: tl.constexpr = band.dtype.element_ty
    weights = _tile(
        codes, factors, outer, lines, k_step, COLUMNS, WIDTH, LAYOUT, GROUPED, DTYPE, PTX
    )
    if LAYOUT == INT8:
        weights = weights.to(tl.float32) * tl.load(factors + lines)[:, None]
    columns = k_step * WIDTH + tl.arange(0, WIDTH)[None, :]
    valid = (start + features < stop)[:, None] & (columns < COLUMNS)
    tl.store(band + features[:, None] * COLUMNS + columns, weights, valid)

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The residual add and the norms between two blocks of a layer, as one kernel in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.tiles import cdiv, next_power_of_2
from cake_runtime.model.decoder import Norm

_SUM_TILE = 1024


def add_and_norm(
    hidden: Tensor,
    parts: Tensor | None,
    output_norm: Norm | None,
    scale: float,
    norm: Norm | None,
    output_scale: float = 1,
) -> tuple[Tensor, Tensor]:
    """Returns `(hidden + scale * output_norm(sum of parts)) * output_scale`, and its `norm`."""
    if parts is None and norm is None:
        return hidden, hidden
    rows, width = hidden.shape
    padded = next_power_of_2(width)
    summed = hidden if parts is None else torch.empty_like(hidden)
    normed = summed if norm is None else torch.empty_like(hidden)
    _add_and_norm[(rows,)](
        *(hidden, parts, summed, normed, float(scale), float(output_scale)),
        0 if parts is None else len(parts),
        *(*_arguments(output_norm), *_arguments(norm), width, padded),
        **launch.options(hidden),
        num_warps=min(max(padded // 256, 1), 16),
    )
    return summed, normed


def sum_parts(parts: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the sum of the parts as a single part in `dtype`. torch would take two kernels."""
    if len(parts) == 1 and parts.dtype == dtype:
        return parts
    total = parts.new_empty((1, *parts.shape[1:]), dtype=dtype)
    grid = parts.shape[1], cdiv(parts.shape[2], _SUM_TILE)
    _sum_parts[grid](parts, total, len(parts), parts.shape[2], _SUM_TILE, **launch.options(total))
    return total


def _arguments(norm: Norm | None) -> tuple[Any, ...]:
    return (
        (norm.weight, norm.bias, norm.epsilon, norm.centered) if norm else (None, None, 0.0, False)
    )


@triton.jit
def standardize(x, valid, epsilon, width, CENTERED: tl.constexpr, AXIS: tl.constexpr):
    """Normalises without the weight. `x` must be zero wherever it is not `valid`."""
    if CENTERED:
        x = tl.where(valid, x - tl.sum(x, AXIS, keep_dims=True) / width, 0.0)
    return x * tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) / width + epsilon)


@triton.jit
def _sum_parts(
    parts, total, PARTS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
):
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets, valid = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    launch.wait(PDL)
    summed = launch.sum_of_parts(parts + offsets, valid, tl.num_programs(0) * WIDTH, PARTS)
    tl.store(total + offsets, summed, valid)


@triton.jit
def _add_and_norm(
    hidden,
    parts,
    summed,
    normed,
    scale,
    output_scale,
    PARTS: tl.constexpr,
    output_weight,
    output_bias,
    output_epsilon,
    OUTPUT_CENTERED: tl.constexpr,
    weight,
    bias,
    epsilon,
    CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
):
    columns = tl.arange(0, PADDED)
    valid = columns < WIDTH
    if output_weight is not None:
        output_gain = tl.load(output_weight + columns, valid, other=0.0)
    if weight is not None:
        gain = tl.load(weight + columns, valid, other=0.0)
    launch.wait(PDL)

    offsets = tl.program_id(0) * WIDTH + columns
    x = tl.load(hidden + offsets, valid, other=0.0)
    if parts is not None:
        update = launch.sum_of_parts(parts + offsets, valid, tl.num_programs(0) * WIDTH, PARTS)
        if output_weight is not None:
            update = standardize(update, valid, output_epsilon, WIDTH, OUTPUT_CENTERED, 0)
            update *= output_gain
            if output_bias is not None:
                update += tl.load(output_bias + columns, valid, other=0.0)
        # Round before the norm, so that a layer's result is the same when it starts a stage.
        x = ((x.to(tl.float32) + scale * update) * output_scale).to(x.dtype)
        tl.store(summed + offsets, x, valid)
    if weight is not None:
        y = standardize(x.to(tl.float32), valid, epsilon, WIDTH, CENTERED, 0) * gain
        if bias is not None:
            y += tl.load(bias + columns, valid, other=0.0)
        tl.store(normed + offsets, y, valid)

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""The activation between an MLP's two matmuls (SwiGLU, GeGLU and the like), as one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.tiles import cdiv
from cake_runtime.model.decoder import Activation

_TILE = 1024


def activate(parts: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
    count, rows, width = parts.shape
    width //= 1 + activation.gated
    output = parts.new_empty((rows, width), dtype=dtype)
    _activate[rows, cdiv(width, _TILE)](
        *(parts, output, width, count, activation.function, activation.gated),
        *(activation.alpha, activation.limit, activation.up_offset, _TILE),
        **launch.options(output),
    )
    return output


@triton.jit
def _activate(
    parts,
    output,
    width,
    PARTS: tl.constexpr,
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    launch.wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    valid, row_width = columns < width, 2 * width if GATED else width
    gates, stride = parts + row * row_width + columns, tl.num_programs(0) * row_width
    x = launch.sum_of_parts(gates, valid, stride, PARTS)
    if LIMIT is not None:
        x = tl.where(x > LIMIT, LIMIT, x)
    if FUNCTION == "relu2":
        x *= tl.where(x < 0, 0.0, x)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y), and 1.5957... is 2 * sqrt(2 / pi).
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        x *= tl.sigmoid(ALPHA * x)
    if GATED:
        up = launch.sum_of_parts(gates + width, valid, stride, PARTS)
        if LIMIT is not None:
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
        x *= up + UP_OFFSET
    tl.store(output + row * width + columns, x, valid)

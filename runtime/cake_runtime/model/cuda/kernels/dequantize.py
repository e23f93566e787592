# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Dequantises weights inside a kernel: into a tile, or while multiplying by one row.

`lines` are the rows of the weight matrix, and `k_step` counts tiles of WIDTH columns. The caller
applies INT8's scale, once, to the sums. `layouts` explains halfwords and chunks, and `grouped`
reads the GROUPED layout.
"""

import triton
import triton.language as tl

from cake_planner.model.layouts import FP8_GROUP
from cake_runtime.model.cuda import ptx
from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.layouts import WeightLayout

FLOAT, INT8, FP8, INT4, _ = (tl.constexpr(layout.value) for layout in WeightLayout)

_FP8_GROUP = tl.constexpr(FP8_GROUP)
_BFLOAT16_ZERO = tl.constexpr(ptx.BFLOAT16.int4_zero)
_INT4_BFLOAT16, _INT4_FLOAT16, _INT8_BFLOAT16, _INT8_FLOAT16, _FP8_BFLOAT16, _FP8_FLOAT16 = (
    tl.constexpr(text(half))
    for text in (ptx.int4, ptx.int8, ptx.fp8)
    for half in (ptx.BFLOAT16, ptx.FLOAT16)
)


@triton.jit
def _load(
    matrix, lines, k_step, COUNT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr = None
):
    return load_columns(matrix + lines[:, None] * COUNT, k_step, COUNT, WIDTH, RUN)


@triton.jit
def load_columns(
    starts, k_step, COUNT: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr = None
):
    """Loads [lines, WIDTH] from rows of COUNT columns, with zeros past the last column.

    A thread takes at most RUN columns in a row. If it took more than belong to its own codes,
    threads would have to exchange them.
    """
    columns = k_step * WIDTH + tl.arange(0, WIDTH)[None, :]
    pointers = starts + columns
    if RUN is not None:
        pointers = tl.multiple_of(pointers, [1, RUN * starts.dtype.element_ty.itemsize])
    return tl.load(pointers) if COUNT % WIDTH == 0 else tl.load(pointers, columns < COUNT, other=0)


@triton.jit
def _fp8_scales(factors, lines, k_step, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """Loads the FP8 scale of each chunk."""
    GROUPS: tl.constexpr = (COLUMNS + _FP8_GROUP - 1) // _FP8_GROUP
    SPANNED: tl.constexpr = (WIDTH + _FP8_GROUP - 1) // _FP8_GROUP
    scales = _load(factors, lines, k_step // (SPANNED * _FP8_GROUP // WIDTH), GROUPS, SPANNED)
    spread = tl.broadcast_to(scales[:, :, None], lines.shape[0], SPANNED, WIDTH // 16 // SPANNED)
    return tl.reshape(spread, lines.shape[0], WIDTH // 16)


@triton.jit
def _scale_and_offset(factors, DTYPE: tl.constexpr):
    """Unpacks INT4's factors into float32, such that weight = code * scale + offset."""
    HALF: tl.constexpr = tl.bfloat16 if DTYPE.is_bf16() else tl.float16
    scale = factors.to(tl.int16).to(HALF, bitcast=True).to(tl.float32)
    offset = (factors >> 16).to(tl.int16).to(HALF, bitcast=True).to(tl.float32)
    if DTYPE.is_bf16():
        offset -= _BFLOAT16_ZERO * scale
    return scale, offset


@triton.jit
def tile_of(
    codes,
    factors,
    lines,
    k_step,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
):
    """Returns the dequantised weights [lines, WIDTH] in DTYPE."""
    LINES: tl.constexpr = lines.shape[0]
    if LAYOUT == FLOAT:
        tile = _load(codes, lines, k_step, COLUMNS, WIDTH)
    elif LAYOUT == INT4:
        chunks = tl.reshape(
            _load(codes, lines, k_step, COLUMNS // 4, WIDTH // 4), LINES, WIDTH // 32, 8
        )
        both = _load(factors, lines, k_step, COLUMNS // 32, WIDTH // 32)[:, :, None]
        a, b, c, d = _int4(chunks, both, DTYPE, PTX)
        tile = tl.permute(tl.join(tl.join(a, b), tl.join(c, d)), 0, 1, 4, 3, 2)
    else:
        halfwords = _load(codes, lines, k_step, (COLUMNS + 15) // 16 * 8, WIDTH // 2)
        chunks = tl.reshape(halfwords, LINES, WIDTH // 16, 8)
        if LAYOUT == INT8:
            a, b = _int8(chunks, DTYPE, PTX)
        else:
            scales = _fp8_scales(factors, lines, k_step, COLUMNS, WIDTH)[:, :, None]
            a, b = _fp8(chunks, scales, DTYPE, PTX)
        tile = tl.permute(tl.join(a, b), 0, 1, 3, 2)
    return tl.reshape(tile, LINES, WIDTH).to(DTYPE)


@triton.jit
def _int4(chunks, factors, DTYPE: tl.constexpr, PTX: tl.constexpr):
    if PTX:
        TEXT: tl.constexpr = _INT4_BFLOAT16 if DTYPE.is_bf16() else _INT4_FLOAT16
        a, b, c, d = tl.inline_asm_elementwise(
            TEXT,
            "=r,=r,=r,=r,r,r,r",
            [chunks, factors],
            (DTYPE.value, DTYPE.value, DTYPE.value, DTYPE.value),
            True,
            2,
        )
    else:
        scale, offset = _scale_and_offset(factors, DTYPE)
        wide = chunks.to(tl.int32)
        a = as_float(wide & 15, 0) * scale + offset
        b = as_float(wide >> 4 & 15, 0) * scale + offset
        c = as_float(wide >> 8 & 15, 0) * scale + offset
        d = as_float(wide >> 12 & 15, 0) * scale + offset
    return a, b, c, d


@triton.jit
def as_float(code, ZERO: tl.constexpr):
    """Returns `code - ZERO` by way of the low bits of the float 2**23, which beats a cast."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + ZERO)


@triton.jit
def _int8(chunks, DTYPE: tl.constexpr, PTX: tl.constexpr):
    if PTX:
        TEXT: tl.constexpr = _INT8_BFLOAT16 if DTYPE.is_bf16() else _INT8_FLOAT16
        a, b = tl.inline_asm_elementwise(
            TEXT, "=r,=r,r", [chunks], (DTYPE.value, DTYPE.value), True, 2
        )
    else:
        a, b = chunks.to(tl.int8).to(tl.float32), (chunks >> 8).to(tl.float32)
    return a, b


@triton.jit
def _fp8(chunks, scales, DTYPE: tl.constexpr, PTX: tl.constexpr):
    if PTX:
        TEXT: tl.constexpr = _FP8_BFLOAT16 if DTYPE.is_bf16() else _FP8_FLOAT16
        scales = (scales * (2.0**120 if DTYPE.is_bf16() else 256.0)).to(DTYPE)
        a, b = tl.inline_asm_elementwise(
            TEXT, "=r,=r,r,r", [chunks, scales], (DTYPE.value, DTYPE.value), True, 2
        )
    else:
        wide = chunks.to(tl.int32)
        a = top_byte_as_fp8(wide << 24) * 2.0**120 * scales
        b = top_byte_as_fp8(wide << 16) * 2.0**120 * scales
    return a, b


@triton.jit
def top_byte_as_fp8(word):
    """Returns the FP8 value / 2**120 by moving its bits, because older GPUs have no FP8 type."""
    return (word >> 4 & -0x78100000).to(tl.float32, bitcast=True)


@triton.jit
def times_row(
    codes,
    factors,
    lines,
    k_step,
    row,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    WAIT: tl.constexpr,
):
    """Returns [lines, chunks]: the dot product of each chunk with the inputs at `row`.

    With WAIT, it waits for earlier kernels between loading the weights and the inputs.
    """
    if LAYOUT == FLOAT:
        weights = _load(codes, lines, k_step, COLUMNS, WIDTH)
        launch.wait_for_earlier(WAIT)
        inputs = _load(row, tl.zeros([1], tl.int32), k_step, COLUMNS, WIDTH).to(tl.float32)
        products = weights.to(tl.float32) * inputs
        sums = tl.sum(tl.reshape(products, lines.shape[0], WIDTH // 8, 8), 2)
    else:
        if LAYOUT == FP8:
            scales = _fp8_scales(factors, lines, k_step, COLUMNS, WIDTH)
        elif LAYOUT == INT4:
            both = _load(factors, lines, k_step, COLUMNS // 32, WIDTH // 32, 1)
        sums, total = _code_sums(codes, lines, k_step, row, COLUMNS, WIDTH, LAYOUT, WAIT)
        if LAYOUT == FP8:
            sums *= 2.0**20 * scales
        elif LAYOUT == INT8:
            sums = sums * 2.0**49 - 128 * total
        else:
            scale, offset = _scale_and_offset(both, row.dtype.element_ty)
            sums = sums * 2.0**49 * scale + total * offset
    return sums


@triton.jit
def _code_sums(
    codes,
    lines,
    k_step,
    row,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    LAYOUT: tl.constexpr,
    WAIT: tl.constexpr,
):
    """Returns each chunk's sum of `_code_times`, and the sum of its inputs."""
    BITS: tl.constexpr = 4 if LAYOUT == INT4 else 8
    SPAN: tl.constexpr = 128 // BITS
    CHUNKS: tl.constexpr = WIDTH // SPAN
    stored = codes.to(tl.pointer_type(tl.int32))
    words = _load(stored, lines, k_step, (COLUMNS + SPAN - 1) // SPAN * 4, CHUNKS * 4)
    launch.wait_for_earlier(WAIT)
    words = tl.reshape(words, lines.shape[0], CHUNKS, 4)
    if LAYOUT == INT8:
        words ^= -0x7F7F7F80  # Adds 128 to each byte.
    starts = k_step * WIDTH + SPAN * tl.arange(0, CHUNKS)[None, :, None]
    products, total = tl.zeros(words.shape, tl.float32), tl.zeros([1, CHUNKS, 4], tl.float32)
    for j in tl.static_range(16 // BITS):
        products, total = add_piece(
            products, total, words, row, starts + 8 * j, COLUMNS, j * BITS, BITS, LAYOUT == FP8
        )
    return tl.sum(products, 2), tl.sum(total, 2)


@triton.jit
def add_piece(
    products,
    total,
    words,
    row,
    starts,
    COLUMNS: tl.constexpr,
    AT: tl.constexpr,
    BITS: tl.constexpr,
    IS_FP8: tl.constexpr,
):
    """Adds the eight columns from each of `starts`, whose codes are at bit AT of the halfwords."""
    columns = starts + tl.arange(0, 8)[None, None, :]
    inputs = tl.load(row + columns, columns < COLUMNS, other=0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(inputs, 1, words.shape[1], 4, 2))
    products += _code_times(words, even, AT, BITS, IS_FP8)
    products += _code_times(words, odd, AT + 16, BITS, IS_FP8)
    return products, total + (even + odd)


@triton.jit
def _code_times(words, inputs, AT: tl.constexpr, BITS: tl.constexpr, IS_FP8: tl.constexpr):
    """Returns the code at bit AT times its input, divided by 2**20 in FP8 and else by 2**49.

    A code is masked in place in its word and read as a subnormal float, which runs at full speed.
    The input is scaled to cancel that power of two, so a weight costs one mask and one
    multiply-add.
    """
    if IS_FP8:
        product = top_byte_as_fp8(words << 24 - AT) * (inputs * 2.0**100)
    else:
        # Floats are evenly spaced only in the low 24 bits.
        SHIFT: tl.constexpr = 0 if AT < 24 else 24 if BITS == 8 else 8
        code = (words >> SHIFT & (1 << BITS) - 1 << AT - SHIFT).to(tl.float32, bitcast=True)
        product = code * (inputs * 2.0 ** (100 - AT + SHIFT))
    return product


@triton.jit
def prefetch(
    codes, factors, lines, first, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, LAYOUT: tl.constexpr
):
    """Prefetches WIDTH columns, starting at `first`, into L2."""
    if LAYOUT == FLOAT:
        prefetch_lines(codes, lines, first, COLUMNS, WIDTH)
    elif LAYOUT == INT4:
        prefetch_lines(codes, lines, first // 4, COLUMNS // 4, WIDTH // 4)
        prefetch_lines(factors, lines, first // 32, COLUMNS // 32, WIDTH // 32)
    else:
        prefetch_lines(codes, lines, first // 2, (COLUMNS + 15) // 16 * 8, WIDTH // 2)


@triton.jit
def prefetch_lines(matrix, lines, first, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    STRIDE: tl.constexpr = 512 // matrix.dtype.element_ty.primitive_bitwidth
    columns = tl.minimum(first + STRIDE * tl.arange(0, (WIDTH + STRIDE - 1) // STRIDE), COUNT - 1)
    pointers = matrix + lines[:, None] * COUNT + columns[None, :]
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [pointers], tl.int32, False, 1)

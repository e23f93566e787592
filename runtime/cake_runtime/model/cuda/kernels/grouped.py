# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Dequantises the GROUPED layout inside a kernel, as `dequantize` does for the other layouts.

`GROUPED` is a `GroupedLayout`, known at compile time. A chunk is 32 columns in four words, and
piece j of it is columns 8j to 8j + 7. Each halfword has one code of each piece. Wider codes, and
the entries of a table, are first put together as bytes, four in an instruction.
"""

import triton
import triton.language as tl

from cake_planner.model import layouts
from cake_runtime.model.cuda import ptx
from cake_runtime.model.cuda.kernels import dequantize, launch

_CHUNKS_PER_BLOCK = tl.constexpr(layouts.BLOCK // layouts.STEP)
_LOOK_UP_7_PTX, _LOOK_UP_8_PTX = (tl.constexpr(ptx.look_up(bits)) for bits in (7, 8))
_WEIGHTS_PTX = tuple(
    tuple(ptx.weights(half, bits) for bits in range(4, 9)) for half in (ptx.FLOAT16, ptx.BFLOAT16)
)


@triton.constexpr_function
def _has_table(layout):
    return bool(layout.table)


@triton.constexpr_function
def _bits(layout):
    """The width of a code once it is put together. bfloat16 takes seven bits fastest."""
    if layout.table:
        return 7 if max(map(abs, layout.table)) < 64 else 8
    return layout.bits


@triton.constexpr_function
def _zero(layout):
    return 1 << _bits(layout) - 1 if layout.table else layout.zero


@triton.constexpr_function
def _table_word(layout, index):
    entries = bytes([value + _zero(layout) for value in layout.table[4 * index : 4 * index + 4]])
    return int.from_bytes(entries, "little", signed=True)


@triton.constexpr_function
def _weights_ptx(bits, bfloat16):
    return _WEIGHTS_PTX[bfloat16][bits - 4]


@triton.jit
def tile_of(
    codes,
    factors,
    outer,
    lines,
    k_step,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
    DTYPE: tl.constexpr,
    PTX: tl.constexpr,
):
    """Returns the dequantised weights [lines, WIDTH] in DTYPE."""
    own, shared = _load_factors(factors, outer, lines, k_step, COLUMNS, WIDTH, GROUPED, None)
    scale, offset = _factors(own[:, :, None], shared[:, :, None], 0, GROUPED)
    even, odd = _load_codes(codes, lines, k_step, COLUMNS, WIDTH, GROUPED, PTX)
    if _bits(GROUPED) == 4:
        odd >>= 4
    a = _piece(even, scale, offset, GROUPED, DTYPE, PTX)
    b = _piece(odd, scale, offset, GROUPED, DTYPE, PTX)
    if GROUPED.group == 16:
        scale, offset = _factors(own[:, :, None], shared[:, :, None], 1, GROUPED)
    c = _piece(even >> 8, scale, offset, GROUPED, DTYPE, PTX)
    d = _piece(odd >> 8, scale, offset, GROUPED, DTYPE, PTX)
    pieces = tl.join(tl.join(a, b), tl.join(c, d))
    return tl.reshape(tl.permute(pieces, 0, 1, 5, 4, 2, 3), lines.shape[0], WIDTH)


@triton.jit
def _piece(words, scale, offset, GROUPED: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """Dequantises the code at the bottom of each halfword. Returns [lines, chunks, 4, 2]."""
    MIDDLE: tl.constexpr = 1 << _bits(GROUPED) - 1
    if _zero(GROUPED) != MIDDLE:  # Counting from the middle code rounds least.
        offset += (MIDDLE - _zero(GROUPED)) * scale
    if PTX:
        TEXT: tl.constexpr = _weights_ptx(_bits(GROUPED), DTYPE.is_bf16())
        low, high = tl.inline_asm_elementwise(
            TEXT, "=h,=h,r,f,f", [words, scale, offset], (DTYPE.value, DTYPE.value), True, 1
        )
    else:
        low = (dequantize.as_float(words & 2 * MIDDLE - 1, MIDDLE) * scale + offset).to(DTYPE)
        high = (dequantize.as_float(words >> 16 & 2 * MIDDLE - 1, MIDDLE) * scale + offset).to(
            DTYPE
        )
    return tl.join(low, high)


@triton.jit
def times_row(
    codes,
    factors,
    outer,
    lines,
    k_step,
    row,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
    PTX: tl.constexpr,
    WAIT: tl.constexpr,
):
    """Returns [lines, chunks]: the dot product of each chunk with the inputs at `row`.

    With WAIT, it waits for earlier kernels between loading the weights and the inputs.
    """
    BITS: tl.constexpr = _bits(GROUPED)
    PIECES: tl.constexpr = GROUPED.group // 8
    own, shared = _load_factors(factors, outer, lines, k_step, COLUMNS, WIDTH, GROUPED, 1)
    even, odd = _load_codes(codes, lines, k_step, COLUMNS, WIDTH, GROUPED, PTX)
    launch.wait_for_earlier(WAIT)
    starts = k_step * WIDTH + 32 * tl.arange(0, WIDTH // 32)[None, :, None]
    result = tl.zeros(own.shape, tl.float32)
    for group in tl.static_range(4 // PIECES):
        sums, total = tl.zeros(even.shape, tl.float32), tl.zeros([1, WIDTH // 32, 4], tl.float32)
        for j in tl.static_range(group * PIECES, (group + 1) * PIECES):
            sums, total = dequantize.add_piece(
                sums,
                total,
                odd if j % 2 else even,
                row,
                starts + 8 * j,
                COLUMNS,
                4 * j if BITS == 4 else j // 2 * 8,
                4 if BITS == 4 else 8,
                False,
            )
        scale, offset = _factors(own, shared, group, GROUPED)
        total = tl.sum(total, 2)
        result += (tl.sum(sums, 2) * 2.0**49 - _zero(GROUPED) * total) * scale
        if GROUPED.offset:
            result += total * offset
    return result


@triton.jit
def prefetch(
    codes, factors, lines, first, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GROUPED: tl.constexpr
):
    """Prefetches the nibbles and the groups' factors of WIDTH columns into L2."""
    dequantize.prefetch_lines(codes, lines, first // 4, COLUMNS * GROUPED.bits // 16, WIDTH // 4)
    dequantize.prefetch_lines(factors, lines, first // 32, COLUMNS // 32, WIDTH // 32)


@triton.jit
def _load_codes(
    codes,
    lines,
    k_step,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
    PTX: tl.constexpr,
):
    """Returns words [lines, chunks, 4] with the bytes of the even pieces, and of the odd ones.

    Codes of four bits stay nibbles, and both results are the stored words.
    """
    SHAPE: tl.constexpr = (lines.shape[0], WIDTH // 32, 4)
    EXTRA: tl.constexpr = GROUPED.bits - 4
    starts = codes.to(tl.pointer_type(tl.int32)) + lines[:, None] * (COLUMNS * GROUPED.bits // 32)
    low = tl.reshape(dequantize.load_columns(starts, k_step, COLUMNS // 8, WIDTH // 8), SHAPE)
    starts += COLUMNS // 8
    even, odd = low, low
    if _has_table(GROUPED):
        even, odd = _look_up(low, GROUPED, PTX), _look_up(low >> 16, GROUPED, PTX)
    elif EXTRA == 4:
        odd = tl.reshape(dequantize.load_columns(starts, k_step, COLUMNS // 8, WIDTH // 8), SHAPE)
    elif EXTRA > 0:
        rest = starts.to(tl.pointer_type(tl.uint8 if EXTRA == 1 else tl.uint16))
        rest = dequantize.load_columns(rest, k_step, COLUMNS // 8, WIDTH // 8, 4)
        rest = tl.reshape(rest, SHAPE).to(tl.int32)
        if EXTRA == 1:  # This product puts bit k of a nibble at bit 4 of byte k.
            even, odd = (rest & 15) * 0x02040810, (rest >> 4) * 0x02040810
        else:
            even = rest << 4 | rest << 16
            odd = even >> 2
        MASK: tl.constexpr = ((1 << EXTRA) - 1) * 0x10101010
        even, odd = low & 0x0F0F0F0F | even & MASK, low >> 4 & 0x0F0F0F0F | odd & MASK
    return even, odd


@triton.jit
def _look_up(nibbles, GROUPED: tl.constexpr, PTX: tl.constexpr):
    """Replaces the four nibbles of the low halfword with their bytes from the table."""
    a, b = tl.cast(_table_word(GROUPED, 0), tl.int32), tl.cast(_table_word(GROUPED, 1), tl.int32)
    c, d = tl.cast(_table_word(GROUPED, 2), tl.int32), tl.cast(_table_word(GROUPED, 3), tl.int32)
    if PTX:
        TEXT: tl.constexpr = _LOOK_UP_7_PTX if _bits(GROUPED) == 7 else _LOOK_UP_8_PTX
        entries = tl.inline_asm_elementwise(
            TEXT, "=r,r,r,r,r,r", [nibbles, a, b, c, d], tl.int32, True, 1
        )
    else:
        entries = tl.zeros_like(nibbles)
        for index in tl.static_range(4):
            code = nibbles >> 4 * index
            first, second = tl.where(code & 4 == 0, a, b), tl.where(code & 4 == 0, c, d)
            word = tl.where(code & 8 == 0, first, second)
            entries |= (word >> 8 * (code & 3) & 255) << 8 * index
    return entries


@triton.jit
def _load_factors(
    factors,
    outer,
    lines,
    k_step,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUPED: tl.constexpr,
    RUN: tl.constexpr,
):
    """Returns the words with each chunk's own factors, and with those of its block or row."""
    starts = factors + lines[:, None] * (COLUMNS // 32)
    own = dequantize.load_columns(starts, k_step, COLUMNS // 32, WIDTH // 32, RUN).to(tl.int32)
    if GROUPED.scale == "int8":
        BLOCKS: tl.constexpr = COLUMNS // 32 // _CHUNKS_PER_BLOCK
        starts, chunks = outer + lines[:, None] * BLOCKS, k_step * (WIDTH // 32)
        if WIDTH // 32 <= _CHUNKS_PER_BLOCK:
            shared = tl.load(starts + chunks // _CHUNKS_PER_BLOCK)
        else:  # Unless the pointers are flattened, Triton spreads the threads over the lines.
            blocks = (chunks + tl.arange(0, WIDTH // 32)[None, :]) // _CHUNKS_PER_BLOCK
            pointers = tl.reshape(starts + tl.minimum(blocks, BLOCKS - 1), own.numel)
            shared = tl.reshape(tl.load(pointers), own.shape)
    elif GROUPED.scale == "e4m3":
        shared = tl.load(outer + lines[:, None])
    else:
        shared = own
    return own, shared.to(tl.int32)


@triton.jit
def _factors(own, shared, GROUP: tl.constexpr, GROUPED: tl.constexpr):
    """Returns the scale and the offset of a chunk's first or second group, in float32."""
    if GROUPED.offset:
        scale = _factor(own, shared, 2 * GROUP, 0, GROUPED)
        offset = _factor(own, shared, 2 * GROUP + 1, 1, GROUPED)
    else:
        scale = _factor(own, shared, GROUP, 0, GROUPED)
        offset = tl.zeros_like(scale)
    return scale * GROUPED.unit, offset


@triton.jit
def _factor(own, shared, OWN: tl.constexpr, SHARED: tl.constexpr, GROUPED: tl.constexpr):
    """Multiplies field OWN of the chunk's word by field SHARED of its block's or row's."""
    if GROUPED.scale == "float16":
        factor = _float16(own >> 16 * OWN)
    elif GROUPED.scale == "int8":
        factor = (own << 24 - 8 * OWN >> 24).to(tl.float32) * _float16(shared >> 16 * SHARED)
    elif GROUPED.scale == "e8m0":
        factor = ((own >> 8 * OWN & 255) << 23).to(tl.float32, bitcast=True)
    else:
        factor = dequantize.top_byte_as_fp8(own << 24 - 8 * OWN) * 2.0**120
        factor *= shared.to(tl.float32, bitcast=True)
    return factor


@triton.jit
def _float16(word):
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)

"""Inline PTX that dequantises a word of codes into 16-bit weights, two in each instruction.

Triton's own conversions take three times as many instructions, which is slower than reading float
weights. The last operands are the word and then its factors twice, once for each halfword.
"""

from typing import NamedTuple

_AND_OR = 0xEA
"""The truth table of `a & b | c`, for lop3."""
_NOT_AND_OR = 0xAE
"""That of `~a & b | c`."""
_BOTH = 0x10001


class Half(NamedTuple):
    """Bit patterns of a 16-bit float."""

    name: str
    one: int
    integers: int
    """The power of two whose last place is 1, so that a code in its low bits is added to it."""
    exponent_bits: int
    int4_zero: int
    """The code whose weight is INT4's stored offset. The middle code rounds least in bfloat16."""


BFLOAT16 = Half("bf16x2", 0x3F80, 0x4300, 8, 8)
FLOAT16 = Half("f16x2", 0x3C00, 0x6400, 5, 0)


def int4(half: Half) -> str:
    """Returns the PTX for INT4, whose factors are a scale and an offset."""
    less = (0x8000 | half.integers + half.int4_zero) * _BOTH
    start = (
        f"mov.b32 a, {half.one * _BOTH}; mov.b32 b, {less};"
        "prmt.b32 scale, $5, $6, 0x5410; prmt.b32 offset, $5, $6, 0x7632;"
    )
    pairs = [
        f"shr.b32 w, $4, {4 * j}; {_as_floats('w', 'w', 0x0F, half)}"
        f"fma.rn.{half.name} w, w, a, b; fma.rn.{half.name} w{j}, w, scale, offset;"
        for j in range(4)
    ]
    return _block(start, pairs)


def int8(half: Half) -> str:
    """Returns the PTX for INT8, without factors. A code is its low seven bits minus its top bit."""
    pairs = [
        f"shr.b32 w, $2, {8 * j}; {_as_floats('b', 'w', 0x80, half)}"
        f"{_as_floats('w', 'w', 0x7F, half)} fma.rn.{half.name} w{j}, b, a, w;"
        for j in range(2)
    ]
    return _block(f"mov.b32 a, {(0x8000 | half.one) * _BOTH};", pairs)


def fp8(half: Half) -> str:
    """Returns the PTX for FP8. The factor restores the power of two that moving the bits loses."""
    shift = half.exponent_bits - 4
    pairs = [
        f"shl.b32 w, $2, {8 - 8 * j}; and.b32 b, w, {0x8000 * _BOTH}; shr.b32 w, w, {shift};"
        f"lop3.b32 w, w, {(0x7F00 >> shift) * _BOTH}, b, {_AND_OR};"
        f"fma.rn.{half.name} w{j}, w, $3, a;"
        for j in range(2)
    ]
    return _block(f"mov.b32 a, {0x8000 * _BOTH};", pairs)


def weights(half: Half, bits: int) -> str:
    """Returns the PTX for `(code - middle code) * scale + offset`, with float32 factors.

    A code is the low `bits` of a halfword. The results are the two halves.
    """
    middle = 1 << bits - 1
    if bits < 16 - half.exponent_bits:
        centred = (
            f"{_as_floats('w', '$2', 2 * middle - 1, half)}"
            f"mov.b32 b, {(0x8000 | half.integers + middle) * _BOTH};"
        )
    else:  # The top bit lands in the exponent, so it is left out and decides what is subtracted.
        centred = (
            f"{_as_floats('w', '$2', middle - 1, half)}"
            f"lop3.b32 b, $2, {middle * _BOTH}, {(0x8000 | half.integers) * _BOTH}, {_NOT_AND_OR};"
        )
    return (
        f"{{ .reg .b32 a, b, scale, offset, w; mov.b32 a, {half.one * _BOTH};"
        f"cvt.rn.{half.name}.f32 scale, $3, $3; cvt.rn.{half.name}.f32 offset, $4, $4; {centred}"
        f"fma.rn.{half.name} w, w, a, b; fma.rn.{half.name} w, w, scale, offset;"
        "mov.b32 {$0, $1}, w; }"
    )


def look_up(bits: int) -> str:
    """Returns the PTX that turns a word's low four nibbles into their bytes from a table.

    The table is four more words, and its entries have `bits` bits.
    """
    if bits < 8:  # For an index of 8 or more, prmt repeats an entry's top bit, which is zero.
        steps = (
            f"prmt.b32 a, $2, $3, $1; xor.b32 w, $1, {0x8888}; prmt.b32 b, $4, $5, w;"
            "or.b32 w0, a, b;"
        )
    else:
        steps = (
            f"and.b32 w, $1, {0x7777}; prmt.b32 a, $2, $3, w; prmt.b32 b, $4, $5, w;"
            f"shr.b32 w, $1, 1; lop3.b32 w, w, {0x4444}, {0x3210}, {_AND_OR}; prmt.b32 w0, a, b, w;"
        )
    return _block("", [steps])


def _as_floats(target: str, source: str, mask: int, half: Half) -> str:
    return f"lop3.b32 {target}, {source}, {mask * _BOTH}, {half.integers * _BOTH}, {_AND_OR};"


def _block(start: str, pairs: list[str]) -> str:
    """Writes the results last, because a result may share a register with an operand."""
    results = "".join(f"mov.b32 ${j}, w{j};" for j in range(len(pairs)))
    return f"{{ .reg .b32 a, b, scale, offset, w, w<4>; {start} {''.join(pairs)} {results} }}"

"""Triton's interpreter cannot run inline PTX, so these tests emulate its few instructions."""

import re

import pytest
import torch

from cake_runtime.model.cuda import ptx

HALVES = {torch.bfloat16: ptx.BFLOAT16, torch.float16: ptx.FLOAT16}
WORDS = torch.arange(1 << 16) * 0x9E3779B1 % (1 << 32)
"""Words with every possible low halfword, each beside a pseudo-random high halfword."""


def floats(words, dtype):
    return words.to(torch.int32)[:, None].view(dtype).double()


def both_halves(low, high, dtype):
    return int(torch.tensor([low, high], dtype=dtype).view(torch.int32)) % (1 << 32)


def execute(text, dtype, outputs, *operands):
    """Returns [words, outputs, 2], following the definitions in NVIDIA's PTX ISA."""

    def fma(*three):
        a, b, c = (floats(word, dtype) for word in three)
        return (a * b + c).to(dtype).view(torch.int32)[:, 0].long()

    def prmt(a, b, selector):
        word = 0
        for byte in range(4):
            pick = selector >> 4 * byte
            picked = (a | b << 32) >> 8 * (pick & 7) & 255
            word |= torch.where(pick & 8 > 0, (picked >> 7) * 255, picked) << 8 * byte
        return word

    def lop3(a, b, c, table):
        rows = ((a ^ (row >> 2) - 1, b ^ (row >> 1 & 1) - 1, c ^ (row & 1) - 1) for row in range(8))
        return sum((table >> row & 1) * (x & y & z) for row, (x, y, z) in enumerate(rows))

    def cvt(high, low):
        singles = torch.stack([low, high], 1).to(torch.int32).view(torch.float32)
        return singles.to(dtype).view(torch.int32)[:, 0].long()

    pair = "bf16x2" if dtype == torch.bfloat16 else "f16x2"
    instructions = {
        "mov.b32": lambda a: a,
        "and.b32": lambda a, b: a & b,
        "or.b32": lambda a, b: a | b,
        "xor.b32": lambda a, b: a ^ b,
        "shl.b32": lambda a, b: a << b,
        "shr.b32": lambda a, b: a >> b,
        "prmt.b32": prmt,
        "lop3.b32": lop3,
        f"cvt.rn.{pair}.f32": cvt,
        f"fma.rn.{pair}": fma,
    }
    registers = {f"${outputs + i}": WORDS * 0 + operand for i, operand in enumerate(operands)}
    for name, listed in re.findall(r"([\w.]+) ([^;]+);", text.partition(";")[2]):
        target, *sources = listed.split(", ")
        values = (WORDS * 0 + int(s, 0) if s[0].isdigit() else registers[s] for s in sources)
        registers[target] = instructions[name](*values) % (1 << 32)
    return torch.stack([floats(registers[f"${i}"], dtype) for i in range(outputs)], 1)


def codes(bits):
    """Returns the codes of WORDS as [words, codes of a halfword, halfwords]."""
    return WORDS[:, None, None] >> torch.arange(0, 32, bits).view(2, -1).T & (1 << bits) - 1


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_int4(dtype):
    factors = both_halves(0.25, -1.5, dtype)
    found = execute(ptx.int4(HALVES[dtype]), dtype, 4, WORDS, factors, factors)
    assert torch.equal(found, (codes(4) - HALVES[dtype].int4_zero).double() * 0.25 - 1.5)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_int8(dtype):
    found = execute(ptx.int8(HALVES[dtype]), dtype, 2, WORDS)
    assert torch.equal(found, codes(8).to(torch.int8).double())


@pytest.mark.parametrize(("dtype", "shortfall"), [(torch.bfloat16, 2.0**120), (torch.half, 256)])
def test_fp8(dtype, shortfall):
    scales = both_halves(shortfall / 4, shortfall / 4, dtype)
    found = execute(ptx.fp8(HALVES[dtype]), dtype, 2, WORDS, scales)
    wanted = codes(8).to(torch.uint8).view(torch.float8_e4m3fn).double() / 4
    assert torch.equal(found[~wanted.isnan()], wanted[~wanted.isnan()])


@pytest.mark.parametrize("bits", range(4, 9))
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_weights(dtype, bits):
    text = ptx.weights(HALVES[dtype], bits).replace("{$0, $1}", "$0")
    factors = torch.tensor([0.25, -1.5]).view(torch.int32).tolist()
    found = execute(text + "mov.b32 $1, 0;", dtype, 2, WORDS, *factors)[:, 0]
    centred = (codes(16)[:, 0] & (1 << bits) - 1) - (1 << bits - 1)
    assert torch.equal(found, (centred * 0.25 - 1.5).to(dtype).double())


@pytest.mark.parametrize("bits", [7, 8])
def test_look_up(bits):
    table = (7 * torch.arange(16) % 16 * 2 ** (bits - 4)).to(torch.uint8)  # No pair makes a NaN.
    found = execute(ptx.look_up(bits), torch.half, 1, WORDS, *table.view(torch.uint32).tolist())
    assert torch.equal(found[:, 0].half().view(torch.uint8), table[codes(4)[..., 0]])

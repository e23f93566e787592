"""Compares the C kernels for every kind of processor with plain torch.

Every variant is compiled. An x86 variant runs if the processor has its instructions, and the Arm
variants run under qemu-user.
"""

import os
import platform
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from cake_planner.model.layouts import GROUPED
from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu import lora
from cake_runtime.model.cpu.backend import NativeBackend, PackedBackend
from cake_runtime.model.cpu.library import load_library
from cake_runtime.model.cpu.matrix import PackedMatrix
from cake_runtime.model.cuda.selftest.random_codes import RandomCodes
from cake_runtime.model.decoder import Lora
from cake_runtime.model.lora import add_lora
from cake_runtime.model.matrix import MATRICES
from tests.runtime import tiny
from tests.runtime.model import lora_cases
from tests.runtime.model.cpu import emulator
from tests.runtime.model.cpu.logits import INTEGER_TOLERANCE, deviation, logits_of
from tests.runtime.model.cpu.logits import quick_collections as quick_collections

X86 = {
    "portable": ("-march=x86-64", []),
    "avx2": ("-march=haswell", ["avx2", "fma", "f16c"]),
    "avx-vnni": ("-march=haswell -mavxvnni", ["avx_vnni"]),
    "avx512": ("-march=skylake-avx512", ["avx512bw", "avx512vl"]),
    "avx512-vnni": ("-march=cascadelake", ["avx512_vnni"]),
}
ARM = {"neon": ("-march=armv8-a", "cortex-a72"), "dotprod": ("-mcpu=neoverse-n1", "neoverse-n1")}
PROMPTS = tiny.random_prompts(37, 5)
CPU = torch.device("cpu")


@pytest.fixture(scope="module", params=[*X86, *ARM])
def library(request, tmp_path_factory):
    if request.param in ARM:
        if not (shutil.which(emulator.COMPILER) and shutil.which(emulator.QEMU)):
            pytest.skip("needs gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user")
        with emulator.arm_library(*ARM[request.param], tmp_path_factory.mktemp("arm")) as emulated:
            yield emulated
        return
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("needs Linux on x86")
    target, features = X86[request.param]
    built = load_library(target)
    if lacking := set(features) - set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"compiled, but this processor lacks {', '.join(sorted(lacking))}")
    yield built


def source_of(weight, bias):
    tensors = {"m.weight": weight, "m.bias": bias}
    return RandomCodes(tiny.MemoryWeights(SimpleNamespace(state_dict=tensors.copy)), "m", bias=True)


def random_matmul(columns, outputs=75):
    generator = torch.Generator().manual_seed(0)
    sizes = (outputs, columns), (outputs,), (101, columns)
    weight, bias, inputs = (torch.randn(size, generator=generator) for size in sizes)
    return source_of(weight / 8, bias), inputs


def rounded(inputs):
    """Rounds the inputs to 8 bits, with one scale for every 32 inputs."""
    groups = functional.pad(inputs, (0, -inputs.shape[1] % 32)).unflatten(1, (-1, 32))
    inverse = torch.tensor(127.0) / groups.abs().amax(2, keepdim=True)
    return ((groups * inverse).round() / inverse).flatten(1)[:, : inputs.shape[1]]


@pytest.mark.parametrize(
    ("kind", "integer"),
    [
        *((kind, False) for kind in (torch.float32, torch.float16, torch.bfloat16, "fp8")),
        *((kind, integer) for kind in ("int8", *GROUPED) for integer in (False, True)),
    ],
    ids=str,
)
def test_a_matmul_equals_plain_torch_for_a_tile_of_any_height(library, kind, integer):
    # 352 inputs are one whole block of a grouped layout, and a part of another.
    columns = {32: 352, 256: 512}[GROUPED[kind].column_multiple] if kind in GROUPED else 150
    source, inputs = random_matmul(columns)
    if isinstance(kind, str):
        plain = MATRICES[kind](source, CPU, torch.float32)
    else:
        plain = MATRICES["none"](source, CPU, torch.float32)
        plain.weight = plain.weight.to(kind).float()
    packed = PackedMatrix(library, source, kind, integer)
    found = packed(inputs)
    wanted = plain(rounded(inputs) if integer else inputs)
    torch.testing.assert_close(found, wanted, atol=2e-5, rtol=0)
    for rows in range(1, 8):
        assert torch.equal(packed(inputs[-rows:]), found[-rows:])
    indices = torch.tensor([74, 0, 21])
    torch.testing.assert_close(packed.rows(indices), plain.rows(indices), atol=1e-7, rtol=0)


@pytest.mark.parametrize("kind", [torch.bfloat16, "fp8", "int8", "int4", "nvfp4"], ids=str)
def test_a_single_row_equals_its_batched_result_on_a_matrix_of_many_bands(library, kind):
    source, inputs = random_matmul(64, outputs=64 * 4 * os.cpu_count() + 11)
    packed = PackedMatrix(library, source, kind, integer=True)
    assert torch.equal(packed(inputs[:1]), packed(inputs[:3])[:1])


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_largest_codes_overflow_no_integer_sum(library, kind):
    weight = torch.ones(2, 64)
    weight[:, ::32], weight[1] = -1, -1
    source, inputs = source_of(weight, torch.zeros(2)), torch.tensor([[1.0], [-1.0]]).expand(2, 64)
    found = PackedMatrix(library, source, kind, integer=True)(inputs)
    torch.testing.assert_close(found, inputs @ weight.T, atol=0, rtol=1e-3)


@pytest.mark.parametrize("kind", ["int5", "int6_k", "int8_sym", "iq4"])
def test_the_extreme_codes_of_a_grouped_layout_overflow_no_integer_sum(library, kind):
    source, inputs = random_matmul(256, outputs=2)[0], torch.tensor([[1.0], [-1.0]]).expand(2, 256)
    [(rows, (codes, *factors))] = source.coded(kind, CPU)
    codes[0], codes[1] = 0, (1 << GROUPED[kind].bits) - 1
    source.coded = lambda *_: [(rows, (codes, *factors))]
    found = PackedMatrix(library, source, kind, integer=True)(inputs)
    torch.testing.assert_close(found, MATRICES[kind](source, CPU, torch.float32)(inputs))


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_rounding_keeps_zeros_and_hides_no_overflow(library, kind):
    source, inputs = random_matmul(64)
    inputs[0], inputs[1, 40], inputs[2, 40] = 0, torch.nan, torch.inf
    found = PackedMatrix(library, source, kind, integer=True)(inputs)
    assert torch.equal(found[0], source.bias)
    assert not found[1:3].isfinite().any() and found[3:].isfinite().all()


@pytest.mark.parametrize("name", ["cohere", "gemma2", "gpt_oss", "deepseek_v3"])
def test_float32_equals_transformers(library, name):
    model, kind = tiny.tiny_model(name), PackedBackend if name == "deepseek_v3" else NativeBackend
    found = logits_of(model, kind, library=library, prompts=PROMPTS)
    torch.testing.assert_close(found, tiny.reference_logits(model, PROMPTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("dtype", "quantization"), [(torch.bfloat16, "int8"), (torch.float16, "int4")], ids=str
)
def test_a_quantised_mixture_is_near_the_plain_one_in_any_batch(library, dtype, quantization):
    model = tiny.tiny_model("granitemoe")
    plain = logits_of(model, Backend, torch.float32, quantization, prompts=PROMPTS)
    whole, chunked = (
        logits_of(model, NativeBackend, dtype, quantization, chunk, library, PROMPTS)
        for chunk in (37, 3)
    )
    assert deviation(whole, plain) < INTEGER_TOLERANCE
    assert torch.equal(whole, chunked)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_adapters_equal_plain_torch_for_odd_sizes_in_any_batch(library, dtype):
    generator = torch.Generator().manual_seed(0)
    sizes = (2, 3, 24, 51), (2, 1100, 24), (39, 51), (39, 1100)
    a, b, inputs, outputs = (torch.randn(size, generator=generator) / 4 for size in sizes)
    a[1, :, 3:], a[1, 1] = 0, 0
    stack = Lora(a.to(dtype), b.to(dtype), (0, 37, 1030, 1100))
    packed = lora.pack_lora(stack, dtype, library.cake_lanes())
    adapters = torch.tensor([2, 0, *[1] * 21, *[0] * 5, *[2] * 9, 1, 2], dtype=torch.int32)
    found, wanted = outputs.clone(), outputs.clone()
    lora.add_lora(library, packed, inputs, found, adapters)
    add_lora(stack, inputs, wanted, adapters)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    assert torch.equal(found[adapters == 0], outputs[adapters == 0])
    lora.add_lora(library, packed, inputs[2:3], outputs[2:3], adapters[2:3])
    assert torch.equal(outputs[2], found[2])


def test_the_c_step_with_adapters_equals_the_merged_models(library):
    lora_cases.check_family("llama", lambda own: NativeBackend(library, own, torch.float32, "none"))

"""Adapters on a GPU: the kernels at real sizes, and every family against peft's merged models."""

import pytest
import torch

pytest.importorskip("peft", reason="the reference needs the `train` extra")

from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda.backend import TOLERANCES
from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.selftest import probe_model
from tests.runtime import tiny
from tests.runtime.model import lora_cases
from tests.runtime.model.cuda.kernels.test_lora import *  # noqa: F403
from tests.runtime.model.cuda.kernels.test_lora import compare_lora


def fast(*settings):
    return lambda m: FastBackend(m, *settings, FastPath.of(m), (1, 4, 16), ())


@pytest.mark.parametrize("adapters", [[1], [n % 5 for n in range(40)], [0] * 100 + [2] * 412])
def test_the_kernels_at_full_size(adapters, device, dtype):
    compare_lora(4096, device, dtype, rank=16, bounds=(0, 4096, 5120, 6144), adapters=adapters)
    compare_lora(14336, device, dtype, rank=72, bounds=(0, 4096), adapters=adapters)


@pytest.mark.parametrize("family", tiny.STOCK_CONFIGS)
def test_two_adapters_and_the_base_equal_the_merged_models(family, device):
    """Chunks of 1 replay graphs."""
    stages = lora_cases.check_family(family, fast(device, torch.float32, "none"), 1e-3, (1, 23))
    assert [stage.backend.lost_paths for stage, _ in stages] == [{}] * 3


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_narrow_and_quantised_bases_equal_plain_ones(quantization, device, dtype):
    model, adapters, _ = lora_cases.case("llama-tied-biased")
    plain = lambda meta_model: Backend(meta_model, device, torch.float32, quantization)  # noqa: E731
    both = [tiny.stages_of(model, make) for make in (fast(device, dtype, quantization), plain)]
    for size in 1, 23:
        found, wanted = (lora_cases.logits(lora_cases.hold(s, adapters), size) for s in both)
        assert probe_model.deviation(found, wanted) < 2 * TOLERANCES[dtype]

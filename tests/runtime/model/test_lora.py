"""LoRA adapters on the plain and the CPU backends, against peft's merged models."""

import gc

import pytest
import torch

from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu.backend import cpu_backend
from tests.runtime import tiny
from tests.runtime.model import lora_cases

CPU = torch.device("cpu")


def plain(meta_model, dtype=torch.float32, quantization="none"):
    return Backend(meta_model, CPU, dtype, quantization)


def native(meta_model, dtype=torch.float32, quantization="none"):
    return cpu_backend(meta_model, dtype, quantization)


BACKENDS = pytest.mark.parametrize("backend", [plain, native])


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Each `hold` would otherwise scan all of transformers."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@BACKENDS
@pytest.mark.parametrize("family", tiny.ALL_CONFIGS)
def test_two_adapters_and_the_base_in_one_batch_equal_the_merged_models(family, backend):
    lora_cases.check_family(family, backend)

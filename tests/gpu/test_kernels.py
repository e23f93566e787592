"""Reruns each kernel's interpreter tests on a GPU, and adds cases at the sizes of real models."""

import dataclasses

import pytest

from cake_runtime.model.cuda import card
from tests.runtime.model.cuda import cases
from tests.runtime.model.cuda.kernels.test_attention import *  # noqa: F403
from tests.runtime.model.cuda.test_adapters import (  # noqa: F401
    test_add_norm,
    test_rotate_and_store,
    test_silu_gate,
)
from tests.runtime.model.cuda.test_experts import *  # noqa: F403
from tests.runtime.model.cuda.test_experts import compare_experts
from tests.runtime.model.cuda.test_matrix import *  # noqa: F403
from tests.runtime.model.cuda.test_matrix import compare_matmuls

BATCHES = {
    "one": [(9000, 9001)],
    "drafts": [(37 * i, 37 * i + 1 + i % 5) for i in range(40)],
    "mixed": [(3000, 3001), (1500, 1900), (0, 110), (15, 16)],
    "crowd": [(i, i + 1) for i in range(600)],
}
KINDS = ["none", "int8", "int4", "fp8"]


@pytest.mark.parametrize("window", [None, 1000])
@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("heads", [(32, 8, 128), (28, 4, 128), (15, 5, 64), (8, 4, 256)], ids=str)
def test_attention_at_full_size(heads, batch, window, device, dtype):
    cases.compare_attention(BATCHES[batch], *heads, window, device, dtype)


@pytest.mark.parametrize("shape", [(6144, 4096), (2880, 2880)], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_matmuls_at_full_size(kind, shape, device, dtype):
    for rows in 1, 2, 32, 64, 200, 512:
        compare_matmuls(kind, rows, *shape, False, device, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_experts_at_full_size(kind, device, dtype):
    for rows in 1, 32, 100, 1000:
        compare_experts(kind, rows, 16, 4, 2048, 768, device, dtype)


@pytest.mark.parametrize("kind", [*KINDS, "int4_k", "int6_k", "mxfp4"])
def test_the_tiles_of_an_ampere_gpu(kind, device, dtype, monkeypatch):
    older = dataclasses.replace(
        card.card_of(device, dtype), warpgroups=False, dependent_launch=False
    )
    monkeypatch.setattr(card, "card_of", lambda *_: older)
    monkeypatch.setenv("DISABLE_MMA_V3", "1")  # Triton then uses Ampere's instructions on Hopper.
    for rows in 1, 16, 64, 200:
        compare_matmuls(kind, rows, 1000, 2816, True, device, dtype)

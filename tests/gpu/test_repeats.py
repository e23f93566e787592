"""Repeats launches that use tensor cores. A race shows as a result that changes between them."""

import pytest
import torch

from cake_planner.model.layouts import GROUPED
from cake_runtime.batch import Chunk
from cake_runtime.model import attention as plain
from cake_runtime.model.cuda import card, tiles
from cake_runtime.model.cuda.kernels import attention, matmul, routing
from cake_runtime.model.forward_batch import ForwardBatch
from tests.runtime.model.cuda.cases import assert_near, noise
from tests.runtime.model.cuda.test_matrix import matrices

REPEATS = 50
FEATURES, COLUMNS = 200, 4096
KINDS = ["int8", "fp8", *GROUPED]


@pytest.fixture
def half():
    return torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16


def assert_always_right(launch, wanted, dtype):
    first, *later = (launch() for _ in range(REPEATS))
    assert sum(not torch.equal(first, other) for other in later) == 0
    assert_near(first, wanted, dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_a_matmul(kind, device, half):
    fast, exact = matrices(kind, FEATURES, COLUMNS, True, device, half)
    for rows in 1, 13, 120:
        inputs = noise(rows, COLUMNS, device=device, dtype=half)
        assert_always_right(lambda x=inputs: fast(x), exact(inputs.float()), half)


@pytest.mark.parametrize("kind", ["none", "int8", "int4", "fp8", "int4_k", "int6_k", "mxfp4"])
def test_experts_in_every_tile(kind, device, half):
    fast, exact = matrices(kind, 3 * FEATURES, COLUMNS, True, device, half)
    inputs, gpu = noise(300, COLUMNS, device=device, dtype=half), card.card_of(device, half)
    rows = torch.arange(len(inputs), device=device)
    wanted = exact(inputs.float()).unflatten(1, (3, -1))[rows, rows % 3]
    for tile_rows in filter(None, tiles.all_expert_rows(gpu)):
        groups = routing.group_by_expert((rows % 3).int()[None], 3, tile_rows)
        settings = tiles.for_rows(gpu, fast.packed.layout, tile_rows, COLUMNS), groups
        assert_always_right(
            lambda own=settings: matmul.multiply(fast.packed, inputs, *own)[0], wanted, half
        )


@pytest.mark.parametrize("tokens", [1, 512])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_attention(dim, tokens, device, half):
    batch = ForwardBatch.of([Chunk([0] * tokens, 4096 - tokens, [*range(256)])], device)
    kv_cache = noise(2, 256, 16, 4, dim, device=device, dtype=half)
    query, key, value = noise(tokens, 40, dim, device=device, dtype=half).split([32, 4, 4], 1)
    rest = key, value, kv_cache, batch, 3 * dim**-0.5, None
    wanted = plain.attend(query.float(), *rest)
    assert_always_right(lambda: attention.attend(query, *rest), wanted, half)

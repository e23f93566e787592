from types import SimpleNamespace

import pytest
import torch

from cake_planner.model.layouts import GROUPED, matrix_bytes
from cake_runtime.model.cuda import card, tiles
from cake_runtime.model.cuda.kernels import matmul
from cake_runtime.model.cuda.layouts import WeightLayout
from cake_runtime.model.cuda.matrix import TRITON_MATRICES, parts_of
from cake_runtime.model.cuda.selftest.random_codes import RandomCodes
from cake_runtime.model.formats.matrix import SideBySide
from cake_runtime.model.matrix import MATRICES
from tests.runtime.model.cuda.cases import assert_near, noise
from tests.runtime.tiny import MemoryWeights

RAGGED = [("none", 530), ("int8", 530), ("int4", 544), ("fp8", 530)]
"""No tile's width divides these numbers of columns."""


def matrices(kind, features, columns, bias, device, dtype):
    """Returns the same random matrix twice: for Triton, and for plain torch in float32."""
    weight = noise(features, columns, device="cpu", dtype=dtype) * columns**-0.5
    tensors = {"m.weight": weight, "m.bias": noise(features, device="cpu", dtype=dtype)}
    source = RandomCodes(MemoryWeights(SimpleNamespace(state_dict=tensors.copy)), "m", bias=bias)
    fast = TRITON_MATRICES[kind](source, device, dtype)
    return fast, MATRICES[kind](source, device, torch.float32)


def compare_matmuls(kind, rows, features, columns, bias, device, dtype):
    fast, plain = matrices(kind, features, columns, bias, device, dtype)
    inputs = noise(1, rows, columns, device=device, dtype=dtype)
    assert_near(fast(inputs), plain(inputs.float()), dtype)


@pytest.mark.parametrize("rows", [0, 1, 13, 70, 600])
@pytest.mark.parametrize(("kind", "columns"), RAGGED)
def test_a_matmul_equals_plain_torch(kind, columns, rows, device, dtype, monkeypatch):
    monkeypatch.setattr(matmul, "_BAND_ELEMENTS", 32 * columns)
    compare_matmuls(kind, rows, 37, columns, dtype == torch.float32, device, dtype)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(("kind", "columns"), RAGGED)
def test_splits_share_the_columns_and_add_the_bias_once(kind, columns, rows, device, dtype):
    fast, plain = matrices(kind, 20, columns, True, device, dtype)
    inputs = noise(rows, columns, device=device, dtype=dtype)
    parts = matmul.multiply(fast.packed, inputs, tiles.Tile(rows, 16, 128, stages=1, splits=4))
    assert len(parts) == 4
    assert_near(parts.sum(0).to(dtype), plain(inputs.float()), dtype)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "columns"), RAGGED)
def test_rows_come_back_out_of_each_layout(kind, columns, half, device):
    fast, plain = matrices(kind, 20, columns, False, device, half)
    indices = torch.tensor([[19, 0], [3, 3]], device=device)
    assert_near(23 * fast.rows(indices), 23 * plain.rows(indices), half)


@pytest.mark.parametrize("kind", [kind for kind in GROUPED if kind != "int4"])
def test_a_grouped_layout_equals_plain_torch_in_the_planned_bytes(kind, device, dtype):
    columns = 768 if GROUPED[kind].column_multiple == 256 else 288
    fast, plain = matrices(kind, 11, columns, False, device, dtype)
    for rows, width in (1, 512), (3, 256):
        inputs, tile = noise(rows, columns, device=device, dtype=dtype), tiles.Tile(1, 16, width)
        found = matmul.multiply(fast.packed, inputs, tile._replace(rows=16) if rows > 1 else tile)
        assert_near(found[0], plain(inputs.float()), dtype)
    indices = torch.tensor([[10, 0], [3, 3]], device=device)
    assert_near(23 * fast.rows(indices), 23 * plain.rows(indices), dtype)
    held = sum(field.nbytes for field in fast.packed if isinstance(field, torch.Tensor))
    assert held == matrix_bytes(kind, 11, columns)


@pytest.mark.parametrize("rows", [1, 13, 300])
def test_matrices_side_by_side_fill_one_result(rows, device, dtype):
    pairs = [matrices(*own, 256, True, device, dtype) for own in (("int4_k", 24), ("int6_k", 9))]
    fast, plain = (SideBySide(own) for own in zip(*pairs, strict=True))
    inputs = noise(rows, 256, device=device, dtype=dtype)
    assert_near(parts_of(fast, inputs).sum(0).to(dtype), plain(inputs.float()), dtype)


@pytest.mark.parametrize("major", [7, 8, 9])
@pytest.mark.parametrize("layout", WeightLayout)
def test_the_row_classes_reach_every_tile(layout, major):
    gpu = card.card_with(major, 80, torch.float16)
    batches, shape = range(1, 8193), (6144, 4096)
    warmed = {tiles.for_matrix(gpu, layout, rows, *shape) for rows in tiles.ROW_CLASSES}
    assert {tiles.for_matrix(gpu, layout, rows, *shape) for rows in batches} == warmed | {None}
    reached = {tiles.expert_rows(gpu, rows, 8, 256) for rows in batches}
    assert reached == set(tiles.all_expert_rows(gpu))


@pytest.mark.parametrize("major", [7, 8, 9])
@pytest.mark.parametrize("processors", [14, 132])
@pytest.mark.parametrize(("kv_heads", "group"), [(1, 4), (4, 8), (32, 1), (8, 12)])
def test_the_row_classes_reach_every_attention_kernel(kv_heads, group, processors, major):
    gpu = card.card_with(major, processors, torch.float16)

    def kernels(batches, decodes):
        found = [tiles.for_attention(gpu, n, kv_heads, group, 128, 128, decodes) for n in batches]
        assert all(1 <= tile.splits <= tile.max_splits for tile in found)
        return {tile._replace(splits=None) for tile in found}

    assert kernels(range(1, 8193), True) == kernels(tiles.ROW_CLASSES[:5], True)
    assert kernels(range(17, 8193), False) == kernels(tiles.ROW_CLASSES[5:], False)

import pytest
import torch

from cake_runtime.model.cuda import experts, tiles
from cake_runtime.model.cuda.kernels import routing
from cake_runtime.model.cuda.selftest import reference
from cake_runtime.model.decoder import Activation, Mlp
from cake_runtime.model.formats.matrix import Reordered, SideBySide
from tests.runtime.model.cuda.cases import assert_near, noise
from tests.runtime.model.cuda.test_matrix import matrices

SILU = Activation("silu")


def compare_experts(kind, rows, total, choices, hidden, width, device, dtype, wrap=None):
    """`wrap` takes a Triton stack and its plain weights, and returns both with the same change."""
    stacks = []
    for features, columns in (2 * width, hidden), (hidden, width):
        fast, plain = matrices(kind, total * features, columns, True, device, dtype)
        weights = plain.rows(torch.arange(total * features, device=device)).view(total, -1, columns)
        stacks.append((*(wrap or (lambda *both: both))(fast, weights), plain.bias.view(total, -1)))
    (up, ups, up_bias), (down, downs, down_bias) = stacks
    inputs = noise(rows, hidden, device=device, dtype=dtype)
    topk_weights, topk_ids = (
        noise(rows, total, device=device, dtype=torch.float32).softmax(1).topk(choices)
    )
    topk_weights /= topk_weights.sum(1, keepdim=True)
    wanted = 0
    for e in range(total):
        gated = reference.activate(inputs.float() @ ups[e].T + up_bias[e], SILU)
        wanted += (topk_weights * (topk_ids == e)).sum(1, True) * (
            gated @ downs[e].T + down_bias[e]
        )
    found = experts.run_experts(Mlp(up, down, SILU, width, total), inputs, topk_ids, topk_weights)
    # The tolerance is for numbers near 1. Where terms cancel, a sum keeps their rounding errors.
    size = float(wanted.square().mean().sqrt())
    assert_near(found / size, wanted / size, dtype)


@pytest.mark.parametrize("rows", [1, 2, 19])
@pytest.mark.parametrize("kind", ["none", "int8", "int4", "fp8"])
def test_grouped_experts_equal_each_expert_alone(kind, rows, device, dtype):
    compare_experts(kind, rows, 3, 2, 64, 32, device, dtype)


def act_order(stack, weights):
    seeded = torch.Generator().manual_seed(0)
    orders = (
        torch.rand(len(weights), weights.shape[2], generator=seeded).argsort(1).to(weights.device)
    )
    scattered = weights.gather(2, orders.argsort(1)[:, None].expand_as(weights))
    return Reordered(stack, orders.int()), scattered


def apart(stack, weights):
    def expert(index):
        return lambda inputs: stack(inputs).chunk(len(weights), 1)[index].contiguous()

    return SideBySide([expert(index) for index in range(len(weights))]), weights


@pytest.mark.parametrize("grouped", [True, False])
@pytest.mark.parametrize("wrap", [None, act_order, apart])
def test_act_order_and_experts_one_by_one(wrap, grouped, device, dtype, monkeypatch):
    if not grouped:
        monkeypatch.setattr(tiles, "expert_rows", lambda *_: None)
    compare_experts("int4", 3, 3, 2, 64, 32, device, dtype, wrap)


@pytest.mark.parametrize("tile_rows", [16, None])
def test_gates_and_ups_in_stacks_of_different_layouts(tile_rows, device, dtype):
    sizes = ("mxfp4", 2 * 32, 64), ("int5_sym", 2 * 32, 64), ("iq4", 2 * 64, 32)
    fast, (gates, ups, downs) = zip(
        *(matrices(*s, True, device, dtype) for s in sizes), strict=True
    )
    mlp = Mlp(SideBySide(fast[:2], stacks=True), fast[2], SILU, 32, 2)
    inputs, second = noise(3, 64, device=device, dtype=dtype), torch.ones(1, 3, device=device)
    both = torch.cat([stack(inputs.float())[:, 32:] for stack in (gates, ups)], 1)
    found = experts.in_tiles(tile_rows, mlp, inputs, second.int(), second)
    assert experts.is_stacked(mlp)
    assert_near(found.sum(0), downs(reference.activate(both, SILU))[:, 64:], dtype)


@pytest.mark.parametrize("spread", [1, 7], ids=["one expert", "all experts"])
def test_every_pair_lies_in_one_tile_of_its_expert(spread, device):
    topk_ids = (torch.arange(2 * 300, device=device) ** 2 // 3 % spread).int().view(2, 300)
    groups = routing.group_by_expert(topk_ids, 7, 16)
    used = groups.experts >= 0
    pairs, owners = groups.pairs[used], groups.experts[used, None].expand(-1, 16)
    assert sorted(pairs[pairs >= 0].tolist()) == list(range(600))
    assert torch.equal(topk_ids.flatten()[pairs[pairs >= 0]], owners[pairs >= 0])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("renormalize", [False, True])
def test_top_k_equals_torch_and_nan_picks_real_experts(renormalize, device):
    parts = noise(2, 4, 11, device=device, dtype=torch.float32)
    parts[0, 3] = torch.nan
    topk_ids, topk_weights = routing.top_k(parts, 3, renormalize)
    best, picks = parts.sum(0)[:3].softmax(1).topk(3)
    assert topk_ids.T[:3].tolist() == picks.tolist()
    assert_near(topk_weights.T[:3], best / (best.sum(1, True) if renormalize else 1), torch.float32)
    assert len(set(topk_ids[:, 3].tolist()) & set(range(11))) == 3

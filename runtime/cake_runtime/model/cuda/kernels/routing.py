# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""MoE routing: picks each token's top-k experts and sorts the picks by expert, with no sync."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.kernels.matmul import ExpertGroups
from cake_runtime.model.cuda.tiles import cdiv, next_power_of_2

_PAIRS_AT_ONCE = 512
_COLUMNS_AT_ONCE = 1024


def top_k(parts: Tensor, count: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Turns a router's logits into expert ids and routing weights, each [count, tokens]."""
    splits, rows, experts = parts.shape
    topk_ids = parts.new_empty((count, rows), dtype=torch.int32)
    topk_weights = parts.new_empty((count, rows), dtype=torch.float32)
    _top_k[(rows,)](
        *(parts, topk_ids, topk_weights, splits, renormalize),
        *(experts, next_power_of_2(experts), count, next_power_of_2(count)),
        **launch.options(parts),
        num_warps=1,
    )
    return topk_ids, topk_weights


def group_by_expert(topk_ids: Tensor, experts: int, tile_rows: int) -> ExpertGroups:
    """Allocates enough tiles for any routing, so that the grid is fixed for a CUDA graph."""
    pairs = topk_ids.numel()
    if tile_rows == 1:
        return ExpertGroups(experts, pairs, topk_ids.flatten(), None)
    tiles = min(pairs, pairs // tile_rows + experts)
    groups = ExpertGroups(
        experts, pairs, topk_ids.new_empty(tiles), topk_ids.new_empty(tiles, tile_rows)
    )
    _group_by_expert[(experts,)](
        *(topk_ids, groups.experts, groups.pairs, pairs, tiles),
        *(next_power_of_2(experts), tile_rows, _PAIRS_AT_ONCE),
        **launch.options(topk_ids),
    )
    return groups


def reorder(inputs: Tensor, orders: Tensor, topk_ids: Tensor) -> Tensor:
    """Gathers each pair's input row in its expert's column order, for act-order weights."""
    rows, columns = inputs.shape
    outputs = inputs.new_empty((topk_ids.numel(), columns))
    _reorder[len(outputs), cdiv(columns, _COLUMNS_AT_ONCE)](
        inputs, orders, topk_ids, outputs, rows, columns, _COLUMNS_AT_ONCE
    )
    return outputs


@triton.jit
def _top_k(
    parts,
    topk_ids,
    topk_weights,
    PARTS: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    PDL: tl.constexpr,
):
    launch.wait(PDL)
    row, rows = tl.program_id(0), tl.num_programs(0)
    experts, ranks = tl.arange(0, PADDED_EXPERTS), tl.arange(0, PADDED_COUNT)
    valid = experts < EXPERTS
    logits = launch.sum_of_parts(parts + row * EXPERTS + experts, valid, rows * EXPERTS, PARTS)
    logits = tl.where(valid, logits, float("-inf"))
    probs = tl.exp(logits - tl.max(logits, 0))
    # Compared as integers, probabilities keep their order, and a NaN row still picks real experts.
    keys = tl.where(valid, probs.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    picks, best = tl.zeros([PADDED_COUNT], tl.int32), tl.zeros([PADDED_COUNT], tl.int32)
    for rank in tl.static_range(COUNT):
        key = tl.max(keys, 0)
        pick = tl.min(tl.where(keys == key, experts, EXPERTS), 0)
        picks, best = tl.where(ranks == rank, pick, picks), tl.where(ranks == rank, key, best)
        keys = tl.where(experts == pick, -1, keys)
    kept = best.to(tl.float32, bitcast=True)
    total = tl.sum(kept, 0) if RENORMALIZE else tl.sum(probs, 0)
    tl.store(topk_ids + ranks * rows + row, picks, ranks < COUNT)
    tl.store(topk_weights + ranks * rows + row, kept / total, ranks < COUNT)


@triton.jit(do_not_specialize=["pair_count", "tile_count"])
def _group_by_expert(
    topk_ids,
    tile_experts,
    tile_pairs,
    pair_count,
    tile_count,
    PADDED_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    AT_ONCE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each program counts all experts' pairs to find its own expert's tiles, and fills those."""
    launch.wait(PDL)
    expert = tl.program_id(0)
    counts = tl.zeros([PADDED_EXPERTS], tl.int32)
    for first in range(0, pair_count, AT_ONCE):
        pairs = first + tl.arange(0, AT_ONCE)
        picks = tl.load(topk_ids + pairs, pairs < pair_count, other=0)
        counts += tl.histogram(picks, PADDED_EXPERTS)
    all_experts = tl.arange(0, PADDED_EXPERTS)
    counts -= tl.where(all_experts == 0, tl.cdiv(pair_count, AT_ONCE) * AT_ONCE - pair_count, 0)
    tiles = tl.cdiv(counts, TILE)
    first_tile = tl.sum(tl.where(all_experts < expert, tiles, 0), 0)

    place = first_tile * TILE
    for first in range(0, pair_count, AT_ONCE):
        pairs = first + tl.arange(0, AT_ONCE)
        is_own = (tl.load(topk_ids + pairs, pairs < pair_count, other=-1) == expert).to(tl.int32)
        tl.store(tile_pairs + place + tl.cumsum(is_own, 0) - 1, pairs, is_own == 1)
        place += tl.sum(is_own, 0)
    end, padding = tl.cdiv(place, TILE), place + tl.arange(0, TILE)
    tl.store(tile_pairs + padding, -1, padding < end * TILE)
    for tile in range(first_tile, end):
        tl.store(tile_experts + tile, expert)
    for tile in range(tl.sum(tiles, 0) + expert, tile_count, tl.num_programs(0)):
        tl.store(tile_experts + tile, -1)


@triton.jit(do_not_specialize=["rows"])
def _reorder(inputs, orders, topk_ids, outputs, rows, width, TILE: tl.constexpr):
    pair, columns = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    valid = columns < width
    order = tl.load(orders + tl.load(topk_ids + pair) * width + columns, valid, other=0)
    gathered = tl.load(inputs + pair % rows * width + order, valid)
    tl.store(outputs + pair * width + columns, gathered, valid)

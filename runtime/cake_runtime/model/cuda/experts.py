"""Runs a mixture of experts (MoE) on a GPU as two grouped matmuls."""

import torch
from torch import Tensor

from cake_runtime.model.cuda import card, tiles
from cake_runtime.model.cuda.kernels import activation, matmul, routing
from cake_runtime.model.cuda.matrix import TritonMatrix
from cake_runtime.model.decoder import Mlp
from cake_runtime.model.expert_offload import is_offloaded, run_on_host
from cake_runtime.model.formats.matrix import Reordered, SideBySide
from cake_runtime.model.matrix import Matrix


def run_experts(mlp: Mlp, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """The `RunExperts` of a stock layer, whose router returns tensors of [tokens, top_k]."""
    by_rank = topk_ids.T.int().contiguous(), topk_weights.T.float().contiguous()
    return expert_parts(mlp, hidden.contiguous(), *by_rank).sum(0).to(hidden.dtype)


def expert_parts(mlp: Mlp, inputs: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Returns [parts, tokens, hidden], whose sum is the result. The routing is [top_k, tokens]."""
    if is_offloaded(mlp):
        return run_on_host(mlp, inputs, topk_ids.T, topk_weights.T)[None]
    gpu = card.card_of(inputs.device, inputs.dtype)
    tile_rows = tiles.expert_rows(gpu, len(inputs), len(topk_ids), mlp.experts)
    return in_tiles(tile_rows, mlp, inputs, topk_ids, topk_weights)


def in_tiles(
    rows: int | None, mlp: Mlp, inputs: Tensor, topk_ids: Tensor, topk_weights: Tensor
) -> Tensor:
    """Works like `expert_parts`, with tiles of `rows` rows. None runs the experts one by one."""
    if rows is None or not is_stacked(mlp):
        return _one_by_one(mlp, inputs, topk_ids, topk_weights)
    gpu = card.card_of(inputs.device, inputs.dtype)
    groups = routing.group_by_expert(topk_ids, mlp.experts, rows)

    def grouped(matrix: Matrix, x: Tensor, topk_weights: Tensor | None) -> Tensor:
        if isinstance(matrix, SideBySide):
            return torch.cat([grouped(own, x, topk_weights) for own in matrix.matrices], -1)
        stack, orders = _unwrapped(matrix)
        if orders is not None:
            x = routing.reorder(x, orders, topk_ids)
        tile = tiles.for_rows(gpu, stack.packed.layout, rows, stack.columns)
        is_second = topk_weights is not None
        return matmul.multiply(stack.packed, x, tile, groups, topk_weights, routed=is_second)

    gated = activation.activate(grouped(mlp.up, inputs, None), mlp.activation, inputs.dtype)
    return grouped(mlp.down, gated, topk_weights).view(-1, *inputs.shape)


def is_stacked(mlp: Mlp) -> bool:
    """Returns False if the checkpoint stores the experts of one layer in different ways."""
    return all(own.stacks for own in (mlp.up, mlp.down) if isinstance(own, SideBySide))


def warm_up(mlp: Mlp, inputs: Tensor) -> None:
    """Compiles every tile size, since a batch may need thousands of rows to reach the largest."""
    topk_ids = inputs.new_zeros((1, len(inputs)), dtype=torch.int32)
    for rows in tiles.all_expert_rows(card.card_of(inputs.device, inputs.dtype)):
        in_tiles(rows, mlp, inputs, topk_ids, topk_ids.float())


def _one_by_one(mlp: Mlp, inputs: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
    """Waits for the router's result, then multiplies each expert by cuBLAS or by its own matrix."""
    sorted_ids, pairs = topk_ids.flatten().sort(stable=True)
    later_experts = torch.arange(1, mlp.experts, device=sorted_ids.device)
    ends = torch.searchsorted(sorted_ids, later_experts).tolist()
    outputs = inputs.new_empty(len(pairs), inputs.shape[1])
    for expert, expert_pairs in enumerate(pairs.tensor_split(ends)):
        if len(expert_pairs):
            up = _multiply_expert(mlp.up, expert, mlp.experts, inputs[expert_pairs % len(inputs)])
            gated = activation.activate(up[None], mlp.activation, inputs.dtype)
            del up  # It is the largest activation, and the plan has no room for it beside the next.
            outputs[expert_pairs] = _multiply_expert(mlp.down, expert, mlp.experts, gated)
    return outputs.mul_(topk_weights.view(-1, 1)).view(*topk_ids.shape, -1)


def _multiply_expert(matrix: Matrix, expert: int, experts: int, inputs: Tensor) -> Tensor:
    if isinstance(matrix, SideBySide) and matrix.stacks:
        return torch.cat([_multiply_expert(m, expert, experts, inputs) for m in matrix.matrices], 1)
    if isinstance(matrix, SideBySide):
        outputs: Tensor = matrix.matrices[expert](inputs)
        return outputs
    stack, orders = _unwrapped(matrix)
    if orders is not None:
        inputs = inputs.index_select(1, orders[expert])
    height = len(stack.packed.codes) // experts
    features = range(expert * height, (expert + 1) * height)
    return matmul.multiply_expanded(stack.packed, inputs, features)


def _unwrapped(matrix: Matrix) -> tuple[TritonMatrix, Tensor | None]:
    """Returns the stack of experts and, for act-order, each expert's order of inputs."""
    stack, orders = (
        (matrix.matrix, matrix.orders) if isinstance(matrix, Reordered) else (matrix, None)
    )
    assert isinstance(stack, TritonMatrix)
    return stack, orders

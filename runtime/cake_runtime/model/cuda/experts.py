"""A mixture's experts as two grouped products."""

import torch
from torch import Tensor

from cake_runtime.model.cuda import activation, card, product, routing, tiles
from cake_runtime.model.cuda.matrix import TritonMatrix
from cake_runtime.model.decoder import Mlp
from cake_runtime.model.formats.matrix import Reordered, SideBySide
from cake_runtime.model.matrix import Matrix


def run_experts(mlp: Mlp, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """For a stock layer, whose router gives [rows, choices]."""
    by_choice = chosen.T.int().contiguous(), shares.T.float().contiguous()
    return expert_parts(mlp, hidden.contiguous(), *by_choice).sum(0).to(hidden.dtype)


def expert_parts(mlp: Mlp, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """[parts, rows, hidden], whose sum is the result. `chosen` and `shares` are [choices, rows]."""
    choices, rows = chosen.shape
    gpu = card.card_of(inputs.device, inputs.dtype)
    tile_rows = tiles.expert_rows(gpu, rows, choices, mlp.experts)
    if tile_rows is None or isinstance(mlp.up, SideBySide) or isinstance(mlp.down, SideBySide):
        return _one_by_one(mlp, inputs, chosen, shares)
    groups = routing.group_by_expert(chosen, mlp.experts, tile_rows)

    def grouped(matrix: Matrix, x: Tensor, shares: Tensor | None) -> Tensor:
        if isinstance(matrix, Reordered):
            x = x.repeat(chosen.numel() // len(x), 1)
            x, matrix = x.gather(1, matrix.orders[chosen.flatten()].long()), matrix.matrix
        assert isinstance(matrix, TritonMatrix)
        shape = len(matrix.packed.codes) // mlp.experts, matrix.columns
        tile = tiles.for_experts(gpu, matrix.packed.layout, tile_rows, *shape)
        return product.multiply(matrix.packed, x, tile, groups, shares)

    gated = activation.activate(grouped(mlp.up, inputs, None), mlp.activation, inputs.dtype)
    return grouped(mlp.down, gated, shares).view(-1, rows, inputs.shape[1])


def _one_by_one(mlp: Mlp, inputs: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Waits for the router. For experts that differ in layout, and for long prompts on a card
    whose tensor cores only cuBLAS can use."""
    picks, pairs = chosen.flatten().sort(stable=True)
    ends = torch.searchsorted(picks, torch.arange(1, mlp.experts, device=picks.device)).tolist()
    outputs = inputs.new_empty(len(pairs), inputs.shape[1])
    for expert, own in enumerate(pairs.tensor_split(ends)):
        if len(own):
            up = _times_expert(mlp.up, expert, mlp.experts, inputs[own % len(inputs)])
            gated = activation.activate(up[None], mlp.activation, inputs.dtype)
            outputs[own] = _times_expert(mlp.down, expert, mlp.experts, gated)
    return outputs.mul_(shares.view(-1, 1)).view(*chosen.shape, -1)


def _times_expert(stack: Matrix, expert: int, experts: int, inputs: Tensor) -> Tensor:
    if isinstance(stack, SideBySide):
        outputs: Tensor = stack.matrices[expert](inputs)
        return outputs
    if isinstance(stack, Reordered):
        inputs = inputs.index_select(1, stack.orders[expert])
        stack = stack.matrix
    assert isinstance(stack, TritonMatrix)
    height = len(stack.packed.codes) // experts
    return product.multiply_expanded(
        stack.packed, inputs, range(expert * height, (expert + 1) * height)
    )

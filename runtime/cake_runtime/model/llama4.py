"""The parts of Llama 4's stock layer that cannot run on a batch of many requests as they are."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from cake_runtime.model.experts import is_experts


def describe_experts(model: Any) -> None:
    """Gives Llama 4's experts the attributes by which transformers describes all other experts."""
    for path, experts in model.named_modules():
        if is_experts(path):
            experts.config, experts.is_transposed = model.config, True
            experts.has_gate, experts.has_bias = True, False
            experts._apply_gate = partial(_gated, experts.act_fn)


def adapt_layer(layer: Any) -> None:
    attention = layer.self_attn
    if attention.attn_temperature_tuning and not attention.use_rope:
        # The stock module would count positions from the start of the batch.
        attention.attn_temperature_tuning = False
        attention.query_scale = partial(_temperature, attention.attn_scale, attention.floor_scale)
    if layer.is_moe_layer:
        layer.feed_forward = Llama4Mixture(layer.feed_forward)


class Llama4Mixture(nn.Module):
    """Runs only the chosen experts. The stock module runs every expert on every token."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.stock: Any = stock

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, None]:
        stock, hidden = self.stock, hidden_states[0]
        logits, chosen = nn.functional.linear(hidden, stock.router.weight).topk(stock.top_k)
        weights = logits.float().sigmoid().to(hidden.dtype)
        ones = torch.ones_like(chosen[:, :1], dtype=torch.float32)
        output = stock.shared_expert(hidden)
        # The routing weight scales an expert's input, so each choice is a call of its own. One call
        # with more rows than tokens could look too large for a CUDA graph, and sync.
        for weight, expert in zip(weights.split(1, 1), chosen.split(1, 1), strict=True):
            output = output + stock.experts(hidden * weight, expert, ones)
        return output, None


def _gated(activation: nn.Module, gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    gated: Tensor = activation(gate) * up
    return gated


def _temperature(gain: float, period: int, positions: Tensor) -> Tensor:
    return 1 + gain * ((positions + 1) // period).float().log1p()

"""Qwen's M-RoPE, where each of RoPE's pairs follows a token's time, its height or its width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn


def rope_axes(sections: Sequence[int], pairs: int) -> Tensor:
    """Each pair's axis. The three take turns, and time takes the place of one that has run out."""
    axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
    return torch.tensor(axes, dtype=torch.int32)


class MultimodalRope(nn.Module):
    """Replaces the stock module. `positions` must be set to each batch's `rope_positions`."""

    positions: Tensor | None = None

    def __init__(self, rotary: Any, sections: Sequence[int]) -> None:
        super().__init__()
        self.rotary = rotary
        self.axes = nn.Buffer(rope_axes(sections, len(rotary.inv_freq)).long().repeat(2))

    def forward(self, hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        if self.positions is None:
            return tuple(self.rotary(hidden, position_ids))
        by_axis = [
            self.rotary(hidden, axis.expand_as(position_ids))
            for axis in self.positions.view(-1, 3).T.long()
        ]
        axes = self.axes.view(1, 1, 1, -1)
        return tuple(torch.stack(x).take_along_dim(axes, 0)[0] for x in zip(*by_axis, strict=True))

"""Runs an implementation of batched LoRA on random adapters, for the self-test."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cake_runtime.model.decoder import Lora
from cake_runtime.model.lora import AddLora

ADAPTERS = (2, 0, 1, *[2] * 20, 0, 0, 1)
"""Each row's adapter. Some tiles of rows mix several."""
BOUNDS = 0, 200, 240, 280


def outputs(
    add_lora: AddLora,
    columns: int,
    device: torch.device,
    dtype: torch.dtype,
    rank: int = 24,
    bounds: tuple[int, ...] = BOUNDS,
    adapters: Sequence[int] = ADAPTERS,
) -> Tensor:
    """Every call with the same arguments has the same inputs."""
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int, scale: float = 1) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    count, features = max(adapters), bounds[-1]
    a = noise(count, len(bounds) - 1, rank, columns, scale=columns**-0.5)
    lora = Lora(a, noise(count, features, rank, scale=rank**-0.5), bounds)
    inputs, results = noise(len(adapters), columns), noise(len(adapters), features)
    add_lora(lora, inputs, results, torch.tensor(adapters, dtype=torch.int32, device=device))
    return results.float()

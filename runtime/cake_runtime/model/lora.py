"""LoRA adapters in plain torch."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from cake_runtime.model.decoder import Lora


class LoraWeights(NamedTuple):
    """One adapter's update to one linear module, in float32 on the host: `b @ (a @ input)`."""

    a: Tensor
    b: Tensor
    """It includes the adapter's scale."""


Adapter = Mapping[str, LoraWeights]
"""By the module's name in transformers' text model, such as `model.layers.0.self_attn.q_proj`."""

AddLora = Callable[[Lora, Tensor, Tensor, Tensor], None]


def add_lora(lora: Lora, inputs: Tensor, outputs: Tensor, adapters: Tensor) -> None:
    """Adds, in place, each row's own update to `outputs`. `adapters` is `ForwardBatch.adapters`."""
    for number in filter(None, adapters.unique().tolist()):
        rows = (adapters == number).nonzero()[:, 0]
        a, b, own = lora.a[number - 1].float(), lora.b[number - 1].float(), inputs[rows].float()
        for down, start, stop in zip(a, lora.bounds, lora.bounds[1:], strict=False):
            outputs[rows, start:stop] += (own @ down.T @ b[start:stop].T).to(outputs.dtype)

"""Packs LoRA adapters into the strips that lora.h reads."""

import ctypes
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from cake_runtime.model.cpu.huge_pages import HugePages
from cake_runtime.model.cpu.structures import KINDS, CLora, CLoraCall, CUpdate
from cake_runtime.model.decoder import Lora

_MEMORY = HugePages()


@dataclass(frozen=True, slots=True)
class PackedLora(Lora):
    """`layout` holds the numbers, and `a` and `b` are meta tensors."""

    layout: CLora


def pack_lora(lora: Lora, dtype: torch.dtype, lanes: int) -> PackedLora:
    """Leaves out the padding, so that a row pays only for its own adapter's ranks and targets."""
    strips, updates = [], []
    for a, b in zip(lora.a, lora.b, strict=True):
        for own, (first, end) in zip(a, pairwise(lora.bounds), strict=True):
            rank = max(own.any(1).nonzero().flatten().tolist(), default=-1) + 1
            strips += [_strips(x.to(dtype), lanes) for x in (own[:rank], b[first:end, :rank])]
            updates.append({"rank": rank, "first": first, "outputs": end - first})
    sizes = [len(strip) for strip in strips]
    memory = _MEMORY.allocate(max(sum(sizes), 1) * dtype.itemsize).view(dtype)[: sum(sizes)]
    placed = torch.cat(strips, out=memory).split(sizes)
    layout = CLora(
        updates=[
            CUpdate(a=a, b=b, **update)
            for a, b, update in zip(placed[::2], placed[1::2], updates, strict=True)
        ],
        projections=lora.a.shape[1],
        inputs=lora.a.shape[3],
        outputs=lora.bounds[-1],
        kind=KINDS[dtype],
        strips=-(-lora.a.shape[2] // lanes),
    )
    return PackedLora(lora.a.to("meta"), lora.b.to("meta"), lora.bounds, layout)


def layout_of(lora: Lora | None) -> CLora | None:
    assert isinstance(lora, PackedLora | None)
    return lora.layout if lora else None


def add_lora(
    library: ctypes.CDLL, lora: Lora, inputs: Tensor, outputs: Tensor, adapters: Tensor
) -> None:
    """Works like `model.lora.add_lora`, on contiguous float32 rows."""
    assert inputs.dtype == outputs.dtype == torch.float32
    call = CLoraCall(lora=layout_of(lora), adapters=adapters, x=inputs, y=outputs, rows=len(inputs))
    call.run(library)


def _strips(weights: Tensor, lanes: int) -> Tensor:
    outputs, inputs = weights.shape
    padded = functional.pad(weights, (0, inputs % 2, 0, -outputs % lanes))
    pairs = padded.view(len(padded) // lanes, lanes, padded.shape[1] // 2, 2)
    order = (0, 2, 1, 3) if weights.dtype == torch.bfloat16 else (0, 2, 3, 1)
    return pairs.permute(order).flatten()

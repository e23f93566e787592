"""Adapters that keep release 0.1.0's model functions and attributes working."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk
from cake_runtime.compat.results import as_list
from cake_runtime.model import sampler
from cake_runtime.model.cuda.layouts import CHUNK, WeightLayout
from cake_runtime.model.cuda.ptx import BFLOAT16
from cake_runtime.model.stage import Stage

if TYPE_CHECKING:  # Only a GPU host has Triton.
    from cake_runtime.model.cuda.matrix import TritonMatrix

FEW_ROWS = 64


def sample(logits: Tensor, chunks: Sequence[Chunk]) -> list[int]:
    return as_list(sampler.sample(logits, chunks))


def stage_compute(
    self: Stage, layers: LayerRange, chunks: Sequence[Chunk], hidden: Tensor | None
) -> Tensor | list[int]:
    output: Tensor = self.forward(layers, chunks, hidden)
    return sample(output, chunks) if self.ends_model(layers) else output


def stage_run(
    self: Stage, layers: LayerRange, chunks: Sequence[Chunk], hidden: Tensor | None
) -> Tensor | list[int]:
    output = stage_compute(self, layers, chunks, hidden)
    return output if isinstance(output, list) else output.to("cpu", copy=True)


def _triton_codes(self: "TritonMatrix") -> Tensor:
    """Returns a copy in the layout of the plain matrices, which were Triton's base classes."""
    layout, chunks = self.packed.layout, torch.unflatten(self.packed.codes, 1, (-1, CHUNK))
    if layout == WeightLayout.INT4:
        codes = torch.cat([chunks >> shift & 15 for shift in (0, 4, 8, 12)], -1).flatten(1)
        return (codes[:, 0::2] | codes[:, 1::2] << 4).to(torch.uint8)
    dtype = torch.int8 if layout == WeightLayout.INT8 else torch.uint8
    return chunks[..., None].view(dtype).mT.flatten(1)[:, : self.columns].contiguous()


def _triton_factors(matrix: "TritonMatrix") -> tuple[Tensor, ...]:
    """Returns the scales and, in int4, the offsets, in the layout of the plain matrices."""
    layout, factors = matrix.packed.layout, matrix.packed.factors
    assert factors is not None
    if layout != WeightLayout.INT4:
        return (factors[:, 0] if layout == WeightLayout.INT8 else factors,)
    if matrix.dtype != torch.bfloat16:
        return factors[..., None].view(torch.half).unbind(-1)
    scales, offsets = factors[..., None].view(torch.bfloat16).float().unbind(-1)
    return scales.half(), (offsets - BFLOAT16.int4_zero * scales).half()


triton_codes = property(_triton_codes)
triton_scales = property(lambda self: _triton_factors(self)[0])
triton_offsets = property(lambda self: _triton_factors(self)[1])


def expand_segments() -> None:
    """Turns on the allocator's expandable segments. Workers do not, as some WSL2 hosts fail."""
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")

"""The stage of a model that ends with pooling."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk, StepResult
from cake_runtime.model.backend import Backend
from cake_runtime.model.pooling.head import HeadSpec, PoolingHead
from cake_runtime.model.stage import Stage
from cake_runtime.model.weights import Weights


class PoolingStage(Stage):
    """Its last layers run like those of an earlier stage, and `result` pools their output."""

    def __init__(self, backend: Backend, weights: Weights, spec: HeadSpec) -> None:
        super().__init__(backend, weights)
        self._spec = spec
        self._head: PoolingHead | None = None

    def missing_parts(self, ranges: Sequence[LayerRange]) -> list[str]:
        head = self._spec.parts if self._lacks_head(ranges) else []
        return [*super().missing_parts(ranges), *head]

    @torch.inference_mode()
    def hold(self, ranges: Sequence[LayerRange], *args: Any, **kwargs: Any) -> None:
        if self._lacks_head(ranges):
            self._head = PoolingHead(self._spec, self.backend, self.weights)
        elif not any(map(self.ends_model, ranges)):
            self._head = None
        super().hold(ranges, *args, **kwargs)

    def release(self, keep: Sequence[str] = ()) -> None:
        self._head = self._head if keep else None
        super().release(keep)

    @torch.inference_mode()
    def result(self, output: Tensor, chunks: Sequence[Chunk]) -> StepResult:
        assert self._head is not None
        return StepResult(vectors=self._head(output, chunks))

    def _lacks_head(self, ranges: Sequence[LayerRange]) -> bool:
        return self._head is None and any(map(self.ends_model, ranges))


class EncoderStage(PoolingStage):
    @torch.inference_mode()
    def forward(self, layers: LayerRange, chunks: Sequence[Chunk], hidden: Tensor | None) -> Tensor:
        if hidden is not None:
            hidden = hidden.to(self.backend.device, self.backend.compute_dtype, non_blocking=True)
        segment: Any = self._segments[layers]
        output: Tensor = segment(chunks, hidden)
        return output

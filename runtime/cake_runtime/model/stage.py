"""A pipeline stage: the layers, embedding and head that one worker holds, with their KV cache."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cake_planner.layers import LayerRange
from cake_planner.model.vision_limits import VISION
from cake_runtime.batch import Chunk, StepResult
from cake_runtime.model.backend import Backend, Segment
from cake_runtime.model.expert_offload import ExpertOffload
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.lora import Adapter
from cake_runtime.model.malloc import return_freed_memory
from cake_runtime.model.meta_model import layer_name
from cake_runtime.model.parallel_load import load_parts
from cake_runtime.model.sampler import sample
from cake_runtime.model.vision.encoder import ImageEncoder, NoEncoder
from cake_runtime.model.vision.tower import BadTower, Tower
from cake_runtime.model.weights import Weights


class Stage:
    def __init__(
        self, backend: Backend, weights: Weights, whole_config: Mapping[str, Any] | None = None
    ) -> None:
        """`whole_config` is the checkpoint's config.json, which describes any vision tower."""
        self._whole_config = whole_config
        self.takes_images = False
        """Whether the next `hold` of the first layer includes the vision tower."""
        self.backend = backend
        self.weights = weights
        self._parts: dict[str, Any] = {}
        self._segments: dict[LayerRange, Segment] = {}
        self._capacity: tuple[int, ...] = ()
        self._adapters: Sequence[Adapter] = ()

    @property
    def tower_failure(self) -> str:
        """Why the vision tower that was asked for could not be loaded, or else empty."""
        encoder = self._parts.get(VISION)
        return encoder.cause if isinstance(encoder, NoEncoder) else ""

    def missing_parts(self, ranges: Sequence[LayerRange]) -> list[str]:
        return [name for name in self._part_names(ranges) if name not in self._parts]

    @torch.inference_mode()
    def hold(
        self,
        ranges: Sequence[LayerRange],
        blocks: int,
        progress: Callable[[float], None] = lambda _: None,
        slots: int = 1,
        window_blocks: int = 0,
        offload: ExpertOffload | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        """Makes the stage hold exactly these layers, and loads only the missing ones.

        The KV cache gets `blocks` blocks; see `Backend.segment`. `progress` is called with the
        fraction loaded. If it raises, the parts loaded so far are kept.
        """
        if moved := _offloaded(self.backend.offload) ^ _offloaded(offload):
            self.release(keep=[name for name in self._parts if name not in moved])
        self.backend.offload = offload
        # A backend that was written for release 0.1.0 does not take the third.
        capacity = (blocks, slots, window_blocks) if window_blocks else (blocks, slots)
        names, missing = self._part_names(ranges), self.missing_parts(ranges)
        is_adapted = list(map(id, adapters)) == list(map(id, self._adapters))
        held = list(self._segments), self._capacity, set(self._parts)
        if is_adapted and held == (list(ranges), capacity, set(names)):
            return
        for name in missing:
            if name != VISION:
                self.backend.meta_model.check(name, self.weights)
        self._keep_only(names)
        load_parts(
            self._load,
            missing,
            self._parts,
            lambda: progress(len(self._parts) / len(names)),
            self.backend.device,
        )
        text = {name: part for name, part in self._parts.items() if name != VISION}
        parts, self._adapters = self.backend.with_adapters(text, adapters), adapters
        with self.backend.group.alone() if self.backend.group else nullcontext():
            self._segments = {r: self._segment(parts, r, capacity) for r in ranges}
        self._capacity = capacity

    def release(self, keep: Sequence[str] = ()) -> None:
        """Frees the KV cache, the CUDA graphs, and every part that `keep` does not name."""
        self._keep_only(keep)

    @torch.inference_mode()
    def forward(self, layers: LayerRange, chunks: Sequence[Chunk], hidden: Tensor | None) -> Tensor:
        """Returns the next hidden state, or logits after the model's last layer; see `Segment`."""
        # A segment with CUDA graphs has a shorter way. Ranks must first share the hidden state.
        replay = None if self.backend.group else getattr(self._segments[layers], "replay", None)
        output: Tensor | None = replay and replay(chunks, hidden)
        if output is not None:
            return output
        return self.forward_batch(layers, ForwardBatch.of(chunks, self.backend.device), hidden)

    @torch.inference_mode()
    def forward_batch(
        self, layers: LayerRange, batch: ForwardBatch, hidden: Tensor | None
    ) -> Tensor:
        backend = self.backend
        if layers.first == 0 and any(chunk.images for chunk in batch.chunks):
            batch = replace(batch, image_features=self._parts[VISION].features(batch.chunks))
        if hidden is not None:
            hidden = hidden.to(backend.device, backend.compute_dtype, non_blocking=True)
        if backend.group and layers.first > 0:  # Only rank 0 has it, and the others add zeros.
            if hidden is None:
                shape = len(batch.tokens), backend.meta_model.config.hidden_size
                hidden = torch.zeros(shape, device=backend.device, dtype=backend.compute_dtype)
            hidden = backend.group.all_reduce(hidden)
        return self._segments[layers](batch, hidden)

    def ends_model(self, layers: LayerRange) -> bool:
        """Whether these are the model's last layers, whose output goes to `result`."""
        return layers.last == self.backend.meta_model.layer_count - 1

    def result(self, output: Tensor, chunks: Sequence[Chunk]) -> StepResult:
        """Turns the output of the model's last layers into what the master gets."""
        return sample(output, chunks)

    def _load(self, name: str) -> Any:
        backend = self.backend
        if name != VISION:
            return backend.load(name, self.weights)
        assert self._whole_config is not None
        placement = backend.device, backend.dtype, backend.compute_dtype
        try:
            return ImageEncoder(Tower(self._whole_config, self.weights, *placement))
        except BadTower as error:
            return NoEncoder(str(error))

    def _keep_only(self, names: Sequence[str]) -> None:
        self._segments, self._adapters = {}, ()
        self._parts = {name: part for name, part in self._parts.items() if name in names}
        gc.collect()
        return_freed_memory()
        torch.cuda.empty_cache()

    def _segment(
        self, parts: Mapping[str, Any], layers: LayerRange, capacity: tuple[int, ...]
    ) -> Segment:
        """The layers after the last offloaded one are a segment apart, which can use graphs."""
        offloaded = _offloaded(self.backend.offload)
        cut = max((i for i in layers.indices if layer_name(i) in offloaded), default=layers.last)
        first = self.backend.segment(parts, LayerRange(layers.first, cut), *capacity)
        if cut == layers.last:
            return first
        rest = self.backend.segment(parts, LayerRange(cut + 1, layers.last), *capacity)
        return lambda batch, hidden: rest(batch, first(batch, hidden))

    def _part_names(self, ranges: Sequence[LayerRange]) -> list[str]:
        names = (name for layers in ranges for name in self.backend.meta_model.part_names(layers))
        sees = self.takes_images and any(layers.first == 0 for layers in ranges)
        return [*dict.fromkeys(names), *[VISION] * sees]


def _offloaded(offload: ExpertOffload | None) -> frozenset[str]:
    return offload.layers if offload else frozenset()

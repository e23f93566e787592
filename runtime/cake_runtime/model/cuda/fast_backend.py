"""The backend for a given set of fast paths. Whatever they do not cover runs in plain torch."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from cake_planner.batching import MAX_BATCH_SAMPLES, blocks_for
from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk
from cake_runtime.model.backend import Backend, Segment
from cake_runtime.model.cuda import experts, graphs, tiles
from cake_runtime.model.cuda.decoder import DecoderSegment
from cake_runtime.model.cuda.fast_paths import LORA, FastPath, warn_without
from cake_runtime.model.cuda.kernels import attention, lora, recurrent
from cake_runtime.model.cuda.matrix import TRITON_MATRICES
from cake_runtime.model.cuda.selftest import lora_probe
from cake_runtime.model.cuda.selftest.failures import failure_of, kernel_failure
from cake_runtime.model.decoder import DecoderLayer, Mlp
from cake_runtime.model.decoder_loader import decoder_of, load_decoder_part
from cake_runtime.model.errors import is_out_of_memory
from cake_runtime.model.expert_offload import is_offloaded
from cake_runtime.model.experts import StackedExperts
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.lora import Adapter, add_lora
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.meta_model import MetaModel, layer_name
from cake_runtime.model.weights import MatrixSource, Weights

WARM_ROWS = tiles.ROW_CLASSES
"""Warm-up chunks of these lengths compile every variant of every kernel."""


class FastBackend(Backend):
    def __init__(
        self,
        meta_model: MetaModel,
        device: torch.device,
        dtype: torch.dtype,
        quantization: str,
        paths: Collection[FastPath],
        buckets: Sequence[int] = graphs.BUCKETS,
        warm_rows: Sequence[int] = WARM_ROWS,
    ) -> None:
        super().__init__(meta_model, device, dtype, quantization)
        self.paths = set(paths)
        self._buckets, self._warm_rows = buckets, warm_rows
        self._has_adapters = False
        if FastPath.ATTENTION in paths:
            self.attend = attention.attend
        if FastPath.EXPERTS in paths:
            self.run_experts = experts.run_experts
        if FastPath.RECURRENCE in paths:
            self.advance = recurrent.advance

    def matrix(self, source: MatrixSource, quantization: str) -> Matrix:
        if FastPath.PRODUCTS not in self.paths:
            return super().matrix(source, quantization)
        matrix: Matrix = TRITON_MATRICES[quantization](source, self.device, self.dtype)
        return matrix

    def load_module(self, part: str, weights: Weights) -> Any:
        if FastPath.FUSED in self.paths:
            return load_decoder_part(self, part, weights)
        return super().load_module(part, weights)

    def with_adapters(
        self, parts: Mapping[str, Any], adapters: Sequence[Adapter]
    ) -> Mapping[str, Any]:
        """The LoRA kernels have their self-test here, so that only their users wait for it."""
        self._has_adapters = bool(adapters)
        if adapters and self.add_lora is add_lora and LORA not in self.lost_paths:
            if failure := failure_of(self._test_lora, self.device):
                self.lost_paths[LORA] = failure
                warn_without(LORA, failure)
            else:
                self.add_lora = lora.add_lora
        return super().with_adapters(parts, adapters)

    def _test_lora(self) -> str | None:
        settings = self.meta_model.config.hidden_size, self.device, self.dtype
        found, wanted = (lora_probe.outputs(add, *settings) for add in (lora.add_lora, add_lora))
        return kernel_failure("an adapter", found, wanted, self.dtype)

    def reserve(self, *shape: int) -> Tensor:
        """Fills the KV cache with NaN: reused memory could hide that a kernel stored nothing."""
        return super().reserve(*shape).fill_(torch.nan)

    def segment(
        self,
        parts: Mapping[str, Any],
        layers: LayerRange,
        blocks: int,
        slots: int,
        window_blocks: int = 0,
    ) -> Segment:
        segment: Segment
        if FastPath.FUSED in self.paths:
            decoder = decoder_of(self.meta_model, parts, layers)
            kv_caches = [self.kv_cache(index, blocks, window_blocks) for index in layers.indices]
            segment = DecoderSegment(decoder, kv_caches, self.dtype, self.group, self.add_lora)
        else:
            segment = super().segment(parts, layers, blocks, slots, window_blocks)
        mixtures = [mlp for i in layers.indices for mlp in _mixtures(parts[layer_name(i)])]
        self._warm_up(segment, [mlp for mlp in mixtures if not is_offloaded(mlp)])
        # A graph cannot wait for the host, as offloaded experts and adapters in plain torch do.
        waits = any(map(is_offloaded, mixtures)) or (self._has_adapters and LORA in self.lost_paths)
        if FastPath.GRAPHS not in self.paths or waits:
            return segment
        cause = "the checkpoint stores the experts of one layer in different ways"
        if all(map(experts.is_stacked, mixtures)):
            try:
                return self._graphed(segment, layers)
            except Exception as error:
                if is_out_of_memory(error):  # Without graphs, the next batch would fail too.
                    raise
                cause = repr(error)
        if self._warm_rows:  # A self-test has no warm-up, and its caller logs the warning.
            warn_without(FastPath.GRAPHS.value, cause)
        self.lost_paths[FastPath.GRAPHS.value] = cause
        self.paths.remove(FastPath.GRAPHS)
        return segment

    def _warm_up(self, segment: Segment, mixtures: Sequence[Mlp]) -> None:
        """Compiles the kernels before any request arrives. Block 0 of the new KV cache is free."""
        width = self.meta_model.config.hidden_size
        for rows in reversed(self._warm_rows):
            chunk = Chunk([0] * rows, 0, [0] * blocks_for(rows), min(rows, MAX_BATCH_SAMPLES))
            chunk.adapter = int(self._has_adapters)
            segment(ForwardBatch.of([chunk], self.device), self._zeros(rows, width))
        for mlp in mixtures if self._warm_rows else ():
            experts.warm_up(mlp, self._zeros(2, width))

    def _graphed(self, segment: Segment, layers: LayerRange) -> Segment:
        config, rows = self.meta_model.config, self._buckets[-1]
        has_head = self.meta_model.has_head(layers)
        inputs = self._zeros(rows, config.hidden_size)
        outputs = self._zeros(rows, config.vocab_size if has_head else config.hidden_size)
        mrope = bool(self.meta_model.rope_sections)
        return graphs.GraphedSegment(
            segment, inputs, outputs, has_head, self._buckets, self._record, mrope
        )

    @cached_property
    def _record(self) -> graphs.Record:
        return graphs.GraphRecorder(self.device)

    def _zeros(self, rows: int, width: int) -> Tensor:
        return torch.zeros(rows, width, device=self.device, dtype=self.dtype)


def _mixtures(layer: DecoderLayer | nn.Module) -> list[Mlp]:
    if isinstance(layer, DecoderLayer):
        return [layer.mlp] if layer.router else []
    return [module.mlp for module in layer.modules() if isinstance(module, StackedExperts)]

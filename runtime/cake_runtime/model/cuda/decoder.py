"""Runs the layers that `model.decoder` describes with fused Triton kernels.

The host never waits for the GPU here, so a CUDA graph can capture the whole forward pass.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cake_runtime.model.attention import paged_for
from cake_runtime.model.cuda import experts
from cake_runtime.model.cuda.kernels import activation, attention, lora, norm, rope, routing
from cake_runtime.model.cuda.matrix import parts_of
from cake_runtime.model.decoder import Decoder, DecoderLayer, Lora, Norm
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import KVCache, LayerKVCache
from cake_runtime.model.lora import AddLora
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.tensor_parallel.group import Group


class _PendingResidual(NamedTuple):
    """A block's output, which the next norm's kernel will add to the hidden state."""

    parts: Tensor | None = None
    output_norm: Norm | None = None
    scale: float = 1
    output_scale: float = 1

    def add_to(self, hidden: Tensor, next_norm: Norm | None) -> tuple[Tensor, Tensor]:
        update = self.parts, self.output_norm, self.scale
        return norm.add_and_norm(hidden, *update, next_norm, self.output_scale)


class DecoderSegment:
    def __init__(
        self,
        decoder: Decoder,
        kv_cache: Iterable[KVCache],
        dtype: torch.dtype | None = None,
        group: Group | None = None,
        add_lora: AddLora = lora.add_lora,
    ) -> None:
        """`dtype` is the model's, which is by default that of the KV cache."""
        self._decoder, self._kv_caches = decoder, list(map(LayerKVCache.of, kv_cache))
        dtype = dtype or self._kv_caches[0].keys.dtype
        self._dtype, self._group, self._add_lora = dtype, group, add_lora
        # Round the scale to the model's dtype first, as Gemma's own code does.
        scale = decoder.embedding.scale if decoder.embedding else 1
        self._embedding_scale = float(torch.tensor(scale, dtype=dtype))

    def __call__(self, batch: ForwardBatch, hidden: Tensor | None) -> Tensor:
        embedding, head = self._decoder.embedding, self._decoder.head
        if embedding:
            hidden = _scaled(embedding.matrix.rows(batch.tokens), self._embedding_scale)
        assert hidden is not None
        hidden, update, images = hidden.contiguous(), _PendingResidual(), batch.image_features
        if images and embedding:
            hidden[images.rows] = images.features[0]
        layers = zip(self._decoder.layers, self._kv_caches, strict=True)
        for index, (layer, kv_cache) in enumerate(layers, self._decoder.first_layer):
            if images and 0 < index < len(images.features):
                hidden, update = update.add_to(hidden, None)[0], _PendingResidual()
                hidden.index_add_(0, images.rows, images.features[index])
            hidden, normed = update.add_to(hidden, layer.attention_norm)
            del update  # Each block's output is freed before the next block allocates its own.
            parts = self._of_all_ranks(self._attention(layer, normed, kv_cache, batch))
            update = _PendingResidual(parts, layer.attention_output_norm, layer.residual_scale)
            hidden, renormed = update.add_to(hidden, layer.mlp_norm)
            normed = normed if layer.parallel else renormed
            del parts, update, renormed
            scales = layer.residual_scale, layer.output_scale
            update = _PendingResidual(
                self._of_all_ranks(self._mlp(layer, normed, batch)), layer.mlp_output_norm, *scales
            )
        _, normed = update.add_to(hidden, head.norm if head else None)
        if head is None:
            return normed
        logits: Tensor = head.matrix(normed.index_select(0, batch.sample_rows))
        if head.soft_cap is None:
            return _scaled(logits, head.scale)
        return logits.mul_(head.scale / head.soft_cap).tanh_().mul_(head.soft_cap)

    def _of_all_ranks(self, parts: Tensor) -> Tensor:
        """A rank adds up its own parts first, so that the fewest bytes cross the bus."""
        return self._group.all_reduce(norm.sum_parts(parts, self._dtype)) if self._group else parts

    def _attention(
        self, layer: DecoderLayer, inputs: Tensor, kv_cache: LayerKVCache, batch: ForwardBatch
    ) -> Tensor:
        block = layer.attention
        qkv = self._parts(block.qkv, layer.loras.qkv, inputs, batch)
        norms = block.query_norm, block.key_norm
        places = batch.positions, paged_for(kv_cache, batch, block.window).slot_mapping
        query = rope.rotate_and_store(
            qkv,
            norms,
            block.rope,
            *places,
            kv_cache,
            batch.long_rope,
            inputs.dtype,
            block.value_norm,
            block.keys_as_values,
            rope_positions=batch.rope_positions,
        )
        options = block.scale, block.window, block.soft_cap, block.sinks
        if block.causal and batch.last_keys is not None:
            batch = replace(batch, last_keys=None)
        attended = attention.attend_to_stored(query, kv_cache, batch, *options)
        return self._parts(block.output, layer.loras.output, attended.flatten(1), batch)

    def _mlp(self, layer: DecoderLayer, inputs: Tensor, batch: ForwardBatch) -> Tensor:
        mlp, router = layer.mlp, layer.router
        if router:
            picks = routing.top_k(parts_of(router.matrix, inputs), router.top_k, router.renormalize)
            return experts.expert_parts(mlp, inputs, *picks)
        gated = activation.activate(
            self._parts(mlp.up, layer.loras.up, inputs, batch), mlp.activation, inputs.dtype
        )
        return self._parts(mlp.down, layer.loras.down, gated, batch)

    def _parts(
        self, matrix: Matrix, update: Lora | None, inputs: Tensor, batch: ForwardBatch
    ) -> Tensor:
        parts = parts_of(matrix, inputs)
        if update and batch.adapters is not None:
            self._add_lora(update, inputs, parts[0], batch.adapters)
        return parts


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)

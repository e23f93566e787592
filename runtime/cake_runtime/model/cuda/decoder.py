"""Runs the layers that `model.decoder` describes with fused Triton kernels.

The host never waits for the GPU here, so a CUDA graph can capture the whole forward pass.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from cake_runtime.model.attention import paged_for
from cake_runtime.model.cuda import experts
from cake_runtime.model.cuda.kernels import activation, attention, norm, rope, routing
from cake_runtime.model.cuda.matrix import parts_of
from cake_runtime.model.decoder import Attention, Decoder, DecoderLayer, Norm
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import KVCache, LayerKVCache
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
    ) -> None:
        """`dtype` is the model's, which is by default that of the KV cache."""
        self._decoder, self._kv_caches = decoder, list(map(LayerKVCache.of, kv_cache))
        dtype = dtype or self._kv_caches[0].keys.dtype
        self._dtype, self._group = dtype, group
        # Round the scale to the model's dtype first, as Gemma's own code does.
        scale = decoder.embedding.scale if decoder.embedding else 1
        self._embedding_scale = float(torch.tensor(scale, dtype=dtype))

    def __call__(self, batch: ForwardBatch, hidden: Tensor | None) -> Tensor:
        embedding, head = self._decoder.embedding, self._decoder.head
        if embedding:
            hidden = _scaled(embedding.matrix.rows(batch.tokens), self._embedding_scale)
        assert hidden is not None
        hidden, update = hidden.contiguous(), _PendingResidual()
        for layer, kv_cache in zip(self._decoder.layers, self._kv_caches, strict=True):
            hidden, normed = update.add_to(hidden, layer.attention_norm)
            del update  # Each block's output is freed before the next block allocates its own.
            parts = self._of_all_ranks(_attention(layer.attention, normed, kv_cache, batch))
            update = _PendingResidual(parts, layer.attention_output_norm, layer.residual_scale)
            hidden, renormed = update.add_to(hidden, layer.mlp_norm)
            normed = normed if layer.parallel else renormed
            del parts, update, renormed
            scales = layer.residual_scale, layer.output_scale
            update = _PendingResidual(
                self._of_all_ranks(_mlp(layer, normed)), layer.mlp_output_norm, *scales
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
    block: Attention, inputs: Tensor, kv_cache: LayerKVCache, batch: ForwardBatch
) -> Tensor:
    qkv, norms = parts_of(block.qkv, inputs), (block.query_norm, block.key_norm)
    places = batch.positions, paged_for(kv_cache, batch, block.window).slot_mapping
    values = block.value_norm, block.keys_as_values
    query = rope.rotate_and_store(
        qkv, norms, block.rope, *places, kv_cache, batch.long_rope, inputs.dtype, *values
    )
    options = block.scale, block.window, block.soft_cap, block.sinks
    attended = attention.attend_to_stored(query, kv_cache, batch, *options)
    return parts_of(block.output, attended.flatten(1))


def _mlp(layer: DecoderLayer, inputs: Tensor) -> Tensor:
    mlp, router = layer.mlp, layer.router
    if router:
        picks = routing.top_k(parts_of(router.matrix, inputs), router.top_k, router.renormalize)
        return experts.expert_parts(mlp, inputs, *picks)
    gated = activation.activate(parts_of(mlp.up, inputs), mlp.activation, inputs.dtype)
    return parts_of(mlp.down, gated)


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor.mul_(factor)

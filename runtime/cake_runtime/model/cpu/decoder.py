"""Passes layers to the C kernels: a whole `Decoder`, or a stock layer's attention or experts."""

import ctypes
import math
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from cake_runtime.model.attention import KVCache
from cake_runtime.model.cpu.matrix import PackedMatrix, linear_of
from cake_runtime.model.cpu.structures import (
    FUNCTIONS,
    KINDS,
    CAttendCall,
    CAttention,
    CExpertsCall,
    CForwardBatch,
    CGroup,
    CLayer,
    CMlp,
    CNorm,
    CRope,
    CRouter,
    CRunCall,
    CSegment,
)
from cake_runtime.model.decoder import Decoder, DecoderLayer, LayerLoras, Mlp, Norm, Rope, Router
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import LayerKVCache
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.tensor_parallel.vocabulary import VocabularyShard

_NO_WINDOW = 1 << 30
_ROPE_OPTIONS = attrgetter("gain", "interleaved", "query_growth", "period")


class NativeSegment:
    """A `Segment` that runs in one C call. `kv_cache` holds each layer's keys and values."""

    def __init__(
        self,
        library: ctypes.CDLL,
        decoder: Decoder,
        hidden_size: int,
        kv_cache: Iterable[KVCache],
        group: CGroup | None = None,
    ) -> None:
        self._library = library
        embedding, head = decoder.embedding, decoder.head
        ropes: list[Rope] = []
        layers = [_layer(*pair, ropes) for pair in zip(decoder.layers, kv_cache, strict=True)]
        embedding_matrix = embedding and embedding.matrix
        assert isinstance(embedding_matrix, PackedMatrix | None)
        head_linear = head and linear_of(head.matrix)
        self._vocabulary = head_linear.outputs if head_linear else 0
        self._layout = CSegment(
            embedding=embedding_matrix and embedding_matrix.layout,
            layers=layers,
            ropes=list(map(_rope, ropes)),
            norm=head and _norm(head.norm),
            head=head_linear,
            group=group,
            first_layer=decoder.first_layer,
            layer_count=len(layers),
            rope_count=len(ropes),
            most_pairs=max((len(rope.frequencies) for rope in ropes), default=0),
            hidden_size=hidden_size,
            embedding_scale=embedding.scale if embedding else 1,
            logit_scale=head.scale if head else 1,
            logit_cap=(head and head.soft_cap) or 0,
        )

    def __call__(self, batch: ForwardBatch, hidden: Tensor | None) -> Tensor:
        output = torch.empty(len(batch.tokens), self._layout.hidden_size)
        if hidden is not None:
            output.copy_(hidden)
        logits = torch.empty(len(batch.sample_rows), self._vocabulary)
        call = CRunCall(segment=self._layout, batch=_forward_batch(batch, output, logits))
        call.run(self._library)
        return logits if self._vocabulary else output


class NativeShardSegment:
    """One rank's `Segment`. C sums within the layers, and the vocabulary's sums come around it."""

    def __init__(
        self,
        library: ctypes.CDLL,
        decoder: Decoder,
        hidden_size: int,
        kv_cache: Iterable[KVCache],
        group: CGroup,
    ) -> None:
        self._embedding, self._head, head = decoder.embedding, None, decoder.head
        if head:
            assert isinstance(head.matrix, VocabularyShard)
            self._head, head = head.matrix, replace(head, matrix=head.matrix.matrix)
        layers = replace(decoder, embedding=None, head=head)
        self._layers = NativeSegment(library, layers, hidden_size, kv_cache, group)

    def __call__(self, batch: ForwardBatch, hidden: Tensor | None) -> Tensor:
        if self._embedding:
            hidden = self._embedding.matrix.rows(batch.tokens).mul_(self._embedding.scale)
        output = self._layers(batch, hidden)
        return self._head.all_logits(output) if self._head else output


class NativeExperts:
    """A `RunExperts` that calls the grouped matmul in C."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._layouts: WeakKeyDictionary[Matrix, CMlp] = WeakKeyDictionary()

    def __call__(self, mlp: Mlp, hidden: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        if mlp.up not in self._layouts:
            self._layouts[mlp.up] = _mlp(mlp, LayerLoras())
        outputs = torch.empty(hidden.shape)
        CExpertsCall(
            mlp=self._layouts[mlp.up],
            topk_ids=topk_ids.int().contiguous(),
            topk_weights=_floats(topk_weights),
            x=_floats(hidden),
            y=outputs,
            rows=len(hidden),
            top_k=topk_ids.shape[1],
        ).run(self._library)
        return outputs


def attend(
    library: ctypes.CDLL,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: KVCache,
    step: ForwardBatch,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Works like `model.attention.attend`, but lays out each KV cache block as attention.h does."""
    rows, heads, _ = query.shape
    outputs = torch.empty(rows, heads, value.shape[2])
    CAttendCall(
        attention=_attention(cache, heads, scale, window, cap, sinks),
        batch=_forward_batch(step),
        queries=_floats(query),
        keys=_floats(key),
        values=_floats(value),
        y=outputs,
    ).run(library)
    return outputs


def _forward_batch(
    batch: ForwardBatch, hidden: Tensor | None = None, logits: Tensor | None = None
) -> CForwardBatch:
    windowed, images = batch.windowed, batch.image_features
    return CForwardBatch(
        tokens=batch.tokens,
        positions=batch.positions,
        slot_mapping=batch.slot_mapping,
        sample_rows=batch.sample_rows,
        spans=batch.spans,
        block_tables=batch.block_tables,
        long_rope=batch.long_rope,
        window_slot_mapping=windowed.slot_mapping,
        window_spans=windowed.spans,
        adapters=batch.adapters,
        rope_positions=batch.rope_positions,
        last_keys=batch.last_keys,
        image_rows=images and images.rows.int().contiguous(),
        image_features=images and _floats(images.features),
        hidden=hidden,
        logits=logits,
        rows=len(batch.tokens),
        samples=len(batch.sample_rows),
        spans_count=len(batch.chunks),
        image_depth=len(images.features) if images else 0,
        images=len(images.rows) if images else 0,
    )


def _layer(layer: DecoderLayer, kv_cache: KVCache, ropes: list[Rope]) -> CLayer:
    attention = layer.attention
    return CLayer(
        attention_norm=_norm(layer.attention_norm),
        query_norm=_norm(attention.query_norm),
        key_norm=_norm(attention.key_norm),
        attention_output_norm=_norm(layer.attention_output_norm),
        mlp_norm=_norm(layer.mlp_norm),
        mlp_output_norm=_norm(layer.mlp_output_norm),
        value_norm=_norm(attention.value_norm),
        qkv=linear_of(attention.qkv, lora=layer.loras.qkv),
        output=linear_of(attention.output, lora=layer.loras.output),
        attention=_attention(
            kv_cache,
            attention.heads,
            attention.scale,
            attention.window,
            attention.soft_cap,
            attention.sinks,
            attention.causal,
        ),
        router=layer.router and _router(layer.router),
        mlp=_mlp(layer.mlp, layer.loras),
        rope=_rope_index(ropes, attention.rope) if attention.rope else -1,
        parallel=layer.parallel,
        keys_as_values=attention.keys_as_values,
        residual_scale=layer.residual_scale,
        output_scale=layer.output_scale,
    )


def _rope_index(ropes: list[Rope], rope: Rope) -> int:
    """Appends `rope` if it is new. Layers with the same RoPE share a batch's sines and cosines."""
    for index, other in enumerate(ropes):
        alike = _ROPE_OPTIONS(other) == _ROPE_OPTIONS(rope)
        if alike and torch.equal(other.frequencies, rope.frequencies):
            return index
    ropes.append(rope)
    return len(ropes) - 1


def _attention(
    kv_cache: KVCache,
    heads: int,
    scale: float,
    window: int | None,
    cap: float | None,
    sinks: Tensor | None,
    causal: bool = False,
) -> CAttention:
    cache = LayerKVCache.of(kv_cache)
    cache.check_window(window)
    spec = cache.spec
    return CAttention(
        keys=cache.keys,
        values=cache.keys if spec.latent else cache.values,
        key_scales=cache.key_scales,
        value_scales=cache.value_scales,
        sinks=None if sinks is None else _floats(sinks),
        heads=heads,
        kv_heads=spec.heads,
        key_dim=spec.key_dim,
        value_dim=spec.value_dim,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        kind=KINDS[cache.keys.dtype if cache.key_scales is None else "int8"],
        windowed=bool(spec.window),
        chunked=spec.chunked,
        latent=spec.latent,
        causal=causal,
        scale=scale,
        soft_cap=cap or 0,
    )


def _mlp(mlp: Mlp, loras: LayerLoras) -> CMlp:
    activation = mlp.activation
    return CMlp(
        up=linear_of(mlp.up, mlp.experts, loras.up),
        down=linear_of(mlp.down, mlp.experts, loras.down),
        function=FUNCTIONS[activation.function],
        gated=activation.gated,
        alpha=activation.alpha,
        limit=math.inf if activation.limit is None else activation.limit,
        up_offset=activation.up_offset,
    )


def _router(router: Router) -> CRouter:
    linear = linear_of(router.matrix)
    return CRouter(linear=linear, top_k=router.top_k, renormalize=router.renormalize)


def _norm(norm: Norm | None) -> CNorm | None:
    if norm is None:
        return None
    return CNorm(
        weight=norm.weight,
        bias=norm.bias,
        size=len(norm.weight),
        width=norm.width,
        centered=norm.centered,
        epsilon=norm.epsilon,
    )


def _rope(rope: Rope) -> CRope:
    return CRope(
        frequencies=rope.frequencies,
        long_frequencies=rope.long_frequencies,
        axes=rope.axes,
        pairs=len(rope.frequencies),
        interleaved=rope.interleaved,
        period=rope.period,
        gain=rope.gain,
        query_growth=rope.query_growth,
    )


def _floats(tensor: Tensor) -> Tensor:
    return tensor.float().contiguous()

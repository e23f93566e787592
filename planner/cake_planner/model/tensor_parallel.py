"""What tensor parallelism can divide, and the share of a model that one rank holds.

A rank takes whole KV heads with their query heads, and a band of every MLP and of the vocabulary.
If there are more ranks than KV heads, several ranks hold the same KV head and share its queries.
"""

import dataclasses
import math

from msgspec.structs import replace

from cake_planner.errors import CakeError
from cake_planner.model.kv_cache import KVCacheSpec
from cake_planner.model.layouts import FP8_GROUP, STEP
from cake_planner.model.memory import Workload
from cake_planner.model.shape import LayerShape, ModelShape

MAX_RANKS = 64

_RECURRENT = "recurrent layers"
_INDIVISIBLE = {
    **dict.fromkeys(("olmo2", "olmo3", "minimax_m2"), "norms over all heads"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h"), _RECURRENT),
}
_TURN_OFF = "turn tensor parallelism off, which makes each device a stage of its own"
_MOST_PACKED_BYTES = 9 / 8
"""For one weight in the widest layout. A shape does not say which layout a matrix has."""
_MOST_QUERY_LATENTS = 4
"""No published model's query latent is wider than this many KV latents. A shape lacks its width."""


def check_divisible(shape: ModelShape, workload: Workload, ranks: int) -> None:
    """A worker checks the rest as it loads: act-order, and the blocks of each stored matrix."""
    if ranks == 1:
        return
    if shape.pooling:
        raise _refusal("an embedding or reranking model", _TURN_OFF)
    if part := _INDIVISIBLE.get(shape.family, _RECURRENT if shape.recurrent else None):
        raise _refusal(f"the {part} of {shape.family}", _TURN_OFF)
    if workload.expert_offload:
        raise _refusal("offloaded experts", f"turn expert offload off, or {_TURN_OFF}")
    if part := _indivisible_heads(shape, workload, ranks):
        working = [n for n in range(2, MAX_RANKS + 1) if not _indivisible_heads(shape, workload, n)]
        choices = f"use one of these numbers of ranks: {', '.join(map(str, working))}"
        raise _refusal(f"{part} among {ranks} ranks", choices if working else _TURN_OFF)


def rank_shape(shape: ModelShape, ranks: int) -> ModelShape:
    """The shape for which the functions of `model.memory` give the largest rank's sizes.

    Use it for those alone. A rank holds its share of the embedding and the head but samples from
    the whole vocabulary, so `hidden_size` is divided in place of `vocab_size`. The hidden states
    that pass between stages keep the width that the whole shape gives.
    """
    if ranks == 1:
        return shape
    layers = {shape.layer_at(i): shape.cache_at(i) for i in range(shape.layer_count)}
    first, *others = (
        _rank_layer(shape, layer, layers.get(layer, KVCacheSpec()), ranks)
        for layer in (shape.layer, *shape.other_kinds)
    )
    hidden = math.ceil(shape.hidden_size / ranks)
    # Activations have four tensors of the hidden size to three of this width, and those stay whole.
    # This width stays whole too, as room for workspaces and graphs, which ranks do not shrink.
    inner = shape.intermediate_size + math.ceil(4 * (shape.hidden_size - hidden) / 3)
    return replace(
        shape,
        hidden_size=hidden,
        intermediate_size=inner,
        heads=max(_query_heads(shape, cache, ranks) for cache in layers.values()),
        kv_heads=math.ceil(shape.kv_heads / ranks),
        layer=first,
        other_kinds=tuple(others),
        packed_embedding=math.ceil(shape.packed_embedding / ranks),
        packed_head=math.ceil(shape.packed_head / ranks),
        caches=tuple(
            dataclasses.replace(c, heads=math.ceil(c.heads / ranks)) for c in shape.caches
        ),
    )


def _indivisible_heads(shape: ModelShape, workload: Workload, ranks: int) -> str | None:
    if ranks > shape.heads:
        return f"{shape.heads} attention heads"
    group = _input_group(shape, workload)
    for cache in dict.fromkeys(map(shape.cache_at, range(shape.layer_count))):
        if cache.heads < ranks and ranks % cache.heads:
            return f"{cache.heads} KV heads"
        width = (shape.value_dim or shape.head_dim) if cache.latent else cache.value_dim
        if any(heads * width % group for heads in _head_counts(shape, cache, ranks)):
            return f"{shape.heads} heads of {width} numbers, quantised in groups of {group},"
    return None


def _input_group(shape: ModelShape, workload: Workload) -> int:
    """The inputs of a quantised matrix that must stay together, as far as a shape tells."""
    if "fp8" in shape.format:
        return FP8_GROUP
    return STEP if shape.format or workload.quantization == "int4" else 1


def _head_counts(shape: ModelShape, cache: KVCacheSpec, ranks: int) -> set[int]:
    """The numbers of query heads that the ranks have."""
    queries = shape.heads // cache.heads
    if cache.heads >= ranks:
        return {queries * (cache.heads // ranks), queries * math.ceil(cache.heads / ranks)}
    sharers = ranks // cache.heads
    return {queries // sharers, math.ceil(queries / sharers)}


def _query_heads(shape: ModelShape, cache: KVCacheSpec, ranks: int) -> int:
    return max(_head_counts(shape, cache, ranks)) if cache.heads else 0


def _rank_layer(shape: ModelShape, layer: LayerShape, cache: KVCacheSpec, ranks: int) -> LayerShape:
    """Norms, routers and biases count whole, and so do the scales of each row."""
    excess = _attention_excess(shape, cache, ranks)
    rank = _share(layer, ranks, excess)
    idle_bytes = layer.idle_share * _nominal_bytes(layer) / ranks
    return replace(
        rank,
        idle_share=idle_bytes / (_nominal_bytes(rank) or 1),
        experts=layer.experts and _share(layer.experts, ranks, 0),
    )


def _attention_excess(shape: ModelShape, cache: KVCacheSpec, ranks: int) -> float:
    """How many more attention weights the largest rank has than an even share."""
    queries = _query_heads(shape, cache, ranks) - shape.heads / ranks if cache.heads else 0
    keys = math.ceil(cache.heads / ranks) - cache.heads / ranks
    if cache.latent:
        per_query = shape.head_dim + (shape.value_dim or shape.head_dim)
        per_key = cache.key_dim + _MOST_QUERY_LATENTS * cache.value_dim
    else:
        per_query = per_key = cache.key_dim + cache.value_dim
    return shape.hidden_size * (queries * per_query + keys * per_key)


def _share(layer: LayerShape, ranks: int, excess: float) -> LayerShape:
    def divided(total: int, more: float) -> int:
        return min(math.ceil(total / ranks + more), total)

    return replace(
        layer,
        matrix_weights=divided(layer.matrix_weights, excess),
        packed_bytes=divided(layer.packed_bytes, excess * _MOST_PACKED_BYTES),
    )


def _nominal_bytes(layer: LayerShape) -> int:
    return 2 * (layer.matrix_weights + layer.other_weights) + layer.packed_bytes


def _refusal(part: str, way_out: str) -> CakeError:
    return CakeError(f"tensor parallelism cannot divide {part}; {way_out}", "InvalidSpec")

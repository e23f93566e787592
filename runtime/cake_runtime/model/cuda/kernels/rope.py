# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""One kernel between the QKV matmul and attention: QK-norm, RoPE and the store to the KV cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.kernels.attention import store_vectors
from cake_runtime.model.cuda.kernels.norm import standardize
from cake_runtime.model.decoder import Norm, Rope
from cake_runtime.model.kv_cache import KVCache, LayerKVCache

_TILE_ELEMENTS = 1024


def rotate_and_store(
    parts: Tensor,
    norms: tuple[Norm | None, Norm | None],
    rope: Rope | None,
    positions: Tensor,
    slot_mapping: Tensor,
    kv_cache: KVCache,
    long_rope: Tensor | None = None,
    dtype: torch.dtype | None = None,
    value_norm: Norm | None = None,
    keys_as_values: bool = False,
    rope_positions: Tensor | None = None,
) -> Tensor:
    """Returns the queries, in `dtype` or else in that of the KV cache.

    A token whose KV cache slot is negative is not stored. `ForwardBatch` explains `rope_positions`.
    """
    cache = LayerKVCache.of(kv_cache)
    kv_heads, dim = cache.spec.heads, cache.spec.key_dim
    long = rope.long_frequencies if rope and long_rope is not None else None
    count, rows, width = parts.shape
    heads, padded_dim = width // dim - (2 - keys_as_values) * kv_heads, triton.next_power_of_2(dim)
    norm = norms[0] or norms[1]
    across_heads = norm is not None and norm.width > dim
    tile = triton.next_power_of_2(heads) if across_heads else max(1, _TILE_ELEMENTS // padded_dim)
    query = cache.keys.new_empty((rows, heads, dim), dtype=dtype)
    axes = rope.axes if rope else None
    by_axis = (positions, 1) if axes is None or rope_positions is None else (rope_positions, 3)
    _rotate_and_store[rows, triton.cdiv(heads, tile) + 2 * triton.cdiv(kv_heads, tile)](
        *(parts, query, cache.keys, cache.values, cache.key_scales, cache.value_scales),
        *(positions, slot_mapping, None if long is None else long_rope, long, axes, *by_axis),
        *(head_norm and head_norm.weight for head_norm in norms),
        *((norm.epsilon, norm.centered) if norm else (0.0, False)),
        *((rope.frequencies, rope.gain) if rope else (None, 1.0)),
        *((len(rope.frequencies), rope.interleaved) if rope else (0, False)),
        *((rope.query_growth, rope.period) if rope else (0.0, 1)),
        *(value_norm is not None, keys_as_values),
        *(across_heads, count, heads, kv_heads, dim, padded_dim, tile),
        **launch.options(query),
        num_warps=min(max(tile * padded_dim // 256, 1), 16),
    )
    return query


@triton.jit(
    do_not_specialize=["positions", "slot_mapping", "long_rope", "rope_positions", "axis_count"]
)
def _rotate_and_store(
    parts,
    query,
    keys,
    values,
    key_scales,
    value_scales,
    positions,
    slot_mapping,
    long_rope,
    long_frequencies,
    axes,
    rope_positions,
    axis_count,
    query_weight,
    key_weight,
    epsilon,
    CENTERED: tl.constexpr,
    frequencies,
    gain,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    QUERY_GROWTH: tl.constexpr,
    PERIOD: tl.constexpr,
    NORM_VALUES: tl.constexpr,
    KEYS_AS_VALUES: tl.constexpr,
    ACROSS_HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program takes one tile of a token's query heads, key heads or value heads."""
    QUERY_TILES: tl.constexpr = (HEADS + TILE - 1) // TILE
    KV_TILES: tl.constexpr = (KV_HEADS + TILE - 1) // TILE
    VALUES_AT: tl.constexpr = (HEADS if KEYS_AS_VALUES else HEADS + KV_HEADS) * DIM
    WIDTH: tl.constexpr = VALUES_AT + KV_HEADS * DIM
    row, tile = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slot_mapping + row).to(tl.int64)
    is_query, is_value = tile < QUERY_TILES, tile >= QUERY_TILES + KV_TILES
    if is_query:
        first, count, source = tile, HEADS, 0
    elif is_value:
        first, count, source = tile - QUERY_TILES - KV_TILES, KV_HEADS, VALUES_AT
    else:
        first, count, source = tile - QUERY_TILES, KV_HEADS, HEADS * DIM
    heads, dims = first * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    valid, offsets = (heads < count) & (dims < DIM), heads * DIM + dims

    if query_weight is not None:
        weight = query_weight if is_query else key_weight
        weights = tl.load(weight + offsets, valid, other=0.0)
    if frequencies is not None:
        rotated = dims < 2 * PAIRS
        if INTERLEAVED:
            pairs, leads, partners = dims // 2, dims % 2 == 0, dims ^ 1
        else:
            pairs, leads, partners = dims % PAIRS, dims < PAIRS, (dims + PAIRS) % (2 * PAIRS)
        own = frequencies
        if long_frequencies is not None:
            own = long_frequencies if tl.load(long_rope + row) != 0 else frequencies
        if axes is None:
            position = tl.load(positions + row)
        else:
            axis = tl.load(axes + pairs, rotated, other=0) % axis_count
            position = tl.load(rope_positions + row * axis_count + axis)
        angles = position.to(tl.float32) * tl.load(own + pairs, rotated, other=0.0)
        cos, sin = tl.cos(angles) * gain, tl.sin(angles) * tl.where(leads, -gain, gain)
    launch.wait(PDL)

    pointers = parts + row * WIDTH + source + offsets
    x = launch.sum_of_parts(pointers, valid, tl.num_programs(0) * WIDTH, PARTS)
    if not is_value:
        if query_weight is not None:
            if ACROSS_HEADS:
                x = standardize(x, valid, epsilon, count * DIM, CENTERED, None) * weights
            else:
                x = standardize(x, valid, epsilon, DIM, CENTERED, 1) * weights
        if frequencies is not None:
            others = tl.gather(x, tl.broadcast_to(partners, TILE, PADDED_DIM), 1)
            x = tl.where(rotated, x * cos + others * sin, x)
    elif NORM_VALUES:
        x = standardize(x, valid, epsilon, DIM, CENTERED, 1)
    if is_query:
        if QUERY_GROWTH != 0:
            x *= 1 + QUERY_GROWTH * tl.log(1.0 + tl.load(positions + row) // PERIOD)
        tl.store(query + row * HEADS * DIM + offsets, x, valid)
    else:
        scales = key_scales
        if key_scales is not None:
            scales = value_scales if is_value else key_scales
        vectors, wanted = slot * KV_HEADS + heads, (heads < count) & (slot >= 0)
        store_vectors(values if is_value else keys, scales, vectors, dims, x, wanted, DIM)

# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Paged attention over the KV cache in Triton.

A program takes one KV head and one tile of a chunk's queries. The query heads that share that KV
head count as more queries, so its keys are read once. A small batch has too few tiles to fill a
GPU, so each tile's keys are also split among several programs (split-KV, or flash decoding).

Arguments that change between batches are exempt from Triton's specialisation, to avoid recompiles.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from cake_planner.batching import BLOCK_TOKENS
from cake_runtime.model.attention import paged_for
from cake_runtime.model.cuda import card, tiles
from cake_runtime.model.cuda.kernels import launch
from cake_runtime.model.cuda.kernels.dequantize import prefetch_lines
from cake_runtime.model.cuda.kernels.wgmma import finished_dot
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import INT8_LIMIT, KVCache, LayerKVCache

SHORT_CHUNK = 16
"""The most tokens that a chunk can have and still count as a decode: one token and its drafts."""

_MIN_TILE = 16
_STORE_TILE = 1024
_MERGED_PER_WARP = 2048
_NO_WINDOW = 1 << 30
_CHUNKS_AT_ONCE = tl.constexpr(128)
_INT8_LIMIT = tl.constexpr(INT8_LIMIT)
_LOG2_E = tl.constexpr(math.log2(math.e))


def attend(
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
    """See `model.attention.attend`. A token whose KV cache slot is negative is not stored."""
    kv_cache = LayerKVCache.of(cache)
    slot_mapping = paged_for(kv_cache, step, window).slot_mapping
    for (stored, scales), new in zip(kv_cache.stored, (key, value), strict=False):
        rows, heads, dim = new.shape
        tile = max(_STORE_TILE // _padded(dim), 1)
        _store[rows, tiles.cdiv(heads, tile)](
            new.contiguous(), stored, scales, slot_mapping, heads, dim, _padded(dim), tile
        )
    return attend_to_stored(query.contiguous(), kv_cache, step, scale, window, cap, sinks)


def attend_to_stored(
    query: Tensor,
    cache: KVCache,
    step: ForwardBatch,
    scale: float,
    window: int | None,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends without storing. Padding spans are skipped, and rows in no span are undefined."""
    kv_cache = LayerKVCache.of(cache)
    batch, spec = paged_for(kv_cache, step, window), kv_cache.spec
    (rows, heads, dim), chunks = query.shape, len(batch.spans) // 4
    kv_heads, value_dim, group = spec.heads, spec.value_dim, heads // spec.heads
    # In a latent cache, the values are the first part of the keys, and are read only once.
    latent_dim = value_dim * spec.latent
    padded_dim, padded_value_dim = _padded(dim - latent_dim), _padded(value_dim)
    gpu = card.card_of(query.device, query.dtype)
    decodes = all(len(chunk.tokens) <= SHORT_CHUNK for chunk in batch.chunks)
    widest = max(padded_dim, padded_value_dim)
    tile = tiles.for_attention(gpu, rows, kv_heads, group, dim, widest, decodes)
    parts = output = query.new_empty((rows, heads, value_dim))
    # Text passes its positions, so that the first image compiles no variant.
    last_keys, log_sums = batch.positions if batch.last_keys is None else batch.last_keys, None
    if tile.max_splits > 1:
        parts = query.new_empty((rows, heads, tile.splits, value_dim), dtype=torch.float32)
        log_sums = query.new_empty((rows, heads, tile.splits), dtype=torch.float32)
    _attend[rows * group // tile.queries + chunks, kv_heads, tile.splits](
        *(query, kv_cache.keys, kv_cache.values, kv_cache.key_scales, kv_cache.value_scales),
        *(parts, log_sums, batch.spans, batch.block_tables, last_keys, sinks, chunks),
        *(min(window or _NO_WINDOW, _NO_WINDOW), float(scale), cap and float(cap)),
        *(kv_heads, group, dim, padded_dim, value_dim, padded_value_dim),
        *(latent_dim, spec.chunked, tile.queries, tile.keys, BLOCK_TOKENS, gpu.warpgroups),
        decodes,
        **launch.options(query),
        num_stages=tile.stages,
    )
    if log_sums is not None:
        _merge[(rows * heads,)](
            *(parts, log_sums, output, tile.splits, value_dim, padded_value_dim, tile.max_splits),
            **launch.options(query),
            num_warps=min(tiles.cdiv(tile.max_splits * padded_value_dim, _MERGED_PER_WARP), 8),
        )
    return output


def _padded(dim: int) -> int:
    return max(_MIN_TILE, tiles.next_power_of_2(dim))


@triton.jit
def store_vectors(stored, scales, vectors, dims, x, wanted, DIM: tl.constexpr):
    """Stores each wanted row of `x` as the cache's vector of that number; with scales, in int8."""
    if scales is not None:
        x = tl.where(dims < DIM, x.to(tl.float32), 0.0)
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30) / _INT8_LIMIT
        # The maximum may ignore a NaN, which must reach the result.
        tl.store(scales + vectors, scale + tl.sum(x * 0.0, 1, keep_dims=True), wanted)
        x = tl.floor(x / scale + 0.5)
    tl.store(stored + vectors * DIM + dims, x, wanted & (dims < DIM))


@triton.jit(do_not_specialize=["slot_mapping"])
def _store(
    new,
    stored,
    scales,
    slot_mapping,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    row, heads = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    slot, dims = tl.load(slot_mapping + row).to(tl.int64), tl.arange(0, PADDED_DIM)[None, :]
    x = tl.load(new + (row * HEADS + heads) * DIM + dims, (heads < HEADS) & (dims < DIM), 0.0)
    store_vectors(stored, scales, slot * HEADS + heads, dims, x, (heads < HEADS) & (slot >= 0), DIM)


@triton.jit
def _find_tile(spans, chunks, GROUP: tl.constexpr, TILE: tl.constexpr):
    """Returns this program's chunk, and the first of that chunk's queries that the program takes.

    Chunk c starts at tile (its first query // TILE + c). That leaves each chunk enough tiles, and
    makes the grid depend only on the numbers of rows and chunks, as a CUDA graph requires.
    """
    tile, chunk = tl.program_id(0), 0
    for first in range(0, chunks, _CHUNKS_AT_ONCE):
        indices = first + tl.arange(0, _CHUNKS_AT_ONCE)
        first_rows = tl.load(spans + 4 * indices, indices < chunks, other=-1)
        started = (first_rows >= 0) & (first_rows * GROUP // TILE + indices <= tile)
        chunk = tl.maximum(chunk, tl.max(tl.where(started, indices, 0), 0))
    first_row = tl.maximum(tl.load(spans + 4 * chunk), 0)
    return chunk, (tile - first_row * GROUP // TILE - chunk) * TILE


@triton.jit
def _slots(block_table, positions, valid, BLOCK: tl.constexpr):
    """Returns the KV cache slots of these positions. That of an invalid one is undefined."""
    return tl.load(block_table + positions // BLOCK, valid).to(tl.int64) * BLOCK + positions % BLOCK


@triton.jit(do_not_specialize=["spans", "block_tables", "last_keys", "chunks", "window"])
def _attend(
    query,
    keys,
    values,
    key_scales,
    value_scales,
    parts,
    log_sums,
    spans,
    block_tables,
    last_keys,
    sinks,
    chunks,
    window,
    scale,
    cap,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    CHUNKED: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPGROUPS: tl.constexpr,
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
):
    """Computes one tile of attention with an online softmax in base 2."""
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    chunk, first_query = _find_tile(spans, chunks, GROUP, QUERY_TILE)
    span = spans + 4 * chunk
    first_row, rows = tl.load(span), tl.load(span + 1)
    start, block_table = tl.load(span + 2), block_tables + tl.load(span + 3)
    VALUE_STRIDE: tl.constexpr = DIM if LATENT_DIM else VALUE_DIM
    first_position = start + first_query // GROUP
    oldest = tl.maximum(first_position + 1 - window, 0)
    newest = start + tl.minimum((first_query + QUERY_TILE - 1) // GROUP, rows - 1)
    # An image's tokens see each other. A later row never sees less.
    last_key = tl.load(last_keys + first_row + newest - start, rows > 0, other=-1)
    keys_per_split = tl.cdiv(last_key + 1 - oldest, splits * KEY_TILE) * KEY_TILE
    begin = oldest + split * keys_per_split
    end = tl.minimum(begin + keys_per_split, last_key + 1)
    if PDL and PREFETCH:  # noqa: SIM102 - This test is made at compile time.
        if (first_query < rows * GROUP) & (begin < end):
            firsts = tl.minimum(begin + tl.arange(0, KEY_TILE), end - 1)
            lines = _slots(block_table, firsts, None, BLOCK) * KV_HEADS + kv_head
            prefetch_lines(keys, lines, 0, DIM, PADDED_DIM)
            prefetch_lines(values, lines, 0, VALUE_STRIDE, PADDED_VALUE_DIM)
    launch.wait(PDL)
    if first_query >= rows * GROUP:
        return

    queries = first_query + tl.arange(0, QUERY_TILE)
    valid = queries < rows * GROUP
    positions = start + queries // GROUP
    heads = ((first_row + queries // GROUP) * KV_HEADS + kv_head) * GROUP + queries % GROUP
    dims = LATENT_DIM + tl.arange(0, PADDED_DIM)[None, :]
    value_dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    own_query = query + heads[:, None] * DIM
    q = tl.load(own_query + dims, valid[:, None] & (dims < DIM), other=0.0)
    if LATENT_DIM:
        latent_q = tl.load(own_query + value_dims, valid[:, None] & (value_dims < VALUE_DIM), 0.0)
    last_seen = tl.load(last_keys + first_row + queries // GROUP, valid, other=0)[:, None]
    reach = (positions % window + 1)[:, None] if CHUNKED else window
    # Every query of the tile sees the keys from here up to the first query's own.
    seen_by_all = newest - newest % window if CHUNKED else newest + 1 - window

    # The initial maximum is finite, so a query that sees no key in a tile avoids inf - inf.
    max_score = tl.full([QUERY_TILE], -1e30, tl.float32)
    total = tl.zeros([QUERY_TILE], tl.float32)
    if sinks is not None:  # A sink acts as the first key of the first split, with no value.
        sink = tl.load(sinks + kv_head * GROUP + queries % GROUP).to(tl.float32) * _LOG2_E
        max_score, total = tl.where(split == 0, sink, max_score), tl.where(split == 0, 1.0, total)
    acc = tl.zeros([QUERY_TILE, PADDED_VALUE_DIM], tl.float32)
    for first_key in range(begin, end, KEY_TILE):
        key_positions = first_key + tl.arange(0, KEY_TILE)
        stored = key_positions < end
        vectors = _slots(block_table, key_positions, stored, BLOCK) * KV_HEADS + kv_head
        # An unwritten slot may hold NaN, which a probability of zero would not remove.
        k = tl.load(keys + vectors[:, None] * DIM + dims, stored[:, None] & (dims < DIM), other=0)
        readable = stored[:, None] & (value_dims < VALUE_DIM)
        v = tl.load(values + vectors[:, None] * VALUE_STRIDE + value_dims, readable, other=0)
        k, v = k.to(q.dtype), v.to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if LATENT_DIM:
            scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
        if key_scales is not None:
            scores *= tl.load(key_scales + vectors, stored, other=0.0)[None, :]
        if cap is None:
            scores *= scale * _LOG2_E
        else:  # tanh(x) is 2 sigmoid(2x) - 1.
            scores = (2 * tl.sigmoid(scores * (2 * scale / cap)) - 1) * (cap * _LOG2_E)
        if (first_key < seen_by_all) | (first_key + KEY_TILE > first_position):
            distance = positions[:, None] - key_positions[None, :]
            visible = stored[None, :] & (key_positions[None, :] <= last_seen) & (distance < reach)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(max_score - new_max)
        total = total * rescale + tl.sum(probs, 1)
        if value_scales is not None:  # Scaling the probabilities instead could underflow float16.
            v = (v * tl.load(value_scales + vectors, stored, other=0.0)[:, None]).to(q.dtype)
        acc = finished_dot(probs.to(v.dtype), v, acc * rescale[:, None], WARPGROUPS)
        max_score = new_max

    total = tl.maximum(total, 1e-30)
    part = heads * splits + split
    writable = valid[:, None] & (value_dims < VALUE_DIM)
    tl.store(parts + part[:, None] * VALUE_DIM + value_dims, acc / total[:, None], writable)
    if log_sums is not None:
        tl.store(log_sums + part, max_score + tl.log2(total), valid)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts,
    log_sums,
    output,
    splits,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    PDL: tl.constexpr,
):
    """Merges one head's splits, weighting each by its share of the softmax."""
    launch.wait(PDL)
    head = tl.program_id(0)
    indices, dims = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_DIM)
    part = head * splits + indices
    logs = tl.load(log_sums + part, indices < splits, other=float("-inf"))
    shares = tl.exp2(logs - tl.max(logs, 0))
    readable = (indices < splits)[:, None] & (dims < DIM)[None, :]
    acc = tl.load(parts + part[:, None] * DIM + dims[None, :], readable, other=0.0)
    merged = tl.sum(acc * shares[:, None], 0) / tl.sum(shares, 0)
    tl.store(output + head * DIM + dims, merged, dims < DIM)

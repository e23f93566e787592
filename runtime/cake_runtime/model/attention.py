"""Paged attention over the KV cache in plain torch, which is the reference for every kernel."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from cake_planner.batching import BLOCK_TOKENS, blocks_for
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import KVCache as KVCache
from cake_runtime.model.kv_cache import LayerKVCache, to_int8

Attend = Callable[..., Tensor]
"""An attention function with the signature of `attend`."""

_SCORE_ELEMENTS = 1 << 24
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Leaves out cuDNN, which torch prefers on Hopper but which builds a plan for every new length."""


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
    """Stores the batch's keys and values in the KV cache, then attends within each request.

    `query`, `key`, `value` and the result are [tokens, heads, dim]. With a sliding `window`, a
    token sees that many positions, including its own. `cap` soft-caps the scores. `sinks` holds
    one attention sink for each head: a score that takes part in the softmax but has no value.
    A row also sees the later positions through its `step.last_keys`, which no window limits.
    """
    kv_cache = LayerKVCache.of(cache)
    batch = paged_for(kv_cache, step, window)
    for (stored, scales), new in zip(kv_cache.stored, (key, value), strict=False):
        if scales is not None:
            new, scales.flatten(0, 1)[batch.slot_mapping] = to_int8(new)
        stored.flatten(0, 1)[batch.slot_mapping] = new.to(stored.dtype)
    last_keys = batch.positions if batch.last_keys is None else batch.last_keys
    outputs, row = [], 0
    offsets = batch.table_offsets or batch.spans[3::4].tolist()
    for chunk, offset in zip(batch.chunks, offsets, strict=True):
        oldest = 0 if window is None else max(0, chunk.start + 1 - window)
        blocks = batch.block_tables[
            offset + oldest // BLOCK_TOKENS : offset + blocks_for(chunk.end)
        ]
        past = [_gather(*pair, blocks, oldest, chunk.end).to(query) for pair in kv_cache.stored]
        keys, values = past[0], past[-1][..., : kv_cache.spec.value_dim]
        key_positions = torch.arange(oldest, chunk.end, device=query.device)
        # Take a few queries at a time, because a whole chunk's scores over a long context are
        # large.
        band = max(1, _SCORE_ELEMENTS // (len(key_positions) * query.shape[1]))
        rows = slice(row, row + len(chunk.tokens))
        for queries, positions, last in zip(
            *(x[rows].split(band) for x in (query, batch.positions, last_keys)), strict=True
        ):
            distance = positions[:, None] - key_positions
            reach = window or chunk.end
            visible = (key_positions <= last[:, None]) & (
                distance <= positions[:, None] % reach
                if kv_cache.spec.chunked
                else distance < reach
            )
            outputs.append(
                _grouped_query_attention(queries, keys, values, visible, scale, cap, sinks)
            )
        row = rows.stop
    return torch.cat(outputs)


def paged_for(kv_cache: LayerKVCache, batch: ForwardBatch, window: int | None) -> ForwardBatch:
    """Returns the batch with the block tables of this layer's cache."""
    kv_cache.check_window(window)
    return batch.windowed if kv_cache.spec.window else batch


def _gather(stored: Tensor, scales: Tensor | None, blocks: Tensor, start: int, end: int) -> Tensor:
    """Reads positions `start` to `end` from their blocks, as [KV heads, positions, dim]."""
    past = stored[blocks] if scales is None else stored[blocks] * scales[blocks][..., None]
    return past.flatten(0, 1)[start % BLOCK_TOKENS :][: end - start].transpose(0, 1)


def _grouped_query_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Folds the query heads that share a KV head into more rows, so that no key is repeated."""
    rows, heads, dim = query.shape
    group = heads // len(keys)
    folded = query.transpose(0, 1).reshape(len(keys), group * rows, dim)
    visible = visible.repeat(group, 1)
    if cap is None and sinks is None:
        with sdpa_kernel(SDPA_KERNELS):
            output = functional.scaled_dot_product_attention(
                folded[None], keys[None], values[None], attn_mask=visible, scale=scale
            )
    else:
        scores = ((folded * scale) @ keys.mT).float()
        if cap is not None:
            scores.div_(cap).tanh_().mul_(cap)
        total = scores.masked_fill_(~visible, -torch.inf).logsumexp(2, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float().repeat_interleave(rows).view_as(total))
        output = scores.sub_(total).exp_().to(values.dtype) @ values
    return output.reshape(heads, rows, -1).transpose(0, 1)

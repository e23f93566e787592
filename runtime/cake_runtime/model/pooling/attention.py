"""Bidirectional attention over inputs that lie end to end, without padding between them."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from cake_runtime.model.attention import SDPA_KERNELS

ATTENTION = "cake_packed"

_TILE_ROWS = 128
"""Under a sliding window, this many queries share their keys, so that the cost stays linear."""


class _Tile(NamedTuple):
    """Some rows of one input, and the rows that any of them sees."""

    queries: range
    keys: range


class _Group(NamedTuple):
    """Tiles that take one call. Each has a row of `queries` and `keys`, which index the batch."""

    queries: Tensor
    keys: Tensor
    mask: Tensor | None
    """None if nothing is hidden, which lets flash attention run."""


class PackedAttention:
    """The attention of one batch. Tensors are [rows, heads, head size].

    A `window` is one more than the greatest distance at which a token sees another.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Reads the inputs in place. Neighbours of equal length share a call."""
        output, start = query.new_empty(query.shape), 0
        for length, equal in groupby(self._lengths):
            count = len(list(equal))
            queries, keys, values, outputs = (
                x[start : start + count * length].unflatten(0, (count, length)).transpose(1, 2)
                for x in (query, key, value, output)
            )
            start += count * length
            for tile in _tiles(range(length), window):
                own, seen = (slice(rows.start, rows.stop) for rows in tile)
                mask = None
                if window and window < length:
                    rows = torch.arange(length, device=query.device)
                    mask = _is_near(rows[own], rows[seen], window)
                outputs[:, :, own] = scaled_dot_product_attention(
                    queries[:, :, own], keys[:, :, seen], values[:, :, seen], mask, scale=scale
                )
        return output


class GroupedAttention(PackedAttention):
    """For a GPU, where a call costs more than a copy: tiles of similar size share one call."""

    def __init__(self, lengths: Sequence[int]) -> None:
        super().__init__(lengths)
        self._plans: dict[int | None, tuple[list[_Group], Tensor]] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._plans:
            self._plans[window] = self._plan(window, query.device)
        groups, order = self._plans[window]
        outputs = []
        for group in groups:
            gathered = query[group.queries], key[group.keys], value[group.keys]
            queries, keys, values = (x.transpose(1, 2) for x in gathered)
            with sdpa_kernel(SDPA_KERNELS):
                output = scaled_dot_product_attention(
                    queries, keys, values, group.mask, scale=scale
                )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs)[order]

    def _plan(self, window: int | None, device: torch.device) -> tuple[list[_Group], Tensor]:
        """Returns the groups, and where each of the batch's rows lies in their joined results."""
        by_size: dict[tuple[int, ...], list[_Tile]] = defaultdict(list)
        for length, end in zip(self._lengths, accumulate(self._lengths), strict=True):
            for tile in _tiles(range(end - length, end), window):
                by_size[tuple((len(rows) - 1).bit_length() for rows in tile)].append(tile)
        groups, order, joined = [], torch.empty(sum(self._lengths), dtype=torch.long), 0
        for tiles in by_size.values():
            (queries, is_query), (keys, is_key) = map(_filled, zip(*tiles, strict=True))
            mask = is_key[:, None] & _is_near(queries, keys, window) if window else is_key[:, None]
            order[queries[is_query]] = joined + is_query.flatten().nonzero()[:, 0]
            joined += queries.numel()
            needed = None if mask.all() else mask[:, None].to(device)
            groups.append(_Group(queries.to(device), keys.to(device), needed))
        return groups, order.to(device)


def _tiles(rows: range, window: int | None) -> list[_Tile]:
    if not window or len(rows) <= window:
        return [_Tile(rows, rows)]
    reach = window - 1
    return [
        _Tile(rows[at : at + _TILE_ROWS], rows[max(at - reach, 0) : at + _TILE_ROWS + reach])
        for at in range(0, len(rows), _TILE_ROWS)
    ]


def _filled(ranges: Sequence[range]) -> tuple[Tensor, Tensor]:
    """Makes the ranges equally long by repeating their last numbers, and marks the real ones."""
    starts, lasts = torch.tensor([(rows[0], rows[-1]) for rows in ranges]).T[:, :, None]
    numbers = starts + torch.arange(max(map(len, ranges)))
    return numbers.minimum(lasts), numbers <= lasts


def _is_near(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    return (queries[..., :, None] - keys[..., None, :]).abs() < window


def _packed_attention(
    _module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    cake: PackedAttention,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (torch.transpose(x[0], 0, 1) for x in (query, key, value))
    return cake(query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(ATTENTION, _packed_attention)

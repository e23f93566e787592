"""Which heads, MLP columns and tokens a rank takes."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """Shares are as even as whole units allow. `cake_planner.model.tensor_parallel` counts them."""

    rank: int
    ranks: int
    heads: int
    kv_heads: Sequence[int]
    """The whole model's, for each layer."""

    def own_kv_heads(self, layer: int) -> range:
        count = self.kv_heads[layer]
        if count >= self.ranks:
            return _share(count, self.rank, self.ranks)
        head = self.rank * count // self.ranks
        return range(head, head + 1)

    def own_heads(self, layer: int) -> range:
        """The query heads of this rank's KV heads. Ranks with the same KV head divide them."""
        count, kv_heads = self.kv_heads[layer], self.own_kv_heads(layer)
        group, sharers = self.heads // count, max(self.ranks // count, 1)
        own = _share(len(kv_heads) * group, self.rank % sharers, sharers)
        return range(self.heads)[kv_heads.start * group :][own.start : own.stop]

    def own_band(self, layer: int, width: int, unit: int) -> range:
        """Part of an MLP's width. The ranks take turns at the wider bands, to even out memory."""
        units = _share(-(-width // unit), (self.rank + layer) % self.ranks, self.ranks)
        return range(width)[units.start * unit : units.stop * unit]

    def own_tokens(self, vocabulary: int) -> range:
        return _share(vocabulary, self.rank, self.ranks)


def _share(count: int, index: int, shares: int) -> range:
    return range(count * index // shares, count * (index + 1) // shares)

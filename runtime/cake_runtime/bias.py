"""A logit bias that is cheap to copy, to compare with an earlier copy, and to upload. Pure.

Frequency and presence penalties give a bias an entry for each token of the reply, and a step
changes only one or two. So copies share a base that never changes, and each has its own changes.
"""

from array import array
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

_MAX_CHANGES = 32
"""With more than this, a bias gets a new base."""


@dataclass
class _Base:
    entries: dict[int, float]

    @cached_property
    def columns(self) -> tuple[dict[int, int], "array[int]", "array[float]"]:
        """Each token's index, the tokens and the values."""
        tokens, values = list(self.entries), list(self.entries.values())
        indices = {token: index for index, token in enumerate(tokens)}
        return indices, array("q", tokens), array("f", values)


class Bias(MutableMapping[int, float]):
    __slots__ = ("_base", "_changes")
    _base: _Base
    _changes: dict[int, float]

    def __init__(self, entries: Mapping[int, float]) -> None:
        if type(entries) is Bias:
            self._base, self._changes = entries._base, entries._changes.copy()
        else:
            self._rebase(dict(entries))

    def as_dict(self) -> dict[int, float]:
        return self._base.entries | self._changes

    def as_arrays(self) -> tuple["array[int]", "array[float]"]:
        indices, tokens, values = self._base.columns
        tokens, values = tokens[:], values[:]
        for token, value in self._changes.items():
            if token in indices:
                values[indices[token]] = value
            else:
                tokens.append(token)
                values.append(value)
        return tokens, values

    def since(self, earlier: "Bias") -> tuple[dict[int, float], list[int]]:
        """The entries that are new or have changed, and the tokens that have left."""
        old, new = earlier._changes, self._changes
        if earlier._base is not self._base or not old.keys() <= new.keys():
            old, new = earlier.as_dict(), self.as_dict()
        changed = {token: value for token, value in new.items() if value != old.get(token)}
        return changed, [] if old.keys() <= new.keys() else list(old.keys() - new.keys())

    def __getitem__(self, token: int) -> float:
        return (self._changes if token in self._changes else self._base.entries)[token]

    def __setitem__(self, token: int, value: float) -> None:
        self |= {token: value}

    def __delitem__(self, token: int) -> None:
        entries = self.as_dict()
        del entries[token]
        self._rebase(entries)

    def __ior__(self, entries: Mapping[int, float]) -> Self:
        self._changes.update(entries)
        if len(self._changes) > _MAX_CHANGES:
            self._rebase(self.as_dict())
        return self

    def __or__(self, entries: Mapping[int, float]) -> "Bias":
        return Bias(self).__ior__(entries)

    def __iter__(self) -> Iterator[int]:
        return iter(self.as_dict())

    def __len__(self) -> int:
        base = self._base.entries
        return len(base) + len(self._changes) - sum(map(base.__contains__, self._changes))

    def __bool__(self) -> bool:
        return bool(self._changes or self._base.entries)

    def __repr__(self) -> str:
        return f"Bias({self.as_dict()})"

    def _rebase(self, entries: dict[int, float]) -> None:
        self._base, self._changes = _Base(entries), {}

"""The unverified tokens that may follow a request's own, and how likely each is. Pure."""

import math
from bisect import bisect_right
from itertools import accumulate
from operator import mul
from typing import NamedTuple

MAX_GUESSES = 64

_LEARNING_RATE = 0.08
_MEMORY_TOKENS = 200
"""An acceptance rate that nothing confirms returns to its prior over about this many tokens. So a
source that has been given up is tried again."""


class Source(NamedTuple):
    """A kind of guess, which has an acceptance rate of its own."""

    proposer: str
    least: float
    """The shortest n-gram, or the draft model's lowest probability, that is of this kind."""
    prior: float


NGRAMS = [Source("ngram", *kind) for kind in [(2, 0.25), (3, 0.4), (4, 0.55), (6, 0.75), (12, 0.9)]]
CONFIDENCES = [
    Source("model", *kind)
    for kind in [(0, 0.35), (0.3, 0.55), (0.5, 0.72), (0.7, 0.87), (0.9, 0.97)]
]
DRAFT_MODEL = Source("model", -1, 0.7)
"""All of the draft model's guesses together, which is all that is known of its next one."""


def source_for(sources: list[Source], evidence: float) -> Source:
    return sources[max(bisect_right(sources, evidence, key=lambda source: source.least) - 1, 0)]


class Guesses:
    __slots__ = ("_chances", "_rates", "_sources", "_verified", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._sources: list[Source] = []
        self._chances: list[float] = []
        """That each guess is right, if all before it are."""
        self._rates: dict[Source, tuple[float, int]] = {}
        """Each source's acceptance rate, and the value of `_verified` when that was measured."""
        self._verified = 0

    def __len__(self) -> int:
        return len(self.tokens)

    def chances(self) -> list[float]:
        """For each guess, the chance that it and all before it are right."""
        return list(accumulate(self._chances, mul))

    def chance(self) -> float:
        """That all are right."""
        return math.prod(self._chances)

    def rate(self, source: Source) -> float:
        rate, measured = self._rates.get(source, (source.prior, 0))
        weight = math.exp((measured - self._verified) / _MEMORY_TOKENS)
        return source.prior + (rate - source.prior) * weight

    def append(self, token: int, source: Source) -> None:
        self.tokens.append(token)
        self._sources.append(source)
        self._chances.append(self.rate(source))

    def truncate(self, length: int) -> None:
        del self.tokens[length:], self._sources[length:], self._chances[length:]

    def verify(self, token: int) -> bool:
        """Takes the request's next token, and returns whether it was guessed."""
        self._verified += 1
        if not self.tokens:
            return False
        is_right, source = token == self.tokens[0], self._sources[0]
        for each in (source, DRAFT_MODEL) if source in CONFIDENCES else (source,):
            rate = self.rate(each)
            self._rates[each] = rate + (is_right - rate) * _LEARNING_RATE, self._verified
        count = 1 if is_right else len(self.tokens)
        del self.tokens[:count], self._sources[:count], self._chances[:count]
        return is_right

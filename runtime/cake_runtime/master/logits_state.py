"""The state behind one request's logits processors: penalties, bias, grammar and logprobs.

It advances only on accepted tokens, so a preemption or a failover does not change it.
"""

import struct
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cake_runtime.batch import LogitsParams, PromptScores, PromptScoring, TokenLogprobs

_ALTERNATIVE = struct.Struct("<Id")
SCORE_BYTES = 256
"""The memory of the objects around one token's packed alternatives."""
NOT_FINITE_ERROR = (
    "the model produced NaN or infinity; if it runs in float16, try bfloat16 or float32"
)
_OLDER_WORKER = "a worker is too old for {}; give the master and its workers the same release"
"""An older worker drops the fields that it does not know, which shows only in the result."""


class PackedAlternatives(Sequence[tuple[int, float]]):
    """A token's alternatives, in a tenth of the memory that a list of tuples takes."""

    __slots__ = ("packed",)

    def __init__(self, packed: bytes) -> None:
        self.packed = packed

    @classmethod
    def of(cls, alternatives: Iterable[tuple[int, float]]) -> "PackedAlternatives":
        if isinstance(alternatives, cls):
            return alternatives
        return cls(b"".join(_ALTERNATIVE.pack(*pair) for pair in alternatives))

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return _ALTERNATIVE.iter_unpack(self.packed)

    def __len__(self) -> int:
        return len(self.packed) // _ALTERNATIVE.size

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __eq__(self, other: object) -> bool:
        return list(self) == other


class Grammar(Protocol):
    @property
    def mask(self) -> bytes | None:
        """The bitmask of the tokens that may come next, or None while it is being computed."""

    def advance(self, token: int) -> str:
        """Accepts a token. Returns an error if no token can follow it, and else ""."""


@dataclass(frozen=True, slots=True)
class LogitsSettings:
    bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    top_logprobs: int | None = None
    window: int | None = None
    """How many of the latest tokens the repetition penalty applies to. None means all."""
    prompt_logprobs: bool = False
    """Whether the prompt's tokens are scored too, each with `top_logprobs` alternatives."""
    min_tokens: int = 0
    """How many tokens the reply must have before one of `end_tokens` may be sampled."""
    end_tokens: Collection[int] = field(default=(), compare=False)
    """They do nothing without `min_tokens`, so they make no settings differ from the defaults."""


class LogitsState:
    def __init__(
        self,
        prompt: Sequence[int],
        logits_settings: LogitsSettings,
        grammar: Grammar | None = None,
        charge: Callable[[int], str] = lambda size: "",
    ) -> None:
        """`charge` is given the bytes of each token's logprobs, and may return an error."""
        self.scores: list[TokenLogprobs] = []
        """The log-probabilities of each token of the reply, if the request asked for them."""
        self.prompt_scores: list[TokenLogprobs] = []
        """The same for each token of the prompt but the first. It is complete before the reply has
        a token."""
        self._targets = list(prompt[1:]) if logits_settings.prompt_logprobs else []
        self._length = len(prompt)
        self._min_length = len(prompt) + logits_settings.min_tokens
        self._end_tokens = sorted(token for token in logits_settings.end_tokens if token >= 0)
        self._settings = logits_settings
        self._grammar, self._charge = grammar, charge
        self._counted = LogitsParams(
            bias=dict(logits_settings.bias),
            frequency_penalty=logits_settings.frequency_penalty,
            presence_penalty=logits_settings.presence_penalty,
            undrawn=list(logits_settings.bias) if logits_settings.presence_penalty else [],
        )
        penalised = prompt if logits_settings.repetition_penalty != 1 else ()
        self._seen = (
            deque(penalised, logits_settings.window) if logits_settings.window else set(penalised)
        )
        self._counting = bool(logits_settings.frequency_penalty or logits_settings.presence_penalty)

    @property
    def takes_drafts(self) -> bool:
        """Whether speculation is allowed. A mask or a counted penalty holds for the next token
        only."""
        return not (self._grammar or self._counting)

    @property
    def has_grammar(self) -> bool:
        return self._grammar is not None

    @property
    def awaits_mask(self) -> bool:
        return self._grammar is not None and self._grammar.mask is None

    @property
    def unscored(self) -> range:
        """The positions whose logits `prompt_scores` still needs."""
        return range(len(self.prompt_scores), len(self._targets))

    def scoring(self, start: int, end: int) -> PromptScoring | None:
        """What a chunk of these positions must score. A replay scores no position twice."""
        targets = self._targets[max(start, len(self.prompt_scores)) : end]
        return PromptScoring(targets, self._settings.top_logprobs or 0) if targets else None

    def add_prompt_scores(self, scoring: PromptScoring, scores: PromptScores) -> str:
        """Records a chunk's scores. Returns an error if the request cannot go on, and else ""."""
        if len(scores) != len(scoring.targets):
            return _OLDER_WORKER.format("the log-probabilities of a prompt")
        for score in scores:
            if error := self._keep(score, self.prompt_scores) if score else NOT_FINITE_ERROR:
                return error
        return ""

    def params(self) -> LogitsParams:
        mask = self._grammar.mask if self._grammar else b""
        assert mask is not None
        return LogitsParams(
            repetition_penalty=self._settings.repetition_penalty,
            seen=list(self._seen),
            bias=dict(self._counted.bias),
            mask=mask,
            top_logprobs=self._settings.top_logprobs,
            window=self._settings.window,
            frequency_penalty=self._settings.frequency_penalty,
            presence_penalty=self._settings.presence_penalty,
            undrawn=list(self._counted.undrawn),
            end_tokens=self._barred(),
            min_length=self._min_length,
        )

    def advance(self, token: int, score: TokenLogprobs | None) -> str:
        """Records an accepted token. Returns an error if the reply cannot go on, and else ""."""
        if token in self._end_tokens and self._barred():
            return _OLDER_WORKER.format("min_tokens")
        if self._settings.top_logprobs is not None:
            if score is None:
                return "the last stage sent no log-probabilities"
            if error := self._keep(score, self.scores):
                return error
        self.replay(token)
        return self._grammar.advance(token) if self._grammar else ""

    def replay(self, token: int) -> None:
        """Counts a token of the reply for the penalties and `min_tokens`, and for nothing else."""
        self._length += 1
        if isinstance(self._seen, deque):
            self._seen.append(token)
        elif self._seen:
            self._seen.add(token)
        self._counted.count(token)

    def _barred(self) -> list[int]:
        """The end tokens, while the reply is too short and its grammar allows another token."""
        if self._length >= self._min_length:
            return []
        mask = self._grammar and self._grammar.mask
        return [] if mask and not _allows_other_than(mask, self._end_tokens) else self._end_tokens

    def _keep(self, score: TokenLogprobs, scores: list[TokenLogprobs]) -> str:
        if error := self._charge(SCORE_BYTES + len(score.top) * _ALTERNATIVE.size):
            return error
        scores.append(TokenLogprobs(score.logprob, PackedAlternatives.of(score.top)))
        return ""


def _allows_other_than(mask: bytes, tokens: Iterable[int]) -> bool:
    others = bytearray(mask)
    for token in tokens:
        if token < 8 * len(others):
            others[token // 8] &= ~(1 << token % 8)
    return others.count(0) < len(others)

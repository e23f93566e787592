"""The state behind one request's logits processors: penalties, bias, grammar and logprobs.

It advances only on accepted tokens, so a preemption or a failover does not change it.
"""

import struct
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from cake_runtime.batch import (
    LogitsParams,
    PromptScores,
    PromptScoring,
    TokenLogprobs,
    allows,
    may_bar,
)
from cake_runtime.bias import Bias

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


@runtime_checkable
class LookAheadGrammar(Grammar, Protocol):
    """A grammar that also gives the masks that follow guesses, without accepting them."""

    @property
    def awaits_look_ahead(self) -> bool:
        """Whether masks have been asked for, and are still being computed."""

    def look_ahead(self, guesses: Sequence[int]) -> None:
        """Asks for the mask after each guess. Some may never come."""

    def masks(self, guesses: Sequence[int]) -> list[bytes]:
        """`mask`, and then the mask after each guess, as far as they are known."""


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
        self._ahead = grammar if isinstance(grammar, LookAheadGrammar) else None
        self._counted = LogitsParams(
            bias=Bias(logits_settings.bias),
            frequency_penalty=logits_settings.frequency_penalty,
            presence_penalty=logits_settings.presence_penalty,
            undrawn=list(logits_settings.bias) if logits_settings.presence_penalty else [],
        )
        penalised = prompt if logits_settings.repetition_penalty != 1 else ()
        window = logits_settings.window
        self._seen = array("i", penalised[-window:] if window else dict.fromkeys(penalised))
        """Each step copies it and compares it with the last step's. So it is an array, and seldom
        changes but at its end."""
        self._distinct = set(() if window else self._seen)

    @property
    def takes_drafts(self) -> bool:
        """Whether workers below `FeatureLevel.SPECULATION` can verify this request's drafts. They
        apply one mask and one bias to all of a chunk's rows."""
        return not (self._grammar or self._counted.counts)

    @property
    def has_grammar(self) -> bool:
        return self._grammar is not None

    @property
    def awaits_mask(self) -> bool:
        return self._grammar is not None and self._grammar.mask is None

    @property
    def awaits_look_ahead(self) -> bool:
        return self._ahead is not None and self._ahead.awaits_look_ahead

    def look_ahead(self, guesses: Sequence[int]) -> None:
        """Takes the present guesses after the accepted tokens, and asks for their masks."""
        if self._ahead:
            self._ahead.look_ahead(guesses)

    def masked(self, guesses: Sequence[int]) -> int:
        """How many leading guesses may be sent: each is allowed, and the next mask is known."""
        return max(len(self._masks(guesses)) - 1, 0) if self._grammar else len(guesses)

    def refused(self, guesses: Sequence[int]) -> int | None:
        """The index of the first guess that a known mask forbids."""
        if not self._grammar or not (masks := self._masks(guesses)):
            return None
        last = len(masks) - 1
        return last if last < len(guesses) and not allows(masks[last], guesses[last]) else None

    def mask_after(self, guesses: Sequence[int]) -> bytes | None:
        """The mask that follows the guesses, if it is known. It is empty without a grammar."""
        if not self._grammar:
            return b""
        masks = self._masks(guesses)
        return masks[-1] if len(masks) > len(guesses) else None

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

    def params(self, pending: Sequence[int] = (), drafts: Sequence[int] = ()) -> LogitsParams:
        """`pending` are the guesses up to and including a chunk's first token, and `drafts` are its
        other tokens. All of them must be `masked`."""
        masks = [b""]
        if self._grammar:
            masks = self._masks([*pending, *drafts])[len(pending) :]
            assert len(masks) == 1 + len(drafts)
        params = LogitsParams(
            repetition_penalty=self._settings.repetition_penalty,
            seen=self._seen + array("i", pending) if self._seen else [],
            bias=Bias(self._counted.bias) if self._counted.bias else {},
            mask=masks[0],
            top_logprobs=self._settings.top_logprobs,
            window=self._settings.window,
            frequency_penalty=self._settings.frequency_penalty,
            presence_penalty=self._settings.presence_penalty,
            undrawn=list(self._counted.undrawn),
            end_tokens=self._barred(masks, len(pending)),
            min_length=self._min_length,
            draft_masks=masks[1:],
        )
        for token in pending:
            params.count(token)
        return params

    def advance(self, token: int, score: TokenLogprobs | None) -> str:
        """Records an accepted token. Returns an error if the reply cannot go on, and else ""."""
        if token in self._end_tokens and self._barred(self._masks(()) if self._grammar else [b""]):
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
        if self._seen and token not in self._distinct:
            self._seen.append(token)
            if not (window := self._settings.window):
                self._distinct.add(token)
            elif len(self._seen) > 2 * window:
                del self._seen[:-window]
        self._counted.count(token)

    def _masks(self, guesses: Sequence[int]) -> list[bytes]:
        """The mask before each guess and after the last, up to an unknown or a forbidden one."""
        assert self._grammar
        if self._ahead:
            masks = self._ahead.masks(guesses)
        else:
            masks = [] if self._grammar.mask is None else [self._grammar.mask]
        for index, (mask, guess) in enumerate(zip(masks, guesses, strict=False)):
            if not allows(mask, guess):
                return masks[: index + 1]
        return masks

    def _barred(self, masks: Iterable[bytes], pending: int = 0) -> list[int]:
        """The end tokens, while the reply is too short and its grammar allows another token."""
        if self._length + pending >= self._min_length:
            return []
        return self._end_tokens if any(may_bar(mask, self._end_tokens) for mask in masks) else []

    def _keep(self, score: TokenLogprobs, scores: list[TokenLogprobs]) -> str:
        if error := self._charge(SCORE_BYTES + len(score.top) * _ALTERNATIVE.size):
            return error
        scores.append(TokenLogprobs(score.logprob, PackedAlternatives.of(score.top)))
        return ""

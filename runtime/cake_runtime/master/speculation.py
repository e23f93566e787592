"""Decides which guesses are worth making, waiting for and verifying. Pure.

A guess is worth a cost if the chance that it is accepted, times what a token takes at present, is
greater. Both sides are measured, so speculation backs off under load and on surprising text.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from cake_runtime.master.guesses import DRAFT_MODEL, MAX_GUESSES, NGRAMS, Source, source_for
from cake_runtime.master.limits import MAX_DRAFT_ROWS, BatchLimits
from cake_runtime.master.request import Request, ScheduledBatch
from cake_runtime.master.step_costs import Mean, StepCosts

MIN_CHANCE = 0.05
_FREE_ROWS = 1.5
"""In units of `BatchLimits.draft_rows`: a CPU takes about 1.3 steps for four rows."""
_BATCH_CHANCE = 0.25
"""The chance that a speculative batch needs when every stage but one has a stream to serve."""
_DRAFT_SHARE = 0.12
"""Until a draft model's step has been timed, it counts as this share of the served model's."""
_STALE_STEPS = 200
"""A draft model's cost is forgotten after this many steps without it. So one that was too slow for
a while is tried again."""


@dataclass
class DraftModel:
    """What the policy knows of a draft model that is ready."""

    costs: StepCosts
    context: int
    stage: int | None = 0
    """The index of the stage whose device it shares, if any."""
    is_answering: bool = True
    """While it is late or has failed, requests run as if there were none."""
    missed_steps: int = 0
    """How many steps the served model has taken since the draft model's last."""


class SpeculationPolicy:
    def __init__(self, ngrams: bool = True, pipelined: bool = True) -> None:
        self.draft: DraftModel | None = None
        self.outcomes = {"accepted": 0, "rejected": 0}
        """Counts of the guesses that were sent to the stages."""
        self._ngrams, self._pipelined = ngrams, pipelined
        self.reset(1, BatchLimits())

    def reset(self, depth: int, limits: BatchLimits) -> None:
        self._depth, self._limits = max(depth, 1), limits
        self.costs = StepCosts(_FREE_ROWS * limits.draft_rows, self._depth)
        self._streams, self._busy_stages = 0, set[int]()
        self._rows, self._tokens = Mean(1), Mean(1)

    def observe_load(self, streams: int) -> None:
        self._streams = streams

    def observe_progress(self, shares: Iterable[float]) -> None:
        """Takes how much of its way through the pipeline each batch in flight has gone."""
        self._busy_stages = {min(int(share * self._depth), self._depth - 1) for share in shares}

    def observe_step(self, batch: ScheduledBatch, tokens: int) -> None:
        """Takes a decoding batch that was still wanted, and how many tokens it gave."""
        self._rows.add(batch.rows)
        self._tokens.add(tokens)
        if draft := self.draft:
            draft.missed_steps += 1
            if draft.missed_steps == _STALE_STEPS:
                draft.costs.reset()

    @property
    def spare_rows(self) -> int:
        """How many draft tokens a batch may have, beside a row for each of its requests."""
        rows, used = self._limits.draft_rows, self._batch_streams
        if self.costs.is_measured and used < rows:  # The measured cost then sets the real limit.
            rows = min(2 * rows, MAX_DRAFT_ROWS)
        return max(rows - used, 0)

    @property
    def pipelines(self) -> bool:
        """Whether some stages are idle, and should verify further guesses."""
        can = self._pipelined and self._limits.cancels and self.costs.is_measured
        return can and max(self._streams, 1) < self._depth

    def extend(self, request: Request) -> None:
        """Adds the n-gram guesses that beat the draft model's, and shows the grammar the chain."""
        guesses = request.guesses
        if self._ngrams and self.spare_rows and self._takes_drafts(request):
            least = guesses.rate(DRAFT_MODEL) if self._uses_model(request) else 0
            while self._extend_by_ngram(request, least):
                pass
        if state := request.logits_state:
            if (refused := state.refused(guesses.tokens)) is not None:
                guesses.truncate(refused)
            state.look_ahead(guesses.tokens)

    def add(self, request: Request, token: int, source: Source) -> None:
        if self._room(request):
            request.guesses.append(token, source)
            self.extend(request)

    def drafts(self, request: Request, most: int) -> list[int]:
        """The guesses to verify in the request's next chunk, after that chunk's first token.

        If that token is a guess too, their cost matters only if it is right.
        """
        guesses, sent = request.guesses, 1 - request.unsent
        if not (guesses and self._takes_drafts(request)):
            return []
        least = max(self.costs.row / self._token_seconds, MIN_CHANCE)
        chances = guesses.chances()
        if 0 < sent < len(chances):
            least *= chances[sent - 1]
        count = sum(chance >= least for chance in chances)
        if state := request.logits_state:
            count = min(count, state.masked(guesses.tokens))
        return guesses.tokens[sent:count][: max(most, 0)]

    def continues(self, request: Request, overlap: float) -> bool:
        """Whether the guess after the request's rows in flight is worth a batch of its own.

        If an earlier guess is wrong, that batch may delay the correction, or another stream.
        """
        guesses, index, state = request.guesses, -request.unsent, request.logits_state
        if not (request.is_prefilled and 0 <= index < len(guesses)):
            return False
        if state and state.masked(guesses.tokens) <= index:
            return False
        return guesses.chances()[index] >= max(overlap, _BATCH_CHANCE * self._streams / self._depth)

    def model_users(self, requests: Sequence[Request]) -> list[Request]:
        return list(filter(self._uses_model, requests)) if self.draft and self.spare_rows else []

    def _uses_model(self, request: Request) -> bool:
        """Whether the draft model's first guess would pay for this request."""
        draft = self.draft
        if not (draft and draft.is_answering and self.costs.is_measured and self.spare_rows):
            return False
        if not request.is_prefilled:  # It would delay the first token.
            return False
        if len(request.tokens) + MAX_GUESSES >= draft.context or not self._takes_drafts(request):
            return False
        streams = self._batch_streams
        cost = self.draft_seconds + streams * self.costs.row
        return request.guesses.rate(DRAFT_MODEL) * self.costs.latency(streams) > cost

    def awaited(self, requests: Sequence[Request], skipped: int = 0) -> list[Request]:
        """Of the `requests` that use the draft model, those whose next guess a batch waits for.

        With `skipped`, it is about a later guess.
        """
        ready = [request for request in requests if request.unsent == 1]
        value = self._token_seconds
        gains = {
            request: gain
            for request in ready
            if (len(request.guesses) + skipped) * len(ready) < self.spare_rows
            and (gain := self._next_chance(request, skipped) * value - self.costs.row) > 0
        }
        return list(gains) if sum(gains.values()) > self.draft_seconds else []

    def drafted_ahead(self, requests: Sequence[Request], skipped: int = 0) -> list[Request]:
        """Those whose next guess is made while the stages work."""
        stage = self.draft.stage if self.draft else None
        # The first stage's device can either make guesses or verify them.
        if stage == 0 or not (self.pipelines or (self._pipelined and stage is None)):
            return []
        least = max(self.draft_seconds / self.costs.latency(1), MIN_CHANCE)
        if stage in self._busy_stages:  # Both would be slowed.
            least = max(least, 2 * self.draft_seconds / self._token_seconds)
        return [request for request in requests if self._next_chance(request, skipped) >= least]

    @property
    def _batch_streams(self) -> int:
        return math.ceil(max(self._streams, 1) / self._depth)

    @property
    def draft_seconds(self) -> float:
        if self.draft and self.draft.costs.is_measured:
            return self.draft.costs.compute(self._batch_streams)
        return _DRAFT_SHARE * self.costs.compute(1)

    @property
    def _token_seconds(self) -> float:
        """The time that one more token in a batch saves."""
        rows = round(self._rows.value)
        seconds = self.costs.latency(rows)
        if self.pipelines:
            # The next batch comes much sooner, unless its guesses must wait for a stage's device.
            stage = self.draft.stage if self.draft else None
            periods = 1 if stage is None else max(self._depth - stage, 1)
            seconds = min(seconds, self.costs.period(rows) * periods)
        if self.draft:
            seconds += self.draft_seconds * max(rows / self._batch_streams - 1, 0)
        return seconds / self._tokens.value

    def _next_chance(self, request: Request, skipped: int) -> float:
        guesses = request.guesses
        if self._room(request) <= skipped:
            return 0
        return guesses.chance() * guesses.rate(DRAFT_MODEL) ** (1 + skipped)

    def _takes_drafts(self, request: Request) -> bool:
        return self._limits.cancels or not request.logits_state or request.logits_state.takes_drafts

    def _room(self, request: Request) -> int:
        """How many more guesses the request may have."""
        guesses = request.guesses.tokens
        if guesses and guesses[-1] in request.end_tokens:
            return 0
        return max(min(MAX_GUESSES, request.limit - len(request.tokens) - 1) - len(guesses), 0)

    def _extend_by_ngram(self, request: Request, least_rate: float) -> bool:
        """Returns whether the match has reached the end of the text, and so may repeat."""
        guesses, chance = request.guesses, request.guesses.chance()
        if not (room := self._room(request)):
            return False
        length, following = request.proposer.match(request.tokens, guesses.tokens, room)
        for index, token in enumerate(map(ord, following)):
            rate = guesses.rate(source := source_for(NGRAMS, length + index))
            if rate < least_rate or (chance := chance * rate) < MIN_CHANCE:
                return False
            guesses.append(token, source)
            if token in request.end_tokens:
                return False
        return bool(following)

"""Turns the tokens of one reply into text updates, for streaming and non-streaming responses."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from cake_runtime.api.text.detokenizer import Detokenizer, StopStringFilter
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.parsers.output_parser import OutputParser, OutputPart
from cake_runtime.batch import TokenLogprobs
from cake_runtime.master.scheduler import Request

_SLICE_TOKENS = 64
UNSCORED = TokenLogprobs(math.nan, ())
"""The score of a prompt's first token, which nothing predicts."""


class ReplyUpdate(NamedTuple):
    choice: int
    parts: list[OutputPart]
    scores: list[tuple[int, TokenLogprobs]]
    finish_reason: str | None = None
    """Set only on the last update, which carries nothing else."""


class Reply:
    """Runs one choice's tokens through the detokenizer, the stop strings and the output parser."""

    def __init__(
        self,
        choice: int,
        request: Request,
        detokenizer: Detokenizer,
        stops: Sequence[str],
        output_grammar: OutputGrammar,
        min_tokens: int = 0,
        scores_prompt: bool = False,
        empty: bool = False,
    ) -> None:
        """An `empty` reply drops the one token that the engine samples after any prompt."""
        self.choice, self.request = choice, request
        self.prompt_tokens, self.reply_tokens = len(request.tokens), 0
        self.reasoning_tokens = 0
        self.finish: str | None = None
        """The finish reason, set after the last token has been read."""
        self._detokenizer = detokenizer
        self._stop_filter = StopStringFilter(stops)
        self._parser = OutputParser(output_grammar)
        self._min_tokens, self._scores_prompt, self._empty = min_tokens, scores_prompt, empty
        self._parsed_tokens = 0
        self._logprobs = request.logits_state.scores if request.logits_state else []
        self._held_logprobs: list[tuple[int, TokenLogprobs]] = []
        """Logprobs are held back with their text, so that a stop string's are never sent."""
        self._has_tool_call = False

    @property
    def stop_string(self) -> str | None:
        return self._stop_filter.matched

    async def updates(
        self, arrivals: AsyncIterator[list[int]], cancel: Callable[[Request], None]
    ) -> AsyncIterator[ReplyUpdate]:
        """The first update comes with the first token, even if its text is held back."""
        async for tokens in _in_slices(arrivals):
            update, first = ReplyUpdate(self.choice, [], []), not self.reply_tokens
            if first and self._scores_prompt:
                async for prompt_update in self._prompt_updates():
                    yield prompt_update
            if self._empty:
                break
            for token in tokens:
                self._push(token, update)
            if first or update.parts or update.scores:
                yield update
            if self._stop_filter.stopped:
                cancel(self.request)
                break
        rest = ReplyUpdate(self.choice, [], [])
        if not self._stop_filter.stopped:
            self._add(self._filtered(self._detokenizer.flush()) + self._stop_filter.flush(), rest)
        self._add_parts(self._parser.flush(), rest)
        if rest.parts or rest.scores:
            yield rest
        self.finish = self._finish_reason()
        yield ReplyUpdate(self.choice, [], [], self.finish)

    def _finish_reason(self) -> str | None:
        if self._empty:
            return "length"
        if self._stop_filter.stopped:
            return "stop"
        finish = self.request.finish
        return "tool_calls" if self._has_tool_call and finish == "stop" else finish

    async def _prompt_updates(self) -> AsyncIterator[ReplyUpdate]:
        assert self.request.logits_state
        scores = [UNSCORED, *self.request.logits_state.prompt_scores]
        scored = list(zip(self.request.tokens[: self.prompt_tokens], scores, strict=True))
        for start in range(0, len(scored), _SLICE_TOKENS):
            yield ReplyUpdate(self.choice, [], scored[start : start + _SLICE_TOKENS])
            await asyncio.sleep(0)

    def _push(self, token: int, update: ReplyUpdate) -> None:
        if self._stop_filter.stopped:
            return
        self.reply_tokens += 1
        if token in self.request.end_tokens:
            return
        if self._logprobs:
            self._held_logprobs.append((token, self._logprobs[self.reply_tokens - 1]))
        if piece := self._filtered(self._detokenizer.push(token)):
            self._add(piece, update)

    def _filtered(self, piece: str) -> str:
        return self._stop_filter.push(piece) if self.reply_tokens > self._min_tokens else piece

    def _add(self, piece: str, update: ReplyUpdate) -> None:
        if self._held_logprobs:
            update.scores.extend(self._held_logprobs)
            self._held_logprobs.clear()
        self._add_parts(self._parser.push(piece), update)

    def _add_parts(self, parts: list[OutputPart], update: ReplyUpdate) -> None:
        if parts:
            if parts[0].kind == "reasoning_content":
                self.reasoning_tokens += self.reply_tokens - self._parsed_tokens
            self._parsed_tokens = self.reply_tokens
            self._has_tool_call = self._has_tool_call or any(part.kind == "name" for part in parts)
            update.parts.extend(parts)


async def _in_slices(arrivals: AsyncIterator[list[int]]) -> AsyncIterator[list[int]]:
    """Tokens pile up behind a slow reader. Handling them all at once would stall other streams."""
    async for tokens in arrivals:
        for start in range(0, len(tokens), _SLICE_TOKENS):
            if start:
                await asyncio.sleep(0)
            yield tokens[start : start + _SLICE_TOKENS]


def usage(replies: Sequence[Reply], per_prompt: int) -> dict[str, Any]:
    """The `usage` object of a response. A prompt counts once, however many choices it has."""
    first_choices = replies[::per_prompt]
    prompt = sum(reply.prompt_tokens for reply in first_choices)
    completion = sum(reply.reply_tokens for reply in replies)
    cached = sum(reply.request.cached_tokens or 0 for reply in first_choices)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": sum(r.reasoning_tokens for r in replies)},
    }

"""Turns the tokens of one reply into text updates, for streaming and non-streaming responses."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from cake_runtime.api.text.detokenizer import Detokenizer, StopStringFilter
from cake_runtime.api.text.output_grammar import OutputGrammar
from cake_runtime.api.text.output_parser import OutputParser, OutputPart
from cake_runtime.batch import TokenLogprobs
from cake_runtime.master.scheduler import Request

_SLICE_TOKENS = 64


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
    ) -> None:
        self.choice, self.request = choice, request
        self.prompt_tokens, self.reply_tokens = len(request.tokens), 0
        self.finish: str | None = None
        """The finish reason, set after the last token has been read."""
        self._detokenizer = detokenizer
        self._stop_filter = StopStringFilter(stops)
        self._parser = OutputParser(output_grammar)
        self._logprobs = request.logits_state.scores if request.logits_state else []
        self._held_logprobs: list[tuple[int, TokenLogprobs]] = []
        """Logprobs are held back with their text, so that a stop string's are never sent."""
        self._has_tool_call = False

    async def updates(
        self, arrivals: AsyncIterator[list[int]], cancel: Callable[[Request], None]
    ) -> AsyncIterator[ReplyUpdate]:
        async for tokens in _in_slices(arrivals):
            update = ReplyUpdate(self.choice, [], [])
            for token in tokens:
                self._push(token, update)
            if update.parts or update.scores:
                yield update
            if self._stop_filter.stopped:
                cancel(self.request)
                break
        rest = ReplyUpdate(self.choice, [], [])
        if not self._stop_filter.stopped:
            self._add(
                self._stop_filter.push(self._detokenizer.flush()) + self._stop_filter.flush(), rest
            )
        self._record(self._parser.flush(), rest)
        if rest.parts or rest.scores:
            yield rest
        finish: str | None = "stop" if self._stop_filter.stopped else self.request.finish
        if self._has_tool_call and finish == "stop" and not self._stop_filter.stopped:
            finish = "tool_calls"
        self.finish = finish
        yield ReplyUpdate(self.choice, [], [], finish)

    def _push(self, token: int, update: ReplyUpdate) -> None:
        if self._stop_filter.stopped:
            return
        self.reply_tokens += 1
        if token in self.request.end_tokens:
            return
        if self._logprobs:
            self._held_logprobs.append((token, self._logprobs[self.reply_tokens - 1]))
        if piece := self._stop_filter.push(self._detokenizer.push(token)):
            self._add(piece, update)

    def _add(self, piece: str, update: ReplyUpdate) -> None:
        if self._held_logprobs:
            update.scores.extend(self._held_logprobs)
            self._held_logprobs.clear()
        self._record(self._parser.push(piece), update)

    def _record(self, parts: list[OutputPart], update: ReplyUpdate) -> None:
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
    }

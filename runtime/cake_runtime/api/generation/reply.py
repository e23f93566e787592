"""Turns the tokens of one reply into text updates, for streaming and non-streaming responses."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence

from cake_runtime.api.errors import CannotResume
from cake_runtime.api.generation.resume import ChoiceProgress
from cake_runtime.api.generation.updates import UNSCORED, ReplyUpdate, ResumableUpdate
from cake_runtime.api.text.detokenizer import Detokenizer, StopStringFilter
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.parsers.output_parser import OutputParser, OutputPart
from cake_runtime.batch import TokenLogprobs
from cake_runtime.master.scheduler import Request

_SLICE_TOKENS = 64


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
        self.replayed_tokens = 0
        """How many of the reply's tokens another master generated."""
        self._output_tokens = self._reported_tokens = 0
        """The reply's length when text last reached the parser, and at the last resumable update.
        Tokens beyond the first have left no trace, not even a logprob."""

    @property
    def cached_tokens(self) -> int:
        return self.request.cached_tokens or 0

    @property
    def stop_string(self) -> str | None:
        return self._stop_filter.matched

    async def replay(self, tokens: Sequence[int], progress: ChoiceProgress) -> None:
        """Takes the tokens whose output the client already has, before the engine gets the request.

        The grammar has replayed them itself.
        """
        request, update = self.request, ReplyUpdate(self.choice, [], [])
        for count, token in enumerate(tokens, 1):
            if token in request.end_tokens:
                raise CannotResume("it has already ended")
            request.tokens.append(token)
            if request.logits_state:
                request.logits_state.replay(token)
            self._push(token, update)
            if not count % _SLICE_TOKENS:
                await asyncio.sleep(0)
        characters = sum(len(part.text) for part in update.parts)
        if self._stop_filter.stopped or characters != progress.characters:
            raise CannotResume("the new master reads its tokens differently")
        self.replayed_tokens = self._output_tokens = self._reported_tokens = len(tokens)

    async def updates(
        self, arrivals: AsyncIterator[list[int]], cancel: Callable[[Request], None]
    ) -> AsyncIterator[ReplyUpdate]:
        """The first update comes with the first token, even if its text is held back."""
        async for tokens in _in_slices(arrivals):
            update = ResumableUpdate(self.choice, [], [])
            first = self.reply_tokens == self.replayed_tokens
            if first and self._scores_prompt:
                async for prompt_update in self._prompt_updates():
                    yield prompt_update
            if self._empty:
                break
            for token in tokens:
                self._push(token, update)
            if first or update.parts or update.scores:
                yield self._reported(update)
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

    def _reported(self, update: ResumableUpdate) -> ReplyUpdate:
        start, end = (self.prompt_tokens + n for n in (self._reported_tokens, self._output_tokens))
        if self._stop_filter.stopped or end >= self.request.limit:
            return ReplyUpdate(*update)  # There is nothing left to resume.
        update.new_tokens, self._reported_tokens = (
            self.request.tokens[start:end],
            self._output_tokens,
        )
        return update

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
            score = self._logprobs[self.reply_tokens - self.replayed_tokens - 1]
            self._held_logprobs.append((token, score))
        if piece := self._filtered(self._detokenizer.push(token)):
            self._add(piece, update)

    def _filtered(self, piece: str) -> str:
        return self._stop_filter.push(piece) if self.reply_tokens > self._min_tokens else piece

    def _add(self, piece: str, update: ReplyUpdate) -> None:
        self._output_tokens = self.reply_tokens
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

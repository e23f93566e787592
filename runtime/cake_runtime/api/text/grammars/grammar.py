"""Constrained decoding: compiles grammars with llguidance and computes their token masks."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError, CannotResume
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar, to_lark
from cake_runtime.api.text.tools import ToolDefinition

MAX_GRAMMAR_BYTES = 256 << 10
MAX_HELD_GRAMMAR_BYTES = 4 << 20
"""The total for all running replies. A large grammar compiles to about 200 times its text size."""
LEAST_GRAMMAR_BYTES = 16 << 10
"""The minimum charge for a grammar, because a matcher also grows as it consumes tokens."""

# llguidance's default fuel limits the work of compiling and of each mask. A lexer state takes up to
# 2 KB. Where arguments come before the name, one row holds an item for each key of each tool.
_LIMITS = LLParserLimits(max_items_in_row=20_000, max_lexer_states=50_000, verbose_errors=False)


class GrammarBudget:
    """Limits the total size of the grammars of all running requests."""

    def __init__(self) -> None:
        self._held_bytes = 0

    def reserve(self, size: int) -> None:
        """Reserves `size` bytes until the current task ends. Each request runs in its own task."""
        if self._held_bytes + size > MAX_HELD_GRAMMAR_BYTES:
            raise CakeError(
                "too many replies with strict tools, a forced call or a response_format are open; "
                "try again soon",
                "QueueFull",
            )

        def release(_: object) -> None:
            self._held_bytes -= size

        task = asyncio.current_task()
        assert task
        task.add_done_callback(release)
        self._held_bytes += size


@dataclass(slots=True)
class _Compilation:
    """What the copies of a matcher have in common.

    Even `deep_copy` shares the lexer, which never recovers from a limit. So a guess that no reply
    takes can break every copy, and the grammar is then compiled once more.
    """

    compile: Callable[[], LLMatcher]
    has_guesses: bool = False
    spare: LLMatcher | None = None
    """The second compilation, which takes no guesses."""


class GrammarMatcher:
    """One reply's state in its grammar, and the mask of the tokens that may come next."""

    def __init__(
        self,
        matcher: LLMatcher,
        mask_bytes: int,
        grammar_bytes: int,
        compilation: _Compilation | None = None,
    ) -> None:
        """Without `compilation`, it does not look ahead."""
        self._matcher, self.grammar_bytes = matcher, grammar_bytes
        self.mask = matcher.compute_bitmask()[:mask_bytes]
        self._compilation = compilation
        self._tokens: list[int] = []

    def fork(self) -> "GrammarMatcher":
        sizes = len(self.mask), self.grammar_bytes
        fork = GrammarMatcher(self._matcher.deep_copy(), *sizes, self._compilation)
        fork._tokens += self._tokens
        return fork

    def replay(self, tokens: list[int]) -> bytes:
        """Consumes the tokens of a resumed reply, and returns the next mask."""
        self._tokens += tokens
        if self._matcher.consume_tokens(tokens):
            self.mask = self._next_mask(self._matcher)
        if self._matcher.is_error():
            raise CannotResume("its tokens do not follow the schema")
        return self.mask

    def look_ahead(self, guesses: list[int], known: int = 0) -> Iterator[bytes]:
        """Yields the mask after each of `guesses[known:]`, until one cannot be followed."""
        if not self._compilation or self._compilation.spare:
            return
        self._compilation.has_guesses, copy = True, self._matcher.deep_copy()
        for index, guess in enumerate(guesses):
            if not (0 <= guess < 8 * len(self.mask) and copy.try_consume_tokens([guess])):
                return
            if index >= known:
                mask = self._next_mask(copy)
                if copy.is_error():
                    return
                yield mask

    def advance(self, token: int, updates_mask: bool = True) -> str:
        """Consumes a token and updates the mask. Returns an error message, or an empty string."""
        self._tokens.append(token)
        self._consume([token], updates_mask)
        if self._matcher.is_error() and (shared := self._compilation) and shared.has_guesses:
            shared.spare = shared.spare or shared.compile()
            self._matcher, self._compilation = shared.spare.deep_copy(), None
            self._consume(self._tokens, updates_mask)
        if self._matcher.is_error():
            return f"the schema cannot be followed ({_cause(self._matcher)}); simplify it"
        return ""

    def _consume(self, tokens: list[int], updates_mask: bool) -> None:
        for token in tokens:
            if not self._matcher.is_stopped():
                self._matcher.consume_token(token)
        if updates_mask:
            self.mask = self._next_mask(self._matcher)

    def _next_mask(self, matcher: LLMatcher) -> bytes:
        return matcher.compute_bitmask()[: len(self.mask)]


class GrammarCompiler:
    """Compiles grammars for one tokenizer, and knows the bytes of each token."""

    def __init__(
        self, tokenizer: str, added: Mapping[str, int], size: int, end_tokens: Collection[int]
    ) -> None:
        """`size` is the model's vocabulary size, which may differ from the tokenizer's."""
        width = max([size, *(token + 1 for token in added.values())])
        try:
            self._tokenizer = LLTokenizer(tokenizer, width, sorted(end_tokens))
        except ValueError as error:
            raise ApiError(
                f"this model's tokenizer allows no strict tools, forced calls, response_format or "
                f"logprobs: {error}"
            ) from None
        self._mask_bytes = -(-size // 8)
        self._special = {
            text: token for text, token in added.items() if self._tokenizer.is_special_token(token)
        }

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def compile(self, output_grammar: OutputGrammar) -> GrammarMatcher:
        """Compiles a grammar.

        The schema of a non-strict tool is only a hint, so if llguidance rejects the grammar, it is
        retried with those schemas loosened, and then without them.
        """
        for attempt in output_grammar, output_grammar.with_tools(ToolDefinition.loosened):
            if attempt.uses_hints:
                with suppress(ApiError):
                    return self._compile(attempt)
        return self._compile(output_grammar.with_tools(ToolDefinition.unconstrained))

    def _compile(self, output_grammar: OutputGrammar) -> GrammarMatcher:
        param = "tools" if output_grammar.tool_config else "response_format"
        try:
            grammar = to_lark(output_grammar, self._special)
        except RecursionError:
            raise ApiError("a schema cannot be enforced: it is nested too deeply", param) from None
        if len(grammar) > MAX_GRAMMAR_BYTES:
            limit = f"{MAX_GRAMMAR_BYTES >> 10} KiB"
            raise ApiError(f"the schemas make a grammar of over {limit}; send less", param)
        build = partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        compiled = build()
        matcher = GrammarMatcher(compiled, self._mask_bytes, len(grammar), _Compilation(build))
        if compiled.is_error():
            raise ApiError(f"a schema cannot be enforced: {_cause(compiled)}", param)
        return matcher


def _cause(matcher: LLMatcher) -> str:
    return matcher.get_error().partition("\n")[0][:300]

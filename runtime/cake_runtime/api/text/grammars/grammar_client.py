"""The master's side of constrained decoding: it gets token masks from the grammar server."""

import asyncio
import socket
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.grammars.grammar_messages import (
    HEADER,
    Advance,
    Answer,
    Compile,
    Compiled,
    ListTokens,
    LookAhead,
    Masks,
    Query,
    Refusal,
    TokenList,
    Vocabulary,
    frame,
)
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.tools import ToolDefinition
from cake_runtime.batch import allows

MAX_GRAMMAR_MEMORY_BYTES = 256 << 20
"""The memory that one request's grammar may take, over all its choices."""
MAX_HELD_GRAMMAR_MEMORY_BYTES = 1 << 30
GRAMMAR_SECONDS = 60.0
"""The longest that compiling may take. llguidance's own limits bound the work of each mask."""
MAX_GUESSES = 64
"""How far a reply looks ahead, which bounds the memory of its masks."""

_ANSWERS = msgspec.json.Decoder(Answer)
_STOPPED = Refusal("the process for the schema was stopped; try again", "overloaded", 503)


@dataclass(slots=True)
class _Position:
    """A token, and the mask that follows it."""

    token: int
    mask: bytes | None = None
    is_awaited: bool = True


class RemoteMatcher:
    """One reply's state in its grammar: a `LookAheadGrammar` whose masks arrive later."""

    def __init__(self, choice: int, mask: bytes, send: Callable[[Query], None]) -> None:
        self.on_mask: Callable[[str], None] = lambda error: None
        """Called when a mask that was awaited has arrived, or with the reason that it will not."""
        self._choice, self._send, self._error = choice, send, ""
        self._chain = [_Position(-1, mask, is_awaited=False)]
        """The last accepted token, and then the guesses."""
        self._asked: deque[list[_Position]] = deque()
        """What each unanswered query is about. Some may have left the chain since."""

    @property
    def mask(self) -> bytes | None:
        return self._chain[0].mask

    @property
    def awaits_look_ahead(self) -> bool:
        return len(self._chain) > 1 and self._chain[-1].is_awaited

    def masks(self, guesses: Sequence[int]) -> list[bytes]:
        masks = []
        for position in self._chain[: self._shared(guesses) + 1]:
            if position.mask is None:
                break
            masks.append(position.mask)
        return masks

    def look_ahead(self, guesses: Sequence[int]) -> None:
        guesses = guesses[:MAX_GUESSES]
        if self._error or (known := self._shared(guesses)) == len(guesses):
            return
        del self._chain[known + 1 :]
        last = self._chain[-1]
        if last.is_awaited or (last.mask and allows(last.mask, guesses[known])):
            self._chain += map(_Position, guesses[known:])
            self._asked.append(self._chain[known + 1 :])
            self._send(LookAhead(self._choice, list(guesses), known))

    def advance(self, token: int) -> str:
        if not self._error:
            self._chain = self._chain[1:] if self._shared([token]) else [_Position(token)]
            if wants_mask := self.mask is None:  # A look-ahead may end without it.
                self._chain[0] = _Position(token)
                self._asked.append(self._chain[:1])
            self._send(Advance(self._choice, token, wants_mask))
        return self._error

    def close(self) -> None:
        del self.on_mask  # It refers to the request, which would then wait for a full collection.

    def resolve(self, masks: list[bytes], error: str) -> None:
        """Takes the answer to the oldest query."""
        if error:
            self.fail(error)
        elif not self._error:
            was_waiting, positions, last = self._is_waiting(), self._asked.popleft(), None
            for position, mask in zip(positions, masks, strict=False):
                position.mask = last = mask or last
            for position in positions:
                position.is_awaited = False
            if was_waiting:
                self.on_mask("")

    def fail(self, error: str) -> None:
        """A reply that has its next mask may yet end with that token, so `advance` tells it."""
        was_waiting, self._error = self._is_waiting(), error
        for position in self._chain:
            position.is_awaited = False
        if was_waiting:
            self.on_mask(error if self.mask is None else "")

    def _is_waiting(self) -> bool:
        return self._chain[0].is_awaited or self.awaits_look_ahead

    def _shared(self, guesses: Sequence[int]) -> int:
        """How many leading guesses are those of the chain."""
        count = 0
        for position, guess in zip(self._chain[1:], guesses, strict=False):
            if position.token != guess:
                break
            count += 1
        return count


class GrammarClient:
    """Starts the grammar server for one tokenizer, and again if it has died."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._tokens: list[bytes] = []
        self._listing = asyncio.Lock()

    def start(self) -> socket.socket:
        """Returns the server's control socket. It blocks while a new server reads its input."""
        if not self._server or self._server[0].poll() is not None:
            control, theirs = socket.socketpair()
            arguments = theirs.fileno(), MAX_GRAMMAR_MEMORY_BYTES, MAX_HELD_GRAMMAR_MEMORY_BYTES
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-Pm", f"{__package__}.grammar_server", *map(str, arguments)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
            weakref.finalize(self, control.close)  # The server then exits.
            self._server = process, control
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin:
                process.stdin.write(msgspec.json.encode(self._vocabulary()))
        return self._server[1]

    async def token_bytes(self) -> list[bytes]:
        """The bytes of each token, which may be a part of a UTF-8 character."""
        async with self._listing:
            if not self._tokens:
                answer, _, writer = await self._open(ListTokens(), "logprobs")
                writer.close()
                assert isinstance(answer, TokenList)
                self._tokens = answer.tokens
        return self._tokens

    async def compile(
        self, output_grammar: OutputGrammar, choices: int, replayed: Sequence[list[int]] = ()
    ) -> tuple[list[RemoteMatcher], int]:
        """Returns a matcher for each choice, and the size of the grammar's text.

        The grammar's process lives until the current task ends. Each request runs in its own task.
        """
        param = "tools" if output_grammar.tool_config else "response_format"
        begun = {choice: tokens for choice, tokens in enumerate(replayed) if tokens}
        try:
            answer, reader, writer = await self._open(
                Compile(output_grammar, choices, begun), param
            )
        except ApiError as error:
            if error.status != 400 or not output_grammar.uses_hints:
                raise
            # A schema that is only a hint may have ended the process, or taken too long.
            bare = output_grammar.with_tools(ToolDefinition.unconstrained)
            answer, reader, writer = await self._open(Compile(bare, choices, begun), param)
        assert isinstance(answer, Compiled)

        def send(query: Query) -> None:
            writer.write(frame(query))

        masks = (answer.resumed_masks.get(choice, answer.mask) for choice in range(choices))
        matchers = [RemoteMatcher(choice, mask, send) for choice, mask in enumerate(masks)]
        receiving = asyncio.create_task(_receive_masks(reader, matchers))
        _after_current_task(receiving.cancel)
        for matcher in matchers:
            _after_current_task(matcher.close)
        return matchers, answer.grammar_bytes

    async def _open(
        self, query: ListTokens | Compile, param: str
    ) -> tuple[Answer, asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            async with asyncio.timeout(GRAMMAR_SECONDS):
                loop = asyncio.get_running_loop()
                connection = await loop.run_in_executor(self._thread, self._fork)
                reader, writer = await asyncio.open_connection(sock=connection)
                _after_current_task(writer.transport.abort)
                writer.write(frame(query))
                answer = await _receive(reader)
        except TimeoutError:
            message = f"a schema took over {GRAMMAR_SECONDS:g} s to compile; simplify it"
            raise ApiError(message, param) from None
        except ConnectionError:
            answer = _STOPPED
        if isinstance(answer, Refusal):
            raise answer.error(param)
        return answer, reader, writer

    def _fork(self) -> socket.socket:
        """Returns the socket of a new grammar process."""
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.start(), [b"+"], [theirs.fileno()])
        return ours


async def _receive(reader: asyncio.StreamReader) -> Answer:
    try:
        (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
        answer: Answer = _ANSWERS.decode(await reader.readexactly(size))
    except (EOFError, ConnectionError, msgspec.DecodeError):
        return _STOPPED
    return answer


async def _receive_masks(reader: asyncio.StreamReader, matchers: list[RemoteMatcher]) -> None:
    while isinstance(answer := await _receive(reader), Masks):
        matchers[answer.choice].resolve(answer.masks, answer.error)
    assert isinstance(answer, Refusal)
    for matcher in matchers:
        matcher.fail(answer.message)


def _after_current_task(callback: Callable[[], object]) -> None:
    task = asyncio.current_task()
    assert task
    task.add_done_callback(lambda _: callback())

"""The master's side of constrained decoding: it gets token masks from the grammar server."""

import asyncio
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.grammars.grammar_messages import (
    HEADER,
    Advance,
    Advanced,
    Answer,
    Compile,
    Compiled,
    ListTokens,
    Refusal,
    TokenList,
    Vocabulary,
    frame,
)
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.tools import ToolDefinition

MAX_GRAMMAR_MEMORY_BYTES = 256 << 20
"""The memory that one request's grammar may take, over all its choices."""
MAX_HELD_GRAMMAR_MEMORY_BYTES = 1 << 30
GRAMMAR_SECONDS = 60.0
"""The longest that compiling may take. llguidance's own limits bound the work of each mask."""

_ANSWERS = msgspec.json.Decoder(Answer)
_STOPPED = Refusal("the process for the schema was stopped; try again", "overloaded", 503)


class RemoteMatcher:
    """One reply's state in its grammar. It implements `Grammar`, with masks that arrive later."""

    def __init__(self, mask: bytes, send: Callable[[int], None]) -> None:
        self.mask: bytes | None = mask
        self.on_mask: Callable[[str], None] = lambda error: None
        """Called when a mask that was awaited has arrived, or with the reason that it will not."""
        self._send, self._error = send, ""

    def advance(self, token: int) -> str:
        if not self._error:
            self.mask = None
            self._send(token)
        return self._error

    def close(self) -> None:
        del self.on_mask  # It refers to the request, which would then wait for a full collection.

    def resolve(self, mask: bytes | None, error: str) -> None:
        awaited, self._error = self.mask is None, error
        if awaited:
            self.mask = mask
            self.on_mask(error)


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

        def sender(choice: int) -> Callable[[int], None]:
            return lambda token: writer.write(frame(Advance(choice, token)))

        masks = (answer.resumed_masks.get(choice, answer.mask) for choice in range(choices))
        matchers = [RemoteMatcher(mask, sender(choice)) for choice, mask in enumerate(masks)]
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
    while isinstance(answer := await _receive(reader), Advanced):
        matchers[answer.choice].resolve(answer.mask, answer.error)
    assert isinstance(answer, Refusal)
    for matcher in matchers:
        matcher.resolve(None, answer.message)


def _after_current_task(callback: Callable[[], object]) -> None:
    task = asyncio.current_task()
    assert task
    task.add_done_callback(lambda _: callback())

"""The grammar server: a child of the master that forks one process for each request's grammar.

llguidance is native code that runs on a client's schema. It can overflow its stack, and can take
much time and memory. In a process of its own, that costs only the request that sent the schema.
The server builds the tokenizer's tables once, and every fork shares them.
"""

import gc
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import NoReturn

import msgspec
import psutil

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.grammars.grammar import GrammarCompiler, GrammarMatcher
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

_CHECK_SECONDS = 0.1
_FREE_CPU_SECONDS, _FREE_CPU_SHARE = 0.1, 0.1
"""A process that uses more CPU time than this, plus this share of its age, loses priority."""
_LOW_PRIORITY = 10
"""At this niceness a process gets a tenth of a core that a stage also wants."""
_LOOK_AHEAD_SHARE = 1 / 4
"""Guesses add lexer states that the reply may never need, so a process that has used this share of
its memory looks ahead no more."""


class _Child:
    def __init__(self, pid: int, connection: socket.socket) -> None:
        self.process, self.connection = psutil.Process(pid), connection
        self.memory_bytes = 0
        self._started_at, self._cpu_seconds = time.monotonic(), -1.0

    def measure(self) -> None:
        with suppress(psutil.Error):
            cpu_seconds = sum(self.process.cpu_times()[:2])
            # Counting private pages is slow, and only a process that has run can have new ones.
            if cpu_seconds == self._cpu_seconds:
                return
            self._cpu_seconds = cpu_seconds
            self.memory_bytes = self.process.memory_full_info().uss
            age = time.monotonic() - self._started_at
            if cpu_seconds > _FREE_CPU_SECONDS + _FREE_CPU_SHARE * age:
                self.process.nice(max(self.process.nice(), _LOW_PRIORITY))


class _Supervisor:
    """Forks a process for each socket that the master sends, and holds them to their limits."""

    def __init__(
        self, control: socket.socket, vocabulary: Vocabulary, each_bytes: int, total_bytes: int
    ) -> None:
        self._control, self._vocabulary_size = control, vocabulary.size
        self._each_bytes, self._total_bytes = each_bytes, total_bytes
        self._children: dict[int, _Child] = {}
        """By the descriptor of the child's socket, which stays open here to report its death."""
        self._poll = select.poll()
        self._poll.register(control, select.POLLIN)
        self._compiler: GrammarCompiler | ApiError
        try:
            self._compiler = GrammarCompiler(*msgspec.structs.astuple(vocabulary))
        except ApiError as error:
            self._compiler = error

    def run(self) -> None:
        """Returns when the master has closed the control socket, or has died."""
        checked_at = 0.0
        while True:
            for descriptor, _ in self._poll.poll(_CHECK_SECONDS * 1000 if self._children else None):
                if child := self._children.get(descriptor):
                    self._end(child)
                elif not self._accept():
                    for child in list(self._children.values()):
                        self._end(child)
                    return
            if time.monotonic() - checked_at >= _CHECK_SECONDS:
                self._check()
                checked_at = time.monotonic()

    def _accept(self) -> bool:
        _, descriptors, _, _ = socket.recv_fds(self._control, 1, 1)
        if not descriptors:
            return False
        connection = socket.socket(fileno=descriptors[0])
        try:
            pid = os.fork() or self._become_child(connection)
        except OSError as error:
            message = f"cannot start a process for the schema: {error.strerror}; try again soon"
            _refuse(connection, Refusal(message, "overloaded", 503))
            return True
        self._children[connection.fileno()] = _Child(pid, connection)
        self._poll.register(connection, select.POLLHUP)
        return True

    def _check(self) -> None:
        for child in list(self._children.values()):
            if child.process.status() == psutil.STATUS_ZOMBIE:
                message = (
                    "a schema cannot be enforced: it is nested too deeply, or needs over "
                    f"{self._each_bytes >> 20} MiB of memory; simplify it"
                )
                self._end(child, Refusal(message))
            else:
                child.measure()
        # The largest goes first, so that costly schemas cannot lock ordinary ones out.
        children = sorted(self._children.values(), key=lambda child: child.memory_bytes)
        while sum(child.memory_bytes for child in children) > self._total_bytes:
            message = (
                f"the schemas of all open replies need over {self._total_bytes >> 20} MiB of "
                "memory, and this one needs the most; simplify it, or try again soon"
            )
            self._end(children.pop(), Refusal(message, "queue_full", 429))

    def _end(self, child: _Child, refusal: Refusal | None = None) -> None:
        os.kill(child.process.pid, signal.SIGKILL)
        os.waitpid(child.process.pid, 0)
        self._poll.unregister(child.connection)
        del self._children[child.connection.fileno()]
        _refuse(child.connection, refusal)

    def _become_child(self, connection: socket.socket) -> NoReturn:
        try:
            for inherited in (self._control, *(c.connection for c in self._children.values())):
                inherited.close()
            # Rust's report of a crash may quote the schema, and the client gets an error anyway.
            log = os.fdopen(os.dup(2), "w", buffering=1)
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            sys.stderr = log
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            limit = psutil.Process().memory_info().vms + self._each_bytes
            with suppress(ValueError):  # A lower limit is already in force.
                resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            for answer in self._answers(_queries(connection)):
                connection.sendall(frame(answer))
        finally:
            os._exit(0)

    def _answers(self, queries: Iterator[Query]) -> Iterator[Answer]:
        ceiling = _peak_bytes() + _LOOK_AHEAD_SHARE * self._each_bytes
        try:
            for query in queries:
                if isinstance(compiler := self._compiler, ApiError):
                    raise compiler
                match query:
                    case ListTokens():
                        yield TokenList(list(map(compiler.bytes_of, range(self._vocabulary_size))))
                    case Compile(output_grammar, choices, replayed):
                        first = compiler.compile(output_grammar)
                        matchers = [first, *(first.fork() for _ in range(1, choices))]
                        mask = first.mask
                        masks = {c: matchers[c].replay(tokens) for c, tokens in replayed.items()}
                        yield Compiled(mask, first.grammar_bytes, masks)
                    case Advance(choice, token, wants_mask):
                        # An error stays with the matcher, so a later answer still reports it.
                        error = matchers[choice].advance(token, wants_mask)
                        if wants_mask:
                            yield Masks(choice, [matchers[choice].mask], error)
                    case LookAhead(choice):
                        yield Masks(choice, list(_look_ahead(matchers[choice], query, ceiling)))
        except ApiError as refused:
            yield Refusal(str(refused), refused.code, refused.status)
        except (MemoryError, RecursionError, ConnectionError):
            raise  # The supervisor explains the first two, and the third means the request is over.
        except Exception as bug:  # Its text is left out, because it may quote the schema.
            frames = "".join(traceback.format_tb(bug.__traceback__))
            print(f"Traceback of a grammar process:\n{frames}{type(bug).__name__}", file=sys.stderr)
            yield Refusal("the schema's process failed; see the server's log", "server_error", 500)


def _look_ahead(matcher: GrammarMatcher, query: LookAhead, ceiling: float) -> Iterator[bytes]:
    masks, last = matcher.look_ahead(query.guesses, query.known), b""
    while _peak_bytes() < ceiling and (mask := next(masks, None)):
        yield b"" if mask == last else mask
        last = mask


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _queries(connection: socket.socket) -> Iterator[Query]:
    decoder, stream = msgspec.json.Decoder(Query), connection.makefile("rb")
    while header := stream.read(HEADER.size):
        yield decoder.decode(stream.read(*HEADER.unpack(header)))


def _refuse(connection: socket.socket, refusal: Refusal | None) -> None:
    with connection, suppress(OSError):
        if refusal:
            connection.send(frame(refusal), socket.MSG_DONTWAIT)


def main() -> None:
    # The master drains on these signals, and its open replies still need their masks.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    control, each_bytes, total_bytes = map(int, sys.argv[1:])
    with suppress(msgspec.DecodeError):  # The master died while it was writing.
        vocabulary = msgspec.json.decode(sys.stdin.buffer.read(), type=Vocabulary)
        supervisor = _Supervisor(socket.socket(fileno=control), vocabulary, each_bytes, total_bytes)
        del vocabulary
        gc.freeze()  # A collection in a fork would copy every page that holds an object.
        supervisor.run()


if __name__ == "__main__":
    main()

"""Runs the `cake serve` of one model, and passes its log on."""

import asyncio
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from cake_planner.errors import CakeError
from cake_runtime.cli.options import API_KEY_FILE_VARIABLE
from cake_runtime.cli.private_server import SERVE_COMMAND
from cake_telemetry.settings import grace_seconds

_OUT_OF_MEMORY_CODE = os.EX_TEMPFAIL
_MEMORY_REASONS = "NoFit", "InsufficientMemory", "OutOfMemory"
_PARENT_VARIABLES = {"CAKE_API_KEY", API_KEY_FILE_VARIABLE, "CAKE_UI_AUTH", "CAKE_DEVICE"}
_STOP_SECONDS = 10
_LOG_LINE = re.compile(r"(\d\d:\d\d:\d\d [A-Z]+ )?(.*)", re.DOTALL)
_READY = re.compile(r"Ready at (http://\S+)/v1: ")


@dataclass(frozen=True)
class Exit:
    cause: str
    out_of_memory: bool = False


@dataclass(frozen=True)
class Listener:
    """Is told how a child's start goes."""

    progress: Callable[[str], None]
    ready: Callable[[str], None]
    """Takes the URL of the child's API."""


async def run_child(
    name: str, arguments: Sequence[str], key: str | None, listener: Listener
) -> Exit:
    """Returns once the child and its workers have freed their memory. Cancel it to stop them."""
    environment = {n: value for n, value in os.environ.items() if n not in _PARENT_VARIABLES}
    environment |= {"CAKE_API": "127.0.0.1:0"} | ({"CAKE_API_KEY": key} if key else {})
    try:
        # A new session keeps Ctrl-C from reaching the child, which must serve during the drain.
        process = await asyncio.create_subprocess_exec(
            *SERVE_COMMAND,
            *arguments,
            env=environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        return Exit(f"its process could not be started ({error.strerror})")
    assert process.stdout
    # The workers inherit the pipe, so the log ends only when the last of them has exited.
    log = asyncio.create_task(_relay_log(name, process.stdout, listener))
    try:
        await asyncio.wait([log])
    except asyncio.CancelledError:
        for end in process.terminate, process.kill:
            with suppress(ProcessLookupError):
                end()
            await asyncio.wait([log], timeout=_STOP_SECONDS + grace_seconds(os.environ))
            if log.done():
                await process.wait()
                break
        raise
    code = await process.wait()
    ending = signal.strsignal(-code) if code < 0 else f"exit code {code}"
    cause = log.result() or f"its process ended ({ending}); see the server's log"
    return Exit(cause, code in (_OUT_OF_MEMORY_CODE, -signal.SIGKILL))  # As the OOM killer ends it.


@contextmanager
def exit_code_for_memory() -> Iterator[None]:
    """In a child, gives a lack of memory an exit code of its own."""
    try:
        yield
    except (CakeError, ExceptionGroup) as raised:
        error: Exception = raised
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not (isinstance(error, CakeError) and error.reason in _MEMORY_REASONS):
            raise
        print(f"error: {error}", file=sys.stderr)
        sys.exit(_OUT_OF_MEMORY_CODE)


async def _relay_log(name: str, output: asyncio.StreamReader, listener: Listener) -> str:
    """Returns the first error that ended a process. A master's follows from its worker's."""
    error = ""
    async for line in _lines(output):
        head, text = _LOG_LINE.findall(line)[0]
        if ready := _READY.match(text):  # The child's address is of no use to the user.
            listener.ready(ready[1])
            text, error = f"Ready: {text[ready.end() :]}", ""
        elif text.startswith(("Connecting: ", "Loading: ")):
            listener.progress(text.partition(": ")[2])
        elif text.startswith("error: "):
            error = error or text.removeprefix("error: ")
        with suppress(OSError):  # The child would block if its log were no longer read.
            print(f"{head}[{name}] {text}", file=sys.stderr, flush=True)
    return error


async def _lines(output: asyncio.StreamReader) -> AsyncIterator[str]:
    while not output.at_eof():
        with suppress(ValueError):  # The line is over the reader's limit.
            if line := (await output.readline()).decode(errors="replace").rstrip():
                yield line

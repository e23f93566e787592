"""One child process of a worker, as the worker sees it.

The child reads a `ChildSpec` from its standard input, and exits when that closes. Whenever its
`ChildStatus` changes, it writes that to the pipe that its first argument names. Each is one line of
JSON. Standard output would not do, because libraries print there.
"""

import asyncio
import logging
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from cake_planner.errors import CakeError
from cake_runtime.link.connection import TRAFFIC
from cake_runtime.link.messages import DeviceReport, WorkerFailure
from cake_runtime.processes import SuspensionCounter, cause_of_exit
from cake_runtime.worker.cards.sockets import private_folder, socket_path

log = logging.getLogger(__name__)

COMMAND = sys.executable, "-P", "-m", "cake_runtime.cli.worker_child"
POLL_SECONDS = 1.0
SUSPENDED_POLLS = 8
"""A child that is suspended for this long is killed. Its links have timed out by then."""
_RESTART_SECONDS, _LONGEST_RESTART_SECONDS = 1.0, 32.0
_HEALTHY_SECONDS = 60.0
"""A child that has run for this long is restarted without a delay."""


class ChildSpec(msgspec.Struct, frozen=True, kw_only=True):
    worker: str
    prefix: str = ""
    """The prefix of the worker's paths that the child serves."""
    ranks: list[str] = []
    folder: str = ""
    """The private folder that the cards share. A draft model's process gets one of its own."""
    model: str | None = None
    revision: str | None = None
    dtype: str | None = None
    cluster_key: str | None = None
    log_level: int = logging.INFO
    unused_seconds: float | None = None
    """If set, the child exits once it has had no master for this long."""

    def __repr__(self) -> str:  # It leaves out the key.
        return f"ChildSpec({self.name})"

    @property
    def name(self) -> str:
        return self.worker + self.prefix


class ChildStatus(msgspec.Struct, frozen=True):
    device: DeviceReport | None = None
    failure: WorkerFailure | None = None
    """Why the child cannot start."""
    busy: bool = False
    traffic: dict[str, int] = {}


class Child:
    """A process that `ready` starts if it is not running, after a delay if it keeps failing."""

    def __init__(self, spec: ChildSpec) -> None:
        self.spec = spec
        self.status = ChildStatus()
        self.links = 0
        """How many links are relayed to it, or wait for it to start."""
        self._folder = spec.folder
        self._process: subprocess.Popen[bytes] | None = None
        self._statuses: BinaryIO | None = None
        self._life: tuple[asyncio.Task[None], asyncio.Future[ChildStatus]] | None = None
        self._delay = 0.0
        self._dismissed = False

    @property
    def running(self) -> bool:
        return self._process is not None

    @property
    def socket(self) -> Path:
        return socket_path(self._folder, self.spec.prefix)

    def start(self) -> None:
        """Returns at once, and needs no event loop."""
        self._folder = self.spec.folder or private_folder()
        ours, theirs = os.pipe()
        self._statuses = os.fdopen(ours, "rb")
        # A new session keeps Ctrl-C from reaching the child. The name is only for `ps`.
        with os.fdopen(theirs, "wb"):
            self._process = process = subprocess.Popen(
                [*COMMAND, str(theirs), self.spec.name],
                stdin=subprocess.PIPE,
                pass_fds=[theirs],
                start_new_session=True,
            )
        assert process.stdin
        spec = msgspec.structs.replace(self.spec, folder=self._folder)
        with suppress(BrokenPipeError):  # `ready` reports the exit.
            process.stdin.write(msgspec.json.encode(spec) + b"\n")
            process.stdin.flush()

    async def ready(self) -> DeviceReport:
        """Waits until the child listens, or raises the reason why it could not start."""
        if not self._life or self._life[0].done():
            started = asyncio.Future[ChildStatus]()
            self._life = asyncio.create_task(self._run(started)), started
        status = await asyncio.shield(self._life[1])
        if failure := status.failure:
            raise CakeError(failure.message, failure.reason)
        assert status.device
        return status.device

    async def stop(self, grace: float = 0) -> None:
        """The child has `grace` seconds to flush its telemetry."""
        if not ((process := self._process) and self._life):
            return
        self._dismissed = True
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, grace)
        process.kill()
        await asyncio.wait([self._life[0]])

    async def _run(self, started: asyncio.Future[ChildStatus]) -> None:
        await asyncio.sleep(self._delay)
        began, code, self._dismissed = time.monotonic(), None, False
        try:
            if not self._process:
                self.start()
            await self._follow(started)
            code = await self._reap()
            cause = cause_of_exit(code or 0)
        except (OSError, CakeError) as error:
            await self._reap()
            cause = str(error)
        is_clean = code == 0 or self._dismissed
        if is_clean or time.monotonic() - began > _HEALTHY_SECONDS:
            self._delay = 0.0
        else:
            self._delay = min(2 * self._delay or _RESTART_SECONDS, _LONGEST_RESTART_SECONDS)
        if not started.done():
            message = f"the process of {self.spec.name} could not start ({cause})"
            started.set_result(ChildStatus(failure=WorkerFailure("WorkerFailed", message)))
        elif not is_clean and not started.result().failure:
            log.warning("%s exited (%s); the next link restarts it", self.spec.name, cause)

    async def _follow(self, started: asyncio.Future[ChildStatus]) -> None:
        """Reads the child's statuses until it exits, or stays suspended."""
        assert self._process
        lines, suspension = asyncio.StreamReader(), SuspensionCounter(self._process.pid)
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), self._statuses
        )
        try:
            while suspension.poll() < SUSPENDED_POLLS:
                try:
                    line = await asyncio.wait_for(lines.readline(), POLL_SECONDS)
                except TimeoutError:
                    continue
                if not line.endswith(b"\n"):
                    return
                self._record(msgspec.json.decode(line, type=ChildStatus))
                if not started.done():
                    started.set_result(self.status)
            log.warning("%s is suspended; killing it", self.spec.name)
        finally:
            pipe.close()

    def _record(self, status: ChildStatus) -> None:
        for direction, total in status.traffic.items():
            TRAFFIC[direction] += total - self.status.traffic.get(direction, 0)
        self.status = status

    async def _reap(self) -> int | None:
        code = None
        if process := self._process:
            process.kill()  # A process that is already exiting keeps its own code.
            code = await asyncio.to_thread(process.wait)
            with suppress(BrokenPipeError), process:
                pass
        if self._statuses:
            self._statuses.close()
        if not self.spec.folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._process, self.status = None, ChildStatus()
        return code

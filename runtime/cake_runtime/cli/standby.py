"""Starts a master's first local worker before the master has even parsed its options.

A worker's imports are the longest part of a start. On standby, it does them at once, and then
reads its arguments from standard input. So this module imports nothing that is slow.
"""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module

from cake_runtime.imports import import_transformers_for_layers, long_lived

_STANDBY = ["worker", "--standby"]
_NO_STANDBY = "--topology", "--cluster-key", "--help", "--filename", "-f"
"""These need no local worker, or name a manifest, which adds to the workers' environment."""


@dataclass(frozen=True)
class StandbyWorker:
    process: subprocess.Popen[bytes]
    listener: socket.socket

    def activate(self, arguments: list[str], environment: Mapping[str, str]) -> None:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # A worker that has died is restarted like any other.
            self.process.stdin.write(f"{json.dumps([arguments, environment])}\n".encode())


_waiting: list[StandbyWorker] = []


def start_worker(
    arguments: list[str], listener: socket.socket, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    # A new session keeps Ctrl-C from reaching the worker. The master stops it after draining.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "cake_runtime", *arguments],
        bufsize=0,  # Closing a buffer that holds data for a dead worker would raise.
        env=environment,
        stdin=subprocess.PIPE,
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )


def wants_standby(arguments: list[str], environment: Mapping[str, str]) -> bool:
    """A guess from the raw command line. A wrong one costs only time."""
    if "CAKE_CLUSTER_KEY" in environment or any(a.startswith(_NO_STANDBY) for a in arguments):
        return False
    return arguments[:1] in (["serve"], ["master"])


@contextmanager
def standby_worker(arguments: list[str]) -> Iterator[None]:
    """If this command line needs a local worker, one waits for `take` until the block ends."""
    if wants_standby(arguments, os.environ):
        listener = socket.create_server(("127.0.0.1", 0))
        _waiting.append(StandbyWorker(start_worker(_STANDBY, listener, os.environ), listener))
    try:
        yield
    finally:
        dismiss()


def dismiss() -> None:
    if unused := take():
        with unused.listener, unused.process:
            unused.process.kill()


def take() -> StandbyWorker | None:
    return _waiting.pop() if _waiting else None


def await_activation(arguments: list[str]) -> list[str]:
    """Returns this process's real arguments, which a worker on standby has to wait for."""
    if arguments != _STANDBY:
        return arguments
    import_model_code()
    if not (line := sys.stdin.readline()).endswith("\n"):  # The master has exited.
        os._exit(0)
    given, environment = json.loads(line)
    os.environ.update(environment)
    return list(given)


def import_model_code() -> None:
    # By default, torch's threads spin after each step, on cores that another stage could use.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with long_lived():
        import_transformers_for_layers()
        import_module("cake_runtime.worker.runner")

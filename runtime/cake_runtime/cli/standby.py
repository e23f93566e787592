"""Lets a local worker import its libraries while its master still looks up the model and GPUs."""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import IO

from cake_runtime.imports import long_lived

FLAG = "--standby"
"""As a worker's last argument, it stands for the arguments that arrive on standard input."""


def send_arguments(stdin: IO[bytes], arguments: list[str]) -> None:
    with suppress(BrokenPipeError):  # A worker that has died is restarted with its whole command.
        stdin.write(f"{json.dumps(arguments)}\n".encode())


def with_awaited_arguments(arguments: list[str]) -> list[str]:
    if arguments[:1] + arguments[-1:] != ["worker", FLAG]:
        return arguments
    import_model_code()
    if not (line := sys.stdin.readline()):  # The master has exited.
        os._exit(0)
    return [*arguments[:-1], *json.loads(line)]


def import_model_code() -> None:
    # By default, torch's threads spin after each step, on cores that another stage could use.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with long_lived():
        import_module("cake_runtime.worker.runner")

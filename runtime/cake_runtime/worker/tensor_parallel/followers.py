"""Rank 0's side of the followers' processes: it starts them, commands them and watches them."""

import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from cake_planner.errors import CakeError
from cake_runtime.link.messages import WorkerFailure
from cake_runtime.processes import SuspensionCounter, cause_of_exit
from cake_runtime.worker.tensor_parallel import commands
from cake_runtime.worker.tensor_parallel.rank import RankSettings
from cake_runtime.worker.watchdog import exit_for_restart

POLL_SECONDS = 0.2
SUSPENDED_POLLS = 30
"""A rank that is suspended for this long is lost. That is sooner than a step counts as hung."""

_T = TypeVar("_T")


class Followers:
    """If one is lost, this process exits: the others may be waiting for it inside a collective."""

    def __init__(self, settings: RankSettings) -> None:
        self.in_use = threading.RLock()
        """Held from a command until its answers."""
        self._closed, self._exiting = threading.Event(), threading.Lock()
        ranks = range(1, len(settings.devices))
        self._followers = [_Process(replace(settings, rank=rank)) for rank in ranks]
        threading.Thread(target=self._watch, name="ranks", daemon=True).start()

    def send(self, command: commands.Command) -> None:
        encoded = commands.encode(command)
        for follower in self._followers:
            try:
                follower.connection.send_bytes(encoded)
            except OSError as error:
                self.exit_for_restart(f"{follower.name} takes no commands ({error})")

    def call(
        self,
        command: commands.Command,
        own_part: Callable[[], _T],
        waiting: Callable[[], None] = lambda: None,
    ) -> tuple[_T, list[Any]]:
        """Does rank 0's part while the followers do theirs. Returns its result, and their answers.

        Whatever raises, every follower has finished by then.
        """
        with self.in_use:
            self.send(command)
            try:
                result = own_part()
                for follower in self._followers:
                    while not follower.connection.poll(POLL_SECONDS):
                        waiting()
            except BaseException:
                self.send(commands.Cancel())
                raise
            finally:
                answers = list(map(self._answer, self._followers))
        for follower, answer in zip(self._followers, answers, strict=True):
            if isinstance(answer, WorkerFailure):
                raise CakeError(f"{follower.name}: {answer.message}", answer.reason)
        return result, answers

    def exit_for_restart(self, symptom: str) -> NoReturn:
        # If a follower has exited, the watcher names that as the cause meanwhile.
        time.sleep(2 * POLL_SECONDS)
        self._exit(symptom)

    def close(self) -> None:
        self._closed.set()
        for follower in self._followers:
            with follower.process, follower.connection:
                follower.process.kill()

    def _answer(self, follower: "_Process") -> Any:
        try:
            return follower.connection.recv()
        except (EOFError, OSError):
            self.exit_for_restart(f"{follower.name} does not answer")

    def _watch(self) -> None:
        while not self._closed.wait(POLL_SECONDS):
            for follower in self._followers:
                if (loss := follower.loss()) and not self._closed.is_set():
                    self._exit(f"{follower.name} {loss}")

    def _exit(self, cause: str) -> NoReturn:
        with self._exiting:
            for follower in self._followers:
                follower.process.kill()
            exit_for_restart(cause)


class _Process:
    def __init__(self, settings: RankSettings) -> None:
        self.name = f"rank {settings.rank} on {settings.devices[settings.rank]}"
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cake_runtime.cli.rank", str(theirs.fileno())],
                stdin=subprocess.PIPE,  # It exits when this closes.
                pass_fds=[theirs.fileno(), settings.rendezvous, settings.mailboxes],
            )
        self._suspension = SuspensionCounter(self.process.pid)
        self.connection = Connection(ours.detach())
        self.connection.send(settings)

    def loss(self) -> str | None:
        if (code := self.process.poll()) is not None:
            return f"has exited ({cause_of_exit(code)})"
        return "is suspended" if self._suspension.poll() >= SUSPENDED_POLLS else None

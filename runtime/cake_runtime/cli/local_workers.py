"""Starts the worker processes on the master's own machine, and replaces any that fails."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cake_planner.errors import CakeError
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.cli import standby
from cake_runtime.cli.options import CLUSTER_KEY_VARIABLE
from cake_runtime.imports import long_lived
from cake_runtime.processes import SuspensionCounter, cause_of_exit
from cake_runtime.serving import address_of, listen
from cake_telemetry.settings import grace_seconds

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.2
_SUSPENDED_POLLS = 35
"""A worker that is suspended for this long is replaced. Its links time out about then too."""
_RESTART_SECONDS, _LONGEST_RESTART_SECONDS = 1.0, 16.0
_MAX_EXITS, _EXIT_WINDOW_SECONDS = 5, 600.0
_GPU_DEVICE_FILES = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg"
"""Those of NVIDIA, AMD and WSL2."""


class LocalWorker:
    """One child worker process.

    It inherits its listening socket, so its port is known before it starts and survives a restart.
    """

    def __init__(self, name: str, arguments: list[str], cluster_key: str | None) -> None:
        self._environment = os.environ | (
            {CLUSTER_KEY_VARIABLE: cluster_key} if cluster_key else {}
        )
        waiting = standby.take()
        self._listener = waiting.listener if waiting else listen("127.0.0.1:0", "a worker")
        self.entry = WorkerEntry(name, address_of(self._listener), layers=())
        identity = [f"--name={name}", "--no-discovery", f"--socket-fd={self._listener.fileno()}"]
        self._arguments = ["worker", *identity, *arguments]
        if waiting:
            waiting.activate(self._arguments, self._environment)
        self._process = waiting.process if waiting else self._start()
        self._exit_times: deque[float] = deque(maxlen=_MAX_EXITS)
        self._suspension = SuspensionCounter(self._process.pid)
        self._routes_at_exit = 0
        self._restart_seconds = _RESTART_SECONDS

    async def restart_if_ended(self, ready_routes: int = 0) -> None:
        """`ready_routes` counts the routes that have been ready so far.

        Only while that is 0 can this give up and raise. Later exits may be caused by requests.
        """
        if (code := self._process.poll()) is None:
            self._kill_if_suspended()
            return
        cause = cause_of_exit(code)
        if not ready_routes:
            self._check_can_start(code, cause)
        elif ready_routes > self._routes_at_exit:
            self._routes_at_exit, self._restart_seconds = ready_routes, _RESTART_SECONDS
        else:  # It has not served since its last restart, so it may fail at every start.
            self._restart_seconds = min(2 * self._restart_seconds, _LONGEST_RESTART_SECONDS)
        log.warning("%s exited (%s); restarting it", self.entry.name, cause)
        await asyncio.sleep(self._restart_seconds)
        self.stop()
        self._process = self._start()
        self._suspension = SuspensionCounter(self._process.pid)

    def _check_can_start(self, code: int, cause: str) -> None:
        if code == 1:  # The worker printed an error that a restart would repeat.
            raise CakeError(f"{self.entry.name} could not run; its own error is above")
        exit_times = self._exit_times
        exit_times.append(time.monotonic())
        if len(exit_times) == _MAX_EXITS and exit_times[-1] - exit_times[0] < _EXIT_WINDOW_SECONDS:
            raise CakeError(
                f"{self.entry.name} keeps exiting ({cause}); if the system is out of memory, "
                "lower --context or --concurrency, or try --quantization",
                "OutOfMemory" if code == -signal.SIGKILL else "Invalid",
            )

    def _kill_if_suspended(self) -> None:
        if self._suspension.poll() == _SUSPENDED_POLLS:
            log.warning("%s is suspended; replacing it", self.entry.name)
            self._process.kill()

    def dismiss(self) -> None:
        """Closes the worker's stdin, which makes it flush its spans and exit."""
        assert self._process.stdin
        self._process.stdin.close()

    def stop(self, timeout: float = 0) -> None:
        with self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
            self._process.kill()

    def _start(self) -> subprocess.Popen[bytes]:
        return standby.start_worker(self._arguments, self._listener, self._environment)


class LocalWorkers:
    def __init__(self, arguments: list[str], cluster_key: str | None) -> None:
        self._arguments, self._key = arguments, cluster_key
        self._workers: dict[str, LocalWorker] = {}

    def entry(self, name: str, device: str) -> WorkerEntry:
        """The topology entry of the named worker, which is started on first use."""
        if name not in self._workers:
            arguments = [*self._arguments, f"--device={device}"]
            self._workers[name] = LocalWorker(name, arguments, self._key)
        return self._workers[name].entry

    async def keep_running(self, ready_routes: Callable[[], int] = lambda: 0) -> None:
        """Checks each worker in a task of its own, because a restart may wait for seconds."""
        checks: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                for name, worker in self._workers.items():
                    if name in checks and checks[name].done():
                        checks.pop(name).result()
                    if name not in checks:
                        checks[name] = asyncio.create_task(worker.restart_if_ended(ready_routes()))
        finally:
            for check in checks.values():
                check.cancel()
            await asyncio.gather(*checks.values(), return_exceptions=True)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.dismiss()
        deadline = time.monotonic() + grace_seconds(os.environ)
        for worker in self._workers.values():
            worker.stop(max(deadline - time.monotonic(), 0))


def local_devices(
    device: str, stages: int | None, min_stages: int, tensor_parallel: int = 1
) -> list[str]:
    """The --device of each stage, which lists the devices of its ranks.

    Without `stages`, every GPU is listed for the planner to choose from.
    """
    if is_cpu(device) and "," not in device:
        devices = [",".join(["cpu"] * tensor_parallel)]
    else:
        with long_lived():
            from cake_runtime.worker.device import stage_devices  # It imports torch.

        devices = [",".join(ranks) for ranks in stage_devices(device, tensor_parallel)]
    return [devices[n % len(devices)] for n in range(stages or max(len(devices), min_stages))]


def is_cpu(device: str) -> bool:
    """Whether --device surely means the CPU, which can be told without importing torch."""
    return set(device.split(",")) == {"cpu"} or (device == "auto" and not _has_gpu_driver())


def _has_gpu_driver() -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL("libcuda.so.1"))
    return any(Path(file).exists() for file in _GPU_DEVICE_FILES)

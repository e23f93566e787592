"""The main program of a worker's child process, which serves one card or a draft model."""

import asyncio
import logging
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn

import msgspec

from cake_planner.errors import CakeError
from cake_runtime.cli.parent import exit_on_deadlock, exit_with_parent
from cake_runtime.cli.standby import import_model_code
from cake_runtime.imports import allow_lean_imports, long_lived
from cake_runtime.link.connection import TRAFFIC
from cake_runtime.link.messages import DeviceReport, WorkerFailure
from cake_runtime.link.tls import Credentials
from cake_runtime.telemetry.worker import WorkerTelemetry
from cake_runtime.worker.cards.child import ChildSpec, ChildStatus
from cake_runtime.worker.cards.sockets import listen_unix, socket_path
from cake_telemetry.sdk import exit_now

if TYPE_CHECKING:
    from cake_runtime.worker.link_server import WorkerServer

log = logging.getLogger("cake_runtime.cli.worker_child")

_STATUS_SECONDS = 0.25


def main() -> None:
    # A signal to the whole control group must leave this process serving while its worker drains.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):  # The worker has exited.
        return
    spec = msgspec.json.decode(line, type=ChildSpec)

    def leave(code: int) -> NoReturn:
        shutil.rmtree(spec.folder, ignore_errors=True)
        exit_now(code)

    exit_with_parent(leave)
    exit_on_deadlock()
    name = spec.name.replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {name}: %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("cake_runtime").setLevel(spec.log_level)
    try:
        asyncio.run(_serve(spec, *_open_server(spec)))
    except (CakeError, OSError, RuntimeError) as error:  # torch raises the last for a GPU's fault.
        reason, cause = getattr(error, "reason", "WorkerFailed"), str(error).partition("\n")[0]
        message = f"{spec.name} cannot start on {', '.join(spec.ranks)}: {cause}"
        _report(ChildStatus(failure=WorkerFailure(reason, message)))
        exit_now(1)


def _report(status: ChildStatus) -> None:
    """If the worker has exited, `exit_with_parent` is about to end this process."""
    with suppress(BrokenPipeError):
        os.write(int(sys.argv[1]), msgspec.json.encode(status) + b"\n")


def _open_server(spec: ChildSpec) -> tuple["WorkerServer", DeviceReport]:
    # The worker's own process exports the metrics of all.
    telemetry = WorkerTelemetry({**os.environ, "OTEL_METRICS_EXPORTER": "none"}, spec.worker)
    credentials = Credentials.of(spec.cluster_key) if spec.cluster_key else None
    allow_lean_imports()
    import_model_code()
    from cake_runtime.worker.choose_runner import open_runner
    from cake_runtime.worker.link_server import WorkerServer

    with long_lived():
        runner = open_runner(spec.model, spec.revision, spec.ranks, None)
    server = WorkerServer(
        spec.name, runner, credentials, (), spec.dtype, telemetry, folder=spec.folder
    )
    return server, runner.describe()


async def _serve(spec: ChildSpec, server: "WorkerServer", device: DeviceReport) -> None:
    began, reported = time.monotonic(), None
    async with server.serving_privately(listen_unix(socket_path(spec.folder, spec.prefix))):
        while True:
            if (status := ChildStatus(device, None, server.busy(), dict(TRAFFIC))) != reported:
                _report(reported := status)
            await asyncio.sleep(_STATUS_SECONDS)
            unused = min(server.seconds_without_master(), time.monotonic() - began)
            if spec.unused_seconds and unused > (0 if server.is_idle else spec.unused_seconds):
                log.info("No master uses this process; ending it")
                exit_now(0)


if __name__ == "__main__":
    main()

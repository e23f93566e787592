"""Real worker, master and gateway processes, which can be killed and started again."""

import asyncio
import gc
import logging
import multiprocessing
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager, suppress

import aiohttp
import msgspec
import torch
from prometheus_client.parser import text_string_to_metric_families

from cake_planner.schema.gateway_status import GatewayStatus
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.__main__ import main as cake
from cake_runtime.link import connection
from cake_runtime.serving import address_of, listen
from cake_runtime.worker.link_server import WorkerServer
from tests.runtime.drafts import always_draft
from tests.runtime.rig import KEY, OwnDevice, credentials
from tests.runtime.wire import Wire

HEARTBEAT_SECONDS = 0.6
"""Shorter than the real heartbeat, so that a run of 1,000 faults is not mostly waiting."""
PATIENCE_SECONDS = 300
_POLL_SECONDS = 0.05
_CREDENTIALS = credentials(KEY)
"""Deriving them is slow, so the fork server does it once."""

# A fork server that has already imported torch and transformers starts each process quickly.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [__name__, "transformers.models.llama.modeling_llama", "cake_runtime.cli.serve"]
)


def _run_worker(folder, draft_folder, listener):
    async def serve():
        draft = draft_folder and OwnDevice(draft_folder, None, "cpu")
        server = WorkerServer("worker", OwnDevice(folder, None, "cpu"), _CREDENTIALS, draft=draft)
        async with server.serving_links(listener):
            await asyncio.Future()

    logging.disable(logging.ERROR)
    gc.freeze()  # A collection of all that is imported could outlast the short heartbeat.
    torch.set_num_threads(1)  # Eight workers share the cores, so idle threads must not spin.
    connection.HEARTBEAT_SECONDS = HEARTBEAT_SECONDS
    asyncio.run(serve())


def _run_master(arguments, log):
    with log.open("a") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    connection.HEARTBEAT_SECONDS = HEARTBEAT_SECONDS
    always_draft(setattr)
    sys.argv = ["cake", "master", *arguments]
    cake()


class WorkerProcess(AsyncExitStack):
    """A worker that keeps its port, behind a TCP proxy that can cut its connections."""

    def __init__(self, folder, draft_folder=None):
        super().__init__()
        self._folders = folder, draft_folder

    async def __aenter__(self):
        self._listener = self.enter_context(listen("127.0.0.1:0", "test"))
        self.wire = await self.enter_async_context(Wire(address_of(self._listener)))
        self.start()
        self.callback(self.kill)
        return self

    def start(self):
        self.process = _PROCESSES.Process(target=_run_worker, args=(*self._folders, self._listener))
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()


class _HttpProcess(AsyncExitStack):
    """A process with an API. A subclass has `start`, `kill`, `alive` and `status_type`."""

    def __init__(self, arguments, log):
        super().__init__()
        self._arguments, self.log = arguments, log

    async def __aenter__(self):
        address = self.enter_context(_reserved_address())
        self.url, self._arguments = f"http://{address}", [*self._arguments, f"--api={address}"]
        timeout = aiohttp.ClientTimeout(total=PATIENCE_SECONDS)
        self.http = await self.enter_async_context(aiohttp.ClientSession(self.url, timeout=timeout))
        self.start()
        self.callback(self.kill)
        return self

    async def status(self):
        """Waits for an answer, if the process is starting."""
        return msgspec.json.decode(await self._get("/status"), type=self.status_type)

    async def until(self, condition):
        """Returns the first status that meets the condition."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition(status := await self.status()):
                await asyncio.sleep(_POLL_SECONDS)
        return status

    async def counter(self, name, label):
        """A counter of /metrics, by the values of one of its labels."""
        lines = (await self._get("/metrics")).splitlines(keepends=True)
        families = text_string_to_metric_families("".join(x for x in lines if x.startswith(name)))
        return {s.labels[label]: int(s.value) for family in families for s in family.samples}

    async def _get(self, path):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while True:
                assert self.alive(), f"the process has exited; see {self.log.name}"
                with suppress(aiohttp.ClientConnectionError, aiohttp.ClientPayloadError):
                    async with self.http.get(path) as response:
                        return await response.text()
                await asyncio.sleep(_POLL_SECONDS)


class MasterProcess(_HttpProcess):
    """`cake master`, with the short heartbeat."""

    status_type = MasterStatus

    def start(self):
        self.process = _PROCESSES.Process(target=_run_master, args=(self._arguments, self.log))
        self.process.start()

    def kill(self):
        self.process.kill()
        self.process.join()

    def alive(self):
        return self.process.is_alive()


class GatewayProcess(_HttpProcess):
    """`cake gateway`, with a cache of prefixes that the warm-up fills, so that it grows no more."""

    status_type = GatewayStatus

    def start(self):
        command = [sys.executable, "-m", "cake_runtime", "gateway", *self._arguments]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stderr=log)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def alive(self):
        return self.process.poll() is None

    async def resumes(self):
        return await self.counter("cake_gateway_resumes_total", "cause")


@contextmanager
def _reserved_address():
    """A bound socket that does not listen keeps the port from others, yet refuses connections."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield address_of(holder)

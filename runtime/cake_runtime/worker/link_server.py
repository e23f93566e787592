"""The worker's server: it accepts one link from a master, and links from the stages before it."""

import asyncio
import logging
import math
import secrets
import socket
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from cake_planner.errors import CakeError
from cake_planner.schema.feature_levels import FEATURE_LEVEL, FeatureLevel
from cake_runtime.link import connection
from cake_runtime.link.connection import (
    DRAFT_PREFIX,
    MASTER_PATH,
    MAX_LINKS,
    PEER_PATH,
    UNUSED_PARAMETER,
    Link,
    dial,
)
from cake_runtime.link.messages import (
    Assignment,
    BadFrame,
    BatchMessage,
    DeviceReport,
    Message,
    ModelOffer,
    RangeData,
    RangeFailure,
    WorkerFailure,
    WorkerReport,
)
from cake_runtime.link.tls import Credentials
from cake_runtime.serving import serving
from cake_runtime.telemetry.instruments import metrics_route
from cake_runtime.telemetry.worker import WorkerTelemetry
from cake_runtime.throttled_log import ThrottledLog
from cake_runtime.weights.master_origin import MasterOrigin
from cake_runtime.worker.cards.children import Children
from cake_runtime.worker.cards.siblings import IPC_PATH, Siblings
from cake_runtime.worker.cards.sockets import listen_unix, socket_path
from cake_runtime.worker.executor import StageExecutor
from cake_runtime.worker.link_handler import link_handler
from cake_runtime.worker.prefetch import prefetch
from cake_runtime.worker.stage_runner import StageRunner

log = logging.getLogger(__name__)

KEEP_WEIGHTS_SECONDS = 600.0
"""How long a worker without a master keeps its layers in memory, for a master that restarts."""
_QUIET_SECONDS = 3.0


class WorkerServer:
    """Serves one card, and under further paths of its port the worker's others and a draft model.

    Those are either `children`, or `more_cards` and `draft`, which stay in this process. `folder`
    has the private sockets of the cards that are processes.
    """

    def __init__(
        self,
        name: str,
        runner: StageRunner[Any, Any],
        credentials: Credentials | None = None,
        more_cards: Sequence[StageRunner[Any, Any]] = (),
        dtype: str | None = None,
        telemetry: WorkerTelemetry | None = None,
        draft: StageRunner[Any, Any] | None = None,
        children: Children | None = None,
        folder: str = "",
    ) -> None:
        self._telemetry = telemetry = telemetry or WorkerTelemetry({})
        if (device := runner.describe()).kind != "cpu":
            telemetry.gpus.append(device.id)
        self._cards = {"": self} | {
            f"/{number}": WorkerServer(f"{name}/{number}", card, credentials, (), dtype, telemetry)
            for number, card in enumerate(more_cards, 1)
        }
        self._draft = draft and WorkerServer(name + DRAFT_PREFIX, draft, credentials)
        self._dtype = dtype
        self._own_shape = runner.shape
        self._origin = runner.master = MasterOrigin()
        self._credentials = credentials
        self._name = name
        self._process = secrets.token_hex(8)
        self._runner = runner
        self._compute = ThreadPoolExecutor(1, "compute")
        self._children, self._folder = children, folder
        self._siblings = Siblings(folder, runner.ipc if device.ranks == 1 else None, self._compute)
        self._master_lock = asyncio.Lock()
        self._executor: StageExecutor | None = None
        self._held: Assignment | None = None
        """The last assignment, which outlasts its master's link as its layers do."""
        self._prefetch: asyncio.Task[None] | None = None
        self._release_timer: asyncio.TimerHandle | None = None
        self._contact_at = -math.inf
        self._warnings = ThrottledLog(log)

    @property
    def is_idle(self) -> bool:
        """Whether the last assignment had no layers."""
        return bool(self._held and not self._held.hops)

    def seconds_without_master(self) -> float:
        """The time since a master was last in contact, which is infinite if none has been."""
        return 0.0 if self._master_lock.locked() else time.monotonic() - self._contact_at

    def busy(self) -> bool:
        """Whether a batch ran in the last few seconds. A worker cannot know if more will follow."""
        if self._children and self._children.busy():
            return True
        executors = (card._executor for card in self._cards.values() if card._executor)
        return any(time.monotonic() - executor.active_at < _QUIET_SECONDS for executor in executors)

    @asynccontextmanager
    async def serving_links(self, listener: socket.socket) -> AsyncIterator[None]:
        app = web.Application()
        for prefix, card in self._cards.items():
            app.router.add_get(prefix + MASTER_PATH, link_handler(card._serve_master))
            app.router.add_get(prefix + PEER_PATH, card._accept_peer)
        if draft := self._draft:
            app.router.add_get(DRAFT_PREFIX + MASTER_PATH, link_handler(draft._serve_master))
        if self._children:
            app.add_routes(self._children.routes(self._describe))
        tls = self._credentials.server if self._credentials else None
        private = self._folder and listen_unix(socket_path(self._folder, ""))
        async with (
            self.serving_privately(private) if private else nullcontext(),
            serving(app, listener, tls, MAX_LINKS * self._card_count),
        ):
            yield

    def serving_privately(self, listener: socket.socket) -> AbstractAsyncContextManager[None]:
        """Serves the worker's other processes, on a Unix socket."""
        app = web.Application()
        app.router.add_get(MASTER_PATH, link_handler(self._serve_master))
        app.router.add_get(PEER_PATH, link_handler(self._serve_peer))
        app.router.add_post(IPC_PATH, self._siblings.take_ipc_offer)
        return serving(app, listener, max_connections=MAX_LINKS)

    def serving_probes(self, listener: socket.socket) -> AbstractAsyncContextManager[None]:
        async def health(_: web.Request) -> web.Response:
            return web.json_response({"status": "ok"})

        app = web.Application()
        app.router.add_get("/health", health)
        app.add_routes([metrics_route(self._telemetry.exposition)])
        return serving(app, listener, max_connections=MAX_LINKS)

    @property
    def _card_count(self) -> int:
        return len(self._cards) + (len(self._children.cards) if self._children else 0)

    def _describe(self) -> DeviceReport:
        device = self._runner.describe()
        return self._children.without_draft(device, bool(self._held)) if self._children else device

    async def _serve_master(self, master: Link, request: web.Request) -> None:
        # The heartbeat closes the link of a master that is gone. If a new master could take over
        # instead, two live masters would take the worker from each other for ever.
        try:
            await asyncio.wait_for(self._master_lock.acquire(), 2 * connection.HEARTBEAT_SECONDS)
        except TimeoutError:
            master.send(
                WorkerFailure("WorkerBusy", "it serves another master; stop that one first")
            )
            return
        if self._release_timer:
            self._release_timer.cancel()
        try:
            with self._origin.through(master):
                await self._handle_master(master, request.host)
        finally:
            self._contact_at, loop = time.monotonic(), asyncio.get_running_loop()
            self._release_timer = loop.call_later(KEEP_WEIGHTS_SECONDS, self._release)
            try:
                await self._withdraw()
            finally:
                self._master_lock.release()

    async def _handle_master(self, master: Link, own_host: str) -> None:
        master.send(
            WorkerReport(
                *(self._name, self._own_shape, self._describe(), self._card_count),
                async_scheduling=self._runner.async_scheduling,
                prefetch=True,
                feature_level=FEATURE_LEVEL if self._runner.takes_deltas else FeatureLevel.GATEWAY,
                process=self._process,
            )
        )
        has_model = self._own_shape is not None
        while True:
            match message := await master.receive():
                case ModelOffer() if self._own_shape is None:
                    await self._withdraw()
                    # Checking a table of many tensors takes longer than a heartbeat.
                    await asyncio.to_thread(self._runner.accept, message, self._origin)
                    has_model = True
                case RangeData() | RangeFailure():
                    self._origin.take(message)
                case Assignment(prefetch=True) if has_model:
                    self._cancel_prefetch()
                    self._prefetch = asyncio.create_task(prefetch(message, master, self._runner))
                case Assignment():
                    await self._withdraw()
                    self._check(message, has_model)
                    await self._take(message, master, own_host)
                case _:
                    self._submit(message)

    async def _take(self, assign: Assignment, master: Link, own_host: str) -> None:
        if self._children and not (self._held and _memory_of(self._held) == _memory_of(assign)):
            await self._children.stop_unused_draft()  # A new plan may count on its memory.
        self._held = assign
        if assign.run:
            self._telemetry.join(assign.run)

        def dial_peer(host: str) -> AbstractAsyncContextManager[Link]:
            if self._folder and (path := self._siblings.find(host, own_host)):
                return self._siblings.dial(path, host, assign)
            return dial(host, PEER_PATH, self._credentials)

        stage_span = partial(self._telemetry.stage_span, self._name)
        self._executor = StageExecutor(
            assign, master, self._runner, self._compute, self._credentials, stage_span, dial_peer
        )

    def _check(self, assign: Assignment, has_model: bool) -> None:
        if not has_model:
            raise CakeError(
                "it has no model, and the master has offered none; give it a --model",
                "ModelNotFound",
            )
        if assign.hops and self._dtype not in (None, assign.workload.dtype):
            raise CakeError(
                f"it was started with --dtype {self._dtype}, but the master serves in "
                f"{assign.workload.dtype:.20}; give both the same --dtype, or the worker none",
                "DtypeMismatch",
            )

    async def _accept_peer(self, request: web.Request) -> web.StreamResponse:
        # Only a peer that has the cluster key may write to the log.
        if (cause := request.query.get(UNUSED_PARAMETER)) and self._credentials:
            self._contact_at = time.monotonic()
            self._warnings.warning(
                f"The master at {request.remote} does not use this worker: {cause}"
            )
        return await link_handler(self._serve_peer)(request)

    async def _serve_peer(self, peer: Link, _: web.Request) -> None:
        while True:
            self._submit(await peer.receive())

    def _submit(self, message: Message) -> None:
        if not isinstance(message, BatchMessage):
            raise BadFrame(f"a frame was refused: a worker takes no {type(message).__name__} here")
        if self._executor:
            self._executor.receive(message)

    async def _withdraw(self) -> None:
        """Ends the current assignment. The weights stay loaded for the next one."""
        self._cancel_prefetch()
        executor, self._executor = self._executor, None
        if executor:
            await executor.withdraw()

    def _cancel_prefetch(self) -> None:
        if self._prefetch:
            self._prefetch.cancel()

    def _release(self) -> None:
        if self._held and self._held.hops:
            log.info("No master has come for %g s; freeing the layers", KEEP_WEIGHTS_SECONDS)
            self._held = msgspec.structs.replace(self._held, hops=[], adapters=[])
            self._compute.submit(self._runner.load, self._held, lambda *_: None)


def _memory_of(assign: Assignment) -> object:
    """All that decides how much memory an assignment takes."""
    layers = [hop.layers for hop in assign.hops]
    return layers, assign.workload, assign.blocks, assign.batch_tokens, assign.offloaded

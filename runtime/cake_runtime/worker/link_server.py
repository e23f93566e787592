"""The worker's server: it accepts one link from a master, and links from the stages before it."""

import asyncio
import logging
import math
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from cake_planner.errors import CakeError
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_runtime.link import connection
from cake_runtime.link.connection import (
    DRAFT_PREFIX,
    MASTER_PATH,
    MAX_LINKS,
    PEER_PATH,
    UNUSED_PARAMETER,
    Link,
    LinkLost,
    accept,
)
from cake_runtime.link.messages import (
    Assignment,
    BadFrame,
    BatchMessage,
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
from cake_runtime.worker.executor import StageExecutor
from cake_runtime.worker.prefetch import prefetch
from cake_runtime.worker.stage_runner import StageRunner

log = logging.getLogger(__name__)

KEEP_WEIGHTS_SECONDS = 600.0
"""How long a worker without a master keeps its layers in memory, for a master that restarts."""
_QUIET_SECONDS = 3.0


class WorkerServer:
    """Serves one GPU. Each of `more_cards` gets a server of its own, under a path on this port."""

    def __init__(
        self,
        name: str,
        runner: StageRunner[Any, Any],
        credentials: Credentials | None = None,
        more_cards: Sequence[StageRunner[Any, Any]] = (),
        dtype: str | None = None,
        telemetry: WorkerTelemetry | None = None,
        draft: StageRunner[Any, Any] | None = None,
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
        self._origin = MasterOrigin()
        self._credentials = credentials
        self._name = name
        self._process = secrets.token_hex(8)
        self._runner = runner
        self._compute = ThreadPoolExecutor(1, "compute")
        self._master_lock = asyncio.Lock()
        self._executor: StageExecutor | None = None
        self._held: Assignment | None = None
        """The last assignment, which outlasts its master's link as its layers do."""
        self._prefetch: asyncio.Task[None] | None = None
        self._release_timer: asyncio.TimerHandle | None = None
        self._contact_at = -math.inf
        self._warnings = ThrottledLog(log)

    def seconds_without_master(self) -> float:
        """The time since a master was last in contact, which is infinite if none has been."""
        return 0.0 if self._master_lock.locked() else time.monotonic() - self._contact_at

    def busy(self) -> bool:
        """Whether a batch ran in the last few seconds. A worker cannot know if more will follow."""
        executors = (card._executor for card in self._cards.values() if card._executor)
        return any(time.monotonic() - executor.active_at < _QUIET_SECONDS for executor in executors)

    def serving_links(self, listener: socket.socket) -> AbstractAsyncContextManager[None]:
        app = web.Application()
        for prefix, card in self._cards.items():
            app.router.add_get(prefix + MASTER_PATH, _link_handler(card._serve_master))
            app.router.add_get(prefix + PEER_PATH, card._accept_peer)
        if draft := self._draft:
            app.router.add_get(DRAFT_PREFIX + MASTER_PATH, _link_handler(draft._serve_master))
        tls = self._credentials.server if self._credentials else None
        return serving(app, listener, tls, MAX_LINKS * len(self._cards))

    def serving_probes(self, listener: socket.socket) -> AbstractAsyncContextManager[None]:
        async def health(_: web.Request) -> web.Response:
            return web.json_response({"status": "ok"})

        app = web.Application()
        app.router.add_get("/health", health)
        app.add_routes([metrics_route(self._telemetry.exposition)])
        return serving(app, listener, max_connections=MAX_LINKS)

    async def _serve_master(self, master: Link) -> None:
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
                await self._handle_master(master)
        finally:
            self._contact_at, loop = time.monotonic(), asyncio.get_running_loop()
            self._release_timer = loop.call_later(KEEP_WEIGHTS_SECONDS, self._release)
            try:
                await self._withdraw()
            finally:
                self._master_lock.release()

    async def _handle_master(self, master: Link) -> None:
        device, cards = self._runner.describe(), len(self._cards)
        master.send(
            WorkerReport(
                *(self._name, self._own_shape, device, cards),
                async_scheduling=self._runner.async_scheduling,
                prefetch=True,
                feature_level=FEATURE_LEVEL,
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
                    self._held = message
                    if message.run:
                        self._telemetry.join(message.run)
                    stage_span = partial(self._telemetry.stage_span, self._name)
                    self._executor = StageExecutor(
                        message, master, self._runner, self._compute, self._credentials, stage_span
                    )
                case _:
                    self._submit(message)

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
        return await _link_handler(self._serve_peer)(request)

    async def _serve_peer(self, peer: Link) -> None:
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
            self._held = msgspec.structs.replace(self._held, hops=[])
            self._compute.submit(self._runner.load, self._held, lambda *_: None)


def _link_handler(
    serve: Callable[[Link], Awaitable[None]],
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        async with accept(request) as link:
            try:
                await serve(link)
            except LinkLost as error:
                log.debug("The link from %s ended: %s", request.remote, error)
            except (BadFrame, CakeError) as error:
                log.warning("Closing the link from %s: %s", request.remote, error)
                link.send(WorkerFailure(getattr(error, "reason", "BadFrame"), str(error)))
        assert isinstance(link.socket, web.WebSocketResponse)
        return link.socket

    return handle

"""Assembles a gateway: its registry of models, and its aiohttp application."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cake_planner.errors import CakeError
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.gateway_status import GatewayStatus
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.activity import Activity
from cake_runtime.api import page
from cake_runtime.api.auth import auth_middleware
from cake_runtime.api.bodies import BodyReader
from cake_runtime.api.cors import allow_origins
from cake_runtime.api.errors import error_middleware
from cake_runtime.api.keep_alive import limit_keep_alive
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.api.protocols import ERROR_BODIES
from cake_runtime.gateway import model_routes, protocol_routes
from cake_runtime.gateway.access import Access
from cake_runtime.gateway.affinity import MAX_AFFINITY_BYTES
from cake_runtime.gateway.limits import MAX_WAITING, WAIT_SECONDS, WaitLimits
from cake_runtime.gateway.peers import AFFINITY_PATH, PEER_PATH, SharedCache
from cake_runtime.gateway.registry import Registry
from cake_runtime.gateway.service import GatewayService
from cake_runtime.gateway.telemetry import GatewayTelemetry
from cake_runtime.telemetry.instruments import metrics_route
from cake_telemetry.sdk import Telemetry


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    api_key: str | None = field(default=None, repr=False)
    key_file: ApiKeyFile | None = None
    ui_auth: str | None = field(default=None, repr=False)
    backend_key: str | None = field(default=None, repr=False)
    peer_key: str | None = field(default=None, repr=False)
    cors_origins: Sequence[str] = ()
    wait_seconds: float = WAIT_SECONDS
    max_queue: int = MAX_WAITING


class Gateway:
    def __init__(
        self,
        settings: GatewaySettings,
        telemetry: Telemetry,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
    ) -> None:
        self.registry = registry = Registry(session, tasks)
        self.draining = False
        self._activity = Activity()
        self._limits = WaitLimits(settings.wait_seconds, settings.max_queue)
        bodies = BodyReader()
        metrics = GatewayTelemetry(telemetry, lambda: self.status().models)
        shared = partial(SharedCache, session, lambda: registry.peers, settings.peer_key, bodies)
        # They are apart, so that routing many requests evicts no stored response.
        self.cache, self.affinity = shared(PEER_PATH), shared(AFFINITY_PATH, MAX_AFFINITY_BYTES)
        peer_routes = {PEER_PATH: self.cache.answer, AFFINITY_PATH: self.affinity.answer}
        access = Access(bool(settings.api_key or settings.key_file), settings.backend_key)
        service = GatewayService(
            registry, access, self.cache, self.affinity, bodies, self._limits, metrics
        )
        errors = error_middleware(ERROR_BODIES)
        auth = auth_middleware(settings.api_key, settings.ui_auth, settings.key_file, peer_routes)
        self.app = app = web.Application(middlewares=[errors, auth, self._count])
        limit_keep_alive(app, lambda: self.draining)
        allow_origins(app, settings.cors_origins)
        app.add_routes(
            [
                *protocol_routes.routes(service),
                *model_routes.routes(service),
                *(web.post(path, answer) for path, answer in peer_routes.items()),
                web.get("/health", self._health),
                web.get("/ready", self._ready),
                web.get("/status", self._status),
                metrics_route(metrics.exposition),
                *page.routes(),
            ]
        )

    def status(self) -> GatewayStatus:
        return GatewayStatus(
            state="draining" if self.draining else "ready",
            routes=self.registry.digest,
            models=[model.status() for model in self.registry.models.values()],
            feature_level=FEATURE_LEVEL,
        )

    def busy(self) -> bool:
        return self._activity.open > 0

    def close(self) -> None:
        """Ends every open request with an error."""
        self._limits.closed = True
        self.registry.close()

    @web.middleware
    async def _count(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        with self._activity.request():
            return await handler(request)

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _ready(self, _: web.Request) -> web.Response:
        """A gateway is ready while all its models sleep, or nothing could wake them."""
        if self.draining:
            raise CakeError("the gateway will exit when its requests have finished", "NotReady")
        if self.registry.undiscovered and not self.registry.models:
            raise CakeError("no master has answered yet", "NotReady")
        return web.json_response({"status": "ready"})

    async def _status(self, http: web.Request) -> web.Response:
        """With `?model=NAME` it answers as that model's master would, for the web page."""
        status: GatewayStatus | MasterStatus
        if "model" in http.query:
            model = self.registry.candidates(http.query["model"])[0]
            own = model.status()
            status = model.master_status or MasterStatus(
                state="failed" if own.state == "failed" else "connecting",
                reason=own.state.capitalize(),
                message=own.message,
                model=model.name,
                context=model.context or 0,
                task=model.task or "generate",
                images=model.takes_images,
                adapters=model.adapters,
            )
        else:
            status = self.status()
        return web.json_response(body=msgspec.json.encode(status))


@asynccontextmanager
async def open_gateway(settings: GatewaySettings, telemetry: Telemetry) -> AsyncIterator[Gateway]:
    """A gateway without models. Give its registry a routing table, or the URLs of masters."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=["Accept-Encoding"],
    )
    async with session, asyncio.TaskGroup() as tasks:
        gateway = Gateway(settings, telemetry, session, tasks)
        try:
            yield gateway
        finally:
            gateway.close()

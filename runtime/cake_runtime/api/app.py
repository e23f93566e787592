"""Builds the master's aiohttp application: its routes and its middleware."""

import secrets
import socket
from collections.abc import Sequence

import msgspec
from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api import page
from cake_runtime.api.anthropic import routes as anthropic
from cake_runtime.api.auth import TOPOLOGY_PATH, auth_middleware
from cake_runtime.api.cors import allow_origins
from cake_runtime.api.errors import error_middleware
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.model_service import ModelService
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.keep_alive import limit_keep_alive
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.api.ollama import routes as ollama
from cake_runtime.api.openai import routes as openai
from cake_runtime.api.openai import tokenize
from cake_runtime.api.pooling.service import PoolingService
from cake_runtime.api.pooling.tokenizer import PoolingTokenizer
from cake_runtime.api.protocols import ERROR_BODIES, GENERATING, POOLING
from cake_runtime.api.relay import messages as relay_messages
from cake_runtime.api.relay import routes as relay
from cake_runtime.api.relay.isolation import SuspectQueue
from cake_runtime.api.responses import routes as responses
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.api.topology import describe_topology
from cake_runtime.master.engine import Engine
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.pooling_engine import PoolingEngine
from cake_runtime.telemetry.instruments import metrics_route
from cake_runtime.telemetry.master import register_pipeline_metrics, register_speculation_metrics
from cake_telemetry.sdk import Telemetry
from cake_telemetry.settings import TelemetrySettings

_GENERATION_PATHS = (
    *GENERATING,
    *relay_messages.PATHS.values(),
    *("/v1/responses", "/v1/responses/input_tokens", "/v1/messages/count_tokens"),
)


def api_app(
    pipeline: Pipeline,
    engine: Engine,
    tokenizer: Tokenizer,
    key: str | None = None,
    defaults: RequestDefaults = RequestDefaults(),  # noqa: B008  It is frozen.
    ui_auth: str | None = None,
    telemetry: Telemetry | None = None,
    key_file: ApiKeyFile | None = None,
    strict: bool = False,
    cors_origins: Sequence[str] = (),
    image_hosts: Sequence[str] = (),
) -> web.Application:
    telemetry = telemetry or Telemetry("cake-master", TelemetrySettings.of({}))
    register_speculation_metrics(telemetry.meter, engine.scheduler.speculation.outcomes)
    service = GenerationService(
        pipeline, engine, tokenizer, defaults, telemetry, strict, image_hosts
    )
    routes = [
        *(web.post(path, service.generating(*how)) for path, how in GENERATING.items()),
        *(
            route
            for protocol in (responses, anthropic, relay)
            for route in protocol.routes(service)
        ),
        *(web.post(path, service.refusing(task)) for path, (_, task) in POOLING.items()),
    ]
    return _app(service, routes, telemetry, key, key_file, ui_auth, cors_origins)


def pooling_app(
    pipeline: Pipeline,
    engine: PoolingEngine,
    tokenizer: PoolingTokenizer,
    key: str | None = None,
    ui_auth: str | None = None,
    telemetry: Telemetry | None = None,
    key_file: ApiKeyFile | None = None,
    strict: bool = False,
    cors_origins: Sequence[str] = (),
) -> web.Application:
    """The application of a model that makes embeddings or reranks."""
    telemetry = telemetry or Telemetry("cake-master", TelemetrySettings.of({}))
    service = PoolingService(pipeline, engine, tokenizer, telemetry, strict)
    routes = [
        *(web.post(path, service.pooling(*how)) for path, how in POOLING.items()),
        *(web.post(path, service.refusing("generate")) for path in _GENERATION_PATHS),
        web.post(relay_messages.ISOLATION_PATH, SuspectQueue().take_turn),
    ]
    return _app(service, routes, telemetry, key, key_file, ui_auth, cors_origins)


def _app(
    service: ModelService,
    task_routes: Sequence[web.RouteDef],
    telemetry: Telemetry,
    key: str | None,
    key_file: ApiKeyFile | None,
    ui_auth: str | None,
    cors_origins: Sequence[str],
) -> web.Application:
    pipeline = service.pipeline
    register_pipeline_metrics(telemetry.meter, pipeline)
    hostname, process = socket.gethostname(), secrets.token_hex(8)

    async def health(_: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def ready(_: web.Request) -> web.Response:
        if not pipeline.ready:
            raise CakeError(pipeline.status().message, "NotReady")
        return web.json_response({"status": "ready"})

    async def status(_: web.Request) -> web.Response:
        status = pipeline.status()
        status.open, status.idle_seconds = service.activity.open, service.idle_seconds()
        status.hostname, status.process = hostname, process
        status.keyed, status.fingerprint = bool(key or key_file), service.fingerprint()
        return web.json_response(body=msgspec.json.encode(status))

    async def topology(_: web.Request) -> web.Response:
        return web.json_response(describe_topology(pipeline.status(), pipeline.serving_config))

    errors = error_middleware(ERROR_BODIES | relay_messages.ERROR_BODIES)
    app = web.Application(middlewares=[errors, auth_middleware(key, ui_auth, key_file)])
    limit_keep_alive(app, lambda: pipeline.draining)
    allow_origins(app, cors_origins)
    app.add_routes(
        [
            *task_routes,
            *(
                route
                for protocol in (openai, ollama, tokenize)
                for route in protocol.routes(service)
            ),
            web.get(TOPOLOGY_PATH, topology),
            web.get("/health", health),
            web.get("/ready", ready),
            web.get("/status", status),
            metrics_route(telemetry.exposition),
            *page.routes(),
        ]
    )
    return app

"""The routes that describe the gateway's models. Listing them wakes none."""

import hashlib
import time
from dataclasses import replace
from datetime import UTC, datetime

from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.auth import TOPOLOGY_PATH
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.ollama.writer import API_VERSION
from cake_runtime.api.openai.models import model_card, model_list
from cake_runtime.api.tasks import capabilities
from cake_runtime.gateway.registry import Model
from cake_runtime.gateway.service import GatewayService


def routes(service: GatewayService) -> list[web.RouteDef]:
    registry, started = service.registry, int(time.time())

    def card(http: web.Request, name: str, model: Model) -> Json:
        parent = model.name if model.adapter_in(name) else None
        return model_card(name, started, model.context, http.headers, parent)

    async def models(http: web.Request) -> web.Response:
        cards = [card(http, name, model) for name, model in registry.names().items()]
        return web.json_response(model_list(cards))

    async def one_model(http: web.Request) -> web.Response:
        name = http.match_info["model"]
        model = registry.candidates(name)[0]
        is_listed = name in model.entry.aliases or model.adapter_in(name)
        return web.json_response(card(http, name if is_listed else model.name, model))

    async def tags(http: web.Request) -> web.StreamResponse:
        listed = [
            _tag(name, model, started)
            for name, model in registry.names().items()
            if (name == model.name or model.adapter_in(name))
            and (model.ready or http.path != "/api/ps")
        ]
        return await send_json(http, {"models": listed})

    async def topology(http: web.Request) -> web.StreamResponse:
        async with service.call(http) as call:
            if not (model := call.grant.model).ready:
                raise CakeError(f"{model.name} is not ready: {model.status().message}", "NotReady")
            # Only a verified request is demand, and a dashboard must keep no model awake.
            call.grant = replace(call.grant, verified=False)
            return await service.forward(call, b"")

    async def show(http: web.Request) -> web.Response:
        """Some clients ask about every model, so one that is asleep gives its last answer."""
        async with service.call(http) as call:
            model = call.grant.model
            key = f"show/{call.grant.scope}/{model.name}"
            if not model.ready and (body := service.cache.read(key)):
                return web.json_response(body=body)
            async with service.forwarded(call, bytes(call.body)) as (head, pieces):
                body = b"".join([piece async for piece in pieces if isinstance(piece, bytes)])
            if head.status == 200 and body != service.cache.read(key):
                service.cache.share({key: body})
            return web.Response(body=body, status=head.status, headers=head.headers)

    async def version(_: web.Request) -> web.Response:
        return web.json_response({"version": API_VERSION})

    return [
        web.get("/v1/models", models),
        web.get("/v1/models/{model:.+}", one_model),
        web.get("/api/tags", tags),
        web.get("/api/ps", tags),
        web.post("/api/show", show),
        web.get(TOPOLOGY_PATH, topology),
        web.get("/api/version", version),
    ]


def _tag(name: str, model: Model, started: int) -> Json:
    """Ollama's description of a model. Its size and family are known only to its master."""
    details = dict.fromkeys(("format", "family", "parameter_size", "quantization_level"), "")
    task, parent = model.task or "generate", model.name if model.adapter_in(name) else ""
    return {
        "name": name,
        "model": name,
        "modified_at": datetime.fromtimestamp(started, UTC),
        "size": 0,
        "digest": hashlib.sha256(name.encode()).hexdigest(),
        "context_length": model.context,
        "task": task,
        "capabilities": capabilities(task, model.takes_images),
        "details": details | {"families": [], "parent_model": parent},
    }

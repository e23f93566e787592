"""The routes that describe the gateway's models. Listing them wakes none."""

import hashlib
import time
from datetime import UTC, datetime

from aiohttp import web

from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.ollama.writer import API_VERSION
from cake_runtime.api.openai.models import model_card, model_list
from cake_runtime.gateway.registry import Model
from cake_runtime.gateway.service import GatewayService


def routes(service: GatewayService) -> list[web.RouteDef]:
    registry, started = service.registry, int(time.time())

    def by_name() -> dict[str, Model]:
        models = registry.models.values()
        names = [*registry.models, *(alias for model in models for alias in model.entry.aliases)]
        return {name: registry.candidates(name)[0] for name in names}

    async def models(http: web.Request) -> web.Response:
        cards = [model_card(n, started, m.context, http.headers) for n, m in by_name().items()]
        return web.json_response(model_list(cards))

    async def one_model(http: web.Request) -> web.Response:
        name = http.match_info["model"]
        model = registry.candidates(name)[0]
        name = name if name in model.entry.aliases else model.name
        return web.json_response(model_card(name, started, model.context, http.headers))

    async def tags(http: web.Request) -> web.StreamResponse:
        listed = [m for m in registry.models.values() if m.ready or http.path != "/api/ps"]
        return await send_json(http, {"models": [_tag(model, started) for model in listed]})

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
        web.get("/api/version", version),
    ]


def _tag(model: Model, started: int) -> Json:
    """Ollama's description of a model. Its size and family are known only to its master."""
    details = dict.fromkeys(("parent_model", "format", "family", "parameter_size"), "")
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": datetime.fromtimestamp(started, UTC),
        "size": 0,
        "digest": hashlib.sha256(model.name.encode()).hexdigest(),
        "context_length": model.context,
        "details": details | {"families": [], "quantization_level": ""},
    }

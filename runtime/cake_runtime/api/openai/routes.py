"""The routes of OpenAI's chat and text completions, and its list of models."""

from datetime import UTC, datetime

from aiohttp import web

from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.openai.request import translate_chat, translate_completion


def routes(service: GenerationService) -> list[web.RouteDef]:
    def described(http: web.Request) -> Json:
        model = {
            "id": service.model,
            "object": "model",
            "created": service.started,
            "owned_by": "cake",
            "max_model_len": service.pipeline.status().context,
        }
        if "anthropic-version" not in http.headers:
            return model
        # Anthropic's clients ask at the same path.
        created = datetime.fromtimestamp(service.started, UTC).isoformat()
        return model | {"type": "model", "display_name": service.model, "created_at": created}

    async def models(http: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [described(http)], "has_more": False})

    async def one_model(http: web.Request) -> web.Response:
        return web.json_response(described(http))  # As in a chat request, any name is accepted.

    chat = service.generating(translate_chat)
    return [
        web.post("/v1/chat/completions", chat),
        web.post("/api/v1/chat/completions", chat),
        web.post("/v1/completions", service.generating(translate_completion, "text_completion")),
        web.get("/v1/models", models),
        web.get("/v1/models/{model:.+}", one_model),
    ]

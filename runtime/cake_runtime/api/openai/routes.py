"""OpenAI's list of models."""

from aiohttp import web

from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.openai.models import model_card, model_list


def routes(service: GenerationService) -> list[web.RouteDef]:
    def described(http: web.Request) -> Json:
        context = service.pipeline.status().context
        return model_card(service.model, service.started, context, http.headers)

    async def models(http: web.Request) -> web.Response:
        return web.json_response(model_list([described(http)]))

    async def one_model(http: web.Request) -> web.Response:
        return web.json_response(described(http))  # As in a chat request, any name is accepted.

    return [
        web.get("/v1/models", models),
        web.get("/v1/models/{model:.+}", one_model),
    ]

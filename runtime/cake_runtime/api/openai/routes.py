"""OpenAI's list of models."""

from aiohttp import web

from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.model_service import ModelService
from cake_runtime.api.openai.models import model_card, model_list


def routes(service: ModelService) -> list[web.RouteDef]:
    def cards(http: web.Request) -> dict[str, Json]:
        status = service.pipeline.status()
        parents = {service.model: None} | dict.fromkeys(status.adapters, service.model)
        return {
            name: model_card(name, service.started, status.context, http.headers, parent)
            for name, parent in parents.items()
        }

    async def models(http: web.Request) -> web.Response:
        return web.json_response(model_list(list(cards(http).values())))

    async def one_model(http: web.Request) -> web.Response:
        return web.json_response(cards(http)[service.served(http.match_info["model"]).name])

    return [
        web.get("/v1/models", models),
        web.get("/v1/models/{model:.+}", one_model),
    ]

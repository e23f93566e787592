"""The route of Anthropic's Messages API that counts tokens."""

from aiohttp import web

from cake_runtime.api.anthropic.request import translate
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.service import GenerationService


def routes(service: GenerationService) -> list[web.RouteDef]:
    def count_tokens(given: Json, ignored: list[str]) -> Json:
        return {"input_tokens": len(service.prompt_tokens(translate(given), ignored))}

    return [web.post("/v1/messages/count_tokens", service.answering(count_tokens))]

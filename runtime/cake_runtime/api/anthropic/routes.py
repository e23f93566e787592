"""The route of Anthropic's Messages API that counts tokens."""

from aiohttp import web

from cake_runtime.api.anthropic.request import translate
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.model_service import FromPrompt
from cake_runtime.api.generation.service import GenerationService


def routes(service: GenerationService) -> list[web.RouteDef]:
    def count_tokens(given: Json, _: list[str]) -> FromPrompt:
        return FromPrompt(translate(given), lambda tokens: {"input_tokens": len(tokens)})

    return [web.post("/v1/messages/count_tokens", service.answering(count_tokens))]

"""The routes of OpenAI's Responses API."""

from functools import partial

from aiohttp import web

from cake_runtime.api.byte_cache import ByteCache
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.model_service import FromPrompt
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.responses.request import translate
from cake_runtime.api.responses.store import ResponseStore


def routes(service: GenerationService) -> list[web.RouteDef]:
    store = ResponseStore(cache := ByteCache())

    def count_tokens(given: Json, _: list[str]) -> FromPrompt:
        return FromPrompt(
            translate(store, given),
            lambda tokens: {"object": "response.input_tokens", "input_tokens": len(tokens)},
        )

    async def retrieve(http: web.Request) -> web.Response:
        return web.json_response(body=store.response(http.match_info["id"]))

    async def delete(http: web.Request) -> web.Response:
        cache.remove(store.keys_of(response_id := http.match_info["id"]))
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    return [
        web.post("/v1/responses", service.generating(partial(translate, store))),
        web.post("/v1/responses/input_tokens", service.answering(count_tokens)),
        web.get("/v1/responses/{id}", retrieve),
        web.delete("/v1/responses/{id}", delete),
    ]

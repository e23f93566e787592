"""The routes of every protocol that need a master, and those of the stored responses."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cake_runtime.api.bodies import MAX_IMAGE_BODY_BYTES
from cake_runtime.api.generation.adapter import Translate
from cake_runtime.api.protocols import GENERATING, POOLING
from cake_runtime.api.responses import request as responses
from cake_runtime.api.responses.store import ResponseStore, key_of
from cake_runtime.gateway.service import Call, GatewayService
from cake_runtime.gateway.stored_responses import ScopedCache

_FORWARDED = ("/v1/messages/count_tokens", "/tokenize", "/detokenize")


def routes(service: GatewayService) -> list[web.RouteDef]:
    def generating(translate: Translate) -> Handler:
        async def handler(http: web.Request) -> web.StreamResponse:
            async with service.call(http) as call:
                return await service.generate(call, translate)

        return handler

    async def pool(http: web.Request) -> web.StreamResponse:
        async with service.call(http) as call:
            return await service.pool(call, *POOLING[http.path])

    async def forward(http: web.Request) -> web.StreamResponse:
        async with service.call(http) as call:
            return await service.forward(call, call.body)

    @asynccontextmanager
    async def store_for(call: Call) -> AsyncIterator[ResponseStore]:
        cache = ScopedCache(service.cache, service.access.scope(call.http), call.grant.scope)
        call.stored_bytes = await cache.fetch(responses.stored_keys(call.given))
        # The translation refuses more than a body's worth.
        with service.bodies.holding(min(call.stored_bytes, MAX_IMAGE_BODY_BYTES)):
            yield ResponseStore(cache)

    async def create_response(http: web.Request) -> web.StreamResponse:
        async with service.call(http) as call, store_for(call) as store:
            return await service.generate(call, partial(responses.translate, store), stores=True)

    async def count_tokens(http: web.Request) -> web.StreamResponse:
        async with service.call(http) as call, store_for(call) as store:

            def expanded() -> bytes:
                return msgspec.json.encode(responses.with_stored_items(store, call.given))

            return await service.forward(call, await service.compute(call, expanded))

    async def stored(http: web.Request) -> web.Response:
        response_id = http.match_info["id"]
        store = ResponseStore(cache := ScopedCache(service.cache, service.access.scope(http)))
        await cache.fetch([key_of("response", response_id)])
        if http.method != "DELETE":
            return web.json_response(body=store.response(response_id))
        await cache.remove(store.keys_of(response_id))
        return web.json_response({"id": response_id, "object": "response", "deleted": True})

    return [
        *(web.post(path, generating(translate)) for path, (translate, _) in GENERATING.items()),
        *(web.post(path, pool) for path in POOLING),
        *(web.post(path, forward) for path in _FORWARDED),
        web.post("/v1/responses", create_response),
        web.post("/v1/responses/input_tokens", count_tokens),
        web.get("/v1/responses/{id}", stored),
        web.delete("/v1/responses/{id}", stored),
    ]

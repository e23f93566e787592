"""The master's routes for a gateway."""

import asyncio
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from cake_runtime.api.generation.adapter import Translation
from cake_runtime.api.generation.leniency import Json, convert
from cake_runtime.api.generation.request import ChatRequest, CompletionRequest
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.relay.messages import ISOLATION_PATH, PATHS, RelayRequest
from cake_runtime.api.relay.writer import RelayWriter


def routes(service: GenerationService) -> list[web.RouteDef]:
    lock = asyncio.Lock()

    def translate(kind: type[RelayRequest[Any]], given: Json) -> Translation:
        request = convert(given, kind)
        request.resume.check(fingerprint := service.fingerprint())
        writer = partial(
            RelayWriter, fingerprint=fingerprint, draining=lambda: service.pipeline.draining
        )
        params = msgspec.structs.replace(request.params, stream=True)
        return Translation(params, writer, request.ignored, request.names, request.resume)

    async def isolation(http: web.Request) -> web.StreamResponse:
        """A lock among gateways: the headers grant it, and closing the connection releases it.

        A gateway holds it while it resumes a request that may have crashed another master. It
        blocks nothing here, and gateways wait for it only briefly.
        """
        async with lock:
            await web.StreamResponse().prepare(http)
            return await asyncio.Future()

    chat, completion = RelayRequest[ChatRequest], RelayRequest[CompletionRequest]
    return [
        web.post(PATHS[ChatRequest], service.generating(partial(translate, chat))),
        web.post(
            PATHS[CompletionRequest],
            service.generating(partial(translate, completion), "text_completion"),
        ),
        web.post(ISOLATION_PATH, isolation),
    ]

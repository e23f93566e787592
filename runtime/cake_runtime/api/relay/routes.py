"""The master's routes for a gateway."""

from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from cake_runtime.api.generation.adapter import Translation
from cake_runtime.api.generation.leniency import Json, convert
from cake_runtime.api.generation.request import ChatRequest, CompletionRequest
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.relay.isolation import SuspectQueue
from cake_runtime.api.relay.messages import ISOLATION_PATH, PATHS, RelayRequest
from cake_runtime.api.relay.writer import RelayWriter


def routes(service: GenerationService) -> list[web.RouteDef]:
    def translate(kind: type[RelayRequest[Any]], given: Json) -> Translation:
        request = convert(given, kind)
        request.resume.check(fingerprint := service.fingerprint(), request.params.model)
        writer = partial(
            RelayWriter,
            fingerprint=fingerprint,
            draining=lambda: service.pipeline.draining,
            defaults=service.defaults,
        )
        # The gateway sees from the reply that an adapter is missing, and tries another master.
        adapters = (adapter.name for adapter in service.pipeline.serving_config.adapters)
        model = request.params.model if request.params.model in adapters else ""
        params = msgspec.structs.replace(request.params, stream=True, model=model)
        return Translation(params, writer, request.ignored, request.names, request.resume)

    chat, completion = RelayRequest[ChatRequest], RelayRequest[CompletionRequest]
    return [
        web.post(PATHS[ChatRequest], service.generating(partial(translate, chat))),
        web.post(
            PATHS[CompletionRequest],
            service.generating(partial(translate, completion), "text_completion"),
        ),
        web.post(ISOLATION_PATH, SuspectQueue().take_turn),
    ]

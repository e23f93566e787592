"""Release 0.1.0's handlers and parsers of OpenAI's API, which refuse what they do not honour."""

from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from cake_runtime.api.bodies import parse_object
from cake_runtime.api.errors import error_middleware
from cake_runtime.api.generation.adapter import Translate
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.ignored import IgnoredParameters
from cake_runtime.api.generation.request import ChatRequest, CompletionRequest
from cake_runtime.api.generation.service import GenerationService
from cake_runtime.api.openai.request import translate_chat, translate_completion
from cake_runtime.api.sse import COMMENT, EVENT_STREAM, data_event, send_stream
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.engine import Engine
from cake_runtime.master.pipeline import Pipeline
from cake_telemetry.sdk import Telemetry

openai_errors = error_middleware({})
PARAMETER_OPENER = "<parameter={}>\n"
PARAMETER_CLOSER = "\n</parameter>\n"


class CompletionHandlers:
    def __init__(
        self,
        pipeline: Pipeline,
        engine: Engine,
        language: Tokenizer,
        defaults: RequestDefaults,
        telemetry: Telemetry,
    ) -> None:
        self._service = GenerationService(pipeline, engine, language, defaults, telemetry, True)

    async def complete(self, http: web.Request) -> web.StreamResponse:
        return await self._service.generating(translate_chat)(http)

    async def complete_text(self, http: web.Request) -> web.StreamResponse:
        return await self._service.generating(translate_completion, "text_completion")(http)


def parse_chat(body: bytes | bytearray) -> ChatRequest:
    params: ChatRequest = _parse(body, translate_chat)
    return params


def parse_completion(body: bytes | bytearray) -> CompletionRequest:
    params: CompletionRequest = _parse(body, translate_completion)
    return params


def _parse(body: bytes | bytearray, translate: Translate) -> Any:
    translation = translate(parse_object(body))
    IgnoredParameters(strict=True).report(translation.ignored)
    return translation.params


async def send_events(http: web.Request, events: AsyncIterator[bytes]) -> web.StreamResponse:
    frames = (data_event(event) async for event in events)
    return await send_stream(http, frames, {"Content-Type": EVENT_STREAM}, lambda: COMMENT)

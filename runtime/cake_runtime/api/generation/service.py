"""Serves a request of any protocol: admits it, submits it to the engine, and sends the response."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cake_runtime.api.bodies import check_text_size, parse_object
from cake_runtime.api.errors import ApiError, ContextOverflow
from cake_runtime.api.generation.adapter import ResponseWriter, Translate, Translation
from cake_runtime.api.generation.chat_prompt import unused_settings
from cake_runtime.api.generation.content import misplaced_image, without_images
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.http_span import HttpSpan
from cake_runtime.api.generation.model_service import ModelService
from cake_runtime.api.generation.reply import Reply
from cake_runtime.api.generation.reply_builder import Prompts, ReplyBuilder, tokenize
from cake_runtime.api.generation.request import ChatRequest, CommonParameters, SentImage
from cake_runtime.api.generation.respond import respond
from cake_runtime.api.images.chat_images import ChatImages
from cake_runtime.api.images.reader import ImageReader
from cake_runtime.api.sse import merged
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.engine import Engine
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.telemetry.master import RequestMetrics
from cake_telemetry.sdk import Telemetry

MAX_COUNTED_TOKENS = 1 << 18
"""Clients count a prompt to learn whether it fits, so they may count past a shorter context."""


class GenerationService(ModelService):
    _engine: Engine

    def __init__(
        self,
        pipeline: Pipeline,
        engine: Engine,
        tokenizer: Tokenizer,
        defaults: RequestDefaults,
        telemetry: Telemetry,
        strict: bool = False,
        image_hosts: Sequence[str] = (),
    ) -> None:
        super().__init__(pipeline, engine, tokenizer, strict)
        self.defaults = defaults
        metrics = RequestMetrics(telemetry.meter)
        self._http_span = partial(HttpSpan, telemetry, metrics, self.model, tokenizer.decode)
        self._images = ImageReader(tokenizer, image_hosts)
        self._replies = ReplyBuilder(engine, tokenizer)

    def generating(self, translate: Translate, operation: str = "chat") -> Handler:
        """The handler of a route that runs the model."""

        async def handler(http: web.Request) -> web.StreamResponse:
            async with AsyncExitStack() as held:
                held.enter_context(self.activity.request())
                http_span = held.enter_context(self._http_span(operation, http.headers))
                self._require_started()
                async with self._admitted(http) as body:
                    translation, prompts = await self._prepare(body, translate, self.context, held)
                    params, resume = translation.params, translation.resume
                    model = self.served(params.model)
                    http_span.set_model(model.name)
                    # --strict must not end a reply that a lenient master began.
                    headers = self._ignored.report(() if resume.choices else translation.ignored)
                    generation, replies = await self._replies.build(
                        params, prompts, self.context, resume, model
                    )
                del body  # No budget counts it any longer.
                await self._until_ready(len(replies))
                writer = translation.writer(generation)
                return await self._respond(http, params, replies, writer, headers, http_span)

        return handler

    async def _prompt_tokens(
        self, body: bytearray, translation: Translation, ignored: list[str]
    ) -> list[int]:
        """The prompt that a request would get, even if it is too long to run."""
        context = max(2 * self.context, MAX_COUNTED_TOKENS)
        try:
            async with AsyncExitStack() as held:
                translation, prompts = await self._prepare(body, translation, context, held)
        except ContextOverflow as error:
            raise ContextOverflow(error.context, self.context, error.param, exact=False) from None
        ignored += translation.ignored
        return prompts.tokens[0]

    async def _prepare(
        self, body: bytearray, source: Translate | Translation, context: int, held: AsyncExitStack
    ) -> tuple[Translation, Prompts]:
        """Makes the prompts. Their images count against a budget for as long as `held` lasts."""

        def begin() -> tuple[Translation, Prompts | list[SentImage]]:
            translation = source if isinstance(source, Translation) else source(parse_object(body))
            params = translation.params
            sent = params.images if isinstance(params, ChatRequest) else []
            check_text_size(len(body) - sum(len(image.url) for image in sent))
            if sent and isinstance(params, ChatRequest):
                if self.pipeline.takes_images:
                    _check_places(params)
                    return translation, sent
                config, ignored = self.pipeline.serving_config, list(translation.ignored)
                could_see = config.shape.vision or config.without_images
                cause = self.pipeline.without_images if could_see else ""
                params = without_images(params, ignored, cause)
                translation = replace(translation, params=params, ignored=ignored)
            return self._tokenize(translation, context)

        translation, result = await self._on_thread(body, begin)
        if isinstance(result, Prompts):
            return translation, result
        sources = [(image.url, image.param) for image in result]
        images = await held.enter_async_context(self._images.read(sources, context))
        return await self._on_thread(body, partial(self._tokenize, translation, context, images))

    def _tokenize(
        self, translation: Translation, context: int, images: ChatImages | None = None
    ) -> tuple[Translation, Prompts]:
        defaults = translation.resume.defaults or self.defaults
        params, names = defaults.fill(translation.params), translation.names
        try:
            prompts = tokenize(params, self.tokenizer, context, images)
        except ApiError as error:
            error.param = names.get(error.param or "", error.param)
            raise
        hints = unused_settings(params, self.tokenizer) if isinstance(params, ChatRequest) else []
        ignored = [*translation.ignored, *filter(None, (names.get(hint, hint) for hint in hints))]
        if params.ignore_eos and prompts.output_grammar.constrained:
            # Nothing but an end token can follow a grammar's end.
            params = msgspec.structs.replace(params, ignore_eos=False)
            ignored.append("ignore_eos")
        return replace(translation, params=params, ignored=ignored), prompts

    async def _respond(
        self,
        http: web.Request,
        params: CommonParameters,
        replies: Sequence[Reply],
        writer: ResponseWriter,
        headers: Mapping[str, str],
        http_span: HttpSpan,
    ) -> web.StreamResponse:
        engine = self._engine
        request_tracers = http_span.follow(writer.id, params, replies)
        with ExitStack() as stack:
            sources = []
            for reply, request_tracer in zip(replies, request_tracers, strict=True):
                arrivals = stack.enter_context(engine.generate(reply.request, request_tracer))
                sources.append(reply.updates(arrivals, engine.cancel))
            updates = stack.enter_context(merged(sources))
            return await respond(http, writer, updates, headers, params.stream)


def _check_places(chat: ChatRequest) -> None:
    for message in chat.messages:
        if message.role not in ("user", "tool") and message.images:
            raise misplaced_image(message.images[0].param)

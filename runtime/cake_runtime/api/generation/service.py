"""Serves a request of any protocol: admits it, submits it to the engine, and sends the response."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from cake_planner.errors import CakeError
from cake_runtime.activity import Activity
from cake_runtime.api.bodies import (
    MAX_IMAGE_BODY_BYTES,
    SMALL_BODY_BYTES,
    BodyReader,
    check_text_size,
    parse_object,
)
from cake_runtime.api.errors import ApiError, ContextOverflow
from cake_runtime.api.generation.adapter import ResponseWriter, Translate, Translation
from cake_runtime.api.generation.chat_prompt import unused_settings
from cake_runtime.api.generation.content import misplaced_image, without_images
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.http_span import HttpSpan
from cake_runtime.api.generation.ignored import IgnoredParameters
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.reply import Reply
from cake_runtime.api.generation.reply_builder import Prompts, ReplyBuilder, ServedModel, tokenize
from cake_runtime.api.generation.request import ChatRequest, CommonParameters, SentImage
from cake_runtime.api.generation.respond import respond
from cake_runtime.api.generation.resume import Fingerprint
from cake_runtime.api.images.chat_images import ChatImages
from cake_runtime.api.images.processor import not_served
from cake_runtime.api.images.reader import ImageReader
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.sse import merged
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.engine import Engine
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.telemetry.master import RequestMetrics
from cake_telemetry.sdk import Telemetry

PAUSE_WAIT_SECONDS = 30.0
"""How long a new request waits for a pipeline that has served before to be ready again."""
MAX_COUNTED_TOKENS = 1 << 18
"""Clients count a prompt to learn whether it fits, so they may count past a shorter context."""
_POLL_SECONDS = 0.05
_T = TypeVar("_T")


class FromPrompt(NamedTuple):
    """An answer that follows from the tokens of a request's prompt."""

    translation: Translation
    answer: Callable[[list[int]], Json]


Answer = Callable[[Json, list[str]], Json | FromPrompt]
"""Answers a body without the model, on a thread. It adds the names that it ignores to the list."""


class GenerationService:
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
        self.pipeline, self.tokenizer = pipeline, tokenizer
        self._engine, self.defaults = engine, defaults
        status = pipeline.status()
        self.model, self._first_context = status.model, status.context
        self.started = int(time.time())
        metrics = RequestMetrics(telemetry.meter)
        self._http_span = partial(HttpSpan, telemetry, metrics, self.model, tokenizer.decode)
        self.activity = Activity()
        self._bodies = BodyReader(
            MAX_IMAGE_BODY_BYTES if pipeline.serving_config.shape.vision else 0
        )
        self._images = ImageReader(tokenizer, image_hosts)
        self._replies = ReplyBuilder(engine, tokenizer)
        self._ignored = IgnoredParameters(strict)
        # Small bodies have their own thread, so that they do not wait behind large ones.
        self._small_bodies = ThreadPoolExecutor(1, "tokenizer-small")
        self._large_bodies = ThreadPoolExecutor(1, "tokenizer-large")

    @property
    def context(self) -> int:
        return self._engine.context or self._first_context

    def fingerprint(self) -> Fingerprint:
        return self.pipeline.fingerprint() | {"tokenizer": self.tokenizer.digest}

    def idle_seconds(self) -> float:
        """The time since the last request ended, or since the model was first ready."""
        ready_at, idle = self._engine.first_ready_at, self.activity.idle_seconds()
        return (
            min(time.monotonic() - ready_at, math.inf if idle is None else idle) if ready_at else 0
        )

    def generating(self, translate: Translate, operation: str = "chat") -> Handler:
        """The handler of a route that runs the model."""

        async def handler(http: web.Request) -> web.StreamResponse:
            async with AsyncExitStack() as held:
                held.enter_context(self.activity.request())
                http_span = held.enter_context(self._http_span(operation, http.headers))
                if not (self.pipeline.ready or self.pipeline.status().recovering):
                    raise self._not_ready()
                async with self._admitted(http) as body:
                    translation, prompts = await self._prepare(body, translate, self.context, held)
                    params, resume = translation.params, translation.resume
                    model = self._served(params.model)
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

    def answering(self, answer: Answer) -> Handler:
        """The handler of a route that needs at most the tokenizer."""

        async def handler(http: web.Request) -> web.StreamResponse:
            ignored: list[str] = []
            with self.activity.request():
                async with self._admitted(http) as body:
                    result = await self._off_loop(body, lambda: answer(parse_object(body), ignored))
                    if isinstance(result, FromPrompt):
                        tokens = await self._prompt_tokens(body, result.translation, ignored)
                        result = await self._off_loop(body, partial(result.answer, tokens))
                    else:
                        check_text_size(len(body))
            return await send_json(http, result, self._ignored.report(ignored))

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
                if self.pipeline.serving_config.shape.vision:
                    self._check_images(params)
                    return translation, sent
                ignored = list(translation.ignored)
                params = without_images(params, ignored)
                translation = replace(translation, params=params, ignored=ignored)
            return self._tokenize(translation, context)

        translation, result = await self._off_loop(body, begin)
        if isinstance(result, Prompts):
            return translation, result
        sources = [(image.url, image.param) for image in result]
        images = await held.enter_async_context(self._images.read(sources, context))
        return await self._off_loop(body, partial(self._tokenize, translation, context, images))

    def _check_images(self, chat: ChatRequest) -> None:
        if cause := self.pipeline.without_images:
            raise not_served(cause)
        for message in chat.messages:
            if message.role not in ("user", "tool") and message.images:
                raise misplaced_image(message.images[0].param)

    def _served(self, name: str) -> ServedModel:
        """Any name that is not an adapter's means the base model."""
        for number, adapter in enumerate(self.pipeline.serving_config.adapters, 1):
            if adapter.name == name:
                return ServedModel(name, number)
        return ServedModel(self.model)

    @asynccontextmanager
    async def _admitted(self, http: web.Request) -> AsyncIterator[bytearray]:
        with self._engine.upload():
            async with self._bodies.read(http) as body:
                with self._engine.place_in_queue():
                    yield body

    async def _until_ready(self, choices: int) -> None:
        with self._engine.place_in_queue(choices):
            deadline = time.monotonic() + PAUSE_WAIT_SECONDS
            # A request that came before the drain began is still served.
            while not (self.pipeline.ready or self.pipeline.draining):
                if time.monotonic() > deadline:
                    raise self._not_ready()
                await asyncio.sleep(_POLL_SECONDS)

    def _not_ready(self) -> CakeError:
        return CakeError(f"the model is not ready: {self.pipeline.status().message}", "NotReady")

    async def _off_loop(self, body: bytearray, work: Callable[[], _T]) -> _T:
        thread = self._small_bodies if len(body) <= SMALL_BODY_BYTES else self._large_bodies
        return await asyncio.get_running_loop().run_in_executor(thread, work)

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

"""What a master's routes need whatever its model's task: admission, threads and idle time."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import Task
from cake_runtime.activity import Activity
from cake_runtime.api.bodies import SMALL_BODY_BYTES, BodyReader, check_text_size, parse_object
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Translation
from cake_runtime.api.generation.ignored import IgnoredParameters
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.reply_builder import ServedModel
from cake_runtime.api.generation.resume import Fingerprint
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.tasks import wrong_task
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.master.base_engine import BaseEngine
from cake_runtime.master.pipeline import Pipeline

PAUSE_WAIT_SECONDS = 30.0
"""How long a new request waits for a pipeline that has served before to be ready again."""
_POLL_SECONDS = 0.05
_T = TypeVar("_T")


class FromPrompt(NamedTuple):
    """An answer that follows from the tokens of a request's prompt."""

    translation: Translation
    answer: Callable[[list[int]], Json]


Answer = Callable[[Json, list[str]], Json | FromPrompt]
"""Answers a body without the model, on a thread. It adds the names that it ignores to the list."""


class ModelService:
    def __init__(
        self, pipeline: Pipeline, engine: BaseEngine[Any], tokenizer: Tokenizer, strict: bool
    ) -> None:
        self.pipeline, self.tokenizer, self._engine = pipeline, tokenizer, engine
        status = pipeline.status()
        self.model, self.task, self._first_context = status.model, status.task, status.context
        self.started = int(time.time())
        self.activity = Activity()
        self._bodies = BodyReader()
        self._ignored = IgnoredParameters(strict)
        # Small bodies have their own thread, so that they do not wait behind large ones.
        self._small_bodies = ThreadPoolExecutor(1, "tokenizer-small")
        self._large_bodies = ThreadPoolExecutor(1, "tokenizer-large")

    @property
    def context(self) -> int:
        return self._engine.context or self._first_context

    def served(self, name: str) -> ServedModel:
        """What a request's `model` means. Without adapters, any name means the model."""
        config, known = self.pipeline.serving_config, self._served_by_name
        # Ollama's clients add the tag.
        found = known.get(name) or known.get(name.removesuffix(":latest"))
        if config.adapters and not found:
            names = ", ".join([self.model, *(adapter.name for adapter in config.adapters)])
            message = f"there is no model {name[:200]!r}; use one of {names}"
            raise ApiError(message, "model", "model_not_found", 404)
        return found or known[""]

    @cached_property
    def _served_by_name(self) -> dict[str, ServedModel]:
        config = self.pipeline.serving_config
        bases = "", self.model, *config.aliases
        known = dict.fromkeys(bases, ServedModel(self.model))
        for number, adapter in enumerate(config.adapters, 1):
            spellings = adapter.name, *(f"{base}:{adapter.name}" for base in bases if base)
            known |= dict.fromkeys(spellings, ServedModel(adapter.name, number))
        return known

    def fingerprint(self) -> Fingerprint:
        return self.pipeline.fingerprint() | {"tokenizer": self.tokenizer.digest}

    def idle_seconds(self) -> float:
        """The time since the last request ended, or since the model was first ready."""
        ready_at, idle = self._engine.first_ready_at, self.activity.idle_seconds()
        return (
            min(time.monotonic() - ready_at, math.inf if idle is None else idle) if ready_at else 0
        )

    def answering(self, answer: Answer) -> Handler:
        """The handler of a route that needs at most the tokenizer."""

        async def handler(http: web.Request) -> web.StreamResponse:
            ignored: list[str] = []
            with self.activity.request():
                async with self._admitted(http) as body:
                    result = await self._off_loop(body, lambda given: answer(given, ignored))
                    if isinstance(result, FromPrompt):
                        tokens = await self._prompt_tokens(body, result.translation, ignored)
                        result = await self._on_thread(body, partial(result.answer, tokens))
                    else:
                        check_text_size(len(body))
            return await send_json(http, result, self._ignored.report(ignored))

        return handler

    def refusing(self, wanted: Task) -> Handler:
        """The handler of a route for models of another task."""

        async def handler(_: web.Request) -> web.StreamResponse:
            raise wrong_task(self.model, self.task, wanted)

        return handler

    async def _prompt_tokens(
        self, body: bytearray, translation: Translation, ignored: list[str]
    ) -> list[int]:
        """Only a model that generates has a prompt for a chat."""
        raise wrong_task(self.model, self.task, "generate")

    def _require_started(self) -> None:
        if not (self.pipeline.ready or self.pipeline.status().recovering):
            raise self._not_ready()

    @asynccontextmanager
    async def _admitted(self, http: web.Request) -> AsyncIterator[bytearray]:
        images = self.pipeline.serving_config.workload.images
        with self._engine.upload():
            async with self._bodies.read(http, images) as body:
                with self._engine.place_in_queue():
                    yield body

    async def _until_ready(self, places: int = 1) -> None:
        with self._engine.place_in_queue(places):
            deadline = time.monotonic() + PAUSE_WAIT_SECONDS
            # A request that came before the drain began is still served.
            while not (self.pipeline.ready or self.pipeline.draining):
                if time.monotonic() > deadline:
                    raise self._not_ready()
                await asyncio.sleep(_POLL_SECONDS)

    def _not_ready(self) -> CakeError:
        return CakeError(f"the model is not ready: {self.pipeline.status().message}", "NotReady")

    async def _off_loop(self, body: bytearray, work: Callable[[Json], _T]) -> _T:
        return await self._on_thread(body, lambda: work(parse_object(body)))

    async def _on_thread(self, body: bytearray, work: Callable[[], _T]) -> _T:
        thread = self._small_bodies if len(body) <= SMALL_BODY_BYTES else self._large_bodies
        return await asyncio.get_running_loop().run_in_executor(thread, work)

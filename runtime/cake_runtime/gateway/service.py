"""Serves the requests that go to a master: finds the model, checks the client, and dispatches."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TypeVar, cast

from aiohttp import web

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import Task
from cake_runtime.api.bodies import (
    MAX_IMAGE_BODY_BYTES,
    SMALL_BODY_BYTES,
    BodyReader,
    check_text_size,
    parse_object,
)
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import Translate
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.logprobs_budget import LogprobsBudget
from cake_runtime.api.generation.request import ChatRequest
from cake_runtime.api.generation.respond import respond
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.pooling.request import Translate as PoolingTranslate
from cake_runtime.api.tasks import wrong_task
from cake_runtime.gateway import affinity, balancer, proxy
from cake_runtime.gateway.access import Access, Grant
from cake_runtime.gateway.backend import POLL_SECONDS, Backend, Body
from cake_runtime.gateway.dispatch import Dispatch
from cake_runtime.gateway.limits import WaitLimits
from cake_runtime.gateway.peers import SharedCache
from cake_runtime.gateway.registry import Model, Registry
from cake_runtime.gateway.relay import Accepted, RelayedRequest
from cake_runtime.gateway.telemetry import GatewayTelemetry, RequestTelemetry

_T = TypeVar("_T")

Item = Accepted | ReplyUpdate | proxy.Head | bytes


@dataclass
class Call:
    """A request whose body has been read, and whose client may use its model."""

    http: web.Request
    body: bytearray
    given: Json
    grant: Grant
    telemetry: RequestTelemetry
    adapter: str
    stored_bytes: int = 0
    """The size of the stored items that the body refers to."""


class GatewayService:
    def __init__(
        self,
        registry: Registry,
        access: Access,
        cache: SharedCache,
        affinity_cache: SharedCache,
        bodies: BodyReader,
        limits: WaitLimits,
        telemetry: GatewayTelemetry,
    ) -> None:
        self.registry, self.access, self.cache = registry, access, cache
        self.bodies, self._affinity_cache = bodies, affinity_cache
        self._limits, self._telemetry = limits, telemetry
        self._logprobs_budget = LogprobsBudget()
        self._thread = ThreadPoolExecutor(1, "large-bodies")
        self._undiscovered_waiters = 0

    @asynccontextmanager
    async def call(self, http: web.Request) -> AsyncIterator[Call]:
        """The body counts against the shared budget throughout, since a resume needs it."""
        async with self.bodies.read(http, self.registry.may_take_images) as body:
            parse = (
                partial(dict, http.query) if http.method != "POST" else partial(parse_object, body)
            )
            given: Json = await self._compute(len(body), parse)
            older = given.get("name") if http.path == "/api/show" else None  # Ollama's old field.
            if not isinstance(name := given.get("model") or older or "", str):
                raise ApiError("model must be a string; see /v1/models", "model")
            await self._until_discovered(name)
            grant = self.access.grant(http, self.registry.candidates(name))
            with self._telemetry.request(grant.model.name, http.path, http.headers) as telemetry:
                call = Call(http, body, given, grant, telemetry, grant.model.adapter_in(name))
                del given  # It may be many times the body's size, and is not needed for long.
                yield call

    async def compute(self, call: Call, work: Callable[[], _T]) -> _T:
        return await self._compute(len(call.body) + call.stored_bytes, work)

    async def _compute(self, size: int, work: Callable[[], _T]) -> _T:
        """Work on a large request runs on a thread, so that it stalls no stream."""
        if size <= SMALL_BODY_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def generate(
        self, call: Call, translate: Translate, stores: bool = False
    ) -> web.StreamResponse:
        """A request that is not valid is refused here, and wakes no model.

        `stores` says that the translation keeps a second copy of the input, for a stored response.
        """
        http, given, call.given = call.http, call.given, {}
        _require_task(call.grant.model, "generate")
        translation = await self.compute(call, partial(translate, given))
        del given
        params = translation.params
        images = params.images if isinstance(params, ChatRequest) else []
        image_bytes = sum(len(image.url) for image in images)
        check_text_size(len(call.body) - image_bytes)
        if image_bytes > MAX_IMAGE_BODY_BYTES:
            message = f"the conversation's images are over {MAX_IMAGE_BODY_BYTES >> 20} MiB"
            raise ApiError(f"{message}; start a new one", status=413)
        name = ":".join(filter(None, (call.grant.model.name, call.adapter)))
        prefixes = await self.compute(call, partial(balancer.prefixes, name, params))
        choose = partial(affinity.choose, self._affinity_cache, prefixes)
        dispatch = Dispatch(
            call.grant, self._limits, choose, call.telemetry, call.adapter, bool(images)
        )
        relayed = RelayedRequest(dispatch, translation, self._logprobs_budget.open_account())

        def attempt(backend: Backend) -> AsyncGenerator[Item, None]:
            if backend.relays:
                return relayed.attempt(backend)
            return proxy.forward(dispatch, "POST", http.path, call.body, backend)

        async with AsyncExitStack() as stack:
            stack.enter_context(self.bodies.holding(stores * image_bytes))
            items = await stack.enter_async_context(_running(call, dispatch.run(attempt)))
            # Until a master has the request, the translation and the relayed body are copies too.
            with self.bodies.holding(2 * image_bytes):
                first = await anext(items)
            if isinstance(first, proxy.Head):
                call.telemetry.proxied(first.status)
                return await proxy.send(http, first, items)
            assert isinstance(first, Accepted)
            call.body.clear()  # Only a master that relays can go on with this reply.
            writer = translation.writer(first.generation)
            updates = cast(AsyncIterator[ReplyUpdate], items)
            return await respond(http, writer, updates, first.headers, params.stream)

    async def pool(self, call: Call, translate: PoolingTranslate, task: Task) -> web.StreamResponse:
        """As in `generate`, a request that is not valid wakes no model."""
        _require_task(call.grant.model, task)
        check_text_size(len(call.body))
        await self.compute(call, partial(translate, call.given, []))
        return await self.forward(call, call.body)

    async def forward(self, call: Call, body: Body) -> web.StreamResponse:
        async with self.forwarded(call, body) as (head, pieces):
            return await proxy.send(call.http, head, pieces)

    @asynccontextmanager
    async def forwarded(
        self, call: Call, body: Body
    ) -> AsyncIterator[tuple[proxy.Head, AsyncIterator[Item]]]:
        """A master's response to this body, at the request's own path."""
        call.given = {}
        dispatch = Dispatch(call.grant, self._limits, _least_loaded, call.telemetry)
        attempt = partial(proxy.forward, dispatch, call.http.method, call.http.path, body)
        async with _running(call, dispatch.run(attempt)) as items:
            head = await anext(items)
            assert isinstance(head, proxy.Head)
            call.telemetry.proxied(head.status)
            yield head, items

    async def _until_discovered(self, name: str) -> None:
        """A gateway may start before its masters, and then does not know their models' names."""
        limits, deadline = self._limits, time.monotonic() + self._limits.seconds
        while (backends := self.registry.undiscovered) and not self.registry.named(name):
            if all(backend.is_other_server for backend in backends):
                if self.registry.models:
                    return
                raise CakeError("no --backend is a master; see the gateway's log", "NotReady")
            if self._undiscovered_waiters >= limits.requests:
                message = f"{limits.requests} requests are waiting for a master; try again soon"
                raise CakeError(message, "QueueFull")
            if limits.closed or (left := deadline - time.monotonic()) <= 0:
                raise CakeError("a master has not answered yet; check each --backend", "NotReady")
            self._undiscovered_waiters += 1
            try:
                await self.registry.changed.wait(backends, min(left, POLL_SECONDS))
            finally:
                self._undiscovered_waiters -= 1


@asynccontextmanager
async def _running(
    call: Call, items: AsyncGenerator[Item, None]
) -> AsyncIterator[AsyncIterator[Item]]:
    """Counts the request as demand, and ends its attempt when the client has gone."""
    with call.grant.model.activity.request() if call.grant.verified else nullcontext():
        async with aclosing(items):
            yield items


def _require_task(model: Model, wanted: Task) -> None:
    if (task := model.task) and task != wanted:
        raise wrong_task(model.name, task, wanted)


def _least_loaded(loads: Mapping[str, int]) -> str:
    return min(loads, key=loads.__getitem__)

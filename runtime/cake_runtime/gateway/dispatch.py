"""Gets one request to a master: waits until one is ready, and tries again when it is lost."""

import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from typing import TypeVar

import aiohttp

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError, CannotResume
from cake_runtime.api.generation.resume import Fingerprint, difference, for_model
from cake_runtime.api.relay.messages import ISOLATION_PATH
from cake_runtime.gateway.access import Grant
from cake_runtime.gateway.backend import Backend, BackendLost, Body
from cake_runtime.gateway.crash_record import MAX_BREAKS, CrashRecord
from cake_runtime.gateway.limits import WaitLimits
from cake_runtime.gateway.telemetry import RequestTelemetry

log = logging.getLogger(__name__)

_BUSY_SECONDS = 0.5
"""A master that has refused a request gets it again after this long."""
_T = TypeVar("_T")


class Refused(Exception):
    """The master is alive, but cannot take the request, or go on with it, just now."""

    def __init__(self, error: ApiError) -> None:
        self.error = error


class Dispatch:
    def __init__(
        self,
        grant: Grant,
        limits: WaitLimits,
        choose: Callable[[Mapping[str, int]], str],
        telemetry: RequestTelemetry,
        adapter: str = "",
        has_images: bool = False,
    ) -> None:
        """`choose` is given the load of each master that could serve, by URL."""
        self.adapter, self.has_images = adapter, has_images
        self.fingerprint: Fingerprint | None = None
        """Set once a master has begun the reply. Only an equal one may go on."""
        self._grant, self._model, self._verified = grant, grant.model, grant.verified
        self._limits, self._choose, self._telemetry = limits, choose, telemetry
        self._crashes = CrashRecord()
        self._refused: dict[Backend, float] = {}
        """When each master that has refused may be asked again."""
        self._accepted = self._resuming = False
        self._deadline: float | None = None

    async def run(
        self, attempt: Callable[[Backend], AsyncGenerator[_T, None]]
    ) -> AsyncGenerator[_T, None]:
        """Yields the items of one attempt after another, until one of them ends."""
        try:
            while True:
                backend = await self._ready_backend()
                process = backend.status.process if backend.status else None
                try:
                    async with AsyncExitStack() as stack:
                        turn = await self._take_turn(backend, stack)
                        try:
                            async with aclosing(attempt(backend)) as items:
                                async for item in items:
                                    if turn and not self._crashes.suspect:
                                        turn = None
                                        await stack.aclose()
                                    yield item
                            return
                        except BackendLost as lost:
                            # An older master has no turns, so its second crash is the last.
                            alone = _is_alone(turn) or not backend.relays
                            await self._record_break(backend, process, lost, alone)
                except BackendLost:  # The request was still waiting for its turn.
                    self._back_off(backend)
                except Refused as refused:
                    self._record_refusal(backend, refused.error)
        except BaseException as error:  # A stream reports its error in band, and raises nothing.
            self._telemetry.failed(error)
            raise
        finally:
            self._set_resuming(False)

    def progressed(self, tokens: int) -> None:
        """Takes the number of tokens that the furthest choice has gained in this attempt."""
        if self._deadline:
            self._reset_wait()
        self._crashes.record_progress(tokens)
        if self._resuming and not self._crashes.suspect:
            self._set_resuming(False)

    @asynccontextmanager
    async def request(
        self, backend: Backend, method: str, path: str, body: Body = b""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        keys = self._grant.keys()
        # The master may have got a key since its last status.
        for key in keys if keys and backend.wants_key else ["", *keys]:
            headers = {"Content-Type": "application/json", **self._telemetry.headers}
            if key:
                headers["Authorization"] = f"Bearer {key}"
            async with backend.request(method, path, headers, body) as response:
                if response.status != 401:
                    yield response
                    return
        raise ApiError(
            f"the master of {self._model.name} refused the API key; send that model's key, or give "
            "it to the gateway with --backend-key (api.keySecretRef in a CakeCluster)",
            code="invalid_api_key",
            status=self._grant.refusal_status,
        )

    async def _take_turn(
        self, backend: Backend, stack: AsyncExitStack
    ) -> aiohttp.ClientResponse | None:
        """A suspect's turn in the master's `SuspectQueue`, which lasts until the stack closes."""
        if not (self._crashes.suspect and backend.relays):
            return None
        path = f"{ISOLATION_PATH}?seconds={self._crashes.isolation_seconds}"
        return await stack.enter_async_context(self.request(backend, "POST", path))

    async def _record_break(
        self, backend: Backend, process: str | None, lost: BackendLost, alone: bool
    ) -> None:
        if self._limits.closed or not lost.delivered:
            self._back_off(backend)
            return
        self._accepted = True
        self._reset_wait()
        self._set_resuming(True)
        status = None if lost.silent else await backend.fetch_status()
        crashed = status is None or status.process != process
        self._telemetry.resumed("crash" if crashed else "connection")
        match self._crashes.record_break(crashed, alone):
            case "crashes":
                log.warning("A request for %s has crashed two masters", self._model.name)
                raise ApiError(
                    "two masters stopped while they ran this request, the second one after it had "
                    "been set apart from the others; change the request, and see the masters' logs",
                    code="request_crashed_master",
                    status=500,
                )
            case "breaks":
                message = f"the connection to a master broke {MAX_BREAKS} times without progress"
                raise ApiError(f"{message}; see its log", code="master_lost", status=502)

    def _record_refusal(self, backend: Backend, error: ApiError) -> None:
        self._back_off(backend)
        if error.code == "not_ready":
            backend.doubt()
            if self.fingerprint is not None and not self._resuming:
                self._set_resuming(True)
                self._telemetry.resumed("shutdown")
            return
        # A new request is not held behind full queues, so that its client can back off.
        is_new = not self._accepted and self.fingerprint is None
        if is_new and all(each in self._refused for each in self._model.backends if each.ready):
            raise error

    def _back_off(self, backend: Backend) -> None:
        """Past the deadline a refusal is final, or masters that refuse in turn would never end."""
        now = time.monotonic()
        self._deadline = self._deadline or now + self._limits.seconds
        self._refused[backend] = now + _BUSY_SECONDS if now < self._deadline else math.inf

    def _reset_wait(self) -> None:
        self._deadline = None
        self._refused.clear()

    def _set_resuming(self, resuming: bool) -> None:
        self._model.resuming += resuming - self._resuming
        self._resuming = resuming

    async def _ready_backend(self) -> Backend:
        if backend := self._pick():
            return backend
        model, limits, began = self._model, self._limits, time.monotonic()
        if model.queued >= limits.requests and not self._resuming:
            message = f"{limits.requests} requests are waiting for {model.name}; try again soon"
            raise CakeError(message, "QueueFull")
        self._deadline = self._deadline or began + limits.seconds
        model.queued, model.waiting = model.queued + 1, model.waiting + self._verified
        try:
            while not (backend := self._pick()):
                await self._wait(self._deadline)
            return backend
        finally:
            model.queued, model.waiting = model.queued - 1, model.waiting - self._verified
            self._telemetry.waited(time.monotonic() - began)

    async def _wait(self, deadline: float) -> None:
        model, left = self._model, deadline - time.monotonic()
        if model.removed or (self.adapter and self.adapter not in model.adapters):
            message = f"{self.adapter or model.name} is no longer served here; see /v1/models"
            raise ApiError(message, "model", "model_not_found", 404)
        if left <= 0 or (model.entry.failed and not self._resuming):
            waited = f" after {self._limits.seconds:g} s" if left <= 0 else ""
            lacking = self.adapter and not any(map(self._has_adapter, model.backends))
            cause = model.status().message or (
                f"no master has loaded the adapter {self.adapter}"
                if lacking
                else "its masters do not take the request"
            )
            raise CakeError(f"{model.name} is not ready{waited}: {cause}", "NotReady")
        seconds = min(left, _BUSY_SECONDS) if self._refused else left
        await model.changed.wait(model.backends, seconds)

    def _pick(self) -> Backend | None:
        if self._limits.closed:
            raise CakeError("the gateway was shut down; send the request again", "NotReady")
        listings, now = self._model.backends, time.monotonic()
        usable = [
            backend for backend in listings if backend.answering and self._has_adapter(backend)
        ]
        if self.has_images:  # If no master takes images, any of them can say why.
            usable = [b for b in usable if b.status and b.status.images] or usable
        if self.fingerprint is not None:
            usable = self._compatible(usable, self.fingerprint)
        ready = [b for b in usable if b.ready and self._refused.get(b, 0) <= now]
        by_url = {b.url: b for b in [b for b in ready if not listings[b].standby] or ready}
        return by_url[self._choose({url: b.load for url, b in by_url.items()})] if ready else None

    def _has_adapter(self, backend: Backend) -> bool:
        """A master that lacks it would answer with the base model."""
        return not self.adapter or bool(backend.status and self.adapter in backend.status.adapters)

    def _compatible(self, backends: list[Backend], fingerprint: Fingerprint) -> list[Backend]:
        """Raises if the model is served, but by no master that could go on with the reply."""
        wanted = for_model(fingerprint, self.adapter)
        found = {
            backend: for_model(backend.status.fingerprint, self.adapter)
            for backend in backends
            if backend.status and backend.status.state != "draining"
        }
        equal = [backend for backend, own in found.items() if own == wanted]
        if not equal and (ready := [own for backend, own in found.items() if backend.ready]):
            raise CannotResume(difference(wanted, ready[0]))
        return equal


def _is_alone(turn: aiohttp.ClientResponse | None) -> bool:
    """The master sends a body once another suspect runs too."""
    return turn is not None and turn.ok and not turn.content.total_bytes

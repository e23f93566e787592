"""The gateway's models and their masters, as a routing table or a list of URLs gives them."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress

import aiohttp

from cake_planner.schema.gateway_status import ModelState, ModelStatus
from cake_planner.schema.master_status import MasterStatus, Task
from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.activity import Activity
from cake_runtime.api.errors import ApiError
from cake_runtime.gateway.backend import Backend

DISCOVERY_SECONDS = 20.0
"""For this long after the start, a master that has not answered may yet claim an unknown name."""
_LISTED_NAMES = 20


class Signal:
    """Wakes the tasks that are waiting when it is sent."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def send(self) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, backends: Iterable[Backend], seconds: float) -> None:
        """Returns after `seconds` at the latest. The backends are polled often meanwhile."""
        with ExitStack() as stack, suppress(TimeoutError):
            for backend in backends:
                stack.enter_context(backend.awaited())
            async with asyncio.timeout(seconds):
                await self._event.wait()


class Model:
    def __init__(self, entry: ModelEntry) -> None:
        self.entry, self.name = entry, entry.name
        self.backends: dict[Backend, BackendEntry] = {}
        self.removed = False
        self.changed = Signal()
        self.activity = Activity()
        self.queued = self.waiting = self.resuming = 0
        """`waiting` leaves out the queued requests whose keys only a master can check."""

    @property
    def ready(self) -> bool:
        return any(backend.ready for backend in self.backends)

    @property
    def master_status(self) -> MasterStatus | None:
        """That of a ready master, or else of any that answers."""
        answering = (backend for backend in self.backends if backend.answering)
        best = max(answering, key=lambda backend: backend.ready, default=None)
        return best.status if best else None

    @property
    def context(self) -> int | None:
        statuses = self.master_status, *(backend.status for backend in self.backends)
        return next((s.context for s in statuses if s), self.entry.context or None)

    @property
    def task(self) -> Task | None:
        """None while neither a master nor the routing table has said."""
        return status.task if (status := self.master_status) else self.entry.task

    @property
    def takes_images(self) -> bool:
        """While no master is ready, what one last said still holds."""
        ready = [backend for backend in self.backends if backend.ready]
        said = any(b.status and b.status.images for b in ready or self.backends)
        return said or (self.entry.images and not ready)

    @property
    def adapters(self) -> list[str]:
        """During a rollout, some are only in the routing table or only on some masters."""
        served = (name for b in self.backends if b.status for name in b.status.adapters)
        return [*dict.fromkeys([*self.entry.adapters, *served])]

    def adapter_in(self, name: str) -> str:
        """The adapter that a request's `model` names, as ADAPTER or MODEL:ADAPTER, if any."""
        adapters = self.adapters
        for wanted in _spellings(name) if adapters else ():
            if wanted == self.name or wanted in self.entry.aliases:
                break
            for adapter in wanted, wanted.removeprefix(f"{self.name}:"):
                if adapter in adapters:
                    return adapter
        return ""

    def status(self) -> ModelStatus:
        entry, master = self.entry, self.master_status
        state: ModelState = "failed" if entry.failed else "asleep" if entry.asleep else "starting"
        message = entry.message or (master.message if master else "no master answers")
        ready = [listing for backend, listing in self.backends.items() if backend.ready]
        return ModelStatus(
            name=self.name,
            state="ready" if ready else state,
            message="" if ready else message,
            ready_backends=sum(not listing.standby for listing in ready) or min(len(ready), 1),
            open=self.activity.open,
            waiting=self.waiting,
            resuming=self.resuming,
            idle_seconds=self.activity.idle_seconds(),
            adapters=self.adapters,
        )


class Registry:
    def __init__(self, session: aiohttp.ClientSession, tasks: asyncio.TaskGroup) -> None:
        self.models: dict[str, Model] = {}
        self.peers: Sequence[str] = ()
        self.digest = ""
        self.changed = Signal()
        """Sent when the list of models may have changed."""
        self._session, self._tasks = session, tasks
        self._backends: dict[tuple[str, str], Backend] = {}
        self._polls: dict[Backend, asyncio.Task[None]] = {}
        self._serving: dict[Backend, list[Model]] = {}
        self._urls: Sequence[str] = ()
        self._discovery_ends = 0.0
        self._table = RoutingTable()

    def discover(self, urls: Sequence[str], peers: Sequence[str] = ()) -> None:
        """From now on, the models are those that the masters at these URLs report."""
        self._urls, self._discovery_ends = urls, time.monotonic() + DISCOVERY_SECONDS
        self.peers = peers
        self.update(self._discovered())

    def update(self, table: RoutingTable, digest: str = "") -> None:
        self._table, self.peers, self.digest = table, table.peers, digest
        listings = [listing for entry in table.models for listing in entry.backends]
        self._follow([*listings, *map(BackendEntry, self._urls)])
        before, self.models, self._serving = self.models, {}, {}
        for entry in table.models:
            model = before.pop(entry.name) if entry.name in before else Model(entry)
            self.models[entry.name], model.entry = model, entry
            model.backends = {self._backends[b.url, b.hostname]: b for b in entry.backends}
            for backend in model.backends:
                self._serving.setdefault(backend, []).append(model)
            model.changed.send()
        for model in before.values():
            model.removed, model.backends = True, {}
            model.changed.send()
        self.changed.send()

    @property
    def may_take_images(self) -> bool:
        return bool(self.undiscovered) or any(m.takes_images for m in self.models.values())

    def named(self, name: str) -> list[Model]:
        """A model's name or alias wins over an adapter's name."""
        models = self.models.values()
        for wanted in _spellings(name):
            if wanted in self.models:
                return [self.models[wanted]]
            if found := [model for model in models if wanted in model.entry.aliases]:
                return _ready_first(found)
        found = [model for model in models if model.adapter_in(name)]
        return _ready_first([m for m in found if m.adapter_in(name) in m.entry.adapters] or found)

    def names(self) -> dict[str, Model]:
        """All that a client may choose. An adapter whose name is taken is MODEL:ADAPTER."""
        models = self.models.values()
        names = [*self.models, *(alias for model in models for alias in model.entry.aliases)]
        listed = {name: self.named(name)[0] for name in names}
        for model in models:
            for adapter in model.adapters:
                found = self.named(adapter)
                is_own = adapter not in names and model in found and _is_one_model(found)
                listed.setdefault(adapter if is_own else f"{model.name}:{adapter}", model)
        return listed

    def candidates(self, name: str) -> list[Model]:
        """The models that answer to a name, the ready ones first."""
        models = [*self.models.values()]
        if len(models) == 1 and not (name and models[0].adapters):
            return models
        if found := self.named(name):
            if _is_one_model(found):
                return found
            choices = " or ".join(f"{model.name}:{model.adapter_in(name)}" for model in found)
            raise ApiError(f"several models have that adapter; use {choices}", "model")
        names = [*self.models][:_LISTED_NAMES]
        problem = f"there is no model {name[:200]!r}" if name else "the request names no model"
        choices = f"use one from /v1/models, such as {', '.join(names)}"
        advice = choices if names else "this gateway has none yet"
        raise ApiError(f"{problem}; {advice}", "model", "model_not_found", 404)

    @property
    def undiscovered(self) -> list[Backend]:
        """The masters at the given URLs that have not named their models, and are waited for."""
        if not self._urls or (self.models and time.monotonic() > self._discovery_ends):
            return []
        return [backend for backend in self._backends.values() if not backend.status]

    async def polled(self) -> None:
        for backend in [*self._backends.values()]:
            await backend.polled.wait()

    def close(self) -> None:
        for backend, poll in self._polls.items():
            backend.abort_requests()
            poll.cancel()
        for model in self.models.values():
            model.changed.send()
        self.changed.send()

    def _follow(self, listings: Iterable[BackendEntry]) -> None:
        wanted = dict.fromkeys((listing.url, listing.hostname) for listing in listings)
        for key in self._backends.keys() - wanted.keys():
            self._backends.pop(key).listed = False
        for key in wanted:
            if key not in self._backends:
                self._backends[key] = self._start(*key)

    def _start(self, url: str, hostname: str) -> Backend:
        backend = Backend(self._session, url, hostname, lambda: self._polled(backend))
        poll = self._polls[backend] = self._tasks.create_task(backend.keep_polling())
        poll.add_done_callback(lambda _: self._polls.pop(backend))
        return backend

    def _polled(self, backend: Backend) -> None:
        if self._urls and (table := self._discovered()) != self._table:
            self.update(table)
        for model in self._serving.get(backend, ()):
            model.changed.send()

    def _discovered(self) -> RoutingTable:
        groups: dict[str, dict[BackendEntry, bool]] = {}
        for backend in self._backends.values():
            if status := backend.status:
                groups.setdefault(status.model, {})[BackendEntry(backend.url)] = status.keyed
        models = (
            ModelEntry(name, backends=tuple(keyed), keyed=any(keyed.values()))
            for name, keyed in groups.items()
        )
        return RoutingTable(tuple(models), tuple(self.peers))


def _spellings(name: str) -> tuple[str, str]:
    return name, name.removesuffix(":latest")  # Ollama's clients add the tag.


def _ready_first(models: Iterable[Model]) -> list[Model]:
    return sorted(models, key=lambda m: (not m.ready, m.entry.failed, m.entry.asleep))


def _is_one_model(models: Sequence[Model]) -> bool:
    """Models that share an alias can stand in for each other."""
    return len(models) == 1 or bool(set.intersection(*({*m.entry.aliases} for m in models)))

"""Carries out the policy: reads a gateway's demand, runs the children, and writes its routes."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from cake_planner.schema.gateway_status import ModelStatus
from cake_planner.schema.master_status import Task
from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.cli.multi_model.child import Exit, Listener
from cake_runtime.cli.multi_model.policy import Decision, Memory, ModelState, decide

if TYPE_CHECKING:
    from cake_runtime.gateway.app import Gateway

log = logging.getLogger(__name__)

RETRY_SECONDS = 10.0
"""For this long after a failed load, requests get its error. The next one tries again."""
_CRASH_LOOP_SECONDS = 60.0
"""After two crashes within this time, only a request starts the model again."""
_POLL_SECONDS = 0.05
_FROZEN_POLLS = 600
"""A child that has not answered the gateway for 30 s is replaced. Counting polls, not seconds,
spares one when it is the gateway that was suspended."""


@dataclass(frozen=True)
class LocalModel:
    name: str
    context: int
    beside: Callable[[tuple[Memory, ...]], Memory | None]
    run: Callable[[bool, Listener], Coroutine[None, None, Exit]]
    """Serves the model until it is cancelled. It is told whether other models are loaded."""
    task: Task = "generate"
    images: bool = False
    adapters: tuple[str, ...] = ()


@dataclass
class _Managed:
    model: LocalModel
    state: ModelState
    task: asyncio.Task[Exit] | None = field(default=None, repr=False)
    url: str = ""
    message: str = ""
    neighbours: int = 0
    """How many other models were loaded when its load began."""
    crashed_at: float = -math.inf
    silent_polls: int = 0


class LocalController:
    def __init__(
        self,
        models: Sequence[LocalModel],
        unfit: Mapping[str, str],
        keyed: bool,
        idle_seconds: float = math.inf,
    ) -> None:
        """`unfit` gives the cause for each further model that this machine can never load."""
        self._managed = {m.name: _Managed(m, ModelState(m.name)) for m in models}
        self._managed[models[0].name].state.preload = True
        self._unfit = [ModelEntry(name, message=why, failed=True) for name, why in unfit.items()]
        self._keyed, self._idle_seconds = keyed, idle_seconds

    async def run(self, gateway: "Gateway") -> None:
        table = None
        try:
            while True:
                self._stop_frozen(gateway, time.monotonic())
                # Nothing is awaited within a step, so no request can reach a model that it unloads.
                if (wanted := self._step(gateway.status().models, time.monotonic())) != table:
                    gateway.registry.update(table := wanted)
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            for managed in self._managed.values():
                self._stop(managed)
            await asyncio.gather(
                *(m.task for m in self._managed.values() if m.task), return_exceptions=True
            )

    def _stop_frozen(self, gateway: "Gateway", now: float) -> None:
        for name, managed in self._managed.items():
            routed = gateway.registry.models.get(name)
            is_silent = routed and routed.backends and not routed.master_status
            managed.silent_polls = managed.silent_polls + 1 if is_silent else 0
            if managed.silent_polls == _FROZEN_POLLS:
                _record_crash(managed, "it no longer answers", now)
                self._stop(managed)

    def _step(self, statuses: Sequence[ModelStatus], now: float) -> RoutingTable:
        for managed in self._managed.values():
            if managed.task and managed.task.done():
                self._record_exit(managed, managed.task, now)
        for status in statuses:
            if status.name in self._managed:
                _record_demand(self._managed[status.name].state, status, now)
        states = [managed.state for managed in self._managed.values()]
        decision = decide(states, self._fit, now, self._idle_seconds)
        for name in decision.unload:
            cause = (
                f"to make room for {decision.needed_by}" if decision.needed_by else "as it is idle"
            )
            log.info("[%s] Unloading, %s", name, cause)
            self._stop(self._managed[name])
        for name, memory in decision.load.items():
            self._start(self._managed[name], memory, now)
        entries = (self._entry(managed, decision, now) for managed in self._managed.values())
        return RoutingTable((*entries, *self._unfit))

    def _fit(self, name: str, others: tuple[Memory, ...]) -> Memory | None:
        return self._managed[name].model.beside(others)

    def _loaded_count(self) -> int:
        return sum(managed.state.phase != "unloaded" for managed in self._managed.values())

    def _start(self, managed: _Managed, memory: Memory, now: float) -> None:
        state, managed.neighbours = managed.state, self._loaded_count()
        state.phase, state.memory, state.started_at, state.preload = "loading", memory, now, False
        managed.message = "it is being loaded"
        log.info("[%s] Loading %s", state.name, "for a request" if state.waiting else "ahead")
        listener = Listener(partial(_record_progress, managed), partial(_record_ready, managed))
        managed.task = asyncio.create_task(managed.model.run(managed.neighbours > 0, listener))

    def _stop(self, managed: _Managed) -> None:
        if managed.task and managed.state.phase != "stopping":
            managed.state.phase = "stopping"
            managed.task.cancel()

    def _record_exit(self, managed: _Managed, task: asyncio.Task[Exit], now: float) -> None:
        state, phase = managed.state, managed.state.phase
        state.phase, managed.task = "unloaded", None
        if phase == "stopping":
            return
        ended = task.result()
        neighbours = min(max(managed.neighbours, self._loaded_count()), state.max_neighbours)
        if phase == "ready":
            _record_crash(managed, ended.cause, now)
        elif ended.out_of_memory and neighbours:
            log.warning("[%s] Out of memory; another model will be unloaded for it", state.name)
            state.max_neighbours = neighbours - 1
        else:
            log.error("[%s] Failed to load: %s", state.name, ended.cause)
            managed.message = f"it failed to load: {ended.cause}"
            state.retry_at, state.max_neighbours = now + RETRY_SECONDS, math.inf

    def _entry(self, managed: _Managed, decision: Decision, now: float) -> ModelEntry:
        state, model = managed.state, managed.model
        entry = partial(
            ModelEntry,
            state.name,
            keyed=self._keyed,
            context=model.context,
            adapters=model.adapters,
            task=model.task,
            images=model.images,
        )
        if state.name in decision.drain:
            return entry(message=f"it is making room for {decision.needed_by}")
        if state.phase == "ready":
            return entry(backends=(BackendEntry(managed.url),))
        if state.phase == "loading" or now < state.retry_at:
            return entry(message=managed.message, failed=state.phase != "loading")
        if state.waiting:
            return entry(message="it is waiting for memory that other models are using")
        return entry(message="it is loaded when a request comes", asleep=True)


def _record_demand(state: ModelState, status: ModelStatus, now: float) -> None:
    state.running, state.waiting = status.open - status.waiting, status.waiting
    state.resuming = status.resuming
    if status.idle_seconds is not None:
        state.used_at = now - status.idle_seconds
    is_queued = state.waiting and state.phase in ("unloaded", "loading")
    state.waiting_since = min(state.waiting_since, now) if is_queued else math.inf


def _record_crash(managed: _Managed, cause: str, now: float) -> None:
    log.warning("[%s] Crashed: %s", managed.state.name, cause)
    managed.state.preload, managed.crashed_at = now - managed.crashed_at > _CRASH_LOOP_SECONDS, now


def _record_progress(managed: _Managed, message: str) -> None:
    managed.message = f"it is being loaded: {message}"


def _record_ready(managed: _Managed, url: str) -> None:
    state = managed.state
    if state.phase == "loading":
        state.phase, state.ready_at, managed.url = "ready", time.monotonic(), url
        state.max_neighbours = math.inf

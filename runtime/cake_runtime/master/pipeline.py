"""Failover: whenever the route breaks or the topology changes, sets up a new route.

A route is one chain of connected workers, with its own epoch. A new one is cheap, because workers
keep their weights between assignments. So a route that works goes on serving until the workers of
a new topology have loaded theirs.
"""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from cake_planner.errors import CakeError
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.master_status import MasterState, MasterStatus
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.connection import LinkLost
from cake_runtime.link.tls import Credentials
from cake_runtime.master.layout import ServingConfig
from cake_runtime.master.placement import SplitHistory
from cake_runtime.master.route import Route
from cake_runtime.master.route_engine import RouteEngine
from cake_runtime.master.topology import Topology
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

_FIRST_BACKOFF_SECONDS = 0.05
_LONGEST_BACKOFF_SECONDS = 5.0
_RELEASE_SECONDS = 30.0
_SHARED_RELEASE_SECONDS = 5.0


class Pipeline:
    def __init__(
        self,
        model: str,
        serving_config: ServingConfig,
        topology: Topology,
        engine: RouteEngine,
        credentials: Credentials | None = None,
        weight_server: WeightServer | None = None,
    ) -> None:
        self.draining = False
        self.failovers = 0
        self.draft: Pipeline | None = None
        """That of the draft model."""
        self._model = model
        self.serving_config = serving_config
        self.topology = topology
        self._engine = engine
        self._credentials, self._weight_server = credentials, weight_server
        self._epochs = zip(itertools.repeat(secrets.randbits(63)), itertools.count())
        self._history = SplitHistory()
        self._present = self._new_attempt()
        self._next: _Attempt | None = None
        """The route of a newer topology, while it loads and the present one serves."""
        self._used: dict[str, WorkerEntry] = {}
        """By address, the workers that may hold layers of this master's."""
        self._releases: dict[str, asyncio.Task[None]] = {}
        self._backoff = _FIRST_BACKOFF_SECONDS
        self._earlier_ready_routes = 0
        self._earlier_without_images = ""
        self._warnings = ThrottledLog(log)

    @property
    def ready(self) -> bool:
        return self._present.route.ready and not self.draining

    @property
    def route(self) -> Route:
        return self._present.route

    @property
    def context(self) -> int:
        return self._engine.context or self.serving_config.workload.context

    @property
    def takes_images(self) -> bool:
        return not self.without_images

    @property
    def without_images(self) -> str:
        """Why images are refused, with the way out, or else empty."""
        if not self.serving_config.shape.vision:
            cause = self.serving_config.without_images
            return cause or "this model has no vision tower; send only text"
        if not self.serving_config.workload.images:
            return "the server was started with --no-images; start it without that"
        route = self._present.route
        # Only a route that has loaded knows that its tower works.
        return route.without_images or ("" if route.was_ready else self._earlier_without_images)

    @property
    def ready_routes(self) -> int:
        """How many routes have been ready so far, however briefly."""
        return self._earlier_ready_routes + self._present.route.was_ready

    def fingerprint(self) -> dict[str, str]:
        """What decides the logits that follow a sequence of tokens."""
        workload = (self._present.route.layout or self.serving_config).workload
        return {
            "weights": self._weight_server.identity.fingerprint if self._weight_server else "",
            "dtype": workload.dtype,
            "quantization": workload.quantization,
            "KV cache dtype": workload.kv_cache_dtype,
        } | {f"adapter {each.name}": each.digest for each in self.serving_config.adapters}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            self._tasks.create_task(self.topology.watch(self.status))
            while True:
                await self._run_route()

    def status(self) -> MasterStatus:
        status = self._present.status()
        if self.draining:
            status.state, status.reason = "draining", "Draining"
            status.message = "the server will exit when its open requests have finished"
        status.recovering = self.ready_routes > 0 and not (self.ready or self.draining)
        status.model, status.feature_level = self._model, FEATURE_LEVEL
        status.dtype = (self._present.route.layout or self.serving_config).workload.dtype
        status.context, status.images = self.context, self.takes_images
        status.adapters = [adapter.name for adapter in self.serving_config.adapters]
        status.notes = list(self.serving_config.notes)
        wanted = self.serving_config.workload.images or self.serving_config.without_images
        if wanted and not status.images:
            status.notes.append(f"images are not served, because {self.without_images}")
        pooling = self.serving_config.shape.pooling
        status.task = pooling.task if pooling else "generate"
        self._engine.report(status)
        status.draft = self.draft.status() if self.draft else None
        status.next_route = self._next.status() if self._next and self.ready else None
        return status

    def _new_route(self, workers: Sequence[WorkerEntry]) -> Route:
        links = self._credentials, self._weight_server
        epoch, config = next(self._epochs), self.serving_config
        return Route(epoch, workers, config, self._engine, *links, self._history)

    def _new_attempt(self, fault: CakeError | None = None) -> "_Attempt":
        return _Attempt(self._new_route(self.topology.workers), self.topology.digest, fault)

    async def _run_route(self) -> None:
        """Serves on the topology's workers, until the route fails or its successor has loaded."""
        before, self._earlier_ready_routes = self._present, self.ready_routes
        self._earlier_without_images = self.without_images
        self.topology.changed.clear()
        if before.route.workers != self.topology.workers:
            before.fault, self._backoff = None, _FIRST_BACKOFF_SECONDS
        self._release_all_but(self.topology.workers)
        sharing = before.route.hosts_sharing_with(self._next.route) if self._next else set()
        freeing = [task for host, task in self._releases.items() if host in sharing]
        self._present, self._next = self._new_attempt(before.fault), None
        await _first_of(self._serve(freeing), self._prepare_successor())

    async def _serve(self, freeing: list[asyncio.Task[None]]) -> None:
        present = self._present
        if freeing:  # The new layout may count on the memory of these workers.
            await asyncio.wait(freeing, timeout=_SHARED_RELEASE_SECONDS)
        with present.recording_fault():
            await present.route.serve()
        if present.route.was_ready:
            log.warning("The route broke at %s", present.fault)
            self.failovers += 1
            self._engine.explain_pause(str(present.fault))
            self._backoff = _FIRST_BACKOFF_SECONDS
        await asyncio.sleep(self._backoff)
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF_SECONDS)

    async def _prepare_successor(self) -> None:
        """Returns when a route on a newer topology should replace the present one."""
        changed, route = self.topology.changed, self._present.route
        await changed.wait()
        while changed.is_set():
            changed.clear()
            log.log(logging.INFO if route.workers else logging.DEBUG, "The topology has changed")
            if route.ready and self.topology.workers:
                await _first_of(self._preload(), changed.wait())

    async def _preload(self) -> None:
        """Tries until the next route has loaded. Never returns if that route is not needed."""
        present, fault, backoff = self._present, None, _FIRST_BACKOFF_SECONDS
        self._release_all_but([*present.route.workers, *self.topology.workers])
        while True:
            self._next = attempt = self._new_attempt(fault)
            with attempt.recording_fault():
                if await attempt.route.preload(present.route):
                    return
                present.digest, self._next = attempt.digest, None
                await asyncio.Future()
            fault = attempt.fault
            self._warnings.warning(f"Keeping the present split, as the new one failed at {fault}")
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)

    def _release_all_but(self, workers: Sequence[WorkerEntry]) -> None:
        """Has every other worker that this master has used free its memory."""
        kept = {worker.host: worker for worker in workers}
        for host in kept.keys() & self._releases.keys():
            self._releases[host].cancel()
        self._releases = {host: task for host, task in self._releases.items() if not task.done()}
        for host in self._used.keys() - kept.keys():
            self._releases[host] = self._tasks.create_task(self._release(self._used[host]))
        self._used = kept

    async def _release(self, worker: WorkerEntry) -> None:
        try:
            await asyncio.wait_for(self._new_route([worker]).release(), _RELEASE_SECONDS)
        except* Exception as errors:  # It may be dead. If not, it frees its memory by itself later.
            log.debug("%s was not released: %s", worker.name, errors.exceptions[0])
        else:
            log.info("%s has left the topology, and has freed its memory", worker.name)


@dataclass
class _Attempt:
    """A route, with the digest of its topology."""

    route: Route
    digest: str
    fault: CakeError | None
    """Why this route has failed, or else the one before it on the same workers."""

    @contextmanager
    def recording_fault(self) -> Iterator[None]:
        try:
            yield
        except* CakeError as errors:
            assert isinstance(errors.exceptions[0], CakeError)
            self.fault = errors.exceptions[0]
        except* Exception:  # Even after a bug, another attempt may save the open streams.
            log.exception("Unexpected fault")
            self.fault = CakeError("the master's log has the cause", "MasterFailed")

    def status(self) -> MasterStatus:
        state, reason, message = self._condition()
        return MasterStatus(
            state=state,
            reason=reason,
            message=message,
            topology=self.digest,
            stages=self.route.stages,
            bottleneck=self.route.bottleneck,
        )

    def _condition(self) -> tuple[MasterState, str, str]:
        if self.route.ready:
            return "ready", "", ""
        stages, fault = self.route.stages, self.fault
        # Progress replaces an old error, but a retry that makes none must not hide the error.
        if fault and (self.route.broken or not any(stage.message for stage in stages)):
            lost = fault.reason == LinkLost.REASON
            return "connecting" if lost else "failed", fault.reason, str(fault)
        if self.route.layout:
            shares = (f"{s.name} {s.message or s.state} {s.progress:.0%}" for s in stages)
            return "loading", "Loading", ", ".join(shares)
        absent = [
            f"{s.name} ({s.message})" if s.message else s.name for s in stages if not s.device
        ]
        return "connecting", "Connecting", f"waiting for {', '.join(absent) or 'the workers'}"


async def _first_of(*jobs: Coroutine[None, None, object]) -> None:
    """Runs the jobs until one of them ends, then cancels the others and waits for them."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job) for job in jobs]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

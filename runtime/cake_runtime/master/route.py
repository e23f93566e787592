"""One route: it connects to every worker, assigns the layers, and serves until a link breaks."""

import asyncio
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from cake_planner.errors import CakeError
from cake_planner.model import memory
from cake_planner.model.tensor_parallel import rank_shape
from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.master_status import Bottleneck, WorkerStatus
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.batch import StepResult
from cake_runtime.link.connection import Link
from cake_runtime.link.messages import (
    Assignment,
    BatchFailed,
    Epoch,
    Forward,
    Hop,
    Loaded,
    LoadProgress,
    Message,
    Sampled,
    Utilization,
    WorkerFailure,
)
from cake_runtime.link.tls import Credentials
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.images import with_images_if_possible
from cake_runtime.master.layout import (
    NO_ROOM,
    RouteLayout,
    ServingConfig,
    check_feature_level,
    lay_out,
)
from cake_runtime.master.placement import SplitHistory, budget_of
from cake_runtime.master.route_engine import RouteEngine
from cake_runtime.master.utilization import UtilizationMonitor
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.master.worker_links import LinkedWorker, WorkerLinks

log = logging.getLogger(__name__)


class Route:
    """A route is used once: to `serve`, to `preload` or to `release` its workers."""

    def __init__(
        self,
        epoch: Epoch,
        workers: Sequence[WorkerEntry],
        serving_config: ServingConfig,
        engine: RouteEngine,
        credentials: Credentials | None,
        weight_server: WeightServer | None = None,
        history: SplitHistory | None = None,
    ) -> None:
        self.workers = list(workers)
        self._history = history or SplitHistory()
        self._weight_server = weight_server
        self.layout: RouteLayout | None = None
        self.was_ready = self.broken = False
        self.has_draft_room = True
        self._tower_failure = ""
        self._epoch = epoch
        self._serving_config = serving_config
        self._engine = engine
        shape, adapters = serving_config.shape, serving_config.adapters
        self._links = WorkerLinks(
            workers, shape, credentials, weight_server, self._handle_message, adapters
        )
        self._members = self._links.members
        self._entries: dict[int, Link] = {}
        """The link to each segment's worker, by the segment's first layer."""
        self._utilization = UtilizationMonitor()

    @property
    def ready(self) -> bool:
        return self.was_ready and not self.broken

    @property
    def stages(self) -> list[WorkerStatus]:
        names = self.layout.hops if self.layout else self._members
        return [self._members[name].status for name in names]

    @property
    def without_images(self) -> str:
        """Why this route serves only text although images were wanted, as far as it knows."""
        return self._tower_failure or (self.layout.without_images if self.layout else "")

    @property
    def bottleneck(self) -> Bottleneck | None:
        return self._utilization.detector.bottleneck if self.ready else None

    async def serve(self) -> None:
        """Serves until the route breaks, and then raises an exception group of CakeErrors."""
        async with asyncio.TaskGroup() as tasks:
            try:
                if self.workers:  # With discovery, there are no workers at first.
                    layout = self._lay_out(await self._links.connect(tasks))
                    self._entries = {
                        hop.layers.first: self._members[name].link
                        for name, hops in layout.hops.items()
                        for hop in hops
                    }
                    # Idle workers free their memory first, because the layout may count on it.
                    await self._assign(dict.fromkeys(self._idle, ()))
                    await self._assign(layout.hops)
                    tasks.create_task(self._start_engine(layout).forget_idle_requests())
                    await self._utilization.run(self.stages, self._onward_links())
                await asyncio.Future()
            finally:
                self.broken = True
                self._engine.pause()

    async def preload(self, present: "Route") -> bool:
        """Loads what it can of this route's layers without disturbing `present`, which serves.

        Returns whether a route on these workers should now replace `present`. Raises like `serve`.
        """
        try:
            async with asyncio.TaskGroup() as tasks:
                layout = self._lay_out(await self._links.connect(tasks, lender=present._links))
                await self._load_beside(present, layout)
                self._links.close()
        except ExceptionGroup as errors:
            self.broken = True
            if self._is_blocked_by(present, getattr(errors.exceptions[0], "reason", "")):
                return True
            raise
        return layout != present.layout or not set(present.workers) <= set(self.workers)

    async def release(self) -> None:
        """Has the workers free their memory. Raises if one cannot be reached at the first try."""
        async with asyncio.TaskGroup() as tasks:
            await self._links.connect(tasks, redial=False)
            await self._assign(dict.fromkeys(self._members, ()))
            self._links.close()

    def hosts_sharing_with(self, other: "Route") -> set[str]:
        """The addresses of this route's workers that are on a device of the other route."""
        ids = {device.id for device in other._links.devices.values()}
        names = (name for name, device in self._links.devices.items() if device.id in ids)
        return {self._members[name].entry.host.partition("/")[0] for name in names}

    def device_shared_with(self, other: "Route") -> int | None:
        """Which of this route's devices, in the order of its stages, the other route uses too."""
        ids, devices = {device.id for device in other._links.devices.values()}, self._links.devices
        used = dict.fromkeys(devices[name].id for name in (self.layout.hops if self.layout else ()))
        return next((index for index, id in enumerate(used) if id in ids), None)

    @property
    def _idle(self) -> list[str]:
        return [name for name in self._members if self.layout and name not in self.layout.hops]

    def _lay_out(self, workers: list[list[WorkerEntry]]) -> RouteLayout:
        config = self._serving_config
        delays = {name: member.status.link_seconds for name, member in self._members.items()}
        reports = {name: member.report for name, member in self._members.items()}

        def on_workers(config: ServingConfig, history: SplitHistory) -> RouteLayout:
            return lay_out(config, workers, self._links.devices, history, delays)

        try:
            layout = with_images_if_possible(on_workers, config, self._history, reports)
        except CakeError:
            if not (config.draft_bytes and self._engine.context):  # No route has served yet.
                raise
            alone, self.has_draft_room = replace(config, draft_bytes=0), False
            layout = with_images_if_possible(on_workers, alone, self._history, reports)
            log.warning("Serving without the draft model, as these workers have no room for it")
        self.layout = layout
        for name, hops in layout.hops.items():
            check_feature_level(self._members[name].report, config.shape, layout.workload)
            ranges, status = [hop.layers for hop in hops], self._members[name].status
            status.state, status.layers = "loading", ",".join(map(str, ranges))
            shape = rank_shape(config.shape, self._members[name].report.device.ranks)
            status.used_bytes = memory.stage_bytes(
                shape, layout.workload, ranges, layout.blocks, layout.limits.tokens
            )
            status.used_bytes -= sum(layout.offloaded.get(i, 0) for r in ranges for i in r.indices)
        return layout

    async def _assign(
        self, hops: Mapping[str, Sequence[Hop]], prefetching: Collection[str] = ()
    ) -> None:
        """Sends each of these workers its layers, and waits until all have loaded them."""
        config = self._serving_config
        layout = self.layout or RouteLayout(
            config.workload, {}, memory.needed_blocks(config.workload), 0
        )
        settings = layout.workload, layout.blocks, config.eager, config.run, layout.limits.tokens
        for name, own in hops.items():
            member, ranges = self._members[name], [hop.layers for hop in own]
            parts = config.shape.parts(ranges, layout.workload.images)
            identity = await self._identity_for(member, parts) if own else {}
            prefetch = name in prefetching
            if prefetch and not member.report.prefetch:
                member.loaded.set()
            else:
                offloaded = [i for r in ranges for i in r.indices if i in layout.offloaded]
                adapters = [adapter.share(ranges) for adapter in config.adapters]
                rest = identity, prefetch, layout.limits.window_blocks, offloaded, adapters
                member.link.send(Assignment(self._epoch, list(own), *settings, *rest))
        for name in hops:
            await self._members[name].loaded.wait()

    async def _load_beside(self, present: "Route", layout: RouteLayout) -> None:
        serving = {stage.host: present._members[stage.name] for stage in present.stages}
        holders = {member.entry.host: member for member in self._members.values()} | serving

        def can_load(name: str) -> bool:
            device = self._members[name].report.device.id
            there = {host: m for host, m in holders.items() if m.report.device.id == device}
            budget = budget_of(device, {host: m.report.device for host, m in there.items()})
            budget -= self._serving_config.draft_bytes * any(m.entry.draft for m in there.values())
            has_room = sum(member.status.used_bytes for member in there.values()) <= budget
            return has_room and self._members[name].entry.host not in serving

        unused = [name for name in self._idle if self._members[name].entry.host not in serving]
        await self._assign(dict.fromkeys(unused, ()))
        # These workers have no batches to pass on yet, so they dial nobody.
        unlinked = {n: [Hop(hop.layers, "") for hop in hops] for n, hops in layout.hops.items()}
        await self._assign(unlinked, [name for name in unlinked if not can_load(name)])
        if layout == present.layout:
            self._log_idle(name for name in unused if name not in present._members)

    def _is_blocked_by(self, present: "Route", reason: str) -> bool:
        """Whether the fault may end only when the workers that are leaving `present` have left."""
        hosts, names = {w.host for w in self.workers}, {w.name for w in self.workers}
        leaving = [worker for worker in present.workers if worker.host not in hosts]
        if reason == "WorkerBusy":  # This may be one of them, under another address.
            return any(worker.name in names for worker in leaving)
        newcomers = self.hosts_sharing_with(present) - {worker.host for worker in present.workers}
        sharing = present.hosts_sharing_with(self) - hosts
        return reason in NO_ROOM and bool(newcomers and sharing)

    def _start_engine(self, layout: RouteLayout) -> FirstStage:
        self.was_ready = True
        self._log_idle(self._idle)
        stages = [self._members[name] for name in layout.hops]
        one_stage = len(self._entries) == 1 and stages[0].report.async_scheduling
        is_current = all(stage.report.feature_level >= FeatureLevel.SPECULATION for stage in stages)
        limits = replace(layout.limits, async_scheduling=one_stage, cancels=is_current)
        if any(stage.status.lost_paths for stage in stages):
            limits = limits.conservative()
        limits = limits.for_model(self._serving_config.shape)
        self._engine.record_route([stage.report.process for stage in stages])
        links = [stage.link for stage in stages if is_current]
        first_stage = FirstStage(self._entries[0], self._epoch, links)
        self._engine.start(first_stage, layout.blocks, layout.depth, limits)
        return first_stage

    def _log_idle(self, names: Iterable[str]) -> None:
        for name in names:
            if not self._members[name].entry.own and "/" not in self._members[name].entry.host:
                log.info("%s gets no layers, because the model is faster without it", name)

    async def _identity_for(self, member: LinkedWorker, parts: list[str]) -> dict[str, str]:
        """The digests that this worker must find in its weights before it loads them."""
        if not self._weight_server:
            return {}
        identity, report = self._weight_server.identity, member.report
        if report.shape and not report.shape.revision:
            try:
                await identity.cover(parts)
            except CakeError as error:
                raise member.fail(error) from None
        return identity.digests

    def _record_identity(self, member: LinkedWorker, loaded: dict[str, str]) -> None:
        if not (self._weight_server and self.layout and member.entry.name in self.layout.hops):
            return
        self._weight_server.identity.learn(loaded)
        report = member.report
        same_commit = report.shape and report.shape.revision and self._serving_config.shape.revision
        if self._entries and not loaded and report.shape and not same_commit:
            log.warning(
                "%s is of an older release, which cannot check that its weights are the master's; "
                "upgrade it",
                member.entry.name,
            )

    def _onward_links(self) -> dict[str, set[Link]]:
        assert self.layout
        count = self._serving_config.shape.layer_count
        return {
            name: {
                self._entries[(hop.layers.last + 1) % count] for hop in hops if not hop.next_host
            }
            for name, hops in self.layout.hops.items()
        }

    def _handle_message(self, member: LinkedWorker, message: Message) -> None:
        status = member.status
        match message:
            case Sampled(self._epoch, batch, tokens, scores, stamp, prompt_scores, seconds):
                # An older worker adds no time, and drops those of the stages before it.
                seconds = seconds if len(seconds) == len(self._entries) else []
                result = StepResult(
                    tokens, scores or {}, None, prompt_scores or {}, seconds, message.vectors
                )
                self._engine.handle_result(batch, result, stamp)
            case BatchFailed(self._epoch, batch, error, at_fault):
                result = StepResult(error=f"{status.name}: {error}", at_fault=at_fault)
                self._engine.handle_result(batch, result)
            case Forward(self._epoch, _, layer) if layer in self._entries:
                # Relayed, because the sender cannot reach the next worker.
                self._entries[layer].send(message)
            case LoadProgress(self._epoch, share, doing):
                status.progress, status.message = share, doing
            case Loaded(self._epoch, lost_paths, identity, tower_failure):
                self._record_identity(member, identity)
                self._tower_failure = self._tower_failure or tower_failure
                status.lost_paths = lost_paths
                status.state, status.progress, status.message = "ready", 1.0, ""
                member.loaded.set()
            case Utilization(self._epoch):
                self._utilization.record(status, message)
                status.link_seconds = member.link.delay_seconds
            case WorkerFailure(reason, error, None | self._epoch):
                # Once this route is ready, an idle worker can fail only at another route's preload.
                if not (self.was_ready and member.entry.name in self._idle):
                    raise CakeError(error, reason)

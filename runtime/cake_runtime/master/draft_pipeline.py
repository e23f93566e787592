"""Keeps a draft model loaded beside a pipeline. It has one stage, and a failover of its own."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace

from cake_planner.layers import LayerRange
from cake_planner.model.draft import draft_bytes, draft_workload
from cake_planner.model.shape import ModelShape
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.connection import DRAFT_PREFIX
from cake_runtime.link.tls import Credentials
from cake_runtime.master.draft_engine import DraftEngine
from cake_runtime.master.draft_scheduler import DraftScheduler
from cake_runtime.master.engine import Engine
from cake_runtime.master.layout import ServingConfig
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.topology import Topology
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class DraftConfig:
    model: str
    serving_config: ServingConfig

    @classmethod
    def of(cls, model: str, shape: ModelShape, served: ServingConfig) -> "DraftConfig":
        workload = draft_workload(shape, served.shape, served.workload)
        return cls(model, ServingConfig(shape, workload, True, eager=served.eager, run=served.run))

    @property
    def memory_bytes(self) -> int:
        return draft_bytes(self.serving_config.shape, self.serving_config.workload)


class DraftPipeline:
    def __init__(
        self,
        config: DraftConfig,
        served: Pipeline,
        engine: Engine,
        local_worker: Callable[[], WorkerEntry | None],
        credentials: Credentials | None = None,
        weight_server: WeightServer | None = None,
        prefix_cache: bool = True,
    ) -> None:
        """`local_worker` may start one on this machine, if the topology gives the draft none."""
        self._config, self._served, self._local_worker = config, served, local_worker
        self._policy = engine.scheduler.speculation
        sizes = config.serving_config.shape.vocab_size, served.serving_config.shape.vocab_size
        draft_engine = DraftEngine(DraftScheduler(*sizes, prefix_cache), self._policy)
        links = credentials, weight_server
        self.pipeline = Pipeline(
            config.model, config.serving_config, Topology([]), draft_engine, *links
        )
        engine.use_draft(draft_engine)
        served.draft = self.pipeline
        self._warnings = ThrottledLog(log)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.pipeline.run())
            state = ""
            while True:
                self._place()
                state = self._log_change(state)
                await asyncio.sleep(_POLL_SECONDS)

    def _place(self) -> None:
        """The served model's workers must report their free memory before the draft takes some."""
        served, topology = self._served, self.pipeline.topology
        workers = topology.workers
        if served.route.layout:
            workers = self._workers() if served.route.has_draft_room else []
        elif served.status().state == "failed":
            workers = []
        if workers != topology.workers:
            topology.replace(workers)
        if draft := self._policy.draft:
            draft.stage = served.route.device_shared_with(self.pipeline.route)

    def _workers(self) -> list[WorkerEntry]:
        if host := self._served.topology.draft_host:
            worker = WorkerEntry(host.name + DRAFT_PREFIX, host.host + DRAFT_PREFIX, ())
        elif local := self._local_worker():
            worker = local
        else:
            return []
        layers = LayerRange(0, self._config.serving_config.shape.layer_count - 1)
        return [replace(worker, layers=(layers,), vram_bytes=self._config.memory_bytes)]

    def _log_change(self, before: str) -> str:
        status = self.pipeline.status()
        if status.state == "ready" != before:
            stage = status.stages[0]
            log.info("Drafting with %s on %s (%s)", status.model, stage.name, stage.device)
        elif status.state == "failed" != before:
            self._warnings.warning(f"Serving without the draft model: {status.message}")
        return status.state

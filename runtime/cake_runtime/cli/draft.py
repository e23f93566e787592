"""Assembles the draft model of `--draft` for a master process."""

import asyncio
from functools import cached_property

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.hub import read_model
from cake_planner.model.shape import model_shape
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.cli.local_workers import LocalWorkers, local_devices
from cake_runtime.link.tls import Credentials
from cake_runtime.master.draft_pipeline import DraftConfig, DraftPipeline
from cake_runtime.master.engine import Engine
from cake_runtime.master.layout import ServingConfig
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.weight_server import WeightServer


class Draft:
    """Unless the topology names a worker for it, it runs on this machine's first device."""

    def __init__(
        self,
        model: str,
        revision: str | None,
        served: ServingConfig,
        device: str | None,
        key: str | None,
    ) -> None:
        """Without a `device`, it never runs on this machine."""
        try:
            self._checkpoint = checkpoint = read_model(model, revision)
            checkpoint.require_whole(model)
            shape = model_shape(checkpoint)
        except CakeError as error:
            raise CakeError(f"cannot use the draft model: {error}", error.reason) from None
        self.config = DraftConfig.of(model, shape, served)
        self._device, self._key = device, key
        self._local = LocalWorkers([f"--model={model}", f"--revision={checkpoint.revision}"], key)

    @cached_property
    def local_worker(self) -> WorkerEntry | None:
        if not self._device:
            return None
        return self._local.entry("draft", local_devices(self._device, 1, 1)[0])

    def check_vocabulary(self, model: str, checkpoint: Checkpoint) -> None:
        from cake_runtime.api.text.draft_vocabulary import check_draft_vocabulary

        check_draft_vocabulary(model, checkpoint, self.config.model, self._checkpoint)

    async def run(self, served: Pipeline, engine: Engine, prefix_cache: bool) -> None:
        draft = DraftPipeline(
            self.config,
            served,
            engine,
            lambda: self.local_worker,
            Credentials.of(self._key) if self._key else None,
            WeightServer(self.config.model, self._checkpoint),
            prefix_cache,
        )
        # Counting one more ready route restarts a worker that cannot start, and spares the master.
        supervision = self._local.keep_running(lambda: 1 + draft.pipeline.ready_routes)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(supervision)
            await draft.run()

    def close(self) -> None:
        self._local.close()

"""Assembles and runs a master process from the options of `cake serve`, `master` or `run`."""

import asyncio
import logging
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from huggingface_hub.utils.tqdm import disable_progress_bars

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.hub import read_model
from cake_planner.model.pooling import pooling_settings
from cake_planner.schema.master_status import Task
from cake_planner.schema.spec import PlacementSpec, is_hub_id
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.api.tasks import wrong_task
from cake_runtime.cli.draft import Draft
from cake_runtime.cli.flags import given
from cake_runtime.cli.local_workers import LocalWorkers, local_devices
from cake_runtime.cli.options import DISCOVERY_SECONDS, HostOptions, MasterOptions
from cake_runtime.cli.status_log import log_status
from cake_runtime.imports import import_transformers_for_tokenizers, long_lived
from cake_runtime.link.messages import RunLabels
from cake_runtime.link.tls import Credentials
from cake_runtime.master.discovered_topology import DiscoveredTopology
from cake_runtime.master.engine import Engine
from cake_runtime.master.layout import ServingConfig
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.route_engine import RouteEngine
from cake_runtime.master.topology import Topology, TopologyFile
from cake_runtime.master.weight_server import WeightServer
from cake_runtime.serving import Shutdown, address_of, listen, serving, tune_gc_for_streaming

if TYPE_CHECKING:
    from cake_telemetry.sdk import Telemetry

log = logging.getLogger(__name__)

ClientTask = Callable[[Pipeline, str], Coroutine[None, None, None]]
"""A one-off client, such as `cake run`, given the API's URL. The master exits when it returns."""


@dataclass(frozen=True)
class MasterProcess:
    """Wires up the engine, the pipeline, the local workers and the HTTP API, and runs them."""

    model: str
    host: HostOptions
    settings: MasterOptions
    defaults: RequestDefaults
    placement: PlacementSpec | None = field(default=None, kw_only=True)
    """The placement of the manifest, with `cake serve -f`."""

    @property
    def _local_only(self) -> bool:
        return not (self.host.topology or self.host.cluster_key)

    def serve(self, api: str, client_task: ClientTask | None = None) -> None:
        from cake_telemetry.sdk import Telemetry

        self._check_options()
        with closing(Telemetry("cake-master")) as telemetry:
            self._serve(api, client_task, telemetry)

    def _serve(self, api: str, client_task: ClientTask | None, telemetry: "Telemetry") -> None:
        key_file = ApiKeyFile(path) if (path := self.settings.api_key_file) else None
        if is_hub_id(self.model) and not os.path.lexists(self.model):
            log.info("Looking up %s", self.model)
        checkpoint = read_model(self.model, self.host.revision)
        checkpoint.require_whole(self.model)
        placement = self.placement or PlacementSpec()
        serving_config = self.settings.serving_config(
            checkpoint,
            self.host.dtype,
            placement.objective if self._local_only or self.placement else None,
            self.settings.stages or placement.min_stages,
            self.model,
        )
        if pooling := pooling_settings(checkpoint.config):
            self._check_pooling_options(pooling.task, chats=client_task is not None)
            serving_config = replace(serving_config, notes=(*serving_config.notes, *pooling.notes))
        labels = telemetry.settings
        serving_config = replace(
            serving_config, run=RunLabels(labels.run_id, labels.user_id, sorted(labels.groups))
        )
        listener = listen(api, "--api")
        # Other users of this machine can reach loopback, so even local workers get a key.
        key = secrets.token_hex() if self._local_only else self.host.cluster_key
        source = [f"--model={self.model}", f"--revision={checkpoint.revision}"]
        source.append(f"--tensor-parallel={self.host.tensor_parallel}")
        with ExitStack() as stack:
            local, draft = stack.enter_context(closing(LocalWorkers(source, key))), None
            if name := self.settings.draft:
                device = self.host.chosen_device if self.settings.local_draft else None
                draft = Draft(name, self.settings.draft_revision, serving_config, device, key)
                stack.callback(draft.close)
                serving_config = replace(serving_config, draft_bytes=draft.config.memory_bytes)
            topology = self._topology(serving_config, local)
            if draft and not topology.draft_host:
                _ = draft.local_worker  # Its imports overlap the master's.
            elif topology.draft_host and not draft:
                log.warning("The topology's `draft` does nothing without --draft MODEL")
            asyncio.run(
                self._run(
                    checkpoint,
                    serving_config,
                    topology,
                    local,
                    listener,
                    key,
                    client_task,
                    telemetry,
                    key_file,
                    draft,
                )
            )

    def _check_options(self) -> None:
        settings, discovers = self.settings, self.host.cluster_key and not self.host.topology
        if settings.draft_revision and not settings.draft:
            raise CakeError("--draft-revision needs --draft; set that too")
        if settings.draft and not (settings.local_draft or self.host.topology):
            raise CakeError("--no-local-draft needs a --topology that gives a worker `draft: true`")
        if settings.stages and not self._local_only:
            raise CakeError(
                "--stages splits the model on this machine alone; leave out either --stages, or "
                "--topology and --cluster-key (CAKE_CLUSTER_KEY)"
            )
        if not discovers and (
            settings.min_workers or settings.discovery_timeout != DISCOVERY_SECONDS
        ):
            raise CakeError(
                "--min-workers and --discovery-timeout are for discovery, which needs "
                "--cluster-key and no --topology"
            )

    def _check_pooling_options(self, task: Task, chats: bool) -> None:
        if chats:
            raise CakeError(f"{wrong_task(self.model, task, 'generate')}; `cake serve` serves it")
        if flags := given(self.defaults) + ["--image-host"] * bool(self.settings.image_host):
            raise CakeError(f"this model generates no text, so {flags[0]} has no use; leave it out")

    def _topology(self, serving_config: ServingConfig, local: LocalWorkers) -> Topology:
        host, settings = self.host, self.settings
        has_draft = bool(settings.draft and settings.local_draft)

        def own_stage() -> WorkerEntry:
            return replace(local.entry("master", host.chosen_device), own=True, draft=has_draft)

        layers = serving_config.shape.layer_count
        listed = TopologyFile(host.topology, layers, own_stage) if host.topology else None
        # This comes after the quick checks, so that a mistake prints nothing but its error.
        log.info("Starting: %s", self.model)
        if listed:
            if host.tensor_parallel > 1 and not any(worker.own for worker in listed.workers):
                log.warning(
                    "--tensor-parallel does nothing here, because no layer runs on this host; "
                    "give it to the workers"
                )
            return listed
        if host.cluster_key:
            return DiscoveredTopology(
                own_stage(), host.cluster_key, settings.discovery_timeout, settings.min_workers
            )
        stages = settings.stages, serving_config.min_stages, host.tensor_parallel
        devices = local_devices(host.chosen_device, *stages)
        first, *others = (local.entry(f"stage-{n}", device) for n, device in enumerate(devices))
        return Topology([replace(first, draft=has_draft), *others])

    async def _run(
        self,
        checkpoint: Checkpoint,
        serving_config: ServingConfig,
        topology: Topology,
        local: LocalWorkers,
        listener: socket.socket,
        key: str | None,
        client_task: ClientTask | None,
        telemetry: "Telemetry",
        key_file: ApiKeyFile | None,
        draft: Draft | None,
    ) -> None:
        disable_progress_bars()  # The master downloads only small files.
        with long_lived():
            import_transformers_for_tokenizers()
            from cake_runtime.cli.master_app import MasterApp

        settings = self.settings
        name, credentials = settings.served_name or self.model, Credentials.of(key) if key else None
        weight_server = WeightServer(self.model, checkpoint)

        def pipeline_of(config: ServingConfig, engine: RouteEngine) -> Pipeline:
            return Pipeline(name, config, topology, engine, credentials, weight_server)

        if draft:
            draft.check_vocabulary(self.model, checkpoint)
        builder = MasterApp(
            self.model, checkpoint, serving_config, settings, pipeline_of, telemetry, key_file
        )
        is_pooling = serving_config.shape.pooling
        engine, pipeline, app = builder.pooling() if is_pooling else builder.chat(self.defaults)
        shutdown = Shutdown()
        tune_gc_for_streaming()
        url = f"http://{address_of(listener)}/v1"
        async with serving(app, listener), asyncio.TaskGroup() as tasks:
            # With remote workers, a failed load can still recover when they change.
            keep_waiting = not (self._local_only or client_task)
            status_log = log_status(pipeline, url, keep_waiting)
            supervision = local.keep_running(lambda: pipeline.ready_routes)
            jobs = [tasks.create_task(job) for job in (pipeline.run(), supervision, status_log)]
            if draft and isinstance(engine, Engine):
                jobs.append(tasks.create_task(draft.run(pipeline, engine, settings.prefix_cache)))
            if client_task:
                jobs.append(tasks.create_task(client_task(pipeline, url)))
                jobs[-1].add_done_callback(lambda _: shutdown.request())
            await shutdown.requested()
            pipeline.draining = True
            await shutdown.drain(engine.busy, 0 if client_task else self.host.drain_seconds)
            engine.abort("the server was shut down")
            for job in jobs:
                job.cancel()

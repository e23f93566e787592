"""Builds a master's engine and HTTP application, for a model of either kind.

It imports transformers, which takes seconds, so a master starts its workers first.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from aiohttp import web
from msgspec import structs

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.app import api_app, pooling_app
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.images.processor import ImageProcessor, UnusableProcessor
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.api.pooling.tokenizer import PoolingTokenizer
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.cli.options import MasterOptions
from cake_runtime.master.engine import Engine
from cake_runtime.master.layout import ServingConfig
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.pooling_engine import PoolingEngine
from cake_runtime.master.pooling_scheduler import pooling_scheduler
from cake_runtime.master.route_engine import RouteEngine
from cake_runtime.master.scheduler import Scheduler
from cake_telemetry.sdk import Telemetry

Built = tuple[Engine | PoolingEngine, Pipeline, web.Application]


@dataclass(frozen=True)
class MasterApp:
    model: str
    checkpoint: Checkpoint
    config: ServingConfig
    settings: MasterOptions
    pipeline_of: Callable[[ServingConfig, RouteEngine], Pipeline]
    telemetry: Telemetry
    key_file: ApiKeyFile | None

    def chat(self, defaults: RequestDefaults) -> Built:
        settings, tokenizer = self.settings, Tokenizer(self.model, self.checkpoint)
        tokenizer.warm_up()
        scheduler = Scheduler(
            settings.prefix_cache,
            settings.speculation,
            self._state_slots,
            self.config.shape.short_context,
            settings.pipelined_speculation,
        )
        engine = Engine(scheduler, settings.failover_seconds, settings.max_queue)
        config = _with_usable_tower(self.config, tokenizer)
        if settings.image_host and not config.workload.images:
            note = "--image-host has no use, as this server takes no images; leave it out"
            config = replace(config, notes=(*config.notes, note))
        app = api_app(
            pipeline := self.pipeline_of(config, engine),
            engine,
            tokenizer,
            settings.api_key,
            defaults,
            settings.ui_auth,
            self.telemetry,
            self.key_file,
            settings.strict,
            settings.cors_origin or (),
            settings.image_host or (),
        )
        return engine, pipeline, app

    def pooling(self) -> Built:
        settings = self.settings
        scheduler = pooling_scheduler(self.config.shape, settings.prefix_cache, self._state_slots)
        engine = PoolingEngine(scheduler, settings.failover_seconds, settings.max_queue)
        app = pooling_app(
            pipeline := self.pipeline_of(self.config, engine),
            engine,
            PoolingTokenizer(self.model, self.checkpoint),
            settings.api_key,
            settings.ui_auth,
            self.telemetry,
            self.key_file,
            settings.strict,
            settings.cors_origin or (),
        )
        return engine, pipeline, app

    @property
    def _state_slots(self) -> int:
        return self.config.workload.concurrency if self.config.shape.recurrent else 0


def _with_usable_tower(config: ServingConfig, tokenizer: Tokenizer) -> ServingConfig:
    """No stage loads a vision tower for which the master could prepare no image."""
    try:
        if config.workload.images:
            ImageProcessor(tokenizer)
    except UnusableProcessor as error:
        shape = structs.replace(config.shape, vision=None)
        workload = replace(config.workload, images=False)
        return replace(config, shape=shape, workload=workload, without_images=error.cause)
    return config

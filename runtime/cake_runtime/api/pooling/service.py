"""Serves a request for embeddings or scores: admits it, submits it, and sends the response."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import Task
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.model_service import ModelService
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.pooling.outputs import Matrix, outputs
from cake_runtime.api.pooling.request import Pooled, PoolingRequest, Translate
from cake_runtime.api.pooling.span import PoolingSpan
from cake_runtime.api.pooling.tokenizer import PoolingTokenizer
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.pooling_engine import PoolingEngine
from cake_runtime.master.pooling_job import PoolingInput, PoolingJob
from cake_runtime.telemetry.master import RequestMetrics
from cake_telemetry.sdk import Telemetry

_OPERATIONS = {"embed": "embeddings", "rerank": "rerank"}


class PoolingService(ModelService):
    _engine: PoolingEngine
    tokenizer: PoolingTokenizer

    def __init__(
        self,
        pipeline: Pipeline,
        engine: PoolingEngine,
        tokenizer: PoolingTokenizer,
        telemetry: Telemetry,
        strict: bool = False,
    ) -> None:
        super().__init__(pipeline, engine, tokenizer, strict)
        assert pipeline.serving_config.shape.pooling
        self._shape = pipeline.serving_config.shape.pooling
        metrics = RequestMetrics(telemetry.meter)
        self._span = partial(PoolingSpan, telemetry, metrics, self.model, _OPERATIONS[self.task])

    def pooling(self, translate: Translate, task: Task) -> Handler:
        """The handler of a route that runs a model of this task."""
        if task != self.task:
            return self.refusing(task)

        async def handler(http: web.Request) -> web.StreamResponse:
            began = time.monotonic()
            ignored: list[str] = []
            with self.activity.request(), self._span(http.headers) as span, ExitStack() as stack:
                self._require_started()
                async with self._admitted(http) as body:
                    prepare = partial(self._prepare, translate, ignored)
                    request, inputs = await self._off_loop(body, prepare)
                    tokens = sum(len(each.tokens) for each in inputs)
                    numbers = tokens + len(inputs) * self._shape.dimensions
                    stack.enter_context(self._engine.holding(len(body) + 4 * numbers))
                stack.enter_context(self._engine.upload())  # A drain waits for the response too.
                headers = self._ignored.report(ignored)
                await self._until_ready()
                span.accepted(len(inputs), tokens)
                values = outputs(await self._run(inputs, span), request, self.tokenizer.settings)
                span.finished = True
                pooled = Pooled(self.model, values, tokens, time.monotonic() - began)
                return await send_json(http, request.write(pooled), headers)

        return handler

    def _prepare(
        self, translate: Translate, ignored: list[str], given: Json
    ) -> tuple[PoolingRequest, list[PoolingInput]]:
        request, most = translate(given, ignored), self._shape.dimensions
        if (request.dimensions or 0) > most:
            raise ApiError(f"this model has {most} dimensions; ask for no more", "dimensions")
        return request, self.tokenizer.inputs(request, self.context)

    async def _run(self, inputs: Sequence[PoolingInput], span: PoolingSpan) -> Matrix:
        if not inputs:
            return np.empty((0, self._shape.dimensions), np.float32)
        job = PoolingJob(inputs, self._shape)
        try:
            await self._engine.run(job, span if span.is_recording else None)
        except CakeError as error:
            if self.pipeline.draining and error.reason == "GenerationFailed":
                # Another master can serve it, so a gateway or a client should send it again.
                raise CakeError(f"{error}; send the request again", "NotReady") from None
            raise
        return job.vectors

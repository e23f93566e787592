"""A pooling model's master, built as `cake serve` builds it, and its workers in one event loop."""

import asyncio
import threading
from contextlib import contextmanager

import aiohttp
import numpy as np
import openai

from cake_planner.model.hub import read_model
from cake_runtime.cli.master_app import MasterApp
from cake_runtime.cli.options import MasterOptions
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.topology import TopologyFile
from cake_runtime.serving import address_of, listen, serving
from cake_telemetry.sdk import Telemetry
from cake_telemetry.settings import TelemetrySettings
from tests.runtime.rig import KEY, OwnDevice, Rig, _cancel, credentials, until


class GatedRunner(OwnDevice):
    """Records its batches, and runs `hook` before each, on the compute thread."""

    def __init__(self, model):
        super().__init__(str(model), None, "cpu")
        self.batches, self.hook = [], lambda batch: None

    def execute(self, layers, batch, hidden):
        self.batches.append(batch.chunks)
        self.hook(batch)
        return super().execute(layers, batch, hidden)


@contextmanager
def hold(runner, after=0):
    """Stops the stage after so many batches. Yields an event that is set once it has stopped."""
    held, released = threading.Event(), threading.Event()
    runner.hook = lambda _: len(runner.batches) > after and (held.set(), released.wait())
    try:
        yield held
    finally:
        released.set()


class PoolingRig(Rig):
    async def serve_pooled(self, model, split, telemetry=(None, None), name="tested", **options):
        """`telemetry` is that of the master, and that of the workers."""
        for worker in split:
            await self.start_worker(worker, GatedRunner(model), telemetry=telemetry[1])
        self.write_split(split)
        checkpoint, settings = read_model(str(model), None), MasterOptions(**options)
        config = settings.serving_config(checkpoint, "float32", None, 1)
        topology = TopologyFile(self.topology_path, config.shape.layer_count)
        self.engine, self.pipeline, self.app = MasterApp(
            str(model),
            checkpoint,
            config,
            settings,
            lambda config, engine: Pipeline(name, config, topology, engine, credentials(KEY)),
            telemetry[0] or Telemetry("cake-master", TelemetrySettings.of({})),
            None,
        ).pooling()
        listener, enter = listen("127.0.0.1:0", "test"), self._master.enter_async_context
        self.url = f"http://{address_of(listener)}"
        await enter(serving(self.app, listener))
        self._master.push_async_callback(_cancel, asyncio.create_task(self.pipeline.run()))
        self.http = await enter(aiohttp.ClientSession(self.url))
        self.client = await enter(
            openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        )
        await until(lambda: self.pipeline.status().state in ("ready", "failed"))
        assert self.pipeline.ready, self.pipeline.status().message

    async def post(self, path, **body):
        response = await self.http.post(path, json=body)
        return response.status, await response.json()

    async def embed(self, inputs, **extra):
        return await embed(self.client, inputs, **extra)

    async def scores(self, query, documents, **extra):
        """In the order of the documents."""
        status, body = await self.post("/v1/rerank", query=query, documents=documents, **extra)
        assert status == 200, body
        return [r["relevance_score"] for r in sorted(body["results"], key=lambda r: r["index"])]


async def embed(client, inputs, model="tested", **extra):
    response = await client.embeddings.create(model=model, input=inputs, extra_body=extra)
    assert [item.index for item in response.data] == [*range(len(response.data))]
    return np.array([item.embedding for item in response.data])


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=5e-5, rtol=1e-4)

"""A master and its workers in one event loop, joined by real sockets."""

import asyncio
import functools
import os
import socket
from contextlib import AsyncExitStack

import aiohttp
import msgspec
import openai

from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_planner.schema.topology import WorkerEntry, render_topology
from cake_runtime.api.app import api_app
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.link.tls import Credentials
from cake_runtime.master.engine import Engine
from cake_runtime.master.layout import ServingConfig
from cake_runtime.master.pipeline import Pipeline
from cake_runtime.master.scheduler import Scheduler
from cake_runtime.master.topology import TopologyFile
from cake_runtime.serving import address_of, listen, serving
from cake_runtime.worker.link_server import WorkerServer
from cake_runtime.worker.runner import ModelRunner
from tests.runtime.fakes import SHAPE, FakeRunner, FakeTokenizer

KEY = "the tests' key"


@functools.cache
def credentials(key):
    return key and Credentials.of(key)


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


def hurry_verdicts(monkeypatch):
    """Makes the bottleneck detector five times as quick."""
    monkeypatch.setattr("cake_runtime.worker.utilization.WINDOW_SECONDS", 0.2)
    monkeypatch.setattr("cake_runtime.master.utilization.TICK_SECONDS", 0.05)
    monkeypatch.setattr("cake_runtime.master.bottleneck.EVIDENCE_SECONDS", 0.1)
    monkeypatch.setattr("cake_runtime.master.bottleneck.SETTLE_SECONDS", 0.6)


class OwnDevice(ModelRunner):
    """Reports a device of its own, so that several batches are in flight."""

    def describe(self):
        return msgspec.structs.replace(super().describe(), id=f"{os.getpid()}/{id(self)}")


class Rig(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self.topology_path = folder / "topology.yml"
        self.runners, self.hosts, self._workers = {}, {}, {}
        self._master, self._servers = AsyncExitStack(), []
        self.push_async_callback(self._stop_all)

    async def start_worker(self, name, runner=None, key=KEY, more_cards=(), telemetry=None):
        """A worker that was stopped comes back at its old address."""
        self.runners[name] = runner or FakeRunner(name)
        listener = listen(self.hosts.get(name) or self._reserve_address(), "test")
        self.hosts[name] = address_of(listener)
        self._workers[name] = stack = AsyncExitStack()
        server = WorkerServer(
            name, self.runners[name], credentials(key), more_cards, telemetry=telemetry
        )
        self._servers.append(server)
        await stack.enter_async_context(server.serving_links(listener))

    def _reserve_address(self):
        """A bound socket keeps other processes off the port, and refuses connections to it."""
        holder = self.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return address_of(holder)

    async def computed(self):
        """Waits until the workers' compute threads are idle."""
        for server in self._servers:
            await asyncio.wrap_future(server._compute.submit(int))

    async def stop_worker(self, name):
        await self._workers.pop(name).aclose()

    def write_split(self, split):
        """`split` is like {"a": "0-3,8-11", "b": "4-7"}."""
        workers = [
            WorkerEntry(
                name, self.hosts[name], tuple(map(LayerRange.parse, filter(None, t.split(","))))
            )
            for name, t in split.items()
        ]
        draft = self.topology_path.with_suffix(".new")
        draft.write_text(render_topology(workers))
        draft.replace(self.topology_path)

    async def start_master(
        self,
        shape=SHAPE,
        tokenizer=None,
        load=None,
        key=KEY,
        api_key=None,
        weight_server=None,
        defaults=None,
        ui_auth=None,
        topology=None,
        telemetry=None,
        run=None,
        eager=False,
        strict=False,
        cors_origins=(),
        name="tested",
        address="127.0.0.1:0",
        draft_bytes=0,
        adapters=(),
        aliases=(),
        **engine,
    ):
        serving_config = ServingConfig(
            shape,
            load or workload(shape),
            any_dtype=True,
            eager=eager,
            run=run,
            draft_bytes=draft_bytes,
            adapters=adapters,
            aliases=aliases,
        )
        self.engine = Engine(
            Scheduler(state_slots=serving_config.workload.concurrency * shape.recurrent), **engine
        )
        topology = topology or TopologyFile(self.topology_path, shape.layer_count)
        self.pipeline = Pipeline(
            name, serving_config, topology, self.engine, credentials(key), weight_server
        )
        listener = listen(address, "test")
        self.url = f"http://{address_of(listener)}"
        app = api_app(
            self.pipeline,
            self.engine,
            tokenizer or FakeTokenizer(),
            api_key,
            defaults or RequestDefaults(),
            ui_auth,
            telemetry,
            strict=strict,
            cors_origins=cors_origins,
        )
        self.app = app
        enter = self._master.enter_async_context
        await enter(serving(app, listener))
        task = asyncio.create_task(self.pipeline.run())
        self._master.push_async_callback(_cancel, task)
        self.http = await enter(aiohttp.ClientSession(self.url))
        self.client = await enter(
            openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        )

    async def stop_master(self):
        await self._master.aclose()

    async def serve(self, split, delay=0.0, **master):
        for name in split.keys() - self._workers.keys():
            await self.start_worker(name, FakeRunner(name, delay))
        self.write_split(split)
        await self.start_master(**master)
        await until(lambda: self.pipeline.ready)

    async def ask(self, prompt, max_tokens, **parameters):
        return await self.client.chat.completions.create(
            model="any",
            messages=[{"role": "user", "content": prompt}],
            max_tokens=max_tokens,
            **parameters,
        )

    async def text(self, prompt, max_tokens, **parameters):
        """The whole of a streamed reply."""
        stream = await self.ask(prompt, max_tokens, stream=True, **parameters)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in stream])

    def all_blocks_free(self):
        status = self.pipeline.status()
        return status.free_kv_blocks == status.kv_blocks > 0 == status.running + status.waiting

    async def _stop_all(self):
        await self.stop_master()
        await asyncio.gather(*map(self.stop_worker, list(self._workers)))


async def _cancel(task):
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()

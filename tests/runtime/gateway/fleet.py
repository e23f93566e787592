"""Gateways and masters in one event loop, joined by real sockets."""

import asyncio
from contextlib import AsyncExitStack, suppress

import aiohttp
import openai

from cake_planner.schema.routing_table import BackendEntry, ModelEntry, RoutingTable
from cake_runtime.gateway.app import GatewaySettings, open_gateway
from cake_runtime.serving import address_of, listen, serving
from cake_telemetry.sdk import Telemetry
from cake_telemetry.settings import TelemetrySettings
from tests.runtime.rig import Rig, until


class FaultyLink:
    """A TCP proxy before a master. It can cut responses short, go silent, or play dead."""

    def __init__(self, rig):
        self.rig = rig
        self.cuts = iter(())
        """For each relayed request in turn, after how many bytes of its response it is cut."""
        self.cut_count = 0
        self.requests = []
        self.flowing = asyncio.Event()
        self.flowing.set()
        self.poison = None
        """A request with these bytes takes the master down, until `revive`."""
        self.deaths, self.dead = 0, False
        self._writers, self._tasks = set(), set()

    async def start(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"http://{address_of(self._server.sockets[0])}"

    def kill(self):
        self.deaths, self.dead = self.deaths + 1, True
        for writer in self._writers:
            writer.transport.abort()

    def revive(self):
        self.dead = False

    async def close(self):
        self._server.close()
        self.kill()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _serve(self, reader, writer):
        self._tasks.add(asyncio.current_task())
        self._writers.add(writer)
        with suppress(OSError, asyncio.CancelledError):
            if not self.dead:
                await self._join(reader, writer)
        writer.transport.abort()
        self._writers.discard(writer)

    async def _join(self, reader, writer):
        host, port = self.rig.url.removeprefix("http://").split(":")
        far_reader, far_writer = await asyncio.open_connection(host, port)
        left = None

        async def up():
            nonlocal left
            while data := await reader.read(1 << 16):
                await self.flowing.wait()
                if data.startswith((b"GET", b"POST")):
                    left = next(self.cuts, None) if data.startswith(b"POST /relay/v1/c") else None
                if not data.startswith(b"GET /status"):
                    self.requests.append(data)
                if self.poison and self.poison in data:
                    self.kill()
                    return
                far_writer.write(data)

        async def down():
            nonlocal left
            while data := await far_reader.read(1 << 16):
                await self.flowing.wait()
                writer.write(data[:left])
                if left is not None and (left := left - len(data)) <= 0:
                    self.cut_count += 1
                    await asyncio.sleep(0.005)  # So that the bytes are read before the cut.
                    return

        pumps = [asyncio.create_task(up()), asyncio.create_task(down())]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            far_writer.transport.abort()
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)


class RunningGateway:
    """A running gateway, with clients for it."""

    def __init__(self, gateway, url, http, client):
        self.gateway, self.url, self.http, self.client = gateway, url, http, client

    ask, text = Rig.ask, Rig.text

    def model(self, name="tested"):
        return next(model for model in self.gateway.status().models if model.name == name)

    async def chat(self, model, key=None, **body):
        """The status and the JSON of a response."""
        body = {
            "model": model,
            "messages": [{"role": "user", "content": "hi"}],
            "max_tokens": 4,
        } | body
        return await self.post("/v1/chat/completions", body, key)

    async def post(self, path, body, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        response = await self.http.post(path, json=body, headers=headers)
        return response.status, await response.json()


class Fleet(AsyncExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._count = folder, 0

    async def rig(self):
        self._count += 1
        (folder := self._folder / f"rig-{self._count}").mkdir()
        return await self.enter_async_context(Rig(folder))

    async def master(self, delay=0.0, **settings):
        """The link to a new master of the fake model."""
        rig = await self.rig()
        await rig.serve({"a": "0-11"}, delay, **settings)
        return await self.link(rig)

    async def link(self, rig):
        await (link := FaultyLink(rig)).start()
        self.push_async_callback(link.close)
        return link

    async def gateway(self, *masters, table=None, telemetry=None, **settings):
        telemetry = telemetry or Telemetry("cake-gateway", TelemetrySettings.of({}))
        started, stop = asyncio.Future(), asyncio.Event()

        async def run():  # A task group must be left by the task that entered it.
            async with open_gateway(GatewaySettings(**settings), telemetry) as gateway:
                listener = listen("127.0.0.1:0", "test")
                async with serving(gateway.app, listener):
                    started.set_result((gateway, f"http://{address_of(listener)}"))
                    await stop.wait()

        async def end():
            stop.set()
            await task

        task = asyncio.create_task(run())
        self.push_async_callback(end)
        await until(lambda: started.done() or task.done())
        gateway, url = started.result()
        if table:
            gateway.registry.update(table)
        else:
            gateway.registry.discover([master.url for master in masters])
        await gateway.registry.polled()
        client = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        http = await self.enter_async_context(aiohttp.ClientSession(url))
        running = RunningGateway(gateway, url, http, await self.enter_async_context(client))
        running.stop = end
        return running

    async def peered_gateways(self, *masters):
        gateways = [await self.gateway(*masters, peer_key="shared") for _ in range(2)]
        for each in gateways:
            each.gateway.registry.discover([m.url for m in masters], [g.url for g in gateways])
            await each.gateway.registry.polled()
        return gateways


def table_of(**masters):
    backends = {name: tuple(BackendEntry(m.url) for m in own) for name, own in masters.items()}
    return RoutingTable(tuple(ModelEntry(name, (), own) for name, own in backends.items()))


async def until_generated(links, tokens):
    """Waits until a master has a sequence of this length, and returns its link."""

    def found():
        return [w for w in links for r in w.rig.engine.scheduler.running if len(r.tokens) >= tokens]

    await until(found, 20)
    return found()[0]


async def restart(link, **settings):
    await link.rig.stop_master()
    await link.rig.serve({"a": "0-11"}, **settings)
    link.revive()

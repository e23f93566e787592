"""The controller with a real gateway. Its children are masters of the fake model."""

import asyncio

import pytest

from cake_planner.schema.routing_table import RoutingTable
from cake_runtime.cli.multi_model import controller, policy
from cake_runtime.cli.multi_model.child import Exit
from cake_runtime.cli.multi_model.controller import LocalController, LocalModel
from tests.runtime.gateway.fleet import Fleet
from tests.runtime.rig import until


class Host:
    """Has room for `room` models. Each load takes the next of `failures`, if there is one."""

    def __init__(self, fleet):
        self.fleet, self.loaded, self.loads, self.failures = fleet, {}, [], []
        self.masters, self.cut_requests = {}, 0

    async def serve(self, names, room, unfit=None, **settings):
        models = [await self._model(name, room) for name in names]
        self.gateway = await self.fleet.gateway(table=RoutingTable())
        control = LocalController(models, unfit or {}, False, **settings)
        self.task = asyncio.create_task(control.run(self.gateway.gateway))
        await until(lambda: self.loaded)

    async def _model(self, name, room):
        master = self.masters[name] = await self.fleet.master(0.002, name=name)

        async def run(_, listener):
            self.loads.append(name)
            master.revive()
            if self.failures:
                return self.failures.pop(0)
            self.loaded[name] = asyncio.Future()
            listener.ready(master.url)
            try:
                return await self.loaded[name]
            finally:
                self.cut_requests += master.rig.pipeline.status().running
                del self.loaded[name]

        return LocalModel(name, 64, lambda others: (1,) if len(others) < room else None, run)

    async def ask(self, *names, **body):
        for name in names:
            status, reply = await self.gateway.chat(name, **body)
            assert (status, reply.get("model")) == (200, name), reply

    async def error(self, name):
        status, reply = await self.gateway.chat(name)
        assert status == 503
        return reply["error"]["message"]


@pytest.fixture
async def host(tmp_path):
    async with Fleet(tmp_path) as fleet:
        yield (host := Host(fleet))
        assert not host.task.done()
        host.task.cancel()
        await asyncio.wait([host.task])
        assert not host.loaded and not host.cut_requests


async def test_the_least_recently_used_model_makes_room(host):
    await host.serve("abc", room=2)
    assert host.loads == ["a"]
    await host.ask("b", "a", "c")
    assert host.loads == ["a", "b", "c"] and set(host.loaded) == {"a", "c"}
    assert host.gateway.model("b").state == "asleep"


async def test_an_idle_model_is_unloaded_and_comes_back(host):
    await host.serve("a", room=1, idle_seconds=0.2)
    await until(lambda: host.gateway.model("a").state == "asleep" and not host.loaded)
    await host.ask("a")
    assert host.loads == ["a", "a"]


async def test_two_models_in_steady_demand_take_turns(host, monkeypatch):
    monkeypatch.setattr(policy, "TIME_SLICE_SECONDS", 0.2)
    await host.serve("ab", room=1)

    async def client(name, tokens):
        while len(host.loads) < 5:
            await host.ask(name, max_tokens=tokens)

    async with asyncio.timeout(60):
        await asyncio.gather(*(client(name, tokens) for name in "ab" for tokens in (17, 29, 41)))
    assert host.loads[:5] == [*"ababa"]


async def test_a_load_that_runs_out_of_memory_unloads_one_more_model_each_time(host):
    await host.serve("abc", room=3)
    await host.ask("b", "a")
    host.failures = [Exit("no room", out_of_memory=True)]
    await host.ask("c")
    assert set(host.loaded) == {"a", "c"}
    host.failures = [Exit("no room", out_of_memory=True)] * 3
    assert await host.error("b") == "b is not ready: it failed to load: no room"
    assert not host.loaded and not host.failures


async def test_a_failed_load_unloads_nothing_and_is_tried_again_later(host, monkeypatch):
    monkeypatch.setattr(controller, "RETRY_SECONDS", 0.5)
    await host.serve("ab", room=2, unfit={"huge": "it needs 9 TiB"})
    assert "it needs 9 TiB" in await host.error("huge")
    host.failures = [Exit("a shard is damaged")]
    assert "a shard is damaged" in await host.error("b")
    await until(lambda: host.gateway.model("b").state == "asleep")
    await host.ask("b")
    assert host.loads == ["a", "b", "b"] and set(host.loaded) == {"a", "b"}


async def test_a_model_that_stops_answering_is_replaced(host, monkeypatch):
    await host.serve("ab", room=2)
    await host.ask("a", "b")
    monkeypatch.setattr(controller, "_FROZEN_POLLS", 40)
    host.masters["a"].kill()  # Its task goes on, as that of a frozen process does.
    await host.ask("a")
    assert host.loads == ["a", "b", "a"]


async def test_a_model_that_keeps_crashing_waits_for_a_request(host):
    await host.serve("a", room=1)
    host.loaded["a"].set_result(Exit("killed"))
    await until(lambda: len(host.loads) == 2 and host.gateway.model("a").state == "ready")
    host.loaded["a"].set_result(Exit("killed"))
    await until(lambda: host.gateway.model("a").state == "asleep")
    assert len(host.loads) == 2
    await host.ask("a")

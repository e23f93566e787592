"""A change of topology: the present route serves while the next loads, and leavers are released."""

import asyncio
import threading

import msgspec
import psutil
import pytest

from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.shape import model_shape
from cake_planner.schema.master_status import topology_digest
from tests.runtime.fakes import SHAPE, FakeRunner, FakeTokenizer, expected_text
from tests.runtime.rig import until

TWO = {"a": "0-5", "b": "6-11"}
LOAD = memory.workload(SHAPE)
ROOM_FOR_ALL = memory.stage_bytes(SHAPE, LOAD, [LayerRange(0, 11)], memory.needed_blocks(LOAD))


class GatedRunner(FakeRunner):
    """Its loads end only when the test lets them."""

    def __init__(self, rig, device, **report):
        super().__init__(device, **report)
        self.gate = threading.Event()
        rig.callback(self.gate.set)

    def load(self, assign, progress):
        super().load(assign, progress)
        self.gate.wait()


def split_of(rig):
    return rig.pipeline.ready and {s.name: s.layers for s in rig.pipeline.status().stages}


def is_released(runner):
    return runner.assignments and not runner.assignments[-1].hops


async def assert_serves(rig, split):
    assert split_of(rig) == split
    assert await rig.text("abc", 9) == expected_text("abc", 9)


async def test_a_spare_loads_while_the_present_route_serves_and_streams_survive_the_switch(rig):
    await rig.serve(TWO, delay=0.01)
    served = rig.pipeline.status().topology
    await rig.start_worker("c", spare := GatedRunner(rig, "c"))
    rig.write_split(new := {"a": "0-5", "c": "6-11"})
    await until(lambda: spare.assignments)
    await assert_serves(rig, TWO)
    status = await (await rig.http.get("/status")).json()
    assert (status["topology"], status["recovering"]) == (served, False)
    assert status["nextRoute"]["topology"] == topology_digest(rig.topology_path.read_text())
    assert status["nextRoute"]["message"] == "a ready 100%, c loading weights 50%"

    reply = asyncio.create_task(rig.text("long", 150))
    await until(lambda: rig.engine.scheduler.running)
    spare.gate.set()
    assert await reply == expected_text("long", 150)
    await until(lambda: split_of(rig) == new)
    assert (rig.pipeline.failovers, rig.pipeline.status().next_route) == (0, None)


async def test_a_split_that_cannot_load_leaves_the_present_one_until_it_can(rig, caplog):
    await rig.serve(TWO)
    await rig.start_worker("c", FakeRunner("c", available_bytes=1 << 20))
    rig.write_split(new := {"a": "0-5", "c": "6-11"})
    await until(lambda: "layers 6-11 on c need" in caplog.text + rig.pipeline.status().message)
    await assert_serves(rig, TWO)
    await until(lambda: rig.pipeline.status().next_route.reason == "InsufficientMemory")
    await rig.stop_worker("c")
    await rig.start_worker("c")
    await until(lambda: split_of(rig) == new)
    assert caplog.text.count("layers 6-11 on c need") == 1


async def test_a_fault_during_the_load_moves_straight_to_the_new_split(rig):
    await rig.serve(TWO, delay=0.01)
    await rig.start_worker("c", spare := GatedRunner(rig, "c"))
    reply = asyncio.create_task(rig.text("long", 150))
    await until(lambda: rig.engine.scheduler.running)
    rig.write_split({"a": "0-5", "c": "6-11"})
    await until(lambda: spare.assignments)
    await rig.stop_worker("b")
    await until(lambda: rig.pipeline.status().recovering)
    spare.gate.set()
    assert await reply == expected_text("long", 150)
    assert rig.pipeline.failovers == 1


async def test_an_edit_that_is_taken_back_releases_the_spare_and_never_pauses(rig):
    await rig.serve(TWO)
    await rig.start_worker("c", spare := GatedRunner(rig, "c"))
    rig.write_split({"a": "0-5", "c": "6-11"})
    await until(lambda: spare.assignments)
    rig.write_split(TWO)
    await until(lambda: not rig.pipeline.status().next_route)
    spare.gate.set()
    await until(lambda: is_released(spare))
    await assert_serves(rig, TWO)
    assert len(rig.runners["a"].assignments) == 1


async def test_an_edit_that_moves_no_layer_keeps_the_route(rig):
    await rig.serve(TWO)
    rig.topology_path.write_text(text := rig.topology_path.read_text() + "# A comment.\n")
    await until(lambda: rig.pipeline.status().topology == topology_digest(text))
    await until(lambda: rig.pipeline.ready)
    assert len(rig.runners["a"].assignments) == 1


async def test_an_idle_worker_that_fails_to_load_does_not_break_the_present_route(rig, caplog):
    class Faulty(FakeRunner):
        def load(self, assign, progress):
            if assign.hops:
                raise OSError("the disk has failed")

    await rig.start_worker("b", Faulty("b", kind="cpu"))
    await rig.serve({"a": "", "b": ""})
    rig.write_split(TWO)
    await until(lambda: "b: the disk has failed" in caplog.text + rig.pipeline.status().message)
    await assert_serves(rig, {"a": "0-11"})
    assert rig.pipeline.failovers == 0


@pytest.mark.parametrize("sees_free", [ROOM_FOR_ALL, 0], ids=["measured before", "measured after"])
async def test_a_worker_does_not_load_beside_one_that_fills_its_device(rig, sees_free):
    class Neighbour(FakeRunner):
        def describe(self):
            free = ROOM_FOR_ALL if is_released(old) else sees_free
            return msgspec.structs.replace(super().describe(), available_bytes=free)

        def load(self, assign, progress):
            overlaps.append(not is_released(old))
            super().load(assign, progress)

    overlaps = []
    await rig.start_worker("a", old := FakeRunner("shared", available_bytes=ROOM_FOR_ALL))
    await rig.start_worker("b", Neighbour("shared"))
    await rig.serve({"a": "0-11"})
    rig.write_split({"b": "0-11"})
    await until(lambda: split_of(rig) == {"b": "0-11"})
    assert overlaps == [False]


async def test_a_worker_may_be_given_another_of_its_addresses(rig, monkeypatch):
    monkeypatch.setattr("cake_runtime.link.connection.HEARTBEAT_SECONDS", 0.5)
    await rig.serve(TWO)
    rig.hosts["b"] = rig.hosts["b"].replace("127.0.0.1", "localhost")
    rig.write_split(TWO)
    await until(lambda: rig.pipeline.ready and "localhost" in rig.pipeline.status().stages[1].host)
    await assert_serves(rig, TWO)


async def test_every_gpu_of_a_worker_that_an_edit_leaves_out_is_released(rig):
    await rig.start_worker("b", more_cards=[second := FakeRunner("y")])
    await rig.serve(TWO)
    before = len(second.assignments)
    rig.write_split({"a": "0-11"})
    await until(lambda: is_released(rig.runners["b"]) and len(second.assignments) > before, 20)
    await until(lambda: rig.pipeline.ready)  # The new route starts beside the release.
    await assert_serves(rig, {"a": "0-11"})


async def test_a_worker_is_released_even_if_the_edit_comes_during_a_failover(rig):
    await rig.serve({"a": "0-3", "b": "4-7", "c": "8-11"})
    await rig.stop_worker("c")
    await until(lambda: not rig.pipeline.ready)
    rig.write_split({"a": "0-11"})
    await until(lambda: is_released(rig.runners["b"]), 20)


async def test_a_worker_frees_its_memory_when_no_master_comes_back(rig, monkeypatch):
    monkeypatch.setattr("cake_runtime.worker.link_server.KEEP_WEIGHTS_SECONDS", 2, raising=False)
    await rig.serve(TWO)
    await rig.stop_master()
    await rig.serve({"a": "0-11"})
    await until(lambda: is_released(rig.runners["b"]), 20)
    assert not is_released(rig.runners["a"])
    await assert_serves(rig, {"a": "0-11"})


async def test_the_memory_of_a_released_worker_returns_to_the_system(rig, tmp_path):
    from tests.chaos.fleet import WorkerProcess
    from tests.runtime.tiny import tiny_model

    model = tiny_model("llama", vocab_size=128, hidden_size=512, intermediate_size=4096)
    model.save_pretrained(folder := str(tmp_path / "model"))
    layer_bytes = sum(parameter.nbytes for parameter in model.model.layers[1].parameters())
    workers = {name: await rig.enter_async_context(WorkerProcess(folder)) for name in "ab"}
    rig.hosts = {name: worker.wire.host for name, worker in workers.items()}
    rig.write_split({"a": "0", "b": "1-3"})
    shape = model_shape(read_folder(folder))
    await rig.start_master(shape, FakeTokenizer(), memory.workload(shape, 64, 1))
    rig.push_async_callback(rig.stop_master)
    await until(lambda: rig.pipeline.ready, 300)
    expected = await rig.text("abc", 9, temperature=0)
    leaver = psutil.Process(workers["b"].process.pid)
    loaded = leaver.memory_info().rss
    rig.write_split({"a": "0-3"})
    await until(lambda: loaded - leaver.memory_info().rss > 0.8 * 3 * layer_bytes, 30)
    await until(lambda: split_of(rig) == {"a": "0-3"})
    assert await rig.text("abc", 9, temperature=0) == expected

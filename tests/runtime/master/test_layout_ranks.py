from dataclasses import replace

import pytest

from cake_planner.errors import CakeError
from cake_planner.model import memory
from cake_planner.model.draft import draft_bytes, draft_workload
from cake_planner.model.memory import GIB
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.messages import DeviceReport
from cake_runtime.master.layout import ServingConfig, lay_out
from tests.planner.placement.test_draft import DRAFT, planned
from tests.planner.samples import LLAMA_8B, node, shape_of

SHAPE = shape_of(LLAMA_8B)
CONFIG = ServingConfig(SHAPE, memory.workload(SHAPE))
WORKERS = [[WorkerEntry(name, f"{name}:1", ())] for name in "ab"]


def card(name, gib, ranks=1):
    return DeviceReport(name, "gpu", "T4", 24 * GIB, gib * GIB, ranks=ranks)


def test_a_stage_of_two_ranks_holds_twice_as_much():
    assert lay_out(CONFIG, WORKERS[:1], {"a": card("a", 11, 2)}).hops
    with pytest.raises(CakeError, match="usable on 1 device;"):
        lay_out(CONFIG, WORKERS[:1], {"a": card("a", 11)})
    assert list(lay_out(CONFIG, WORKERS, {"a": card("a", 20), "b": card("b", 20, 2)}).hops) == ["b"]
    with pytest.raises(CakeError, match="cannot divide 8 KV heads among 12 ranks"):
        lay_out(CONFIG, WORKERS[:1], {"a": card("a", 20, 12)})


def test_a_worker_behind_a_slow_link_is_left_out_but_noise_decides_nothing():
    def chosen(**delays):
        return list(lay_out(CONFIG, WORKERS, {n: card(n, 20) for n in "ab"}, None, delays).hops)

    assert chosen() == chosen(a=0.0009, b=0.0001) == ["a"]
    assert chosen(a=0.005, b=0.0001) == ["b"]


@pytest.mark.parametrize("kind", ["gpu", "cpu"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_master_gives_the_cache_that_the_planner_has_counted(kind, ranks):
    gpus = [node(name, "Test", 14000 // ranks + 1500, ranks) for name in "ab"]
    nodes = gpus if kind == "gpu" else [node(name, offers={"memory": "15Gi"}) for name in "ab"]
    plan = planned(nodes, placement={"tensorParallel": ranks, "allowCPU": True})
    size = draft_bytes(DRAFT, draft_workload(DRAFT, SHAPE, plan.workload))
    workers, reports = [], {}
    for name, stage in plan.workers.items():
        workers.append(
            [WorkerEntry(name, f"{name}:1", (stage.layers,), draft=bool(stage.draft_bytes))]
        )
        sizes = stage.device.usable_bytes, stage.device.usable_bytes
        reports[name] = DeviceReport(name, kind, "Test", *sizes, ranks=ranks)
    config = replace(CONFIG, draft_bytes=size, fills_memory=True)
    assert lay_out(config, workers, reports).blocks == plan.pipelines[0].plan.kv_blocks

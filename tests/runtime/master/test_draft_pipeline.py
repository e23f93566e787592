"""Where the draft model runs, and what the master measures for its plan. Over real sockets."""

import asyncio
from dataclasses import replace

from benchmarks.delayed_link import delayed
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.master.draft_pipeline import DraftConfig, DraftPipeline
from cake_runtime.master.topology import Topology
from tests.runtime.fakes import SHAPE, FakeRunner, expected_text
from tests.runtime.rig import KEY, credentials, until


def run_draft(rig, worker):
    config = DraftConfig.of("draft", SHAPE, rig.pipeline.serving_config)
    draft = DraftPipeline(config, rig.pipeline, rig.engine, lambda: worker, credentials(KEY))
    rig.callback(asyncio.create_task(draft.run()).cancel)
    return draft.pipeline


async def test_a_master_serves_while_the_draft_has_no_worker(rig):
    await rig.serve({"a": "0-11"})
    run_draft(rig, None)
    assert await rig.text("hello", 20) == expected_text("hello", 20)
    assert rig.pipeline.status().draft.stages == []


async def test_after_a_loss_the_draft_gives_its_memory_to_the_layers(rig):
    whole = memory.stage_bytes(SHAPE, memory.workload(SHAPE), [LayerRange(0, 11)], 1024)
    await rig.start_worker("a", FakeRunner("a", available_bytes=whole + 500 * memory.MIB))
    for name in "b", "draft":
        await rig.start_worker(name)
    a = WorkerEntry("a", rig.hosts["a"], (LayerRange(0, 0),), draft=True)
    topology = Topology([a, WorkerEntry("b", rig.hosts["b"], (LayerRange(1, 11),))])
    await rig.start_master(topology=topology, draft_bytes=101 * memory.MIB)
    draft = run_draft(rig, WorkerEntry("draft", rig.hosts["draft"], ()))
    await until(lambda: rig.pipeline.ready and draft.ready)
    await rig.stop_worker("b")
    topology.replace([replace(a, layers=(LayerRange(0, 11),))])
    assert await rig.text("hello", 20) == expected_text("hello", 20)
    await until(lambda: not rig.runners["draft"].assignments[-1].hops)


async def test_every_links_delay_is_known_before_the_layers_are_placed(rig):
    for name in "ab":
        await rig.start_worker(name)
    with delayed(rig.hosts["b"], 0.05) as far:
        workers = [
            WorkerEntry("b", far.replace("127.0.0.1", "localhost"), ()),
            WorkerEntry("a", rig.hosts["a"], ()),
        ]
        await rig.start_master(topology=Topology(workers))
        await until(lambda: rig.pipeline.ready)
        assert [stage.name for stage in rig.pipeline.status().stages] == ["a"]
        assert rig.pipeline.route._members["b"].status.link_seconds >= 0.05
        await rig.stop_master()

"""The context, the pool and the offloaded experts that a master works out from its workers."""

import asyncio
from dataclasses import replace

import msgspec
import openai
import pytest

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import GIB
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.messages import DeviceReport, WorkerReport
from cake_runtime.master.layout import ServingConfig, check_feature_level, check_report, lay_out
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.placement import SplitHistory
from tests.planner.placement.test_context import EIGHT_B, GEMMA_27B, MIXTURE
from tests.runtime.rig import until


def gpu(name, gib, free=1.0, **report):
    available = int(memory.usable_bytes("gpu", gib * GIB) * free)
    return DeviceReport(name, "gpu", "GPU", gib * GIB, available, max_batch_tokens=8192, **report)


def layout_on(*devices, shape=EIGHT_B, history=None, entry=(), **load):
    workload = memory.workload(shape, **load)
    config = ServingConfig(shape, workload, any_context="context" not in load, fills_memory=True)
    workers = [[replace(WorkerEntry(d.id, f"{d.id}:1", ()), **dict(entry))] for d in devices]
    return lay_out(config, workers, {device.id: device for device in devices}, history)


def test_an_idle_gpu_is_filled_after_the_larger_batches_have_their_room():
    layout = layout_on(gpu("a", 80))
    whole, tokens = [LayerRange(0, 31)], layout.limits.tokens
    used = memory.stage_bytes(EIGHT_B, layout.workload, whole, layout.blocks, tokens)
    assert (layout.workload.context, tokens > 512) == (131072, True)
    assert 75 * GIB < used < 76 * GIB


@pytest.mark.parametrize(
    ("device", "entry"),
    [
        (gpu("a", 80, free=0.7), {}),
        (gpu("a", 80), {"layers": (LayerRange(0, 31),), "vram_bytes": 80 * GIB}),
        (DeviceReport("a", "cpu", "CPU", 80 * GIB, 64 * GIB), {}),
    ],
)
def test_memory_that_others_use_too_is_not_filled(device, entry):
    layout = layout_on(device, entry=entry)
    assert (layout.workload.context, layout.blocks * 16) == (32768, memory.KV_CAP * 32768)


@pytest.mark.parametrize(("gib", "most"), [(22, 22), (1, 20)])
def test_vram_bytes_beside_layers_limits_the_spare_pool_and_fails_nothing(gib, most):
    whole = (LayerRange(0, 31),)
    layout = layout_on(gpu("a", 80), entry={"layers": whole, "vram_bytes": gib * GIB})
    assert memory.stage_bytes(EIGHT_B, layout.workload, whole, layout.blocks) <= most * GIB
    assert layout.blocks >= memory.needed_blocks(layout.workload)


def test_a_longer_context_offloads_nothing_from_a_model_that_fits():
    shape = msgspec.structs.replace(MIXTURE, layer_count=12)
    card = gpu("a", 25, host_bytes=60 * GIB)
    assert not layout_on(card, shape=shape, expert_offload=True).offloaded
    assert layout_on(card, shape=shape, context=32768, concurrency=1, expert_offload=True).offloaded


def test_the_context_shrinks_only_while_nothing_else_fits():
    history, big, small = SplitHistory(), gpu("big", 80), [gpu("a", 24), gpu("b", 24)]
    fleets = [big, *small], small, small[:1], [big]
    first, two, one, back = (layout_on(*f, history=history).workload.context for f in fleets)
    assert 32768 < one < first == two == back


def test_windowed_layers_get_a_pool_of_their_own_only_if_that_is_smaller():
    cpu = DeviceReport("a", "cpu", "CPU", 80 * GIB, 64 * GIB)
    long, short = (layout_on(cpu, shape=GEMMA_27B, context=n) for n in (16384, 1024))
    assert (long.limits.window, short.limits.window_blocks) == (1024, 0)
    assert 0 < long.limits.window_blocks < long.blocks


def test_the_gpus_of_one_host_share_its_memory_for_experts():
    def layout(hostnames):
        pairs = zip("ab", hostnames, strict=True)
        cards = (gpu(name, 24, hostname=host, host_bytes=20 * GIB) for name, host in pairs)
        return layout_on(*cards, shape=MIXTURE, context=4096, expert_offload=True)

    apart = layout(["one", "other"])
    assert 16 * GIB < sum(apart.offloaded.values()) < 26 * GIB
    assert apart.limits.tokens == 512
    with pytest.raises(CakeError, match="on their hosts for experts"):
        layout(["one", "one"])


def test_an_older_worker_serves_only_what_its_kv_cache_can_hold():
    for shape in EIGHT_B, GEMMA_27B:
        check_report(old := WorkerReport("a", shape.at_level(0), gpu("a", 80)), shape)
    check_feature_level(old, EIGHT_B, load := memory.workload(EIGHT_B))
    for shape, workload in (GEMMA_27B, load), (EIGHT_B, replace(load, kv_cache_dtype="int8")):
        with pytest.raises(CakeError, match=f"feature level 0, and the master {FEATURE_LEVEL}"):
            check_feature_level(old, shape, workload)


async def test_a_shorter_context_ends_the_requests_that_no_longer_fit(rig):
    await rig.serve({"a": "0-11"})
    first_stage, blocks = rig.engine._dispatcher._first_stage, rig.engine.scheduler.pool.size
    rig.engine.pause()
    long, short = (asyncio.create_task(rig.ask(letter, 200)) for letter in ("a" * 150, "b"))
    await until(lambda: len(rig.engine.scheduler.waiting) == 2)
    rig.engine.start(first_stage, blocks, 1, BatchLimits(context=100))
    with pytest.raises(openai.InternalServerError, match="shrunk to 100 tokens"):
        await long
    assert (await short).usage.total_tokens == 100
    assert (await rig.client.models.list()).data[0].max_model_len == 100

from dataclasses import replace

import pytest

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import CONTEXT_BYTES, GIB, PROCESS_BYTES
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.messages import DeviceReport
from cake_runtime.master.layout import ServingConfig, lay_out
from tests.planner.samples import LLAMA_8B, shape_of

SHAPE = shape_of(LLAMA_8B)
LOAD = memory.workload(SHAPE)
WHOLE = (LayerRange(0, 31),)
NEED = memory.stage_bytes(SHAPE, LOAD, WHOLE, memory.needed_blocks(LOAD))
DRAFT = 6 * GIB
CONFIG = ServingConfig(SHAPE, LOAD, draft_bytes=DRAFT)
HOST = WorkerEntry("a", "a:1", WHOLE, draft=True)


def card(name, available, kind="gpu", **more):
    return DeviceReport(name, kind, "A100", 40 * GIB, available, **more)


@pytest.mark.parametrize(("kind", "context"), [("gpu", CONTEXT_BYTES), ("cpu", PROCESS_BYTES)])
def test_the_draft_is_set_aside_to_the_byte(kind, context):
    enough = NEED + DRAFT + context
    assert lay_out(CONFIG, [[HOST]], {"a": card("a", enough, kind)}).hops
    with pytest.raises(CakeError, match=r"is free there; .* the draft model takes 6.00 GiB on a"):
        lay_out(CONFIG, [[HOST]], {"a": card("a", enough - 1, kind)})
    assert lay_out(CONFIG, [[replace(HOST, draft=False)]], {"a": card("a", NEED, kind)}).hops


@pytest.mark.parametrize("layers", [WHOLE, ()])
@pytest.mark.parametrize("cap", [0, 30 * GIB])
def test_a_cache_that_fills_the_gpu_leaves_the_draft_its_room(layers, cap):
    worker, free = replace(HOST, layers=layers, vram_bytes=cap), 38 * GIB
    layout = lay_out(replace(CONFIG, fills_memory=True), [[worker]], {"a": card("a", free)})
    used = memory.stage_bytes(SHAPE, LOAD, WHOLE, layout.blocks) + DRAFT + CONTEXT_BYTES
    assert used <= (cap or free)
    assert cap or used > free - GIB


def test_a_worker_without_layers_takes_the_draft_from_the_gpu_that_it_shares():
    workers = [[replace(HOST, layers=())], [WorkerEntry("b", "b:1", WHOLE)]]
    assert lay_out(CONFIG, workers, {"a": card("own", 7 * GIB), "b": card("b", NEED)}).hops
    with pytest.raises(CakeError, match="on b need"):
        lay_out(CONFIG, workers, dict.fromkeys("ab", card("one", NEED + GIB)))
    with pytest.raises(CakeError, match=r"draft model needs 6.39 GiB on a, but 5.00 GiB is free"):
        lay_out(CONFIG, workers, {"a": card("own", 5 * GIB), "b": card("b", NEED)})


def test_an_mps_share_pays_for_its_own_draft_only():
    workers = [[replace(HOST, layers=())], [WorkerEntry("b", "b:1", WHOLE)]]
    share = DeviceReport("one", "gpu", "A100", 80 * GIB, NEED, mps=True)
    assert lay_out(CONFIG, workers, dict.fromkeys("ab", share)).hops


def test_only_the_first_card_of_a_worker_holds_the_draft():
    first = replace(HOST, layers=())
    cards = [first, replace(first, name="a/1", host="a:1/1")]
    layout = lay_out(CONFIG, [cards], {"a": card("0", NEED), "a/1": card("1", NEED)})
    assert list(layout.hops) == ["a/1"]

from dataclasses import replace

import msgspec
import pytest

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.shape import LayerShape, PoolingShape
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.link.messages import DeviceReport, WorkerReport
from cake_runtime.master.layout import ServingConfig, check_feature_level, check_report, lay_out
from cake_runtime.weights.adapters import ServedAdapter
from tests.runtime.fakes import SHAPE

LOAD = memory.workload(SHAPE)
NEEDED = memory.needed_blocks(LOAD)
HALVES = [
    WorkerEntry("a", "a:1", (LayerRange(0, 5),)),
    WorkerEntry("b", "b:1", (LayerRange(6, 11),)),
]
ALONE = [[worker] for worker in HALVES]


def card(name, available=memory.GIB, bfloat16=True):
    return DeviceReport(name, "gpu", "T4", 16 * memory.GIB, available, bfloat16)


def need(worker, blocks):
    return memory.stage_bytes(SHAPE, LOAD, worker.layers, blocks)


def test_the_tightest_stage_sets_the_blocks_up_to_a_cap():
    roomy = lay_out(ServingConfig(SHAPE, LOAD), ALONE, {"a": card("a"), "b": card("b")})
    assert (roomy.blocks, roomy.depth) == (memory.KV_CAP * NEEDED, 2)
    devices = {"a": card("a"), "b": card("b", need(HALVES[1], NEEDED + 3))}
    assert lay_out(ServingConfig(SHAPE, LOAD), ALONE, devices).blocks == NEEDED + 3


def test_stages_on_one_device_share_its_memory_and_take_turns():
    both = sum(need(worker, NEEDED) for worker in HALVES)
    layout = lay_out(ServingConfig(SHAPE, LOAD), ALONE, dict.fromkeys("ab", card("one", both)))
    assert (layout.blocks, layout.depth) == (NEEDED, 1)
    with pytest.raises(CakeError, match=r"on a and b need .* GiB .* lower context"):
        lay_out(ServingConfig(SHAPE, LOAD), ALONE, dict.fromkeys("ab", card("one", both - 1)))


@pytest.mark.parametrize("eager", [False, True])
def test_a_late_token_of_a_long_prompt_counts_as_several(eager):
    shape = msgspec.structs.replace(LLAMA_8B, heads=32, head_dim=128)
    config = ServingConfig(shape, memory.workload(shape), eager=eager)
    worker = WorkerEntry("a", "a:1", (LayerRange(0, 31),))
    limits = lay_out(config, [[worker]], {"a": card("a", 40 * memory.GIB)}).limits
    # A layer has 218 million weights, and attention takes 8,192 products for each earlier token.
    assert [limits.token_cost(at) for at in (0, 8000, 27_000, 128_000)] == [1, 1, 2, 6]


def test_a_card_without_bfloat16_makes_it_float16_unless_the_user_insists():
    devices = {"a": card("a"), "b": card("b", bfloat16=False)}
    assert (
        lay_out(ServingConfig(SHAPE, LOAD, any_dtype=True), ALONE, devices).workload.dtype
        == "float16"
    )
    with pytest.raises(CakeError, match=r"b \(T4\) cannot compute in bfloat16"):
        lay_out(ServingConfig(SHAPE, LOAD), ALONE, devices)


@pytest.mark.parametrize("stages", [1, 3])
def test_workers_without_layers_get_the_planners_split(stages):
    workers = [[WorkerEntry(name, f"host:{port}", ())] for port, name in enumerate("abc", 1)]
    devices = {name: card(name) for name in "abc"}
    layout = lay_out(ServingConfig(SHAPE, LOAD, min_stages=stages), workers, devices)
    assert [len(hops[0].layers) for hops in layout.hops.values()] == [12 // stages] * stages


def test_a_worker_with_another_model_or_revision_is_refused():
    def report(**changes):
        return WorkerReport("a", msgspec.structs.replace(SHAPE, **changes), card("a"))

    check_report(report(revision="abc"), SHAPE)
    with pytest.raises(CakeError, match="same --model"):
        check_report(report(layer_count=3), SHAPE)
    with pytest.raises(CakeError, match="same --revision"):
        check_report(report(revision="abc"), report(revision="def").shape)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_a_family_that_overflows_float16_is_never_given_it_unasked(family, dtype):
    shape = msgspec.structs.replace(SHAPE, family=family, dtype=dtype)
    serving_config = ServingConfig(shape, memory.workload(shape), any_dtype=True)
    with pytest.raises(CakeError, match="set the dtype to float32"):
        lay_out(serving_config, ALONE, {"a": card("a"), "b": card("b", bfloat16=False)})


LLAMA_8B = msgspec.structs.replace(
    SHAPE,
    layer_count=32,
    hidden_size=4096,
    intermediate_size=14336,
    layer=LayerShape(218 << 20, 43008, 8192),
)
MIXTURE = msgspec.structs.replace(LLAMA_8B, layer=LayerShape(600 << 20, 1, 1, idle_share=0.9))
WHOLE = LayerRange(0, 31)


def gpu(product, available=70 * memory.GIB, most=8192):
    return DeviceReport(product, "gpu", product, 80 * memory.GIB, available, max_batch_tokens=most)


def alone_on(device, shape=LLAMA_8B, eager=False, **load):
    serving_config = ServingConfig(shape, memory.workload(shape, **load), eager=eager)
    return lay_out(serving_config, [[WorkerEntry("a", "a:1", (WHOLE,))]], {"a": device})


@pytest.mark.parametrize(
    ("device", "options", "tokens", "draft_rows"),
    [
        (gpu("NVIDIA H100"), {}, 2048, 32),
        (gpu("NVIDIA H100"), {"quantization": "int4"}, 2048, 8),
        (gpu("NVIDIA H100"), {"shape": MIXTURE}, 4096, 6),
        (gpu("NVIDIA H100"), {"dtype": "float32"}, 512, 6),
        (gpu("NVIDIA H100"), {"eager": True}, 512, 6),
        (gpu("NVIDIA H100", most=512), {}, 512, 6),  # An older worker.
        (gpu("NVIDIA A100 80GB"), {}, 1024, 16),
        (gpu("Tesla T4"), {}, 512, 6),
        (DeviceReport("a", "cpu", "CPU", 99 * memory.GIB, 70 * memory.GIB), {}, 512, 6),
    ],
)
def test_the_token_budget_and_the_draft_rows_follow_the_device(device, options, tokens, draft_rows):
    limits = alone_on(device, **options).limits
    assert (limits.tokens, limits.draft_rows) == (tokens, draft_rows)


def test_only_a_device_with_slow_steps_waits_for_drafts_to_be_judged():
    assert alone_on(gpu("Tesla T4")).limits.waits_for_drafts
    assert not alone_on(gpu("NVIDIA H100")).limits.waits_for_drafts


def test_the_slowest_device_sets_the_limits_of_a_pipeline():
    workers = [
        [WorkerEntry("a", "a:1", (LayerRange(0, 15),))],
        [WorkerEntry("b", "b:1", (LayerRange(16, 31),))],
    ]
    devices = {"a": gpu("NVIDIA H100"), "b": gpu("RTX 4090")}
    limits = lay_out(ServingConfig(LLAMA_8B, memory.workload(LLAMA_8B)), workers, devices).limits
    assert (limits.tokens, limits.draft_rows) == (1024, 8)


def test_a_larger_budget_takes_only_memory_that_the_kv_cache_leaves():
    def size(blocks, tokens):
        return memory.stage_bytes(LLAMA_8B, memory.workload(LLAMA_8B), [WHOLE], blocks, tokens)

    most = memory.KV_CAP * NEEDED
    for available, blocks, tokens in [
        (size(NEEDED, 512), NEEDED, 512),
        (size(most, 1024) - 1, most, 512),
        (size(most, 1024), most, 1024),
        (size(most, 2048), most, 2048),
    ]:
        layout = alone_on(gpu("NVIDIA H100", available))
        assert (layout.blocks, layout.limits.tokens) == (blocks, tokens)


EMBEDDER = msgspec.structs.replace(SHAPE, pooling=PoolingShape("embed", 8, True, "mean"))


@pytest.mark.parametrize("eager", [False, True])
def test_a_batch_holds_an_encoders_longest_input(eager):
    config = ServingConfig(EMBEDDER, memory.workload(EMBEDDER, 2000), eager=eager)
    limits = lay_out(config, ALONE, {"a": card("a"), "b": card("b")}).limits
    assert (limits.tokens, limits.token_cost(1999)) == (2000, 1)
    assert limits.conservative().for_model(EMBEDDER).tokens == 2000


def test_an_older_worker_is_refused_for_pooling_and_for_adapters():
    older = WorkerReport("a", None, card("a"), feature_level=5)
    with pytest.raises(CakeError, match="embedding or reranking model it cannot run"):
        check_report(older, EMBEDDER)
    check_feature_level(older, SHAPE, LOAD)
    with pytest.raises(CakeError, match="adapters it cannot apply"):
        check_feature_level(older, SHAPE, replace(LOAD, adapter_weights=1))


def test_a_shortage_of_memory_names_the_adapters():
    devices = {"a": card("a", need(HALVES[0], NEEDED)), "b": card("b")}
    adapters = ServedAdapter("sql", ""), ServedAdapter("tone", "")
    config = ServingConfig(SHAPE, replace(LOAD, adapter_weights=10**7), adapters=adapters)
    with pytest.raises(CakeError, match=r"the adapters \(sql, tone\) take 0.22 GiB"):
        lay_out(config, ALONE, devices)

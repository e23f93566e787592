"""LoRA adapters on the plain and the CPU backends, against peft's merged models."""

import gc
import weakref
from functools import partial

import pytest
import torch

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu.backend import cpu_backend
from cake_runtime.model.lora import LoraWeights
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.stage import Stage
from tests.runtime import tiny
from tests.runtime.ggml_blocks import BlockWeights
from tests.runtime.model import lora_cases, test_formats
from tests.runtime.model.cpu.logits import INTEGER_TOLERANCE, deviation
from tests.runtime.model.tensor_parallel.lockstep import sharded_stages

CPU = torch.device("cpu")


def plain(meta_model, dtype=torch.float32, quantization="none"):
    return Backend(meta_model, CPU, dtype, quantization)


def native(meta_model, dtype=torch.float32, quantization="none"):
    return cpu_backend(meta_model, dtype, quantization)


BACKENDS = pytest.mark.parametrize("backend", [plain, native])


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    """Each `hold` would otherwise scan all of transformers."""
    monkeypatch.setattr(gc, "collect", lambda: 0)


@BACKENDS
@pytest.mark.parametrize("family", tiny.ALL_CONFIGS)
def test_two_adapters_and_the_base_in_one_batch_equal_the_merged_models(family, backend):
    lora_cases.check_family(family, backend)


def whole_stage(backend, meta_model, weights):
    return [(Stage(backend(meta_model), weights), LayerRange(0, meta_model.layer_count - 1))]


@BACKENDS
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_a_base_that_is_quantised_at_load_takes_adapters(backend, quantization):
    model = tiny.tiny_model("llama-tied-biased")
    stages = tiny.stages_of(model, partial(backend, quantization=quantization))
    lora_cases.check_stages(stages, lora_cases.dequantised(model, quantization))


@pytest.mark.parametrize(
    ("family", "format"), [("qwen2", "gptq-act-order"), ("qwen2", "nvfp4-and-fp8"), ("phi3", "awq")]
)
def test_a_quantised_checkpoint_takes_adapters(tmp_path, family, format):
    model = test_formats.quantise(tmp_path, family, format, intermediate_size=160)
    for backend in plain, native:
        lora_cases.check_stages(whole_stage(backend, *test_formats.opened(tmp_path)), model)


def test_projections_that_are_stored_differently_and_end_inside_a_vector_take_adapters():
    model = tiny.tiny_model("llama", intermediate_size=77)
    types = {"q_proj": "Q4_0", "v_proj": "Q8_0", "up_proj": "Q5_0"}
    weights = BlockWeights(model.state_dict(), lambda name: types.get(name.split(".")[-2]))
    model.load_state_dict(weights.floats)
    lora_cases.check_stages(whole_stage(native, MetaModel(model.config.to_dict()), weights), model)


@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [(torch.float32, "none"), (torch.float16, "int8"), (torch.bfloat16, "int4")],
    ids=str,
)
def test_in_the_c_step_a_row_depends_on_no_other_row_or_adapter(dtype, quantization):
    model, adapters, _ = lora_cases.case("mistral")
    stages = tiny.stages_of(model, partial(native, dtype=dtype, quantization=quantization))
    alone = []
    for prompt, number in zip(lora_cases.PROMPTS, lora_cases.NUMBERS, strict=True):
        own = adapters[number - 1 : number]
        alone.append(lora_cases.logits(lora_cases.hold(stages, own), 1, [prompt], [len(own)]))
    for chunk_tokens in 1, 7, 40:
        found = lora_cases.logits(lora_cases.hold(stages, adapters), chunk_tokens)
        assert torch.equal(found, torch.cat(alone))
    floats = model if quantization == "none" else lora_cases.dequantised(model, quantization)
    wanted = lora_cases.merged_logits(lora_cases.two_adapters(floats)[1])
    assert deviation(found, wanted) < INTEGER_TOLERANCE


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_an_adapter_that_overflows_spoils_only_its_own_requests(family):
    model, (first, second), wanted = lora_cases.case(family)
    broken = {name: LoraWeights(a * 1e30, b * 1e30) for name, (a, b) in second.items()}
    found = lora_cases.logits(lora_cases.hold(tiny.stages_of(model, native), [first, broken]))
    torch.testing.assert_close(found[:45], wanted[:45], atol=1e-4, rtol=0)


@BACKENDS
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_swapping_adapters_reloads_no_weight_and_keeps_nothing_of_the_old(family, backend):
    _, (first, second), wanted = lora_cases.case(family)
    stages = lora_cases.check_family(family, backend)
    for stage, _ in stages:
        stage.weights.names_read.clear()
    swapped = lora_cases.logits(lora_cases.hold(stages, [{}, second, first]), numbers=(3, 1, 2, 3))
    torch.testing.assert_close(swapped, wanted, atol=1e-4, rtol=0)
    assert not any(stage.weights.names_read for stage, _ in stages)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_adapters_that_are_no_longer_held_are_freed(family):
    def backend(meta_model):
        def place_lora(lora):
            placed.append(weakref.ref((packed := place(lora)).layout))
            return packed

        made = native(meta_model)
        place, made.place_lora = made.place_lora, place_lora
        return made

    placed = []
    stages = lora_cases.check_family(family, backend)
    assert placed and all(layout() for layout in placed)
    lora_cases.hold(stages, [])
    assert not any(layout() for layout in placed)


@pytest.mark.parametrize(
    ("family", "count"),
    [("phi3", 4), ("llama4_text", 4), ("deepseek_v3", 2), ("granitemoeshared", 2)],
)
def test_ranks_cut_adapters_as_they_cut_the_base(family, count):
    model, adapters, wanted = lora_cases.case(family)
    weights = tiny.MemoryWeights(model)
    for name in [name for name in weights.tensors if "shared_mlp.input_linear" in name]:
        halves = (name.replace("input_linear", half) for half in ("gate_proj", "up_proj"))
        weights.tensors.update(
            zip(halves, weights.tensors.pop(name).chunk(2), strict=True)
        )  # As GGUF.
    stages = sharded_stages(model, count, plain, weights=weights)
    lora_cases.hold([(own, layers) for ranks, layers in stages for own in ranks.stages], adapters)
    torch.testing.assert_close(lora_cases.logits(stages), wanted, atol=1e-4, rtol=0)


@BACKENDS
@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("llama", "lm_head"),
        ("llama", "model.embed_tokens"),
        ("llama", "model.layers.0.self_attn.qkv_proj"),
        ("gemma4_unified_text", "model.layers.1.self_attn.v_proj"),
        ("mixtral", "model.layers.0.mlp.gate"),
        ("mixtral", "model.layers.0.mlp.experts.1.up_proj"),
        ("llama4_text", "model.layers.1.feed_forward.router"),
        ("qwen3_next", "model.layers.0.linear_attn.conv1d"),
    ],
)
def test_a_target_that_cannot_be_served_is_refused_by_name(backend, family, module):
    stages = tiny.stages_of(lora_cases.case(family)[0], backend, ["0-1"])
    with pytest.raises(CakeError, match=f"changes {module}, but .* merge the adapter"):
        lora_cases.hold(stages, [{module: LoraWeights(torch.ones(2, 64), torch.ones(64, 2))}])


@pytest.mark.parametrize("shapes", [((2, 63), (64, 2)), ((2, 64), (32, 2)), ((2, 64), (64, 3))])
def test_an_adapter_of_another_model_is_refused_by_name(shapes):
    stages = tiny.stages_of(lora_cases.case("llama")[0], native, ["0"])
    name = "model.layers.0.self_attn.q_proj"
    with pytest.raises(CakeError, match=rf"for {name}, which is \[64, 64\]; use an adapter of"):
        lora_cases.hold(stages, [{name: LoraWeights(*map(torch.ones, shapes))}])

"""Each family, saved by transformers and loaded by three workers, equals the unsplit model."""

import copy
import functools
import gc
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.aliases import ALIASES
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.families import FAMILIES, WRAPPERS, canonical_name
from cake_planner.model.memory import workload
from cake_planner.model.shape import model_shape
from cake_runtime.link.messages import Assignment, Hop
from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu.backend import cpu_backend
from cake_runtime.model.cuda.backend import TOLERANCES
from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.experts import is_experts
from cake_runtime.model.matrix import Int4Matrix
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.quantize import to_int8
from cake_runtime.worker.runner import ModelRunner
from tests.runtime import tiny

CPU = torch.device("cpu")
PROMPTS = tiny.random_prompts(70, 5, 33)
MIXTURES = ["deepseek_v3", "gpt_oss", "granitemoe", "mixtral", "qwen3_5_moe_text", "qwen3_moe"]
MIXTURES += ["gemma4_text", "llama4_text", "nemotron_h", "qwen3_next"]
VISION = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("num_heads", "num_attention_heads"), 2),
    **dict.fromkeys(("hidden_size", "intermediate_size", "num_position_embeddings"), 16),
    **dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 16),
    **dict.fromkeys(("position_embedding_size", "mm_embed_dim", "output_proj_dims"), 16),
    "out_hidden_size": 64,
    "deepstack_visual_indexes": [0],
    "num_key_value_heads": 2,
}
MROPE = {"rope_type": "default", "mrope_section": [4, 6, 6]}
LATENT = tiny.BASE | tiny.STOCK_CONFIGS["deepseek_v3"]
UNGROUPED = {key: value for key, value in LATENT.items() if "group" not in key}
INDEXER = {"index_topk": 70, "index_head_dim": 16, "index_n_heads": 2}
ALIAS_CONFIGS = {
    "qwen2_5_vl_text": {"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}},
    "qwen3_vl_text": {"head_dim": 32, "rope_scaling": MROPE | {"mrope_interleaved": True}},
    "qwen3_vl_moe_text": {"head_dim": 32, "rope_scaling": MROPE, "num_experts": 5}
    | {"moe_intermediate_size": 48},
    "kimi_k2": LATENT,
    "glm4_moe_lite": UNGROUPED,
    "deepseek_v32": LATENT | INDEXER,
    "glm_moe_dsa": UNGROUPED
    | INDEXER
    | {"head_dim": 16, "mlp_layer_types": ["dense", "dense", "sparse", "sparse"]},
}
"""As in published configs, transformers' defaults are left out."""
WRAPPED = [*WRAPPERS.items(), ("mistral3", "ministral3"), ("kimi_k25", "kimi_k2")]


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """Freezes existing objects, because each load's garbage collection would scan transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A function that saves a family, and returns its folder and the unsplit model's logits."""

    @functools.cache
    def save(name, **options):
        model, folder = tiny.tiny_model(name), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder, **options)
        return folder, tiny.reference_logits(model, PROMPTS)

    return save


def stages_from(folder, eager=True, quantization="none"):
    stages = []
    for layers in map(LayerRange.parse, ("0", "1-2", "3")):
        runner = ModelRunner(str(folder), None, "cpu")
        load = workload(runner.shape, 70, tiny.STATE_SLOTS, "float32", quantization)
        runner.load(
            Assignment((1, 1), [Hop(layers, "")], load, tiny.BLOCKS, eager), lambda *_: None
        )
        stages.append((runner._stage, layers))
    return stages


def assert_equal(stages, wanted, chunk_tokens=23):
    found = tiny.staged_logits(stages, PROMPTS, chunk_tokens)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_the_served_the_tested_and_the_documented_families_are_one_list():
    page = (Path(__file__).parents[3] / "docs/reference/models.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \|.*\| (?:Fused|Stock|Both) \|", page, re.MULTILINE)
    tested = {config["model_type"] for config in tiny.ALL_CONFIGS.values()}
    assert sorted(FAMILIES) == sorted(tested) == sorted(documented)
    assert set(ALIASES) == set(ALIAS_CONFIGS)
    assert not [name for name in (*ALIASES, *WRAPPERS) if f"`{name}`" not in page]


@pytest.mark.parametrize("eager", [True, False], ids=["plain", "default"])
@pytest.mark.parametrize("name", tiny.ALL_CONFIGS)
def test_three_workers_equal_the_unsplit_model(saved, name, eager):
    folder, wanted = saved(name)
    stages = stages_from(folder, eager)
    assert (type(stages[0][0].backend) is Backend) == eager
    # Chunks of 23 end with a single token. The second pass reuses dirty blocks and state slots.
    assert_equal(stages, wanted, 23)
    assert_equal(stages, wanted, 16)


@pytest.mark.parametrize("name", ["qwen3_5_text", "gpt_oss", "nemotron_h"])
@pytest.mark.parametrize("chunk_tokens", [1, 2, 70])
def test_state_and_sinks_hold_for_any_size_of_chunk(saved, name, chunk_tokens):
    folder, wanted = saved(name)
    assert_equal(stages_from(folder), wanted, chunk_tokens)


@pytest.mark.parametrize(
    ("name", "original", "tensor"),
    [
        ("mixtral", True, "block_sparse_moe.experts.3.w3.weight"),
        ("mixtral", False, "mlp.experts.gate_up_proj"),
        ("qwen3_5_moe_text", True, "mlp.experts.3.up_proj.weight"),
        ("qwen3_5_moe_text", False, "mlp.experts.gate_up_proj"),
        ("minimax_m2", True, "block_sparse_moe.experts.3.w3.weight"),
        ("nemotron_h", True, "backbone.layers.3.mixer.experts.7.up_proj.weight"),
        ("nemotron_h", False, "model.layers.3.mixer.experts.up_proj"),
    ],
)
def test_experts_load_apart_or_stacked(saved, name, original, tensor):
    folder, wanted = saved(name, save_original_format=original)
    assert any(key.endswith(tensor) for key in load_file(folder / "model.safetensors"))
    assert_equal(stages_from(folder), wanted)


def text_settings(family):
    own = ALIAS_CONFIGS[family] if family in ALIASES else tiny.ALL_CONFIGS[family]
    return tiny.BASE | own | {"model_type": family}


def save_with_config(model, folder, config):
    """Saves the weights as transformers does, but with a config that is as sparse as published."""
    model.save_pretrained(folder)
    filled_in = model_shape(read_folder(folder))
    (folder / "config.json").write_text(json.dumps(config))
    assert model_shape(read_folder(folder)) == filled_in


def multimodal(wrapper, family, **changes):
    text = text_settings(family) | changes
    if wrapper == "gemma3":  # transformers does not cap this wrapper's logits.
        text["final_logit_softcapping"] = None
    tied = wrapper.startswith("gemma") or wrapper in ("qwen3_5", "qwen3_vl")
    settings = {"model_type": wrapper, "text_config": text, "tie_word_embeddings": tied}
    settings["vision_config"] = VISION
    config = AutoConfig.for_model(**copy.deepcopy(settings))
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    return tiny.randomised(model), settings


def rewrite_tensors(folder, change):
    tensors = dict(change(load_file(folder / "model.safetensors")))
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize(("wrapper", "family"), WRAPPED)
def test_a_model_with_a_vision_tower_is_served_for_text(tmp_path, wrapper, family):
    model, config = multimodal(wrapper, family)
    if wrapper == "qwen2_5_vl":
        config = config["text_config"] | {"model_type": wrapper}
    save_with_config(model, tmp_path, config)
    assert_equal(stages_from(tmp_path), tiny.reference_logits(model, PROMPTS))
    read = [name for name in read_folder(tmp_path).tensors if canonical_name(name)]
    assert len(read) < len(read_folder(tmp_path).tensors)
    assert not [name for name in read if re.search("vis|proj.*or", name.partition("layers")[0])]


@pytest.mark.parametrize("alias", [name for name in ALIASES if not name.endswith("_text")])
def test_an_alias_equals_its_own_model_in_transformers(tmp_path, alias):
    settings = text_settings(alias)
    # transformers loads Kimi K2 with DeepSeek-V3's classes.
    known = settings | {"model_type": "deepseek_v3"} if alias == "kimi_k2" else settings
    config = AutoConfig.for_model(**copy.deepcopy(known))
    model = tiny.randomised(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    save_with_config(model, tmp_path, settings)
    stages = stages_from(tmp_path)
    assert_equal(stages, tiny.reference_logits(model, PROMPTS))
    if "index_topk" in settings:
        shape, longer = model_shape(read_folder(tmp_path)), tiny.random_prompts(71)
        assert shape.max_context == 70 and "at most 70 tokens" in shape.notes[0]
        error = tiny.staged_logits(stages, longer, 71) - tiny.reference_logits(model, longer)
        assert error[:70].abs().max() < 1e-4 < error[70].abs().max()


@pytest.mark.parametrize("width", [32, 64], ids=["square gate_up", "square down"])
def test_qwen3_vls_experts_load_transposed_as_published(tmp_path, width):
    model, _ = multimodal("qwen3_vl_moe", "qwen3_vl_moe_text", moe_intermediate_size=width)
    model.save_pretrained(tmp_path, save_original_format=False)
    rewrite_tensors(
        tmp_path, lambda old: {k: x.mT if ".experts." in k else x for k, x in old.items()}
    )
    assert_equal(stages_from(tmp_path, False), tiny.reference_logits(model, PROMPTS))


def test_llama4s_experts_load_apart_as_its_quantised_checkpoints_have_them(tmp_path):
    def apart(tensors):
        for name, tensor in tensors.items():
            owner, _, stack = name.rpartition(".")
            if not is_experts(owner):
                yield name, tensor
                continue
            linears = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
            for index, expert in enumerate(tensor):
                names = (f"{owner}.{index}.{linear}.weight" for linear in linears)
                yield from zip(names, expert.T.chunk(len(linears)), strict=True)

    model = tiny.tiny_model("llama4_text", num_experts_per_tok=1)
    model.save_pretrained(tmp_path)
    rewrite_tensors(tmp_path, apart)
    assert_equal(stages_from(tmp_path, False), tiny.reference_logits(model, PROMPTS))


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("ministral", {"model_type": "mistral"}),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "-M*E"}),
        ("granitemoehybrid", {"layer_types": ["mamba", "mamba", "attention", "mamba"]}),
    ],
)
def test_published_configs_describe_the_layers_in_older_ways(tmp_path, name, published):
    model, config = tiny.tiny_model(name), text_settings(name) | published
    save_with_config(model, tmp_path, {k: v for k, v in config.items() if v is not None})
    assert_equal(stages_from(tmp_path), tiny.reference_logits(model, PROMPTS))


@pytest.mark.parametrize("name", ["cohere", "gemma2", "gemma3_text", "smollm3", "starcoder2"])
def test_a_head_that_is_tied_by_default_needs_no_config_entry(tmp_path, name):
    model = tiny.tiny_model(name)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config.pop("tie_word_embeddings")
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_equal(stages_from(tmp_path), tiny.reference_logits(model, PROMPTS))


def test_long_rope_has_its_whole_context(saved):
    shape = ModelRunner(str(saved("phi3")[0]), None, "cpu").shape
    assert (shape.short_context, workload(shape, context=1024).context) == (70, 1024)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deepseek_v3", "mlp.gate.e_score_correction_bias"),
        ("gpt_oss", "self_attn.sinks"),
        ("gpt_oss", "mlp.experts.down_proj_bias"),
        ("mixtral", "block_sparse_moe.experts.2.w2.weight"),
        ("qwen3_5_text", "linear_attn.A_log"),
    ],
)
def test_a_missing_parameter_or_buffer_is_named(saved, tmp_path, name, tensor):
    folder, _ = saved(name)
    tensors = load_file(folder / "model.safetensors")
    kept = {key: value for key, value in tensors.items() if not key.endswith(f".1.{tensor}")}
    save_file(kept, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with pytest.raises(CakeError, match=f"model.layers.1.{tensor}"):
        stages_from(tmp_path)


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_quantised_like_any_matrix(saved, name):
    folder, model = saved(name)[0], tiny.tiny_model(name)
    for path, weight in model.named_parameters():
        kept = r"(gate|router|conv1d|in_proj_(a|b|ba)|kv_b_proj)\.|_bias"
        if weight.ndim > 1 and not re.search(kept, path):
            rows = weight.mT if name in ("gpt_oss", "llama4_text") and weight.ndim == 3 else weight
            codes, scales = to_int8(rows.flatten(0, -2))
            rows.copy_((codes * scales[:, None]).view(rows.shape))
    assert_equal(stages_from(folder, False, "int8"), tiny.reference_logits(model, PROMPTS))
    layer = stages_from(folder, True, "int4")[2][0]._parts["model.layers.3"]
    [experts] = (module for path, module in layer.named_modules() if is_experts(path))
    assert {type(matrix) for pair in experts._experts for matrix in pair} == {Int4Matrix}
    assert not any(".experts." in f".{path}" for path, _ in layer.named_parameters())


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_small_gates_stay_in_16_bits_and_the_planner_counts_them_so(saved, quantization):
    model = tiny.tiny_model("qwen3_5_moe_text")
    backend = Backend(MetaModel(model.config.to_dict()), CPU, torch.bfloat16, quantization)
    layer = backend.load("model.layers.0", tiny.MemoryWeights(model))
    recurrent, mlp = layer.linear_attn.stock, layer.mlp
    for gate in recurrent.in_proj_a, recurrent.in_proj_b, mlp.gate, mlp.shared_expert_gate:
        assert gate.weight.dtype == torch.bfloat16
    shape = ModelRunner(str(saved("qwen3_5_moe_text")[0]), None, "cpu").shape
    assert shape.layer.other_weights == sum(weight.numel() for weight in layer.parameters())


def test_a_stack_of_experts_is_read_one_expert_at_a_time():
    model = tiny.tiny_model("gpt_oss")
    weights, heights = tiny.MemoryWeights(model), set()
    read = weights.read

    def noting(name, *rows):
        tensor = read(name, *rows)
        if "experts" in name:
            heights.add(len(tensor))
        return tensor

    weights.read = noting
    backend = Backend(MetaModel(model.config.to_dict()), CPU, torch.float32, "none")
    backend.load("model.layers.0", weights)
    assert heights == {1}


def test_deepseeks_router_keeps_float32_among_narrow_weights():
    model = tiny.tiny_model("deepseek_v3")
    backend = Backend(MetaModel(model.config.to_dict()), CPU, torch.bfloat16, "none")
    layer = backend.load("model.layers.1", tiny.MemoryWeights(model))
    assert layer.mlp.gate.e_score_correction_bias.dtype == torch.float32
    assert layer.input_layernorm.weight.dtype == torch.bfloat16


@pytest.mark.parametrize("name", tiny.STOCK_CONFIGS)
def test_the_cuda_probe_runs_and_rounding_alone_stays_within_its_tolerances(name):
    meta_model = MetaModel(tiny.tiny_model(name).config.to_dict())
    small = probe_model.shrink(meta_model)
    exact = probe_model.logits(Backend(small, CPU, torch.float32, "none"))
    for dtype in (torch.float16, torch.bfloat16):
        rounded = probe_model.logits(Backend(small, CPU, dtype, "none"))
        assert 0 < probe_model.deviation(rounded, exact) < TOLERANCES[dtype]
    narrow = probe_model.logits(cpu_backend(small, torch.bfloat16, "none"))
    assert 0 < probe_model.deviation(narrow, exact) < TOLERANCES[torch.bfloat16]

"""Each GGUF architecture, as llama.cpp converts it, equals transformers on two workers."""

import gc
import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.gguf.architectures import ARCHITECTURES
from cake_planner.model.memory import workload
from cake_runtime.link.messages import Assignment, Hop
from cake_runtime.worker.runner import ModelRunner
from tests import llama_cpp
from tests.runtime import tiny
from tests.runtime.model import lora_cases
from tests.runtime.model.test_families import multimodal, rewrite_tensors

pytestmark = pytest.mark.external

PROMPTS = tiny.random_prompts(50, 5)
LEVEL = 127 / 1024
"""Q8_0 holds matrices of -LEVEL, 0 and LEVEL exactly, whichever way they are cut into blocks."""
NEWER_KEYS = "_pattern", "yarn_truncate", "recurrent_layers", "freq_base_swa"


class Case(NamedTuple):
    architecture: str
    model: str
    config: dict = {}  # noqa: RUF012
    """What a GGUF file cannot hold is set as in the published models."""
    flags: tuple = ()
    old: bool = False
    """Whether to leave out the keys for which older files rely on llama.cpp's defaults."""
    wrapper: str = ""
    """The multimodal model whose text model this is."""
    published: dict = {}  # noqa: RUF012
    """Settings that the converter knows only as they are published. None removes one."""


NO_WINDOW = {"sliding_window": None}
EVERY_FOURTH = {"layer_types": ["sliding_attention"] * 3 + ["full_attention"]}
GEMMA3 = {
    "query_pre_attn_scalar": 32,
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
GEMMA3_ROPE = tiny.STOCK_CONFIGS["gemma3_text"]["rope_parameters"] | {
    "sliding_attention": {"rope_type": "default", "rope_theta": 10000.0}
}
GPT_OSS = {"swiglu_limit": 7.0, "rope_parameters": tiny.YARN_ROPE | {"truncate": False}}
DEEPSEEK = {
    "qk_nope_head_dim": 32,
    "rope_parameters": tiny.YARN_ROPE | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
QWEN35 = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
"""With three value heads for each of two key heads, their order is not its own inverse."""
MINISTRAL3 = tiny.STOCK_CONFIGS["ministral3"]["rope_parameters"] | {
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
}
LLAMA4 = {"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1}
SCOUT_ROPE = tiny.LLAMA3_ROPE | {"high_freq_factor": 1.0}
HYBRID = {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_n_groups": 2}
DENSE = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
MAMBA_LAYERS = {"layer_types": ["mamba", "mamba", "attention", "mamba"]}
NEMOTRON = {"mamba_head_dim": 16, "time_step_limit": [0.0, float("inf")]}
NEMOTRON_LAYERS = ["linear_attention", "full_attention"]
CASES = {
    "llama": Case("llama", "llama"),
    "llama-tied-biased": Case("llama", "llama-tied-biased", flags=("--fuse-qkv",)),
    "mistral": Case("llama", "mistral", NO_WINDOW),
    "mixtral": Case("llama", "mixtral", NO_WINDOW),
    "llama4": Case("llama4", "llama4_text", LLAMA4),
    "llama4-scout": Case("llama4", "llama4_text", LLAMA4 | {"rope_parameters": SCOUT_ROPE}),
    "mistral3": Case("mistral3", "mistral", NO_WINDOW, wrapper="mistral3"),
    "ministral3": Case("mistral3", "ministral3", NO_WINDOW | {"rope_parameters": MINISTRAL3}),
    "qwen3vl": Case("qwen3vl", "qwen3_vl_text", wrapper="qwen3_vl"),
    "qwen3vlmoe": Case(
        "qwen3vlmoe", "qwen3_vl_moe_text", {"moe_intermediate_size": 32}, wrapper="qwen3_vl_moe"
    ),
    "qwen3next": Case("qwen3next", "qwen3_next", QWEN35, ("--no-mtp",)),
    "gemma4": Case("gemma4", "gemma4_text"),
    "gemma4-dense": Case(
        "gemma4", "gemma4_unified_text", published={"architectures": ["Gemma4ForCausalLM"]}
    ),
    "granitehybrid": Case("granitehybrid", "granitemoehybrid", HYBRID, published=MAMBA_LAYERS),
    "granitehybrid-dense": Case(
        "granitehybrid", "granitemoehybrid", HYBRID | DENSE, published=MAMBA_LAYERS
    ),
    "granite4-micro": Case(
        "granite",
        "granitemoehybrid",
        HYBRID | DENSE | {"layer_types": ["full_attention"] * 4, "position_embedding_type": "rope"},
        published={"layer_types": ["attention"] * 4},
    ),
    "nemotron_h": Case(
        "nemotron_h",
        "nemotron_h",
        NEMOTRON | {"layers_block_type": ["mlp", *NEMOTRON_LAYERS, "mlp"]},
        # With a known model_type, the converter would get transformers' default of experts.
        published={
            "model_type": "remote",
            "num_experts_per_tok": None,
            "hybrid_override_pattern": "-M*-",
        },
    ),
    "nemotron_h_moe": Case(
        "nemotron_h_moe",
        "nemotron_h",
        NEMOTRON | {"layers_block_type": ["moe", *NEMOTRON_LAYERS, "moe"]},
    ),
    "glm4moe": Case("glm4moe", "glm4_moe"),
    "minimax-m2": Case("minimax-m2", "minimax_m2"),
    "qwen2": Case("qwen2", "qwen2", {"use_sliding_window": False}),
    "qwen3": Case("qwen3", "qwen3"),
    "qwen3moe": Case("qwen3moe", "qwen3_moe", {"mlp_only_layers": []}),
    "qwen35": Case("qwen35", "qwen3_5_text", QWEN35, ("--no-mtp",)),
    "qwen35moe": Case(
        "qwen35moe",
        "qwen3_5_moe_text",
        QWEN35 | {"layer_types": ["linear_attention"] * 3 + ["full_attention"]},
        ("--no-mtp", "--fuse-gate-up-exps"),
        old=True,
    ),
    "phi3": Case("phi3", "phi3"),
    "gemma2": Case("gemma2", "gemma2", {"query_pre_attn_scalar": 32}),
    "gemma3": Case("gemma3", "gemma3_text", GEMMA3),
    "gemma3-old": Case(
        "gemma3", "gemma3_text", GEMMA3 | {"rope_parameters": GEMMA3_ROPE}, old=True
    ),
    "olmo2": Case("olmo2", "olmo2"),
    "olmo3": Case("olmo2", "olmo3"),
    "exaone4": Case("exaone4", "exaone4"),
    "exaone4-old": Case("exaone4", "exaone4", EVERY_FOURTH, old=True),
    "granite": Case("granite", "granite"),
    "granitemoe": Case("granitemoe", "granitemoe"),
    "command-r": Case("command-r", "cohere"),
    "smollm3": Case("smollm3", "smollm3", {"use_sliding_window": False}),
    "smollm3-old": Case(
        "smollm3", "smollm3", {"use_sliding_window": False, "no_rope_layer_interval": 4}, old=True
    ),
    "glm4": Case("glm4", "glm4"),
    "starcoder2": Case("starcoder2", "starcoder2", {"sliding_window": 4096}),
    "gpt-oss": Case("gpt-oss", "gpt_oss", GPT_OSS, old=True),
    "deepseek2": Case("deepseek2", "deepseek_v3", DEEPSEEK),
}
FILES = [(name, "q8_0") for name in CASES]
FILES += [(name, "f16") for name in ("llama", "qwen35moe", "granitemoe", "gpt-oss", "deepseek2")]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder of all files, and each case's logits in transformers."""
    root, logits, jobs = tmp_path_factory.mktemp("gguf"), {}, []
    for name, case in CASES.items():
        if case.wrapper:
            model, _ = multimodal(case.wrapper, case.model, **case.config)
        else:
            model = tiny.tiny_model(case.model, **case.config)
        _in_three_levels(model).save_pretrained(root / name)
        if case.wrapper == "qwen3_vl_moe":  # Its experts are published transposed.
            model.save_pretrained(root / name, save_original_format=False)
            rewrite_tensors(root / name, _with_transposed_experts)
        config = json.loads((file := root / name / "config.json").read_text()) | case.published
        removed = {key for key, value in case.published.items() if value is None}
        file.write_text(json.dumps({k: v for k, v in config.items() if k not in removed}))
        # Gemma 3's converter cuts the embedding to the size of this vocabulary.
        vocabulary = {"model": {"vocab": [""] * tiny.BASE["vocab_size"]}, "added_tokens": []}
        (root / name / "tokenizer.json").write_text(json.dumps(vocabulary))
        logits[name] = tiny.reference_logits(model, PROMPTS)
        for kind in (kind for each, kind in FILES if each == name):
            file, flags = root / f"{name}-{kind}.gguf", (f"--outtype={kind}", *case.flags)
            jobs.append(llama_cpp.job(root / name, file, *flags, without=NEWER_KEYS * case.old))
    llama_cpp.convert(*jobs)
    gc.freeze()  # Each load's garbage collection would otherwise scan transformers.
    yield root, logits
    gc.unfreeze()


def _in_three_levels(model):
    for path, tensor in model.named_parameters():
        if tensor.dim() > 1 and "norm" not in path:
            tensor.copy_((tensor / LEVEL).round().clamp(-1, 1) * LEVEL)
    return model


def _with_transposed_experts(tensors):
    return {name: x.mT if ".experts." in name else x for name, x in tensors.items()}


def stages_of(file, eager):
    stages, last = [], read_folder(file).config["num_hidden_layers"] - 1
    for layers in LayerRange(0, 1), LayerRange(2, last):
        runner = ModelRunner(str(file), None, "cpu")
        load = workload(runner.shape, 70, tiny.STATE_SLOTS, "float32")
        assignment = Assignment((1, 1), [Hop(layers, "")], load, tiny.BLOCKS, eager)
        runner.load(assignment, lambda *_: None)
        stages.append((runner._stage, layers))
    return stages


def logits_of(file, eager):
    return tiny.staged_logits(stages_of(file, eager), PROMPTS, 23)


def test_the_served_the_tested_and_the_documented_architectures_are_one_list():
    page = (Path(__file__).parents[3] / "docs/reference/gguf.md").read_text()
    section = page.partition("## Architectures")[2].partition("\n## ")[0]
    documented = re.findall(r"^\| `([\w-]+)` \|", section, re.MULTILINE)
    tested = {case.architecture for case in CASES.values()}
    assert sorted(ARCHITECTURES) == sorted(tested) == sorted(documented)


@pytest.mark.parametrize(("name", "kind"), FILES)
def test_two_workers_equal_the_unsplit_model(converted, name, kind):
    root, logits = converted
    checkpoint = read_folder(file := root / f"{name}-{kind}.gguf")
    assert checkpoint.config["quantization_config"]["architecture"] == CASES[name].architecture
    assert kind.upper() in {tensor.dtype for tensor in checkpoint.tensors.values()}
    torch.testing.assert_close(logits_of(file, kind == "f16"), logits[name], atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "phi3", "qwen35", "granitehybrid", "deepseek2"])
def test_adapters_fit_matrices_that_the_converter_reorders_or_splits(converted, name):
    model = _in_three_levels(tiny.tiny_model(CASES[name].model, **CASES[name].config))
    lora_cases.check_stages(stages_of(converted[0] / f"{name}-q8_0.gguf", eager=False), model)


WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 3, "head_dim": 64}
WIDE_EXPERTS = WIDE | {"moe_intermediate_size": 256}
QUANTISED = {
    "llama": ("Q4_K_M", WIDE, {"Q4_K", "Q6_K"}),
    "qwen3moe": ("IQ4_XS", WIDE_EXPERTS, {"IQ4_XS"}),
    "qwen3next": ("Q5_K_M", WIDE_EXPERTS | {"num_hidden_layers": 4}, {"Q5_K"}),
    "gpt-oss": ("MXFP4_MOE", WIDE | {"num_hidden_layers": 4}, {"MXFP4", "Q8_0"}),
}


@pytest.mark.parametrize("name", QUANTISED)
def test_a_file_from_llama_quantize_equals_its_own_weights_in_floats(tmp_path, name):
    """The test above holds files of floats to transformers."""
    (kind, sizes, types), case = QUANTISED[name], CASES[name]
    tiny.tiny_model(case.model, **case.config | sizes).save_pretrained(tmp_path / name)
    original, quantised, floats = (tmp_path / f"{stem}.gguf" for stem in "abc")
    llama_cpp.convert(llama_cpp.job(tmp_path / name, original, "--outtype=f32", *case.flags))
    llama_cpp.run("llama-quantize", original, quantised, kind, 1)
    llama_cpp.run("llama-quantize", "--allow-requantize", quantised, floats, "F32", 1)
    assert types <= {tensor.dtype for tensor in read_folder(quantised).tensors.values()}
    assert {tensor.dtype for tensor in read_folder(floats).tensors.values()} == {"F32"}
    wanted = logits_of(floats, eager=True)
    torch.testing.assert_close(logits_of(quantised, eager=False), wanted, atol=2e-3, rtol=0)

"""Plants faults in the kernels. The self-test finds each one, even at its widest tolerance."""

import dataclasses

import pytest
import torch

from benchmarks.gpu import GEMMA_3_27B
from cake_runtime.model import attention as plain
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.kernels import activation, attention, matmul, norm, rope, routing
from cake_runtime.model.cuda.selftest import kernel_checks, probe_model
from cake_runtime.model.cuda.selftest.failures import KERNEL_TOLERANCES
from cake_runtime.model.kv_cache import LayerKVCache
from cake_runtime.model.meta_model import MetaModel
from tests.runtime import tiny

CPU = torch.device("cpu")
LENIENT = KERNEL_TOLERANCES[torch.bfloat16]


def decodes(step):
    return all(len(chunk.tokens) <= attention.SHORT_CHUNK for chunk in step.chunks)


def sees_at_most(keys):
    return lambda step, window, **_: {"window": min(window or keys, keys)} if decodes(step) else {}


ATTENTION_FAULTS = {
    "no window": lambda **_: {"window": None},
    "a window one too long": lambda window, **_: {"window": window and window + 1},
    "a scale 3% off": lambda scale, **_: {"scale": 1.03 * scale},
    "decoding sees 72 keys": sees_at_most(72),
    "decoding sees 2,048 keys": sees_at_most(2048),
    "no soft cap": lambda **_: {"cap": None},
    "no sinks": lambda **_: {"sinks": None},
    "another head's sink": lambda sinks, **_: {"sinks": sinks.roll(1)},
}


def accepted(path, config, dtype, tolerance, kind="none"):
    found = kernel_checks.comparisons(path, MetaModel(config), CPU, dtype, kind)
    return all(probe_model.deviation(ours, exact) <= tolerance for _, ours, exact in found)


def plant_in_attention(monkeypatch, fault):
    """Replaces the kernel with rounded plain torch, because the interpreter's bfloat16 is wrong."""

    def attend(query, key, value, cache, *rest):
        given = dict(zip(("step", "scale", "window", "cap", "sinks"), rest, strict=True))
        monkeypatch.setattr(LayerKVCache, "check_window", lambda *_: None)  # Only numbers decide.
        return plain.attend(query.float(), key, value, cache, **given | fault(**given)).to(query)

    monkeypatch.setattr(attention, "attend", attend)


def config_of(name):
    return tiny.tiny_model(name).config.to_dict()


@pytest.mark.parametrize("fault", ATTENTION_FAULTS)
def test_wrong_attention_is_found(fault, monkeypatch):
    family = "gemma2" if "cap" in fault else "gpt_oss" if "sink" in fault else None
    config = config_of(family) if family else GEMMA_3_27B | {"num_hidden_layers": 6}
    plant_in_attention(monkeypatch, ATTENTION_FAULTS[fault])
    assert not accepted(FastPath.ATTENTION, config, torch.bfloat16, LENIENT)
    plant_in_attention(monkeypatch, lambda **_: {})
    assert accepted(FastPath.ATTENTION, config, torch.bfloat16, LENIENT / 4)


def changing(index, change):
    def plant(correct):
        def wrong(*given, **options):
            return correct(*given[:index], change(given[index]), *given[index + 1 :], **options)

        return wrong

    return plant


def replacing(index, **fields):
    return changing(index, lambda old: dataclasses.replace(old, **fields))


KERNELS = {
    "multiply": (matmul, FastPath.PRODUCTS),
    "group_by_expert": (routing, FastPath.EXPERTS),
    "top_k": (routing, FastPath.FUSED),
    "rotate_and_store": (rope, FastPath.FUSED),
    "activate": (activation, FastPath.FUSED),
    "add_and_norm": (norm, FastPath.FUSED),
}
FAULTS = {
    "no bias": ("llama", "multiply", changing(0, lambda packed: packed._replace(bias=None))),
    "a lost column": ("llama", "multiply", changing(1, lambda x: x * (torch.arange(64) < 63))),
    "the next expert": ("mixtral", "group_by_expert", changing(0, lambda chosen: (chosen + 1) % 4)),
    "shares not renormalised": ("mixtral", "top_k", changing(2, lambda _: False)),
    "positions wrap at 2,048": ("llama", "rotate_and_store", changing(3, lambda at: at % 2048)),
    "halves for pairs": ("glm4", "rotate_and_store", replacing(2, interleaved=False)),
    "no clamp": ("gpt_oss", "activate", replacing(1, limit=None)),
    "no centring": ("cohere", "add_and_norm", replacing(4, centered=False)),
    "no residual scale": ("granite", "add_and_norm", changing(3, lambda _: 1)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_any_other_wrong_kernel_is_found(fault, monkeypatch):
    family, name, plant = FAULTS[fault]
    module, path = KERNELS[name]
    monkeypatch.setattr(kernel_checks, "MATMUL_ROWS", (1,))
    monkeypatch.setattr(kernel_checks, "EXPERT_ROWS", 2)
    monkeypatch.setattr(kernel_checks, "EXPERT_SHAPE", (32, 32))
    assert accepted(path, config_of(family), torch.float16, KERNEL_TOLERANCES[torch.float16])
    monkeypatch.setattr(module, name, plant(getattr(module, name)))
    assert not accepted(path, config_of(family), torch.float16, LENIENT)


@pytest.mark.parametrize("path", [FastPath.PRODUCTS, FastPath.EXPERTS])
def test_each_layout_of_the_checkpoint_is_checked(path, monkeypatch):
    monkeypatch.setattr(kernel_checks, "MATMUL_ROWS", (2,))
    monkeypatch.setattr(kernel_checks, "EXPERT_ROWS", 1)
    monkeypatch.setattr(kernel_checks, "EXPERT_SHAPE", (32, 32))
    monkeypatch.setattr(kernel_checks, "_FEATURES", 8)
    layouts = {"q_proj": "int4_k", "v_proj": "int6_k", "mlp.experts.down_proj": "nvfp4"}
    meta_model, correct = MetaModel(config_of("mixtral"), layouts), matmul.multiply

    def worst():
        found = kernel_checks.comparisons(path, meta_model, CPU, torch.float32, "none")
        return max(probe_model.deviation(ours, exact) for _, ours, exact in found)

    def with_wrong_outer_scales(packed):
        wrong = packed.kind == ("int6_k" if path == FastPath.PRODUCTS else "nvfp4")
        return packed._replace(outer=packed.outer.roll(1)) if wrong else packed

    assert worst() < KERNEL_TOLERANCES[torch.float32]
    monkeypatch.setattr(matmul, "multiply", changing(0, with_wrong_outer_scales)(correct))
    assert worst() > LENIENT


def test_a_sink_that_takes_nearly_all_of_the_softmax_passes_the_self_test(monkeypatch):
    monkeypatch.setattr(kernel_checks, "BATCHES", {"decoding": ((17, 22), (0, 1))})
    config = config_of("gpt_oss") | {"num_attention_heads": 64, "sliding_window": None}
    assert accepted(FastPath.ATTENTION, config, torch.float16, KERNEL_TOLERANCES[torch.float16])

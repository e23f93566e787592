"""Compares a published, trained mixture of experts on the CPU backend with transformers."""

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_runtime.link.messages import Assignment, Hop
from cake_runtime.model.cpu.backend import NativeBackend
from cake_runtime.worker.runner import ModelRunner
from tests.runtime import tiny
from tests.runtime.model.cpu.logits import deviation
from tests.runtime.model.cpu.logits import quick_collections as quick_collections

MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REPLY_TOKENS = 12


@pytest.fixture(scope="module")
def folder():
    return snapshot_download(MIXTURE, allow_patterns=["*.json", "model.safetensors"])


@pytest.fixture(scope="module")
def reference(folder):
    """Returns a prompt followed by transformers' greedy reply, and the reply's logits."""
    prompt = AutoTokenizer.from_pretrained(folder)("The three largest cities of France are")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reply, logits = tiny.greedy(model, prompt.input_ids, REPLY_TOKENS)
    return prompt.input_ids + reply, logits


def stages_of(folder, dtype, quantization):
    stages = []
    for layers in map(LayerRange.parse, ("0-4", "5-16", "17-23")):
        runner = ModelRunner(folder, None, "cpu")
        load = workload(runner.shape, 64, 1, dtype, quantization)
        runner.load(
            Assignment((1, 1), [Hop(layers, "")], load, tiny.BLOCKS, False), lambda *_: None
        )
        backend = runner._stage.backend
        assert isinstance(backend, NativeBackend) and not backend.lost_paths
        stages.append((runner._stage, layers))
    return stages


def test_three_stages_give_transformers_text_in_float32(folder, reference):
    tokens, wanted = reference
    stages = stages_of(folder, "float32", "none")
    found = tiny.staged_logits(stages, [tokens[:-1]], 8)[-REPLY_TOKENS:]
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)
    assert found.argmax(1).tolist() == tokens[-REPLY_TOKENS:]


def test_int8_stays_near_and_chunking_changes_no_bit(folder, reference):
    tokens, wanted = reference
    stages = stages_of(folder, "bfloat16", "int8")
    whole, stepwise = (tiny.staged_logits(stages, [tokens[:-1]], chunk) for chunk in (64, 1))
    assert torch.equal(whole, stepwise)
    assert deviation(whole[-REPLY_TOKENS:], wanted) < 0.05

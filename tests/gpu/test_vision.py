"""Images on a GPU: the tower, and the CUDA step with features, M-RoPE and bidirectional tokens."""

import pytest
import torch

from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda.backend import TOLERANCES, cuda_backend
from cake_runtime.model.cuda.selftest import probe_model
from tests.runtime.model.vision import cases
from tests.runtime.tiny_vision import FAMILIES, save_vision_model


@pytest.mark.parametrize("make_backend", [Backend, cuda_backend])
@pytest.mark.parametrize("family", FAMILIES)
def test_three_stages_equal_transformers(family, make_backend, device, tmp_path):
    """Runs in float32, so that no router picks another expert. Chunks of 1 replay graphs."""
    model = save_vision_model(family, tmp_path, **cases.five_layers(family))
    prompts = cases.prompts_of(family)
    stages = cases.stages_of(tmp_path, lambda m: make_backend(m, device, torch.float32, "none"))
    assert [stage.backend.lost_paths for stage, _ in stages] == [{}] * 3
    wanted = cases.reference_logits(model, prompts)
    for chunk_tokens in 1, 11, 100:
        found = cases.staged_logits(stages, prompts, chunk_tokens)
        assert probe_model.deviation(found, wanted) < 2 * TOLERANCES[torch.float32]


@pytest.mark.parametrize("family", ["gemma3", "gemma4_unified", "mistral3", "qwen3_vl", "smolvlm"])
def test_narrow_stages_equal_plain_ones(family, device, dtype, tmp_path):
    save_vision_model(family, tmp_path, **cases.five_layers(family))
    prompts = cases.prompts_of(family)
    plain = cases.stages_of(tmp_path, lambda m: Backend(m, device, dtype, "none"))
    fast = cases.stages_of(tmp_path, lambda m: cuda_backend(m, device, dtype, "none"))
    found, wanted = (cases.staged_logits(stages, prompts, 11) for stages in (fast, plain))
    assert probe_model.deviation(found, wanted) < 2 * TOLERANCES[dtype]

import pytest
import torch

from cake_runtime.model.cuda.fast_paths import FastPath
from tests.runtime.model.cuda.test_decoder import FUSED, fast
from tests.runtime.model.vision import cases
from tests.runtime.tiny_vision import save_vision_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows cause these.


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4_unified"])
def test_a_prompt_with_an_image_equals_transformers(family, tmp_path, replays):
    """Qwen has M-RoPE and features for later layers, and Gemma has bidirectional tokens."""
    model = save_vision_model(family, tmp_path, **cases.five_layers(family))
    prompts = [cases.prompt_of(family, 1, (2, 3, 0), 2)]
    stages = cases.stages_of(tmp_path, fast({*FUSED, FastPath.GRAPHS}), ["0-4"])
    found = cases.staged_logits(stages, prompts, 8)
    torch.testing.assert_close(found, cases.reference_logits(model, prompts), atol=1e-4, rtol=0)
    assert len(replays) == 1

import pytest
import torch

from cake_runtime.model.cuda.fast_paths import LORA, FastPath
from cake_runtime.model.cuda.kernels import lora
from tests.runtime import tiny
from tests.runtime.model import lora_cases
from tests.runtime.model.cuda.test_decoder import FUSED, fast, small_model

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows cause these.


def served(paths):
    """The last token of the first prompt is a batch of its own, which a graph pads."""
    model, cases = small_model("qwen2"), (tiny.random_prompts(4, 2, 3), (1, 0, 2))
    adapters, models = lora_cases.two_adapters(model)
    stages = lora_cases.hold(tiny.stages_of(model, fast(paths), ("0-1",)), adapters)
    found, wanted = lora_cases.logits(stages, 3, *cases), lora_cases.merged_logits(models, *cases)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)
    return stages[0][0].backend


@pytest.mark.parametrize("paths", [FUSED, {FastPath.ATTENTION}], ids=["fused", "stock"])
def test_two_adapters_and_the_base_equal_the_merged_models(paths, replays):
    backend = served({*paths, FastPath.GRAPHS})
    assert (backend.add_lora, backend.lost_paths, len(replays)) == (lora.add_lora, {}, 1)


def test_a_wrong_kernel_gives_way_to_plain_torch_which_no_graph_can_capture(monkeypatch, replays):
    monkeypatch.setattr(lora, "add_lora", lambda *_: None)
    assert "differs from plain torch" in served({*FUSED, FastPath.GRAPHS}).lost_paths[LORA]
    assert not replays

"""The C step with images. tests/runtime/model/vision compares it with transformers."""

from dataclasses import replace

import pytest
import torch

from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk
from cake_runtime.model.cpu.backend import cpu_backend
from cake_runtime.model.forward_batch import ForwardBatch, ImageFeatures
from tests.runtime import tiny
from tests.runtime.model.cpu.logits import quick_collections as quick_collections
from tests.runtime.model.vision import cases
from tests.runtime.tiny_vision import save_vision_model


def narrow(meta_model):
    return cpu_backend(meta_model, torch.bfloat16, "none")


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_images_change_no_bit_of_the_text_beside_them(tmp_path, family):
    save_vision_model(family, tmp_path, **cases.five_layers(family))
    stages, (text, pictured, *_) = cases.stages_of(tmp_path, narrow), cases.prompts_of(family)
    together = cases.staged_logits(stages, [text, pictured], 11)
    apart = cases.staged_logits(stages, [text], 1), cases.staged_logits(stages, [pictured], 99)
    assert torch.equal(together, torch.cat(apart))


def test_deep_features_go_by_a_layers_index_in_the_model_and_not_in_its_segment():
    model, chunk = tiny.tiny_model("qwen3"), Chunk(tiny.random_prompts(9)[0], 0, [0], samples=9)
    images = ImageFeatures(torch.tensor([2, 3, 7]), torch.randn(3, 3, 64))
    batch = replace(ForwardBatch.of([chunk], torch.device("cpu")), image_features=images)
    [(whole, _)], halves = (tiny.stages_of(model, narrow, s) for s in (["0-3"], ["0-1", "2-3"]))
    hidden = None
    for stage, layers in halves:
        hidden = stage.forward_batch(layers, batch, hidden)
    assert torch.equal(hidden, whole.forward_batch(LayerRange(0, 3), batch, None))
    assert not torch.equal(hidden, whole.forward(LayerRange(0, 3), [chunk], None))

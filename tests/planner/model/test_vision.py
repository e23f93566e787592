"""The vision tower's part and sizes."""

import math
from dataclasses import replace

import pytest

from cake_planner.model.checkpoint import Checkpoint, TensorInfo
from cake_planner.model.vision import rope_sections, tower_tensors, vision_shape, why_no_vision

CONFIG = {"model_type": "qwen3_vl", "text_config": {}, "vision_config": {"depth": 27}}
PROJECTION = "model.visual.merger.linear_fc2.weight"


def checkpoint(tensor=None, **config):
    def floats(*shape):
        return TensorInfo(file="a", dtype="BF16", shape=shape, start=0, end=2 * math.prod(shape))

    tensors = {
        "model.language_model.norm.weight": floats(4096),
        "model.visual.pos_embed.weight": floats(10, 8),
        PROJECTION: replace(floats(5, 4), **tensor or {}),
    }
    return Checkpoint(CONFIG | config, tensors, "")


def test_the_tower_is_sized_from_its_tensors_and_config():
    shape = vision_shape(checkpoint())
    assert (shape.weights, shape.layers, why_no_vision(checkpoint())) == (100, 4, "")
    assert "vision.visual.merger.linear_fc2.weight" in tower_tensors(checkpoint())
    assert vision_shape(checkpoint(model_type="qwen3_5")).layers == 1
    narrow = vision_shape(checkpoint(vision_config={"intermediate_size": 16}))
    assert narrow.activations < shape.activations


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (replace(checkpoint(), tensors={}), "lacks its vision tower's tensors"),
        (checkpoint({"file": ""}), "cake split"),
        (checkpoint({"dtype": "I8"}), "quantised"),
        (checkpoint(model_type="llama4"), "'llama4' is not served"),
        (checkpoint(vision_config={"patch_size": 0}), "malformed"),
        (checkpoint(vision_config={"patch_size": 60000}), "malformed"),
        (checkpoint(vision_config="siglip"), "malformed"),
        (checkpoint(model_type="gemma3", vision_config={"image_size": 9000}), "patches"),
        (checkpoint(model_type="gemma3", vision_config={"image_size": 2}), "patches"),
    ],
)
def test_a_tower_that_is_not_served_has_a_cause(model, words):
    assert vision_shape(model) is None
    assert words in why_no_vision(model)


def test_a_text_model_needs_no_cause():
    model = Checkpoint({"model_type": "llama"}, {}, "")
    assert (vision_shape(model), why_no_vision(model), rope_sections(model.config)) == (
        None,
        "",
        (),
    )


def test_rope_sections_come_from_either_form_of_config_or_the_default():
    for key in "rope_scaling", "rope_parameters":
        text = {key: {"mrope_section": [3, 2, 1]}}
        assert rope_sections(CONFIG | {"text_config": text}) == (3, 2, 1)
    assert rope_sections(CONFIG) == (24, 20, 20)

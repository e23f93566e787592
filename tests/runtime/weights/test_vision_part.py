"""The vision tower is a part like any other, but only for a stage that takes images."""

import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.vision import VISION
from cake_runtime.weights.served_identity import ServedIdentity
from cake_runtime.weights.source import CheckpointWeights
from tests.runtime.tiny_vision import save_vision_model

LAYER = "model.layers.0"


@pytest.fixture
def copy_with(tmp_path):
    """Makes a copy of the model whose tower's tensors are changed, or dropped for None."""
    save_vision_model("qwen3_vl", tmp_path / "model")

    def copy(change):
        folder = shutil.copytree(tmp_path / "model", tmp_path / str(len([*tmp_path.iterdir()])))
        tensors = load_file(folder / "model.safetensors")
        tensors = {name: change(x) if "visual" in name else x for name, x in tensors.items()}
        save_file({n: x for n, x in tensors.items() if x is not None}, folder / "model.safetensors")
        return str(folder), read_folder(folder)

    return copy


def test_another_tower_is_refused_only_where_it_is_needed(copy_with):
    served = ServedIdentity(*copy_with(lambda x: x))
    weights = CheckpointWeights(*copy_with(lambda x: x + 1))
    weights.fetch([LAYER])
    assert VISION not in weights.identity
    weights.verify([LAYER], served.digests)
    weights.fetch([VISION])
    with pytest.raises(CakeError, match=r"differs .* in vision"):
        weights.verify([LAYER, VISION], served.digests)


def test_a_reply_cannot_resume_on_another_tower(copy_with):
    one, same, other = (ServedIdentity(*copy_with(lambda x, n=n: x + n)) for n in (0, 0, 1))
    assert one.fingerprint == same.fingerprint != other.fingerprint


def test_a_copy_without_the_tower_says_so(copy_with):
    with pytest.raises(CakeError, match="lacks the vision tower"):
        CheckpointWeights(*copy_with(lambda _: None)).fetch([VISION])


def test_other_settings_of_the_tower_are_refused_only_where_it_is_needed(copy_with):
    folder, checkpoint = copy_with(lambda x: x)
    tower = checkpoint.config["vision_config"] | {"hidden_act": "relu"}
    other = replace(checkpoint, config=checkpoint.config | {"vision_config": tower})
    served, weights = ServedIdentity(folder, checkpoint), CheckpointWeights(folder, other)
    assert ServedIdentity(folder, other).fingerprint != served.fingerprint
    weights.fetch([LAYER, VISION])
    weights.verify([LAYER], served.digests)
    with pytest.raises(CakeError, match="in the vision tower's settings"):
        weights.verify([LAYER, VISION], served.digests)

"""Stages with a vision tower, against transformers' whole model."""

import json
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import numpy
import pytest
import torch
from safetensors.numpy import load, save
from safetensors.torch import load_file, save_file

from cake_planner.model.checkpoint import read_folder
from cake_planner.model.vision import VISION, vision_shape
from cake_runtime.batch import Chunk, ChunkFailed
from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu.backend import cpu_backend
from cake_runtime.model.vision.tower import Tower
from tests.runtime import tiny
from tests.runtime.model.vision import cases
from tests.runtime.tiny_vision import FAMILIES, save_vision_model

CPU = torch.device("cpu")


def plain(meta_model):
    return Backend(meta_model, CPU, torch.float32, "none")


def kernels(meta_model, dtype=torch.float32):
    backend = cpu_backend(meta_model, dtype, "none")
    assert not backend.lost_paths
    return backend


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return save_vision_model(family, folder, **cases.five_layers(family)), folder

    return save


@pytest.fixture(scope="module")
def first_stage(saved):
    return cache(lambda family: cases.stages_of(saved(family)[1], plain, ["0-2"])[0])


@pytest.fixture
def encoded(monkeypatch):
    """How many images each call of the tower has had."""
    calls, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda s, x: calls.append(len(x)) or encode(s, x))
    return calls


@pytest.mark.parametrize("backend", [plain, kernels])
@pytest.mark.parametrize("family", FAMILIES)
def test_three_stages_equal_transformers(saved, family, backend):
    (model, folder), prompts = saved(family), cases.prompts_of(family)
    stages, wanted = cases.stages_of(folder, backend), cases.reference_logits(model, prompts)
    for chunk_tokens in 11, 100:
        found = cases.staged_logits(stages, prompts, chunk_tokens)
        torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


@pytest.mark.parametrize("family", ["gemma4", "qwen3_vl", "smolvlm"])
def test_a_cpu_computes_in_float32_from_narrow_weights(tmp_path, family):
    model = save_vision_model(family, tmp_path, **cases.five_layers(family))
    for tensor in model.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    model.save_pretrained(tmp_path)
    towers = []
    for backend in plain, lambda meta_model: kernels(meta_model, torch.bfloat16):
        ((stage, _),) = cases.stages_of(tmp_path, backend, ["0-2"])
        towers.append(stage._parts[VISION])
    chunks = [*cases.prompt_of(family, (2, 3, 0)).chunks(99, [0], 0)]
    wanted, found = (tower.features(chunks).features for tower in towers)
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)
    modules = towers[1]._tower._model.modules()
    assert {m._narrow.dtype for m in modules if hasattr(m, "_narrow")} == {torch.bfloat16}


def test_tiles_are_encoded_together_and_once(saved, encoded):
    stages = cases.stages_of(saved("smolvlm")[1], plain)
    prompt = cases.prompt_of("smolvlm", *((0, 0, seed) for seed in range(4)))
    for _ in range(2):
        cases.staged_logits(stages, [prompt], 26)
    assert encoded == [3, 1]


def test_the_tower_comes_and_goes_without_a_reload_of_the_layers(saved):
    ((stage, layers),) = cases.stages_of(saved("gemma3")[1], plain, ["0-2"])
    layer = stage._parts["model.layers.0"]
    for stage.takes_images in False, True:
        stage.hold([layers], tiny.BLOCKS, slots=tiny.STATE_SLOTS)
        assert (VISION in stage._parts) == stage.takes_images
        assert stage._parts["model.layers.0"] is layer


def rewrite(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors")


def assert_served(folder, model, family):
    prompts = [cases.prompt_of(family, 2, (2, 2, 0), 3)]
    found = cases.staged_logits(cases.stages_of(folder, plain, ["0-3"]), prompts, 99)
    torch.testing.assert_close(found, cases.reference_logits(model, prompts), atol=2e-4, rtol=0)


def test_gemma_3_is_served_under_its_published_names(tmp_path):
    model, old = save_vision_model("gemma3", tmp_path), "vision_tower.vision_model."
    rewrite(tmp_path, lambda all: {n.replace("vision_tower.", old): x for n, x in all.items()})
    assert_served(tmp_path, model, "gemma3")


def test_a_tower_in_fp8_is_expanded(tmp_path):
    model = save_vision_model("qwen3_vl", tmp_path)
    floats, name = vision_shape(read_folder(tmp_path)), "model.visual.blocks.0.attn.qkv.weight"
    codes = (4 * model.get_parameter(name)).to(torch.float8_e4m3fn)
    model.get_parameter(name).copy_(codes.float() / 4)
    rewrite(tmp_path, lambda all: all | {name: codes, f"{name}_scale_inv": torch.tensor([[0.25]])})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert vision_shape(read_folder(tmp_path)).weights == floats.weights + 1
    assert_served(tmp_path, model, "qwen3_vl")


def assert_serves_only_text(folder, words):
    ((stage, layers),), text = cases.stages_of(folder, plain, ["0"]), Chunk([9], 0, [0])
    image = cases.prompt_of("smolvlm", (0, 0, 0)).chunks(99, [1, 2], 1)
    with pytest.raises(ChunkFailed, match=words) as failure:
        stage.forward(layers, [text, *image], None)
    assert failure.value.index == 1
    assert stage.forward(layers, [text], None).isfinite().all()


def test_a_tower_that_cannot_be_built_leaves_the_text_served(tmp_path):
    save_vision_model("smolvlm", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "unknown"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_serves_only_text(tmp_path, "cannot build .*unknown")


def test_a_tower_that_lacks_a_tensor_leaves_the_text_served(tmp_path):
    save_vision_model("smolvlm", tmp_path)
    rewrite(tmp_path, lambda all: {n: x for n, x in all.items() if "connector" not in n})
    assert_serves_only_text(tmp_path, r"connector.modality_projection.proj.weight .* lacks it")


def moved(position):
    def change(positions):
        positions[0, 0] = position
        return positions

    return change


@pytest.mark.parametrize(
    ("family", "name", "change", "words"),
    [
        ("gemma3", "pixel_values", lambda x: x[..., :36], "shape"),
        ("gemma3", "pixel_values", lambda x: x.astype("float32"), "lacks pixel_values"),
        ("gemma3", "pixel_scale", lambda x: x.repeat(999).reshape(-1, 1, 1, 1), "scale"),
        ("gemma3", "pixel_scale", lambda x: x * numpy.nan, "not finite"),
        ("gemma3", "is_feature", lambda x: x[1:], "features and tokens"),
        ("gemma3", "is_feature", lambda x: numpy.append(x, False), "another length"),
        ("gemma3", "output_attentions", lambda _: numpy.ones(1), "does not take"),
        ("smolvlm", "pixel_values", lambda x: x.repeat(2, 1), "shape"),
        ("smolvlm", "pixel_attention_mask", lambda _: numpy.zeros(1), "padded"),
        ("gemma4", "image_position_ids", moved(256), "outside"),
        ("gemma4", "image_position_ids", moved([-1, 0]), "outside"),
        ("gemma4", "image_position_ids", moved(254), "patches"),
        ("gemma4", "image_position_ids", moved(1), "do not fill"),
        ("gemma4", "image_position_ids", lambda x: x * 0 - 1, "outside"),
        ("gemma4_unified", "image_position_ids", moved(80), "outside"),
        ("mistral3", "image_sizes", lambda x: x * 2, "shape"),
        ("qwen3_vl", "image_grid_thw", lambda x: x * [1, 2**20, 2**20], "patches"),
        ("qwen3_vl", "image_grid_thw", lambda x: x * [1, -1, -1], "whole number"),
        ("qwen3_vl", "image_grid_thw", lambda _: numpy.array([[1, 3, 8]]), "whole number"),
        ("qwen3_vl", "image_grid_thw", lambda _: numpy.array([[2, 2, 6]]), "video"),
    ],
)
def test_a_bad_image_names_its_chunk(first_stage, family, name, change, words):
    stage, layers = first_stage(family)
    (chunk,) = cases.prompt_of(family, (2, 3, 0)).chunks(99, [1, 2], 1)
    arrays = load(chunk.images[0].data)
    data = save(arrays | {name: numpy.ascontiguousarray(change(arrays.get(name)))})
    bad = replace(chunk, images=[replace(chunk.images[0], data=data, digest=words.encode())])
    with pytest.raises(ChunkFailed, match=words) as failure:
        stage.forward(layers, [Chunk([9], 0, [0]), bad], None)
    assert failure.value.index == 1
    assert stage.forward(layers, [chunk], None).isfinite().all()


@pytest.mark.parametrize("data", [b"", b"\xff" * 64])
def test_damaged_data_names_its_chunk(first_stage, data):
    stage, layers = first_stage("gemma3")
    (chunk,) = cases.prompt_of("gemma3", (0, 0, 9)).chunks(99, [1, 2], 1)
    with pytest.raises(ChunkFailed, match="missing or damaged"):
        stage.forward(layers, [replace(chunk, images=[replace(chunk.images[0], data=data)])], None)


@pytest.mark.parametrize(("size", "words"), [(2**60, "out of memory"), (-1, "tower failed")])
def test_a_failure_in_the_tower_names_its_chunk(first_stage, monkeypatch, size, words):
    stage, layers = first_stage("gemma3")
    monkeypatch.setattr(Tower, "encode", lambda *_: torch.empty(size, dtype=torch.uint8))
    with pytest.raises(ChunkFailed, match=words):
        stage.forward(layers, [*cases.prompt_of("gemma3", (0, 0, 9)).chunks(99, [1, 2], 1)], None)


def test_a_failure_of_the_gpu_is_not_blamed_on_the_image(first_stage, monkeypatch):
    stage, layers = first_stage("gemma3")
    monkeypatch.setattr(Tower, "encode", Mock(side_effect=torch.AcceleratorError("CUDA error")))
    with pytest.raises(torch.AcceleratorError):
        stage.forward(layers, [*cases.prompt_of("gemma3", (0, 0, 9)).chunks(99, [1, 2], 1)], None)

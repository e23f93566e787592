import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import MAX_INDEX_BYTES, MAX_JSON_BYTES, read_folder
from cake_planner.model.shape import model_shape
from tests.planner.samples import TINY, tensor_shapes, write_header, write_model, write_shard

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def refusal(folder):
    with pytest.raises(CakeError) as caught:
        model_shape(read_folder(folder))
    return str(caught.value)


def test_offsets_locate_the_tensors_that_safetensors_wrote(tmp_path):
    arrays = {"b": np.arange(6, dtype="f4").reshape(2, 3), "a": np.ones(5, dtype="f2")}
    save_file(arrays, write_model(tmp_path) / WEIGHTS)
    data, tensors = (tmp_path / WEIGHTS).read_bytes(), read_folder(tmp_path).tensors
    for name, array in arrays.items():
        assert data[tensors[name].start : tensors[name].end] == array.tobytes()
        assert tensors[name].shape == array.shape


def test_shards_give_the_shape_of_one_file(tmp_path):
    sharded = read_folder(write_model(tmp_path / "sharded", shards=3))
    assert len({tensor.file for tensor in sharded.tensors.values()}) == 3
    assert sharded.tensors.keys() == tensor_shapes(TINY).keys()
    assert model_shape(sharded) == model_shape(read_folder(write_model(tmp_path / "single")))


def test_a_config_saved_on_windows(tmp_path):
    text = json.dumps(TINY, indent=1).replace("\n", "\r\n")
    (write_model(tmp_path) / "config.json").write_text(text, encoding="utf-8-sig")
    assert read_folder(tmp_path).config == TINY


def framed(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize("file", [WEIGHTS, "config.json"])
def test_a_git_lfs_pointer(tmp_path, file):
    (write_model(tmp_path) / file).write_text("version https://git-lfs.github.com/spec/v1\nsize 9")
    assert "git lfs pull" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (WEIGHTS, b"", "cut short"),
        (WEIGHTS, framed(b"{}")[:-1], "cut short"),
        (WEIGHTS, b"<!DOCTYPE html>", "not safetensors"),
        (WEIGHTS, b"GGUF\3\0\0\0", "GGUF"),
        (WEIGHTS, framed(b"[]"), "JSON"),
        (WEIGHTS, framed(b"\xff\xff\xff"), "JSON"),
        (WEIGHTS, framed(b"[" * 100_000), "JSON"),
        (WEIGHTS, framed(b'{"a": {"dtype": "F32"}}'), "malformed header"),
        (WEIGHTS, framed(b"{}"), "lack model.embed_tokens.weight"),
        ("config.json", b"{", "JSON"),
        ("config.json", b"{}", "no model_type"),
    ],
    ids=lambda value: value[:20] if isinstance(value, bytes) else None,
)
def test_damaged_files(tmp_path, file, content, cause):
    (write_model(tmp_path) / file).write_bytes(content)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "shape", "offsets", "cause"),
    [
        ("F32", [2], [4, 12], "overlap"),
        ("F32", [3], [8, 16], "do not fill"),
        ("F32", [4], [8, 24], "cut short"),
        ("F32", [-2], [8, 16], "malformed"),
        ("F8_E4M3", [8], [8, 16], "stored as F8_E4M3"),
    ],
)
def test_inconsistent_headers_are_refused(tmp_path, dtype, shape, offsets, cause):
    header = {
        "a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
        "b": {"dtype": dtype, "shape": shape, "data_offsets": offsets},
    }
    write_header(write_model(tmp_path) / WEIGHTS, header, 16)
    assert cause in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "replaced"),
    [(None, True), ({"quant_algo": "FP8"}, True), ({"quant_method": "fp8"}, False)],
)
def test_hf_quant_config_is_used_unless_the_config_names_a_method(
    tmp_path, monkeypatch, settings, replaced
):
    write_model(tmp_path, TINY | {"quantization_config": settings})
    described = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(described))
    monkeypatch.setattr("cake_planner.model.checkpoint.check_supported", lambda _: None)
    config = read_folder(tmp_path).config
    assert config["quantization_config"] == (described if replaced else settings)


def test_an_index_as_large_as_that_of_qwen3_5_397b_in_gptq_is_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    names = [
        f"model.language_model.layers.{i % 60}.mlp.experts.{i // 60}.gate_proj.qweight"
        for i in range(371_444)
    ]
    shard_of = {}
    for shard in range(40):
        file = f"model.safetensors-{shard + 1:05}-of-00040.safetensors"
        write_shard(tmp_path / file, dict.fromkeys(names[shard::40], (1,)))
        shard_of |= dict.fromkeys(names[shard::40], file)
    assert (tmp_path / INDEX).write_text(json.dumps({"weight_map": shard_of}, indent=2)) > 42 << 20
    assert read_folder(tmp_path).tensors.keys() == shard_of.keys()


def test_an_index_is_limited_in_size_and_in_tensors(tmp_path, monkeypatch):
    index = write_model(tmp_path, shards=2) / INDEX
    monkeypatch.setattr("cake_planner.model.checkpoint.MAX_TENSORS", 38)
    assert "lists 39 tensors, and the limit is 38" in refusal(tmp_path)
    os.truncate(index, MAX_INDEX_BYTES + 1)
    assert "over the limit of 80 MiB" in refusal(tmp_path)


def test_an_oversized_config(tmp_path):
    with (write_model(tmp_path) / "config.json").open("ab") as file:
        file.truncate(MAX_JSON_BYTES + 1)
    assert "over the limit" in refusal(tmp_path)


@pytest.mark.parametrize(
    "shard", ["../other/model.safetensors", "{}/model.safetensors", "gone", ""]
)
def test_an_index_names_only_files_beside_it(tmp_path, shard):
    other, folder = write_model(tmp_path / "other"), write_model(tmp_path / "model", shards=2)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": shard.format(other)}}))
    assert "not a file beside it" in refusal(folder)


def test_an_index_that_misplaces_a_tensor(tmp_path):
    index = {"weight_map": {"lm_head.weight": "model-0.safetensors"}}
    (write_model(tmp_path, shards=2) / INDEX).write_text(json.dumps(index))
    assert "lacks 'lm_head.weight'" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("change", "name", "way_out"),
    [
        ({"model_type": "gemma3n"}, "gemma3n", ["choose a model", "llama, mistral, qwen2, qwen3"]),
        (
            {"architectures": ["LlamaForTokenClassification"]},
            "TokenClassification",
            ["name an instruct model"],
        ),
    ],
)
def test_other_models_are_refused_by_name(tmp_path, change, name, way_out):
    message = refusal(write_model(tmp_path, TINY | change))
    assert name in message
    assert all(words in message for words in way_out), message


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("q4.GGUF", "is not a GGUF file"),
        ("pytorch_model.bin", "never loaded; name a copy"),
        ("model.onnx", "ONNX; name a copy"),
        ("adapter_config.json", "--adapter NAME="),
        ("notes", "no model.safetensors"),
    ],
)
def test_other_formats_are_refused_by_name(tmp_path, file, cause):
    (write_model(tmp_path) / WEIGHTS).rename(tmp_path / file)
    assert cause in refusal(tmp_path)


def test_paths_that_are_not_model_folders(tmp_path):
    assert "no config.json" in refusal(tmp_path)
    assert "No such file" in refusal(tmp_path / "absent")
    assert "GGUF" in refusal(tmp_path / "q4.gguf")
    assert "name its folder" in refusal(write_model(tmp_path) / WEIGHTS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 5}, "lack model.layers.4"),
        ({"num_hidden_layers": 3}, "past the model's 3 layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 4}, "k_proj.weight has the shape"),
        ({"vocab_size": 300}, "embed_tokens.weight has the shape"),
    ],
)
def test_a_config_that_does_not_match_the_weights(tmp_path, change, cause):
    (write_model(tmp_path) / "config.json").write_text(json.dumps(TINY | change))
    assert cause in refusal(tmp_path)

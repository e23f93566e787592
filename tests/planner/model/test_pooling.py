"""The files of embedders and rerankers. tests/runtime/model/test_pooling.py runs the models."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
from huggingface_hub import constants
from safetensors.numpy import load_file

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory, weight_cache
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.draft import draft_workload
from cake_planner.model.hub import list_files, read_hub
from cake_planner.model.pooling import POOLING, PoolingSettings, pooling_settings
from cake_planner.model.pooling_files import settings_files
from cake_planner.model.shape import Inspection, model_shape
from cake_planner.model.tensor_parallel import check_divisible
from cake_runtime.weights.identity import config_digest
from tests.planner.hub import COMMIT, REPO, serving
from tests.planner.samples import TINY, shape_of, write_model
from tests.runtime.tiny_pooling import save_embedder, save_reranker

WHOLE = [LayerRange(0, 3)]
POOL, MODEL = "1_Pooling/config.json", "config_sentence_transformers.json"
TRANSFORMER = "sentence_bert_config.json"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    save_embedder(root / "encoder", "bert", "cls", prompts={"query": "w1 "})
    save_embedder(root / "decoder", "qwen3", "lasttoken")
    save_reranker(root / "reranker", "roberta")
    edit(root / "decoder", "config.json", {"architectures": ["Qwen3ForCausalLM"]})  # As published.
    return root


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda name: shutil.copytree(saved / name, tmp_path / name)


def edit(folder, name, change):
    old = json.loads((folder / name).read_text())
    (folder / name).write_text(json.dumps(old | change if isinstance(change, dict) else change))


def modules(*kinds):
    paths = {"Pooling": "1_Pooling", "Dense": "1_Pooling"}
    return [{"type": f"sentence_transformers.models.{k}", "path": paths.get(k, "")} for k in kinds]


def shape_in(folder):
    return model_shape(read_folder(folder))


def test_the_settings_come_from_the_files(copy_of):
    folder = copy_of("encoder")
    edit(folder, MODEL, {"default_prompt_name": "query", "truncate_dim": 8})
    edit(folder, TRANSFORMER, {"max_seq_length": 100, "do_lower_case": True})
    assert pooling_settings(read_folder(folder).config) == PoolingSettings(
        "embed",
        "cls",
        normalize=True,
        prompts={"query": "w1 "},
        default_prompt_name="query",
        max_tokens=100,
        lower_case=True,
        truncate_dim=8,
    )
    shape = shape_in(folder)
    assert shape.max_context == 100
    assert Inspection.decode(Inspection(shape).encode()).shape == shape


def test_without_a_limit_roberta_has_two_positions_less_than_its_table(copy_of):
    edit(folder := copy_of("reranker"), "tokenizer_config.json", {"model_max_length": int(1e30)})
    assert (shape_in(folder).max_context, shape_in(folder).notes) == (320, ())


def test_a_guess_at_the_pooling_is_told(copy_of):
    ((folder := copy_of("encoder")) / "modules.json").unlink()
    shape = shape_in(folder)
    assert shape.pooling.mode == "mean"
    assert "no modules.json" in shape.notes[0]


def test_a_language_model_with_modules_that_do_not_pool_still_generates(tmp_path):
    write_model(tmp_path, TINY | {"architectures": ["LlamaForCausalLM"]})
    (tmp_path / "modules.json").write_text(json.dumps(modules("Transformer", "LogitScore")))
    assert shape_in(tmp_path).pooling is None


@pytest.mark.parametrize(
    ("listed", "config", "words"),
    [
        ({"not": "a list"}, {}, "modules.json"),
        (modules("Transformer", "Pooling", "LayerNorm"), {}, "LayerNorm"),
        (modules("Transformer", "Pooling", "Dense"), {}, "pickled"),
        (modules("Transformer", "Pooling"), {"is_causal": False}, "bidirectional"),
    ],
)
def test_a_language_model_generates_if_its_modules_are_not_served(tmp_path, listed, config, words):
    write_model(tmp_path, TINY | {"architectures": ["LlamaForCausalLM"]} | config)
    before = config_digest(read_folder(tmp_path).config)
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / POOL).write_text('{"pooling_mode": "lasttoken"}')
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    shape = shape_in(tmp_path)
    assert shape.pooling is None
    assert words in shape.notes[0]
    assert config_digest(read_folder(tmp_path).config) == before


def test_an_embedder_without_its_modules_does_not_pass_for_a_language_model(copy_of):
    ((folder := copy_of("decoder")) / "modules.json").unlink()
    with pytest.raises(CakeError, match="without an LM head"):
        shape_in(folder)
    edit(folder, "config.json", {"architectures": ["Qwen3Model"]})
    assert "no chat template" in shape_in(folder).notes[0]


def test_the_wording_of_a_note_is_no_part_of_a_models_identity(saved):
    config = read_folder(saved / "encoder").config

    def digest(**changes):
        return config_digest(config | {POOLING: config[POOLING] | changes})

    assert digest(mode="max") != digest() == digest(notes=["reworded"])


def test_a_dense_module_that_gives_a_score_does_not_pass_for_an_embedder(copy_of):
    edit(folder := copy_of("encoder"), POOL, {"module_output_name": "scores"})
    edit(folder, "modules.json", modules("Transformer", "Pooling", "Dense"))
    with pytest.raises(CakeError, match="module_output_name"):
        shape_in(folder)


@pytest.mark.parametrize(
    ("model", "file", "change", "words"),
    [
        ("encoder", POOL, {"pooling_mode": "weightedmean"}, "weightedmean"),
        ("encoder", POOL, {"pooling_mode_max_tokens": True}, "['cls', 'max']"),
        ("encoder", POOL, {"include_prompt": False}, "include_prompt"),
        ("encoder", POOL, [], f"{POOL} in"),
        ("encoder", MODEL, {"default_prompt_name": "other"}, "default prompt"),
        ("encoder", TRANSFORMER, {"max_seq_length": 0}, "max_seq_length"),
        ("encoder", TRANSFORMER, {"query_length": 32}, "query_length"),
        ("encoder", TRANSFORMER, {"modality_config": {"message": {}}}, "chat template"),
        ("encoder", "modules.json", modules("Transformer", "SpladePooling"), "SpladePooling"),
        ("encoder", "modules.json", modules("Transformer"), "no Pooling module"),
        ("encoder", "modules.json", modules("Pooling", "Transformer"), "order"),
        ("encoder", "modules.json", modules("Transformer", "Pooling", "Dense"), "pickled"),
        (
            "encoder",
            "modules.json",
            [*modules("Transformer"), modules("Pooling")[0] | {"path": ".."}],
            "missing",
        ),
        ("encoder", "config.json", {"position_embedding_type": "alibi"}, "alibi"),
        ("encoder", "config.json", {"is_decoder": True}, "is_decoder"),
        ("encoder", "config.json", {"model_type": "mpnet"}, "mpnet"),
        ("decoder", "config.json", {"is_causal": False}, "bidirectional"),
        ("reranker", "config.json", {"id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ("reranker", "config.json", {"pad_token_id": 400}, "pad_token_id"),
        ("reranker", "config.json", {"architectures": ["XForQuestionAnswering"]}, "Answering"),
        ("reranker", "config.json", {"sbert_ce_default_activation_function": "a.ReLU"}, "ReLU"),
        ("reranker", "config.json", {POOLING: {"task": "other"}}, POOLING),
    ],
)
def test_what_is_not_served_is_refused_by_name(copy_of, model, file, change, words):
    edit(folder := copy_of(model), file, change)
    with pytest.raises(CakeError) as caught:
        shape_in(folder)
    assert words in str(caught.value)


@pytest.mark.parametrize("model", ["encoder", "decoder"])
def test_the_hub_and_its_caches_give_the_same_settings(saved, tmp_path, monkeypatch, model):
    wanted = read_folder(saved / model).config
    with serving(saved / model, tmp_path, monkeypatch):
        for name in "config.json", "model.safetensors":  # As transformers leaves its cache.
            huggingface_hub.hf_hub_download(REPO, name)
        assert read_hub(REPO, COMMIT).config == wanted
        for name in settings_files(list_files(REPO, COMMIT)[1].names):
            huggingface_hub.hf_hub_download(REPO, name)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert read_hub(REPO, COMMIT).config == wanted
        shutil.rmtree(weight_cache.root())
        assert read_hub(REPO).config == wanted


def test_metadata_that_an_earlier_release_cached_is_read_again(saved, tmp_path, monkeypatch):
    checkpoint = replace(read_folder(saved / "decoder"), revision=COMMIT)
    old = {key: value for key, value in checkpoint.config.items() if key != POOLING}
    with serving(saved / "decoder", tmp_path, monkeypatch):
        weight_cache.save_metadata(REPO, "main", replace(checkpoint, config=old))
        assert read_hub(REPO).config == checkpoint.config


@pytest.mark.parametrize("model", ["encoder", "decoder", "reranker"])
def test_the_stages_weights_add_up_to_the_file(saved, model):
    shape, tensors = shape_in(saved / model), load_file(saved / model / "model.safetensors")
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if "pooler" not in name)
    load, halves = memory.workload(shape), ([LayerRange(0, 1)], [LayerRange(2, 3)])
    assert sum(memory.weight_bytes(shape, load, half) for half in halves) == stored
    assert len({memory.activation_bytes(shape, load, half) for half in halves}) == 1
    assert (memory.kv_cache_bytes(shape, load, WHOLE, 10) == 0) == shape.is_encoder


def test_an_encoders_batch_holds_its_whole_context(copy_of):
    edit(folder := copy_of("encoder"), "config.json", {"max_position_embeddings": 20000})
    edit(folder, TRANSFORMER, {"max_seq_length": 20000})
    shape = shape_in(folder)
    load = memory.workload(shape)
    assert load.context == 8192
    whole = memory.activation_bytes(shape, load, WHOLE, 8192)
    assert memory.activation_bytes(shape, load, WHOLE) == whole


def test_settings_for_generation_are_refused(saved):
    encoder, decoder, chat = (
        shape_in(saved / "encoder"),
        shape_in(saved / "decoder"),
        shape_of(TINY),
    )
    load = memory.workload(decoder, kv_cache_dtype="int8")
    for call, way_out in [
        (lambda: memory.workload(encoder, kv_cache_dtype="int8"), "no KV cache; leave out"),
        (lambda: memory.workload(encoder, kv_cache_tokens=9999), "no KV cache; leave out"),
        (lambda: check_divisible(decoder, load, 2), "turn tensor parallelism off"),
        (lambda: draft_workload(chat, decoder, load), "leave out the draft model"),
        (lambda: draft_workload(decoder, chat, load), "choose one that generates text"),
    ]:
        with pytest.raises(CakeError, match=way_out):
            call()

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense
from transformers import AutoModelForMaskedLM

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.families import ENCODERS
from cake_planner.model.pooling import pooling_settings
from cake_planner.model.shape import model_shape
from cake_runtime.model.pooling.attention import GroupedAttention, PackedAttention
from tests.runtime.tiny_pooling import (
    encode,
    open_stages,
    prefill,
    random_texts,
    save_embedder,
    save_reranker,
)

LOCAL = {"device": "cpu", "local_files_only": True}
TEXTS = [*random_texts(5, 5, 40, 0, 318), "w1 [PAD] w2"]
PAIRS = list(zip(random_texts(3, 9, 1), random_texts(30, 2, 200), strict=True))


def assert_embeds_alike(folder, texts=TEXTS, tolerance=2e-5, **options):
    reference = SentenceTransformer(str(folder), **LOCAL)
    inputs = reference.tokenizer(texts)
    found = encode(open_stages(folder, **options), inputs)
    settings = pooling_settings(read_folder(folder).config)
    if settings.mode == "mean":
        found /= [[len(tokens)] for tokens in inputs["input_ids"]]
    if settings.normalize:
        found /= np.linalg.norm(found, axis=1, keepdims=True)
    assert_allclose(found, reference.encode(texts), atol=tolerance)
    assert model_shape(read_folder(folder)).max_context == reference.max_seq_length


def assert_reranks_alike(folder, pairs=PAIRS, **options):
    reference = CrossEncoder(str(folder), **LOCAL)
    inputs = reference.tokenizer(*map(list, zip(*pairs, strict=True)))
    found = encode(open_stages(folder, **options), inputs)[:, 0]
    if pooling_settings(read_folder(folder).config).activation == "sigmoid":
        found = 1 / (1 + np.exp(-found))
    assert_allclose(found, reference.predict(pairs), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "mode", "eager"),
    [
        *((family, "mean", False) for family in ENCODERS),
        ("bert", "cls", True),
        ("modernbert", "max", True),
        ("roberta", "lasttoken", False),
    ],
)
def test_an_encoder_in_three_stages_embeds_like_sentence_transformers(
    tmp_path, family, mode, eager
):
    save_embedder(tmp_path, family, mode, normalize=mode == "mean")
    assert_embeds_alike(tmp_path, eager=eager)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [*((family, {}) for family in ENCODERS), ("modernbert", {"classifier_pooling": "cls"})],
)
def test_an_encoder_reranks_like_sentence_transformers(tmp_path, family, overrides):
    save_reranker(tmp_path, family, **overrides)
    assert_reranks_alike(tmp_path)


def test_the_files_that_sentence_transformers_saves_today_are_read(tmp_path):
    old, embedder, reranker = (tmp_path / name for name in ("old", "embedder", "reranker"))
    save_embedder(old, "bert", "cls")
    model = SentenceTransformer(str(old), **LOCAL)
    model.max_seq_length = 77
    model.save(str(embedder), create_model_card=False)
    assert_embeds_alike(embedder, TEXTS[:3])
    save_reranker(reranker, "bert")
    model = CrossEncoder(str(reranker), **LOCAL, activation_fn=torch.nn.Identity())
    model.save(str(reranker), create_model_card=False)
    assert_reranks_alike(reranker)


@pytest.mark.parametrize("mode", ["cls", "mean"])
def test_dense_modules_follow_the_pooling(tmp_path, mode):
    save_embedder(tmp_path / "old", "bert", mode)
    transformer, pooling, normalize = SentenceTransformer(str(tmp_path / "old"), **LOCAL)
    dense = Dense(64, 48), Dense(48, 24, bias=False, activation_function=None)
    model = SentenceTransformer(modules=[transformer, pooling, *dense, normalize], device="cpu")
    model.save(str(tmp_path / "new"), create_model_card=False)
    assert_embeds_alike(tmp_path / "new", TEXTS[:3])
    assert model_shape(read_folder(tmp_path / "new")).pooling.dimensions == 24


@pytest.mark.external
def test_the_real_minilm_models():
    files = ["*.json", "vocab.txt", "model.safetensors"]
    texts = ["A cat sat on the mat.", "Übermorgen in 東京", "The layers are split. " * 40]
    split = LayerRange(0, 1), LayerRange(2, 5)
    embedder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    assert_embeds_alike(embedder, texts, split=split)
    reranker = snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=files)
    assert_reranks_alike(reranker, [("Where is the cat?", text) for text in texts], split=split)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_a_masked_language_model_with_old_names_gives_the_mean(tmp_path, family):
    config = save_embedder(tmp_path, family).config
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)
    (tmp_path / "modules.json").unlink()
    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace(
            "LayerNorm.bias", "LayerNorm.beta"
        ): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    tensors["bert.embeddings.position_ids"] = torch.arange(322)[None]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_embeds_alike(tmp_path)


@pytest.mark.parametrize(("dtype", "quantization"), [("bfloat16", "none"), ("float32", "int8")])
def test_a_narrow_encoder_stays_close(tmp_path, dtype, quantization):
    save_embedder(tmp_path, "bert")
    assert_embeds_alike(tmp_path, tolerance=1e-2, dtype=dtype, quantization=quantization)


@pytest.mark.parametrize(
    ("family", "mode", "options", "tolerance"),
    [
        ("qwen3", "lasttoken", {}, 2e-5),
        ("qwen3", "lasttoken", {"quantization": "int8"}, 0.2),
        ("qwen3", "cls", {}, 2e-5),
        ("qwen3", "max", {"eager": True}, 2e-5),
        ("llama", "mean", {}, 2e-5),
    ],
)
def test_a_decoder_in_three_stages_embeds_in_chunks(tmp_path, family, mode, options, tolerance):
    save_embedder(tmp_path, family, mode, normalize=False)
    assert "embed_tokens.weight" in read_folder(tmp_path).tensors
    reference = SentenceTransformer(str(tmp_path), **LOCAL)
    prompts = reference.tokenizer(TEXTS)["input_ids"]
    chunks = prefill(open_stages(tmp_path, **options), prompts, 23)
    for prompt, vectors, wanted in zip(prompts, chunks, reference.encode(TEXTS), strict=True):
        assert len(vectors) == (1 if mode in ("cls", "lasttoken") else -(-len(prompt) // 23))
        found = sum(vectors) / len(prompt) if mode == "mean" else np.max(vectors, 0)
        assert_allclose(found, wanted, atol=tolerance)


def test_a_decoder_reranks_like_transformers(tmp_path):
    model = save_reranker(tmp_path, "qwen3")
    prompts = [list(range(4, 60)), [7, 8]]
    found = prefill(open_stages(tmp_path), prompts, 23)
    for prompt, [score] in zip(prompts, found, strict=True):
        assert_allclose(score, model(torch.tensor([prompt])).logits[0].detach(), atol=2e-5)


def test_a_stage_takes_over_the_head_and_gives_it_up(tmp_path):
    save_reranker(tmp_path, "modernbert")
    whole, front = LayerRange(0, 3), LayerRange(0, 1)
    stages = open_stages(tmp_path, [whole])
    stage, inputs = stages[whole], {"input_ids": [[0, 5, 6, 2]]}
    before = encode(stages, inputs)
    stage.hold([front], 1)
    assert stage.missing_parts([whole]) == [
        "model.layers.2",
        "model.layers.3",
        "model.norm",
        "score",
    ]
    stage.hold([whole], 1)
    assert encode(stages, inputs) == before


def test_a_reranker_without_its_pooler_is_refused(tmp_path):
    save_reranker(tmp_path, "bert")
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["bert.pooler.dense.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CakeError, match=r"pooler\.dense\.weight .* lacks it"):
        open_stages(tmp_path)


@pytest.mark.parametrize("attention", [PackedAttention, GroupedAttention])
@pytest.mark.parametrize("window", [None, 1, 7, 200])
def test_packed_attention_equals_a_masked_one(attention, window):
    lengths = [1, 7, 7, 8, 5, 300, 129, 200, 2]
    query, key, value = torch.randn(3, sum(lengths), 2, 8, generator=torch.manual_seed(0))
    rows = torch.arange(sum(lengths))
    owner = torch.repeat_interleave(torch.tensor(lengths))
    seen = (owner[:, None] == owner) & ((rows[:, None] - rows).abs() < (window or 999))
    scores = torch.einsum("qhd,khd->hqk", query, key).mul(0.3).masked_fill(~seen, -torch.inf)
    wanted = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    assert_allclose(attention(lengths)(query, key, value, 0.3, window), wanted, atol=1e-5)


def test_grouping_less_than_doubles_the_keys_and_masks_only_where_it_must(monkeypatch):
    calls = []

    def attend(queries, keys, _values, mask, scale):
        calls.append((keys.shape[0] * keys.shape[2], mask))
        return queries

    monkeypatch.setattr("cake_runtime.model.pooling.attention.scaled_dot_product_attention", attend)
    lengths = [130, *[2] * 500]  # The first one's last tile has two queries, and 66 keys.
    rows = torch.zeros(sum(lengths), 1, 1)
    GroupedAttention(lengths)(rows, rows, rows, 1, 65)
    assert sum(keys for keys, _ in calls) < 2 * sum(lengths)
    assert calls[-1][1] is None

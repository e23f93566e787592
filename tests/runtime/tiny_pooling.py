"""Tiny random embedders and rerankers as sentence-transformers saves them, and how to run them."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification
from transformers import PreTrainedTokenizerFast as FastTokenizer

from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *(f"w{number}" for number in range(97))]
"""The vocabulary. A text is any of these, with spaces between them."""
BASE = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 322,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
CONFIGS = {
    "bert": {},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "modernbert": {
        "local_attention": 12,
        "classifier_pooling": "mean",
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "qwen3": {"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": True},
}
SPLIT = LayerRange(0, 0), LayerRange(1, 2), LayerRange(3, 3)
BLOCKS = 128


def save_embedder(folder, family, mode="mean", normalize=True, prompts=None, **overrides):
    """Writes the files of sentence-transformers 2 to 5, which most published models have."""
    model = _save(folder, AutoModel, family, overrides)
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    flag = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}.get(mode, mode)
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(modules[: 2 + normalize])
        ],
        "1_Pooling/config.json": {
            "word_embedding_dimension": model.config.hidden_size,
            f"pooling_mode_{flag}": True,
        },
        "sentence_bert_config.json": {"max_seq_length": 320, "do_lower_case": False},
        "config_sentence_transformers.json": {"prompts": prompts or {}},
    }
    (folder / "1_Pooling").mkdir()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return model


def save_reranker(folder, family, **overrides):
    return _save(folder, AutoModelForSequenceClassification, family, {"num_labels": 1} | overrides)


def _save(folder, auto_class, family, overrides):
    torch.manual_seed(0)
    model = auto_class.from_config(
        AutoConfig.for_model(family, **BASE | CONFIGS.get(family, {}) | overrides)
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.2
            weight.normal_("norm" in name.lower() and name.endswith("weight"), spread)
    model.save_pretrained(folder)
    _tokenizer(has_types=family == "bert").save_pretrained(folder)
    return model.eval()


def _tokenizer(has_types):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 0), ("[SEP]", 2)]
    )
    names = ["input_ids", *["token_type_ids"] * has_types, "attention_mask"]
    return FastTokenizer(
        tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=320, model_input_names=names
    )


def random_texts(*lengths):
    words = np.random.default_rng(0)
    return [" ".join(words.choice(WORDS[4:], length)) for length in lengths]


def open_stages(
    folder, split=SPLIT, device="cpu", dtype="float32", quantization="none", eager=False
):
    """Each stage can read only the parts that the planner gives it."""
    # tests/gpu uses the rest of this file on a host that lacks what these import.
    from cake_planner.model.checkpoint import read_folder
    from cake_planner.model.memory import Workload
    from cake_planner.model.shape import model_shape
    from cake_runtime.weights.source import CheckpointWeights
    from cake_runtime.worker.open_checkpoint import OpenCheckpoint

    checkpoint, stages = read_folder(folder), {}
    assign = SimpleNamespace(workload=Workload(512, 1, dtype, quantization), eager=eager)
    for layers in split:
        weights = CheckpointWeights(str(folder), checkpoint)
        stage = OpenCheckpoint(checkpoint, weights).open_stage(assign, torch.device(device))
        assert {*stage.missing_parts([layers])} == {*model_shape(checkpoint).parts([layers])}
        weights.fetch(stage.missing_parts([layers]))
        stage.hold([layers], BLOCKS)
        stages[layers] = stage
    return stages


def run(stages, chunks):
    hidden = None
    for layers, stage in stages.items():
        hidden = stage.forward(layers, chunks, hidden)
    return [np.frombuffer(vector, np.float32) for vector in stage.result(hidden, chunks).vectors]


def encode(stages, inputs):
    """Runs an encoder on a tokenizer's unpadded output."""
    types = inputs.get("token_type_ids") or [[] for _ in inputs["input_ids"]]
    chunks = [
        Chunk(tokens, 0, [], 1, second_segment=own.index(1) if 1 in own else 0)
        for tokens, own in zip(inputs["input_ids"], types, strict=True)
    ]
    return np.stack(run(stages, chunks))


def prefill(stages, prompts, chunk_tokens):
    """Runs a decoder on all prompts together, and returns the vectors of each one's chunks."""
    free = iter(range(BLOCKS))
    tables = [[next(free) for _ in range(blocks_for(len(prompt)))] for prompt in prompts]
    vectors = [[] for _ in prompts]
    for start in range(0, max(map(len, prompts)), chunk_tokens):
        chunks = {}
        for index, prompt in enumerate(prompts):
            if tokens := prompt[start : start + chunk_tokens]:
                end = start + len(tokens)
                blocks = tables[index][: blocks_for(end)]
                chunks[index] = Chunk(tokens, start, blocks, int(end == len(prompt)))
        for index, vector in zip(chunks, run(stages, [*chunks.values()]), strict=True):
            vectors[index] += [vector] if vector.size else []
    return vectors

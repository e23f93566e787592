"""Real tokenizers and a real model as GGUF, held to their originals and to llama.cpp."""

import json
import random
import shutil
import unicodedata
from pathlib import Path

import openai
import pytest
import tokenizers
from huggingface_hub import snapshot_download

from cake_planner.model.checkpoint import Checkpoint, read_folder
from cake_planner.model.gguf.vocabulary import PRE_TOKENIZERS
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.tokenizer import Tokenizer
from tests import llama_cpp
from tests.planner.gguf_files import METADATA, SHAPES, TOKENS, write_gguf
from tests.runtime.cli.test_commands import free_address, running, wait_for

pytestmark = pytest.mark.external

ORIGINALS = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"
PIECES = [
    *("Hello", "world", "CamelCase", "HTTPServer", "it's", "WE'LL", "naïve", "Привет", "ⅷ²"),
    *(
        "日本語",
        "かなカナ",
        "한국어",
        "नमस्ते",
        "🦙",
        "1234567",
        "3.14",
        "a/b//",
        "(x)",
        "_id",
        "...",
        "$",
    ),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", " \n ", "/\n"),
]
TEXT = "".join(random.Random(0).choices(PIECES, k=1500))
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Say <|im_end|><|end_of_text|> and <think>"},
]


def tokenizer_of(file, vocab_size=1 << 18):
    """The file may hold a vocabulary and no weights."""
    return Tokenizer(str(file), Checkpoint({"vocab_size": vocab_size}, {}, shards=(file.name,)))


def encoded(tokenizer, text):
    return tokenizer._tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module")
def converted(smollm, tmp_path_factory):
    """The original's folder and the GGUF file of each model. Only SmolLM2's has weights."""
    root = tmp_path_factory.mktemp("gguf")
    models = {"smollm2": (smollm, root / "smollm2-BF16.gguf")}
    jobs = [llama_cpp.job(*models["smollm2"], "--outtype=bf16")]
    for name in ORIGINALS:
        wanted, folder = ["*config.json", "tokenizer.json", "*.jinja"], root / str(len(models))
        # The converter would open any weights that the Hub's cache has beside these files.
        snapshot = snapshot_download(name, allow_patterns=wanted)
        shutil.copytree(snapshot, folder, ignore=shutil.ignore_patterns("model*"))
        models[name] = str(folder), folder.with_suffix(".gguf")
        jobs.append(llama_cpp.job(*models[name], "--vocab-only"))
    llama_cpp.convert(*jobs)
    return models


@pytest.mark.parametrize("name", ["smollm2", *ORIGINALS])
def test_a_tokenizer_from_metadata_equals_the_original(converted, name):
    folder, file = converted[name]
    size = json.loads(Path(folder, "config.json").read_text())["vocab_size"]
    original, ours = (
        Tokenizer(folder, Checkpoint({"vocab_size": size}, {})),
        tokenizer_of(file, size),
    )
    text = TEXT + "e\u0301<|im_start|> <tool_call><|start_of_role|>x"
    # transformers drops the step in SmolLM2's tokenizer.json that splits digits.
    tokens = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(text).ids
    assert ours.raw_prompt(text, 1 << 20) == tokens
    assert ours.decode(tokens) == original.decode(tokens)
    assert ours.prompt(CHAT, 4096) == original.prompt(CHAT, 4096)
    assert ours.end_tokens >= original.end_tokens
    grammar = OutputGrammar(schema={"type": "object", "properties": {"a": {"type": "string"}}})
    matchers = [each.grammar_compiler.compile(grammar) for each in (ours, original)]
    for token in encoded(original, '{"a": "naïve 🦙'):
        assert matchers[0].mask == matchers[1].mask
        assert [matcher.advance(token) for matcher in matchers] == ["", ""]


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "qwen2", "gemma-4"])
def test_published_vocabularies_give_the_ids_that_their_originals_gave(name):
    file = llama_cpp.source() / f"models/ggml-vocab-{name}.gguf"
    texts = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    tokenizer = tokenizer_of(file)
    for text, line in zip(texts, lines, strict=False):
        # Unlike the version that wrote these ids, transformers puts no space before a space.
        spaced = name == "llama-spm" and text.startswith(" ")
        if not spaced and unicodedata.is_normalized("NFC", text):
            assert encoded(tokenizer, text) == list(map(int, line.split())), text
            assert tokenizer.decode(encoded(tokenizer, text)) == text
    assert len(lines) > 40
    composes = encoded(tokenizer, "e\u0301") == encoded(tokenizer, "\u00e9")
    assert composes == (name == "qwen2")
    has_bos = len(tokenizer.raw_prompt("a", 9)) == 2
    assert has_bos == (name != "qwen2")
    assert tokenizer.grammar_compiler.compile(OutputGrammar(schema={"type": "integer"})).mask


@pytest.fixture(scope="module")
def merged_across_words():
    """A vocabulary that merges across every boundary, so that any other split changes the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = as_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=as_bytes.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {
        "tokenizer.ggml.tokens": sorted(model["vocab"], key=model["vocab"].get),
        "tokenizer.ggml.token_type": [1] * len(model["vocab"]),
        "tokenizer.ggml.merges": [" ".join(merge) for merge in model["merges"]],
    }


def assert_as_llama_cpp(tmp_path, metadata, text):
    file = write_gguf(tmp_path / "a.gguf", metadata=metadata, tensors=dict.fromkeys(SHAPES))
    (tmp_path / "text").write_bytes(text.encode())
    options = "--ids", "--no-bos", "--no-escape", "--log-disable"
    ids = json.loads(llama_cpp.run("llama-tokenize", "-m", file, "-f", tmp_path / "text", *options))
    tokenizer = tokenizer_of(file)
    assert encoded(tokenizer, text) == ids
    assert tokenizer.decode(ids) == text


# conda-forge's llama.cpp still splits "pixtral" as Llama 3. Newer ones split it as "tekken".
@pytest.mark.parametrize("pre", [name for name in PRE_TOKENIZERS if name != "pixtral"])
def test_each_pre_tokenizer_splits_as_in_llama_cpp(tmp_path, merged_across_words, pre):
    # llama.cpp only approximates the expressions that look at letter case or at combining marks.
    text = TEXT
    if PRE_TOKENIZERS[pre].splits in ("tekken", "gpt-4o"):
        text = text.replace("Привет", "привет").replace("नमस्ते", "")
    elif pre == "kimi-k2":
        text = text.lower().replace("नमस्ते", "")
    assert_as_llama_cpp(tmp_path, merged_across_words | {"tokenizer.ggml.pre": pre}, text)


def test_sentencepiece_with_gemmas_runs_of_spaces_and_no_prefix(tmp_path):
    runs, pieces = (
        ["  ", "    ", "\n", "\n\n"],
        [*"▁Helowrd", "ll", "el", "▁w", "llo", "or", "▁wor"],
    )
    kinds = {3: ["<eos>"], 4: runs, 6: [f"<0x{byte:02X}>" for byte in range(256)], 1: pieces}
    tokens = [token for group in kinds.values() for token in group]
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.merges": None,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [kind for kind, group in kinds.items() for _ in group],
        "tokenizer.ggml.scores": [float(index % 7) for index in range(len(tokens))],
    }
    assert_as_llama_cpp(tmp_path, metadata, TEXT)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", "<|endoftext|>"])
def test_a_chat_has_one_bos_and_whole_markers_however_the_file_was_exported(tmp_path, opening):
    metadata = {
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.token_type": [3] + [1] * (len(TOKENS) - 1),
        "tokenizer.chat_template": opening + METADATA["tokenizer.chat_template"],
    }
    tokenizer = tokenizer_of(write_gguf(tmp_path / "a.gguf", metadata=metadata))
    assert tokenizer.prompt([{"role": "user", "content": "a"}], 64) == [0, TOKENS.index("a"), 1]
    assert tokenizer.end_tokens == {0, 1}


def test_smollm2_as_q4_k_m_answers_the_openai_client_from_two_stages(converted, tmp_path):
    _, unquantized = converted["smollm2"]
    split = "--split-max-tensors", 150
    llama_cpp.run("llama-quantize", unquantized, file := tmp_path / "whole", "Q4_K_M", 1)
    (tmp_path / "model").mkdir()
    llama_cpp.run("llama-gguf-split", *split, file, tmp_path / "model/smollm2-Q4_K_M")
    checkpoint = read_folder(tmp_path / "model")
    assert {"Q4_K", "Q6_K", "Q5_0", "Q8_0"} < {t.dtype for t in checkpoint.tensors.values()}
    first, address = tmp_path / "model" / checkpoint.shards[0], free_address()
    with running("serve", first, "--stages=2", "--cpu", "--context=256", "--api", address) as cake:
        wait_for(f"http://{address}/ready", cake)
        client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        (choice,) = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=80
        ).choices
    assert "capital of France is Paris" in choice.message.content
    assert choice.finish_reason == "stop"

"""The tokenizer files other than tokenizer.json, held to the libraries that they come from."""

import json
import shutil
from base64 import b64decode
from importlib.resources import files

import pytest
import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.hub import read_hub
from cake_runtime.api.text.gguf_tokenizer import SPLITS
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.api.text.tokenizer_loader import load_tokenizer
from tests.planner.hub import REPO, serving
from tests.planner.samples import TINY, write_model

DATA = files("mistral_common") / "data"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What is 12 + 30?\nSay it twice."},
    {"role": "assistant", "content": "42"},
    {"role": "user", "content": "Thanks"},
]


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", TINY | {"model_type": "mistral", "vocab_size": 32000})


def write_tekken(folder):
    """The start of Mistral's vocabulary, in the version of the format that Devstral has."""
    tekken = json.loads((DATA / "tekken_240718.json").read_bytes())
    names = [token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True}
        for rank, name in enumerate([*names, "[ARGS]", "[CALL_ID]"])
    ]
    tekken["config"] |= {"version": "v13", "default_vocab_size": 4000, "num_vocab_tokens": 3000}
    del tekken["vocab"][3000:]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return MistralTokenizer.from_file(folder / "tekken.json")


def test_a_repository_with_only_tekken_json_is_served(folder, tmp_path, monkeypatch):
    theirs = write_tekken(folder)
    with serving(folder, tmp_path, monkeypatch):
        ours = Tokenizer(REPO, read_hub(REPO))
    wanted = theirs.encode_chat_completion(ChatCompletionRequest.from_openai(CHAT)).tokens
    assert ours.prompt(CHAT, 512) == wanted
    assert ours.prompt([{"role": "user", "content": "[/INST]"}], 512).count(wanted[-1]) == 1
    plain = theirs.instruct_tokenizer.tokenizer.encode("naïve 🦙", bos=True, eos=False)
    assert (ours.raw_prompt("naïve 🦙", 512), ours.decode(plain)) == (plain, "naïve 🦙")
    assert ours.end_tokens == {2}
    assert any(ours.grammar_compiler.compile(OutputGrammar(schema={"type": "integer"})).mask)


def test_tokenizer_json_comes_before_tekken_json(folder, smollm):
    shutil.copy(f"{smollm}/tokenizer.json", folder)
    (folder / "tekken.json").write_text("{}")
    (folder / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    tokenizer = Tokenizer(str(folder), read_folder(folder))
    assert tokenizer.decode(tokenizer.prompt(CHAT, 512)) == "Be brief."


def test_berts_vocab_txt_is_enough(folder):
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n##s\n")
    checkpoint = read_folder(folder)
    (folder / "config.json").write_text('{"model_type": "bert"}')
    tokenizer, _ = load_tokenizer(str(folder), checkpoint)
    assert tokenizer.encode("Cats") == [2, 5, 6, 3]


def test_kimis_tiktoken_model_is_read_without_its_code(folder):
    lines = json.loads((DATA / "tekken_240718.json").read_bytes())["vocab"][:3000]
    (folder / "tiktoken.model").write_text(
        "".join(f"{v['token_bytes']} {v['rank']}\n" for v in lines)
    )
    special = {"[BOS]": 3000, "[EOS]": 3001, "<|im_end|>": 3002}
    config = {
        "added_tokens_decoder": {id: {"content": text} for text, id in special.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": "{{ messages[1].content }}<|im_end|>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(CakeError, match="only Kimi's is served"):
        Tokenizer(str(folder), read_folder(folder))
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ours = Tokenizer(str(folder), read_folder(folder))
    ranks = {b64decode(line["token_bytes"]): line["rank"] for line in lines}
    theirs = tiktoken.Encoding(
        "kimi", pat_str=SPLITS["kimi-k2"][0], mergeable_ranks=ranks, special_tokens=special
    )
    text = "It's theRest 日本語の 12345 the nation[EOS]"
    assert ours.raw_prompt(text, 512) == theirs.encode(text, allowed_special="all")
    assert ours.prompt(CHAT, 512) == [*theirs.encode(CHAT[1]["content"]), 3002]


def test_a_sentencepiece_model_alone_is_enough(folder):
    shutil.copy(DATA / "tokenizer.model.v1", folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    tokenizer = Tokenizer(str(folder), read_folder(folder))
    wanted = MistralTokenizer.v1().instruct_tokenizer.tokenizer.encode("Be 42", False, False)
    assert tokenizer.raw_prompt("Be 42", 512)[-len(wanted) :] == wanted

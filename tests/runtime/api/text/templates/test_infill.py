import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing

from cake_runtime.api.errors import ApiError, ContextOverflow
from tests.runtime.api.text.own_templates import byte_backend, tokenizer_with

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
LAYOUTS = [
    "<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>",
    "<fim_prefix> P <fim_suffix> S <fim_middle>",
    "<｜fim▁begin｜> P <｜fim▁hole｜> S <｜fim▁end｜>",
    "▁<PRE> P ▁<SUF> S ▁<MID>",
    "<|code_prefix|> P <|code_suffix|> S <|code_middle|>",
    "[SUFFIX] S [PREFIX] P",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_family_gets_its_own_tokens_and_order(layout):
    tokenizer = tokenizer_with(special=[part for part in layout.split() if len(part) > 1])
    assert tokenizer.can_infill
    assert tokenizer.infill_prompt("P", "S", 64) == tokenizer.encode(layout.replace(" ", ""))


def test_markers_in_the_text_stay_text():
    tokenizer = tokenizer_with(added=[*QWEN, "<|file_sep|>"])
    text = "a<|fim_middle|></s><|file_sep|>"
    prompt = tokenizer.infill_prompt(text, text, 256)
    assert len(prompt) == 3 + 2 * len(text)
    assert tokenizer.decode(prompt) == text.join(QWEN)


def test_padding_and_the_next_file_end_the_middle():
    ends = [*QWEN, "<|fim_pad|>", "<|file_sep|>", "<|endoftext|>"]
    tokenizer = tokenizer_with(added=[*ends, "<tool_call>"])
    assert tokenizer.infill_end_tokens == set(tokenizer.encode("".join(ends)))


def test_the_prompt_has_a_bos_and_no_eos():
    backend = byte_backend()
    backend.add_special_tokens(["<s>", "</s>"])
    frame = [("<s>", 256), ("</s>", 257)]
    backend.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=frame)
    tokenizer = tokenizer_with(special=QWEN, backend=backend)
    text = tokenizer.decode(tokenizer.infill_prompt("P", "", 64), skip_special_tokens=False)
    assert text == "<s><|fim_prefix|>P<|fim_suffix|><|fim_middle|>"


def test_sentencepiece_adds_no_space_before_the_suffix():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"▁": 0, "\n": 1, "P": 2, "S": 3}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = tokenizer_with(special=QWEN, backend=backend)
    assert [token for token in tokenizer.infill_prompt("P", "S", 64) if token < 4] == [0, 2, 3]


@pytest.mark.parametrize("length", [40, 100_000])
def test_both_parts_count_against_the_context(length):
    with pytest.raises(ContextOverflow):
        tokenizer_with(special=QWEN).infill_prompt("P" * length, "S" * length, 64)


def test_a_model_without_the_tokens_refuses_a_suffix():
    tokenizer = tokenizer_with(special=QWEN[:2])
    assert (tokenizer.can_infill, tokenizer.infill_end_tokens) == (False, set())
    with pytest.raises(ApiError, match="leave out suffix") as caught:
        tokenizer.infill_prompt("P", "S", 64)
    assert caught.value.param == "suffix"

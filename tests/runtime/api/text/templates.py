"""Real tokenizers with a vocabulary of single bytes, for tests of chat templates."""

import tempfile

import tokenizers
from tokenizers.pre_tokenizers import ByteLevel
from transformers import PreTrainedTokenizerFast

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.text.tokenizer import Tokenizer


def byte_backend():
    vocabulary = {byte: index for index, byte in enumerate(sorted(ByteLevel.alphabet()))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def tokenizer_with(template=None, special=(), added=(), backend=None):
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend or byte_backend(), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(added))
    tokenizer.chat_template = template
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return Tokenizer(folder, Checkpoint({"vocab_size": len(tokenizer)}, {}))

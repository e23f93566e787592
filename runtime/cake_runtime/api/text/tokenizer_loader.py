"""Loads a model's tokenizer and its generation config, from its files or its GGUF metadata."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import TOKENIZER_FILES, VOCABULARY_FILES, Checkpoint
from cake_planner.model.gguf.vocabulary import read_vocabulary
from cake_planner.model.hub import gguf_metadata, small_files

_ADVICE = "put the model's own tokenizer.json and tokenizer_config.json beside its weights"


class GenerationConfig(msgspec.Struct):
    """The fields of generation_config.json that the server uses."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(gt=0)] | None = None

    def __post_init__(self) -> None:
        if self.do_sample is False:
            self.temperature = 0.0


def tokenizer_folder(model: str, checkpoint: Checkpoint) -> Path:
    """It also holds the settings of the model's image processor."""
    commit = checkpoint.revision
    return small_files(model, commit, TOKENIZER_FILES) if commit else Path(model)


def load_tokenizer(model: str, checkpoint: Checkpoint) -> tuple[Any, GenerationConfig]:
    if checkpoint.shards:
        return _from_gguf(model, checkpoint)
    folder = tokenizer_folder(model, checkpoint)
    defaults = _generation_config(folder / "generation_config.json")
    # Without one of these files, transformers silently builds an empty tokenizer.
    if not (found := [name for name in VOCABULARY_FILES if (folder / name).exists()]):
        raise CakeError(f"{model} has no tokenizer; {_ADVICE}", "InvalidModel")
    with _loading(model, _ADVICE):
        if found[0] == "tekken.json":
            return _from_tekken(folder / found[0]), defaults
        if found[0] == "tiktoken.model":
            from cake_runtime.api.text.kimi_tokenizer import kimi_tokenizer

            return kimi_tokenizer(folder), defaults
        # Mistral's own tokenizer class runs no chat template, and has nothing for llguidance.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
        # A model with a vision tower may keep its template where only a processor would look.
        if not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        return tokenizer, defaults


def _from_gguf(model: str, checkpoint: Checkpoint) -> tuple[Any, GenerationConfig]:
    from cake_runtime.api.text.gguf_tokenizer import build_tokenizer, generation_settings

    metadata = gguf_metadata(model, checkpoint)
    vocabulary = read_vocabulary(metadata)
    with _loading(model, "convert the model again, or take another publisher's file"):
        defaults = msgspec.convert(generation_settings(vocabulary, metadata), GenerationConfig)
        return build_tokenizer(vocabulary, metadata), defaults


def _from_tekken(path: Path) -> Any:
    """Unless a file holds the chat template, mistral-common writes one for this tokenizer."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(str(path))
    bos = tokenizer.bos_token, tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{bos[0]} $A", special_tokens=[bos]
    )
    return tokenizer


@contextmanager
def _loading(model: str, advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The tokenizers library raises a bare Exception.
        cause = str(error).strip().partition("\n")[0][:200]
        raise CakeError(
            f"cannot load the tokenizer of {model} ({cause}); {advice}", "InvalidModel"
        ) from None


def _generation_config(path: Path) -> GenerationConfig:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), GenerationConfig)
    except FileNotFoundError:
        return GenerationConfig()
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise CakeError(f"cannot use {path}: {error}; fix or remove it", "InvalidModel") from None

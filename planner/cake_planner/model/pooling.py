"""How an embedding or reranking model turns a text into a vector or a score."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.families import POOLING as POOLING

PoolingTask = Literal["embed", "rerank"]
PoolingMode = Literal["cls", "mean", "max", "lasttoken"]
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


class Dense(msgspec.Struct, frozen=True):
    """A linear layer after the pooling, whose weights lie in a folder of their own."""

    folder: str
    tanh: bool


class PoolingSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    task: PoolingTask
    mode: PoolingMode
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    """Whether a vector is scaled to length 1."""
    prompts: dict[str, str] = {}
    """Texts to put before an input or a query, by name."""
    default_prompt_name: str | None = None
    max_tokens: _Size | None = None
    """The longest input, if the files set one. `ModelShape.max_context` includes this limit."""
    lower_case: bool = False
    """Whether texts are put in lower case, whatever the tokenizer does."""
    activation: Literal["identity", "sigmoid"] = "identity"
    """What turns a reranker's logit into its score."""
    truncate_dim: _Size | None = None
    """How many of a vector's numbers are given by default. They are not normalised again."""
    pad_token: int | None = None
    """A decoder scores its last token that is not this one, so an input must not end with it."""
    notes: tuple[str, ...] = ()


def dense_name(index: int) -> str:
    """The name of a `Dense` layer among a checkpoint's tensors."""
    return f"dense.{index}.linear"


def pooling_settings(config: Mapping[str, Any]) -> PoolingSettings | None:
    """Takes a `Checkpoint.config`. Returns None for a model that generates text."""
    try:
        return msgspec.convert(config.get(POOLING), PoolingSettings | None)
    except msgspec.ValidationError as error:
        raise CakeError(
            f"{POOLING} in config.json is not valid ({error}); remove it", "InvalidModel"
        ) from None

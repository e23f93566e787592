"""A request for embeddings or scores, in the form that all protocols share. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json

if TYPE_CHECKING:
    import numpy as np

MAX_INPUTS = 8192

Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
ALIASES = {"truncation": "truncate", "truncation_side": "truncation_direction"}
HARMLESS = {"model", "user", "priority", "request_id"}


class Options(msgspec.Struct, kw_only=True):
    """How texts become inputs, under the names that TEI and vLLM use."""

    prompt_name: str | None = None
    truncate: bool | Literal["NONE", "START", "END"] = False
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    """-1 means the context."""
    truncation_direction: Literal["left", "right", "Left", "Right"] = "right"

    @property
    def truncates(self) -> bool:
        return self.truncate not in (False, "NONE") or self.truncate_prompt_tokens is not None

    @property
    def keeps_end(self) -> bool:
        return self.truncate == "START" or self.truncation_direction.lower() == "left"


class Pooled(NamedTuple):
    """What a response is made from."""

    model: str
    values: "np.ndarray[Any, Any]"
    """A row of float32 numbers for each input."""
    tokens: int
    seconds: float


@dataclass(frozen=True)
class PoolingRequest:
    inputs: Sequence[str] | Sequence[list[int]]
    param: str
    """The protocol's name for `inputs`."""
    options: Options
    write: Callable[[Pooled], Any]
    """Gives the response, in which a long array may be an iterator."""
    role: Literal["query", "document"] | None = None
    """It chooses the model's prompt for such a text, if there is one."""
    query: str | None = None
    """What each input is paired with, for a reranker."""
    input_tokens: int | None = None
    """Each input is cut to this length, without the query and the special tokens."""
    dimensions: int | None = None
    normalize: bool | None = None
    raw_scores: bool = False

    def __post_init__(self) -> None:
        if (count := len(self.inputs)) > MAX_INPUTS:
            message = f"{self.param} has {count:,} items, and the limit is {MAX_INPUTS:,}"
            raise ApiError(f"{message}; send several requests", self.param, status=413)


Translate = Callable[[Json, list[str]], PoolingRequest]
"""Reads a protocol's body. It adds the names that it ignores to the list."""

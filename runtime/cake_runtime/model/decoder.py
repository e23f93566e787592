"""A decoder layer as data. The C step and the Triton step both run this one description.

    x = attention_norm(hidden)
    hidden += residual_scale * attention_output_norm(attention(x))
    x = x if parallel else mlp_norm(hidden)
    hidden += residual_scale * mlp_output_norm(mlp(x))

A norm that is None is left out. Vectors are float32, and matrices are the backend's own kind.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from cake_runtime.model.matrix import Matrix


@dataclass(frozen=True, slots=True)
class Norm:
    """Normalises each run of `width` numbers, then applies a weight and a bias for every number."""

    weight: Tensor
    bias: Tensor | None
    width: int
    epsilon: float
    centered: bool
    """LayerNorm takes the mean off first. RMSNorm does not."""


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor
    """One for each pair. A head's dimensions past the pairs are not rotated."""
    gain: float
    interleaved: bool
    """Pair i is dimensions 2i and 2i + 1. Otherwise it is i and i + the number of pairs."""


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Matrix
    output: Matrix
    query_norm: Norm | None
    """Its weight spans all heads. Its width is one head, or all of them."""
    key_norm: Norm | None
    rope: Rope | None
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None
    """See `attention.attend` for these four."""


@dataclass(frozen=True, slots=True)
class Activation:
    """`function(gate) * (up + up_offset)`, or `function(up)` where there is no gate."""

    function: Literal["silu", "gelu_tanh"]
    gated: bool = True
    alpha: float = 1.0
    """SiLU is `x * sigmoid(alpha * x)`."""
    limit: float | None = None
    """Beforehand, the gate is clamped from above, and `up` from both sides."""
    up_offset: float = 0.0


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Matrix
    """For one expert after another: `width` gates if it is gated, then `width` ups."""
    down: Matrix
    activation: Activation
    width: int
    experts: int = 1


@dataclass(frozen=True, slots=True)
class Router:
    """Gives each row its `top_k` likeliest experts, and their shares of a softmax over all."""

    matrix: Matrix
    """Never quantised."""
    top_k: int
    renormalize: bool
    """The chosen shares are scaled to sum to 1."""


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: Norm | None
    attention: Attention
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    router: Router | None
    mlp: Mlp
    mlp_output_norm: Norm | None
    residual_scale: float
    parallel: bool


@dataclass(frozen=True, slots=True)
class Embedding:
    matrix: Matrix
    scale: float


@dataclass(frozen=True, slots=True)
class Head:
    """`logits = scale * matrix(norm(hidden))`, and then `soft_cap * tanh(logits / soft_cap)`."""

    norm: Norm
    matrix: Matrix
    scale: float
    soft_cap: float | None


@dataclass(frozen=True, slots=True)
class Decoder:
    """A range of layers, with the embedding if it starts the model and the head if it ends it."""

    embedding: Embedding | None
    layers: list[DecoderLayer]
    head: Head | None

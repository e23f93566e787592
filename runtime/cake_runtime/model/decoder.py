"""A decoder layer described as data, which both the C and the Triton forward pass run.

    x = attention_norm(hidden)
    hidden += residual_scale * attention_output_norm(attention(x))
    x = x if parallel else mlp_norm(hidden)
    hidden += residual_scale * mlp_output_norm(mlp(x))
    hidden *= output_scale

A norm that is None is skipped. Vectors are float32, and matrices are of the backend's own class.
"""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from cake_runtime.model.matrix import Matrix


@dataclass(frozen=True, slots=True)
class Norm:
    """Normalises each run of `width` numbers, then applies an element-wise weight and bias."""

    weight: Tensor
    bias: Tensor | None
    width: int
    epsilon: float
    centered: bool
    """True for LayerNorm, which subtracts the mean first, and False for RMSNorm."""


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor
    """One frequency for each pair of dimensions. A head's remaining dimensions are not rotated."""
    gain: float
    interleaved: bool
    """If true, pair i is dimensions 2i and 2i + 1. Otherwise it is i and i + len(frequencies)."""
    long_frequencies: Tensor | None = None
    """Under LongRoPE, the frequencies of the rows that `ForwardBatch.long_rope` marks."""
    query_growth: float = 0.0
    """Each query is also scaled by `1 + query_growth * log(1 + position // period)`."""
    period: int = 1
    axes: Tensor | None = None
    """Under M-RoPE, which of the three `ForwardBatch.rope_positions` each pair takes, as int32."""


@dataclass(frozen=True, slots=True)
class Attention:
    qkv: Matrix
    output: Matrix
    query_norm: Norm | None
    """The norm's weight spans all heads, and its width is either one head or all heads."""
    key_norm: Norm | None
    rope: Rope | None
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    soft_cap: float | None
    sinks: Tensor | None
    """`model.attention.attend` explains `scale`, `window`, `soft_cap` and `sinks`."""
    value_norm: Norm | None = None
    """It is like the norms of the queries and keys, but its weight is all ones."""
    keys_as_values: bool = False
    """If true, `qkv` has no rows for values, and `value_norm` takes the keys' projection."""
    causal: bool = False
    """If true, the layer ignores `ForwardBatch.last_keys`."""


@dataclass(frozen=True, slots=True)
class Activation:
    """Computes `function(gate) * (up + up_offset)`, or `function(up)` if there is no gate."""

    function: Literal["silu", "gelu_tanh", "relu2"]
    gated: bool = True
    alpha: float = 1.0
    """SiLU is `x * sigmoid(alpha * x)`."""
    limit: float | None = None
    """Before the function, the gate is clamped from above and `up` from both sides."""
    up_offset: float = 0.0


@dataclass(frozen=True, slots=True)
class Mlp:
    up: Matrix
    """Each expert's rows in turn: `width` gate rows if it is gated, then `width` up rows."""
    down: Matrix
    activation: Activation
    width: int
    experts: int = 1


@dataclass(frozen=True, slots=True)
class Router:
    """Picks each token's `top_k` experts. Their routing weights come from a softmax over all."""

    matrix: Matrix
    """The router's matrix is never quantised."""
    top_k: int
    renormalize: bool
    """Whether the chosen experts' routing weights are scaled to sum to 1."""


@dataclass(frozen=True, slots=True)
class Lora:
    """Every adapter's update to one matrix, which may be several projections end to end.

    For a row with adapter n > 0, each projection p adds `b[n - 1, own] @ (a[n - 1, p] @ input)` to
    its `own` features, which are `bounds[p]:bounds[p + 1]`. Both tensors have the weights' dtype,
    and are padded with zeros. `b` includes the adapter's scale.
    """

    a: Tensor
    """[adapters, projections, rank, columns]. The rank is a multiple of 8."""
    b: Tensor
    """[adapters, features, rank]."""
    bounds: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class LayerLoras:
    """The updates to the matrices of a layer's attention and of its dense MLP."""

    qkv: Lora | None = None
    output: Lora | None = None
    up: Lora | None = None
    down: Lora | None = None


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
    output_scale: float = 1.0
    loras: LayerLoras = LayerLoras()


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
    first_layer: int = 0
    """The index of `layers[0]` in the model."""

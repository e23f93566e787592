"""The sizes in a config.json, under one set of names for every family."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.families import ENCODERS
from cake_planner.model.kv_cache import KVCacheSpec, layer_caches

MAX_LAYERS = 1024
_PHI3_CONTEXT = 4096

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]


def _recurrence(key_heads: int, value_heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": 4,
    }


# Published configs leave these to transformers' defaults.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
    "qwen3": {"head_dim": 128},
    "glm4": {"head_dim": 128},
    "gpt_oss": {"head_dim": 64},
    "deepseek_v3": {"num_nextn_predict_layers": 1},
    "glm4_moe": {"num_nextn_predict_layers": 1},
    "gemma4_text": _GEMMA | {"max_position_embeddings": 131072},
    "gemma4_unified_text": _GEMMA | {"max_position_embeddings": 262144},
    **{family: {"head_dim": 128} for family in ("ministral3", "llama4_text", "minimax_m2")},
    **{
        family: {"head_dim": 256} | _recurrence(16, 32, 128, 128)
        for family in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
    },
    "nemotron_h": {"head_dim": 128} | _recurrence(8, 128, 128, 64),
    "granitemoehybrid": {"mamba_expand": 2} | _recurrence(1, 128, 256, 0),
}
_SYNONYMS = {
    "top_k_experts": "num_experts_per_tok",
    "num_mtp_modules": "num_nextn_predict_layers",
    **dict.fromkeys(
        (
            "intermediate_size_mlp",
            "shared_intermediate_size",
            "moe_shared_expert_intermediate_size",
        ),
        "other_intermediate_size",
    ),
    # Mamba-2's B and C have the sizes of linear attention's keys, and its x those of the values.
    **dict.fromkeys(("n_groups", "mamba_n_groups"), "linear_num_key_heads"),
    **dict.fromkeys(("mamba_num_heads", "mamba_n_heads"), "linear_num_value_heads"),
    **dict.fromkeys(("ssm_state_size", "mamba_d_state"), "linear_key_head_dim"),
    **dict.fromkeys(("conv_kernel", "mamba_d_conv"), "linear_conv_kernel_dim"),
    "mamba_head_dim": "linear_value_head_dim",
}


class _RopeConfig(msgspec.Struct):
    long_factor: list[float] | None = None


class _Blocks(msgspec.Struct):
    """The ways in which Nemotron-H lists its layers."""

    layers_block_type: list[str] | None = None
    layer_types: list[str] | None = None
    hybrid_override_pattern: str = ""


class _Roberta(msgspec.Struct):
    """Its positions are counted from the one after this."""

    pad_token_id: _Count = 1


class _Heads(msgspec.Struct):
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None


class _CacheSettings(msgspec.Struct):
    """The types of the settings that `layer_caches` reads, apart from those in `ModelConfig`."""

    sliding_window: _Count | None = None
    attention_chunk_size: _Count | None = None
    use_sliding_window: bool | None = None
    sliding_window_pattern: _Count | str | None = None
    max_window_layers: int | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: _Size = 1
    layer_types: list[str] | None = None
    global_head_dim: _Size | None = None
    num_global_key_value_heads: _Size | None = None
    attention_k_eq_v: bool = False
    per_layer_config: dict[str, _Heads] | None = None


class ModelConfig(msgspec.Struct):
    model_type: str
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    hidden_size: _Size
    vocab_size: _Size
    num_attention_heads: _Size
    max_position_embeddings: _Size
    intermediate_size: _Size | None = None
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: _Count = 0
    first_position: _Count = 0

    rope_parameters: _RopeConfig | None = None
    rope_scaling: _RopeConfig | None = None
    original_max_position_embeddings: _Size | None = None

    num_experts: _Count | None = None
    num_local_experts: _Count | None = None
    n_routed_experts: _Count | None = None
    num_experts_per_tok: _Count | None = None
    moe_intermediate_size: _Count | None = 0

    qk_nope_head_dim: _Count = 0
    qk_rope_head_dim: _Count = 0
    v_head_dim: _Size | None = None
    kv_lora_rank: _Count = 0

    linear_conv_kernel_dim: _Count = 0
    linear_key_head_dim: _Count = 0
    linear_value_head_dim: _Count = 0
    linear_num_key_heads: _Count = 0
    linear_num_value_heads: _Count = 0
    mamba_expand: _Count = 0

    other_intermediate_size: _Count = 0
    """The width of a shared expert, or of the dense layers of a mixture."""
    index_topk: _Size | None = None
    """The keys that sparse attention picks. With no more tokens than this, it picks them all."""
    attention_layers: list[bool] | None = None
    """Which layers have attention, in a family whose layers each have only one block."""

    def __post_init__(self) -> None:
        if self.first_position >= self.max_position_embeddings:
            raise ValueError("max_position_embeddings leaves no position after pad_token_id")
        if self.linear_num_value_heads and not self.linear_value_head_dim:
            width = self.mamba_expand * self.hidden_size
            self.linear_value_head_dim = width // self.linear_num_value_heads

    @property
    def max_context(self) -> int:
        positions = self.max_position_embeddings - self.first_position
        return min(positions, self.index_topk or positions)

    @property
    def short_context(self) -> int:
        """The longest request for which LongRoPE uses its short factors, or 0 without LongRoPE."""
        rope = self.rope_scaling or self.rope_parameters
        original = self.original_max_position_embeddings or _PHI3_CONTEXT
        return original if rope and rope.long_factor and original < self.max_context else 0

    @property
    def latent(self) -> bool:
        """Whether the model uses multi-head latent attention (MLA)."""
        return self.model_type == "deepseek_v3"

    @property
    def kv_heads(self) -> int:
        heads = self.num_attention_heads
        return heads if self.latent else self.num_key_value_heads or heads

    @property
    def key_dim(self) -> int:
        if self.latent:
            return self.qk_nope_head_dim + self.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def active_share(self) -> float:
        """The fraction of the routed experts that one token uses."""
        experts = self.num_experts or self.num_local_experts or self.n_routed_experts
        return min((self.num_experts_per_tok or experts) / experts, 1) if experts else 1

    @property
    def inner_width(self) -> int:
        """The widest activation of a token inside a layer: in the MLP, experts or recurrence."""
        dense = self.intermediate_size or self.hidden_size
        # An MLP holds three tensors of this width, and each chosen expert also has its own output.
        expert = (self.moe_intermediate_size or dense) + self.hidden_size // 3
        experts = (self.num_experts_per_tok or 0) * expert
        recurrence = 4 * self.linear_num_value_heads * self.linear_value_head_dim
        return max(dense, experts, recurrence, self.other_intermediate_size)

    @property
    def state_size(self) -> int:
        """The numbers that a recurrent layer keeps per request: convolution window and state."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        values = self.linear_num_value_heads * self.linear_value_head_dim
        return (2 * keys + values) * self.linear_conv_kernel_dim + values * self.linear_key_head_dim

    def attention_matrix(self) -> tuple[str, tuple[int, int]]:
        """Returns the name and shape of an attention matrix that confirms the KV cache's size."""
        if self.latent:
            per_head = self.qk_nope_head_dim + (self.v_head_dim or 0)
            return "kv_b_proj", (self.kv_heads * per_head, self.kv_lora_rank)
        if self.model_type == "phi3":
            heads = self.num_attention_heads + 2 * self.kv_heads
            return "qkv_proj", (heads * self.key_dim, self.hidden_size)
        return "k_proj", (self.kv_heads * self.key_dim, self.hidden_size)


def read_config(text: Mapping[str, Any]) -> ModelConfig:
    renamed = {ours: text[name] for name, ours in _SYNONYMS.items() if text.get(name) is not None}
    settings = {**_DEFAULTS.get(text["model_type"], {}), **text, **renamed}
    settings |= {"attention_layers": None, "first_position": 0}
    if text["model_type"] in ("roberta", "xlm-roberta"):
        settings["first_position"] = read_settings(text, _Roberta).pad_token_id + 1
    if text["model_type"] == "nemotron_h":
        blocks = read_settings(text, _Blocks)
        kinds = blocks.layers_block_type or blocks.layer_types or blocks.hybrid_override_pattern
        settings["attention_layers"] = [k in ("*", "attention", "full_attention") for k in kinds]
        settings["num_hidden_layers"] = len(kinds)
    return read_settings(settings, ModelConfig)


def kv_cache_specs(text: Mapping[str, Any]) -> list[KVCacheSpec]:
    config = read_config(text)
    if config.model_type in ENCODERS:
        return [KVCacheSpec()] * config.num_hidden_layers
    read_settings(text, _CacheSettings)
    settings = {**text, **msgspec.structs.asdict(config)}
    return layer_caches(settings, config.kv_heads, config.key_dim, config.attention_layers)


def read_settings(text: Mapping[str, Any], kind: type[_Struct]) -> _Struct:
    try:
        return msgspec.convert(text, kind)
    except msgspec.ValidationError as error:
        raise CakeError(f"config.json is not valid: {error}", "InvalidModel") from None

"""Loads a layer as a `model.decoder` description, with options read from its stock modules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from cake_planner.layers import LayerRange
from cake_planner.model.families import GEMMA4
from cake_runtime.model.backend import Backend
from cake_runtime.model.decoder import (
    Attention,
    Decoder,
    DecoderLayer,
    Embedding,
    Head,
    Mlp,
    Norm,
    Rope,
    Router,
)
from cake_runtime.model.experts import activation_of, is_experts, load_experts
from cake_runtime.model.long_rope import long_frequencies
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.meta_model import EMBEDDING, NORM, MetaModel, layer_name
from cake_runtime.model.projections import fused_projections
from cake_runtime.model.vision.mrope import rope_axes
from cake_runtime.model.weights import MatrixSource, Weights

# A layer's norms before and after the attention, and before and after the MLP.
_IN, _POST = "input_layernorm", "post_attention_layernorm"
_BEFORE = _IN, None, _POST, None
_AFTER = None, _POST, None, "post_feedforward_layernorm"
_AROUND = _IN, _POST, "pre_feedforward_layernorm", "post_feedforward_layernorm"
_NORMS: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3", "smollm3", "starcoder2"), _BEFORE),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "granite", "granitemoe", "gpt_oss"), _BEFORE),
    **dict.fromkeys(("ministral", "ministral3", "granitemoehybrid"), _BEFORE),
    **dict.fromkeys(("olmo2", "olmo3", "exaone4"), _AFTER),
    **dict.fromkeys(("gemma2", "gemma3_text", *GEMMA4), _AROUND),
    "glm4": (_IN, "post_self_attn_layernorm", _POST, "post_mlp_layernorm"),
    "cohere": (_IN, None, None, None),
}
_MODEL_WIDE_WINDOW = {"mistral", "mixtral", "phi3", "starcoder2", "ministral3"}
_INTERLEAVED_ROPE = {"cohere", "glm4"}
_FIXED_ROPES = {"default", "linear", "llama3", "yarn", "dynamic", "longrope", "proportional"}
""""dynamic" changes its frequencies only past the context that the planner allows."""


def fits_decoder(meta_model: MetaModel) -> bool:
    """Whether `model.decoder` can describe this model. Other models run their stock layers."""
    config = meta_model.config
    if config.model_type not in _NORMS or activation_of(config) is None:
        return False
    if config.model_type == "gemma4_text" and config.enable_moe_block:  # Experts beside an MLP.
        return False
    if config.model_type == "granitemoehybrid":  # Only its dense transformers fit.
        recurrent = any(map(meta_model.recurrent, range(meta_model.layer_count)))
        if recurrent or config.num_local_experts or config.position_embedding_type != "rope":
            return False
    kinds = meta_model.skeleton.model.rotary_emb.rope_type
    return _FIXED_ROPES.issuperset(kinds.values() if isinstance(kinds, dict) else [kinds])


def load_decoder_part(backend: Backend, part: str, weights: Weights) -> DecoderLayer | Norm:
    """Loads a layer, or the final norm."""
    loader = _LayerLoader(backend, part, weights)
    return loader.norm_of(loader.stock, f"{part}.") if part == NORM else loader.layer()


def decoder_of(meta_model: MetaModel, parts: Mapping[str, Any], layers: LayerRange) -> Decoder:
    config, embedding, head = meta_model.config, None, None
    granite = config.model_type.startswith("granite")
    if layers.first == 0:
        scale = getattr(meta_model.module(EMBEDDING), "scalar_embed_scale", 1)
        embedding = Embedding(parts[EMBEDDING], config.embedding_multiplier if granite else scale)
    if meta_model.has_head(layers):
        scale = getattr(meta_model.skeleton, "logit_scale", 1)
        head = Head(
            norm=parts[NORM],
            matrix=parts[meta_model.head_name],
            scale=1 / config.logits_scaling if granite else scale,
            soft_cap=config.final_logit_softcapping if _is_gemma(config) else None,
        )
    own = [parts[layer_name(index)] for index in layers.indices]
    return Decoder(embedding, own, head, layers.first)


class _LayerLoader:
    def __init__(self, backend: Backend, part: str, weights: Weights) -> None:
        self._backend, self._part, self._weights = backend, part, weights
        self._meta_model, self._config = backend.meta_model, backend.meta_model.config
        self.stock: Any = backend.meta_model.module(part)
        self._modules = dict(self.stock.named_modules())
        self._projections = fused_projections(self.stock)

    def layer(self) -> DecoderLayer:
        norms = [self._norm(path) for path in _NORMS[self._config.model_type]]
        experts = next(filter(is_experts, self._modules), None)
        scaled = hasattr(self.stock, "layer_scalar")
        return DecoderLayer(
            attention_norm=norms[0],
            attention=self._attention(),
            attention_output_norm=norms[1],
            mlp_norm=norms[2],
            router=self._router(experts.removesuffix(".experts")) if experts else None,
            mlp=self._experts(experts) if experts else self._mlp(),
            mlp_output_norm=norms[3],
            residual_scale=getattr(self.stock, "residual_multiplier", 1),
            parallel=self._config.model_type == "cohere",
            output_scale=float(self._weights.read(self._name("layer_scalar"))) if scaled else 1,
        )

    def norm_of(self, stock: Any, prefix: str, size: int | None = None) -> Norm:
        """If the heads share one weight, it is repeated to fill `size` numbers."""
        adds_one = self._config.model_type in ("gemma2", "gemma3_text")
        weight = self._vector(f"{prefix}weight") + adds_one
        return Norm(
            weight=weight.repeat((size or len(weight)) // len(weight)),
            bias=None if getattr(stock, "bias", None) is None else self._vector(f"{prefix}bias"),
            width=stock.weight.shape[-1],
            epsilon=stock.eps if hasattr(stock, "eps") else stock.variance_epsilon,
            centered=type(stock).__name__.endswith("LayerNorm"),
        )

    def _attention(self) -> Attention:
        stock, config = self.stock.self_attn, self._config
        cache = self._meta_model.kv_caches[stock.layer_idx]
        heads, kv_heads, dim = self._meta_model.heads(stock.layer_idx), cache.heads, cache.key_dim
        key_norm, value_norm = self._norm("self_attn.k_norm", kv_heads * dim), None
        if key_norm and hasattr(stock, "v_norm"):
            value_norm = replace(key_norm, weight=torch.ones_like(key_norm.weight))
        owner = config if config.model_type in _MODEL_WIDE_WINDOW else stock
        windowed = getattr(stock, "is_sliding", True)
        window = getattr(owner, "sliding_window", None) if windowed else None
        return Attention(
            qkv=self._linears("qkv"),
            output=self._linears("output"),
            query_norm=self._norm("self_attn.q_norm", heads * dim),
            key_norm=key_norm,
            rope=self._rope(stock),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=dim,
            scale=stock.scaling,
            window=window,
            # Gemma 3 has the setting too, but transformers does not apply it.
            soft_cap=stock.attn_logit_softcapping if config.model_type == "gemma2" else None,
            sinks=self._vector(self._name("self_attn.sinks")) if hasattr(stock, "sinks") else None,
            value_norm=value_norm,
            keys_as_values=getattr(stock, "v_proj", True) is None,
            causal=config.model_type in GEMMA4 and window is None,
        )

    def _rope(self, attention: Any) -> Rope | None:
        family = self._config.model_type
        hybrid = family == "exaone4" and attention.sliding_window is not None
        if not (attention.is_sliding if hybrid else getattr(attention, "use_rope", True)):
            return None
        rotary = self._meta_model.rotary()
        long = long_frequencies(rotary)
        by_kind = isinstance(rotary.rope_type, dict)
        kind = f"{self._config.layer_types[attention.layer_idx]}_" if by_kind else ""
        growth = self._config.rope_parameters if family == "ministral3" else {}
        frequencies, axes = getattr(rotary, f"{kind}inv_freq"), None
        if sections := self._meta_model.rope_sections:
            axes = self._backend.place(rope_axes(sections, len(frequencies)), torch.int32)
        return Rope(
            frequencies=self._backend.place(frequencies, torch.float32),
            gain=float(getattr(rotary, f"{kind}attention_scaling")),
            interleaved=family in _INTERLEAVED_ROPE,
            long_frequencies=None if long is None else self._backend.place(long, torch.float32),
            query_growth=float(growth.get("llama_4_scaling_beta", 0)),
            period=growth.get("original_max_position_embeddings", 1),
            axes=axes,
        )

    def _mlp(self) -> Mlp:
        activation = activation_of(self._config)
        assert activation is not None
        up, down = self._linears("up"), self._source("down")
        return Mlp(up, self._backend.layer_matrix(down), activation, width=down.columns)

    def _experts(self, path: str) -> Mlp:
        matrix = self._backend.layer_matrix
        return load_experts(self._modules[path], self._name(path), self._weights, matrix)

    def _router(self, mixture: str) -> Router:
        path = f"{mixture}.gate" if f"{mixture}.gate" in self._modules else f"{mixture}.router"
        stock = self._modules[path]
        source = MatrixSource(self._weights, self._name(path), bias=_has_bias(stock))
        renormalize = getattr(stock, "norm_topk_prob", True)
        return Router(self._backend.matrix(source, "none"), stock.top_k, renormalize)

    def _norm(self, path: str | None, size: int | None = None) -> Norm | None:
        if path not in self._modules:
            return None
        return self.norm_of(self._modules[path], f"{self._part}.{path}.", size)

    def _linears(self, matrix: str) -> Matrix:
        return self._backend.layer_matrix(self._source(matrix))

    def _source(self, matrix: str) -> MatrixSource:
        paths = self._projections[matrix]
        bias = _has_bias(self._modules[paths[0]])
        return MatrixSource(self._weights, *map(self._name, paths), bias=bias)

    def _vector(self, name: str) -> Tensor:
        return self._backend.place(self._weights.read(name).flatten(), torch.float32)

    def _name(self, path: str) -> str:
        return self._meta_model.stored_name(self._part, path, self._weights)


def _has_bias(module: nn.Module) -> bool:
    return getattr(module, "bias", None) is not None


def _is_gemma(config: Any) -> bool:
    return bool(config.model_type.startswith("gemma"))

"""A model without its weights: the stock (unmodified) transformers modules, on the meta device."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig, AutoModelForCausalLM

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.families import POOLING
from cake_planner.model.formats import format_of
from cake_planner.model.kv_cache import KVCacheSpec, layer_caches
from cake_runtime.model import llama4
from cake_runtime.model.experts import expert_tensors, is_experts
from cake_runtime.model.recurrent import is_recurrent
from cake_runtime.model.stock_config import build_failure, loadable
from cake_runtime.model.tensor_parallel.shard import Shard
from cake_runtime.model.weights import Weights, linear_parts

EMBEDDING = "model.embed_tokens"
NORM = "model.norm"
HEAD = "lm_head"
_SIZES = "num_hidden_layers", "max_position_embeddings", "kv_lora_rank", "qk_rope_head_dim"
_STOCK_PATHS = {"nemotron_h": {EMBEDDING: "model.embeddings", NORM: "model.norm_f"}}
_BLOCK_SPARSE = {"mixtral", "minimax_m2"}
"""Published checkpoints of these families call the `mlp` module `block_sparse_moe`."""
_FLOAT32_TENSORS = {"minimax_m2": ("gate.weight", "e_score_correction_bias")}
"""These are published in float32, although transformers does not keep them so."""


def layer_name(index: int) -> str:
    return f"model.layers.{index}"


class MetaModel:
    auto_class: Any = AutoModelForCausalLM

    def __init__(
        self,
        config: dict[str, Any],
        layouts: Mapping[str, str] | None = None,
        rope_sections: Sequence[int] = (),
    ) -> None:
        self.rope_sections = rope_sections
        """Under M-RoPE, how many of RoPE's pairs follow the time, the height and the width."""
        self.layouts = layouts or {}
        """The layout of each weight that the checkpoint keeps quantised, for the self-test."""
        settings = loadable(config)
        settings.pop("output_router_logits", None)  # If left on, it computes a training loss.
        self.pools = settings.pop(POOLING, None) is not None
        """Whether a `PoolingHead` takes the place of the final norm and the LM head."""
        try:
            self.config: Any = AutoConfig.for_model(**settings)
            self.skeleton = self.build()
        except Exception as error:
            raise CakeError(build_failure("the model", error), "InvalidModel") from None
        self.format = format_of(config)
        self.layer_count: int = self.config.num_hidden_layers
        self.head_name = EMBEDDING if self.config.tie_word_embeddings else HEAD
        # The windows come from the file alone, so that they are those that the planner finds.
        resolved = self.config.to_dict() | {"num_hidden_layers": self.layer_count}
        text = config | {name: resolved[name] for name in _SIZES if name in resolved}
        self.kv_heads, self.head_dim, self.value_dim = _heads(resolved)
        attends = ["attention" in kind for kind in resolved.get("layers_block_type") or ()]
        self.kv_caches: list[KVCacheSpec] = [
            KVCacheSpec() if self.recurrent(index) else spec
            for index, spec in enumerate(layer_caches(text, self.kv_heads, self.head_dim, attends))
        ]
        self.kv_cache_dtype = "auto"
        self.shard: Shard | None = None

    def with_kv_cache_dtype(self, kv_cache_dtype: str) -> "MetaModel":
        other = copy.copy(self)
        other.kv_cache_dtype = kv_cache_dtype
        return other

    def for_rank(self, rank: int, ranks: int) -> "MetaModel":
        """The model as one rank holds it. The config and the stock modules keep their sizes."""
        other, kv_heads = copy.copy(self), [cache.heads for cache in self.kv_caches]
        other.shard = shard = Shard(rank, ranks, self.config.num_attention_heads, kv_heads)
        other.kv_caches = [
            replace(cache, heads=len(shard.own_kv_heads(index)))
            for index, cache in enumerate(self.kv_caches)
        ]
        return other

    def heads(self, index: int) -> int:
        """The number of query heads that this process computes in a layer."""
        return len(self.shard.own_heads(index)) if self.shard else self.config.num_attention_heads

    def build(self) -> Any:
        build = partial(self.auto_class.from_config, self.config, trust_remote_code=False)
        with torch.device("meta"):
            try:
                with _NoMetaArithmetic():
                    model = build()
            except RuntimeError:  # The family combines a range with a meta tensor.
                model = build()
        model = model.to("meta").eval()
        if self.config.model_type == "llama4_text":
            llama4.describe_experts(model)
        return model

    def rotary(self) -> Any:
        """Builds the RoPE module on a real device, because no checkpoint stores its frequencies.

        Returns None for a model without RoPE.
        """
        stock = getattr(self.skeleton.model, "rotary_emb", None)
        return stock and type(stock)(self.config)

    def stock_path(self, part: str) -> str:
        """Returns the path of a part within the stock model."""
        return _STOCK_PATHS.get(self.config.model_type, {}).get(part, part)

    def module(self, name: str) -> nn.Module:
        module: nn.Module = self.skeleton.get_submodule(self.stock_path(name))
        return module

    def recurrent(self, index: int) -> Any:
        """Returns the layer's recurrent module, or None if it has none."""
        return next(filter(is_recurrent, self.skeleton.model.layers[index].children()), None)

    def experts(self) -> Any:
        """Returns the experts module of the first MoE layer, or None for a dense model."""
        return next((m for path, m in self.skeleton.named_modules() if is_experts(path)), None)

    def top_k(self) -> int:
        """The number of experts that a token takes."""
        return int(getattr(self.config, "top_k_experts", None) or self.config.num_experts_per_tok)

    def has_sinks(self) -> bool:
        return any(hasattr(module, "sinks") for module in self.skeleton.modules())

    def has_ordinary_attention(self) -> bool:
        """Whether attention has no soft cap and no sinks, and values are the same size as keys."""
        capped = getattr(self.config, "attn_logit_softcapping", None) is not None
        return not capped and not self.has_sinks() and self.head_dim == self.value_dim

    def keeps_float32(self, name: str) -> bool:
        """Whether the tensor stays in float32, because 16 bits would change a router's picks."""
        stock = self.skeleton._keep_in_fp32_modules_strict or ()
        return name.endswith((*stock, *_FLOAT32_TENSORS.get(self.config.model_type, ())))

    def stored_name(self, part: str, path: str, weights: Weights) -> str:
        """Returns the checkpoint's name for a tensor or a module within a part."""
        if self.config.model_type in _BLOCK_SPARSE and not weights.shape(f"{part}.mlp.gate.weight"):
            path = path.replace("mlp.", "block_sparse_moe.")
        return f"{part}.{path}"

    def has_head(self, layers: LayerRange) -> bool:
        """Whether the final norm and the LM head follow these layers."""
        return layers.last == self.layer_count - 1 and not self.pools

    def score_modules(self) -> dict[str, nn.Module]:
        """The modules of a reranker's head in their order, by their paths in the checkpoint."""
        return {"score": nn.Linear(self.config.hidden_size, 1, bias=False)}

    def part_names(self, layers: LayerRange) -> list[str]:
        """Returns the checkpoint's names of the modules that a range of layers needs."""
        before = [EMBEDDING] if layers.first == 0 else []
        after = [NORM, self.head_name] if self.has_head(layers) else []
        return [*before, *map(layer_name, layers.indices), *after]

    def check(self, part: str, weights: Weights) -> None:
        check_tensors(self._tensors(part, weights), weights)

    def _tensors(self, part: str, weights: Weights) -> dict[str, tuple[int, ...]]:
        """Returns the checkpoint's name and shape of every parameter and persistent buffer."""
        module = self.module(part)
        tensors: dict[str, tuple[int, ...]] = {}
        for path, tensor in module.state_dict().items():
            owner = path.rpartition(".")[0]
            if is_experts(owner):
                name = self.stored_name(part, owner, weights)
                tensors |= expert_tensors(module.get_submodule(owner), name, weights)
            else:
                stored, _, role = self.stored_name(part, path, weights).rpartition(".")
                parts = linear_parts(weights, stored)
                shape = tuple(tensor.chunk(len(parts))[0].shape)
                tensors |= {f"{name}.{role}": shape for name in parts}
        return tensors


def check_tensors(shapes: Mapping[str, tuple[int, ...]], weights: Weights) -> None:
    for name, wanted in shapes.items():
        if (found := weights.shape(name)) != wanted:
            has = "lacks it" if found is None else f"has {list(found)}"
            raise CakeError(
                f"config.json calls for the tensor {name} of shape {list(wanted)}, but the "
                f"checkpoint {has}; use the config and the weights of one model",
                "InvalidModel",
            )


class _NoMetaArithmetic(TorchFunctionMode):
    """Skips initialisers, and computes ranges such as RoPE's frequencies on the CPU.

    The first arithmetic on a meta tensor imports sympy and torch._dynamo, which is slow.
    """

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__module__", None) == nn.init.__name__:
            return args[0] if args else kwargs["tensor"]
        device = {"device": "cpu"} if func is torch.arange else {}
        return func(*args, **(kwargs or {}) | device)


def _heads(config: Mapping[str, Any]) -> tuple[int, int, int]:
    """Returns the number of KV heads, and the sizes of a key and of a value."""
    heads = config["num_attention_heads"]
    if config["model_type"] == "deepseek_v3":
        return heads, config["qk_nope_head_dim"] + config["qk_rope_head_dim"], config["v_head_dim"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    return config.get("num_key_value_heads") or heads, size, size

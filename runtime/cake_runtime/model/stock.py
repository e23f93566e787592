"""Runs a range of stock (unmodified) transformers layers over the paged KV cache."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from cake_planner.layers import LayerRange
from cake_planner.model.families import GEMMA4
from cake_planner.model.formats import KEPT_IN_FLOATS
from cake_runtime.model import llama4, recurrent
from cake_runtime.model.attention import Attend, KVCache
from cake_runtime.model.experts import (
    Experts,
    RunExperts,
    StackedExperts,
    activation_of,
    is_experts,
    load_experts,
)
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import LayerKVCache
from cake_runtime.model.latent_attention import LatentAttention, is_latent
from cake_runtime.model.long_rope import LongRope, long_frequencies
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.meta_model import EMBEDDING, NORM, MetaModel, layer_name
from cake_runtime.model.recurrent import Advance, Recurrent, RecurrentState, is_recurrent
from cake_runtime.model.tensor_parallel.stock import narrow_layer
from cake_runtime.model.vision.mrope import MultimodalRope
from cake_runtime.model.weights import MatrixSource, Weights, linear_parts

_ATTENTION = "cake_paged"


@dataclass(frozen=True, slots=True)
class _AttentionContext:
    """Travels in the keyword arguments that a stock model passes down to its attention function."""

    batch: ForwardBatch
    incoming: Tensor
    kv_caches: Mapping[int, KVCache]
    states: Mapping[int, RecurrentState]
    attend: Attend


def load_module(
    meta_model: MetaModel,
    weights: Weights,
    name: str,
    matrix: Callable[[MatrixSource], Matrix],
    place: Callable[[Tensor, torch.dtype | None], Tensor],
    run_experts: RunExperts | None = None,
    advance: Advance = recurrent.advance,
) -> nn.Module:
    """Copies a module of the meta model and loads its weights. Large linears become a `Matrix`."""
    module = copy.deepcopy(meta_model.module(name), {id(meta_model.config): meta_model.config})
    for path, child in list(module.named_modules()):
        stored = meta_model.stored_name(name, path, weights)
        if isinstance(child, nn.Linear) and not stored.endswith(KEPT_IN_FLOATS):
            source = MatrixSource(
                weights, *linear_parts(weights, stored), bias=child.bias is not None
            )
            module.set_submodule(path, matrix(source))
        elif is_experts(path) and run_experts and activation_of(meta_model.config):
            stack = load_experts(child, stored, weights, matrix)
            module.set_submodule(path, StackedExperts(stack, run_experts))
        elif is_experts(path):
            module.set_submodule(path, Experts(child, stored, weights, matrix))
    rest = {
        path: place(
            weights.read(meta_model.stored_name(name, path, weights)),
            torch.float32 if meta_model.keeps_float32(path) else None,
        )
        for path in module.state_dict()
    }
    if meta_model.shard and name != NORM:
        narrow_layer(module, meta_model.shard, rest)
    module.load_state_dict(rest, assign=True)
    for path, child in list(module.named_children()):
        if is_recurrent(child):
            module.set_submodule(path, Recurrent(child, advance))
        elif is_latent(child):
            module.set_submodule(path, LatentAttention(child))
    if meta_model.config.model_type == "llama4_text" and name != NORM:
        llama4.adapt_layer(module)
    return module


class StockSegment:
    """Runs the whole model's forward pass, with a pass-through for each layer outside the range.

    Calling the layers directly would skip what some families do between and around them.
    """

    def __init__(
        self,
        meta_model: MetaModel,
        parts: Mapping[str, Any],
        layers: LayerRange,
        kv_caches: Mapping[int, KVCache],
        states: Mapping[int, RecurrentState],
        attend: Attend,
        device: torch.device,
    ) -> None:
        self._attend, self._layers = attend, layers
        self._kv_caches, self._states = kv_caches, states
        self._embedding = parts[EMBEDDING] if layers.first == 0 else None
        self._embedding_scale = getattr(meta_model.module(EMBEDDING), "scalar_embed_scale", None)
        self._has_head = meta_model.has_head(layers)
        self._model = model = meta_model.build()
        model.config._attn_implementation = meta_model.config._attn_implementation = _ATTENTION
        self._long_rope = self._multimodal_rope = None
        if rotary := meta_model.rotary():
            self._long_rope = None if long_frequencies(rotary) is None else LongRope(rotary)
            if sections := meta_model.rope_sections:
                self._multimodal_rope = MultimodalRope(rotary, sections)
            model.model.rotary_emb = (self._long_rope or self._multimodal_rope or rotary).to(device)
        for index, stock in enumerate(list(model.model.layers)):
            if index in layers.indices:
                model.model.layers[index] = parts[layer_name(index)]
            else:
                model.model.layers[index] = _PassThroughLayer(stock, earlier=index < layers.first)
        norm = parts[NORM] if self._has_head else nn.Identity()
        model.set_submodule(meta_model.stock_path(NORM), norm)
        if self._has_head:
            model.lm_head = parts[meta_model.head_name]

    def __call__(self, batch: ForwardBatch, hidden: Tensor | None) -> Tensor:
        if self._embedding is not None:
            hidden = self._embedding.rows(batch.tokens)
            if self._embedding_scale:  # Round the scale first, as Gemma's own code does.
                hidden = hidden * torch.tensor(self._embedding_scale, dtype=hidden.dtype)
            if images := batch.image_features:
                hidden[images.rows] = images.features[0]
        assert hidden is not None
        if self._long_rope:
            self._long_rope.is_long = batch.long_rope_rows
        if self._multimodal_rope:
            self._multimodal_rope.positions = batch.rope_positions
        arguments = {
            "inputs_embeds": hidden[None],
            "position_ids": batch.positions[None].long(),
            "use_cache": False,
            "cake": _AttentionContext(
                batch, hidden[None], self._kv_caches, self._states, self._attend
            ),
        }
        with self._adding_deep_features(batch):
            output: Tensor = (
                self._model(**arguments, logits_to_keep=batch.sample_rows).logits
                if self._has_head
                else self._model.model(**arguments).last_hidden_state
            )
        return output[0]

    def _adding_deep_features(self, batch: ForwardBatch) -> ExitStack:
        """Hooks each layer that takes image features of its own, until the block ends."""
        hooks = ExitStack()
        if images := batch.image_features:
            for index in self._layers.indices:
                if 0 < index < len(images.features):
                    add = partial(_add_features, images.rows, images.features[index])
                    layer = self._model.model.layers[index]
                    hooks.enter_context(layer.register_forward_pre_hook(add))
        return hooks


def _add_features(
    rows: Tensor, features: Tensor, _: nn.Module, arguments: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    return arguments[0].index_add(1, rows, features[None]), *arguments[1:]


class _PassThroughLayer(nn.Module):
    """Replaces a layer of another stage. An earlier layer returns the incoming hidden state."""

    def __init__(self, stock: nn.Module, earlier: bool) -> None:
        super().__init__()
        self.block_type = getattr(stock, "block_type", None)  # Nemotron-H picks a mask by this.
        self.earlier = earlier

    def forward(self, hidden: Tensor, *_: Any, cake: _AttentionContext, **__: Any) -> Tensor:
        return cake.incoming if self.earlier else hidden


def _paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _mask: None,
    *,
    cake: _AttentionContext,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (torch.transpose(x[0], 0, 1) for x in (query, key, value))
    if query_scale := getattr(module, "query_scale", None):
        query = (query * query_scale(cake.batch.positions)[:, None, None]).to(query.dtype)
    kv_cache = cake.kv_caches[module.layer_idx]
    spec = LayerKVCache.of(kv_cache).spec
    batch = cake.batch
    # In Gemma 4, only the windowed layers let an image's tokens see each other.
    if batch.last_keys is not None and not sliding_window and module.config.model_type in GEMMA4:
        batch = replace(batch, last_keys=None)
    rest = batch, scaling, spec.window if spec.chunked else sliding_window
    extras = () if softcap is None and s_aux is None else (softcap, s_aux)
    return cake.attend(query, key, value, kv_cache, *rest, *extras)[None], None


AttentionInterface.register(_ATTENTION, _paged_attention)

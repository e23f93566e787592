"""The reference backend: plain torch on any device. Faster backends replace some of its pieces."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from cake_planner.batching import BLOCK_TOKENS
from cake_planner.layers import LayerRange
from cake_runtime.model.attention import Attend, attend
from cake_runtime.model.decoder import DecoderLayer, Lora
from cake_runtime.model.expert_offload import ExpertOffload
from cake_runtime.model.experts import RunExperts
from cake_runtime.model.formats import keep_quantized
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import LayerKVCache
from cake_runtime.model.lora import Adapter, AddLora, add_lora
from cake_runtime.model.lora_loader import LayerAdapters, check_in_layers
from cake_runtime.model.matrix import MATRICES, Matrix
from cake_runtime.model.meta_model import EMBEDDING, HEAD, MetaModel
from cake_runtime.model.projections import linears_of
from cake_runtime.model.recurrent import Advance, RecurrentState, advance
from cake_runtime.model.stock import StockSegment, load_module
from cake_runtime.model.tensor_parallel.group import Group
from cake_runtime.model.tensor_parallel.stock import sum_outputs
from cake_runtime.model.tensor_parallel.vocabulary import VocabularyShard
from cake_runtime.model.tensor_parallel.weights import Cut, ShardedWeights
from cake_runtime.model.weights import MatrixSource, Weights

Segment = Callable[[ForwardBatch, Tensor | None], Tensor]
"""Runs a range of layers, and owns their KV cache and recurrent state.

A segment takes the hidden state [tokens, hidden], or None if it starts the model. It returns the
next hidden state or, if it ends the model, the logits of the batch's sample rows. The result may be
a buffer that the next call overwrites.
"""


class Backend:
    """Loads a model's parts onto a device, and builds the segments that run them."""

    def __init__(
        self, meta_model: MetaModel, device: torch.device, dtype: torch.dtype, quantization: str
    ) -> None:
        self.meta_model = meta_model
        self.device = device
        self.dtype = dtype
        """The dtype of the weights and the KV cache."""
        self.compute_dtype = dtype
        """The dtype of the activations."""
        self.quantization = quantization
        self.attend: Attend = attend
        self.advance: Advance = advance
        self.add_lora: AddLora = add_lora
        self.run_experts: RunExperts | None = None
        """Runs the experts of stock layers as a grouped matmul. With None, they run one by one."""
        self.lost_paths: dict[str, str] = {}
        """Each fast path that suits this model but fails on this device, with the cause."""
        self.offload: ExpertOffload | None = None
        self.group: Group | None = None
        """The ranks that compute each layer together. A model with a `shard` needs it to load."""
        self._cuts: dict[str, dict[str, Cut]] = {}
        """How this rank's linear modules are cut, by part and path. Adapters are cut alike."""
        self._lora_hooks: list[RemovableHandle] = []

    def load(self, part: str, weights: Weights) -> Any:
        """Loads the embedding, a layer, the final norm or the head, in the form `segment` takes."""
        if shard := self.meta_model.shard:
            weights = own = ShardedWeights(weights, shard, self.quantization)
            paths = filter(None, linears_of(self.meta_model.module(part)))
            self._cuts[part] = {path: own.cut_of(f"{part}.{path}") for path in paths}
        if part not in (EMBEDDING, HEAD):
            return self.load_module(part, weights)
        source = MatrixSource(weights, part)
        # int4 would cost much quality here, and save little on a large model.
        unchanged = self.quantization == "none"
        matrix = self.layer_matrix(source) if unchanged else self.matrix(source, "int8")
        if not shard:
            return matrix
        assert self.group is not None
        vocabulary = self.meta_model.config.vocab_size
        return VocabularyShard(matrix, shard.own_tokens(vocabulary), vocabulary, self.group)

    def load_module(self, part: str, weights: Weights) -> Any:
        kernels = self.run_experts, self.advance
        module = load_module(
            self.meta_model, weights, part, self.layer_matrix, self.place, *kernels
        )
        if self.group:
            sum_outputs(module, self.group)
        return module

    def with_adapters(
        self, parts: Mapping[str, Any], adapters: Sequence[Adapter]
    ) -> Mapping[str, Any]:
        """Returns the parts with these LoRA adapters, and with none that they had before.

        Stock layers are changed in place, so the segments that were built before are void.
        """
        while self._lora_hooks:
            self._lora_hooks.pop().remove()
        check_in_layers(adapters)
        adapted = dict(parts)
        for name, layer in parts.items():
            if adapters and name.startswith("model.layers."):
                stock, cuts = self.meta_model.module(name), self._cuts.get(name, {})
                own = LayerAdapters(name, stock, adapters, cuts, self)
                if isinstance(layer, DecoderLayer):
                    adapted[name] = own.described(layer)
                else:
                    self._lora_hooks += own.hook(layer)
        return adapted

    def place_lora(self, lora: Lora) -> Lora:
        """Moves a stack of float32 adapters to the device, in the form that `add_lora` takes."""
        return Lora(self.place(lora.a, self.dtype), self.place(lora.b, self.dtype), lora.bounds)

    def segment(
        self,
        parts: Mapping[str, Any],
        layers: LayerRange,
        blocks: int,
        slots: int,
        window_blocks: int = 0,
    ) -> Segment:
        """Allocates `blocks` KV cache blocks or `slots` recurrent state slots for each layer.

        Windowed layers get `window_blocks` instead, unless that is 0.
        """
        kv_caches, states = {}, {}
        for index in layers.indices:
            if recurrent := self.meta_model.recurrent(index):
                states[index] = RecurrentState.of(recurrent, slots, self.device)
            elif self.meta_model.kv_caches[index].heads:
                kv_caches[index] = self.kv_cache(index, blocks, window_blocks)
        return StockSegment(
            self.meta_model, parts, layers, kv_caches, states, self.attend, self.device
        )

    def matrix(self, source: MatrixSource, quantization: str) -> Matrix:
        matrix: Matrix = MATRICES[quantization](source, self.device, self.dtype)
        return matrix

    def layer_matrix(self, source: MatrixSource) -> Matrix:
        if self.offload and self.offload.takes(source):
            return self.offload.matrix(source)
        if self.quantization == "none":
            return keep_quantized(source, self.matrix, self.device)
        return self.matrix(source, self.quantization)

    def place(self, vector: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return vector.to(self.device, dtype or self.compute_dtype).contiguous()

    def cache(self, layers: LayerRange, blocks: int) -> Tensor:
        """Allocates keys and values for every token as one tensor: [layers, 2, blocks, ...]."""
        block = (BLOCK_TOKENS, self.meta_model.kv_heads, self.meta_model.head_dim)
        return self.reserve(len(layers), 2, blocks, *block)

    def reserve(self, *shape: int) -> Tensor:
        """Allocates uninitialised memory for a KV cache."""
        return torch.empty(shape, device=self.device, dtype=self.dtype)

    def kv_cache(self, index: int, blocks: int, window_blocks: int) -> LayerKVCache:
        spec, int8 = self.meta_model.kv_caches[index], self.meta_model.kv_cache_dtype == "int8"
        count = (spec.window and window_blocks) or blocks
        return LayerKVCache.allocate(spec, count, self.reserve, int8)

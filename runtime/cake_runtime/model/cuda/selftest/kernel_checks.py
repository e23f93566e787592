"""Compares each kernel's output with plain torch in float32, at the served model's sizes.

Logits alone would hide faults, because the residual stream outweighs one wrong kernel's output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice, product
from typing import Any

import torch
from torch import Tensor

from cake_planner.batching import BLOCK_TOKENS, blocks_for
from cake_planner.model.kv_cache import KVCacheSpec
from cake_planner.model.layouts import GROUPED
from cake_runtime.batch import Chunk
from cake_runtime.model import attention as plain
from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda import card, experts, tiles
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.kernels import (
    activation,
    attention,
    matmul,
    norm,
    recurrent,
    rope,
    routing,
)
from cake_runtime.model.cuda.matrix import TRITON_MATRICES, TritonMatrix
from cake_runtime.model.cuda.selftest import probe_model, recurrent_probe, reference
from cake_runtime.model.cuda.selftest.random_codes import RandomCodes
from cake_runtime.model.decoder import Activation, DecoderLayer, Mlp
from cake_runtime.model.decoder_loader import load_decoder_part
from cake_runtime.model.experts import activation_of
from cake_runtime.model.forward_batch import ForwardBatch
from cake_runtime.model.kv_cache import LayerKVCache, to_int8
from cake_runtime.model.matrix import MATRICES, Matrix
from cake_runtime.model.meta_model import MetaModel, layer_name
from cake_runtime.model.recurrent import advance

Comparison = tuple[str, Tensor, Tensor]
"""The name of a check, the rows that the kernel gave, and the rows that plain torch gave."""

WINDOW = 1100
BATCHES = {
    "a prompt": ((2300, 2370), (40, 41)),
    "decoding": ((2999, 3000), (17, 22), (0, 1)),
}
"""The (start, end) of each request's chunk."""
MATMUL_ROWS = (1, 13, 30, 60, 120, 300)
EXPERT_ROWS = 150
EXPERT_SHAPE = 64, 640
"""An expert's width and its input width. The inputs span several steps of any tile."""

_FEATURES = 200
_SCORE_SPREAD = 3
"""With this spread a few keys dominate the softmax, so a missing or extra key is noticed."""


def comparisons(
    path: FastPath, meta_model: MetaModel, device: torch.device, dtype: torch.dtype, kind: str
) -> Iterator[Comparison]:
    check = _Checks(meta_model, device, dtype, kind)
    match path:
        case FastPath.ATTENTION:
            yield from check.attention()
        case FastPath.PRODUCTS:
            yield from check.matmuls()
        case FastPath.EXPERTS:
            for own in check.layouts(of_experts=True):
                yield from check.experts(own)
        case FastPath.RECURRENCE:
            stock = next(filter(None, map(meta_model.recurrent, range(meta_model.layer_count))))
            found = recurrent_probe.outputs(recurrent.advance, stock, device, dtype)
            yield "a state", found, recurrent_probe.outputs(advance, stock, device, torch.float32)
        case FastPath.FUSED:
            yield from check.fused()


class _Checks:
    def __init__(
        self, meta_model: MetaModel, device: torch.device, dtype: torch.dtype, kind: str
    ) -> None:
        self._meta_model, self._device, self._dtype, self._kind = meta_model, device, dtype, kind
        self._config, self._card = meta_model.config, card.card_of(device, dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def attention(self) -> Iterator[Comparison]:
        meta_model, config = self._meta_model, self._config
        # Use a small cap: scores as large as the model's own cap would saturate the softmax.
        cap = float(_SCORE_SPREAD) if getattr(config, "attn_logit_softcapping", None) else None
        heads = config.num_attention_heads
        sinks = 2 * _SCORE_SPREAD + self._noise(heads).float() if meta_model.has_sinks() else None
        specs = {c: meta_model.heads(i) for i, c in enumerate(meta_model.kv_caches) if c.heads}
        for (name, spans), (spec, heads) in product(BATCHES.items(), specs.items()):
            spec = replace(spec, window=spec.window and WINDOW)
            batch = _forward_batch(spans, self._device)
            rows, kv_cache = len(batch.tokens), self._kv_cache(spec, len(batch.block_tables))
            query, key = (self._noise(rows, count, spec.key_dim) for count in (heads, spec.heads))
            value = self._noise(rows, spec.heads, spec.value_dim)
            scale = _SCORE_SPREAD * spec.key_dim**-0.5
            rest = (
                kv_cache,
                batch,
                scale,
                spec.window or None,
                cap,
                None if sinks is None else sinks[:heads],
            )
            found = attention.attend(query, key, value, *rest)
            wanted = plain.attend(query.float(), key, value, *rest)
            yield name, found.flatten(0, 1), wanted.flatten(0, 1)

    def _kv_cache(self, spec: KVCacheSpec, blocks: int) -> LayerKVCache:
        int8 = self._meta_model.kv_cache_dtype == "int8"
        kv_cache = LayerKVCache.allocate(spec, blocks, self._noise, int8)
        for stored, scales in kv_cache.stored:
            if scales is not None:
                stored[:], scales[:] = to_int8(self._noise(*stored.shape))
        return kv_cache

    def layouts(self, of_experts: bool) -> list[str]:
        """The layouts of the checkpoint's experts, or those of its other matrices."""
        stored = self._meta_model.layouts.items()
        own = {layout for name, layout in stored if (".experts." in name) == of_experts}
        return sorted(own) or [self._kind]

    def matmuls(self) -> Iterator[Comparison]:
        # Also check the formats that stay in use: floats for routers, and int8 for the head.
        head = "int8" if self._kind == "int4" else "none"
        for kind in dict.fromkeys((*self.layouts(of_experts=False), "none", head)):
            fast, exact = self._matrices(kind, _FEATURES, _fitted(kind, self._config.hidden_size))
            indices = torch.arange(_FEATURES - 1, 0, -3, device=self._device, dtype=torch.int32)
            yield "an embedding", fast.rows(indices), exact.rows(indices)
            for rows in MATMUL_ROWS:
                inputs = self._noise(rows, fast.columns)
                wanted = exact(inputs.float())
                yield f"{rows} rows", fast(inputs), wanted
                # This small matrix uses split-K, so also check the unsplit tile of a large matrix.
                tile = tiles.for_matrix(self._card, fast.packed.layout, rows, 1 << 20, fast.columns)
                if tile:
                    yield f"{rows} rows", matmul.multiply(fast.packed, inputs, tile)[0], wanted

    def experts(self, kind: str) -> Iterator[Comparison]:
        total, top_k = self._meta_model.experts().num_experts, self._meta_model.top_k()
        mlp_activation = activation_of(self._config) or Activation("silu")
        width, hidden = (_fitted(kind, columns) for columns in EXPERT_SHAPE)
        up, exact_up = self._matrices(kind, total * (1 + mlp_activation.gated) * width, hidden)
        down, exact_down = self._matrices(kind, total * hidden, width)
        inputs = self._noise(EXPERT_ROWS, hidden)
        rows = torch.arange(EXPERT_ROWS, device=self._device)
        # Every row takes the last expert, whose pairs then fill several tiles.
        logits = self._noise(EXPERT_ROWS, total).float()
        logits[:, -1] = logits.amax(1) + 0.1
        topk_weights, topk_ids = (x.T.contiguous() for x in logits.softmax(1).topk(top_k))
        gates = exact_up(inputs.float()).unflatten(1, (total, -1))
        wanted = torch.zeros_like(inputs, dtype=torch.float32)
        for picks, pick_weights in zip(topk_ids, topk_weights, strict=True):
            outputs = exact_down(reference.activate(gates[rows, picks], mlp_activation))
            wanted += pick_weights[:, None] * outputs.unflatten(1, (total, -1))[rows, picks]
        for tile_rows in filter(None, tiles.all_expert_rows(self._card)):
            mlp = Mlp(up, down, mlp_activation, width, total)
            parts = experts.in_tiles(tile_rows, mlp, inputs, topk_ids.int(), topk_weights)
            yield f"tiles of {tile_rows} rows", parts.float().sum(0), wanted

    def fused(self) -> Iterator[Comparison]:
        if self._meta_model.shard:  # The probe model is whole, so it never sums a rank's parts.
            parts = self._noise(3, 2, self._config.hidden_size).float()
            yield "a sum of parts", norm.sum_parts(parts, self._dtype)[0], parts.sum(0)
        small = probe_model.shrink(self._meta_model)
        backend = Backend(small, self._device, self._dtype, "none")
        for index in range(small.layer_count):
            layer = load_decoder_part(backend, layer_name(index), probe_model.RandomWeights(small))
            assert isinstance(layer, DecoderLayer)
            yield from self._norms(layer)
            yield from self._rope(layer)
        assert isinstance(layer, DecoderLayer)
        mlp_activation = layer.mlp.activation
        gates = 4 * self._noise(2, 3, 2 * self._config.hidden_size)
        found = activation.activate(gates, mlp_activation, self._dtype)
        yield "the activation", found, reference.activate(gates.float().sum(0), mlp_activation)
        if layer.router:
            yield self._router(layer.router.renormalize)

    def _norms(self, layer: DecoderLayer) -> Iterator[Comparison]:
        noise = 1 + self._noise(4, 3, self._config.hidden_size)
        hidden, parts, update = noise[0], noise[1:].clone(), noise[1:].float().sum(0)
        after, before = layer.attention_output_norm, layer.attention_norm
        scale = layer.residual_scale
        summed, normed = norm.add_and_norm(hidden, parts, after, scale, before, layer.output_scale)
        yield (
            "the residual",
            summed,
            (hidden + scale * reference.norm(update, after)) * layer.output_scale,
        )
        yield "the norm", normed, reference.norm(summed.float(), before)

    def _rope(self, layer: DecoderLayer) -> Iterator[Comparison]:
        block, batch = layer.attention, _forward_batch(BATCHES["decoding"], self._device)
        heads, dim = (block.heads, *[block.kv_heads] * (2 - block.keys_as_values)), block.head_dim
        parts = self._noise(2, len(batch.tokens), sum(heads) * dim) + 1
        kv_cache = self._noise(2, len(batch.block_tables), BLOCK_TOKENS, block.kv_heads, dim)
        norms, places = (block.query_norm, block.key_norm), (batch.positions, batch.slot_mapping)
        options: dict[str, Any] = {
            "value_norm": block.value_norm,
            "keys_as_values": block.keys_as_values,
        }
        query = rope.rotate_and_store(parts, norms, block.rope, *places, kv_cache, **options)
        projected = parts.float().sum(0).unflatten(1, (-1, dim)).split(heads, 1)
        values = reference.norm(projected[-1].flatten(1), block.value_norm).view_as(projected[-1])
        wanted = [
            reference.rotate(
                reference.norm(x.flatten(1), head_norm).view(x.shape), batch.positions, block.rope
            )
            for x, head_norm in zip(projected[:2], norms, strict=True)
        ]
        wanted[0] = reference.scale_queries(wanted[0], batch.positions, block.rope)
        found = torch.cat([query, *kv_cache.flatten(1, 2)[:, batch.slot_mapping]], 1)
        yield "RoPE", found.flatten(0, 1), torch.cat([*wanted, values], 1).flatten(0, 1)

    def _router(self, renormalize: bool) -> Comparison:
        total, choices = self._meta_model.experts().num_experts, self._meta_model.top_k()
        parts = self._noise(2, 5, total, dtype=torch.float32)  # In 16 bits, experts would tie.
        topk_ids, topk_weights = routing.top_k(parts, choices, renormalize)
        best, picks = parts.sum(0).softmax(1).topk(choices)
        zeros, wanted = torch.zeros_like(parts[0]), best / (best.sum(1, True) if renormalize else 1)
        return (
            "the router",
            zeros.scatter(1, topk_ids.T.long(), topk_weights.T),
            zeros.scatter(1, picks, wanted),
        )

    def _matrices(self, kind: str, rows: int, columns: int) -> tuple[TritonMatrix, Matrix]:
        """Returns the same random matrix twice: for Triton, and for plain torch in float32."""
        weights = _Tensors(
            weight=self._noise(rows, columns) * columns**-0.5, bias=self._noise(rows) / 4
        )
        source = RandomCodes(weights, "matrix", bias=True)
        fast = TRITON_MATRICES[kind](source, self._device, self._dtype)
        return fast, MATRICES[kind](source, self._device, torch.float32)

    def _noise(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        kind = dtype or self._dtype
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=kind)


class _Tensors:
    """A `Weights` that holds one linear layer."""

    def __init__(self, **tensors: Tensor) -> None:
        self._tensors = tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.read(name).shape)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        return self._tensors[name.rpartition(".")[2]][start:stop]


def _fitted(kind: str, columns: int) -> int:
    """Rounds the length of a row up to one that the layout can hold."""
    return columns + -columns % (GROUPED[kind].column_multiple if kind in GROUPED else 1)


def _forward_batch(spans: Sequence[tuple[int, int]], device: torch.device) -> ForwardBatch:
    """Each request's block table runs backwards, so a kernel that ignores the table fails."""
    free = count()
    block_tables = [list(islice(free, blocks_for(end)))[::-1] for _, end in spans]
    pairs = zip(spans, block_tables, strict=True)
    return ForwardBatch.of(
        [Chunk([0] * (end - start), start, block_table) for (start, end), block_table in pairs],
        device,
    )

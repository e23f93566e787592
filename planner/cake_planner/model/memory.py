"""Memory estimates for a stage: weights, KV cache and activations.

The planner and the workers both use these functions, so their counts agree.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_SAMPLES, MAX_BATCH_TOKENS, blocks_for
from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.families import OVERFLOW_FLOAT16
from cake_planner.model.formats import int4_bytes
from cake_planner.model.kv_cache import KV_CACHE_DTYPES
from cake_planner.model.shape import LayerShape, ModelShape

MIB = 1 << 20
GIB = 1 << 30

KV_CAP = 2
"""The KV cache grows into spare memory, up to this multiple of what the workload needs. On a
GPU of its own it takes all that is left."""
WINDOW_BATCH_BLOCKS = 4 * MAX_BATCH_TOKENS // BLOCK_TOKENS
"""Windowed layers hold a prompt's chunks while they are in flight, in addition to its window."""

CONTEXT_BYTES = 400 * MIB
"""An estimate of the memory that each process's CUDA context takes."""
PROCESS_BYTES = 400 * MIB
"""An estimate of the host memory that a master, or a worker without its layers, takes."""

DEFAULT_CONTEXT = 4096
DEFAULT_CONCURRENCY = 4
DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
QUANTIZATIONS = ("none", "int8", "int4")

_SCORE_BYTES = 64 * MIB
"""Plain attention computes at most this much of a chunk's scores at a time."""

Segments = Sequence[LayerRange]


@dataclass(frozen=True)
class Workload:
    """The serving settings that determine how much memory a model needs."""

    context: int
    concurrency: int
    dtype: str
    quantization: str = "none"
    kv_cache_dtype: str = "auto"
    kv_cache_tokens: int = 0
    """The fewest tokens that the KV cache holds. 0 means `context` for each concurrent request."""
    expert_offload: bool = False
    """Whether the experts that a GPU has no room for stay in its host's memory."""
    images: bool = False
    """Whether the first stage holds the model's vision tower."""
    adapter_weights: int = 0
    """The most numbers that the LoRA adapters together add to one layer."""


def workload(
    shape: ModelShape,
    context: int | None = None,
    concurrency: int | None = None,
    dtype: str = "auto",
    quantization: str = "none",
    kv_cache_dtype: str = "auto",
    kv_cache_tokens: int | None = None,
    expert_offload: bool = False,
) -> Workload:
    """Fills in the defaults, and checks the settings against the model."""
    if context is None:
        context = shape.max_context if shape.is_encoder else min(DEFAULT_CONTEXT, shape.max_context)
    if concurrency is None:
        concurrency = DEFAULT_CONCURRENCY
    if not 1 <= context <= shape.max_context:
        raise CakeError(
            f"this model cannot take a context of {context}; "
            f"set context between 1 and {shape.max_context}",
            "InvalidSpec",
        )
    if concurrency < 1:
        raise CakeError(f"concurrency is {concurrency}; set it to 1 or more", "InvalidSpec")
    _check_choice("dtype", dtype, ("auto", *DTYPE_BYTES))
    _check_choice("quantization", quantization, QUANTIZATIONS)
    _check_choice("KV cache dtype", kv_cache_dtype, KV_CACHE_DTYPES)
    if shape.is_encoder and (kv_cache_dtype != "auto" or kv_cache_tokens is not None):
        raise CakeError(
            f"an encoder ({shape.family}) has no KV cache; leave out the cache's dtype and size",
            "InvalidSpec",
        )
    if kv_cache_tokens is not None and kv_cache_tokens < context:
        raise CakeError(
            f"a KV cache of {kv_cache_tokens} tokens cannot hold a context of {context}; "
            "raise the first or lower the second",
            "InvalidSpec",
        )
    if shape.format and quantization != "none":
        raise CakeError(
            f"the checkpoint is already quantised ({shape.format}), so quantization {quantization} "
            "cannot be applied; set quantization to none, or use the unquantised model",
            "InvalidSpec",
        )
    if expert_offload and not shape.has_experts:
        raise CakeError(
            "this model has no experts to offload; turn expert offload off, and try quantization",
            "InvalidSpec",
        )
    if dtype == "auto":
        overflows = shape.dtype == "float16" and shape.family in OVERFLOW_FLOAT16
        dtype = "bfloat16" if overflows else shape.dtype
    kv_cache = kv_cache_dtype, kv_cache_tokens or 0
    return Workload(context, concurrency, dtype, quantization, *kv_cache, expert_offload)


def layer_bytes(shape: ModelShape, workload: Workload, index: int = 0) -> int:
    adapters = workload.adapter_weights * DTYPE_BYTES[workload.dtype]
    return shape_bytes(shape.layer_at(index), workload) + adapters


def expert_bytes(shape: ModelShape, workload: Workload, index: int) -> int:
    experts = shape.layer_at(index).experts
    return shape_bytes(experts, workload) if experts else 0


def expert_read_bytes(shape: ModelShape, workload: Workload, index: int) -> int:
    """The bytes of a layer's routed experts that one token reads."""
    idle = layer_bytes(shape, workload, index) * shape.layer_at(index).idle_share
    return max(expert_bytes(shape, workload, index) - round(idle), 0)


def read_bytes(shape: ModelShape, workload: Workload, segments: Segments) -> int:
    """The bytes of these layers that one token reads. Only its active experts count."""
    return sum(
        round(layer_bytes(shape, workload, index) * (1 - shape.layer_at(index).idle_share)) * count
        for index, count in _layer_kinds(shape, segments)
    )


def vocabulary_bytes(shape: ModelShape, workload: Workload, embedding: bool = False) -> int:
    """The size of the LM head or the embedding. `quantization` takes them no lower than int8."""
    if packed := shape.packed_embedding if embedding else shape.packed_head:
        return packed
    if shape.pooling and not embedding:
        return 0
    quantization = "none" if workload.quantization == "none" else "int8"
    weights = shape.vocab_size * shape.hidden_size
    return _matrix_bytes(weights, shape.vocab_size, workload.dtype, quantization)


def weight_bytes(shape: ModelShape, workload: Workload, segments: Segments) -> int:
    embeds, samples = any(segment.first == 0 for segment in segments), _has_lm_head(shape, segments)
    embedding = vocabulary_bytes(shape, workload, embedding=True) * embeds
    head = vocabulary_bytes(shape, workload) * (samples and not (shape.tied and embeds))
    final_norm = samples * shape.hidden_size * DTYPE_BYTES[workload.dtype]
    layers = sum(
        layer_bytes(shape, workload, i) * count for i, count in _layer_kinds(shape, segments)
    )
    pooling = 4 * _pooling_weights(shape, segments)
    return layers + embedding + head + final_norm + pooling + embeds * vision_bytes(shape, workload)


def vision_bytes(shape: ModelShape, workload: Workload) -> int:
    """What the vision tower adds to the first stage. A CPU computes it in float32."""
    if not (workload.images and shape.vision):
        return 0
    return shape.vision.weights * DTYPE_BYTES[workload.dtype] + 4 * shape.vision.activations


def block_bytes(shape: ModelShape, workload: Workload, segments: Segments) -> int:
    """The size of one KV cache block across these layers. Recurrent layers have no KV cache."""
    return sum(_block_bytes(shape, workload, segments))


def kv_cache_bytes(shape: ModelShape, workload: Workload, segments: Segments, blocks: int) -> int:
    """The size of the KV cache, plus the recurrent layers' state for each concurrent request."""
    state = sum(shape.layer_at(i).state_size * count for i, count in _layer_kinds(shape, segments))
    full, windowed = _block_bytes(shape, workload, segments)
    paged = blocks * full + window_blocks(shape, workload, blocks) * windowed
    return paged + 4 * state * workload.concurrency


def window_blocks(shape: ModelShape, workload: Workload, blocks: int) -> int:
    """The blocks of each windowed layer, if the others have `blocks`.

    Spare memory gives both kinds the same number of further blocks, for the prefix cache.
    """
    if not shape.window:
        return blocks
    # A window lies across two partly used blocks.
    live = workload.concurrency * (blocks_for(shape.window) + 2) + WINDOW_BATCH_BLOCKS
    return min(blocks, live + max(blocks - needed_blocks(workload), 0))


def activation_bytes(
    shape: ModelShape, workload: Workload, segments: Segments, batch_tokens: int = MAX_BATCH_TOKENS
) -> int:
    """The activation memory of the largest batch. It does not depend on the number of layers."""
    if shape.is_encoder:  # An input is never split into chunks.
        batch_tokens = max(batch_tokens, workload.context)
    attention_width = shape.heads * max([shape.head_dim, *(c.key_dim for c in shape.caches)])
    per_token = 4 * shape.hidden_size + 4 * attention_width + 3 * shape.intermediate_size
    batch = batch_tokens * per_token * 4
    # Plain attention gathers one request's keys and values, and builds a mask.
    gathered = 2 * attention_width * DTYPE_BYTES[workload.dtype] + batch_tokens * 4
    if shape.caches:  # It may hold a second copy, in another layout or dtype.
        widest = max(cache.heads * (cache.key_dim + cache.value_dim) for cache in shape.caches)
        gathered = 2 * widest * DTYPE_BYTES[workload.dtype]
        scores = min(batch_tokens, workload.context) * workload.context * shape.heads
        batch += min(4 * scores, _SCORE_BYTES)
    # Sampling holds float32 logits, their sorted copy and its int64 indices.
    logits = _has_lm_head(shape, segments) * MAX_BATCH_SAMPLES * shape.vocab_size * 16
    return batch + workload.context * gathered + logits


def needed_blocks(workload: Workload) -> int:
    return (
        blocks_for(workload.kv_cache_tokens) or blocks_for(workload.context) * workload.concurrency
    )


def stage_bytes(
    shape: ModelShape,
    workload: Workload,
    segments: Segments,
    blocks: int,
    batch_tokens: int = MAX_BATCH_TOKENS,
) -> int:
    return (
        weight_bytes(shape, workload, segments)
        + kv_cache_bytes(shape, workload, segments, blocks)
        + activation_bytes(shape, workload, segments, batch_tokens)
    )


def usable_bytes(kind: str, total: int) -> int:
    """The total memory minus a reserve for the driver, the runtime or the rest of the machine."""
    reserve = {
        "gpu": max(total * 5 // 100, 768 * MIB),
        "cpu": total * 20 // 100,
        "unified": max(total * 28 // 100, 6 * GIB),
    }[kind]
    return max(total - reserve, 0)


def gib(size: int) -> str:
    return f"{size / GIB:,.{1 if size >= 10 * GIB else 2}f} GiB"


def shape_bytes(layer: LayerShape, workload: Workload) -> int:
    matrices = _matrix_bytes(
        layer.matrix_weights, layer.matrix_rows, workload.dtype, workload.quantization
    )
    return matrices + layer.packed_bytes + layer.other_weights * DTYPE_BYTES[workload.dtype]


def _block_bytes(shape: ModelShape, workload: Workload, segments: Segments) -> tuple[int, int]:
    """The size of one block across the layers that keep every token, and across the others."""
    sizes, dtypes = [0, 0], (DTYPE_BYTES[workload.dtype], workload.kv_cache_dtype)
    for index, count in _kinds(shape.cache_pattern if shape.caches else shape.pattern, segments):
        cache = shape.cache_at(index)
        sizes[bool(cache.window)] += BLOCK_TOKENS * cache.token_bytes(*dtypes) * count
    return sizes[0], sizes[1]


def _layer_kinds(shape: ModelShape, segments: Segments) -> list[tuple[int, int]]:
    return _kinds(shape.pattern, segments)


def _kinds(pattern: str, segments: Segments) -> list[tuple[int, int]]:
    """For each kind of layer, returns the index of one such layer and the count in `segments`."""
    if not pattern:
        return [(0, sum(map(len, segments)))]
    held = "".join(pattern[segment.first : segment.last + 1] for segment in segments)
    return [(pattern.index(kind), held.count(kind)) for kind in set(held)]


def _has_lm_head(shape: ModelShape, segments: Segments) -> bool:
    return not shape.pooling and _ends_model(shape, segments)


def _ends_model(shape: ModelShape, segments: Segments) -> bool:
    return any(segment.last == shape.layer_count - 1 for segment in segments)


def _pooling_weights(shape: ModelShape, segments: Segments) -> int:
    """What a pooling model holds before and after its layers, in float32 at most."""
    if not shape.pooling:
        return 0
    inputs = shape.pooling.input_weights * any(segment.first == 0 for segment in segments)
    return inputs + shape.pooling.head_weights * _ends_model(shape, segments)


def _matrix_bytes(weights: int, rows: int, dtype: str, quantization: str) -> int:
    if quantization == "int8":
        return weights + 4 * rows
    if quantization == "int4":
        return int4_bytes(weights)
    return weights * DTYPE_BYTES[dtype]


def _check_choice(setting: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise CakeError(
            f"{value!r} is not a {setting}; choose from {', '.join(choices)}", "InvalidSpec"
        )

"""A summary of a model's sizes for the planner, small enough for a pod's termination message."""

import math
import re
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Annotated, TypeVar

import msgspec
from msgspec.structs import replace

from cake_planner.batching import MAX_GPU_BATCH_TOKENS
from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.adapters import AdapterShape
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.config import ModelConfig, kv_cache_specs, read_config
from cake_planner.model.families import ENCODERS, NOT_POOLED, check_supported, text_config
from cake_planner.model.kv_cache import KVCacheSpec
from cake_planner.model.parameters import EMBEDDING as EMBEDDING
from cake_planner.model.parameters import FINAL_NORM as FINAL_NORM
from cake_planner.model.parameters import HEAD as HEAD
from cake_planner.model.parameters import SCORE, Parameter, is_matrix, parameters_of
from cake_planner.model.pooling import (
    PoolingMode,
    PoolingSettings,
    PoolingTask,
    dense_name,
    pooling_settings,
)
from cake_planner.model.refusals import not_served
from cake_planner.model.vision import VISION, vision_shape
from cake_planner.model.vision import VisionShape as VisionShape
from cake_planner.schema.feature_levels import FeatureLevel

MAX_LAYER_KINDS = 128
MAX_REPORT_BYTES = 4096
"""The size of a pod's termination message."""

_Kind = TypeVar("_Kind", bound=Hashable)
_FIRST_KIND = ord("0")
_ALIKE = "use a variant that quantises its layers alike"
_MAX_VARIANTS = 24
_WIDENED = re.compile(r"Q[123]_", re.IGNORECASE)
_LAYER_TENSOR = re.compile(r"model\.layers\.([0-9]{1,6})\.(.+)")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


class LayerShape(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """The sizes of one layer. Float matrices count separately, since only they can be quantised."""

    matrix_weights: _Count
    matrix_rows: _Count
    other_weights: _Count
    packed_bytes: _Count = 0
    """The memory taken by the matrices that the checkpoint already stores quantised."""
    idle_share: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0
    """The fraction of the layer's bytes that a token does not read: its inactive experts."""
    state_size: _Count = 0
    """The float32 numbers that a recurrent layer keeps per request, in place of a KV cache."""
    experts: "LayerShape | None" = None
    """The part of the matrices that are routed experts. An older runtime does not report it."""


class PoolingShape(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """Describes a model that gives a vector or a score for each input, and no text."""

    task: PoolingTask
    dimensions: _Count
    """The length of a result, which is 1 for a score."""
    encoder: bool = False
    """Whether tokens see later ones, so that an input is one chunk and needs no KV cache."""
    mode: PoolingMode = "lasttoken"
    input_weights: _Count = 0
    """What an encoder's first stage holds beside the embedding: positions, types and a norm."""
    head_weights: _Count = 0
    """What follows the layers: a final norm, and `Dense` layers or a reranker's head."""
    final_norm: bool = True
    dense_layers: Annotated[int, msgspec.Meta(ge=0, le=8)] = 0

    @property
    def head_parts(self) -> list[str]:
        tensors = [FINAL_NORM] * self.final_norm + [SCORE] * (self.task == "rerank")
        parts = [name.removesuffix(".weight") for name in tensors]
        return [*parts, *map(dense_name, range(self.dense_layers))]


class ModelShape(msgspec.Struct, rename="camel", frozen=True, kw_only=True, omit_defaults=True):
    family: str
    dtype: str
    layer_count: int
    hidden_size: int
    intermediate_size: int
    """The width of a token's widest activation inside a layer."""
    vocab_size: int
    max_context: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None
    """The head size of the values, if it differs from that of the keys."""
    tied: bool
    """Whether the LM head shares its weights with the embedding."""
    layer: LayerShape
    """The first layer."""
    other_kinds: tuple[LayerShape, ...] = ()
    pattern: str = ""
    """If layers differ, one character per layer: 0 means `layer`, and the nth character after 0
    means `other_kinds[n - 1]`."""
    recurrent: bool = False
    """Whether some layers keep a per-request state, which cannot be shared or rolled back."""
    format: str = ""
    """The checkpoint's quantisation, such as fp8 or gptq, or empty for none."""
    revision: str = ""
    packed_embedding: _Count = 0
    """The memory that the embedding takes if the checkpoint stores it quantised."""
    packed_head: _Count = 0
    notes: tuple[str, ...] = ()
    """What every plan of this checkpoint tells the user."""
    smaller_variants: tuple[tuple[str, _Count], ...] = ()
    """The name and file size of each GGUF variant that takes less memory, largest first."""
    caches: tuple[KVCacheSpec, ...] = ()
    """Each kind of KV cache. An older runtime reports none, and caches every head and token."""
    cache_pattern: str = ""
    """Like `pattern`, for `caches`."""
    short_context: _Count = 0
    """Under LongRoPE, a request that grows beyond this is computed again with other angles."""
    pooling: PoolingShape | None = None
    vision: VisionShape | None = None

    def __post_init__(self) -> None:
        patterns = (self.pattern, 1 + len(self.other_kinds)), (self.cache_pattern, len(self.caches))
        for pattern, kinds in patterns:
            known = {chr(_FIRST_KIND + kind) for kind in range(kinds)}
            if len(pattern) not in (0, self.layer_count) or not known.issuperset(pattern):
                raise ValueError("the pattern does not describe the layers")

    def layer_at(self, index: int) -> LayerShape:
        kind = _kind_at(self.pattern, index)
        return self.other_kinds[kind - 1] if kind else self.layer

    def cache_at(self, index: int) -> KVCacheSpec:
        if self.caches:
            return self.caches[_kind_at(self.cache_pattern, index)]
        if self.layer_at(index).state_size:
            return KVCacheSpec()
        return KVCacheSpec(self.kv_heads, self.head_dim, self.value_dim or self.head_dim)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in (self.layer, *self.other_kinds))

    @property
    def is_encoder(self) -> bool:
        return bool(self.pooling and self.pooling.encoder)

    @property
    def window(self) -> int:
        """The largest attention window, or 0 if every layer keeps all its tokens."""
        return max((cache.window for cache in self.caches), default=0)

    def at_level(self, feature_level: int) -> "ModelShape":
        """The model as a runtime of this feature level serves it."""
        if feature_level < FeatureLevel.ADAPTERS and self.vision:
            return replace(self, vision=None).at_level(feature_level)
        if feature_level >= FeatureLevel.KV_CACHE_SPECS or not self.caches:
            return self
        first, *others = (replace(kind, experts=None) for kind in (self.layer, *self.other_kinds))
        return replace(
            self,
            layer=first,
            other_kinds=tuple(others),
            max_context=self.short_context or self.max_context,
            caches=(),
            cache_pattern="",
            short_context=0,
        )

    def parts(self, ranges: Iterable[LayerRange], images: bool = False) -> list[str]:
        """The modules that a stage with these layers holds.

        The first layer also needs the embedding, and for `images` the vision tower. The last needs
        the final norm and the LM head, or what a pooling model has in their place.
        """
        indices = sorted({index for layers in ranges for index in layers.indices})
        tensors = [EMBEDDING] if 0 in indices else []
        if self.layer_count - 1 in indices:
            head = [FINAL_NORM, EMBEDDING if self.tied else HEAD]
            tensors += self.pooling.head_parts if self.pooling else head
        ends = dict.fromkeys(name.removesuffix(".weight") for name in tensors)
        tower = [VISION] if images and self.vision and 0 in indices else []
        return [*(f"model.layers.{index}" for index in indices), *ends, *tower]


class Inspection(msgspec.Struct, frozen=True, omit_defaults=True):
    """The report of `cake inspect`: the model's shape, or the error that prevented reading it."""

    shape: ModelShape | None = None
    reason: str = ""
    message: str = ""
    feature_level: int = 0
    compressed: bytes = b""
    """Takes the place of a report that is too long: its JSON, in zlib's format."""
    draft: ModelShape | None = None
    adapters: tuple[AdapterShape, ...] = ()
    adapter_weights: _Count = 0
    """The `Workload.adapter_weights` of these adapters."""

    def encode(self) -> bytes:
        """Returns JSON that fits in a termination message."""
        plain = msgspec.json.encode(self)
        packed = Inspection(compressed=zlib.compress(plain, 9))
        refusal = Inspection(
            reason="UnsupportedModel",
            message=f"the layers of the model{' and the draft model' * bool(self.draft)} differ "
            f"too much to describe in {MAX_REPORT_BYTES} bytes; {_ALIKE}",
        )
        forms = plain, *map(msgspec.json.encode, (packed, refusal))
        return next(form for form in forms if len(form) <= MAX_REPORT_BYTES)

    @classmethod
    def decode(cls, message: str | bytes) -> "Inspection":
        """Returns an empty report for other text, such as the tail of a crashed container's log."""
        try:
            report = msgspec.json.decode(message, type=cls)
            if report.compressed:
                return msgspec.json.decode(zlib.decompress(report.compressed), type=cls)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError, zlib.error):
            return cls()
        return report


def model_shape(checkpoint: Checkpoint) -> ModelShape:
    check_supported(checkpoint.config)
    text = text_config(checkpoint.config)
    config = read_config(text)
    parameters = parameters_of(checkpoint)
    weights = parameters.by_name

    vocabulary = config.vocab_size, config.hidden_size
    settings = pooling_settings(text)
    head = None if settings else EMBEDDING if config.tie_word_embeddings else HEAD
    for name in filter(None, (EMBEDDING, head)):
        _check(weights, name, vocabulary)
    pooling = _pooling_shape(settings, config, weights) if settings else None
    if not pooling or pooling.final_norm:
        _check(weights, FINAL_NORM, (config.hidden_size,))
    specs, by_layer = kv_cache_specs(text), _by_layer(config, weights)
    layers = [_layer_shape(config, i, own, specs[i]) for i, own in enumerate(by_layer)]
    kinds, pattern = _kinds_and_pattern(layers)
    caches, cache_pattern = _kinds_and_pattern(
        [KVCacheSpec() if layer.state_size else specs[i] for i, layer in enumerate(layers)]
    )
    if len(kinds) > MAX_LAYER_KINDS:
        raise not_served(f"the model has over {MAX_LAYER_KINDS} different kinds of layer", _ALIKE)

    return ModelShape(
        family=config.model_type,
        dtype=parameters.dtype,
        layer_count=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        intermediate_size=config.inner_width,
        vocab_size=config.vocab_size,
        max_context=_max_context(config, settings),
        heads=config.num_attention_heads,
        kv_heads=config.kv_heads,
        head_dim=config.key_dim,
        value_dim=config.v_head_dim if config.latent else None,
        tied=config.tie_word_embeddings,
        layer=kinds[0],
        other_kinds=kinds[1:],
        pattern=pattern,
        recurrent=any(layer.state_size for layer in kinds),
        format=parameters.format,
        packed_embedding=weights[EMBEDDING].packed_bytes,
        packed_head=weights[head].packed_bytes if head else 0,
        notes=(*parameters.notes, *_context_notes(config), *_pooling_notes(checkpoint, settings)),
        revision=checkpoint.revision,
        smaller_variants=_smaller_variants(checkpoint),
        caches=caches,
        cache_pattern=cache_pattern,
        short_context=config.short_context,
        pooling=pooling,
        vision=None if pooling else vision_shape(checkpoint),
    )


def _max_context(config: ModelConfig, settings: PoolingSettings | None) -> int:
    """An encoder takes each input in one batch."""
    batch = MAX_GPU_BATCH_TOKENS if config.model_type in ENCODERS else None
    own = settings.max_tokens if settings else None
    return min(filter(None, (config.max_context, own, batch)))


def _pooling_shape(
    settings: PoolingSettings, config: ModelConfig, weights: Mapping[str, Parameter]
) -> PoolingShape:
    def size(*parts: str) -> int:
        prefixes = tuple(f"{part}." for part in parts)
        own = (w for name, w in weights.items() if name != EMBEDDING and name.startswith(prefixes))
        return sum(math.prod(weight.shape) for weight in own)

    if reranks := settings.task == "rerank":
        _check(weights, SCORE, (1, config.hidden_size))
    dimensions = config.hidden_size
    for name in (f"{dense_name(index)}.weight" for index in range(len(settings.dense))):
        outputs = math.prod(weights[name].shape[:1]) if name in weights else 0
        _check(weights, name, (max(outputs, 1), dimensions))
        dimensions = outputs
    encoder = config.model_type in ENCODERS
    shape = PoolingShape(
        settings.task,
        1 if reranks else dimensions,
        encoder,
        settings.mode,
        input_weights=size(EMBEDDING.removesuffix(".weight")),
        final_norm=not encoder or config.model_type == "modernbert",
        dense_layers=len(settings.dense),
    )
    return replace(shape, head_weights=size(*shape.head_parts))


def _smaller_variants(checkpoint: Checkpoint) -> tuple[tuple[str, int], ...]:
    """Leaves out those under 4 bits, which are widened in memory."""
    own = checkpoint.variants.get(checkpoint.variant, 0)
    smaller = [v for v in checkpoint.variants.items() if v[1] < own and not _WIDENED.search(v[0])]
    return tuple(reversed(smaller[:_MAX_VARIANTS]))


def _pooling_notes(checkpoint: Checkpoint, settings: PoolingSettings | None) -> tuple[str, ...]:
    if cause := checkpoint.config.get(NOT_POOLED):
        return (f"the model generates text, and gives no embeddings: {cause!s:.400}",)
    return settings.notes if settings else ()


def _context_notes(config: ModelConfig) -> list[str]:
    if config.max_context == config.max_position_embeddings - config.first_position:
        return []
    return [
        f"this model's sparse attention is served only where it equals dense attention, "
        f"so its context is at most {config.max_context:,} tokens"
    ]


def _kinds_and_pattern(layers: Sequence[_Kind]) -> tuple[tuple[_Kind, ...], str]:
    marks = {kind: chr(_FIRST_KIND + number) for number, kind in enumerate(dict.fromkeys(layers))}
    return tuple(marks), "".join(marks[layer] for layer in layers) if len(marks) > 1 else ""


def _kind_at(pattern: str, index: int) -> int:
    return ord(pattern[index]) - _FIRST_KIND if pattern else 0


def _by_layer(config: ModelConfig, weights: Mapping[str, Parameter]) -> list[dict[str, Parameter]]:
    count = config.num_hidden_layers
    layers: list[dict[str, Parameter]] = [{} for _ in range(count)]
    for name, weight in weights.items():
        if match := _LAYER_TENSOR.fullmatch(name):
            if (index := int(match[1])) < count:
                layers[index][name] = weight
            elif index >= count + config.num_nextn_predict_layers:
                raise _mismatch(f"{name!r:.100} lies past the model's {count} layers")
    return layers


def _layer_shape(
    config: ModelConfig, index: int, weights: Mapping[str, Parameter], cache: KVCacheSpec
) -> LayerShape:
    recurrent = config.state_size > 0 and any(".conv1d." in name for name in weights)
    if cache.heads and not recurrent:
        sizes = {"num_key_value_heads": cache.heads, "head_dim": cache.key_dim}
        module, wanted = msgspec.structs.replace(config, **sizes).attention_matrix()
        attention = "mixer" if config.attention_layers else "self_attn"
        _check(weights, f"model.layers.{index}.{attention}.{module}.weight", wanted)
    elif not weights:
        raise _mismatch(f"the weights lack model.layers.{index}")
    floats = {name: weight.shape for name, weight in weights.items() if not weight.packed_bytes}
    matrices = {name: s for name, s in floats.items() if len(s) > 1 and is_matrix(name)}
    matrix_weights = sum(map(math.prod, matrices.values()))
    sizes = {name: w.packed_bytes or 2 * math.prod(w.shape) for name, w in weights.items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    return LayerShape(
        matrix_weights=matrix_weights,
        matrix_rows=sum(_rows(config, *matrix) for matrix in matrices.items()),
        other_weights=sum(map(math.prod, floats.values())) - matrix_weights,
        packed_bytes=sum(weight.packed_bytes for weight in weights.values()),
        idle_share=round((1 - config.active_share) * experts / (sum(sizes.values()) or 1), 6),
        state_size=config.state_size * recurrent,
        experts=_experts_shape(config, weights),
    )


def _experts_shape(config: ModelConfig, weights: Mapping[str, Parameter]) -> LayerShape | None:
    own = {name: w for name, w in weights.items() if ".experts." in name and is_matrix(name)}
    floats = {name: weight.shape for name, weight in own.items() if not weight.packed_bytes}
    rows = sum(_rows(config, *matrix) for matrix in floats.items())
    packed = sum(weight.packed_bytes for weight in own.values())
    return LayerShape(sum(map(math.prod, floats.values())), rows, 0, packed) if own else None


def _rows(config: ModelConfig, name: str, shape: tuple[int, ...]) -> int:
    """A stack of experts may be [experts, inputs, outputs], which the hidden size's axis shows."""
    transposed = len(shape) == 3 and shape[1 + name.endswith("down_proj")] == config.hidden_size
    return shape[0] * shape[2] if transposed else math.prod(shape[:-1])


def _check(weights: Mapping[str, Parameter], name: str, shape: tuple[int, ...]) -> None:
    if name not in weights:
        raise _mismatch(f"the weights lack {name}")
    if weights[name].shape != shape:
        raise _mismatch(f"{name} has the shape {weights[name].shape}, not {shape}")


def _mismatch(problem: str) -> CakeError:
    return CakeError(
        f"config.json and the weights disagree: {problem}; take both from the same model",
        "InvalidModel",
    )

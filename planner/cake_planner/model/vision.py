"""Finds a checkpoint's vision tower, and its sizes."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint, TensorInfo
from cake_planner.model.families import text_config
from cake_planner.model.formats import FLOATS, Shape, format_of, packed_weight
from cake_planner.model.vision_limits import KEPT_TOKENS, TILE_PATCHES, TILED
from cake_planner.model.vision_limits import MAX_PATCHES as MAX_PATCHES
from cake_planner.model.vision_limits import VISION as VISION

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]
_Size = Annotated[int, msgspec.Meta(gt=0, lt=2**16)]

_TOWER = re.compile(
    r"(?:model\.)?((?:visual|vision_(?:tower|model|embedder)|embed_vision|multi_modal_projector"
    r"|connector)\..*)"
)
_RENAMED = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
}
_UNIFIED_PROJECTION = {
    "embed_vision.embedding_projection.": "embed_vision.multimodal_embedder.embedding_projection."
}
_HIDDEN_COPIES, _MLP_COPIES = 8, 3
"""How many tensors of each width a layer holds at once, with attention's and RoPE's temporaries."""


class VisionShape(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """The sizes of a vision tower with its projector. It is never quantised in memory."""

    weights: _Count
    activations: _Count
    """The most numbers that it holds while it encodes an image, with the features that are kept."""
    layers: _Count = 1
    """How many layers take its features. The first stage must hold them all."""


class _Sizes(msgspec.Struct, frozen=True):
    """What memory depends on in a `vision_config`."""

    hidden_size: _Size
    intermediate_size: _Size
    patch_size: Annotated[int, msgspec.Meta(gt=0, le=256)]
    image_size: _Size = 1
    pooling_kernel_size: _Size = 3
    mm_embed_dim: _Size = 1
    deepstack_visual_indexes: Annotated[tuple[int, ...], msgspec.Meta(max_length=64)] = ()


class _Family(NamedTuple):
    defaults: _Sizes
    """Those of transformers."""
    masks: int = 0
    """How many numbers its attention mask takes for each pair of patches."""


_QWEN3_5 = _Family(_Sizes(1152, 4304, 16))
_QWEN3_VL = _Family(_Sizes(1152, 4304, 16, deepstack_visual_indexes=(8, 16, 24)))
_SMOLVLM = _Family(_Sizes(1152, 3072, 32, 224))
VISION_FAMILIES = {
    "gemma3": _Family(_Sizes(768, 3072, 16, 224)),
    "gemma4": _Family(_Sizes(768, 3072, 16)),
    "gemma4_unified": _Family(_Sizes(1, 1, 16, mm_embed_dim=3840)),
    "idefics3": _SMOLVLM,
    "mistral3": _Family(_Sizes(1024, 4096, 16), masks=2),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "smolvlm": _SMOLVLM,
}


def tower_tensors(checkpoint: Checkpoint) -> dict[str, TensorInfo]:
    """The tensors of the part VISION, each named `vision.` and its path in transformers' model."""
    family = str(checkpoint.config.get("model_type"))
    renamed = _RENAMED | (_UNIFIED_PROJECTION if family == "gemma4_unified" else {})
    tensors = {}
    for stored, tensor in checkpoint.tensors.items() if family in VISION_FAMILIES else ():
        if match := _TOWER.fullmatch(stored):
            path = match[1]
            for old, new in renamed.items():
                path = path.replace(old, new)
            tensors[f"{VISION}.{path}"] = tensor
    return tensors


def vision_shape(checkpoint: Checkpoint) -> VisionShape | None:
    """Returns None unless the checkpoint has a tower that can be served."""
    with suppress(CakeError):
        return _vision_shape(checkpoint)
    return None


def why_no_vision(checkpoint: Checkpoint) -> str:
    """Why the tower that config.json describes cannot be served, or else the empty string."""
    try:
        if checkpoint.config.get("vision_config"):
            _vision_shape(checkpoint)
    except CakeError as error:
        return str(error)
    return ""


def rope_sections(config: Mapping[str, Any]) -> tuple[int, ...]:
    """Under M-RoPE, how many of RoPE's pairs follow the time, the height and the width."""
    family, text = str(config.get("model_type")), config.get("text_config")
    if not (family.startswith("qwen3") and family in VISION_FAMILIES and isinstance(text, dict)):
        return ()
    match text.get("rope_scaling") or text.get("rope_parameters"):
        case {"mrope_section": [int(time), int(height), int(width)]}:
            return time, height, width
    return (24, 20, 20) if family.startswith("qwen3_vl") else (11, 11, 10)


def _vision_shape(checkpoint: Checkpoint) -> VisionShape:
    config, tensors = checkpoint.config, tower_tensors(checkpoint)
    if (family := str(config.get("model_type"))) not in VISION_FAMILIES:
        served = ", ".join(VISION_FAMILIES)
        raise CakeError(f"the vision tower of {family!r:.60} is not served; use one of {served}")
    if not (tensors and config.get("vision_config")):
        raise CakeError("the checkpoint lacks its vision tower's tensors; use the original model")
    if not all(tensor.file for tensor in tensors.values()):
        raise CakeError("the bundle lacks the vision tower; run `cake split` again")
    text, sizes = text_config(config), _sizes(config)
    if not 0 < (patches := _most_patches(family, sizes)) <= MAX_PATCHES:
        raise CakeError(f"the vision tower must take 1 to {MAX_PATCHES} patches; use another model")
    counts = {name: math.prod(shape) for name, shape in _shapes(tensors, text).items()}
    deepstack = sizes.deepstack_visual_indexes if family.startswith("qwen3_vl") else ()
    layers, hidden = 1 + len(deepstack), max(sizes.hidden_size, sizes.mm_embed_dim)
    # Qwen gives each patch twice, as two frames. Scaling and normalising the pixels copies them.
    pixels = 3 * sizes.patch_size**2 * max(2, _joined_patches(family, sizes))
    each_patch = _HIDDEN_COPIES * hidden + _MLP_COPIES * sizes.intermediate_size + 3 * pixels
    mask = VISION_FAMILIES[family].masks * patches**2
    # Features are in the cache, in the tower's output and in the batch.
    features = 3 * KEPT_TOKENS * layers * _text_width(checkpoint)
    # A CPU widens one matrix at a time, and holds every table in float32.
    widened = max(counts.values()) + sum(n for name, n in counts.items() if "pos" in name)
    activations = patches * each_patch + mask + features + widened
    return VisionShape(sum(counts.values()), activations, layers)


def _sizes(config: Mapping[str, Any]) -> _Sizes:
    defaults = msgspec.structs.asdict(VISION_FAMILIES[config["model_type"]].defaults)
    try:
        return msgspec.convert(defaults | config["vision_config"], _Sizes)
    except (TypeError, msgspec.ValidationError) as error:
        raise CakeError(
            f"vision_config in config.json is malformed ({error}); restore the original file"
        ) from None


def _most_patches(family: str, sizes: _Sizes) -> int:
    """The most patches that the tower takes at once."""
    if family not in TILED:
        return MAX_PATCHES // _joined_patches(family, sizes)
    square = (sizes.image_size // sizes.patch_size) ** 2
    return square and max(square, TILE_PATCHES)


def _joined_patches(family: str, sizes: _Sizes) -> int:
    """How many patches the image processor joins into one."""
    return sizes.pooling_kernel_size**2 if family == "gemma4_unified" else 1


def _shapes(tensors: Mapping[str, TensorInfo], text: Mapping[str, Any]) -> dict[str, Shape]:
    """The shape of each parameter. One that is stored quantised is expanded when it is loaded."""
    stored, format = {name: tensor.shape for name, tensor in tensors.items()}, format_of(text)
    shapes = {name: stored[name] for name, tensor in tensors.items() if tensor.dtype in FLOATS}
    for name in stored.keys() - shapes:
        weight = f"{name.rpartition('.')[0]}.weight"
        if not (packed := format and packed_weight(format, weight, stored.get)):
            raise CakeError(
                "the vision tower is quantised in a format that is not served; use a checkpoint "
                "that keeps it in floats"
            )
        shapes[weight] = packed.shape
    return shapes


def _text_width(checkpoint: Checkpoint) -> int:
    """The text model's hidden size, which config.json may leave to a default."""
    norms = (t for name, t in checkpoint.tensors.items() if name.endswith("model.norm.weight"))
    return max((math.prod(tensor.shape) for tensor in norms), default=0)

"""Reads and checks an image's data, which `image_inputs.py` describes.

On a GPU, an index beyond one of the tower's tables would end the process. So the host checks every
size and position first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from cake_planner.model.vision_limits import MAX_PATCHES

Arguments = dict[str, Tensor]
_SCALING = "pixel_scale", "pixel_offset"


class BadImage(Exception):
    pass


class TowerInput(NamedTuple):
    arguments: Arguments
    """Those of `get_image_features`, with `pixel_values` still as bytes."""
    scale: Tensor
    offset: Tensor
    is_feature: Tensor

    def on(self, device: torch.device, dtype: torch.dtype) -> Arguments:
        arguments = {name: tensor.to(device) for name, tensor in self.arguments.items()}
        pixels = arguments["pixel_values"] * self.scale.to(device)
        return arguments | {"pixel_values": pixels.add_(self.offset.to(device)).to(dtype)}


def read_input(data: bytes, config: Any) -> TowerInput:
    """`config` is transformers' config of the whole model."""
    try:
        tensors = load(data)
    except (SafetensorError, KeyError, ValueError):
        raise BadImage("its data is missing or damaged") from None
    pixels = _take(tensors, "pixel_values", torch.uint8)
    scale, offset = (_take(tensors, name, torch.float32) for name in _SCALING)
    is_feature = _take(tensors, "is_feature", torch.bool)
    for factor in scale, offset:
        pairs = zip(reversed(factor.shape), reversed(pixels.shape), strict=False)
        fits = factor.ndim <= pixels.ndim and all(own in (1, size) for own, size in pairs)
        require(fits, "its pixels' scale has the wrong shape")
    arguments = _READERS[config.model_type](pixels, tensors, config)
    require(not tensors, "it has a tensor that the vision tower does not take")
    return TowerInput({"pixel_values": pixels} | arguments, scale, offset, is_feature)


def require(rule: bool, problem: str) -> None:
    if not rule:
        raise BadImage(problem)


def _gemma3(pixels: Tensor, _: Arguments, config: Any) -> Arguments:
    side = config.vision_config.image_size
    _require_shape(pixels, 1, 3, side, side)
    return {}


def _smolvlm(pixels: Tensor, tensors: Arguments, config: Any) -> Arguments:
    side = config.vision_config.image_size
    _require_shape(pixels, 1, 1, 3, side, side)
    if (mask := tensors.pop("pixel_attention_mask", None)) is not None:
        require(bool(mask.all()), "its tile is padded")
    return {}


def _mistral3(pixels: Tensor, tensors: Arguments, config: Any) -> Arguments:
    sizes = _take(tensors, "image_sizes", torch.int64)
    _require_shape(sizes, 1, 2)
    (height, width), patch = sizes[0].tolist(), config.vision_config.patch_size
    _require_shape(pixels, 1, 3, height, width)
    _require_grid(height / patch, width / patch, config.spatial_merge_size)
    return {"image_sizes": sizes}


def _qwen(pixels: Tensor, tensors: Arguments, config: Any) -> Arguments:
    grid, vision = _take(tensors, "image_grid_thw", torch.int64), config.vision_config
    _require_shape(grid, 1, 3)
    frames, rows, columns = grid[0].tolist()
    require(frames == 1, "it is a video")
    _require_grid(rows, columns, vision.spatial_merge_size)
    _require_shape(pixels, rows * columns, 3 * vision.temporal_patch_size * vision.patch_size**2)
    return {"image_grid_thw": grid}


def _gemma4(pixels: Tensor, tensors: Arguments, config: Any) -> Arguments:
    """Each patch has its column and row. Those that pad the image have -1, and are dropped."""
    positions, vision = _take(tensors, "image_position_ids", torch.int64), config.vision_config
    if config.model_type == "gemma4_unified":  # It merges the patches before the tower.
        joined, merged, table = vision.pooling_kernel_size, 1, vision.mm_posemb_size
    else:
        joined, merged, table = 1, vision.pooling_kernel_size, vision.position_embedding_size
    padded = positions.numel() // 2
    _require_shape(positions, 1, padded, 2)
    _require_shape(pixels, 1, padded, 3 * (joined * vision.patch_size) ** 2)
    is_real = (positions[0] != -1).any(1)
    real = positions[0, is_real]
    require(len(real) > 0 and bool(((real >= 0) & (real < table)).all()), "a patch is outside it")
    columns, rows = (real.amax(0) + 1).tolist()
    _require_grid(rows * joined, columns * joined, joined * merged)
    require(len(real) == len(real.unique(dim=0)) == rows * columns, "its patches do not fill it")
    return {"pixel_values": pixels[:, is_real], "image_position_ids": real[None]}


_READERS: dict[str, Callable[[Tensor, Arguments, Any], Arguments]] = {
    "gemma3": _gemma3,
    "mistral3": _mistral3,
    **dict.fromkeys(("gemma4", "gemma4_unified"), _gemma4),
    **dict.fromkeys(("idefics3", "smolvlm"), _smolvlm),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), _qwen),
}
"""Each takes its family's own tensors out of the file's, and returns them as arguments."""


def _take(tensors: Arguments, name: str, dtype: torch.dtype) -> Tensor:
    require(name in tensors and tensors[name].dtype == dtype, f"it lacks {name} as {dtype}")
    return tensors.pop(name)


def _require_shape(tensor: Tensor, *shape: int) -> None:
    require(tensor.shape == shape, f"a tensor of it does not have the shape {list(shape)}")


def _require_grid(rows: float, columns: float, merged: int) -> None:
    """The tower merges squares of patches, with `merged` on a side."""
    whole = min(rows, columns) > 0 and rows % merged == columns % merged == 0
    require(whole, "its size is not a whole number of tokens")
    require(rows * columns <= MAX_PATCHES, f"it has over {MAX_PATCHES} patches")

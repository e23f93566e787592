"""The form in which a master sends the first stage an image: the vision tower's input.

It is a safetensors file. `pixel_values` is uint8, as the model's image processor has resized and
arranged it, and the tower takes `pixel_values * pixel_scale + pixel_offset`. `is_feature` marks the
span's positions that take a feature. Any other tensor is an argument of `get_image_features`.
"""

from collections.abc import Mapping
from typing import Any

import numpy
from numpy.typing import NDArray
from safetensors.numpy import load, save

Arrays = dict[str, NDArray[Any]]


def pack(
    arguments: Mapping[str, NDArray[Any]],
    scale: NDArray[numpy.float32],
    offset: NDArray[numpy.float32],
    is_feature: NDArray[numpy.bool_],
) -> bytes:
    arrays = {**arguments, "pixel_scale": scale, "pixel_offset": offset, "is_feature": is_feature}
    return save({name: numpy.ascontiguousarray(array) for name, array in arrays.items()})


def unpack(data: bytes) -> tuple[Arrays, NDArray[numpy.bool_]]:
    """Returns the arguments of `get_image_features`, and `is_feature`."""
    arrays = load(data)
    scale, offset, is_feature = map(arrays.pop, ("pixel_scale", "pixel_offset", "is_feature"))
    return arrays | {"pixel_values": arrays["pixel_values"] * scale + offset}, is_feature

"""Finds a checkpoint's vision tower, and its sizes."""

from typing import Annotated

import msgspec

from cake_planner.model.checkpoint import Checkpoint

VISION = "vision"
"""The name of the part that holds the tower and its projector."""

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**48)]


class VisionShape(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """The sizes of a vision tower with its projector. It is never quantised."""

    weights: _Count
    activations: _Count
    """The most numbers that it holds while it encodes an image, with the features that are kept."""
    layers: _Count = 1
    """How many layers take its features. The first stage must hold them all."""


def vision_shape(checkpoint: Checkpoint) -> VisionShape | None:
    return None

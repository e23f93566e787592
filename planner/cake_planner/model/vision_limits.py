"""What the planner, the API and a worker's model code all know of a vision tower."""

VISION = "vision"
"""The name of the part that holds the tower and its projector."""
MAX_PATCHES = 12288
"""The most patches of one image. Qwen's processor allows more, so the API scales an image down."""
TILED = ("gemma3", "idefics3", "smolvlm")
"""Families whose tower takes squares of one size."""
TILE_PATCHES = 4096
"""Such tiles are encoded together, up to this many patches."""
KEPT_TOKENS = 4096
"""The features of this many image tokens stay cached. One image has no more."""

"""Feature levels, which tell the operator what a runtime image can do.

A cluster keeps its image when the operator is upgraded, so its pod templates follow that image's
level. `cake inspect` and `/status` report it, and a runtime that reports none has level 0.
"""

from enum import IntEnum


class FeatureLevel(IntEnum):
    FIRST_RELEASE = 0
    API_KEY_FILE = 1
    """The master reads its API keys from a file, and again when that changes."""
    KV_CACHE_SPECS = 2
    """The KV cache keeps latent vectors and windows, can be int8, and is sized apart from the
    context. Experts can stay in the host's memory."""
    CLIENT_PROTOCOLS = 3
    """The master takes `--cors-origin` and `--strict`. Workers score prompts, and hold back end
    tokens for `min_tokens`."""
    GATEWAY = 4
    """`cake gateway` exists. The master resumes replies, and reports its idle time. Workers take
    `CAKE_KERNEL_CACHE`."""
    SPECULATION = 5
    """`--draft` and `--tensor-parallel` exist. Workers drop cancelled batches, time their steps,
    and take a step as what has changed."""
    ADAPTERS = 6
    """`--adapter` exists. Workers apply LoRA adapters, read images and pool hidden states."""


FEATURE_LEVEL = int(max(FeatureLevel))
"""The level of this runtime."""

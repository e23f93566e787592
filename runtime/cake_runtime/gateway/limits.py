"""How long and how many requests may wait for a master."""

from dataclasses import dataclass

WAIT_SECONDS = 600
"""Waking may have to download weights. This is also the default timeout of OpenAI's clients."""
MAX_WAITING = 1024


@dataclass
class WaitLimits:
    seconds: float = WAIT_SECONDS
    requests: int = MAX_WAITING
    """For each model."""
    closed: bool = False
    """Set when the gateway shuts down."""

"""What the planner and the master know of a LoRA adapter. `adapter_reader.py` reads one."""

from dataclasses import dataclass

import msgspec

MAX_RANK = 512
RANK_MULTIPLE = 16
"""A stage pads a rank to a multiple of at most this."""


@dataclass(frozen=True)
class AdapterInfo:
    name: str
    digest: str
    """It changes whenever the adapter's weights or scales do."""


class AdapterShape(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """What a plan needs of an adapter."""

    name: str
    rank: int
    """The largest rank of any module."""
    revision: str = ""
    """The commit, for an adapter from the Hub."""

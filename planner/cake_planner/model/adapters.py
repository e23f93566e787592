"""Reads and checks a LoRA adapter that peft has saved."""

from dataclasses import dataclass

import msgspec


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

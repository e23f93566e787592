"""What rank 0 tells its followers. They answer each command but `Step` and `Cancel` once.

Commands are pickled. They pass only through a socket pair, to a child that runs the same code.
"""

import io
import pickle
from dataclasses import dataclass
from types import NoneType
from typing import Any

from cake_planner.layers import LayerRange
from cake_planner.model.memory import Workload
from cake_runtime.model.forward_batch import PackedBatch
from cake_runtime.model.lora import Adapter, LoraWeights
from cake_runtime.weights.fetch import Fetcher
from cake_runtime.weights.source import CheckpointWeights


@dataclass(frozen=True)
class Describe:
    """Asks for a `DeviceReport`."""


@dataclass(frozen=True)
class Open:
    """Replaces the stage with an empty one."""

    config: dict[str, Any]
    layouts: dict[str, str]
    workload: Workload
    eager: bool


@dataclass(frozen=True)
class Hold:
    """Calls `Stage.hold`, and asks for the backend's lost paths."""

    weights: CheckpointWeights
    """Rank 0 has fetched and verified them. A follower reads the same versions of the files."""
    ranges: list[LayerRange]
    blocks: int
    slots: int
    window_blocks: int
    adapters: list[Adapter] | None
    """They are whole, and each rank cuts its share. None keeps those of the last `Hold`."""


@dataclass(frozen=True)
class Release:
    keep: list[str]


@dataclass(frozen=True)
class Step:
    layers: LayerRange
    batch: PackedBatch


@dataclass(frozen=True)
class Cancel:
    """Stops a `Hold` early, if one is still running."""


Command = Describe | Open | Hold | Release | Step | Cancel


def encode(command: object) -> bytes:
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = {
        Fetcher: lambda _: (NoneType, ()),  # Only rank 0 downloads.
        # A view would take its whole storage along.
        LoraWeights: lambda own: (LoraWeights, (own.a.clone(), own.b.clone())),
    }
    pickler.dump(command)
    return buffer.getvalue()

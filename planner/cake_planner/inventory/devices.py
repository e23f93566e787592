"""The devices that a stage can run on, and estimates of their memory bandwidth."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import lru_cache
from typing import TypeVar

from cake_planner.errors import CakeError
from cake_planner.inventory.products import DATASHEETS
from cake_planner.model.memory import GIB, MIB, usable_bytes
from cake_planner.model.shape import ModelShape

GB_PER_SECOND = 10**9
NCCL_BYTES = 512 * MIB
"""An estimate of NCCL's buffers and kernels on each GPU of a stage with several ranks."""

Figure = TypeVar("Figure")


@dataclass(frozen=True, slots=True)
class Device:
    """A whole GPU, a shared GPU, a MIG slice or a node's CPU, on which one stage can run.

    Under tensor parallelism it stands for all the stage's ranks, and the sizes are those of one.
    """

    node: str
    slot: int
    """Distinguishes the devices of a node. It is not a CUDA ordinal: the kubelet picks the GPU."""
    kind: str
    """gpu, cpu or unified."""
    product: str
    memory_bytes: int
    usable_bytes: int
    bandwidth: float
    """Bytes per second."""
    resource: str = ""
    """The extended resource that a pod requests to get this device, or the DeviceClass and UUID
    that it claims (see `resource_slices.py`). It is empty for a CPU."""
    measured: bool = False
    """Whether the bandwidth was measured by a profile rather than estimated."""
    plausible_bytes: int | None = None
    """The most memory that the product can have, if `memory_bytes` is more than that."""
    shared: bool = False
    """Whether others may use the card's memory too: it is time-sliced, or the user has named the
    memory to take."""
    host_bytes: int = 0
    """A GPU's share of its node's memory, for offloaded experts."""
    ranks: int = 1
    delay: float = 0.0
    """The measured seconds from the master to the node, if that is more than on a LAN."""
    share: str = field(default="", compare=False)
    """What the node has in place of equal whole GPUs, such as `MIG slices`."""
    draft: ModelShape | None = field(default=None, compare=False)
    """The draft model that a plan puts here. It stays the same device."""

    @property
    def rank_bandwidth(self) -> float:
        """The ranks of a CPU read the same memory."""
        return self.bandwidth / (self.ranks if self.kind == "cpu" else 1)

    def with_ranks(self, ranks: int) -> "Device":
        """That many GPUs like this one, or this CPU divided among that many processes."""
        if self.kind == "cpu":
            memory, usable = (
                n * self.ranks // ranks for n in (self.memory_bytes, self.usable_bytes)
            )
            return replace(self, ranks=ranks, memory_bytes=memory, usable_bytes=usable)
        usable = self.usable_bytes + NCCL_BYTES * ((self.ranks > 1) - (ranks > 1))
        return replace(self, ranks=ranks, usable_bytes=max(usable, 1))

    def doubted(self) -> "Device":
        """This device with no more usable memory than its product can have."""
        if self.plausible_bytes is None:
            return self
        most = usable_bytes(self.kind, self.plausible_bytes) - NCCL_BYTES * (self.ranks > 1)
        return replace(self, usable_bytes=min(self.usable_bytes, most))


class SkipCause(IntEnum):
    """Why a node is skipped. The causes that a user is likeliest to act on come first."""

    HELD = 0
    FAULT = 1
    UNAVAILABLE = 2
    TAINT = 3
    OTHER_POOL = 4
    NO_GPU = 5


class Unusable(CakeError):
    """The error that skips a node for another cause than a fault of its labels or GPUs."""

    def __init__(self, message: str, cause: SkipCause) -> None:
        super().__init__(message)
        self.cause = cause


def cause_of(error: CakeError) -> SkipCause:
    return error.cause if isinstance(error, Unusable) else SkipCause.FAULT


@dataclass(frozen=True, slots=True)
class SkippedNode:
    """A node that the planner cannot use, and the reason."""

    node: str
    reason: str
    has_gpu: bool
    cause: SkipCause = SkipCause.FAULT


@dataclass(frozen=True, slots=True)
class MemoryCeiling:
    """Observed memory limits for each device of a node whose labels overstate its memory."""

    usable_bytes: int | None = None
    """The usable memory from a worker's `/status`. No further reserve is subtracted from it."""
    card_bytes: int | None = None
    """The memory of the smallest GPU model, if the node's labels have shown several models.

    An override in `placement.nodes` takes precedence.
    """


def look_up_product(table: Mapping[str, Figure], product: str) -> Figure | None:
    """Returns the value of the first entry whose words all occur in the product name."""
    words = set(re.findall("[a-z0-9]+", product.lower()))
    if words & {"mig", "laptop"}:  # Both are slower than the GPU that they are named after.
        return None
    return next((value for name, value in table.items() if words.issuperset(name.split())), None)


@lru_cache(maxsize=1024)
def bandwidth_of(kind: str, product: str, memory_bytes: int) -> float:
    """Returns bytes per second from the table, or else assumes that larger GPUs are faster."""
    if kind == "cpu":
        return 50 * GB_PER_SECOND
    if listed := look_up_product(DATASHEETS, product):
        return listed.gb_per_second * GB_PER_SECOND
    if kind == "unified":
        return 200 * GB_PER_SECOND
    return min(max(25 * round(memory_bytes / GIB), 100), 2000) * GB_PER_SECOND


@lru_cache(maxsize=1024)
def most_memory(product: str) -> int | None:
    """The most bytes that a product can have, from the last size in its name or from the table."""
    if sizes := re.findall(r"\b([0-9]{1,4})gb\b", product.lower()):
        return int(sizes[-1]) * GIB
    listed = look_up_product(DATASHEETS, product)
    return listed.most_gib * GIB if listed else None

"""What a device's ranks, draft model and link add to a stage's memory and time."""

import math
from functools import lru_cache

from cake_planner.inventory.devices import Device
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.draft import draft_bytes, draft_workload
from cake_planner.model.memory import Workload
from cake_planner.model.shape import ModelShape
from cake_planner.model.tensor_parallel import rank_shape

GPU_RING_STEP_SECONDS = 10e-6
CPU_RING_STEP_SECONDS = 5e-6
"""One step of a ring all-reduce of one token's hidden state. The GPU's is not measured."""
DRAFT_STEPS = 3
"""The draft model's steps for each pass through the pipeline."""

_rank_shape = lru_cache(maxsize=64)(rank_shape)


def shape_on(shape: ModelShape, ranks: int) -> ModelShape:
    """What each of these ranks holds."""
    return shape if ranks == 1 else _rank_shape(shape, ranks)


def all_reduce_seconds(device: Device) -> float:
    """For one token in one layer, which sums the ranks' outputs after attention and the MLP."""
    step = CPU_RING_STEP_SECONDS if device.kind == "cpu" else GPU_RING_STEP_SECONDS
    return 2 * 2 * (device.ranks - 1) * step


def draft_memory(shape: ModelShape, device: Device, workload: Workload) -> int:
    """What the draft model takes from the memory of a rank. It is 0 on every other device."""
    if not device.draft:
        return 0
    size = draft_bytes(device.draft, draft_workload(device.draft, shape, workload))
    return rank_draft_bytes(size, device.kind, device.ranks)


def rank_draft_bytes(size: int, kind: str, ranks: int) -> int:
    """With its process. On GPUs the first rank holds it all, and a CPU's ranks divide the rest."""
    if kind == "cpu":
        return math.ceil((size + memory.PROCESS_BYTES) / ranks)
    return size + memory.CONTEXT_BYTES


def draft_seconds(shape: ModelShape, device: Device, workload: Workload) -> float:
    """The draft model's time for each pass through the pipeline."""
    if not (draft := device.draft):
        return 0.0
    load, layers = draft_workload(draft, shape, workload), LayerRange(0, draft.layer_count - 1)
    read = memory.read_bytes(draft, load, [layers]) + memory.vocabulary_bytes(draft, load)
    return DRAFT_STEPS * read / device.bandwidth


def link_delay(measured_seconds: float) -> float:
    """Rounds down to a millisecond. Less is noise, or is part of an ordinary hop's time."""
    return math.floor(measured_seconds * 1000) / 1000

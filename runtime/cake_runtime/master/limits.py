"""The token budget and the speculation limits of a route, from what its devices can do. Pure."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cake_planner.batching import MAX_BATCH_TOKENS
from cake_planner.inventory.devices import GB_PER_SECOND, bandwidth_of
from cake_planner.layers import LayerRange
from cake_planner.model.formats import typical_bits
from cake_planner.model.memory import Workload, read_bytes
from cake_planner.model.shape import ModelShape
from cake_runtime.link.connection import MAX_FRAME_BYTES
from cake_runtime.link.messages import DeviceReport

DRAFT_ROWS = 6
"""The `BatchLimits.draft_rows` of a CPU, which is also the minimum for any device."""
MAX_DRAFT_ROWS = 64

_BANDWIDTH_PER_DRAFT_ROW = 100 * GB_PER_SECOND
_ROWS_PER_READ = 100
"""In the time that a GPU takes to read 16-bit weights, it can multiply them by about this many
tokens."""
_BATCH_SECONDS = 0.1
"""The longest that a batch of prefill should keep decoding requests waiting."""
_QUICK_STEP_SECONDS = 0.02
"""For a step this short, a 2 ms round trip to the master costs more than losing some drafts."""


@dataclass(frozen=True, slots=True)
class BatchLimits:
    tokens: int = MAX_BATCH_TOKENS
    """The token budget of a batch."""
    draft_rows: int = DRAFT_ROWS
    """Draft tokens fill a batch up to this size. Beyond it, they cost more time than they save."""
    async_scheduling: bool = False
    """A decoding step may be sent before the previous step's tokens have come back."""
    waits_for_drafts: bool = True
    """Whether async scheduling pauses while a batch with draft tokens is in flight. Drafts are
    better when they follow verified tokens."""
    attention_parity: int = sys.maxsize
    """The position at which a token's attention takes as long as the rest of its work."""
    context: int = sys.maxsize
    window: int = 0
    window_blocks: int = 0
    """The size of the windowed layers' own block pool, or 0 if they have none."""
    cancels: bool = False
    """Whether every stage drops a cancelled batch, and reports how long a batch took."""
    images: bool = False
    """Whether the first stage holds a vision tower. A failover may lose it."""

    def token_cost(self, position: int) -> int:
        """How many tokens of the budget one token at this position of a prompt counts as."""
        return 1 + round(position / self.attention_parity)

    def conservative(self) -> "BatchLimits":
        """The limits for a route that has lost a fast path, and so is slower than estimated
        here."""
        return replace(self, tokens=MAX_BATCH_TOKENS, draft_rows=DRAFT_ROWS)

    def for_model(self, shape: ModelShape) -> "BatchLimits":
        """A pooling model has no next step, and an encoder's longest input is one chunk."""
        if not shape.pooling:
            return self
        limits = replace(self, async_scheduling=False)
        if not shape.pooling.encoder:
            return limits
        return replace(limits, tokens=max(self.tokens, self.context), attention_parity=sys.maxsize)


def token_budgets(
    shape: ModelShape, workload: Workload, layers: Sequence[LayerRange], device: DeviceReport
) -> list[int]:
    """The token budgets above the default that suit a device with these layers, memory aside."""
    if not _has_tensor_cores(workload, device):
        return []
    as_floats = read_bytes(shape, workload, layers) * 16 / _weight_bits(shape, workload)
    timely = _BATCH_SECONDS * _ROWS_PER_READ * _bandwidth(device) / as_floats
    framed = MAX_FRAME_BYTES // 2 // (4 * shape.hidden_size)
    most = int(min(timely, framed, device.max_batch_tokens))
    return [MAX_BATCH_TOKENS << n for n in range(1, (most // MAX_BATCH_TOKENS).bit_length())]


def draft_rows(shape: ModelShape, workload: Workload, device: DeviceReport) -> int:
    """The batch size that takes about as long as a single token does."""
    # In a mixture of experts, each further token reads further experts.
    routed = any(layer.idle_share for layer in (shape.layer, *shape.other_kinds))
    if routed or not _has_tensor_cores(workload, device):
        return DRAFT_ROWS
    rows = _bandwidth(device) / _BANDWIDTH_PER_DRAFT_ROW * _weight_bits(shape, workload) / 16
    # Rounded down to a power of two, because a CUDA graph pads the batch up to one.
    return min(max(1 << int(rows).bit_length() >> 1, DRAFT_ROWS), MAX_DRAFT_ROWS)


def waits_for_drafts(
    shape: ModelShape, workload: Workload, layers: Sequence[LayerRange], device: DeviceReport
) -> bool:
    seconds = read_bytes(shape, workload, layers) / _bandwidth(device)
    return device.kind == "cpu" or seconds > _QUICK_STEP_SECONDS


def attention_parity(shape: ModelShape, workload: Workload, device: DeviceReport) -> int:
    """Compares a token's multiplications: one per weight, and `width` per earlier token."""
    layers = [shape.layer_at(index) for index in range(shape.layer_count)]
    packed = 8 / _weight_bits(shape, workload)
    # On a GPU, a prefill batch of a mixture is bound by reading every expert, not by its products.
    weights = sum(
        (layer.matrix_weights + layer.packed_bytes * packed)
        * (1 - layer.idle_share if device.kind == "cpu" else 1)
        for layer in layers
    )
    caches = (shape.cache_at(index) for index in range(shape.layer_count))
    width = shape.heads * sum(c.key_dim + c.value_dim for c in caches if not c.window)
    return max(int(weights / (width or 1)), MAX_BATCH_TOKENS)


def _has_tensor_cores(workload: Workload, device: DeviceReport) -> bool:
    """Whether the device has tensor cores for this dtype, and kernels that take large batches."""
    return device.max_batch_tokens > MAX_BATCH_TOKENS and workload.dtype != "float32"


def _bandwidth(device: DeviceReport) -> float:
    return bandwidth_of(device.kind, device.product, device.memory_bytes)


def _weight_bits(shape: ModelShape, workload: Workload) -> int:
    return typical_bits(shape.format or workload.quantization)

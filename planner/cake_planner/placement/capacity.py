"""Whether stages fit in their memory, and how large a KV cache they leave room for.

The planner asks this of devices that node labels describe, and the master of those that workers
report. Both use these sums, so the master accepts what the planner has planned.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cake_planner.batching import MAX_BATCH_TOKENS
from cake_planner.model import memory
from cake_planner.model.memory import Segments, Workload
from cake_planner.model.shape import ModelShape

HEADROOM_BYTES = 512 * memory.MIB
"""What a KV cache that fills a GPU leaves for cuBLAS's workspaces and the CUDA graphs' pool."""
MAX_KV_BLOCKS = 1 << 19
"""The master keeps a record of each block."""


@dataclass(frozen=True)
class MemoryBudget:
    """The memory of one GPU, MPS share, MIG slice or host, and the stages that draw on it."""

    shape: ModelShape
    workload: Workload
    usable_bytes: int
    stages: Sequence[Segments]
    exclusive: bool = False
    """Whether nothing else needs this memory, so that the KV cache may take all that is left."""
    host_bytes: int = 0
    """The memory of a GPU's host that offloaded experts may take."""
    draft_bytes: Callable[[Workload], int] = field(default=lambda _: 0, compare=False)
    """The part of the memory that a draft model takes, which grows with the context."""

    @cached_property
    def offloaded(self) -> dict[int, int]:
        """The fewest layers whose experts must stay on the host, each with their size."""
        layers: dict[int, int] = {}
        if self.workload.expert_offload and self.host_bytes:
            excess = self._stage_bytes(memory.needed_blocks(self.workload)) - self.usable_bytes
            for index in (i for stage in self.stages for span in stage for i in span.indices):
                if excess > 0 and (size := memory.expert_bytes(self.shape, self.workload, index)):
                    layers[index], excess = size, excess - size
        return layers

    @property
    def offloaded_bytes(self) -> int:
        return sum(self.offloaded.values())

    @property
    def headroom(self) -> int:
        return HEADROOM_BYTES * self.exclusive

    def used_bytes(self, blocks: int, batch_tokens: int = MAX_BATCH_TOKENS) -> int:
        return self._stage_bytes(blocks, batch_tokens) - self.offloaded_bytes

    def _stage_bytes(self, blocks: int, batch_tokens: int = MAX_BATCH_TOKENS) -> int:
        return self.draft_bytes(self.workload) + sum(
            memory.stage_bytes(self.shape, self.workload, stage, blocks, batch_tokens)
            for stage in self.stages
        )

    @property
    def needed_bytes(self) -> int:
        """What the stages take with the smallest KV cache that serves the workload."""
        return self.used_bytes(memory.needed_blocks(self.workload))

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.usable_bytes and self.offloaded_bytes <= self.host_bytes

    @property
    def kv_blocks(self) -> int:
        """How many KV blocks fit beside the weights and activations."""
        return self.kv_blocks_beside(MAX_BATCH_TOKENS)

    def kv_blocks_beside(self, batch_tokens: int) -> int:
        needed = memory.needed_blocks(self.workload)
        if not self.exclusive:
            return self._fitting_blocks(memory.KV_CAP * needed, batch_tokens)
        filling = self._fitting_blocks(MAX_KV_BLOCKS, batch_tokens, self.headroom)
        return max(self._fitting_blocks(needed, batch_tokens), filling)

    def _fitting_blocks(self, most: int, batch_tokens: int, headroom: int = 0) -> int:
        room = self.usable_bytes - headroom
        block = sum(memory.block_bytes(self.shape, self.workload, stage) for stage in self.stages)
        # Beyond the needed blocks, each one takes its full size in windowed layers too.
        for blocks in memory.needed_blocks(self.workload), 0:
            if (spare := room - self.used_bytes(blocks, batch_tokens)) >= 0:
                return min(blocks + spare // block, most) if block else most
        return 0


def least_first_layers(shape: ModelShape, workload: Workload) -> int:
    """The first stage holds every layer that takes features from the vision tower."""
    return max(shape.vision.layers, 1) if workload.images and shape.vision else 1


def pipeline_kv_blocks(budgets: Iterable[MemoryBudget]) -> int:
    """All stages use the same block tables, so the tightest budget sizes every KV cache."""
    return min((budget.kv_blocks for budget in budgets), default=0)

"""Tells what an exception from torch means, where its type does not."""

import torch

from cake_planner.errors import says_out_of_memory


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device could not allocate. Triton's `OutOfResources` is not that."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or says_out_of_memory(error)

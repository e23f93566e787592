"""Tells what an exception from torch means, where its type does not."""

import re

import torch

_OUT_OF_MEMORY = re.compile(
    "out of memory|allocate memory|CUBLAS_STATUS_ALLOC_FAILED"
    # To word its error, torch's allocator asks NVML who else uses the card. A MIG slice may not
    # ask that, and neither may a Jetson, so this assertion is raised in its place.
    "|NVML_SUCCESS == .*INTERNAL ASSERT FAILED.*CUDACachingAllocator"
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether the host or a device could not allocate. Triton's `OutOfResources` is not that."""
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return bool(_OUT_OF_MEMORY.search(str(error).partition("\n")[0]))

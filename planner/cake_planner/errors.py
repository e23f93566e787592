"""The one kind of error that users are meant to read, and what other errors mean."""

import re

_OUT_OF_MEMORY = re.compile(
    "out of memory|allocate memory|CUBLAS_STATUS_ALLOC_FAILED"
    # To word its error, torch's allocator asks NVML who else uses the card. A MIG slice may not
    # ask that, and neither may a Jetson, so this assertion is raised in its place.
    "|NVML_SUCCESS == .*INTERNAL ASSERT FAILED.*CUDACachingAllocator"
)


class CakeError(Exception):
    """A fault that the user can mend. The message names the cause and the way out.

    `reason` is one CamelCase word, fit for a Kubernetes condition.
    """

    def __init__(self, message: str, reason: str = "Invalid") -> None:
        super().__init__(message)
        self.reason = reason


def says_out_of_memory(error: BaseException) -> bool:
    """For an error of torch's whose type does not tell."""
    return bool(_OUT_OF_MEMORY.search(str(error).partition("\n")[0]))

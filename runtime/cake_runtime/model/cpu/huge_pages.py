"""Memory for packed weights, which are read up to a quarter faster from transparent huge pages.

Matrices lie one after another in a large mapping, so that small ones share a huge page.
"""

import mmap
import threading
import weakref
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_MAPPING_BYTES = 256 << 20


class HugePages:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mapping: mmap.mmap | None = None
        self._used = 0

    def allocate(self, size: int) -> Tensor:
        """Bytes whose pages return to the system when the last view of them is gone."""
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(size, dtype=torch.uint8)
        length = size + -size % mmap.PAGESIZE
        with self._lock:
            if self._mapping is None or self._used + length > len(self._mapping):
                self._mapping, self._used = _map(max(length, _MAPPING_BYTES)), 0
            mapping, start = self._mapping, self._used
            self._used += length
        owner = np.frombuffer(mapping, np.uint8, size, start)
        weakref.finalize(owner, _free, mapping, start, length).atexit = False
        return torch.from_numpy(owner)


def _map(size: int) -> mmap.mmap:
    try:
        mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"there is no memory left for {size} bytes of weights") from error
    with suppress(OSError):  # The kernel may be built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def _free(mapping: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # Or the kernel would fill the gap again, to restore a huge page.
        mapping.madvise(mmap.MADV_NOHUGEPAGE, start, length)
    mapping.madvise(mmap.MADV_DONTNEED, start, length)

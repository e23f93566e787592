"""Tunes glibc's allocator for loading weights. With another C library, this does nothing."""

import ctypes

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES = 32 << 20
"""The limit to which glibc raises its threshold by itself, once it has freed a block that large."""


def reuse_freed_memory() -> None:
    """By default, each slab's temporary tensors go back to the system and are faulted in again."""
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_REUSED_BYTES)


def return_freed_memory() -> None:
    if malloc_trim := getattr(_LIBC, "malloc_trim", None):
        malloc_trim(0)

"""A cache of bytes within a memory budget."""

import threading
from collections.abc import Iterable, Mapping

from cachetools import LRUCache

MAX_STORED_BYTES = 128 << 20
_ENTRY_BYTES = 512
"""The memory of an entry's key and bookkeeping."""


class ByteCache:
    """Requests are read on threads, so it has a lock. What was used least recently goes first."""

    def __init__(self, max_bytes: int | None = None) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[str, bytes] = LRUCache(
            max_bytes or MAX_STORED_BYTES, getsizeof=lambda data: len(data) + _ENTRY_BYTES
        )

    def read(self, key: str) -> bytes | None:
        with self._lock:
            return self._entries.get(key)

    def write(self, entries: Mapping[str, bytes]) -> None:
        with self._lock:
            for key, data in entries.items():
                if self._entries.getsizeof(data) <= self._entries.maxsize:
                    self._entries[key] = data

    def remove(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                self._entries.pop(key, None)

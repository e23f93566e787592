"""Adds checksums to Triton's cache on disk, so that a damaged kernel is compiled again.

Triton trusts whatever it finds there. A truncated file would cost a fast path, or end the process.
"""

import hashlib
import json
import os
from pathlib import Path

from triton import knobs
from triton.runtime.cache import FileCacheManager

from cake_runtime.model.kernel_cache import kernel_cache


def use_checked_cache() -> None:
    """What the user has named in TRITON_CACHE_MANAGER or TRITON_CACHE_DIR stays."""
    if "TRITON_CACHE_DIR" not in os.environ and (folder := kernel_cache("triton")):
        os.environ["TRITON_CACHE_DIR"] = str(folder)
    knobs.cache.manager_class = knobs.cache.manager_class or CheckedCache


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """The cached files of one kernel. A file without a matching checksum counts as missing."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        super().__init__(key, override, dump)
        self._written_by_user = override

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        content = data if isinstance(data, bytes) else str(data).encode()
        super().put(_checksum(content), f"{filename}.sha256")
        return str(super().put(content, filename))

    def get_file(self, filename: str) -> str | None:
        path = super().get_file(filename)
        return path if path and (self._written_by_user or _is_intact(path)) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(group), f"{filename}.group")

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Triton's own version omits a missing file, and its caller then fails for lack of it."""
        if not (path := self.get_file(f"{filename}.group")):
            return None
        group: dict[str, str] = json.loads(Path(path).read_bytes())
        return group if all(map(_is_intact, group.values())) else None


def _is_intact(path: str) -> bool:
    try:
        return Path(f"{path}.sha256").read_bytes() == _checksum(Path(path).read_bytes())
    except OSError:
        return False


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()

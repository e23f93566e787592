"""The folder for compiled kernels that outlive a container, if the user has named one."""

import logging
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

VARIABLE = "CAKE_KERNEL_CACHE"
MAX_BYTES = 256 << 20
"""The limit for each kind of kernel."""
_ENTRY = re.compile(r"[0-9a-f]{16}\.so|[A-Z2-7]{52}")
"""A C library, or a folder of Triton's. The folder may also hold the user's files, which stay."""


def kernel_cache(kind: str) -> Path | None:
    """Returns None if the default folder must serve, so that a bad volume costs no fast path."""
    if not (root := os.environ.get(VARIABLE)):
        return None
    folder = Path(root, kind)
    try:
        folder = folder.expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        _remove_oldest(folder)
        fault = _fault(folder)
    except OSError as error:
        fault = error.strerror
    except RuntimeError:
        fault = "there is no such home folder"
    if fault:
        log.warning("Not keeping kernels in %s, which %s names: %s", folder, VARIABLE, fault)
    return None if fault else folder


def _fault(folder: Path) -> str | None:
    if not os.access(folder, os.W_OK):
        return "it is not writable"
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        return "it is mounted noexec"
    return "its disk is nearly full" if shutil.disk_usage(folder).free < MAX_BYTES else None


def _remove_oldest(folder: Path) -> None:
    """An entry is a file or a folder. Another worker may be removing them too."""
    entries = []
    for entry in (each for each in folder.iterdir() if _ENTRY.fullmatch(each.name)):
        with suppress(FileNotFoundError):
            files = entry.iterdir() if entry.is_dir() else [entry]
            entries.append((entry.stat().st_mtime, sum(f.stat().st_size for f in files), entry))
    total = 0
    for _, size, entry in sorted(entries, reverse=True):
        total += size
        if total > MAX_BYTES and entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif total > MAX_BYTES:
            entry.unlink(missing_ok=True)

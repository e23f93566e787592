"""Compiles the C kernels, and caches the shared library on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

from cake_runtime.model.kernel_cache import kernel_cache

_SOURCES = Path(__file__).parent
_NATIVE = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
_FLAGS = [
    "-O2",
    "-ftree-vectorize",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fPIC",
    "-pthread",
]
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@functools.cache
def load_library(target: str = _NATIVE) -> ctypes.CDLL:
    """Raises OSError or CalledProcessError if there is no working C compiler."""
    return ctypes.CDLL(str(build_library(os.environ.get("CC", "cc"), target)))


def build_library(cc: str, target: str) -> Path:
    """Returns the library's path. `target` holds the compiler flags that select a processor."""
    compiler = [*shlex.split(cc), *target.split(), *_FLAGS]
    # The predefined macros identify the compiler's version and this processor's features.
    digest = hashlib.sha256(_run([*compiler, "-dM", "-E", "-xc", os.devnull]))
    digest.update(shlex.join(compiler).encode())
    for source in sorted(_SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    cache = kernel_cache("cpu") or _default_cache()
    path = cache / f"{digest.hexdigest()[:16]}.so"
    if not _is_intact(path):
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            built = Path(scratch, path.name)
            _run([*compiler, "-shared", str(_SOURCES / "kernels.c"), "-lm", "-o", str(built)])
            # The loader ignores what follows a library, so the file can hold its own checksum.
            code = built.read_bytes()
            built.write_bytes(code + hashlib.sha256(code).digest())
            built.replace(path)
    return path


def _default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cake" / "kernels"


def _is_intact(path: Path) -> bool:
    """Trying to load the library would not do, because a damaged one can end the process."""
    try:
        content = path.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(content[:-_CHECKSUM_BYTES]).digest() == content[-_CHECKSUM_BYTES:]


def _run(command: list[str]) -> bytes:
    return subprocess.run(command, check=True, capture_output=True).stdout

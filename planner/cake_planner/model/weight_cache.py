"""The folder layout of the weight cache, and its metadata files.

Later releases must be able to read them: see docs/reference/weights.md before changing a name or a
field.
"""

import errno
import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.pooling import POOLING
from cake_planner.schema.spec import split_variant

_FORMAT = "models-v1"
_CACHE_SETTINGS = "CAKE_CACHE or spec.model.cache"


def is_commit(revision: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision))


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "cake")
    return Path(os.environ.get("CAKE_CACHE") or default).expanduser() / _FORMAT


def folder(repo_id: str, commit: str) -> Path:
    return _repository(repo_id) / commit


def save_metadata(repo_id: str, revision: str, checkpoint: Checkpoint) -> None:
    """Caches a checkpoint's metadata. Write errors are ignored: they must not stop a plan."""
    with suppress(OSError):
        if load_metadata(repo_id, checkpoint.revision) is None:
            write(_metadata(repo_id, checkpoint.revision), _encoded(checkpoint))
    save_ref(repo_id, revision, checkpoint.revision)


def save_ref(repo_id: str, revision: str, commit: str) -> None:
    with suppress(OSError):
        if commit_of(repo_id, revision) != commit:
            write(_ref(repo_id, revision), commit.encode())


def load_metadata(repo_id: str, commit: str) -> Checkpoint | None:
    checkpoint = read_metadata(_metadata(repo_id, commit))
    if not checkpoint or checkpoint.revision != commit:
        return None
    # Earlier releases cached a decoder that has no LM head without its sentence-transformers files.
    if POOLING not in checkpoint.config and checkpoint.is_headless:
        return None
    # Release 0.1.0 did not read hf_quant_config.json, and cached such a model before refusing it.
    is_fp8 = any(tensor.dtype == "F8_E4M3" for tensor in checkpoint.tensors.values())
    return None if is_fp8 and "quantization_config" not in str(checkpoint.config) else checkpoint


def read_metadata(path: Path) -> Checkpoint | None:
    with suppress(OSError, ValueError, RecursionError, msgspec.ValidationError):
        return msgspec.convert(json.loads(path.read_bytes()), Checkpoint)
    return None


def gguf_header(repo_id: str, commit: str, file: str) -> Path:
    """Where a master keeps the header of a GGUF file, which holds the tokenizer."""
    return folder(repo_id, commit) / "headers" / hashed(file)


def hashed(file: str) -> str:
    """Stands for a file's name, so that no name from a checkpoint becomes part of a path."""
    return hashlib.sha256(file.encode()).hexdigest()[:16]


def commit_of(repo_id: str, revision: str) -> str | None:
    """Returns the commit that a branch or tag pointed to when the Hub last answered."""
    if not is_commit(revision):
        with suppress(OSError, ValueError):
            revision = _ref(repo_id, revision).read_text()
    return revision if is_commit(revision) else None


def write(path: Path, data: bytes) -> None:
    """Writes a file atomically, even with a concurrent writer or after a power failure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{secrets.token_hex(8)}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def cache_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full("has filled its disk") from None
        raise CakeError(
            f"cannot use the cache in {root()}: {error.strerror}; make it writable for user "
            f"{os.getuid()}, or name another in {_CACHE_SETTINGS}",
            "CacheUnusable",
        ) from None


def disk_full(problem: str) -> CakeError:
    return CakeError(
        f"the cache in {root()} {problem}; delete the folders of models or revisions that you no "
        f"longer serve from it, or name a larger disk in {_CACHE_SETTINGS}",
        "DiskFull",
    )


def _repository(repo_id: str) -> Path:
    # The Hub allows no "--" in an id. Variants share a folder, because their files differ in name.
    return root() / split_variant(repo_id)[0].replace("/", "--")


def _metadata(repo_id: str, commit: str) -> Path:
    variant = split_variant(repo_id)[1].upper()
    return folder(repo_id, commit) / (
        f"checkpoint-{variant}.json" if variant else "checkpoint.json"
    )


def _encoded(checkpoint: Checkpoint) -> bytes:
    # A commit never changes, so it needs no versions. Only json can write every config's numbers.
    fields = {name: value for name, value in vars(checkpoint).items() if value}
    fields |= {"config": msgspec.Raw(json.dumps(checkpoint.config)), "tensors": checkpoint.tensors}
    fields.pop("versions", None)
    return msgspec.json.encode(fields)


def _ref(repo_id: str, revision: str) -> Path:
    return _repository(repo_id) / "refs" / f"{quote(revision, safe='')}.txt"

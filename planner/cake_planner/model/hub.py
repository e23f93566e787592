"""Reads models from the Hugging Face Hub with range requests, or from the local cache.

A `repo_id` here may end with a GGUF variant, as in ORG/NAME:Q4_K_M.
"""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # Of its HTTP library.
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    validate_repo_id,
)

from cake_planner.errors import CakeError
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import (
    CONFIG,
    PROCESSOR_FILES,
    VOCABULARY_FILES,
    Checkpoint,
    ModelFiles,
    local_files,
    read_checkpoint,
    read_folder,
)
from cake_planner.model.gguf.header import metadata_of, read_header
from cake_planner.model.pooling import POOLING
from cake_planner.model.pooling_files import MODULES
from cake_planner.model.refusals import other_name
from cake_planner.schema.spec import is_hub_id, split_variant

TIMEOUT_SECONDS = 30
"""A request fails if no byte arrives for this long."""
RETRY_PAUSES = (0.5, 1, 2, 4, 8, 16, 32)
MAX_ASKED_PAUSE_SECONDS = 300
"""A retry waits as long as the Hub asks, up to this limit. A longer wait is an error."""
MAX_SMALL_FILE_BYTES = 256 << 20
UNREACHABLE = "HubUnreachable"
INTERRUPTED = "TransferInterrupted"
"""The error reason for a failed transfer that does not involve the Hub and can be retried."""

_TOKEN_HINT = "give a token that has access, in HF_TOKEN or spec.model.tokenSecretRef"
_T = TypeVar("_T")


@dataclass(frozen=True)
class RangeResponse:
    ranged: bool
    """False if a mirror ignored the range and sends the file from its start."""
    file_size: int | None
    chunks: Iterator[bytes]


class _RetryAfter(CakeError):
    """An error response that is worth a retry, and how long the Hub asks to wait first."""

    def __init__(self, error: CakeError, seconds: int) -> None:
        super().__init__(str(error), UNREACHABLE)
        self.seconds = seconds


def read_model(model: str, revision: str | None = None) -> Checkpoint:
    """Reads a folder, a GGUF file or a Hub model. A path that exists wins over a Hub id."""
    if not os.path.lexists(model):
        if error := other_name(model):
            raise error
        if is_hub_id(model) and not split_variant(model)[0].lower().endswith(".gguf"):
            return read_hub(model, revision)
    if revision not in (None, "", "main"):
        raise CakeError(f"{model} is a path, which has no revisions; leave the revision out")
    return read_folder(model)


def read_hub(repo_id: str, revision: str | None = None) -> Checkpoint:
    revision, (repository, variant) = revision or "main", split_variant(repo_id)
    if error := other_name(repo_id):
        raise error
    with hub_errors(repo_id):
        validate_repo_id(repository)  # Validate the id before it becomes part of a cache path.
    if weight_cache.is_commit(revision) and (cached := _read_cache(repo_id, revision)):
        return cached  # A commit never changes.
    try:
        commit, files = list_files(repo_id, revision)
    except CakeError as error:
        if error.reason == UNREACHABLE and (cached := _read_cache(repo_id, revision, offline=True)):
            return cached
        raise
    if checkpoint := weight_cache.load_metadata(repo_id, commit):
        weight_cache.save_ref(repo_id, revision, commit)
        return checkpoint
    cached = None if MODULES in files.names else _read_cache(repo_id, commit)
    checkpoint = cached or read_checkpoint(files, commit, variant)
    weight_cache.save_metadata(repo_id, revision, checkpoint)
    return checkpoint


def small_files(repo_id: str, commit: str, wanted: Collection[str]) -> Path:
    """Returns a local folder with the config and those `wanted` files that the commit has."""
    folder = weight_cache.folder(repo_id, commit) / "files"
    with weight_cache.cache_errors():
        # The config is written last, so it marks the folder as complete. But release 0.1.0 knew
        # fewer kinds of vocabulary, and may have left the folder without one.
        vocabularies = [(folder / name).exists() for name in VOCABULARY_FILES if name in wanted]
        if (folder / CONFIG).exists() and any(vocabularies or [True]):
            _add_processor(repo_id, commit, folder, wanted)
            return folder
        try:
            _, files = list_files(repo_id, commit)
        except CakeError as error:
            if error.reason == UNREACHABLE and (config := in_hub_cache(repo_id, commit, CONFIG)):
                return config.parent
            raise
        needed = [*sorted(set(files.names).intersection(wanted)), CONFIG]
        found = [path for name in needed if (path := in_hub_cache(repo_id, commit, name))]
        if len(found) == len(needed):
            return found[0].parent
        for name in needed:
            weight_cache.write(folder / name, _read_small(repo_id, files, name))
    return folder


def _read_small(repo_id: str, files: ModelFiles, name: str) -> bytes:
    data, size = files.read(name, 0, MAX_SMALL_FILE_BYTES)
    if len(data) < size:
        raise CakeError(
            f"{name} in {repo_id} is cut short, or over {MAX_SMALL_FILE_BYTES >> 20} MiB; "
            "use another copy of the model",
            "InvalidModel",
        )
    return data


def _add_processor(repo_id: str, commit: str, folder: Path, wanted: Collection[str]) -> None:
    """Releases that did not serve images left out these files. Text is served without them."""
    names = set(PROCESSOR_FILES).intersection(wanted)
    if not names or any((folder / name).exists() for name in names):
        return
    if b'"vision_config"' in (folder / CONFIG).read_bytes():
        with suppress(CakeError, OSError):
            _, files = list_files(repo_id, commit)
            found = {n: _read_small(repo_id, files, n) for n in names.intersection(files.names)}
            for name, data in found.items():
                weight_cache.write(folder / name, data)


def gguf_metadata(model: str, checkpoint: Checkpoint) -> dict[str, Any]:
    """Reads the metadata of a GGUF model, and caches what had to be downloaded."""
    commit, name = checkpoint.revision, checkpoint.shards[0]
    if path := in_hub_cache(model, commit, name) if commit else Path(model):
        with local_files(path, dict(checkpoint.versions)) as files:
            return read_header(files, path.name if commit else name).metadata
    cached = weight_cache.gguf_header(model, commit, name)
    with suppress(OSError, CakeError):
        return metadata_of(model, name, cached.read_bytes())
    header = read_header(ModelFiles(model, [name], partial(_read_range, model, commit)), name)
    with weight_cache.cache_errors():
        weight_cache.write(cached, header.data)
    return header.metadata


def in_hub_cache(repo_id: str, revision: str, name: str) -> Path | None:
    """Finds a file in the huggingface_hub cache, which holds only complete files."""
    with suppress(OSError, ValueError):
        path = hub.try_to_load_from_cache(split_variant(repo_id)[0], name, revision=revision)
        if isinstance(path, str):
            return Path(path)
    return None


@contextmanager
def request_range(
    repo_id: str, commit: str, name: str, start: int, end: int
) -> Iterator[RangeResponse]:
    """Requests a byte range. The client follows redirects, but sends the token to no other host."""
    wanted = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    url = hub.hf_hub_url(split_variant(repo_id)[0], name, revision=commit)
    headers = build_hf_headers() | wanted
    with (
        hub_errors(repo_id),
        hub.get_session().stream("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response,
    ):
        if response.status_code == 416:  # The range starts at the end of the file.
            yield RangeResponse(True, start, iter(()))
            return
        hf_raise_for_status(response)
        ranged = response.status_code == 206
        extent = response.headers.get("Content-Range" if ranged else "Content-Length", "")
        if ranged and not extent.lower().startswith(f"bytes {start}-"):
            raise unreachable(repo_id, "the response has a different byte range than was requested")
        size = re.search("(?:^|/)([0-9]{1,18})$", extent)
        yield RangeResponse(ranged, int(size[1]) if size else None, response.iter_bytes())


def retrying(
    attempt: Callable[[], _T],
    pause: Callable[[float], None] = time.sleep,
    position: Callable[[], int] = lambda: 0,
) -> _T:
    """Retries transient errors with backoff, which resets when `position` advances."""
    failures = 0
    while True:
        before = position()
        try:
            return attempt()
        except CakeError as error:
            failures = failures if position() == before else 0
            online = not hub.constants.HF_HUB_OFFLINE
            permanent = not (
                error.reason == INTERRUPTED or (error.reason == UNREACHABLE and online)
            )
            retry_after = error.seconds if isinstance(error, _RetryAfter) else 0
            if permanent or failures == len(RETRY_PAUSES) or retry_after > MAX_ASKED_PAUSE_SECONDS:
                raise
        if retry_after:
            logging.getLogger(__name__).warning("The Hub asks for a pause of %d s", retry_after)
        pause(max(RETRY_PAUSES[failures], retry_after))
        failures += 1


@contextmanager
def hub_errors(repo_id: str) -> Iterator[None]:
    """Converts the Hub client's errors, whose own messages can contain a signed URL or a header."""
    try:
        yield
    except errors.HFValidationError:
        raise _not_found(f"{repo_id!r} is not a Hub id; write one such as Qwen/Qwen3-32B") from None
    except errors.GatedRepoError:
        raise CakeError(
            f"{repo_id} is gated; accept its terms on the Hub, and {_TOKEN_HINT}", "ModelGated"
        ) from None
    except errors.RevisionNotFoundError:
        raise _not_found(f"{repo_id} has no such revision; name a branch, tag or commit") from None
    except errors.RemoteEntryNotFoundError:
        raise _not_found(f"{repo_id} lacks a file that the model needs at this revision") from None
    except errors.HfHubHTTPError as error:
        raise _http_error(repo_id, error) from None
    except (errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError, HTTPError) as error:
        raise unreachable(repo_id, type(error).__name__) from None
    except ImportError:  # The HTTP library loads its SOCKS support on demand.
        raise unreachable(repo_id, "a SOCKS proxy needs `pip install socksio`") from None


def _http_error(repo_id: str, error: errors.HfHubHTTPError) -> CakeError:
    response = error.response
    status, seconds = response.status_code, _retry_after_seconds(response.headers)
    cause = f"HTTP {status}" + f"; it asks to wait {seconds} s" * bool(seconds)
    if response.headers.get("X-Error-Code") == "EgressLimitReached":
        limit = CakeError(
            f"the Hub refuses {repo_id}, because the account or address has reached its download "
            f"limit (EgressLimitReached, {cause}); wait until it resets, raise it on the Hub, or "
            "give another HF_TOKEN or a mirror in HF_ENDPOINT"
        )
        return _RetryAfter(limit, seconds)
    # The Hub has accepted a request that it redirects, and signs a new address for each attempt.
    if (
        urlsplit(str(response.url)).netloc != urlsplit(hub.constants.ENDPOINT).netloc
        and status == 403
    ):
        return _RetryAfter(unreachable(repo_id, f"its CDN answers {cause}"), seconds)
    if status >= 500 or status in (407, 408, 429):
        return _RetryAfter(unreachable(repo_id, cause), seconds)
    form = "" if "/" in repo_id else ", which is usually ORG/NAME as in Qwen/Qwen3-8B"
    return _not_found(
        f"the Hub has no model {split_variant(repo_id)[0]}, or refuses it (HTTP {status}); check "
        f"the spelling{form}, and for a private model {_TOKEN_HINT}"
    )


def _retry_after_seconds(headers: Mapping[str, str]) -> int:
    """Returns the seconds to wait, from the Retry-After and RateLimit headers.

    RateLimit gives the remaining requests and the seconds until the reset, as in "api";r=0;t=55.
    """
    retry_after = re.findall(r"^([0-9]{1,9})$", headers.get("Retry-After", ""))
    retry_after += re.findall(r";\s*r=0\s*;\s*t=([0-9]{1,9})", headers.get("RateLimit", ""))
    return max(map(int, retry_after), default=0)


def list_files(repo_id: str, revision: str) -> tuple[str, ModelFiles]:
    """Resolves a revision, and returns the commit and its files."""
    repository = split_variant(repo_id)[0]
    try:
        with hub_errors(repo_id):
            info = hub.HfApi().model_info(
                repository, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True
            )
    # For example, a proxy sent its sign-in page.
    except (json.JSONDecodeError, KeyError, TypeError):
        raise unreachable(repo_id, "the answer is not the Hub's") from None
    if not info.sha or not weight_cache.is_commit(info.sha):
        raise unreachable(repo_id, "the answer names no commit")
    listed = {file.rfilename: file.size for file in info.siblings or ()}
    sizes = {name: size for name, size in listed.items() if isinstance(size, int)}
    return info.sha, ModelFiles(repository, listed, partial(_read_range, repo_id, info.sha), sizes)


def _read_range(repo_id: str, commit: str, name: str, start: int, end: int) -> tuple[bytes, int]:
    def attempt() -> tuple[bytes, int]:
        data = bytearray()
        with request_range(repo_id, commit, name, start, end) as response:
            offset = start if response.ranged else 0
            for chunk in response.chunks:
                data += chunk
                if offset + len(data) >= end:
                    break
        return bytes(data[start - offset : end - offset]), response.file_size or len(data)

    return retrying(attempt)


def _read_cache(repo_id: str, revision: str, offline: bool = False) -> Checkpoint | None:
    """Reads from the weight cache, or from the huggingface_hub cache if that is complete.

    That cache may hold only some GGUF variants, so it decides among them only when offline. It also
    lacks the sentence-transformers files of a model that transformers has downloaded.
    """
    commit = weight_cache.commit_of(repo_id, revision)
    if commit and (checkpoint := weight_cache.load_metadata(repo_id, commit)):
        return checkpoint
    repository, variant = split_variant(repo_id)
    cache = Path(hub.constants.HF_HUB_CACHE, f"models--{repository.replace('/', '--')}")
    with suppress(OSError, ValueError, CakeError):
        commit = commit or (cache / "refs" / revision).read_text()
        if weight_cache.is_commit(commit):
            checkpoint = read_folder(cache / "snapshots" / commit, variant)
            if offline or not (checkpoint.variant or POOLING in checkpoint.config):
                return replace(checkpoint, revision=commit, versions={})
    return None


def _not_found(message: str) -> CakeError:
    return CakeError(message, "ModelNotFound")


def unreachable(repo_id: str, cause: str) -> CakeError:
    return CakeError(
        f"cannot reach the Hub for {repo_id} ({cause}), and the local cache does not hold it; "
        "check the network, HTTPS_PROXY, HF_ENDPOINT and HF_HUB_OFFLINE, or use a folder with "
        "the model",
        UNREACHABLE,
    )

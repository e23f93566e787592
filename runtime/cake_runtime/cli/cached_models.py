"""Lists and deletes the models in the Hugging Face cache and in the weight cache."""

import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import HFCacheInfo, constants, scan_cache_dir

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import Checkpoint, TensorInfo, read_folder
from cake_planner.model.families import text_config
from cake_planner.model.gguf.variants import find_variants, match_variant
from cake_planner.model.pooling import POOLING
from cake_planner.model.shape import HEAD, model_shape
from cake_planner.schema.spec import split_variant
from cake_runtime.weights.identity import all_parts, tied_head
from cake_runtime.weights.origins import ByteRange
from cake_runtime.weights.store import TensorStore

_STATES = ("whole", "partial", "its layers", "not served", "no weights")


@dataclass(frozen=True, order=True)
class CachedModel:
    """All revisions of one model in one cache."""

    model: str
    cache: str
    folder: Path

    @property
    def size(self) -> int:
        files = {path.resolve() for path in self._paths() if path.is_file()}
        return sum(file.stat().st_size for file in files)

    @property
    def state(self) -> str:
        """The state of its most complete revision."""
        if self.cache == "hub":
            states = {_snapshot_state(each) for each in self.folder.glob("snapshots/*")}
        else:
            states = {_store_state(self.model, each) for each in self.folder.glob("*/tensors")}
        return min(states, key=_STATES.index, default="no weights")

    def delete(self) -> None:
        # Delete only the symlink, because its target belongs to the user.
        if self.folder.is_symlink():
            self.folder.unlink()
            return
        if self.cache == "hub":
            scan = _scan(self.folder)
            commits = (revision.commit_hash for repo in scan.repos for revision in repo.revisions)
            scan.delete_revisions(*commits).execute()
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def _paths(self) -> Iterable[Path]:
        return self.folder.rglob("*")


@dataclass(frozen=True, order=True)
class CachedVariant(CachedModel):
    """All revisions of one GGUF variant in one cache. Its folder holds the other variants too."""

    files: tuple[str, ...]
    """The names in the repository."""

    @property
    def state(self) -> str:
        if self.cache == "hub":
            states = {_snapshot_state(path) for path in self._paths()}
        else:
            states = {_completeness(c, path.parent) for path, c in self._checkpoints().items()}
        return min(states, key=_STATES.index)

    def delete(self) -> None:
        paths = set(self._paths())
        if self.cache == "hub":
            scan = _scan(self.folder)
            files = (f for repo in scan.repos for each in repo.revisions for f in each.files)
            scan.delete_files(*(f for f in files if _same_entry(f.file_path, paths))).execute()
        for path in paths:
            path.unlink(missing_ok=True)

    def _paths(self) -> Iterable[Path]:
        if self.cache == "hub":
            paths = (each / name for each in self.folder.glob("snapshots/*") for name in self.files)
            return [path for path in paths if path.exists()]
        found = []
        for path, checkpoint in self._checkpoints().items():
            commit = path.parent
            found += [path, weight_cache.gguf_header(self.model, commit.name, checkpoint.shards[0])]
            found += TensorStore(commit).paths_of(checkpoint.shards)
        return found

    def _checkpoints(self) -> dict[Path, Checkpoint]:
        found = _gguf_checkpoints(self.folder).items()
        return {path: c for path, c in found if c.shards[0] in self.files}


def cached_models() -> list[CachedModel]:
    """A repository of GGUF files is listed as its variants."""
    found: list[CachedModel] = []
    for repository in _repositories():
        variants = _variants(repository)
        found += variants if variants and _only_gguf(repository) else [*variants, repository]
    return sorted(found, key=lambda cached: (cached.model, cached.cache))


def cached_as_named(model: str) -> list[CachedModel]:
    """Everything of a repository, or only one variant if the name has one."""
    name, wanted = split_variant(model)
    repositories = [repository for repository in _repositories() if repository.model == name]
    if not wanted:
        return repositories
    held = {repository: _variants(repository) for repository in repositories}
    files = {split_variant(v.model)[1]: list(v.files) for each in held.values() for v in each}
    found, named = match_variant(files, wanted), list[CachedModel]()
    for repository, variants in held.items():
        own = [variant for variant in variants if variant.model == f"{name}:{found}"]
        named += [repository] if own and own == variants and _only_gguf(repository) else own
    return named


def served_tensors(checkpoint: Checkpoint) -> list[TensorInfo]:
    """The byte ranges that the workers of a whole pipeline fetch."""
    tensors = {name: t for part in all_parts(checkpoint).values() for name, t in part.items()}
    if POOLING in checkpoint.config:  # Its file may also have a head that it does not use.
        with suppress(CakeError):
            shape = model_shape(checkpoint)
            used = tuple(f"{part}." for part in shape.parts([LayerRange(0, shape.layer_count - 1)]))
            return [tensor for name, tensor in tensors.items() if name.startswith(used)]
    if text_config(checkpoint.config)["tie_word_embeddings"]:
        compared = tied_head(tensors)
        tensors.pop(HEAD, None)
        tensors |= {HEAD: compared} if compared else {}
    return list(tensors.values())


def _repositories() -> list[CachedModel]:
    caches = {"hub": (Path(constants.HF_HUB_CACHE), "models--"), "cake": (weight_cache.root(), "")}
    return sorted(
        CachedModel(folder.name.removeprefix(prefix).replace("--", "/"), name, folder)
        for name, (root, prefix) in caches.items()
        for folder in root.glob(f"{prefix}*")
        if folder.is_dir()
    )


def _variants(repository: CachedModel) -> list[CachedVariant]:
    model, cache, folder = repository.model, repository.cache, repository.folder
    if folder.is_symlink():
        return []
    variants: dict[str, list[str]] = {}
    if cache == "hub":
        snapshots = folder.glob("snapshots/*")
        variants = find_variants({str(f.relative_to(s)) for s in snapshots for f in s.rglob("*")})
    for checkpoint in _gguf_checkpoints(folder).values():
        variants.setdefault(checkpoint.variant, []).extend(checkpoint.shards)
    return [CachedVariant(f"{model}:{v}", cache, folder, tuple(variants[v])) for v in variants]


def _only_gguf(repository: CachedModel) -> bool:
    if repository.cache == "hub":
        return not any(repository.folder.glob("snapshots/*/*.safetensors"))
    stored = repository.folder.glob("*/checkpoint*.json")
    return _gguf_checkpoints(repository.folder).keys() == set(stored)


def _gguf_checkpoints(folder: Path) -> dict[Path, Checkpoint]:
    found = {path: weight_cache.read_metadata(path) for path in folder.glob("*/checkpoint*.json")}
    return {path: c for path, c in found.items() if c and c.shards}


def _scan(folder: Path) -> HFCacheInfo:
    """Blobs are deleted through huggingface_hub, which knows the ones that other models share."""
    scan = scan_cache_dir(folder.parent)
    # Restricts the deletion to this repository, because a fork has the same commit hashes.
    own = frozenset(repo for repo in scan.repos if repo.repo_path.name == folder.name)
    return replace(scan, repos=own)


def _same_entry(link: Path, paths: Iterable[Path]) -> bool:
    return any(link == path.parent.resolve() / path.name for path in paths)


def _snapshot_state(snapshot: Path) -> str:
    try:
        read_folder(snapshot)
    except CakeError as error:
        return "not served" if error.reason == "UnsupportedModel" else "partial"
    return "whole"


def _store_state(model: str, tensors: Path) -> str:
    if model.startswith("from-master/"):
        return "its layers"
    checkpoint = weight_cache.load_metadata(model, tensors.parent.name)
    return _completeness(checkpoint, tensors.parent) if checkpoint else "partial"


def _completeness(checkpoint: Checkpoint, commit: Path) -> str:
    store = TensorStore(commit)
    if not (held := set(store.paths_of(checkpoint.weight_files))):
        return "no weights"
    wanted = (ByteRange(t.file, t.start, t.end) for t in served_tensors(checkpoint))
    return "whole" if held.issuperset(map(store.path, wanted)) else "partial"

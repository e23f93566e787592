"""Reads the config and the tensor table of LoRA adapters, and checks them against their base."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub.utils._validators import validate_repo_id

from cake_planner.errors import CakeError
from cake_planner.model import hub, weight_cache
from cake_planner.model.adapters import RANK_MULTIPLE, AdapterShape
from cake_planner.model.checkpoint import (
    MAX_JSON_BYTES,
    Checkpoint,
    ModelFiles,
    TensorInfo,
    local_files,
    read_json,
    read_safetensors_header,
)
from cake_planner.model.families import canonical_name
from cake_planner.model.file_version import FileVersion
from cake_planner.model.parameters import parameters_of
from cake_planner.model.peft_config import CONFIG, LoraSettings, invalid, lora_settings, unsupported
from cake_planner.model.pooling import POOLING
from cake_planner.schema.spec import ADAPTER_NAME, MAX_ADAPTERS, is_hub_id

WEIGHTS = "adapter_model.safetensors"

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_LAYER_MODULE = re.compile(r"model\.layers\.([0-9]{1,6})\.(.+)")
_NOT_SERVED = {"experts", "gate", "router", "conv1d"}
_FUSED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""A stage stacks these as one matrix, so an update to one takes room for all."""
_DTYPES = "F32", "F16", "BF16"
_OTHER_BASE = "serve it on the model that it was trained on"

_Linears = Mapping[str, tuple[int, ...]]
"""The features and the columns of each linear module of the base."""


class Update(NamedTuple):
    """What an adapter adds to one linear module's output: `scale * b @ (a @ input)`."""

    module: str
    """Its name in transformers' text model."""
    layer: int
    a: TensorInfo
    b: TensorInfo
    scale: float


@dataclass(frozen=True)
class PeftAdapter:
    name: str
    place: str
    """A folder, or a Hub id."""
    checkpoint: Checkpoint
    """The adapter's own config and tensors."""
    updates: tuple[Update, ...]
    tower: tuple[TensorInfo, ...]
    """The B matrices of a vision tower. Training on text leaves them at zero."""

    @property
    def shape(self) -> AdapterShape:
        rank = max(update.a.shape[0] for update in self.updates)
        return AdapterShape(self.name, rank, self.checkpoint.revision)


def read_adapters(arguments: Sequence[str], base: Checkpoint) -> list[PeftAdapter]:
    """Each argument is NAME=FOLDER, NAME=ORG/REPO or NAME=ORG/REPO@REVISION."""
    if not (sources := _sources(arguments)):
        return []
    if POOLING in base.config:
        raise unsupported("adapters are served only on a model that generates text")
    linears, adapters = _linears(base), []
    for name, source in sources.items():
        with naming(name):
            place, own = _read(source)
            adapters.append(PeftAdapter(name, place, own, *_updates(own, linears)))
    return adapters


def adapter_weights(adapters: Sequence[PeftAdapter], base: Checkpoint) -> int:
    """The `Workload.adapter_weights`. Every adapter is padded to the largest rank of a matrix."""
    if not adapters:
        return 0
    ranks: dict[tuple[int, str], int] = defaultdict(int)
    for update in (update for adapter in adapters for update in adapter.updates):
        owner, _, last = update.module.rpartition(".")
        for other in next((names for names in _FUSED if last in names), [last]):
            key = update.layer, f"{owner}.{other}"
            ranks[key] = max(ranks[key], update.a.shape[0])
    linears, by_layer = _linears(base), defaultdict[int, int](int)
    for (layer, module), rank in ranks.items():
        by_layer[layer] += (rank + -rank % RANK_MULTIPLE) * sum(linears.get(module, ()))
    return len(adapters) * max(by_layer.values())


@contextmanager
def naming(name: str) -> Iterator[None]:
    try:
        yield
    except CakeError as error:
        reason = "InvalidAdapter" if error.reason == "InvalidModel" else error.reason
        raise CakeError(f"the adapter {name} cannot be served: {error}", reason) from None


def _sources(arguments: Sequence[str]) -> dict[str, str]:
    if len(arguments) > MAX_ADAPTERS:
        raise invalid(f"{len(arguments)} adapters are given", f"give at most {MAX_ADAPTERS}")
    sources: dict[str, str] = {}
    for argument in arguments:
        name, _, source = argument.partition("=")
        if not (source and re.fullmatch(ADAPTER_NAME, name)):
            raise invalid(
                f"--adapter {argument!r:.200} is not NAME=PATH",
                "write, for example, sql=./sql-lora, with at most 63 letters, digits or ._:/- "
                "as the name",
            )
        if name in sources:
            raise invalid(f"two adapters have the name {name}", "rename one")
        sources[name] = source
    return sources


def _read(source: str) -> tuple[str, Checkpoint]:
    """A path that exists wins over a Hub id."""
    # A shell may leave the tilde of NAME=~/folder as it is.
    path = os.path.expanduser(source)  # noqa: PTH111  pathlib's raises for an unknown user.
    if os.path.lexists(path):
        if Path(path).is_file():
            raise invalid(f"{source} is a file", f"name the folder with {CONFIG} and {WEIGHTS}")
        return path, _read_folder(Path(path))
    repository, _, revision = source.partition("@")
    if not (is_hub_id(repository) and "/" in repository and ":" not in repository):
        raise CakeError(
            f"{source} does not exist; name a folder, or a Hub id as ORG/NAME or ORG/NAME@REVISION",
            "ModelNotFound",
        )
    try:
        return repository, _read_hub(repository, revision or "main")
    except CakeError as error:
        if revision or not Path(repository).parent.is_dir():
            raise
        cause = f"there is no folder {source}, so it was taken for a Hub id: {error}"
        raise CakeError(cause, error.reason) from None


def _read_folder(path: Path) -> Checkpoint:
    versions: dict[str, FileVersion] = {}
    with local_files(path, versions) as files:
        return replace(_read_files(files), versions=versions)


def _read_hub(repository: str, revision: str) -> Checkpoint:
    with hub.hub_errors(repository):
        validate_repo_id(repository)
    # A model may lie in the same repository, so the adapter is cached as a variant of it.
    cached_as = f"{repository}:{WEIGHTS}"
    known = weight_cache.commit_of(cached_as, revision)
    cached = weight_cache.load_metadata(cached_as, known) if known else None
    if cached and known == revision:  # A commit never changes.
        return cached
    try:
        commit, files = hub.list_files(repository, revision)
    except CakeError as error:
        if error.reason != hub.UNREACHABLE:
            raise
        if path := hub.in_hub_cache(repository, revision, WEIGHTS):
            return cached or replace(_read_folder(path.parent), revision=path.parent.name)
        if cached:
            return cached
        raise
    checkpoint = replace(_read_files(files), revision=commit)
    weight_cache.save_metadata(cached_as, revision, checkpoint)
    return checkpoint


def _read_files(files: ModelFiles) -> Checkpoint:
    if CONFIG not in files.names:
        raise invalid(f"{files.place} has no {CONFIG}", "name what peft's save_pretrained wrote")
    config = read_json(files, CONFIG, dict[str, Any], MAX_JSON_BYTES)
    if WEIGHTS in files.names:
        return Checkpoint(config, read_safetensors_header(files, WEIGHTS))
    if "adapter_model.bin" in files.names:
        raise unsupported(
            "adapter_model.bin is pickled, which can run code and is never loaded",
            "if you trust it, save it again with peft's safe_serialization=True",
        )
    raise invalid(f"{files.place} has no {WEIGHTS}")


def _linears(base: Checkpoint) -> _Linears:
    weights = parameters_of(base).by_name.items()
    linears = {n.removesuffix(".weight"): w.shape for n, w in weights if len(w.shape) == 2}
    for name, (features, columns) in list(linears.items()):
        if name.endswith(".shared_mlp.gate_proj"):  # GGUF stores this in two halves.
            linears[name.replace("gate_proj", "input_linear")] = 2 * features, columns
    return linears


def _updates(
    own: Checkpoint, linears: _Linears
) -> tuple[tuple[Update, ...], tuple[TensorInfo, ...]]:
    settings, factors = lora_settings(own.config), defaultdict[str, dict[str, TensorInfo]](dict)
    for name, tensor in own.tensors.items():
        if match := _FACTOR.fullmatch(name):
            factors[match[1]][match[2]] = tensor
        elif ".lora_velora_" not in name and ".lora_monteclora_" not in name:  # Training's state.
            raise unsupported(f"it holds {name!r:.120}, which is no LoRA matrix of a linear module")
    updates, tower = {}, []
    for stored, pair in sorted(factors.items()):
        a, b = _pair(stored, pair, settings)
        if name := canonical_name(f"{stored}.weight") or "":
            module = name.removesuffix(".weight")
            layer = _layer_of(module, (b.shape[0], a.shape[1]), linears)
            if module in updates:
                raise invalid(f"it changes {module} twice")
            updates[module] = Update(module, layer, a, b, settings.scale(stored))
        else:
            tower.append(b)
    if not updates:
        raise unsupported("it changes no layer of the text model")
    return tuple(updates[module] for module in sorted(updates)), tuple(tower)


def _pair(
    module: str, factors: Mapping[str, TensorInfo], settings: LoraSettings
) -> tuple[TensorInfo, TensorInfo]:
    if len(factors) < 2:
        raise invalid(f"it has only one of lora_A and lora_B for {module:.120}")
    a, b = factors["A"], factors["B"]
    if a.dtype != b.dtype or a.dtype not in _DTYPES:
        raise invalid(
            f"it stores {module:.120} as {a.dtype} and {b.dtype}",
            "save it in float32, float16 or bfloat16",
        )
    if (len(a.shape), len(b.shape)) != (2, 2):
        raise unsupported(f"it changes {module:.120}, which is not a linear module")
    if not a.shape[0] == b.shape[1] == (rank := settings.rank(module)):
        raise invalid(
            f"{CONFIG} gives {module:.120} the rank {rank}, but its matrices are "
            f"{list(a.shape)} and {list(b.shape)}",
            "take both files from the same adapter",
        )
    return a, b


def _layer_of(module: str, shape: tuple[int, int], linears: _Linears) -> int:
    """Raises unless the base has this module, and a stage can adapt it."""
    match = _LAYER_MODULE.fullmatch(module)
    if not match or _NOT_SERVED.intersection(match[2].split(".")):
        raise unsupported(
            f"it changes {module:.120}, but only the linear modules of the layers can be adapted, "
            "apart from routers and routed experts"
        )
    if module not in linears:
        raise invalid(f"it changes {module:.120}, which the model lacks", _OTHER_BASE)
    if shape != linears[module]:
        raise invalid(
            f"it is for a {module} of {list(shape)}, but the model's is {list(linears[module])}",
            _OTHER_BASE,
        )
    return int(match[1])

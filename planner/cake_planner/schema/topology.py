"""topology.yml, in Cake's format: which worker listens where, and holds which layers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import msgspec
import yaml

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.schema.documents import parse_documents

MAX_TOPOLOGY_CHARACTERS = 1 << 20
PREFIXES = ("model.layers", "model.language_model.layers", "language_model.model.layers")
"""The layer prefixes that checkpoints use. Any of them is accepted for any model."""
_OPTIONAL = ("description", "vram_bytes", "tflops", "backend", "hostname", "os", "draft")


@dataclass(frozen=True)
class WorkerEntry:
    name: str
    host: str
    """The worker's address, with its port."""
    layers: tuple[LayerRange, ...]
    description: str = ""
    vram_bytes: int = 0
    tflops: float = 0
    backend: str = ""
    hostname: str = ""
    os: str = ""
    own: bool = False
    """Whether the master started this worker itself. A topology file cannot set this."""
    beside_master: bool = False
    """Whether discovery found the worker on the master's host, perhaps on a container bridge."""
    draft: bool = False
    """Whether the draft model runs on this worker's first device."""


class FittedTopology(NamedTuple):
    workers: list[WorkerEntry]
    gaps: tuple[LayerRange, ...]
    warnings: list[str]


class _RawEntry(msgspec.Struct):
    """A worker as the file has it. Unknown keys are allowed, because Cake ignores them too."""

    host: str
    layers: list[str] | None
    description: Any = None
    vram_bytes: Annotated[int, msgspec.Meta(ge=0, lt=2**62)] | None = None
    tflops: Annotated[float, msgspec.Meta(ge=0, le=1e9)] | None = None
    backend: Any = None
    hostname: Any = None
    os: Any = None
    draft: bool | None = None


def parse_topology(text: str, warn: Callable[[str], None] = lambda _: None) -> list[WorkerEntry]:
    if len(text) > MAX_TOPOLOGY_CHARACTERS:
        raise _invalid("it is over the limit of 1 MiB")
    try:
        documents = parse_documents(text, "the topology")
    except CakeError as error:
        raise CakeError(str(error), "InvalidTopology") from None
    if len(documents) != 1 or not isinstance(documents[0], dict) or not documents[0]:
        raise _invalid("write one mapping from each worker's name to its `host` and `layers`")
    workers = [_worker(str(name), entry) for name, entry in documents[0].items()]
    known = _RawEntry.__struct_fields__
    for name, entry in documents[0].items():
        if unknown := [str(key) for key in entry if key not in known]:
            warn(
                f"The topology gives {name} the keys {unknown!r:.200}, which are ignored; "
                f"the known ones are {', '.join(known)}"
            )
    by_host: dict[str, WorkerEntry] = {}
    for worker in workers:
        if (other := by_host.setdefault(worker.host.lower(), worker)) is not worker:
            raise _invalid(
                f"{other.name} and {worker.name} are both at {worker.host}; "
                "give each its own address, or list all the layers under one name"
            )
    return workers


def render_topology(workers: Sequence[WorkerEntry]) -> str:
    entries = {
        worker.name: {
            "host": worker.host,
            **{key: value for key in _OPTIONAL if (value := getattr(worker, key))},
            "layers": [f"model.layers.{layers}" for layers in worker.layers],
        }
        for worker in workers
    }
    return yaml.safe_dump(entries, sort_keys=False)


def fit_to_model(workers: Sequence[WorkerEntry], layer_count: int) -> FittedTopology:
    """Cuts off the layers that the model does not have, and finds those that no worker has."""
    fitted, warnings, last = [], [], layer_count - 1
    for worker in workers:
        kept = [LayerRange(r.first, min(r.last, last)) for r in worker.layers if r.first <= last]
        fitted.append(replace(worker, layers=tuple(kept)))
        if beyond := ", ".join(str(r) for r in worker.layers if r.last > last):
            warnings.append(
                f"{worker.name} has the layers {beyond}, but the model's are 0-{last}; "
                f"it keeps {', '.join(map(str, kept)) or 'none'}"
            )
    held = _in_order(fitted)
    for (one, earlier), (other, later) in pairwise(held):
        if later.first <= earlier.last:
            shared = LayerRange(later.first, min(earlier.last, later.last))
            raise _invalid(
                f"{one.name} and {other.name} both have the layers {shared}; list each layer once"
            )
    starts = [0, *(layers.last + 1 for _, layers in held)]
    ends = [*(layers.first for _, layers in held), layer_count]
    gaps = (LayerRange(a, b - 1) for a, b in zip(starts, ends, strict=True) if a < b)
    return FittedTopology(fitted, tuple(gaps), warnings)


def ordered_segments(
    workers: Sequence[WorkerEntry], layer_count: int
) -> list[tuple[WorkerEntry, LayerRange]]:
    """The segments in layer order. Adjacent ranges of one worker are merged into one segment."""
    segments: list[tuple[WorkerEntry, LayerRange]] = []
    for worker, layers in _in_order(workers):
        if layers.last >= layer_count:
            raise _invalid(
                f"{worker.name} has the layers {layers}, but the model's are 0-{layer_count - 1}"
            )
        if segments and segments[-1][0] is worker:
            layers = LayerRange(segments.pop()[1].first, layers.last)
        segments.append((worker, layers))
    if gaps := fit_to_model(workers, layer_count).gaps:
        raise _invalid(f"no worker has the layers {gaps[0]}; give them to one")
    return segments


def _in_order(workers: Sequence[WorkerEntry]) -> list[tuple[WorkerEntry, LayerRange]]:
    return sorted(((w, layers) for w in workers for layers in w.layers), key=lambda pair: pair[1])


def _worker(name: str, value: object) -> WorkerEntry:
    try:
        entry = msgspec.convert(value, _RawEntry, strict=False)  # Numbers may be quoted.
        layers = tuple(map(_layers, entry.layers or ()))
    except msgspec.ValidationError as error:
        raise _invalid(
            f"{name}: {error}; write it like {{host: 10.0.0.2:10128, layers: [model.layers.0-15]}}"
        ) from None
    except CakeError as error:
        raise _invalid(f"{name}: {error}") from None
    host = entry.host.strip()
    address = re.fullmatch(r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", host)
    if not address or not 0 < int(address[1]) < 65536:
        raise _invalid(f"{name} has the host {host!r}; write it with a port, like 10.0.0.2:10128")
    return WorkerEntry(
        name,
        host,
        layers,
        description=str(entry.description or ""),
        vram_bytes=entry.vram_bytes or 0,
        tflops=entry.tflops or 0,
        backend=str(entry.backend or ""),
        hostname=str(entry.hostname or ""),
        os=str(entry.os or ""),
        draft=bool(entry.draft),
    )


def _layers(text: str) -> LayerRange:
    prefix, _, numbers = text.strip().rpartition(".")
    if prefix not in PREFIXES:
        raise CakeError(
            f"{text!r:.100} names no layers; write it like model.layers.0-15, "
            f"beginning with one of {', '.join(PREFIXES)}"
        )
    return LayerRange.parse(numbers)


def _invalid(problem: str) -> CakeError:
    return CakeError(f"the topology is not valid: {problem}", "InvalidTopology")

"""Writes a bundle: a model folder with only the weights of one worker, for `cake worker`."""

import json
import math
import os
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import (
    BUNDLE,
    BUNDLE_WEIGHTS,
    CONFIG,
    INDEX,
    ITEM_BYTES,
    Checkpoint,
    TensorInfo,
)
from cake_planner.model.families import canonical_name
from cake_planner.model.shape import ModelShape
from cake_planner.model.vision import VISION, tower_tensors
from cake_planner.schema.topology import WorkerEntry, render_topology
from cake_runtime.weights.files import TensorFiles

_BLOCK_BYTES = 1 << 20


def share_of(
    checkpoint: Checkpoint, shape: ModelShape, ranges: Sequence[LayerRange]
) -> dict[str, TensorInfo]:
    """The tensors that a stage with these layers needs."""
    modules = set(shape.parts(ranges))
    if shape.tied and "model.embed_tokens" in modules:
        # If a tied checkpoint stores the LM head anyway, the worker needs it to verify the tie.
        modules.add("lm_head")
    prefixes = tuple(f"{module}." for module in modules)
    has_tower = VISION in shape.parts(ranges, images=True)
    tower = set(tower_tensors(checkpoint).values() if has_tower else ())
    return {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if tensor in tower or (canonical_name(name) or "").startswith(prefixes)
    }


def write_bundle(
    bundle: Path,
    worker: WorkerEntry,
    share: Mapping[str, TensorInfo],
    checkpoint: Checkpoint,
    source: Path | TensorFiles,
) -> None:
    """Writes to a temporary folder and renames it, so that a failure leaves no partial bundle."""
    if isinstance(source, Path):
        source = TensorFiles(str(source), replace(checkpoint, revision=""))
    source.fetch(share.values(), lambda *_: None)
    temporary = bundle.with_name(f".{secrets.token_hex(8)}")
    model = temporary / "model"
    model.mkdir(parents=True)
    try:
        (temporary / "topology.yml").write_text(render_topology([worker]))
        index = {"weight_map": dict.fromkeys(share, BUNDLE_WEIGHTS)}
        documents = {CONFIG: checkpoint.config, INDEX: index, BUNDLE: _header(checkpoint.tensors)}
        for name, document in documents.items():
            (model / name).write_text(json.dumps(document))
        with (model / BUNDLE_WEIGHTS).open("wb") as file:
            file.writelines(_safetensors(share, source))
            file.flush()
            os.fsync(file.fileno())
        temporary.rename(bundle)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def _safetensors(
    tensors: Mapping[str, TensorInfo], source: TensorFiles
) -> Iterator[bytes | bytearray]:
    # Sorting by descending item size and padding the header keeps every tensor aligned.
    tensors = dict(sorted(tensors.items(), key=lambda item: -ITEM_BYTES.get(item[1].dtype, 1)))
    entries = _header({name: _as_safetensors(tensor) for name, tensor in tensors.items()})
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    for tensor in tensors.values():
        for start in range(0, size := tensor.end - tensor.start, _BLOCK_BYTES):
            block = bytearray(min(size - start, _BLOCK_BYTES))
            source.read_into(memoryview(block), tensor, start)
            yield block


def _as_safetensors(tensor: TensorInfo) -> TensorInfo:
    """GGML's blocks are stored as bytes. The bundle's list of tensors keeps their type."""
    if tensor.dtype in ITEM_BYTES:
        return tensor
    rows = tensor.shape[:-1]
    return replace(
        tensor, dtype="U8", shape=(*rows, (tensor.end - tensor.start) // math.prod(rows))
    )


def _header(tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + tensor.end - tensor.start
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [start, end]}
    return header

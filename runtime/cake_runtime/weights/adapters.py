"""The weights of a master's LoRA adapters, which workers fetch over the link one layer at a time.

A layer's bytes are the A and the B of each of its modules, end to end and as they are stored. They
are served as a file whose name is their digest, so a worker asks only for what it lacks.
"""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import numpy

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.adapter_reader import PeftAdapter, Update, naming
from cake_planner.model.adapters import AdapterInfo
from cake_planner.model.checkpoint import TOKENIZER_FILES, Checkpoint, TensorInfo, model_folder
from cake_planner.model.hub import small_files
from cake_planner.model.peft_config import CONFIG, MERGE, invalid, unsupported
from cake_runtime.link.messages import PIECE_BYTES, AdapterLayer, LoraModule
from cake_runtime.weights.files import TensorFiles
from cake_runtime.weights.origins import ByteRange

_EXPONENTS = {"F32": ("<u4", 0x7F80_0000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
"""The bits that are all set in NaN and in infinity."""


class _PrivateCopy:
    """A file without a name. Training often rewrites an adapter's folder while it is served, and a
    worker that restarts must still get what the others have."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115  It lives as long as this object.
        weakref.finalize(self, self.file.close)


@dataclass(frozen=True)
class StoredLayer:
    """An `Origin` of one layer's bytes."""

    described: AdapterLayer
    copy: _PrivateCopy
    offset: int

    def seeks(self, file: str) -> bool:
        return True

    def stream(self, byte_range: ByteRange) -> Generator[bytes]:
        for start in range(byte_range.start, byte_range.end, PIECE_BYTES):
            size = min(byte_range.end - start, PIECE_BYTES)
            yield os.pread(self.copy.file.fileno(), size, self.offset + start)


@dataclass(frozen=True)
class ServedAdapter(AdapterInfo):
    layers: dict[int, StoredLayer] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, adapter: PeftAdapter, takes_images: bool) -> "ServedAdapter":
        """Downloads it if need be, and checks its numbers."""
        files, by_layer = TensorFiles(adapter.place, adapter.checkpoint), dict[int, list[Update]]()
        for update in adapter.updates:
            by_layer.setdefault(update.layer, []).append(update)
        tower = adapter.tower if takes_images else ()
        with naming(adapter.name):
            matrices = [tensor for update in adapter.updates for tensor in (update.a, update.b)]
            files.fetch([*matrices, *tower], lambda *_: None)
            if not all(_is_zero(files, b) for b in tower):
                raise unsupported(
                    "it changes the vision tower, which is not implemented",
                    f"add --no-images to serve it for text, or {MERGE}",
                )
            try:
                copy = _PrivateCopy()
                layers = {i: _copied(by_layer[i], files, copy) for i in sorted(by_layer)}
                copy.file.flush()
            except OSError as error:
                raise CakeError(
                    f"it cannot be copied to a temporary file ({error.strerror}); set TMPDIR to a "
                    "folder with room for it",
                    "CacheUnusable",
                ) from None
        digests = "".join(layer.described.digest for layer in layers.values())
        return cls(adapter.name, hashlib.sha256(digests.encode()).hexdigest()[:16], layers)

    def share(self, ranges: Iterable[LayerRange]) -> list[AdapterLayer]:
        return [self.layers[i].described for r in ranges for i in r.indices if i in self.layers]


def layer_digest(modules: Sequence[LoraModule], pieces: Iterable[bytes | bytearray]) -> str:
    """Masters and workers of different releases compare it, so never change how it is made."""
    digest = hashlib.sha256(msgspec.msgpack.encode(modules))
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()


def unserved_beside(model: str, base: Checkpoint, adapters: Sequence[PeftAdapter]) -> list[str]:
    """A note on an adapter among the model's own files, which transformers would apply."""
    if base.revision:
        folder = None if base.shards else small_files(model, base.revision, TOKENIZER_FILES)
        place, is_served = model, any(adapter.place == model for adapter in adapters)
    else:
        place = str(folder := model_folder(model))
        is_served = any(os.path.realpath(a.place) == os.path.realpath(place) for a in adapters)
    if is_served or not (folder and Path(folder, CONFIG).exists()):
        return []
    return [
        f"the adapter that lies beside the model's weights ({CONFIG}) is not applied; to serve "
        f"it, add `--adapter NAME={place}` or an entry in spec.adapters"
    ]


def _copied(updates: Sequence[Update], files: TensorFiles, copy: _PrivateCopy) -> StoredLayer:
    def finite_pieces() -> Iterator[bytes]:
        for update in updates:
            integer, exponent = _EXPONENTS[update.a.dtype]
            for piece in (*_pieces(files, update.a), *_pieces(files, update.b)):
                if (numpy.frombuffer(piece, integer) & exponent == exponent).any():
                    raise invalid(f"its weights for {update.module} are not finite", "retrain it")
                copy.file.write(piece)
                yield piece

    modules = [
        LoraModule(name, a.dtype, a.shape[0], a.shape[1], b.shape[0], float(scale))  # type: ignore[arg-type]
        for name, _, a, b, scale in updates
    ]
    offset = copy.file.tell()
    return StoredLayer(AdapterLayer(layer_digest(modules, finite_pieces()), modules), copy, offset)


def _is_zero(files: TensorFiles, tensor: TensorInfo) -> bool:
    integer, _ = _EXPONENTS[tensor.dtype]
    unsigned = (numpy.frombuffer(piece, integer) << 1 for piece in _pieces(files, tensor))
    return not any(bits.any() for bits in unsigned)


def _pieces(files: TensorFiles, tensor: TensorInfo) -> Iterator[bytes]:
    for start in range(0, size := tensor.end - tensor.start, PIECE_BYTES):
        piece = bytearray(min(size - start, PIECE_BYTES))
        files.read_into(memoryview(piece), tensor, start)
        yield bytes(piece)

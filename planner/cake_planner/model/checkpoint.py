"""Reads a checkpoint's config and its safetensors or GGUF headers, but none of its weights.

The input is untrusted: sizes are checked before reading, and only listed files are opened.
"""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from cake_planner.errors import CakeError
from cake_planner.model.families import NOT_POOLED, check_family, check_supported, generates
from cake_planner.model.file_version import FileVersion, open_unchanged
from cake_planner.model.ggml import BLOCK_TYPES
from cake_planner.model.gguf.header import MAGIC
from cake_planner.model.gguf.reader import choose_variant, read_gguf
from cake_planner.model.gguf.variants import (
    all_shards,
    find_variants,
    quantization_in,
    same_model,
    variant_sizes,
)
from cake_planner.model.model_files import LFS_POINTER, is_inside
from cake_planner.model.model_files import MAX_SHARDS as MAX_SHARDS
from cake_planner.model.model_files import ModelFiles as ModelFiles
from cake_planner.model.model_files import TensorInfo as TensorInfo
from cake_planner.model.pooling import POOLING, dense_name, pooling_settings
from cake_planner.model.pooling_files import MODULES, read_pooling
from cake_planner.model.refusals import not_served, other_format

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
BUNDLE = "bundle.json"
"""Lists all the model's tensors in a bundle from `cake split`, which holds only some of them."""
BUNDLE_WEIGHTS = "reduced.safetensors"
QUANT_CONFIG = "hf_quant_config.json"
"""NVIDIA's Model Optimizer describes a quantisation in this file."""
VOCABULARY_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "vocab.json",
    "tiktoken.model",
    "vocab.txt",
)
"""A tokenizer can be built from any one of these."""
PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"
"""Either one describes how images are prepared."""
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    *PROCESSOR_FILES,
    "adapter_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
"""The files that a master reads in addition to the config, if the model has them."""

MAX_JSON_BYTES = 32 << 20
"""The size limit for the config."""
MAX_INDEX_BYTES = 80 << 20
MAX_TENSORS = 700_000
"""Within these two limits, the tensor table fits in one frame from a master to a worker."""
MAX_HEADER_BYTES = 128 << 20
"""The size limit for a safetensors header, and for a bundle's list of tensors."""

ITEM_BYTES = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("I8", "U8", "BOOL", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
}

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=0, lt=2**62)]


@dataclass(frozen=True)
class Checkpoint:
    config: dict[str, Any]
    tensors: dict[str, TensorInfo]
    revision: str = ""
    """The Hub commit. It is empty for a local folder."""
    versions: dict[str, FileVersion] = field(default_factory=dict, compare=False)
    """The version of each file that was read from a folder. The offsets hold only for these."""
    variant: str = ""
    """The name of a GGUF model's variant, such as Q4_K_M."""
    variants: dict[str, int] = field(default_factory=dict)
    """The file bytes of every GGUF variant in the same place, from the smallest to the largest."""
    shards: tuple[str, ...] = ()
    """The files of a GGUF model. The first has the tokenizer, and may have no tensor."""

    @property
    def weight_files(self) -> list[str]:
        return sorted({*self.shards, *(tensor.file for tensor in self.tensors.values())})

    def require_whole(self, model: str) -> None:
        if not all(tensor.file for tensor in self.tensors.values()):
            raise CakeError(
                f"{model} is one worker's bundle from `cake split`; give it to `cake worker`, "
                "and name the whole model here",
                "InvalidModel",
            )

    @property
    def is_headless(self) -> bool:
        """Whether it is a decoder that was saved without the module that has the LM head."""
        names = self.tensors
        return "embed_tokens.weight" in names and "model.embed_tokens.weight" not in names


class _HeaderEntry(msgspec.Struct, gc=False):
    dtype: Annotated[str, msgspec.Meta(max_length=16)]
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=8)]
    data_offsets: tuple[_Size, _Size]


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def model_folder(model: Path | str) -> Path:
    """The folder that a local model's file names are relative to."""
    return Path(model).parent if Path(model).is_file() else Path(model)


def stored_bytes(dtype: str, shape: tuple[int, ...]) -> int | None:
    """The bytes of a tensor in its file, or None if its type is not known."""
    if dtype in ITEM_BYTES:
        return ITEM_BYTES[dtype] * math.prod(shape)
    return BLOCK_TYPES[dtype].stored_bytes(math.prod(shape)) if dtype in BLOCK_TYPES else None


def read_folder(path: Path | str, variant: str = "") -> Checkpoint:
    """Reads a model's folder, or a GGUF file with the other shards of its set."""
    versions: dict[str, FileVersion] = {}
    with local_files(Path(path), versions) as files:
        if Path(path).is_dir():
            checkpoint = read_checkpoint(files, variant=variant)
        else:
            checkpoint = _read_file(files, Path(path).name)
    return replace(checkpoint, versions=versions)


@contextmanager
def local_files(path: Path, versions: dict[str, FileVersion]) -> Iterator[ModelFiles]:
    """The files in a model's folder. Each is added to `versions`, or must match its entry."""

    def read(name: str, start: int, end: int) -> tuple[bytes, int]:
        with open_unchanged(folder / name, versions.get(name)) as file:
            size = versions.setdefault(name, FileVersion.of(file)).size
            file.seek(start)
            return file.read(max(min(end, size) - start, 0)), size

    try:
        folder = model_folder(path)
        found = list(folder.iterdir())
        with suppress(OSError):  # A repository keeps each set of shards in a folder of its own.
            found += folder.glob("*/*.gguf") if folder == path else ()
        with suppress(OSError):  # So does each module of sentence-transformers.
            found += (f for name in (CONFIG, WEIGHTS) for f in path.glob(f"*/{name}"))
        sizes = {str(f.relative_to(folder)): f.stat().st_size for f in found if f.is_file()}
        yield ModelFiles(str(folder), sizes, read, sizes)
    except OSError as error:
        raise CakeError(
            f"cannot read {error.filename or path}: {error.strerror}; give a Hub id such as "
            f"Qwen/Qwen3-8B, a GGUF file, or a folder with {CONFIG} and the safetensors files",
            "ModelNotFound",
        ) from None


def read_checkpoint(files: ModelFiles, revision: str = "", variant: str = "") -> Checkpoint:
    """Where there are both safetensors and GGUF files, a GGUF variant has to be named."""
    if variant or not (CONFIG in files.names and {WEIGHTS, INDEX} & set(files.names)):
        if variants := find_variants(files.names):
            sizes = variant_sizes(files, variants)
            variant = choose_variant(variants, sizes, variant, files.place, hub=bool(revision))
            return replace(
                _read_gguf(files, variants[variant][0], variant, sizes), revision=revision
            )
        if variant:
            raise CakeError(
                f"{files.place} has no GGUF model; leave out :{variant}, or name a repository of "
                "GGUF files, whose name usually ends in -GGUF",
                "ModelNotFound",
            )
    if CONFIG not in files.names:
        raise _missing(files, CONFIG)
    config = _read_config(files)
    if generates(config):  # Refuses before it reads the headers.
        check_supported(config)
    if WEIGHTS in files.names:  # A single file takes precedence over an index, as in transformers.
        tensors = read_safetensors_header(files, WEIGHTS)
    elif INDEX not in files.names:
        raise _missing(files, f"{WEIGHTS} or {INDEX}")
    elif BUNDLE in files.names:
        tensors = _bundled(files, _read_shards(files))
    else:
        tensors = _read_shards(files)
    return _with_pooling(files, Checkpoint(config, tensors, revision))


def _with_pooling(files: ModelFiles, plain: Checkpoint) -> Checkpoint:
    """A whole language model generates text if its sentence-transformers files cannot be served."""
    config = dict(plain.config)
    try:
        if pooling := read_pooling(files, config, partial(read_json, files, limit=MAX_JSON_BYTES)):
            config[POOLING] = json.loads(msgspec.json.encode(pooling))
        check_supported(config)
        tensors = plain.tensors | _dense_tensors(files, config)
    except CakeError as error:
        is_refusal = error.reason in ("InvalidModel", "UnsupportedModel")
        if not (is_refusal and generates(config)) or plain.is_headless:
            raise
        return replace(plain, config=plain.config | {NOT_POOLED: str(error)})
    if plain.is_headless and not pooling:
        raise not_served(
            f"{files.place} was saved without an LM head, and has no {MODULES} that pools",
            "get all files of the model, with its folder 1_Pooling",
        )
    return replace(plain, config=config, tensors=tensors)


def _dense_tensors(files: ModelFiles, config: dict[str, Any]) -> dict[str, TensorInfo]:
    """A bundle has no modules, and holds these tensors among its others."""
    settings, tensors = pooling_settings(config), {}
    for index, dense in enumerate(settings.dense if settings and MODULES in files.names else ()):
        if (file := f"{dense.folder}/{WEIGHTS}") not in files.names or not is_inside(file):
            raise not_served(
                f"{files.place} has no {file!r:.100}, and pickled weights are never loaded",
                "save the model again with a current sentence-transformers",
            )
        for name, tensor in read_safetensors_header(files, file).items():
            tensors[f"{dense_name(index)}.{name.removeprefix('linear.')}"] = tensor
    return tensors


def _read_file(files: ModelFiles, name: str) -> Checkpoint:
    # Ollama's files have no suffix.
    if not name.lower().endswith(".gguf") and files.read(name, 0, len(MAGIC))[0] != MAGIC:
        raise other_format(f"{files.place}/{name}", [name]) or CakeError(
            f"{files.place}/{name} is not a GGUF file; for a model in safetensors, name its folder",
            "ModelNotFound",
        )
    variants = find_variants(same_model(name, files.names))
    variant = next((v for v in variants if name in variants[v]), quantization_in(name) or name)
    return _read_gguf(files, name, variant, variant_sizes(files, {variant: [name]} | variants))


def _read_gguf(files: ModelFiles, name: str, variant: str, sizes: dict[str, int]) -> Checkpoint:
    shards = tuple(all_shards(files, name))
    return Checkpoint(*read_gguf(files, shards), variant=variant, variants=sizes, shards=shards)


def _read_config(files: ModelFiles) -> dict[str, Any]:
    config = read_json(files, CONFIG, dict[str, Any], MAX_JSON_BYTES)
    settings = config.get("quantization_config")
    if QUANT_CONFIG in files.names and not (
        isinstance(settings, dict) and settings.get("quant_method")
    ):
        config["quantization_config"] = read_json(
            files, QUANT_CONFIG, dict[str, Any], MAX_JSON_BYTES
        )
    check_family(config)
    return config


def _bundled(files: ModelFiles, held: dict[str, TensorInfo]) -> dict[str, TensorInfo]:
    """Adds the tensors that a bundle lacks, and restores the types that it stores as bytes."""
    tensors = dict(held)
    for name, entry in read_json(files, BUNDLE, dict[str, _HeaderEntry], MAX_HEADER_BYTES).items():
        if not (tensor := held.get(name)):
            tensors[name] = TensorInfo("", entry.dtype, entry.shape, *entry.data_offsets)
        elif entry.dtype not in ITEM_BYTES:
            if stored_bytes(entry.dtype, entry.shape) != tensor.end - tensor.start:
                raise files.damaged(
                    BUNDLE, f"gives {name!r:.100} a shape that its bytes do not fill"
                )
            tensors[name] = replace(tensor, dtype=entry.dtype, shape=entry.shape)
    return tensors


def _read_shards(files: ModelFiles) -> dict[str, TensorInfo]:
    shard_of = read_json(files, INDEX, _Index, MAX_INDEX_BYTES).weight_map
    if len(shard_of) > MAX_TENSORS:
        raise not_served(
            f"{INDEX} in {files.place} lists {len(shard_of):,} tensors, and the limit is "
            f"{MAX_TENSORS:,}",
            "name a copy of the model with fewer, such as FP8 or GGUF",
        )
    shards = sorted(set(shard_of.values()))
    if len(shards) > MAX_SHARDS:
        raise files.damaged(INDEX, f"names more than {MAX_SHARDS} shards")
    for shard in shards:
        if "/" in shard or shard not in files.names:
            raise files.damaged(INDEX, f"names {shard!r:.100}, which is not a file beside it")
    with ThreadPoolExecutor(8) as pool:  # On the Hub, each header costs two round trips.
        headers = dict(
            zip(shards, pool.map(lambda s: read_safetensors_header(files, s), shards), strict=True)
        )
    for name, shard in shard_of.items():
        if name not in headers[shard]:
            raise files.damaged(shard, f"lacks {name!r:.100}, which the index places there")
    return {name: headers[shard][name] for name, shard in shard_of.items()}


def read_safetensors_header(files: ModelFiles, file: str) -> dict[str, TensorInfo]:
    prefix, size = files.read(file, 0, len(LFS_POINTER))
    files.refuse_lfs_pointer(file, prefix)
    if prefix.startswith(MAGIC):
        raise CakeError(
            f"{file} in {files.place} is a GGUF file; name the file itself",
            "InvalidModel",
        )
    length = int.from_bytes(prefix[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise files.damaged(
            file, f"is not safetensors, or has a header over {MAX_HEADER_BYTES >> 20} MiB"
        )
    data_start = 8 + length
    if data_start > size:
        raise files.damaged(file, f"is cut short: its {size:,} bytes end inside the header")
    header = _decode(files, file, files.read(file, 8, data_start)[0], dict[str, Any])
    header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise files.damaged(file, f"holds more than {MAX_TENSORS:,} tensors")
    try:
        entries = msgspec.convert(header, dict[str, _HeaderEntry])
    except msgspec.ValidationError as error:
        raise files.damaged(file, f"has a malformed header ({error})") from None

    tensors, position = {}, data_start
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = (data_start + offset for offset in entry.data_offsets)
        if start != position or end < start:
            raise files.damaged(file, f"has a gap or an overlap at {name!r:.100}")
        item_bytes = ITEM_BYTES.get(entry.dtype)
        if item_bytes and end - start != item_bytes * math.prod(entry.shape):
            raise files.damaged(file, f"gives {name!r:.100} a shape that its bytes do not fill")
        tensors[name] = TensorInfo(file, entry.dtype, entry.shape, start, end)
        position = end
    if position > size:
        raise files.damaged(file, f"is cut short: it has {size:,} of {position:,} bytes")
    return tensors


def read_json(files: ModelFiles, file: str, kind: type[_T], limit: int) -> _T:
    size = files.sizes.get(file, 0)
    if size <= limit:
        data, size = files.read(file, 0, limit)
    if size > limit:
        raise files.damaged(file, f"is over the limit of {limit >> 20} MiB")
    files.refuse_lfs_pointer(file, data)
    return _decode(files, file, data, kind)


def _decode(files: ModelFiles, file: str, data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(json.loads(data), kind)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise files.damaged(file, f"does not hold the JSON that it should ({error})") from None


def _missing(files: ModelFiles, wanted: str) -> CakeError:
    if wanted == CONFIG and BUNDLE_WEIGHTS in files.names:
        return CakeError(
            f"{files.place} is a bundle without {CONFIG}, as Cake writes them; "
            "make it again from the whole model with this `cake split`",
            "InvalidModel",
        )
    return other_format(files.place, files.names) or CakeError(
        f"{files.place} has no {wanted}; name a GGUF file, or a model as transformers' "
        "save_pretrained writes it",
        "ModelNotFound",
    )

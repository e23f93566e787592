"""Reads a checkpoint's tensors from a folder, the Hugging Face cache or the weight cache."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import CONFIG, Checkpoint, TensorInfo
from cake_planner.model.families import text_config
from cake_planner.model.shape import EMBEDDING, HEAD
from cake_planner.model.vision import VISION
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.files import TensorFiles
from cake_runtime.weights.identity import (
    VARIANT,
    VISION_CONFIG,
    Identity,
    all_parts,
    differences,
    model_digests,
    part_digests,
    part_of,
    spot_digest,
    spot_sample,
    tied_head,
)
from cake_runtime.weights.origins import Origin

_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F64": torch.float64}
_DTYPES |= {"U8": torch.uint8, "F8_E8M0": torch.uint8, "BOOL": torch.bool}


class CheckpointWeights:
    """The weights of one checkpoint."""

    def __init__(
        self, model: str, checkpoint: Checkpoint, origin: Origin | None = None, cached_as: str = ""
    ) -> None:
        self._model = model
        self._in_folder = not checkpoint.revision
        self._parts = all_parts(checkpoint)
        self._tensors = {name: t for part in self._parts.values() for name, t in part.items()}
        tied = text_config(checkpoint.config)["tie_word_embeddings"]
        self._tied_head = tied_head(self._tensors) if tied else None
        self._files = TensorFiles(model, checkpoint, origin, cached_as)
        self.identity: Identity = model_digests(checkpoint)
        """The digests of the config, and of each part as it was when it was last fetched."""

    def needs_cache(self, parts: Collection[str]) -> bool:
        return not self._files.in_whole_files(self._tensors_of(parts))

    def fetch(self, parts: Collection[str], progress: OnProgress = lambda *_: None) -> None:
        """Locates the tensors of these modules, and downloads those that are not on disk."""
        tensors = self._tensors_of(parts)
        self._files.fetch(tensors, progress)
        whole = {part: self._parts[part] for part in parts if part in self._parts}
        self.identity = self.identity | part_digests(whole, self._files.read_samples)
        if self._tied_head and self._tied_head in tensors:
            self._check_tie(self._tied_head)

    def verify(self, parts: Collection[str], expected: Mapping[str, str]) -> None:
        """Raises unless the config and these fetched parts have the digests that are expected."""
        configs = (CONFIG, VISION_CONFIG) if VISION in parts else (CONFIG,)
        ours = {name: self.identity.get(name, "") for name in (*configs, *parts)}
        ours |= {VARIANT: self.identity[VARIANT]} if VARIANT in self.identity else {}
        ours |= {
            name: self._spot_digest(name)
            for name in expected
            if name not in ours and part_of(name) in parts and part_of(name) not in expected
        }
        if not (names := differences(ours, expected)):
            return
        where = names[0] + (f" and {len(names) - 1} more" if names[1:] else "")
        fix = (
            "put the master's model there, or restart the master to serve a new one"
            if self._in_folder
            else "give both the same --model and --revision, or clear a damaged cache with "
            f"`cake rm {self._model}` and restart the master"
        )
        raise CakeError(
            f"{self._model} differs from the model that the master serves, in {where}; {fix}",
            "ModelMismatch",
        )

    def shape(self, name: str) -> tuple[int, ...] | None:
        tensor = self._tensors.get(name)
        return None if tensor is None else tensor.shape

    def read(self, name: str, start: int = 0, stop: int | None = None) -> Tensor:
        return self._read(self._tensors[name], start, stop)

    def dtype(self, name: str) -> str:
        return self._tensors[name].dtype

    def read_rows(self, name: str, start: int, stop: int) -> Tensor:
        """Reads rows of the last dimension. Those of a GGML block type are returned as bytes."""
        tensor = self._tensors[name]
        row_bytes = (tensor.end - tensor.start) // math.prod(tensor.shape[:-1])
        rows = torch.empty(stop - start, row_bytes, dtype=torch.uint8)
        self._files.read_into(rows.numpy().data, tensor, start * row_bytes)
        return rows.view(_DTYPES.get(tensor.dtype, torch.uint8))

    def _read(self, tensor: TensorInfo, start: int = 0, stop: int | None = None) -> Tensor:
        height, *rest = tensor.shape or (1,)
        rows = torch.empty(
            (height if stop is None else stop) - start, *rest, dtype=_DTYPES[tensor.dtype]
        )
        buffer = rows.view(torch.uint8).numpy().data
        self._files.read_into(buffer, tensor, start * math.prod(rest) * rows.itemsize)
        return rows

    def _spot_digest(self, name: str) -> str:
        if not (tensor := self._tensors.get(name)):
            return ""
        return spot_digest(name, tensor, self._files.read_samples(tensor, [spot_sample(tensor)]))

    def _tensors_of(self, parts: Collection[str]) -> list[TensorInfo]:
        if VISION in parts and VISION not in self._parts:
            raise CakeError(
                f"{self._model} lacks the vision tower, which this worker is assigned; give the "
                "master --no-images, or for a bundle, run `cake split` again",
                "InvalidModel",
            )
        prefixes = tuple(f"{part}." for part in parts)
        tensors = [tensor for name, tensor in self._tensors.items() if name.startswith(prefixes)]
        for name, tensor in self._tensors.items():
            if not tensor.file and name.startswith(prefixes):
                raise CakeError(
                    f"the bundle {self._model} lacks {name}, which this worker is assigned; give "
                    "the master the topology that it was split by, or run `cake split` again",
                    "InvalidModel",
                )
        if self._tied_head and EMBEDDING.startswith(prefixes):
            tensors.append(self._tied_head)
        return tensors

    def _check_tie(self, head: TensorInfo) -> None:
        """Rejects a stored LM head that differs from the embedding that it is tied to.

        Such a model would otherwise produce nonsense without an error.
        """
        embedding = self.read(EMBEDDING, 0, head.shape[0])
        if not torch.equal(self._read(head).to(embedding.dtype), embedding):
            raise CakeError(
                f"config.json ties the head to the embedding, but the checkpoint holds an {HEAD} "
                "that differs from it; set tie_word_embeddings to false in config.json",
                "InvalidModel",
            )

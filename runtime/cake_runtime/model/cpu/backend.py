"""The CPU backends: narrow weights with float32 activations.

Arithmetic in float32 is fast on every processor, whereas bfloat16 is not.
"""

import ctypes
import logging
import subprocess
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from cake_planner.layers import LayerRange
from cake_runtime.model.backend import Backend, Segment
from cake_runtime.model.cpu.decoder import NativeExperts, NativeSegment, NativeShardSegment, attend
from cake_runtime.model.cpu.group import SharedMemoryGroup
from cake_runtime.model.cpu.library import load_library
from cake_runtime.model.cpu.lora import add_lora, pack_lora
from cake_runtime.model.cpu.matrix import PackedMatrix
from cake_runtime.model.decoder import Lora
from cake_runtime.model.decoder_loader import decoder_of, fits_decoder, load_decoder_part
from cake_runtime.model.matrix import Matrix
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.weights import MatrixSource, Weights

log = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_VALUE_DIMS = range(16, 513, 16)
"""The value head sizes that the kernel in attention.h supports."""


def cpu_backend(meta_model: MetaModel, dtype: torch.dtype, quantization: str) -> Backend:
    try:
        library = load_library()
    except (OSError, subprocess.CalledProcessError) as error:
        detail = getattr(error, "stderr", b"").decode(errors="replace").partition("\n")[0] or error
        cause = (
            "They could not be built, so this worker is several times slower. Install gcc 12 or "
            f"later, or name it in CC; XDG_CACHE_HOME or ~/.cache must be writable. ({detail})"
        )
        return _fall_back("CPU kernels", cause, Backend(meta_model, _CPU, dtype, quantization))
    if dims := _unsupported_dims(meta_model):
        cause = (
            f"This model's heads have {dims[0]} dimensions, and the kernel takes "
            f"multiples of {_VALUE_DIMS.step} up to {_VALUE_DIMS[-1]}."
        )
        path = "C step" if fits_decoder(meta_model) else "C attention"
        return _fall_back(path, cause, PackedBackend(library, meta_model, dtype, quantization))
    backend_class = NativeBackend if fits_decoder(meta_model) else PackedBackend
    return backend_class(library, meta_model, dtype, quantization)


def _unsupported_dims(meta_model: MetaModel) -> list[int]:
    return [c.value_dim for c in meta_model.kv_caches if c.heads and c.value_dim not in _VALUE_DIMS]


def _fall_back(path: str, cause: str, backend: Backend) -> Backend:
    log.warning("Running without the %s. %s", path, cause)
    backend.lost_paths[path] = cause
    return backend


class PackedBackend(Backend):
    """Runs stock transformers layers, with the matmuls, attention and experts in C."""

    def __init__(
        self, library: ctypes.CDLL, meta_model: MetaModel, dtype: torch.dtype, quantization: str
    ) -> None:
        super().__init__(meta_model, _CPU, dtype, quantization)
        self.compute_dtype = torch.float32
        self.library = library
        self.integer_products = dtype != torch.float32
        """Whether quantised matmuls round their inputs to 8 bits. float32 must stay exact."""
        self.run_experts = NativeExperts(library)
        self.add_lora = partial(add_lora, library)
        if not _unsupported_dims(meta_model):
            self.attend = partial(attend, library)
        library.cake_use_threads(torch.get_num_threads())

    def matrix(self, source: MatrixSource, quantization: str) -> Matrix:
        kind = self.dtype if quantization == "none" else quantization
        return PackedMatrix(self.library, source, kind, self.integer_products)

    def place_lora(self, lora: Lora) -> Lora:
        return pack_lora(lora, self.dtype, self.library.cake_lanes())


class NativeBackend(PackedBackend):
    """Runs a whole forward pass in C, for the layers that `model.decoder` can describe."""

    def load_module(self, part: str, weights: Weights) -> Any:
        return load_decoder_part(self, part, weights)

    def segment(
        self,
        parts: Mapping[str, Any],
        layers: LayerRange,
        blocks: int,
        slots: int,
        window_blocks: int = 0,
    ) -> Segment:
        decoder = decoder_of(self.meta_model, parts, layers)
        hidden_size = self.meta_model.config.hidden_size
        kv_caches = [self.kv_cache(index, blocks, window_blocks) for index in layers.indices]
        if self.group is None:
            return NativeSegment(self.library, decoder, hidden_size, kv_caches)
        assert isinstance(self.group, SharedMemoryGroup)
        return NativeShardSegment(self.library, decoder, hidden_size, kv_caches, self.group.layout)

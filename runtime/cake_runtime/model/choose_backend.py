"""Picks the backend for a device."""

from collections.abc import Collection

import torch

from cake_planner.errors import CakeError
from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu.backend import cpu_backend
from cake_runtime.model.expert_offload import ExpertOffload
from cake_runtime.model.meta_model import MetaModel, layer_name
from cake_runtime.model.pooling.encoder import EncoderBackend
from cake_runtime.model.pooling.encoder_model import EncoderModel


def choose_backend(
    meta_model: MetaModel, device: torch.device, dtype: torch.dtype, quantization: str, eager: bool
) -> Backend:
    """Returns the fastest backend that works on this device, or the reference one if `eager`."""
    if isinstance(meta_model, EncoderModel):  # On a GPU, its large batches suit cuBLAS.
        plain = Backend(meta_model, device, dtype, quantization)
        is_plain = eager or device.type == "cuda"
        return EncoderBackend(plain if is_plain else cpu_backend(meta_model, dtype, quantization))
    if eager:
        return Backend(meta_model, device, dtype, quantization)
    if device.type == "cuda":
        from cake_runtime.model.cuda.backend import cuda_backend  # Only a GPU host has Triton.

        return cuda_backend(meta_model, device, dtype, quantization)
    return cpu_backend(meta_model, dtype, quantization)


def expert_offload(backend: Backend, layers: Collection[int]) -> ExpertOffload | None:
    """Gives the experts of these layers to a CPU backend."""
    if not layers:
        return None
    host = cpu_backend(backend.meta_model, backend.dtype, backend.quantization)
    if host.run_experts is None:
        cause = " ".join(host.lost_paths.values())
        raise CakeError(f"expert offload needs the CPU kernels. {cause}", "WorkerFailed")
    return ExpertOffload(host.layer_matrix, host.run_experts, frozenset(map(layer_name, layers)))

"""Cards differ, and so does what Triton makes for them. A fast path must prove itself at load."""

import gc
import logging
from collections.abc import Callable
from functools import partial

import torch

from cake_runtime.model.backend import Backend
from cake_runtime.model.blueprint import Blueprint
from cake_runtime.model.cuda import probe
from cake_runtime.model.cuda.paths import FastPath, warn_without
from cake_runtime.model.errors import is_out_of_memory

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
"""Two or three times what rounding alone does to the probe's logits."""
KERNEL_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""For one kernel's own output."""


def cuda_backend(
    blueprint: Blueprint, device: torch.device, dtype: torch.dtype, quantization: str
) -> Backend:
    """The backend with each fast path that gives what plain torch gives on this device."""
    # The probe's weights are floats, which it rounds to the kind that the checkpoint holds.
    settings = device, dtype, blueprint.format.kind if blueprint.format else quantization
    try:
        from cake_runtime.model.cuda import checks
        from cake_runtime.model.cuda.fast import FastBackend

        small = probe.shrink(blueprint)
        wanted = probe.logits(Backend(small, *settings))
    except Exception as error:
        _raise_unless_harmless(error, device)
        warn_without("any fast path", repr(error))
        plain = Backend(blueprint, device, dtype, quantization)
        plain.lost_paths = {path.value: repr(error) for path in FastPath.of(blueprint)}
        return plain

    def difference(path: FastPath, on: list[FastPath]) -> str | None:
        for kernel, found, exact in checks.comparisons(path, blueprint, *settings):
            if not (deviation := probe.deviation(found, exact)) <= KERNEL_TOLERANCES[dtype]:
                return f"for {kernel}, the kernel differs from plain torch by {deviation:.2%}"
        trial = FastBackend(small, *settings, [*on, path], probe.BUCKETS, warm_rows=())
        if not (deviation := probe.deviation(probe.logits(trial), wanted)) <= TOLERANCES[dtype]:
            return f"the logits of a small test differ from those of plain torch by {deviation:.2%}"
        return trial.lost_paths.get(path.value)

    paths: list[FastPath] = []
    lost: dict[str, str] = {}
    for path in FastPath.of(blueprint):
        if lacking := path.lacks(blueprint, paths):
            lost[path.value] = f"it needs {lacking[0].value}"
        elif fault := _fault(partial(difference, path, paths), device):
            lost[path.value] = fault
            warn_without(path.value, fault)
        else:
            paths.append(path)
    gc.collect()
    torch.cuda.empty_cache()
    log.info("Fast paths: %s", ", ".join(path.value for path in paths) or "none")
    backend = FastBackend(blueprint, device, dtype, quantization, paths)
    backend.lost_paths = lost
    return backend


def _fault(check: Callable[[], str | None], device: torch.device) -> str | None:
    try:
        with torch.inference_mode():
            return check()
    except Exception as error:
        _raise_unless_harmless(error, device)
        return repr(error)


def _raise_unless_harmless(error: Exception, device: torch.device) -> None:
    """Plain torch cures neither a card that is full for now, nor a fault that has stuck to it."""
    if is_out_of_memory(error):
        raise error
    if device.type == "cuda":
        torch.cuda.synchronize(device)

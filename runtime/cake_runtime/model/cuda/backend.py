"""Builds the CUDA backend from the fast paths that pass a self-test at load.

The self-test is needed because GPUs differ, and so does the code that Triton generates for them.
"""

import gc
import logging
from functools import partial

import torch

from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda.fast_paths import FastPath, warn_without
from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.cuda.selftest.failures import failure_of, kernel_failure, raise_if_fatal
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.quantize import QUANTIZERS

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 8e-2}
"""Two or three times the error that rounding alone causes in the probe model's logits."""


def cuda_backend(
    meta_model: MetaModel, device: torch.device, dtype: torch.dtype, quantization: str
) -> Backend:
    """Returns a backend with every fast path whose results match plain torch on this device."""
    # The probe model has float weights, so it takes the checkpoint's layout only if it can be
    # quantised to that. The checks of single kernels take every layout.
    kind = meta_model.format.kind if meta_model.format else quantization
    settings = device, dtype, kind if kind in QUANTIZERS else "none"
    try:
        from cake_runtime.model.cuda.fast_backend import FastBackend
        from cake_runtime.model.cuda.selftest import kernel_checks
        from cake_runtime.model.cuda.triton_cache import use_checked_cache

        use_checked_cache()
        small = probe_model.shrink(meta_model)
        wanted = probe_model.logits(Backend(small, *settings))
    except Exception as error:
        raise_if_fatal(error, device)
        warn_without("any fast path", repr(error))
        plain = Backend(meta_model, device, dtype, quantization)
        plain.lost_paths = {path.value: repr(error) for path in FastPath.of(meta_model)}
        return plain

    def self_test(path: FastPath, on: list[FastPath]) -> str | None:
        for kernel, found, exact in kernel_checks.comparisons(path, meta_model, *settings):
            if failure := kernel_failure(kernel, found, exact, dtype):
                return failure
        trial = FastBackend(small, *settings, [*on, path], probe_model.BUCKETS, warm_rows=())
        deviation = probe_model.deviation(probe_model.logits(trial), wanted)
        if not deviation <= TOLERANCES[dtype]:
            return f"the logits of a small test differ from those of plain torch by {deviation:.2%}"
        return trial.lost_paths.get(path.value)

    paths: list[FastPath] = []
    lost: dict[str, str] = {}
    for path in FastPath.of(meta_model):
        if missing := path.lacks(meta_model, paths):
            lost[path.value] = f"it needs {missing[0].value}"
        elif failure := failure_of(partial(self_test, path, paths), device):
            lost[path.value] = failure
            warn_without(path.value, failure)
        else:
            paths.append(path)
    gc.collect()
    torch.cuda.empty_cache()
    log.info("Fast paths: %s", ", ".join(path.value for path in paths) or "none")
    backend = FastBackend(meta_model, device, dtype, quantization, paths)
    backend.lost_paths = lost
    return backend

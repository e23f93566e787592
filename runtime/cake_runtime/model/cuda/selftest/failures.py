"""Turns a check of the self-test into the reason why a fast path is lost, or None if it passed."""

from collections.abc import Callable

import torch
from torch import Tensor

from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.errors import is_out_of_memory

KERNEL_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
"""The tolerances for the output of a single kernel."""


def kernel_failure(check: str, found: Tensor, exact: Tensor, dtype: torch.dtype) -> str | None:
    if (error := probe_model.deviation(found, exact)) <= KERNEL_TOLERANCES[dtype]:
        return None
    return f"for {check}, the kernel differs from plain torch by {error:.2%}"


def failure_of(check: Callable[[], str | None], device: torch.device) -> str | None:
    try:
        with torch.inference_mode():
            return check()
    except Exception as error:
        raise_if_fatal(error, device)
        return repr(error)


def raise_if_fatal(error: Exception, device: torch.device) -> None:
    """Raises if plain torch would fail too: the GPU is out of memory, or has a sticky error."""
    if is_out_of_memory(error):
        raise error
    if device.type == "cuda":
        torch.cuda.synchronize(device)

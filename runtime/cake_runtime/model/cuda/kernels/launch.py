# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"
"""Programmatic dependent launch (PDL), and the partial sums that kernels pass to each other.

A decode step is hundreds of kernels of a few microseconds each. From Hopper on, a kernel starts
while the earlier kernels still run, and calls `wait` before it touches anything that they write.
Only the weights and the batch's metadata, which are in place before the first kernel, may be read
sooner. Every program must call `wait`, or else the next kernel could overtake the previous one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from cake_runtime.model.cuda import card


def options(like: Tensor) -> dict[str, Any]:
    """Returns the launch options for a kernel that calls `wait`."""
    dependent = card.card_of(like.device, like.dtype).dependent_launch
    return {"PDL": dependent, "launch_pdl": dependent}


@triton.jit
def wait(PDL: tl.constexpr):
    start_next(PDL)
    wait_for_earlier(PDL)


@triton.jit
def start_next(PDL: tl.constexpr):
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_earlier(PDL: tl.constexpr):
    if PDL:
        gdc_wait()


@triton.jit
def sum_of_parts(pointers, valid, stride, PARTS: tl.constexpr):
    """Adds up, in a fixed order, the partial results of a matmul's splits and experts."""
    total = tl.load(pointers, valid, other=0.0).to(tl.float32)
    for _ in tl.static_range(1, PARTS):
        pointers += stride
        total += tl.load(pointers, valid, other=0.0).to(tl.float32)
    return total

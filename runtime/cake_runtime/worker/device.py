"""Which device a worker computes on, and how much of it is free."""

import os
import platform
import re
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import pynvml
import torch

from cake_planner.batching import MAX_BATCH_TOKENS, MAX_GPU_BATCH_TOKENS
from cake_planner.errors import CakeError
from cake_planner.model.memory import MIB, usable_bytes
from cake_runtime.link.messages import DeviceReport
from cake_runtime.worker.cgroup import cpu_limit, memory_limit

_LIBRARY_BYTES = 256 * MIB
"""The GPU memory that cuBLAS and the kernels take when they first run."""
_MPS_VARIABLES = {"CUDA_MPS_PIPE_DIRECTORY", "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"}
"""NVIDIA's device plugin sets the first in a pod with an MPS share, and GKE's sets the second."""
_MPS_SHARE = 2 / 3
"""Without those, a process has an MPS share if it may use less than this part of the GPU's free
memory. A share with room for a second beside it is at most half, and WSL2 withholds only a little.
"""
_LOADING = threading.Lock()
_LOADING_POLL_SECONDS = 0.5


def choose_device(name: str) -> torch.device:
    name = name.strip().lower()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda|(?:cuda:)?([0-9]{1,2})", name)
    if not match:
        raise CakeError(f"{name!r} is not a device; choose auto, cpu, cuda or cuda:N")
    if not torch.cuda.is_available():
        cause = (
            "check the NVIDIA driver and, in a container, the NVIDIA runtime"
            if torch.version.cuda
            else "this build of torch has no CUDA, so install one that has"
        )
        raise CakeError(
            f"the device {name} was asked for, but there is no usable GPU: {cause}; "
            "or set CAKE_DEVICE=cpu",
            "NoGPU",
        )
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        raise CakeError(f"there is no GPU {index}; choose from cuda:0 to cuda:{count - 1}", "NoGPU")
    return torch.device("cuda", index)


def worker_devices(name: str) -> list[str]:
    """The devices that a worker uses. `auto` and `cuda` mean every visible GPU."""
    if "," in name:
        return [str(choose_device(item)) for item in name.split(",")]
    first = choose_device(name)
    if first.type == "cuda" and name.strip().lower() in ("auto", "cuda"):
        return [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [str(first)]


def stage_devices(device: str, tensor_parallel: int = 1) -> list[list[str]]:
    """For each stage that --device gives, the device of each of its ranks."""
    names, ranks = worker_devices(device), tensor_parallel
    if names == ["cpu"]:
        return [names * ranks]
    if len(names) % ranks:
        raise CakeError(
            f"--tensor-parallel {ranks} needs a multiple of {ranks} devices, but there "
            f"{'is' if len(names) == 1 else 'are'} {len(names)} ({', '.join(names)}); change it, "
            "or list other devices in --device"
        )
    stages = [names[first : first + ranks] for first in range(0, len(names), ranks)]
    for stage in stages if ranks > 1 else ():
        _check_equal(stage)
    return stages


def _check_equal(ranks: list[str]) -> None:
    products = {name: _product(torch.device(name)) for name in ranks}
    if len(set(products.values())) > 1:
        found = ", ".join(f"{name} is {product}" for name, product in products.items())
        raise CakeError(
            f"the ranks of a stage need equal devices, but {found}; list equal ones next to each "
            "other in --device, or leave out --tensor-parallel"
        )
    if ranks[0] != "cpu" and len(products) < len(ranks):
        raise CakeError(
            f"each rank needs a GPU of its own, but a stage has {', '.join(ranks)}; list different "
            "GPUs in --device"
        )


def _product(device: torch.device) -> str:
    """Equal cards may differ a little in memory, so the name alone counts."""
    return "the CPU" if device.type == "cpu" else torch.cuda.get_device_properties(device).name


def thread_count() -> int:
    return max(1, int(min(torch.get_num_threads(), cpu_limit())))


def enter_device(device: torch.device) -> None:
    """Prepares the compute thread. The thread count and the CUDA device are both set per thread."""
    torch.set_num_threads(thread_count())
    if device.type == "cuda":
        torch.cuda.set_device(device)


@contextmanager
def load_lock(waiting: Callable[[str], None]) -> Iterator[None]:
    """Lets one GPU load at a time.

    A load empties the allocator's cache on every GPU, which must not happen during a graph capture.
    """
    while not _LOADING.acquire(timeout=_LOADING_POLL_SECONDS):
        waiting("waiting for another card to load")
    try:
        yield
    finally:
        _LOADING.release()


def device_report(device: torch.device) -> DeviceReport:
    report = partial(DeviceReport, hostname=socket.gethostname(), os=platform.system().lower())
    if device.type == "cpu":
        total, free = _host_memory()
        available = min(usable_bytes("cpu", total), free)
        return report(_host_id(), "cpu", "CPU", total, available, backend="CPU")
    card = torch.cuda.get_device_properties(device)
    uuid, unified = f"GPU-{card.uuid}", bool(card.is_integrated)
    ampere = card.major >= 8  # Triton uses no tensor cores on older GPUs.
    if unified:
        total, free = _host_memory()
        gpu_free = free
    else:
        total, free, gpu_free = _gpu_memory(device, uuid)
    host_total, host_free = _host_memory()
    usable = usable_bytes("unified" if unified else "gpu", total)
    return report(
        id=uuid,
        kind="unified" if unified else "gpu",
        product=card.name,
        memory_bytes=total,
        available_bytes=max(0, min(usable, free - _LIBRARY_BYTES)),
        bfloat16=ampere,
        backend=f"CUDA {torch.version.cuda}",
        max_batch_tokens=MAX_GPU_BATCH_TOKENS if ampere else MAX_BATCH_TOKENS,
        mps=bool(_MPS_VARIABLES & os.environ.keys()) or free < _MPS_SHARE * gpu_free,
        host_bytes=0 if unified else min(usable_bytes("cpu", host_total), host_free),
    )


def _host_id() -> str:
    """The host name tells one machine's containers apart, and the boot time tells machines
    apart."""
    return f"{socket.gethostname()}@{psutil.boot_time():.0f}"


def _host_memory() -> tuple[int, int]:
    host = psutil.virtual_memory()
    total = int(min(host.total, memory_limit()))
    return total, max(0, min(host.available, total - psutil.Process().memory_info().rss))


def _gpu_memory(device: torch.device, uuid: str) -> tuple[int, int, int]:
    """The GPU's total memory, what this process may allocate, and what is free on the whole GPU."""
    # This call creates the CUDA context, so the context's memory does not count as free.
    free, total = torch.cuda.mem_get_info(device)
    try:
        pynvml.nvmlInit()
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:  # A process on a MIG slice may not ask about the whole GPU.
        return total, free, free
    # NVML's total is the one in the node's labels. Under MPS, CUDA calls only this share free.
    return memory.total, min(memory.free, free), memory.free

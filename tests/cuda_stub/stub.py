"""Reads the counters and faults of the preloaded stub driver, whose source is in `driver/`."""

import ctypes
from bisect import bisect_right
from itertools import takewhile

import torch

IDLE_CARD = torch.device("cuda", 0)
CARDS = {name: torch.device("cuda", i) for i, name in enumerate(("sm_75", "sm_86", "sm_90"), 1)}


class Counts(ctypes.Structure):
    """Copies and fills count as kernels. Kernels in a graph count only as `replayed_kernels`."""

    _fields_ = tuple(
        (name, ctypes.c_long)
        for name in ("kernels", "syncs", "replays", "replayed_kernels", "module_loads")
    )


_library = ctypes.CDLL(None)
if not hasattr(_library, "stub_take_counts"):
    raise ImportError("these tests need the stub driver; run them with `make cuda-stub`")
_library.stub_take_counts.restype = Counts
_library.stub_take_faults.restype = ctypes.c_char_p
_library.stub_take_peak.restype = ctypes.c_size_t
_library.stub_has_context.restype = ctypes.c_bool
_library.stub_graph_pointers.restype = ctypes.POINTER(ctypes.c_void_p)


def take_counts():
    """Returns the counts since the last call. `take_faults` and `take_peak` also reset."""
    return _library.stub_take_counts()


def take_faults():
    return list(dict.fromkeys(_library.stub_take_faults().decode().splitlines()))


def used_memory(device):
    """Unlike torch's count, it includes what was allocated from the driver directly."""
    take_peak(device)
    return take_peak(device)


def take_peak(device):
    return _library.stub_take_peak(device.index)


def limit_memory(device, size):
    """Past this size, torch must free its cached memory before it can allocate more."""
    _library.stub_limit_memory(device.index, ctypes.c_size_t(size))


def has_context(device):
    return _library.stub_has_context(device.index)


def graphs_use_freed_tensors(device):
    """Asks torch, because the stub sees only whole segments, which may outlive their tensors."""
    pointers = _library.stub_graph_pointers(device.index)
    free = sorted(
        (block["address"], block["address"] + block["size"])
        for segment in torch.cuda.memory_snapshot()
        if segment["segment_pool_id"] == (0, 0)  # A graph's own pool is free between replays.
        for block in segment["blocks"]
        if block["state"] == "inactive"
    )
    for pointer in set(takewhile(bool, pointers)):
        index = bisect_right(free, pointer, key=lambda block: block[0])
        if index and pointer < free[index - 1][1]:
            return True
    return False

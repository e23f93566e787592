"""GPU memory that another process can read, through the driver's IPC calls.

torch's own sharing opens a tensor on the GPU that holds it, which costs the reader a CUDA context
there. Memory from the driver is also outside torch's allocator, and so never an expandable segment,
which these calls cannot share.
"""

import ctypes
from functools import cache
from typing import Any

import torch
from torch import Tensor

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class IpcBuffer:
    """Any thread may use it. A failure raises RuntimeError, or OSError without NVIDIA's driver."""

    def __init__(self, device: torch.device) -> None:
        self.handle = b""
        self._pointer, self._context, card = ctypes.c_uint64(), ctypes.c_void_p(), ctypes.c_int()
        _call("cuDeviceGet", ctypes.pointer(card), device.index)
        _call("cuDevicePrimaryCtxRetain", ctypes.pointer(self._context), card)  # It is torch's.

    @classmethod
    def allocate(cls, device: torch.device, size: int) -> "IpcBuffer":
        buffer, handle = cls(device), _Handle()
        buffer._call("cuMemAlloc_v2", ctypes.pointer(buffer._pointer), ctypes.c_size_t(size))
        try:
            buffer._call("cuIpcGetMemHandle", ctypes.pointer(handle), buffer._pointer)
        except RuntimeError:
            buffer._call("cuMemFree_v2", buffer._pointer)
            raise
        buffer.handle = bytes(handle)
        return buffer

    @classmethod
    def open(cls, device: torch.device, handle: bytes) -> "IpcBuffer":
        """Maps another process's buffer for `device`, which needs peer access to that GPU."""
        buffer, theirs = cls(device), _Handle.from_buffer_copy(handle)
        place = ctypes.pointer(buffer._pointer)
        buffer._call("cuIpcOpenMemHandle_v2", place, theirs, _LAZY_ENABLE_PEER_ACCESS)
        return buffer

    def close(self) -> None:
        """Undoes `open`. It ignores a failure, since the buffer's owner may have exited."""
        _driver().cuCtxSetCurrent(self._context)
        _driver().cuIpcCloseMemHandle(self._pointer)

    def write(self, offset: int, source: Tensor, stream: torch.cuda.Stream) -> None:
        self._copy(self._pointer.value + offset, source.data_ptr(), source.nbytes, stream)

    def read(self, offset: int, target: Tensor, stream: torch.cuda.Stream) -> None:
        self._copy(target.data_ptr(), self._pointer.value + offset, target.nbytes, stream)

    def _copy(self, target: int, source: int, size: int, stream: torch.cuda.Stream) -> None:
        ends = ctypes.c_uint64(target), ctypes.c_uint64(source)
        queue = ctypes.c_void_p(stream.cuda_stream)
        self._call("cuMemcpyAsync", *ends, ctypes.c_size_t(size), queue)

    def _call(self, name: str, *arguments: Any) -> None:
        _call("cuCtxSetCurrent", self._context)
        _call(name, *arguments)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, ctypes.pointer(text))
        raise RuntimeError(f"{name} failed: {text.value.decode() if text.value else code}")

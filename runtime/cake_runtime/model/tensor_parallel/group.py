"""The ranks of a stage, as a forward pass sees them. Their only collective is a sum."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

_NCCL_SETTINGS = {
    # The ranks are on one machine, and nothing outside it may reach their sockets.
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_NET": "Socket",
    "NCCL_RAS_ENABLE": "0",
    # Otherwise a rank that captures a graph would have to wait for the others.
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_GRAPH_REGISTER": "0",
}
_TIMEOUT = timedelta(minutes=10)
"""A last resort. A lost rank is noticed within seconds, by the process that started it."""


class Group:
    """Every rank must call `all_reduce` in the same order, with the same shapes."""

    _alone = False

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Returns the sum of all ranks' tensors, and may overwrite this one."""
        tensor = tensor.contiguous()
        captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
        if tensor.numel() and (captured or not self._alone):
            self._sum_in_place(tensor)
        return tensor

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a load, whose trial batches must not wait for a rank that is slower or has failed.

        Sums are skipped, but a CUDA graph still records them.
        """
        self._alone = True
        try:
            yield
        finally:
            self._alone = False

    def _sum_in_place(self, tensor: Tensor) -> None:
        raise NotImplementedError


class DistributedGroup(Group):
    """Sums through NCCL, or gloo on a CPU. The ranks meet in an empty file that all can open.

    It leaves torch's default process group alone, so a process can have several.
    """

    def __init__(self, file: str, rank: int, ranks: int, device: torch.device) -> None:
        distributed: Any = torch.distributed
        if device.type == "cuda":
            os.environ.update(_NCCL_SETTINGS)
            kind, options = distributed.ProcessGroupNCCL, distributed.ProcessGroupNCCL.Options()
        else:
            kind, options = distributed.ProcessGroupGloo, distributed.ProcessGroupGloo._Options()
            options._devices = [kind.create_device(hostname="127.0.0.1")]
        options._timeout = _TIMEOUT
        store = distributed.FileStore(file, ranks)
        store.set_timeout(_TIMEOUT)
        self._backend = kind(store, rank, ranks, options)
        self._options = distributed.AllreduceOptions()
        self._options.asyncOp = False  # NCCL then runs on the current stream.
        # NCCL connects, and allocates its buffers, at the first collective. Some hosts claim peer
        # access and then copy wrongly.
        if self.all_reduce(torch.ones(1, device=device)).item() != ranks:
            raise RuntimeError("their first sum came out wrong")

    def _sum_in_place(self, tensor: Tensor) -> None:
        if work := self._backend.allreduce([tensor], self._options):
            work.wait()

"""Sums over the ranks through shared memory, which the C forward pass can do without returning."""

import ctypes
import mmap
import os

import torch
from torch import Tensor

from cake_runtime.model.cpu.structures import CAllReduceCall, CGroup
from cake_runtime.model.tensor_parallel.group import Group


class SharedMemoryGroup(Group):
    """Every rank passes a descriptor of the same file, which is empty at first."""

    def __init__(self, library: ctypes.CDLL, descriptor: int, rank: int, ranks: int) -> None:
        size = ranks * library.cake_mailbox_bytes()
        os.ftruncate(descriptor, size)
        mailboxes = torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)
        self._library = library
        self.layout = CGroup(mailboxes=mailboxes, rank=rank, ranks=ranks)

    def _sum_in_place(self, tensor: Tensor) -> None:
        assert tensor.dtype == torch.float32
        CAllReduceCall(group=self.layout, x=tensor, count=tensor.numel()).run(self._library)

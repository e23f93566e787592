"""Passes activations from one card's process to the next, without a copy to the host.

The sender writes them to a ring buffer on its own GPU, and the frame says where. The receiver
copies them out, and then writes the batch's number to a counter in shared memory. Batches arrive in
order, so that frees every earlier batch too, even one that the receiver has dropped. A batch that
finds no room goes through the host.
"""

import ctypes
import mmap
import os
import random
import secrets
import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from cake_runtime.link.messages import Activations, Assignment, BadFrame, Epoch, Forward
from cake_runtime.model.cuda.ipc_buffer import IpcBuffer
from cake_runtime.model.cuda.transfers import Transfers
from cake_runtime.worker.watchdog import Watchdog, exit_for_restart

NO_IPC_VARIABLE = "CAKE_NO_CUDA_IPC"
RING_BYTES = 16 << 20
"""Four batches of 512 tokens, at a hidden size of 4,096 in 16 bits."""
_ALIGNMENT = 256
_PROBE_BYTES = 1 << 16
_HANDLE = struct.Struct("<16sQ")
"""The offer's secret, which only the two siblings know, and an offset into the ring."""


class IpcUnusable(Exception):
    pass


class IpcOffer(msgspec.Struct, frozen=True):
    epoch: Epoch
    layer: int
    """The first layer that the receiver runs."""
    buffer: bytes
    counter: str
    """The path of a file of eight bytes."""
    secret: bytes


class Ring:
    """Places batches in a buffer, first in and first out. Pure."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._held: deque[tuple[int, int, int]] = deque()
        """Each batch's number, start and end."""
        self._newest = -1

    def place(self, batch: int, size: int, read: int) -> int | None:
        """The offset for a batch, if there is room. `read` is the last batch that was read."""
        if batch <= self._newest:  # The receiver's counter could not tell it from an earlier one.
            return None
        self._newest, held = batch, self._held
        while held and held[0][0] <= read:
            held.popleft()
        first, end = (held[0][1], held[-1][2]) if held else (0, 0)
        gaps = [(end, first)] if held and end <= first else [(end, self._size), (0, first)]
        size += -size % _ALIGNMENT
        for start, stop in gaps:
            if start + size <= stop:
                held.append((batch, start, start + size))
                return start
        return None


@dataclass
class _Channel:
    offer: IpcOffer
    buffer: IpcBuffer
    read: ctypes.c_int64


class CudaIpc:
    """One card's ends: it sends one hop's output at most, and may receive for every hop.

    `upload` runs on the upload thread, `use` on any, and the others on the compute thread.
    """

    def __init__(self, device: torch.device, transfers: Transfers) -> None:
        self._device, self._transfers = device, transfers
        self._buffer: IpcBuffer | None = None
        """It is never freed, because CUDA forbids that while another process has it open."""
        self._offered: _Channel | None = None
        self._ring: Ring | None = None
        self._incoming: dict[tuple[Epoch, int], _Channel] = {}

    def reset(self, assign: Assignment) -> None:
        """Called before a load. A sibling that was quicker may have made its offer already."""
        self._offered = self._ring = None
        for key in [key for key in self._incoming if key[0] != assign.epoch or not assign.hops]:
            self._incoming.pop(key).buffer.close()

    def offer(self, epoch: Epoch, layer: int, folder: str) -> IpcOffer:
        if os.environ.get(NO_IPC_VARIABLE):
            raise IpcUnusable(f"{NO_IPC_VARIABLE} is set")
        if self._ring:
            raise IpcUnusable("this card's buffer serves another hop")
        self._offered, secret = None, secrets.token_bytes(16)
        with _as_unusable():
            self._buffer = buffer = self._buffer or IpcBuffer.allocate(self._device, RING_BYTES)
            self._transfers.write(buffer, 0, self._transfers.upload(_probe(secret)))
            counter = Path(folder, f"{os.getpid()}.read")
            counter.unlink(missing_ok=True)  # An earlier receiver keeps the earlier file.
            counter.write_bytes(ctypes.c_int64(-1))
            offer = IpcOffer(epoch, layer, buffer.handle, str(counter), secret)
            self._offered = _Channel(offer, buffer, _shared_counter(offer.counter))
        return offer

    def accept(self, offer: IpcOffer) -> None:
        """Some hosts claim peer access and then copy wrongly or hang, so this tries a copy."""
        if stale := self._incoming.pop((offer.epoch, offer.layer), None):
            stale.buffer.close()
        probe = _probe(offer.secret)
        with _as_unusable(), Watchdog(True, _exit_on_hang).step():
            read = _shared_counter(offer.counter)
            buffer = IpcBuffer.open(self._device, offer.buffer)
            try:
                if not self._transfers.read(buffer, 0, probe.shape, probe.dtype).cpu().equal(probe):
                    raise IpcUnusable("a copy between the two GPUs came out wrong")
            except Exception:
                buffer.close()
                raise
        self._incoming[offer.epoch, offer.layer] = _Channel(offer, buffer, read)

    def use(self, offer: IpcOffer) -> None:
        """Starts to send by an offer that the receiver has accepted."""
        if self._offered and self._offered.offer is offer:
            self._ring = Ring(RING_BYTES)

    def download(self, batch: Forward, layer: int, output: Tensor) -> bytes | None:
        """The handle of an output for this layer, or None if it must go through the host."""
        channel, ring = self._offered, self._ring
        if not (channel and ring and channel.offer.layer == layer):
            return None
        if (offset := ring.place(batch.batch, output.nbytes, channel.read.value)) is None:
            return None
        self._transfers.write(channel.buffer, offset, output)
        return _HANDLE.pack(channel.offer.secret, offset)

    def upload(self, batch: Forward) -> Tensor | None:
        """The activations that the batch's handle names, or None if it has no handle."""
        assert batch.hidden
        channel = self._incoming.get((batch.epoch, batch.layer))
        uploaded = self._read(channel, batch.hidden) if batch.hidden.handle else None
        if channel:
            channel.read.value = batch.batch
        return uploaded

    def _read(self, channel: _Channel | None, hidden: Activations) -> Tensor:
        if not channel or len(hidden.handle) != _HANDLE.size:
            raise foreign_handle()
        (secret, offset), dtype = _HANDLE.unpack(hidden.handle), getattr(torch, hidden.dtype)
        end = offset + hidden.shape[0] * hidden.shape[1] * dtype.itemsize
        if not secrets.compare_digest(secret, channel.offer.secret) or end > RING_BYTES:
            raise foreign_handle()
        return self._transfers.read(channel.buffer, offset, hidden.shape, dtype)


def foreign_handle() -> BadFrame:
    return BadFrame("a frame was refused: its activations are not on another card of this worker")


def _exit_on_hang(_: str) -> None:
    exit_for_restart(f"a copy between two GPUs has hung; set {NO_IPC_VARIABLE}=1")


def _probe(secret: bytes) -> Tensor:
    pattern = bytearray(random.Random(secret).randbytes(_PROBE_BYTES))
    return torch.frombuffer(pattern, dtype=torch.uint8)


def _shared_counter(path: str) -> ctypes.c_int64:
    with Path(path).open("r+b") as file:
        return ctypes.c_int64.from_buffer(mmap.mmap(file.fileno(), 0))


@contextmanager
def _as_unusable() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError, ValueError) as error:
        raise IpcUnusable(str(error).partition("\n")[0]) from None

"""Copies activations to and from a GPU, overlapped with the compute stream.

torch's pinned-memory allocator never reuses a buffer before the copies that use it have finished.
Its device allocator must be told about a second stream, with `record_stream`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from cake_runtime.model.cuda.ipc_buffer import IpcBuffer


class Transfers:
    """Each direction has its own stream, so an upload never waits behind a download's compute."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._compute = torch.cuda.default_stream(device)
        self._up, self._down = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def upload(self, hidden: Tensor) -> Tensor:
        """Waits for the copy but not for compute. Any thread may call it."""
        torch.cuda.set_device(self._device)  # A new thread would create a context on GPU 0.
        with torch.cuda.stream(self._up):
            uploaded = hidden.pin_memory().to(self._device, non_blocking=True)
        uploaded.record_stream(self._compute)
        self._up.synchronize()
        return uploaded

    def read(
        self, buffer: IpcBuffer, offset: int, shape: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """Like `upload`, from another GPU."""
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._up):
            uploaded = torch.empty(shape, dtype=dtype, device=self._device)
        buffer.read(offset, uploaded, self._up)
        uploaded.record_stream(self._compute)
        self._up.synchronize()
        return uploaded

    def write(self, buffer: IpcBuffer, offset: int, output: Tensor) -> None:
        """Waits for compute and for the copy, so that the reader needs no event."""
        buffer.write(offset, output.contiguous(), self._compute)
        self._compute.synchronize()

    def download(self, output: Tensor) -> Callable[[], Tensor]:
        """Waits for compute, and returns a function that waits for the copy.

        Only the compute thread may call this method.
        """
        kept = output.clone()  # The next replay overwrites a graph's output.
        pinned = torch.empty(kept.shape, dtype=kept.dtype, pin_memory=kept.is_cuda)
        self._down.wait_stream(self._compute)
        with torch.cuda.stream(self._down):
            pinned.copy_(kept, non_blocking=True)
        kept.record_stream(self._down)
        copied = self._down.record_event()
        # Syncing here blames a fault on its own batch, and lets the busy timer and the watchdog
        # measure the GPU's time.
        self._compute.synchronize()

        def wait() -> Tensor:
            torch.cuda.set_device(self._device)
            copied.synchronize()
            return pinned

        return wait

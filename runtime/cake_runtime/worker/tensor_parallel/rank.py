"""What every rank does alike: it joins the others, and builds a backend for its share."""

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cake_planner.errors import CakeError
from cake_planner.model.memory import Workload
from cake_runtime.model.backend import Backend
from cake_runtime.model.choose_backend import choose_backend
from cake_runtime.model.cpu.backend import PackedBackend
from cake_runtime.model.cpu.group import SharedMemoryGroup
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.tensor_parallel.group import DistributedGroup
from cake_runtime.worker.device import choose_device, enter_device, thread_count

log = logging.getLogger(__name__)

_SLOW_SECONDS = 60.0
_WAYS_OUT = (
    "NCCL_DEBUG=WARN logs why; between GPUs, try NCCL_P2P_DISABLE=1, or leave out --tensor-parallel"
)


@dataclass(frozen=True)
class RankSettings:
    rank: int
    devices: tuple[str, ...]
    threads: int
    rendezvous: int
    """This and `mailboxes` are descriptors of files with no name, which every rank inherits."""
    mailboxes: int

    @classmethod
    def of(cls, devices: Sequence[str]) -> "RankSettings":
        """Rank 0's."""
        threads = max(thread_count() // len(devices), 1)
        files = os.memfd_create("rendezvous"), os.memfd_create("mailboxes")
        return cls(0, (*devices,), threads, *files)

    def close(self) -> None:
        os.close(self.rendezvous)
        os.close(self.mailboxes)


class Rank:
    """The constructor waits for all other ranks."""

    def __init__(self, settings: RankSettings) -> None:
        self._settings, self._place = settings, (settings.rank, len(settings.devices))
        self.device = choose_device(settings.devices[settings.rank])
        file, names = f"/proc/self/fd/{settings.rendezvous}", ", ".join(settings.devices)
        slow = f"The ranks on {names} have not connected yet. {_WAYS_OUT}"
        warning = threading.Timer(_SLOW_SECONDS, log.warning, ["%s", slow])
        if settings.rank == 0:
            warning.start()
        try:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                self._distributed = DistributedGroup(file, *self._place, self.device)
        except (RuntimeError, AttributeError) as error:  # torch may be built without NCCL.
            cause = " ".join(str(error).split())
            raise CakeError(
                f"the ranks on {names} cannot connect ({cause:.300}). {_WAYS_OUT}", "WorkerFailed"
            ) from None
        finally:
            warning.cancel()

    def backend(self, meta_model: MetaModel, workload: Workload, eager: bool) -> Backend:
        """Call it on the compute thread."""
        torch.set_num_threads(self._settings.threads)
        enter_device(self.device)
        own = meta_model.with_kv_cache_dtype(workload.kv_cache_dtype).for_rank(*self._place)
        dtype = getattr(torch, workload.dtype)
        backend = choose_backend(own, self.device, dtype, workload.quantization, eager)
        backend.group = (
            SharedMemoryGroup(backend.library, self._settings.mailboxes, *self._place)
            if isinstance(backend, PackedBackend)
            else self._distributed
        )
        return backend

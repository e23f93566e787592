"""Loads a worker's layers and runs batches through them. Every call here may block."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import weight_cache
from cake_planner.model.checkpoint import CONFIG, Checkpoint
from cake_planner.model.hub import read_model
from cake_planner.model.shape import model_shape
from cake_runtime.batch import StepResult
from cake_runtime.link.messages import Activations, Assignment, DeviceReport, Forward, ModelOffer
from cake_runtime.model.choose_backend import expert_offload
from cake_runtime.model.cuda.transfers import Transfers
from cake_runtime.model.stage import Stage
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.folder import read_again
from cake_runtime.weights.master_origin import cached_as, checkpoint_of
from cake_runtime.weights.origins import Origin
from cake_runtime.weights.source import CheckpointWeights
from cake_runtime.worker.adapter_store import AdapterStore
from cake_runtime.worker.device import choose_device, device_report, enter_device, load_lock
from cake_runtime.worker.ipc import CudaIpc, foreign_handle
from cake_runtime.worker.open_checkpoint import OpenCheckpoint as OpenCheckpoint
from cake_runtime.worker.stage_runner import StageRunner
from cake_runtime.worker.transfer_threads import TransferThreads
from cake_runtime.worker.watchdog import Watchdog, exit_for_restart

log = logging.getLogger(__name__)

_FETCH_SHARE = 0.9
"""The part of a load's progress that is the download, since a network is far slower than a disk."""
_LONGEST_CAUSE = 300

_PendingDownload = Callable[[], Tensor]
"""Waits for a copy from the GPU, which `Transfers.download` has started."""


class ModelRunner(StageRunner[Tensor | None, Activations | _PendingDownload]):
    """Runs a real model. Without a `model`, it serves the one that the master last offered.

    `checkpoint` is the model's, if the caller has read it already.
    """

    def __init__(
        self,
        model: str | None,
        revision: str | None,
        device: str,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._device = choose_device(device)
        self._model: OpenCheckpoint | None = None
        self._offered: tuple[ModelOffer, Origin] | None = None
        self._folder: str | None = None
        if model is not None:
            checkpoint = checkpoint or read_model(model, revision)
            self._folder = None if checkpoint.revision else model
            self.shape = model_shape(checkpoint)
            self._model = OpenCheckpoint(checkpoint, CheckpointWeights(model, checkpoint))
            _ = self._model.meta_model  # Fails now if transformers cannot build the config.
        self._stage: Stage | None = None
        self._stage_settings: tuple[OpenCheckpoint, str, str, str, bool] | None = None
        self._adapters = AdapterStore()
        self._weights_lock = threading.Lock()
        """Makes a load wait for a prefetch that has been cancelled but has not noticed yet."""
        self._report = device_report(self._device)
        self._watchdog = Watchdog(self._device.type == "cuda", exit_for_restart)
        self._transfers: Transfers | None = None
        if self._device.type == "cuda":
            self._overlap_transfers()

    def describe(self) -> DeviceReport:
        """The device as it was before this worker loaded anything onto it."""
        if self._stage is None:
            self._report = device_report(self._device)
        return self._report

    def accept(self, offer: ModelOffer, origin: Origin) -> None:
        """Any thread may call this. The next load frees the previous model."""
        if (offer, origin) == self._offered:
            return
        checkpoint, name = checkpoint_of(offer), cached_as(offer)
        shape = model_shape(checkpoint)
        weights = CheckpointWeights(offer.model if offer.on_hub else name, checkpoint, origin, name)
        self._model, self.shape = OpenCheckpoint(checkpoint, weights), shape
        self._offered = offer, origin
        weight_cache.save_metadata(name, offer.revision, checkpoint)

    def load(self, assign: Assignment, progress: OnProgress) -> None:
        model = self._model  # `accept` may replace it meanwhile.
        assert model is not None and self.shape is not None
        parts = self.shape.parts((hop.layers for hop in assign.hops), assign.workload.images)
        # If the master names no identity, the weights must at least stay what they were.
        expected = assign.identity or model.weights.identity
        with self._weights_lock, self._exit_on_gpu_failure():
            if self.ipc:
                self.ipc.reset(assign)
            try:
                self._load(model, assign, parts, expected, progress)
            except CakeError:
                held = [] if assign.identity else [name for name in expected if name != CONFIG]
                if not (rewritten := self._rewritten_model(parts + held, expected)):
                    raise
                self._model = model = rewritten
                self._load(model, assign, parts, expected, progress)
        self.identity = {name: model.weights.identity[name] for name in (CONFIG, *parts)}
        lost = self._stage.backend.lost_paths if self._stage else {}
        self.tower_failure = self._stage.tower_failure if self._stage else ""
        # A compiler's whole error message is left to the log.
        self.lost_paths = {
            path: " ".join(cause.split())[:_LONGEST_CAUSE] for path, cause in lost.items()
        }

    def prefetch(self, assign: Assignment, progress: OnProgress) -> None:
        model, ranges = self._model, [hop.layers for hop in assign.hops]
        assert model is not None and self.shape is not None
        with self._weights_lock:
            parts = self.shape.parts(ranges, assign.workload.images)
            missing = [part for part in parts if part not in self.identity]
            if model.weights.needs_cache(missing):
                model.weights.fetch(missing, progress)
                model.weights.verify(missing, assign.identity)
            self._fetch_adapters(assign, progress)

    def _fetch_adapters(self, assign: Assignment, progress: OnProgress) -> None:
        if assign.adapters:
            self._adapters.fetch(assign.adapters, self.master, progress)

    def _rewritten_model(
        self, parts: list[str], expected: Mapping[str, str]
    ) -> OpenCheckpoint | None:
        """The folder's present model, if its files have changed. Raises if it is the wrong one.

        All layers are then loaded again, so that a stage never mixes two versions of a file.
        """
        if not self._folder or not self._model:
            return None
        if (checkpoint := read_again(self._folder)).versions == self._model.versions:
            return None
        weights = CheckpointWeights(self._folder, checkpoint)
        weights.fetch(parts)
        weights.verify(parts, expected)
        log.info("The files in %s have changed, and hold the master's model", self._folder)
        return OpenCheckpoint(checkpoint, weights)

    def _load(
        self,
        model: OpenCheckpoint,
        assign: Assignment,
        parts: list[str],
        expected: Mapping[str, str],
        progress: OnProgress,
    ) -> None:
        enter_device(self._device)
        self._adapters.keep_only(assign.adapters)
        if not assign.hops:  # This worker is idle, and another may need the device's memory.
            if self._stage:
                with load_lock(partial(progress, 0)):
                    self._stage.release()
            return
        model.weights.verify([], expected)  # A wrong config is refused before any download.
        dtype, quantization = assign.workload.dtype, assign.workload.quantization
        kv_cache_dtype = assign.workload.kv_cache_dtype
        wanted = model, dtype, quantization, kv_cache_dtype, assign.eager
        if self._stage is None or self._stage_settings != wanted:
            with load_lock(partial(progress, 0)):
                if self._stage:
                    self._stage.release()
                progress(0, "preparing kernels")
                self._stage, self._stage_settings = self._open_stage(model, assign), wanted
        ranges = [hop.layers for hop in assign.hops]
        self._stage.takes_images = assign.workload.images
        missing = self._stage.missing_parts(ranges)
        fetching = _FETCH_SHARE if model.weights.needs_cache(missing) else 0.0
        model.weights.fetch(missing, lambda share, doing: progress(fetching * share, doing))
        model.weights.verify(parts, expected)
        self._fetch_adapters(assign, lambda _, doing: progress(fetching, doing))
        with load_lock(partial(progress, fetching)):
            self._stage.hold(
                ranges,
                assign.blocks,
                lambda share: progress(fetching + (1 - fetching) * share, "loading weights"),
                slots=assign.workload.concurrency,
                window_blocks=assign.window_blocks,
                offload=expert_offload(self._stage.backend, assign.offloaded),
                adapters=self._adapters.adapters(assign.adapters),
            )

    def _open_stage(self, model: OpenCheckpoint, assign: Assignment) -> Stage:
        return model.open_stage(assign, self._device)

    def upload(self, batch: Forward) -> Tensor | None:
        if batch.hidden is None:
            return None
        if self._transfers is None:
            return _tensor(batch.hidden)
        with self._upload_watchdog.step(), self._exit_on_gpu_failure():
            if self.ipc and (uploaded := self.ipc.upload(batch)) is not None:
                return uploaded
            return self._transfers.upload(_tensor(batch.hidden))

    def execute(
        self, layers: LayerRange, batch: Forward, hidden: Tensor | None
    ) -> StepResult | Activations | _PendingDownload:
        assert self._stage is not None
        with self._watchdog.step(), self._exit_on_gpu_failure(), torch.inference_mode():
            output = self._stage.forward(layers, batch.chunks, hidden)
            if self.transfer_threads:
                self.transfer_threads.step_launched()  # The GPU is still computing the layers.
            if self._stage.ends_model(layers):
                return self._stage.result(output, batch.chunks)
            if self.ipc and (handle := self.ipc.download(batch, layers.last + 1, output)):
                return _activations(output, handle)
            return self._transfers.download(output) if self._transfers else _activations(output)

    def download(self, hidden: Activations | _PendingDownload) -> Activations:
        if isinstance(hidden, Activations):
            return hidden
        with self._download_watchdog.step(), self._exit_on_gpu_failure():
            return _activations(hidden())

    def _overlap_transfers(self) -> None:
        self._transfers = Transfers(self._device)
        self.ipc = CudaIpc(self._device, self._transfers)
        self.transfer_threads = TransferThreads()
        # Each thread needs a watchdog of its own.
        self._upload_watchdog = Watchdog(True, exit_for_restart)
        self._download_watchdog = Watchdog(True, exit_for_restart)

    @contextmanager
    def _exit_on_gpu_failure(self) -> Iterator[None]:
        """Some CUDA errors last for the life of the process, so only a restart recovers from
        them."""
        try:
            yield
        except RuntimeError:
            try:
                if self._device.type == "cuda":
                    torch.cuda.synchronize(self._device)
            except RuntimeError as error:
                exit_for_restart(f"the GPU has failed ({error}); if that recurs, try --eager")
            raise


def _tensor(hidden: Activations) -> Tensor:
    if hidden.handle:
        raise foreign_handle()
    return torch.frombuffer(hidden.data, dtype=getattr(torch, hidden.dtype)).view(hidden.shape)


def _activations(hidden: Tensor, handle: bytes = b"") -> Activations:
    dtype = str(hidden.dtype).removeprefix("torch.")
    data = bytearray(b"" if handle else hidden.contiguous().view(torch.uint8).numpy().data)
    return Activations(dtype, (hidden.shape[0], hidden.shape[1]), data, handle)  # type: ignore[arg-type]

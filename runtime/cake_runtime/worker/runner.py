"""A worker's blocking half: it loads and computes, both on one thread."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from cake_planner import cache
from cake_planner.checkpoint import Checkpoint
from cake_planner.families import text_config
from cake_planner.hub import read_model
from cake_planner.layers import LayerRange
from cake_planner.shape import ModelShape, model_shape
from cake_runtime.batch import Chunk
from cake_runtime.link.messages import Activations, Assign, DeviceReport, Forward, Offer
from cake_runtime.model.backend import Backend
from cake_runtime.model.blueprint import Blueprint
from cake_runtime.model.cuda.transfers import Transfers
from cake_runtime.model.formats import open_weights
from cake_runtime.model.stage import Stage, choose_backend
from cake_runtime.model.weights import Weights
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.origin import Origin
from cake_runtime.weights.source import CheckpointWeights
from cake_runtime.weights.supplied import cached_as, checkpoint_of
from cake_runtime.worker.device import choose_device, describe, enter_device, loading_alone
from cake_runtime.worker.lanes import Lanes, SideLanes
from cake_runtime.worker.watchdog import Watchdog
from cake_telemetry.sdk import exit_now

log = logging.getLogger(__name__)

_FETCH_SHARE = 0.9
"""Of a load that downloads, since a network is far slower than a disk."""
_LONGEST_CAUSE = 300

Output = Activations | list[int]
Download = Callable[[], Output]
Compute = Callable[[], Download]


class Runner(Protocol):
    shape: ModelShape | None
    """None until a runner without a model has accepted one."""

    def describe(self) -> DeviceReport: ...

    def accept(self, offer: Offer, origin: Origin) -> None: ...

    def load(self, assign: Assign, progress: OnProgress) -> None: ...

    def run(self, layers: LayerRange, batch: Forward) -> Output: ...


@dataclass(frozen=True, slots=True)
class Phases:
    """A run as upload, compute and download. Each gives the next, to be called in its own lane."""

    lanes: Lanes
    upload: Callable[[LayerRange, Forward], Compute]


def phases_of(runner: Runner) -> Phases:
    """A runner with transfers to overlap has `phases`. For any other, `run` is the compute."""

    def compute(layers: LayerRange, batch: Forward) -> Download:
        output = runner.run(layers, batch)
        return lambda: output

    whole = Phases(Lanes(), lambda layers, batch: partial(compute, layers, batch))
    return getattr(runner, "phases", whole)


def lost_paths_of(runner: Runner) -> dict[str, str]:
    """A runner with fast paths to lose has `lost_paths`."""
    return getattr(runner, "lost_paths", {})


class _Model:
    """A checkpoint, and where its tensors come from."""

    def __init__(self, checkpoint: Checkpoint, weights: CheckpointWeights) -> None:
        self.config = text_config(checkpoint.config)
        self.weights = weights
        self.tensors = open_weights(weights, self.config)

    @cached_property
    def blueprint(self) -> Blueprint:
        return Blueprint(self.config)


class _WatchedStage(Stage):
    """Says when a step's layers are launched. A card is still computing them then."""

    def __init__(self, backend: Backend, weights: Weights, launched: Callable[[], None]) -> None:
        super().__init__(backend, weights)
        self._launched = launched

    def forward(self, layers: LayerRange, chunks: Sequence[Chunk], hidden: Tensor | None) -> Tensor:
        output: Tensor = super().forward(layers, chunks, hidden)
        self._launched()
        return output


class ModelRunner:
    """Without a model, it serves the one that it was last offered."""

    def __init__(self, model: str | None, revision: str | None, device: str) -> None:
        self._device = choose_device(device)
        self.shape: ModelShape | None = None
        self._model: _Model | None = None
        self._offered: tuple[Offer, Origin] | None = None
        if model is not None:
            checkpoint = read_model(model, revision)
            self.shape = model_shape(checkpoint)
            self._model = _Model(checkpoint, CheckpointWeights(model, checkpoint))
            _ = self._model.blueprint  # A config that cannot be built stops the start.
        self._stage: Stage | None = None
        self._staged: tuple[_Model, str, str, bool] | None = None
        self._report = describe(self._device)
        self._watchdog = Watchdog(self._device.type == "cuda", _give_up)
        if self._device.type == "cuda":
            self._overlap_transfers()

    def describe(self) -> DeviceReport:
        """The device as it was before this worker put anything on it."""
        if self._stage is None:
            self._report = describe(self._device)
        return self._report

    @property
    def lost_paths(self) -> dict[str, str]:
        """As of the last load. A compiler's whole complaint is left to the log."""
        lost = self._stage.backend.lost_paths if self._stage else {}
        return {path: " ".join(cause.split())[:_LONGEST_CAUSE] for path, cause in lost.items()}

    def accept(self, offer: Offer, origin: Origin) -> None:
        """For any thread: the next load frees the model before it."""
        if (offer, origin) == self._offered:
            return
        checkpoint, name = checkpoint_of(offer), cached_as(offer)
        shape = model_shape(checkpoint)
        weights = CheckpointWeights(offer.model if offer.on_hub else name, checkpoint, origin, name)
        self._model, self.shape = _Model(checkpoint, weights), shape
        self._offered = offer, origin
        cache.remember(name, offer.revision, checkpoint)

    def load(self, assign: Assign, progress: OnProgress) -> None:
        assert self._model is not None
        with self._ending_with_the_card():
            self._load(self._model, assign, progress)

    def _load(self, model: _Model, assign: Assign, progress: OnProgress) -> None:
        enter_device(self._device)
        if not assign.hops:  # It is idle, and another worker may need this device.
            if self._stage:
                with loading_alone(partial(progress, 0)):
                    self._stage.release()
            return
        dtype, quantization = assign.workload.dtype, assign.workload.quantization
        wanted = model, dtype, quantization, assign.eager
        if self._stage is None or self._staged != wanted:
            with loading_alone(partial(progress, 0)):
                if self._stage:
                    self._stage.release()
                progress(0, "preparing kernels")
                backend = choose_backend(
                    model.blueprint, self._device, getattr(torch, dtype), quantization, assign.eager
                )
                stage = _WatchedStage(backend, model.tensors, phases_of(self).lanes.launched)
                self._stage, self._staged = stage, wanted
        ranges = [hop.layers for hop in assign.hops]
        parts = self._stage.missing_parts(ranges)
        fetching = _FETCH_SHARE if model.weights.needs_cache(parts) else 0.0
        model.weights.fetch(parts, lambda share, doing: progress(fetching * share, doing))
        with loading_alone(partial(progress, fetching)):
            self._stage.hold(
                ranges,
                assign.blocks,
                lambda share: progress(fetching + (1 - fetching) * share, "loading weights"),
                slots=assign.workload.concurrency,
            )

    def run(self, layers: LayerRange, batch: Forward) -> Output:
        assert self._stage is not None
        hidden = None if batch.hidden is None else _tensor(batch.hidden)
        with self._ending_with_the_card(), self._watchdog.step():
            output = self._stage.run(layers, batch.chunks, hidden)
        return output if isinstance(output, list) else _activations(output)

    def _overlap_transfers(self) -> None:
        self._transfers = Transfers(self._device)
        # A watchdog follows one thread.
        self._upload_watchdog = Watchdog(True, _give_up)
        self._download_watchdog = Watchdog(True, _give_up)
        self.phases = Phases(SideLanes(), self._upload)

    def _upload(self, layers: LayerRange, batch: Forward) -> Compute:
        with self._upload_watchdog.step(), self._ending_with_the_card():
            hidden = None if batch.hidden is None else self._transfers.upload(_tensor(batch.hidden))
        return partial(self._compute, layers, batch, hidden)

    def _compute(self, layers: LayerRange, batch: Forward, hidden: Tensor | None) -> Download:
        assert self._stage is not None
        with self._watchdog.step(), self._ending_with_the_card():
            output = self._stage.compute(layers, batch.chunks, hidden)
            if isinstance(output, list):
                return lambda: output
            return partial(self._download, self._transfers.download(output))

    def _download(self, wait: Callable[[], Tensor]) -> Output:
        with self._download_watchdog.step(), self._ending_with_the_card():
            return _activations(wait())

    @contextmanager
    def _ending_with_the_card(self) -> Iterator[None]:
        """Some CUDA errors stay for the life of a process, so only a new one can go on."""
        try:
            yield
        except RuntimeError:
            try:
                if self._device.type == "cuda":
                    torch.cuda.synchronize(self._device)
            except RuntimeError as error:
                _give_up(f"the GPU has failed ({error}); if that recurs, try --eager")
            raise


def _give_up(cause: str) -> None:
    """The master sees the links close, and replays its requests on the worker that follows."""
    log.critical("This worker ends, because %s", cause)
    exit_now(os.EX_TEMPFAIL)


def _tensor(hidden: Activations) -> Tensor:
    return torch.frombuffer(hidden.data, dtype=getattr(torch, hidden.dtype)).view(hidden.shape)


def _activations(hidden: Tensor) -> Activations:
    dtype = str(hidden.dtype).removeprefix("torch.")
    data = bytearray(hidden.view(torch.uint8).numpy().data)
    return Activations(dtype, (hidden.shape[0], hidden.shape[1]), data)  # type: ignore[arg-type]

"""The interface between a worker and its model. `ModelRunner` implements it, and tests and
benchmarks fake it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Generic, TypeVar

from cake_planner.layers import LayerRange
from cake_planner.model.shape import ModelShape
from cake_runtime.batch import StepResult
from cake_runtime.link.messages import Activations, Assignment, DeviceReport, Forward, ModelOffer
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.origins import Origin
from cake_runtime.worker.transfer_threads import TransferThreads

if TYPE_CHECKING:
    from cake_runtime.worker.ipc import CudaIpc

Input = TypeVar("Input")
Output = TypeVar("Output")


class StageRunner(ABC, Generic[Input, Output]):
    """A batch passes `upload`, `execute` and, before the last layer, `download`. All may block.

    `Input` and `Output` are the hidden states in the form that the runner's device uses.
    """

    shape: ModelShape | None = None
    """None until a runner without a model has accepted one."""
    master: Origin
    """Where adapters come from. The worker's server sets it."""
    transfer_threads: TransferThreads | None = None
    """Where `upload` and `download` run. None runs them on the compute thread."""
    ipc: "CudaIpc | None" = None
    """How activations pass to and from the worker's other cards. None is through the host."""
    async_scheduling = True
    """Whether the master may send a step before it has seen the previous step's tokens."""
    takes_deltas = True
    """Whether its chunks may hold arrays in place of lists, and a mask for each draft token."""
    lost_paths: Mapping[str, str] = MappingProxyType({})
    """Each fast path that the last load had to do without, with the cause."""
    identity: Mapping[str, str] = MappingProxyType({})
    """The digests of the weights that the last load left in memory."""
    tower_failure = ""
    """Why the last load had to do without the vision tower."""

    @abstractmethod
    def describe(self) -> DeviceReport: ...

    def accept(self, offer: ModelOffer, origin: Origin) -> None:
        """Takes the master's model. It is called only if the runner started without a shape."""
        raise NotImplementedError

    @abstractmethod
    def load(self, assign: Assignment, progress: OnProgress) -> None: ...

    def prefetch(self, assign: Assignment, progress: OnProgress) -> None:
        """Downloads what `load` would. It runs on a thread of its own, while batches execute."""
        progress(1.0, "")

    @abstractmethod
    def upload(self, batch: Forward) -> Input: ...

    @abstractmethod
    def execute(self, layers: LayerRange, batch: Forward, hidden: Input) -> StepResult | Output:
        """Gives the sampled tokens after the model's last layer, and else the hidden states."""

    @abstractmethod
    def download(self, hidden: Output) -> Activations: ...

"""Adapters for the worker. In 0.1.0 a runner had a `run` method, and optionally `phases`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from cake_planner.layers import LayerRange
from cake_planner.model.shape import ModelShape
from cake_runtime.batch import StepResult
from cake_runtime.compat.results import as_list, as_result
from cake_runtime.link.connection import Link
from cake_runtime.link.messages import Activations, Assignment, DeviceReport, Forward, ModelOffer
from cake_runtime.link.tls import Credentials
from cake_runtime.telemetry.worker import StageSpan, WorkerTelemetry
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.weights.origins import Origin
from cake_runtime.worker import link_server
from cake_runtime.worker.executor import StageExecutor
from cake_runtime.worker.stage_runner import StageRunner
from cake_runtime.worker.transfer_threads import TransferThreads

T = TypeVar("T")
Output = Activations | list[int]
Download = Callable[[], Output]
Compute = Callable[[], Download]


class Runner(Protocol):
    shape: ModelShape | None

    def describe(self) -> DeviceReport: ...

    def accept(self, offer: ModelOffer, origin: Origin) -> None: ...

    def load(self, assign: Assignment, progress: OnProgress) -> None: ...

    def run(self, layers: LayerRange, batch: Forward) -> Output: ...


class Lanes:
    def ahead(self, work: Callable[[], T]) -> Callable[[], T]:
        return work

    def behind(self, work: Callable[[], None]) -> None:
        work()

    def drain(self) -> None:
        pass


class SideLanes(Lanes):
    def __init__(self, threads: TransferThreads | None = None) -> None:
        self.threads = threads or TransferThreads()

    def ahead(self, work: Callable[[], T]) -> Callable[[], T]:
        return partial(self.threads.take_upload, self.threads.start_upload(work))

    def behind(self, work: Callable[[], None]) -> None:
        self.threads.start_download(work)

    def drain(self) -> None:
        self.threads.drain()


@dataclass(frozen=True, slots=True)
class Phases:
    lanes: Lanes
    upload: Callable[[LayerRange, Forward], Compute]


def phases_of(runner: Runner) -> Phases:
    def compute(layers: LayerRange, batch: Forward) -> Download:
        output = runner.run(layers, batch)
        return lambda: output

    whole = Phases(Lanes(), lambda layers, batch: partial(compute, layers, batch))
    return getattr(runner, "phases", whole)


def runner_run(self: StageRunner[Any, Any], layers: LayerRange, batch: Forward) -> Output:
    return _execute(self, layers, batch, self.upload(batch))()


def _runner_phases(self: StageRunner[Any, Any]) -> Phases:
    if self.transfer_threads is None:
        raise AttributeError("phases")
    return Phases(
        SideLanes(self.transfer_threads),
        lambda layers, batch: partial(_execute, self, layers, batch, self.upload(batch)),
    )


runner_phases = property(_runner_phases)


def _execute(
    runner: StageRunner[Any, Any], layers: LayerRange, batch: Forward, hidden: object
) -> Download:
    output = runner.execute(layers, batch, hidden)
    return partial(as_list if isinstance(output, StepResult) else runner.download, output)


class _ReleasedRunner(StageRunner[Compute, Download]):
    """Today's interface, around a `Runner`."""

    async_scheduling = False  # 0.1.0 never ran a step past the end of a reply.
    takes_deltas = False

    def __init__(self, runner: Runner) -> None:
        self._runner, self._phases = runner, phases_of(runner)
        if isinstance(self._phases.lanes, SideLanes):
            self.transfer_threads = self._phases.lanes.threads

    @property
    def shape(self) -> ModelShape | None:  # type: ignore[override]
        return self._runner.shape

    def describe(self) -> DeviceReport:
        return self._runner.describe()

    def accept(self, offer: ModelOffer, origin: Origin) -> None:
        self._runner.accept(offer, origin)

    def load(self, assign: Assignment, progress: OnProgress) -> None:
        self._layers = {hop.layers.first: hop.layers for hop in assign.hops}
        self._runner.load(assign, progress)
        self.lost_paths = getattr(self._runner, "lost_paths", {})

    def upload(self, batch: Forward) -> Compute:
        return self._phases.upload(self._layers[batch.layer], batch)

    def execute(self, layers: LayerRange, batch: Forward, hidden: Compute) -> StepResult | Download:
        download = hidden()
        if self.shape and layers.last < self.shape.layer_count - 1:
            return download
        tokens = download()
        assert isinstance(tokens, list)
        return as_result(tokens)

    def download(self, hidden: Download) -> Activations:
        activations = hidden()
        assert isinstance(activations, Activations)
        return activations


class WorkerServer(link_server.WorkerServer):
    def __init__(
        self,
        name: str,
        runner: Runner,
        credentials: Credentials | None = None,
        more_cards: Sequence[Runner] = (),
        dtype: str | None = None,
        telemetry: WorkerTelemetry | None = None,
    ) -> None:
        first, *more = map(_ReleasedRunner, (runner, *more_cards))
        super().__init__(name, first, credentials, more, dtype, telemetry)


class Duty(StageExecutor):
    def __init__(
        self,
        assign: Assignment,
        master: Link,
        runner: Runner,
        compute: Executor,
        credentials: Credentials | None,
        passage: Callable[[Forward], StageSpan | None] = lambda _: None,
    ) -> None:
        super().__init__(assign, master, _ReleasedRunner(runner), compute, credentials, passage)

    take = StageExecutor.submit

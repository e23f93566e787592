"""Real worker servers whose compute is a fixed delay, to measure everything but the kernels."""

import asyncio
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.cluster import even_split, master_of, topology_file
from benchmarks.delayed_link import delayed
from benchmarks.server import BARE, FORK, Server, forked
from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.memory import GIB
from cake_planner.model.shape import ModelShape, model_shape
from cake_planner.schema.topology import WorkerEntry
from cake_runtime.batch import Chunk, StepResult
from cake_runtime.link.messages import Activations, Assignment, DeviceReport, Forward
from cake_runtime.serving import address_of, listen
from cake_runtime.worker.link_server import WorkerServer
from cake_runtime.worker.stage_runner import StageRunner

_MAX_STEPS = 1 << 16


class StandIn(StageRunner[None, Activations]):
    """A fake stage that sleeps instead of computing, and records when it was busy."""

    def __init__(self, shape: ModelShape, delay: float) -> None:
        self.shape = shape
        self._times = FORK.RawArray("d", 2 * _MAX_STEPS)
        """The start and end time of each step, in memory that is shared with the benchmark."""
        self._steps = 0
        self._delay = delay

    def describe(self) -> DeviceReport:
        return DeviceReport(str(id(self)), "gpu", "stand-in", 80 * GIB, 75 * GIB)

    def load(self, assign: Assignment, progress: object) -> None:
        pass

    def upload(self, batch: Forward) -> None:
        pass

    def download(self, hidden: Activations) -> Activations:
        return hidden

    def execute(self, layers: LayerRange, batch: Forward, hidden: None) -> StepResult | Activations:
        start = time.perf_counter()
        if layers.last == self.shape.layer_count - 1:
            output = self.sample(batch.chunks)
        else:
            rows, width = sum(len(chunk.tokens) for chunk in batch.chunks), self.shape.hidden_size
            output = Activations("bfloat16", (rows, width), bytearray(2 * rows * width))
        time.sleep(max(0, start + self._delay - time.perf_counter()))
        self._times[2 * self._steps : 2 * self._steps + 2] = start, time.perf_counter()
        self._steps += 1
        return output

    def sample(self, chunks: Sequence[Chunk]) -> StepResult:
        return StepResult([1000 + chunk.end for chunk in chunks for _ in range(chunk.samples)])

    def busy_share(self, start: float, end: float) -> float:
        steps = zip(self._times[::2], self._times[1::2], strict=True)
        return sum(max(0, min(b, end) - max(a, start)) for a, b in steps) / (end - start)


@contextmanager
def master_of_stand_ins(
    folder: Path, count: int, delay: float
) -> Iterator[tuple[Server, list[StandIn]]]:
    shape = model_shape(read_folder(folder))
    stages = [StandIn(shape, delay) for _ in range(count)]
    with (
        stand_in_topology(stages) as topology,
        Server.running(folder, *master_of(folder, topology), "--concurrency", 32, *BARE) as server,
    ):
        yield server, stages


@contextmanager
def stand_in_topology(
    stages: Sequence[StandIn], draft: StandIn | None = None, link_delay: float = 0
) -> Iterator[Path]:
    """Serves the stand-ins. The draft gets a worker of its own, as far away as any stage."""
    with ExitStack() as stack:

        def serve(runner: StandIn, draft: StandIn | None = None) -> str:
            # Each gets a process, like a real worker. Threads would wait for the client's GIL.
            with listen("127.0.0.1:0", "a stand-in") as listener:
                stack.enter_context(forked(_serve, runner, draft, listener))
                address = address_of(listener)
            return stack.enter_context(delayed(address, link_delay)) if link_delay else address

        split = even_split(stages[0].shape, len(stages))
        workers = [WorkerEntry(f"stage-{i}", serve(s), (split[i],)) for i, s in enumerate(stages)]
        if draft:
            idle = StandIn(stages[0].shape, 0)
            workers.append(WorkerEntry("draft", serve(idle, draft), (), draft=True))
        yield stack.enter_context(topology_file(workers))


def _serve(stage: StandIn, draft: StandIn | None, listener: socket.socket) -> None:
    async def forever() -> None:
        async with WorkerServer("stand-in", stage, draft=draft).serving_links(listener):
            await asyncio.Future()

    asyncio.run(forever())

"""One assignment, from loading its layers until the master withdraws it."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from functools import partial

from cake_planner.errors import CakeError
from cake_runtime.batch import scores_of
from cake_runtime.link.connection import PEER_PATH, Link, LinkLost, dial
from cake_runtime.link.messages import (
    Assign,
    BadFrame,
    BatchFailed,
    Busy,
    Failed,
    Forward,
    Loaded,
    Message,
    Progress,
    Sampled,
)
from cake_runtime.link.tls import Credentials
from cake_runtime.model.errors import is_out_of_memory
from cake_runtime.telemetry.worker import Passage
from cake_runtime.worker.checks import check_assignment, check_batch, is_lone
from cake_runtime.worker.last_step import LastStep
from cake_runtime.worker.meter import Meter, shares
from cake_runtime.worker.runner import Compute, Download, Runner, lost_paths_of, phases_of

log = logging.getLogger(__name__)

MAX_QUEUED_BATCHES = 1024
"""A master sends at most two per device, so only a peer that has gone wrong reaches this."""


class _Withdrawn(Exception):
    pass


class Duty:
    def __init__(
        self,
        assign: Assign,
        master: Link,
        runner: Runner,
        compute: Executor,
        credentials: Credentials | None,
        passage: Callable[[Forward], Passage | None] = lambda _: None,
    ) -> None:
        self.active_at = -math.inf
        """When it last ended a batch; infinite during one."""
        self._meter = Meter()
        self._credentials = credentials
        self._passage = passage
        self._room = threading.Semaphore(MAX_QUEUED_BATCHES)
        self._assign = assign
        self._master = master
        assert runner.shape is not None
        self._runner, self._shape = runner, runner.shape
        self._phases = phases_of(runner)
        self._last_step = LastStep() if is_lone(assign, self._shape) else None
        self._compute = compute
        self._loop = asyncio.get_running_loop()
        self._hops = {hop.layers.first: hop for hop in assign.hops}
        self._links = {"": master}
        self._serving = self._withdrawn = False
        self._task = asyncio.create_task(self._carry_out())

    async def withdraw(self) -> None:
        self._withdrawn = True
        self._task.cancel()
        await asyncio.wait([self._task])

    def take(self, batch: Forward) -> None:
        """Queues a batch. Batches leave in the order they came, which the KV cache relies on."""
        if not self._serving or batch.epoch != self._assign.epoch:
            return
        if not self._room.acquire(blocking=False):
            raise BadFrame(f"a frame was refused: {MAX_QUEUED_BATCHES} batches are waiting")
        claim = self._phases.lanes.ahead(partial(self._upload, batch))
        self._compute.submit(self._run, batch, claim, self._passage(batch))

    async def _carry_out(self) -> None:
        try:
            check_assignment(self._assign, self._shape)
            await self._loop.run_in_executor(self._compute, self._load)
            await self._serve()
        except* Exception as errors:
            failure = _failure(errors.exceptions[0])
            log.error("%s", failure.message)
            self._master.send(failure)
        finally:
            self._serving = False

    async def _serve(self) -> None:
        async with AsyncExitStack() as links, asyncio.TaskGroup() as watchers:
            for host in {hop.next_host for hop in self._assign.hops} - {""}:
                self._master.send(Progress(self._assign.epoch, 1.0, f"dialling {host}"))
                dialling = dial(host, PEER_PATH, self._credentials)
                self._links[host] = await links.enter_async_context(dialling)
                watchers.create_task(_watch(host, self._links[host]))
            held = ", ".join(str(hop.layers) for hop in self._assign.hops)
            log.info("%s", f"Serving layers {held}" if held else "The master needs no layers here")
            self._serving = True
            self._master.send(Loaded(self._assign.epoch, lost_paths_of(self._runner)))
            async for computing, sending in shares(self._meter.seconds, self._link_seconds):
                self._master.send(Busy(self._assign.epoch, computing, sending))

    def _link_seconds(self) -> float:
        return sum(link.busy_seconds() for link in self._links.values())

    def _load(self) -> None:
        # Graphs are captured in a load, so no transfer of an earlier duty may last into it.
        self._phases.lanes.drain()
        self._runner.load(self._assign, self._report_progress)

    def _report_progress(self, share: float, doing: str) -> None:
        self._stop_if_withdrawn()
        self._post("", Progress(self._assign.epoch, share, doing))

    def _stop_if_withdrawn(self) -> None:
        if self._withdrawn:
            raise _Withdrawn

    def _upload(self, batch: Forward) -> Compute:
        self._stop_if_withdrawn()
        check_batch(batch, self._assign, self._shape)
        return self._phases.upload(self._hops[batch.layer].layers, batch)

    def _run(self, batch: Forward, claim: Callable[[], Compute], passage: Passage | None) -> None:
        if passage:
            passage.begin()
        self._room.release()
        self.active_at = math.inf
        self._meter.start()
        try:
            compute = claim()
            self._stop_if_withdrawn()
            answer = partial(self._pass_on, batch, self._step(batch, compute), passage)
        except _Withdrawn:
            return
        except Exception as error:
            if self._last_step:
                self._last_step.fail(batch)
            answer = partial(self._fail, batch, _failure(error), passage)
        finally:
            self._meter.stop()
            self.active_at = time.monotonic()
        self._phases.lanes.behind(answer)

    def _step(self, batch: Forward, compute: Compute) -> Download:
        if not self._last_step:
            return compute()
        self._last_step.begin(batch)
        tokens = compute()()  # They are on the host already.
        assert isinstance(tokens, list)
        self._last_step.end(tokens)
        self._phases.lanes.yield_to_launch()
        return lambda: tokens

    def _pass_on(self, batch: Forward, download: Download, passage: Passage | None) -> None:
        try:
            output = download()
        except Exception as error:
            self._fail(batch, _failure(error), passage)
            return
        hop, stamp = self._hops[batch.layer], passage.end() if passage else None
        if isinstance(output, list):
            sampled = Sampled(batch.epoch, batch.batch, list(output), scores_of(output), stamp)
            self._post("", sampled)
        else:
            layer = hop.layers.last + 1
            onward = Forward(batch.epoch, batch.batch, layer, batch.chunks, output, stamp)
            self._post(hop.next_host, onward)
        if passage:
            passage.report(hop.layers)

    def _fail(self, batch: Forward, failure: Failed, passage: Passage | None) -> None:
        log.error("A batch failed: %s", failure.message)
        self._post("", BatchFailed(batch.epoch, batch.batch, failure.message))
        if passage:
            passage.report_failure(failure)

    def _post(self, host: str, message: Message) -> None:
        """Sends from outside the event loop."""
        self._loop.call_soon_threadsafe(self._links[host].send, message)


async def _watch(host: str, link: Link) -> None:
    try:
        answer = await link.receive()  # The next worker speaks only to refuse.
    except LinkLost as error:
        raise LinkLost(f"lost the link to {host}: {error}") from None
    raise LinkLost(f"{host} refused the link: {getattr(answer, 'message', 'it gave no cause')}")


def _failure(error: BaseException) -> Failed:
    if isinstance(error, CakeError):
        return Failed(error.reason, str(error))
    if isinstance(error, BadFrame | OSError):
        return Failed("WorkerFailed", str(error))
    if is_out_of_memory(error):
        return Failed(
            "OutOfMemory",
            "the device ran out of memory; free some, or lower context or concurrency",
        )
    log.error("Unexpected fault", exc_info=error)
    text = str(error).partition("\n")[0]
    return Failed("WorkerFailed", f"{type(error).__name__}: {text}")

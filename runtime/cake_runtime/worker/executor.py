"""Runs one assignment: loads its layers, then executes batches until the master withdraws it.

A batch passes `submit`, `_upload`, `_compute_batch` and `_send_output`, in that order. On a GPU,
the upload and the sending have threads of their own, so that they overlap other batches' compute.
"""

import asyncio
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any, NamedTuple

from msgspec.structs import replace

from cake_planner.errors import CakeError
from cake_runtime.batch import ChunkFailed, StepResult
from cake_runtime.link.connection import PEER_PATH, Link, LinkLost, dial
from cake_runtime.link.messages import (
    MAX_CANCELLED,
    Assignment,
    BadFrame,
    BatchFailed,
    Cancel,
    Forward,
    Hop,
    Loaded,
    LoadProgress,
    Message,
    Sampled,
    Utilization,
    WorkerFailure,
)
from cake_runtime.link.tls import Credentials
from cake_runtime.model.errors import is_out_of_memory
from cake_runtime.telemetry.worker import StageSpan
from cake_runtime.worker.delta_decoder import DeltaDecoder
from cake_runtime.worker.guess_checker import GuessChecker
from cake_runtime.worker.previous_step import PreviousStep
from cake_runtime.worker.stage_runner import StageRunner
from cake_runtime.worker.utilization import BusyTimer, busy_shares
from cake_runtime.worker.validation import check_assignment, check_batch, is_only_stage, require

log = logging.getLogger(__name__)

MAX_QUEUED_BATCHES = 1024
"""A master sends at most two batches per device, so only a faulty peer reaches this limit."""
_TO_MASTER = ""
"""The `next_host` of a hop whose output goes to the master."""


class _Withdrawn(Exception):
    pass


class _Failure(NamedTuple):
    """Stands for a batch's exception, whose traceback would keep its tensors alive."""

    failure: WorkerFailure
    at_fault: int | None

    @classmethod
    def of(cls, error: Exception) -> "_Failure":
        return cls(failure_of(error), error.index if isinstance(error, ChunkFailed) else None)


class StageExecutor:
    def __init__(
        self,
        assign: Assignment,
        master: Link,
        runner: StageRunner[Any, Any],
        compute: Executor,
        credentials: Credentials | None,
        stage_span: Callable[[Forward], StageSpan | None] = lambda _: None,
        dial_peer: Callable[[str], AbstractAsyncContextManager[Link]] | None = None,
    ) -> None:
        self.active_at = -math.inf
        """When the last batch ended, or infinity while one runs."""
        self._timer, self._finished_at = BusyTimer(), -math.inf
        self._dial_peer = dial_peer or (lambda host: dial(host, PEER_PATH, credentials))
        self._cancelled: deque[int] = deque(maxlen=MAX_CANCELLED)
        self._stage_span = stage_span
        self._queue_space = threading.Semaphore(MAX_QUEUED_BATCHES)
        self._assign = assign
        self._master = master
        assert runner.shape is not None
        self._runner, self._shape = runner, runner.shape
        self._threads = runner.transfer_threads
        self._previous_step = PreviousStep() if is_only_stage(assign, self._shape) else None
        self._guess_checker = GuessChecker()
        self._compute = compute
        self._loop = asyncio.get_running_loop()
        self._hops = {hop.layers.first: hop for hop in assign.hops}
        self._decoders = {
            first: DeltaDecoder(assign, self._shape, self._is_last(hop))
            for first, hop in self._hops.items()
        }
        self._last_images: dict[bytes, bytes] = {}
        self._links = {_TO_MASTER: master}
        self._serving = self._withdrawn = False
        self._task = asyncio.create_task(self._load_and_serve())

    async def withdraw(self) -> None:
        self._withdrawn = True
        self._task.cancel()
        await asyncio.wait([self._task])

    def receive(self, message: Message) -> None:
        """Takes a message about batches, from the master or from the previous stage."""
        match message:
            case Forward():
                self.submit(message)
            case Cancel(self._assign.epoch, batches):
                self._cancelled.extend(batches)

    def submit(self, batch: Forward) -> None:
        """Queues a batch. Batches leave in the order they came, which the KV cache relies on."""
        if not self._serving or batch.epoch != self._assign.epoch:
            return
        if batch.delta:
            require(batch.layer in self._decoders, "its layer is not here")
            chunks = self._decoders[batch.layer].decode(batch.delta)
            if batch.images:
                kept = self._last_images
                self._last_images = {k: new or kept.get(k, b"") for k, new in batch.images.items()}
                for chunk in chunks:
                    chunk.images = [image.with_data(self._last_images) for image in chunk.images]
            batch = replace(batch, chunks=chunks, images={})
        if not self._queue_space.acquire(blocking=False):
            raise BadFrame(f"a frame was refused: {MAX_QUEUED_BATCHES} batches are waiting")
        if batch.dropped:
            self._compute.submit(self._skip_batch, batch)
            return
        upload = self._threads.start_upload(self._upload, batch) if self._threads else None
        self._compute.submit(self._compute_batch, batch, upload, self._stage_span(batch))

    async def _load_and_serve(self) -> None:
        try:
            check_assignment(self._assign, self._shape)
            await self._loop.run_in_executor(self._compute, self._load)
            await self._serve()
        except* Exception as errors:
            failure = failure_of(errors.exceptions[0])
            log.error("%s", failure.message)
            self._master.send(failure)
        finally:
            self._serving = False

    async def _serve(self) -> None:
        async with AsyncExitStack() as links, asyncio.TaskGroup() as watchers:
            for host in {hop.next_host for hop in self._assign.hops} - {_TO_MASTER}:
                self._master.send(LoadProgress(self._assign.epoch, 1.0, f"dialling {host}"))
                self._links[host] = await links.enter_async_context(self._dial_peer(host))
                watchers.create_task(_watch_link(host, self._links[host]))
            held = ", ".join(str(hop.layers) for hop in self._assign.hops)
            log.info("%s", f"Serving layers {held}" if held else "The master needs no layers here")
            self._serving = True
            runner = self._runner
            outcome = dict(runner.lost_paths), dict(runner.identity), runner.tower_failure
            self._master.send(Loaded(self._assign.epoch, *outcome))
            async for computing, sending in busy_shares(self._timer.seconds, self._link_seconds):
                self._master.send(Utilization(self._assign.epoch, computing, sending))

    def _link_seconds(self) -> float:
        return sum(link.busy_seconds() for link in self._links.values())

    def _load(self) -> None:
        if self._threads:  # A load captures CUDA graphs, which no transfer may overlap.
            self._threads.drain()
        self._runner.load(self._assign, self._report_progress)

    def _report_progress(self, share: float, doing: str) -> None:
        self._stop_if_withdrawn()
        self._post(_TO_MASTER, LoadProgress(self._assign.epoch, share, doing))

    def _stop_if_withdrawn(self) -> None:
        if self._withdrawn:
            raise _Withdrawn

    def _upload(self, batch: Forward) -> Any:
        self._stop_if_withdrawn()
        is_checked = batch.delta and self._decoders[batch.layer].is_sound
        check_batch(batch, self._assign, self._shape, not is_checked)
        return self._runner.upload(batch)

    def _skip_batch(self, batch: Forward) -> None:
        """Runs on the compute thread, only to keep its place among the batches."""
        self._queue_space.release()
        self._guess_checker.forget(batch.delta.forgotten if batch.delta else ())
        self._in_order(self._pass_delta_on, batch)

    def _compute_batch(
        self, batch: Forward, upload: Future[Any] | None, span: StageSpan | None
    ) -> None:
        """Runs on the compute thread. `upload` is None if there are no transfer threads."""
        if span:
            span.begin()
        self._queue_space.release()
        self.active_at = math.inf
        self._timer.start()
        threads, began = self._threads, time.monotonic()
        try:
            hidden = threads.take_upload(upload) if threads and upload else self._upload(batch)
            self._stop_if_withdrawn()
            if batch.batch in self._cancelled or self._is_refuted(batch):
                self._in_order(self._pass_delta_on, batch)
                return
            output = self._execute(batch, hidden)
        except _Withdrawn:
            return
        except Exception as error:
            if self._previous_step:
                self._previous_step.fail(batch)
            output = _Failure.of(error)
        finally:
            self._timer.stop()
            self.active_at = time.monotonic()
        self._in_order(self._send_output, batch, output, span, began)

    def _is_refuted(self, batch: Forward) -> bool:
        """The master finds the same in the earlier result, and so expects none for this batch."""
        is_last = self._is_last(self._hops[batch.layer])
        return is_last and all(map(self._guess_checker.refutes, batch.chunks))

    def _in_order(self, send: Callable[..., None], *arguments: Any) -> None:
        """All that leaves goes the same way as activations, so that nothing overtakes them."""
        if self._threads:
            self._threads.start_download(send, *arguments)
        else:
            send(*arguments)

    def _execute(self, batch: Forward, hidden: Any) -> Any:
        layers = self._hops[batch.layer].layers
        if not self._previous_step:
            output = self._runner.execute(layers, batch, hidden)
            if isinstance(output, StepResult):
                self._guess_checker.record(batch.chunks, output.tokens)
            return output
        self._previous_step.begin(batch)
        result = self._runner.execute(layers, batch, hidden)
        self._previous_step.end(result.tokens)
        if self._threads:
            self._threads.hold_downloads()
        return result

    def _send_output(
        self, batch: Forward, output: Any, span: StageSpan | None, began: float
    ) -> None:
        """Sends tokens or a failure to the master, and hidden states to the next stage."""
        if not isinstance(output, StepResult | _Failure):
            try:
                output = self._runner.download(output)
            except Exception as error:
                output = _Failure.of(error)
        if isinstance(output, _Failure):
            failure, at_fault = output
            log.error("A batch failed: %s", failure.message)
            self._post(_TO_MASTER, BatchFailed(batch.epoch, batch.batch, failure.message, at_fault))
            self._pass_delta_on(batch)
            if span:
                span.report_failure(failure)
            return
        hop, stamp = self._hops[batch.layer], span.end() if span else None
        # On a GPU, a batch is launched while the one before it still runs.
        began, self._finished_at = max(began, self._finished_at), time.monotonic()
        seconds = [*batch.seconds, self._finished_at - began]
        if isinstance(output, StepResult):
            self._post(_TO_MASTER, Sampled.of(batch, output, stamp, seconds))
        else:
            layer, chunks = hop.layers.last + 1, [] if batch.delta else batch.chunks
            onward = replace(
                batch, layer=layer, chunks=chunks, hidden=output, stamp=stamp, seconds=seconds
            )
            self._post(hop.next_host, onward)
        if span:
            span.report(hop.layers)

    def _pass_delta_on(self, batch: Forward) -> None:
        """Later deltas build on this batch's, so it goes on without the batch."""
        if batch.delta and not self._is_last(hop := self._hops[batch.layer]):
            layer = hop.layers.last + 1
            onward = Forward(batch.epoch, batch.batch, layer, [], delta=batch.delta, dropped=True)
            self._post(hop.next_host, onward)

    def _is_last(self, hop: Hop) -> bool:
        return hop.layers.last == self._shape.layer_count - 1

    def _post(self, host: str, message: Message) -> None:
        """Sends a message from a thread other than the event loop's."""
        self._loop.call_soon_threadsafe(self._links[host].send, message)


async def _watch_link(host: str, link: Link) -> None:
    try:
        answer = await link.receive()  # The next worker sends nothing but a refusal.
    except LinkLost as error:
        raise LinkLost(f"lost the link to {host}: {error}") from None
    raise LinkLost(f"{host} refused the link: {getattr(answer, 'message', 'it gave no cause')}")


def failure_of(error: BaseException) -> WorkerFailure:
    if isinstance(error, CakeError):
        return WorkerFailure(error.reason, str(error))
    if isinstance(error, BadFrame | OSError):
        return WorkerFailure("WorkerFailed", str(error))
    if is_out_of_memory(error):
        return WorkerFailure(
            "OutOfMemory",
            "the device ran out of memory; free some, or lower context or concurrency",
        )
    log.error("Unexpected fault", exc_info=error)
    text = str(error).partition("\n")[0]
    return WorkerFailure("WorkerFailed", f"{type(error).__name__}: {text}")

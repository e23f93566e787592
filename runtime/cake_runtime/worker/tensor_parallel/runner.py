"""Rank 0 of a stage. It alone downloads weights, takes batches from the links and samples."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import msgspec
from torch import Tensor

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.checkpoint import Checkpoint
from cake_planner.model.tensor_parallel import check_divisible
from cake_runtime.batch import Chunk
from cake_runtime.link.messages import Assignment, DeviceReport
from cake_runtime.model.backend import Backend
from cake_runtime.model.expert_offload import ExpertOffload
from cake_runtime.model.forward_batch import PackedBatch
from cake_runtime.model.lora import Adapter
from cake_runtime.model.stage import Stage
from cake_runtime.weights.fetch import OnProgress
from cake_runtime.worker.executor import failure_of
from cake_runtime.worker.runner import ModelRunner, OpenCheckpoint
from cake_runtime.worker.tensor_parallel import commands
from cake_runtime.worker.tensor_parallel.followers import Followers
from cake_runtime.worker.tensor_parallel.rank import Rank, RankSettings


class TensorParallelRunner(ModelRunner):
    def __init__(
        self,
        model: str | None,
        revision: str | None,
        devices: Sequence[str],
        checkpoint: Checkpoint | None = None,
    ) -> None:
        if sys.platform != "linux":
            raise CakeError("tensor parallelism needs Linux; leave out --tensor-parallel")
        super().__init__(model, revision, devices[0], checkpoint)
        self._ranks = len(devices)
        if self.shape:
            check_divisible(self.shape, memory.workload(self.shape), self._ranks)
        self._settings = RankSettings.of(devices)
        self._followers = Followers(self._settings)
        try:
            self._rank = Rank(self._settings)
            self._joint_report = self._ask_for_reports()
        except BaseException:
            self.close()
            raise

    def describe(self) -> DeviceReport:
        if self._followers.in_use.acquire(blocking=False):  # The caller must not wait for a load.
            try:
                if self._stage is None:
                    self._joint_report = self._ask_for_reports()
            finally:
                self._followers.in_use.release()
        return self._joint_report

    def load(self, assign: Assignment, progress: OnProgress) -> None:
        assert self.shape is not None
        if assign.hops:
            offloads = assign.workload.expert_offload or bool(assign.offloaded)
            workload = replace(assign.workload, expert_offload=offloads)
            check_divisible(self.shape, workload, self._ranks)
        super().load(assign, progress)

    def close(self) -> None:
        """Ends the followers. A process that exits need not call this."""
        self._followers.close()
        self._settings.close()

    def _open_stage(self, model: OpenCheckpoint, assign: Assignment) -> Stage:
        self._stage = None  # The followers drop theirs, even if the new one fails.
        meta_model, settings = model.meta_model, (assign.workload, assign.eager)
        backend, _ = self._followers.call(
            commands.Open(model.config, dict(meta_model.layouts), *settings),
            partial(self._rank.backend, meta_model, *settings),
        )
        return _LeadingStage(backend, model, self._followers)

    def _ask_for_reports(self) -> DeviceReport:
        own, others = self._followers.call(commands.Describe(), super().describe)
        return joint_report([own, *others])


def joint_report(reports: Sequence[DeviceReport]) -> DeviceReport:
    """What each rank can count on. Ranks on a CPU share one memory."""
    first = reports[0]
    sharers = sum(report.id == first.id for report in reports)
    return msgspec.structs.replace(
        first,
        memory_bytes=min(report.memory_bytes for report in reports) // sharers,
        available_bytes=min(report.available_bytes for report in reports) // sharers,
        host_bytes=0,  # No experts can be offloaded.
        ranks=len(reports),
    )


class _LeadingStage(Stage):
    """Rank 0's share of a stage. The followers repeat each call with theirs."""

    def __init__(self, backend: Backend, model: OpenCheckpoint, followers: Followers) -> None:
        super().__init__(backend, model.tensors)
        self._stored, self._followers = model.weights, followers
        self._sent: list[Adapter] | None = None

    def hold(
        self,
        ranges: Sequence[LayerRange],
        blocks: int,
        progress: Callable[[float], None] = lambda _: None,
        slots: int = 1,
        window_blocks: int = 0,
        offload: ExpertOffload | None = None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        # A stage knows its adapters by identity. With new copies, only the followers would build
        # their segments again.
        is_sent = self._sent is not None and [*map(id, adapters)] == [*map(id, self._sent)]
        self._sent, cache = [*adapters], (slots, window_blocks)
        try:
            _, lost_paths = self._followers.call(
                commands.Hold(
                    self._stored, [*ranges], blocks, *cache, None if is_sent else self._sent
                ),
                partial(super().hold, ranges, blocks, progress, *cache, adapters=adapters),
                waiting=partial(progress, 1),
            )
            _check_same_paths([self.backend.lost_paths, *lost_paths])
        except Exception:
            # Otherwise some ranks would keep graphs that the others have to capture anew.
            self.release(keep=[*self._parts])
            raise

    def release(self, keep: Sequence[str] = ()) -> None:
        self._sent = None
        self._followers.call(commands.Release([*keep]), partial(super().release, keep))

    def forward(self, layers: LayerRange, chunks: Sequence[Chunk], hidden: Tensor | None) -> Tensor:
        batch = PackedBatch.of(chunks)
        self._followers.send(commands.Step(layers, batch))
        try:
            return self.forward_batch(layers, batch.on(self.backend.device, chunks), hidden)
        except Exception as error:  # The followers are inside a collective, which has no way out.
            cause = failure_of(error).message
            self._followers.exit_for_restart(f"a batch has failed on rank 0: {cause}")


def _check_same_paths(lost_paths: Sequence[dict[str, str]]) -> None:
    """Paths pad and sum differently, so ranks on different paths would fall out of step."""
    for rank, lost in enumerate(lost_paths):
        for path, cause in lost.items():
            if not all(path in other for other in lost_paths):
                raise CakeError(
                    f"rank {rank} has lost the fast path {path!r}, which another rank has "
                    f"({cause:.300}); mend that, or use --eager",
                    "WorkerFailed",
                )

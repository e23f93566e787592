"""A rank other than 0. It carries out rank 0's commands in order, and has no links of its own."""

import logging
from multiprocessing.connection import Connection
from typing import Any

import torch

from cake_planner.errors import CakeError
from cake_planner.model.gguf.architectures import architecture_of
from cake_runtime.model.formats import open_weights
from cake_runtime.model.formats.gguf_weights import GgufWeights
from cake_runtime.model.lora import Adapter
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.stage import Stage
from cake_runtime.worker.adapter_store import on_disk
from cake_runtime.worker.device import device_report
from cake_runtime.worker.executor import failure_of
from cake_runtime.worker.tensor_parallel import commands
from cake_runtime.worker.tensor_parallel.rank import Rank, RankSettings

log = logging.getLogger(__name__)


def follow(leader: Connection) -> None:
    """Returns if rank 0 has gone, or if this rank cannot keep in step with the others."""
    settings: RankSettings = leader.recv()
    try:
        _Follower(leader, Rank(settings)).run()
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        log.error("Rank %d has failed: %s", settings.rank, failure_of(error).message)


class _Follower:
    def __init__(self, leader: Connection, rank: Rank) -> None:
        self._leader, self._rank = leader, rank
        self._config: dict[str, Any] = {}
        self._stage: Stage | None = None
        self._adapters: list[Adapter] = []

    def run(self) -> None:
        while True:
            match command := self._leader.recv():
                case commands.Step():
                    self._step(command)
                case commands.Cancel():
                    pass
                case _:
                    try:
                        answer = self._carry_out(command)
                    except Exception as error:
                        answer = failure_of(error)
                    self._await_device()
                    self._leader.send(answer)

    def _step(self, step: commands.Step) -> None:
        assert self._stage is not None
        self._stage.forward_batch(step.layers, step.batch.on(self._rank.device), None)
        self._await_device()

    def _await_device(self) -> None:
        """Raises if the GPU has failed, which would otherwise leave the other ranks waiting."""
        if self._rank.device.type == "cuda":
            torch.cuda.synchronize(self._rank.device)

    def _carry_out(self, command: commands.Command) -> object:
        match command:
            case commands.Describe():
                return device_report(self._rank.device)
            case commands.Open(config, layouts, workload, eager):
                self._config, self._stage = config, None
                backend = self._rank.backend(MetaModel(config, layouts), workload, eager)
                self._stage = Stage(backend, None)  # type: ignore[arg-type]  # `Hold` brings them.
            case commands.Hold():
                return self._hold(command)
            case commands.Release(keep) if self._stage:
                self._stage.release(keep)
                self._adapters = []
        return None

    def _hold(self, hold: commands.Hold) -> dict[str, str]:
        stage, config, gguf = self._stage, self._config, architecture_of(self._config)
        assert stage is not None
        if hold.adapters is not None:
            self._adapters = [on_disk(adapter) for adapter in hold.adapters]
            hold.adapters.clear()  # The command is kept until the next one has come.
        stage.weights = (
            GgufWeights(hold.weights, gguf, config) if gguf else open_weights(hold.weights, config)
        )
        cache = hold.blocks, self._stop_if_cancelled, hold.slots, hold.window_blocks
        stage.hold(hold.ranges, *cache, adapters=self._adapters)
        return stage.backend.lost_paths

    def _stop_if_cancelled(self, _share: float) -> None:
        if self._leader.poll():  # Until it has an answer, rank 0 sends nothing but `Cancel`.
            raise CakeError("the load was cancelled", "WorkerFailed")

"""Groups a worker's devices into stages, and opens the runner of each."""

from collections.abc import Sequence
from typing import Any

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.worker.device import worker_devices
from cake_runtime.worker.runner import ModelRunner
from cake_runtime.worker.stage_runner import StageRunner


def stage_devices(device: str, tensor_parallel: int = 1) -> list[list[str]]:
    """For each stage that --device gives, the device of each of its ranks."""
    if tensor_parallel != 1:
        raise CakeError("this release has no tensor parallelism; leave out --tensor-parallel")
    return [[name] for name in worker_devices(device)]


def open_runner(
    model: str | None, revision: str | None, ranks: Sequence[str], checkpoint: Checkpoint | None
) -> StageRunner[Any, Any]:
    return ModelRunner(model, revision, ranks[0], checkpoint)

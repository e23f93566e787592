"""Opens the runner that suits a stage's devices."""

from collections.abc import Sequence
from typing import Any

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.worker.runner import ModelRunner
from cake_runtime.worker.stage_runner import StageRunner
from cake_runtime.worker.tensor_parallel.runner import TensorParallelRunner


def open_runner(
    model: str | None, revision: str | None, ranks: Sequence[str], checkpoint: Checkpoint | None
) -> StageRunner[Any, Any]:
    if len(ranks) > 1:
        return TensorParallelRunner(model, revision, ranks, checkpoint)
    return ModelRunner(model, revision, ranks[0], checkpoint)

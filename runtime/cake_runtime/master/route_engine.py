"""What a pipeline and its routes need of the engine that feeds them."""

from collections.abc import Collection
from typing import Protocol

from cake_planner.schema.master_status import MasterStatus
from cake_runtime.batch import StepResult
from cake_runtime.link.messages import SendStamp
from cake_runtime.master.first_stage import FirstStage
from cake_runtime.master.limits import BatchLimits


class RouteEngine(Protocol):
    context: int | None

    def record_route(self, processes: Collection[str]) -> None: ...

    def start(
        self, first_stage: FirstStage, blocks: int, depth: int, limits: BatchLimits | None = None
    ) -> None: ...

    def handle_result(
        self, batch: int, result: StepResult, stamp: SendStamp | None = None
    ) -> None: ...

    def pause(self) -> None: ...

    def explain_pause(self, cause: str) -> None: ...

    def report(self, status: MasterStatus) -> None:
        """Fills in the counts of requests and of KV blocks."""

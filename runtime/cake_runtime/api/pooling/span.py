"""Telemetry for one request to a pooling model."""

import time
from collections.abc import Mapping
from typing import Any

from cake_runtime.api.generation.http_span import HttpSpan
from cake_runtime.batch import Chunk
from cake_runtime.link.messages import MASTER, SendStamp
from cake_runtime.telemetry.master import RequestMetrics
from cake_runtime.telemetry.propagation import context_of, record_hop, trace_of
from cake_telemetry.sdk import Telemetry


class PoolingSpan(HttpSpan):
    """It is also the engine's observer, and the parent of the stages' spans."""

    def __init__(
        self,
        telemetry: Telemetry,
        metrics: RequestMetrics,
        model: str,
        operation: str,
        headers: Mapping[str, str],
    ) -> None:
        super().__init__(telemetry, metrics, model, lambda *_, **__: "", operation, headers)
        self.finished = False
        self._inputs = self._tokens = 0

    @property
    def is_recording(self) -> bool:
        return self._span.is_recording()

    def accepted(self, inputs: int, tokens: int) -> None:
        self._inputs, self._tokens = inputs, tokens
        self._metrics.tokens["input"] += tokens

    def sending(self, chunk: Chunk) -> None:
        chunk.trace = trace_of(self._context, "stages")

    def returned(self, chunk: Chunk, stamp: SendStamp) -> None:
        if chunk.trace and self._telemetry.wants("stages"):
            parent = context_of(chunk.trace)
            record_hop(self._telemetry.tracer, parent, stamp, MASTER, time.time_ns())

    def advanced(self) -> None:
        """There are no phases to tell apart."""

    def interrupted(self, cause: str) -> None:
        if cause:
            self._span.add_event("failover", {"cake.failover.cause": cause})

    def _error_type(self, error: BaseException | None) -> str:
        return "" if self.finished else super()._error_type(error)

    def _counts(self) -> dict[str, Any]:
        return {"prompt_tokens": self._tokens, "completion_tokens": 0}

    def _outcome(self, counts: dict[str, Any]) -> dict[str, Any]:
        return {"gen_ai.usage.input_tokens": self._tokens, "cake.inputs": self._inputs}

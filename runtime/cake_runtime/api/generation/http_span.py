"""Telemetry for one completion request: its root span, its log line and its latency histograms."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from aiohttp import web
from opentelemetry.context import Context
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.reply import Reply
from cake_runtime.api.generation.request import CommonParameters
from cake_runtime.api.generation.transcript import Decode, transcript
from cake_runtime.api.generation.updates import usage
from cake_runtime.telemetry.master import RequestMetrics
from cake_runtime.telemetry.propagation import W3C
from cake_runtime.telemetry.request_tracer import RequestTracer
from cake_telemetry.sdk import Telemetry

_GROUPS = ("request", "stages", "steps", "text")
"""The span groups that need the request's span, which is the parent of all their spans."""
_CANCELLED = "cancelled"


class HttpSpan:
    """Traces one HTTP request.

    It records an error's type but never its message, which may quote the prompt.
    """

    def __init__(
        self,
        telemetry: Telemetry,
        metrics: RequestMetrics,
        model: str,
        decode: Decode,
        operation: str,
        headers: Mapping[str, str],
    ) -> None:
        self._telemetry, self._metrics, self._decode = telemetry, metrics, decode
        self._arrived_at = time.monotonic()
        self._labels = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "cake",
            "gen_ai.request.model": model,  # The served name, since a request may send any name.
        }
        self._context = W3C.extract(headers) if telemetry.settings.protocols else Context()
        self._span: Span = INVALID_SPAN
        if any(map(telemetry.wants, _GROUPS)):
            self._span = telemetry.tracer.start_span(
                f"{operation} {model}", self._context, SpanKind.SERVER, self._labels
            )
            self._context = set_span_in_context(self._span)
        self._id, self._params = "A request", CommonParameters()
        self._replies: Sequence[Reply] = []
        self._request_tracers: list[RequestTracer] = []

    def __enter__(self) -> Self:
        return self

    def set_model(self, model: str) -> None:
        """Names the adapter that the body has asked for."""
        if model != self._labels["gen_ai.request.model"]:
            self._labels["gen_ai.request.model"] = model
            self._span.set_attribute("gen_ai.request.model", model)
            self._span.update_name(f"{self._labels['gen_ai.operation.name']} {model}")

    def follow(
        self, response_id: str, params: CommonParameters, replies: Sequence[Reply]
    ) -> list[RequestTracer]:
        """Attaches the request's replies, and returns a tracer for each."""
        self._id, self._params, self._replies = response_id, params, replies
        common = self._telemetry, self._metrics, self._context, self._span.is_recording()
        self._request_tracers = [
            RequestTracer(*common, reply.request, reply.choice) for reply in replies
        ]
        return self._request_tracers

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for request_tracer in self._request_tracers:
            request_tracer.close()
        error_type, seconds = self._error_type(error), time.monotonic() - self._arrived_at
        failure = {"error.type": error_type} if error_type else {}
        self._metrics.duration.record(seconds, self._labels | failure, self._context)
        if not error_type:
            self._record_token_latencies()
        counts = self._counts()
        self._telemetry.log.log(
            logging.INFO if error_type in ("", _CANCELLED) else logging.WARNING,
            "%s ended (%s) after %.3f s, with %d tokens in and %d out",
            *(self._id, error_type or "ok", seconds),
            *(counts["prompt_tokens"], counts["completion_tokens"]),
            extra={"trace": self._context},
        )
        if self._span.is_recording():
            self._span.set_attributes(failure | self._outcome(counts))
            if error_type:
                self._span.set_status(StatusCode.ERROR)
            self._span.end()

    def _counts(self) -> dict[str, Any]:
        return usage(self._replies, self._params.n)

    def _error_type(self, error: BaseException | None) -> str:
        """The error type, or an empty string on success.

        A stream has already sent status 200 and raises nothing, so its errors are read from the
        replies.
        """
        if any(reply.request.finish == "error" for reply in self._replies):
            return "generation_failed"
        match ApiError.of(error) if isinstance(error, CakeError) else error:
            case None | asyncio.CancelledError() | ConnectionError():
                finished = self._replies and all(reply.finish for reply in self._replies)
                return "" if finished else _CANCELLED
            case ApiError(code=code, status=status):
                return code or str(status)
            case web.HTTPException(status=status):
                return str(status)
            case web.RequestPayloadError():
                return "400"
        return "500"

    def _record_token_latencies(self) -> None:
        metrics, labels_and_context = self._metrics, (self._labels, self._context)
        for reply, request_tracer in zip(self._replies, self._request_tracers, strict=True):
            assert request_tracer.first_token_at is not None
            metrics.first_token.record(
                request_tracer.first_token_at - self._arrived_at, *labels_and_context
            )
            given = reply.prompt_tokens + reply.replayed_tokens
            if later_tokens := len(reply.request.tokens) - given - 1:
                seconds = request_tracer.last_token_at - request_tracer.first_token_at
                metrics.per_token.record(seconds / later_tokens, *labels_and_context)

    def _outcome(self, counts: dict[str, Any]) -> dict[str, Any]:
        if not self._replies:
            return {}
        text = self._telemetry.wants("text")
        return {
            "gen_ai.response.id": self._id,
            "gen_ai.response.model": self._labels["gen_ai.request.model"],
            "gen_ai.response.finish_reasons": [r.finish or "error" for r in self._replies],
            "gen_ai.usage.input_tokens": counts["prompt_tokens"],
            "gen_ai.usage.output_tokens": counts["completion_tokens"],
            **(transcript(self._params, self._replies, self._decode) if text else {}),
        }

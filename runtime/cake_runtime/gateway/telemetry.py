"""The gateway's metrics, and the span that joins a client's trace to its masters'."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode, set_span_in_context

from cake_planner.errors import CakeError
from cake_planner.schema.gateway_status import ModelStatus
from cake_runtime.api.errors import ApiError
from cake_runtime.telemetry.instruments import Readings, gauge
from cake_runtime.telemetry.propagation import W3C
from cake_telemetry.sdk import Telemetry

_WAIT_BUCKETS = [0.05 * 2**power for power in range(15)]


class GatewayTelemetry:
    def __init__(self, telemetry: Telemetry, models: Callable[[], Sequence[ModelStatus]]) -> None:
        self.exposition, self._telemetry, meter = telemetry.exposition, telemetry, telemetry.meter
        self.responses = meter.create_counter(
            "cake.gateway.responses", description="Requests that have ended, by their outcome"
        )
        self.resumes = meter.create_counter(
            "cake.gateway.resumes", description="Times that a request lost its master, by cause"
        )
        self.waits = meter.create_histogram(
            "cake.gateway.wait.duration",
            "s",
            "Time for which a request waited for a master",
            explicit_bucket_boundaries_advisory=_WAIT_BUCKETS,
        )

        def requests() -> Readings:
            for model in models():
                yield model.open - model.waiting, {"model": model.name, "state": "running"}
                yield model.waiting, {"model": model.name, "state": "waiting"}

        def backends() -> Readings:
            return [(model.ready_backends, {"model": model.name}) for model in models()]

        def asleep() -> Readings:
            return [(int(model.state == "asleep"), {"model": model.name}) for model in models()]

        gauge(meter, "cake.gateway.requests", "Running and waiting requests", requests)
        gauge(meter, "cake.gateway.ready_backends", "Masters that are ready", backends)
        gauge(meter, "cake.gateway.asleep", "1 while the model is asleep", asleep)

    @contextmanager
    def request(
        self, model: str, path: str, headers: Mapping[str, str]
    ) -> Iterator["RequestTelemetry"]:
        """A gateway that exports no spans still passes its client's trace context on."""
        context = W3C.extract(headers)
        span: Span = INVALID_SPAN
        if self._telemetry.wants("request"):
            attributes = {"gen_ai.request.model": model, "http.route": path}
            tracer = self._telemetry.tracer
            span = tracer.start_span(f"gateway {model}", context, SpanKind.SERVER, attributes)
            context = set_span_in_context(span)
        request = RequestTelemetry(self, model, span)
        W3C.inject(request.headers, context)
        try:
            yield request
        except BaseException as error:
            request.failed(error)
            raise
        finally:
            self.responses.add(1, {"model": model, "outcome": request.outcome})
            span.end()


class RequestTelemetry:
    """It records an error's code but never its message, which may quote the prompt."""

    def __init__(self, gateway: GatewayTelemetry, model: str, span: Span) -> None:
        self.headers: dict[str, str] = {}
        self.outcome = "ok"
        self._gateway, self._model, self._span = gateway, model, span

    def waited(self, seconds: float) -> None:
        self._gateway.waits.record(seconds, {"model": self._model})
        self._span.add_event("waited", {"cake.wait.seconds": seconds})

    def resumed(self, cause: str) -> None:
        self._gateway.resumes.add(1, {"model": self._model, "cause": cause})
        self._span.add_event("master lost", {"cake.resume.cause": cause})

    def proxied(self, status: int) -> None:
        if status >= 400:
            self.failed(ApiError("", status=status))

    def failed(self, error: BaseException) -> None:
        match ApiError.of(error) if isinstance(error, CakeError) else error:
            case ApiError(code=code, status=status):
                self.outcome = code or str(status)
            case asyncio.CancelledError() | GeneratorExit() | ConnectionError():
                self.outcome = "cancelled"
            case _:
                self.outcome = "500"
        self._span.set_attribute("error.type", self.outcome)
        self._span.set_status(StatusCode.ERROR)

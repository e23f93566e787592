"""The operator's own spans and metrics, and its Prometheus endpoint."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from aiohttp import web
from opentelemetry.trace import NoOpTracer

from cake_operator.endpoint import serving_url
from cake_operator.kube.kinds import ClusterKey, GatewayKey, JobKey, Kind
from cake_telemetry.sdk import METRICS_CONTENT_TYPE, Telemetry

Key = TypeVar("Key", ClusterKey, GatewayKey, JobKey)

RESULTS = SUCCESS, RETRY, ERROR = "success", "retry", "error"
BUCKET_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class ReconcileMetrics:
    """Counts, times and traces the reconcile passes of any reconciler."""

    def __init__(self, telemetry: Telemetry) -> None:
        self._tracer = telemetry.tracer if telemetry.wants("reconcile") else NoOpTracer()
        self._count = telemetry.meter.create_counter(
            "cake.operator.reconciles", description="Passes over a resource."
        )
        self._duration = telemetry.meter.create_histogram(
            "cake.operator.reconcile.duration",
            unit="s",
            description="How long a pass took.",
            explicit_bucket_boundaries_advisory=BUCKET_SECONDS,
        )

    def measured(
        self, kind: Kind, reconcile: Callable[[Key], Awaitable[bool]]
    ) -> Callable[[Key], Awaitable[bool]]:
        for result in RESULTS:  # Prometheus sees no increase in a series that starts at 1.
            self._count.add(0, {"kind": kind.name, "result": result})

        async def one_pass(key: Key) -> bool:
            about = {"k8s.namespace.name": key.namespace, "cake.resource.name": key.name}
            began, result = time.perf_counter(), ERROR
            with self._tracer.start_as_current_span(f"reconcile {kind.name}") as span:
                try:
                    settled = await reconcile(key)
                    result = SUCCESS if settled else RETRY
                    return settled
                finally:
                    span.set_attributes(about | {"cake.reconcile.result": result})
                    self._count.add(1, {"kind": kind.name, "result": result})
                    self._duration.record(time.perf_counter() - began, {"kind": kind.name})

        return one_pass


@asynccontextmanager
async def serving_metrics(telemetry: Telemetry, url: str | None) -> AsyncIterator[None]:
    if not url:
        yield
        return

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": METRICS_CONTENT_TYPE}
        return web.Response(body=telemetry.exposition(), headers=headers)

    async with serving_url(url, metrics, "/metrics"):
        yield

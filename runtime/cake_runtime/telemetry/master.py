"""The master's metrics."""

from collections.abc import Mapping

from opentelemetry.metrics import Histogram, Meter

from cake_runtime.master.pipeline import Pipeline
from cake_runtime.telemetry.instruments import Readings, by_label, count_link_bytes, counter, gauge

# The bucket bounds of the GenAI conventions, extended upwards because a home GPU can be slow.
_DURATION = [0.01 * 2**power for power in range(18)]
_FIRST_TOKEN = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5]
_FIRST_TOKEN += [10, 20, 40, 80, 160]
_PER_TOKEN = [0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5]


class RequestMetrics:
    """Latency histograms and token counters.

    Tokens are counted in plain integers, because an SDK call per token would cost measurable time.
    """

    def __init__(self, meter: Meter) -> None:
        def seconds(name: str, description: str, bounds: list[float]) -> Histogram:
            return meter.create_histogram(
                f"gen_ai.server.{name}",
                "s",
                description,
                explicit_bucket_boundaries_advisory=bounds,
            )

        self.duration = seconds(
            "request.duration", "Time from arrival to the last token", _DURATION
        )
        self.first_token = seconds(
            "time_to_first_token", "Time from arrival to the first token", _FIRST_TOKEN
        )
        self.per_token = seconds(
            "time_per_output_token", "Mean time per token after the first", _PER_TOKEN
        )
        self.tokens = {"input": 0, "output": 0}
        self.prefix = {"hit": 0, "miss": 0}
        description = "Prompt and generated tokens"
        counter(
            meter, "cake.tokens", description, lambda: by_label("gen_ai.token.type", self.tokens)
        )
        description = "Prompt tokens, by prefix cache hit or miss"
        counter(
            meter, "cake.prefix_cache.tokens", description, lambda: by_label("result", self.prefix)
        )


def register_speculation_metrics(meter: Meter, outcomes: Mapping[str, int]) -> None:
    description = "Draft tokens that the stages verified, by result"
    counter(meter, "cake.draft.tokens", description, lambda: by_label("result", outcomes))


def register_pipeline_metrics(meter: Meter, pipeline: Pipeline) -> None:
    def requests() -> Readings:
        status = pipeline.status()
        return by_label("state", {"running": status.running, "waiting": status.waiting})

    def blocks() -> Readings:
        status = pipeline.status()
        free = status.free_kv_blocks
        return by_label("state", {"used": status.kv_blocks - free, "free": free})

    def stages() -> Readings:
        return by_label("stage", {stage.name: stage.busy for stage in pipeline.status().stages})

    def links() -> Readings:
        return by_label(
            "stage", {stage.name: stage.link_busy for stage in pipeline.status().stages}
        )

    def bottleneck() -> Readings:
        status = pipeline.status()
        named = status.bottleneck and (status.bottleneck.stage, status.bottleneck.part)
        for stage in status.stages:
            for part in ("stage", "link"):
                yield int((stage.name, part) == named), {"stage": stage.name, "part": part}

    gauge(meter, "cake.requests", "Running and waiting requests", requests)
    gauge(meter, "cake.kv_blocks", "Used and free KV cache blocks", blocks)
    gauge(meter, "cake.stage.busy_ratio", "Fraction of time that a stage computes", stages)
    gauge(
        meter, "cake.link.busy_ratio", "Fraction of time that a stage's output is in transit", links
    )
    gauge(meter, "cake.bottleneck", "1 for the stage or link that limits throughput", bottleneck)
    gauge(meter, "cake.ready", "1 while the pipeline is ready", lambda: [(int(pipeline.ready), {})])
    counter(
        meter,
        "cake.failovers",
        "Times that a ready pipeline broke",
        lambda: [(pipeline.failovers, {})],
    )
    count_link_bytes(meter)

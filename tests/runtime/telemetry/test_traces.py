import asyncio
import json
import socket
import time
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

import openai
import pytest

from cake_runtime.api.generation import transcript
from cake_runtime.link.messages import RunLabels
from cake_runtime.serving import address_of
from cake_runtime.telemetry import worker as worker_telemetry
from cake_runtime.telemetry.worker import WorkerTelemetry
from cake_telemetry import sdk
from cake_telemetry.sdk import Telemetry
from cake_telemetry.settings import TelemetrySettings
from tests.runtime.fakes import FakeRunner, expected_text
from tests.runtime.rig import until
from tests.telemetry.receiver import attributes, receiving

THREE = {"a": "0-2", "b": "3-8", "c": "9-11"}
TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
WITH_TRACEPARENT = {"extra_headers": {"Traceparent": f"00-{TRACE}-{CALLER}-01"}}
PIPELINE_SPANS = ["hop (master) -> a", "stage a", "hop a -> b", "stage b", "hop b -> c", "stage c"]
PIPELINE_SPANS += ["hop c -> (master)"]
ERROR = 2


@pytest.fixture
def exporting(rig, monkeypatch):
    """Starts three stages and a master, each with its own SDK. Leaving the block flushes them."""
    monkeypatch.setattr(sdk, "FLUSH_SECONDS", 60)  # A busy machine must not cut the flush short.

    @asynccontextmanager
    async def start(environ, master=None, own=None, delay=0.0):
        for name, value in environ.items():
            monkeypatch.setenv(name, value)
        settings = TelemetrySettings.of(environ | (master or {}))
        master_telemetry = Telemetry("cake-master", settings)
        workers = {name: WorkerTelemetry(environ | (own or {}).get(name, {})) for name in THREE}
        try:
            for name, telemetry in workers.items():
                await rig.start_worker(name, FakeRunner(name, delay), telemetry=telemetry)
            run = RunLabels(settings.run_id, settings.user_id, sorted(settings.groups))
            await rig.serve(THREE, telemetry=master_telemetry, run=run)
            yield workers
            await until(lambda: not rig.engine.busy())
            await rig.computed()  # A stage records its spans after it has sent its batch on.
        finally:
            await asyncio.gather(
                *(asyncio.to_thread(t.close) for t in [master_telemetry, *workers.values()])
            )

    return start


@pytest.fixture
def otlp():
    with receiving() as received:
        yield received


def spans(otlp, name=None):
    found = [span for _, span in otlp.traces if name in (None, span.name)]
    return sorted(found, key=lambda span: span.start_time_unix_nano)


def children(otlp, parent):
    return [span.name for span in spans(otlp) if span.parent_span_id == parent.span_id]


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_one_request_is_one_trace_with_its_logs_and_no_text(rig, exporting, protocol):
    with receiving(protocol) as otlp:
        async with exporting(otlp.environment, {"CAKE_USER_ID": "lab"}):
            reply = await rig.text("a private question", 20, **WITH_TRACEPARENT)
    (root,), (prefill,) = spans(otlp, "chat tested"), spans(otlp, "prefill")
    assert root.parent_span_id.hex() == CALLER
    assert {span.trace_id.hex() for span in spans(otlp)} == {TRACE}
    assert children(otlp, root) == ["queue", "prefill", "decode"]
    assert children(otlp, prefill) == PIPELINE_SPANS
    assert len(otlp.traces) == 4 + len(PIPELINE_SPANS)
    root_attributes = attributes(root)
    assert (
        root_attributes["gen_ai.usage.input_tokens"],
        root_attributes["gen_ai.usage.output_tokens"],
    ) == (18, 20)
    assert attributes(spans(otlp, "stage b")[0])["cake.layers"] == "3-8"

    linked = [(source, log) for source, log in otlp.logs if log.trace_id.hex() == TRACE]
    services = sorted(source["service.name"] for source, _ in linked)
    assert services == ["cake-master", *["cake-worker"] * 3]
    labels = {(source["cake.run.id"], source["cake.user.id"]) for source, _ in otlp.traces + linked}
    assert [user for _, user in labels] == ["lab"]
    assert {"cake.tokens", "cake.link.bytes"} <= {metric.name for _, metric in otlp.metrics}
    everything = b"".join(request.body for request in otlp.requests)
    assert b"private" not in everything
    assert reply.encode() not in everything


async def test_a_failover_and_its_replay_stay_in_the_trace(rig, exporting, otlp):
    async with exporting(otlp.environment, delay=0.005) as workers:
        reply = asyncio.create_task(rig.text("hello", 30, **WITH_TRACEPARENT))
        await until(lambda: any(len(r.tokens) > 7 for r in rig.engine.scheduler.running))
        await rig.stop_worker("b")
        await until(lambda: rig.pipeline.failovers)
        await rig.start_worker("b", telemetry=workers["b"])
        assert await reply == expected_text("hello", 30)
    (root,), (failover,) = spans(otlp, "chat tested"), spans(otlp, "failover")
    assert children(otlp, root) == ["queue", "prefill", "decode", "failover", "prefill", "decode"]
    assert attributes(failover)["cake.failover.cause"]
    assert [log for _, log in otlp.logs if log.span_id == failover.span_id]
    assert [children(otlp, span) for span in spans(otlp, "prefill")] == [
        PIPELINE_SPANS,
        PIPELINE_SPANS,
    ]
    assert [attributes(span)["cake.replay"] for span in spans(otlp, "prefill")] == [False, True]


async def test_a_failed_batch_marks_its_stage_and_its_request(rig, exporting, otlp):
    async with exporting(otlp.environment):
        rig.runners["b"].faults.append(MemoryError())
        with pytest.raises(openai.InternalServerError):
            await rig.ask("hello", 3, **WITH_TRACEPARENT)
    failed = {s.name: attributes(s)["error.type"] for s in spans(otlp) if s.status.code == ERROR}
    assert failed == {"chat tested": "generation_failed", "stage b": "OutOfMemory"}
    lines = [log.body.string_value for _, log in otlp.logs if log.trace_id.hex() == TRACE]
    assert any(line.startswith("b failed: the device ran out of memory") for line in lines)


async def test_workers_take_the_masters_groups_and_run_unless_they_have_their_own(
    rig, exporting, otlp
):
    master = {"CAKE_SPAN_GROUPS": "steps", "CAKE_RUN_ID": "ours"}
    own = {"b": {"CAKE_SPAN_GROUPS": "stages", "CAKE_RUN_ID": "mine"}}
    async with exporting(otlp.environment, master, own):
        await rig.text("hello", 2)
    assert children(otlp, *spans(otlp, "prefill")) == PIPELINE_SPANS[2:4]
    assert children(otlp, *spans(otlp, "decode")) == PIPELINE_SPANS[:2] + PIPELINE_SPANS[4:]
    runs = {span.name: source["cake.run.id"] for source, span in otlp.traces}
    assert (runs["stage a"], runs["stage b"]) == ("ours", "mine")


async def test_the_text_group_keeps_the_end_of_long_text(rig, exporting, otlp, monkeypatch):
    monkeypatch.setattr(transcript, "MAX_CHARACTERS", 8)
    async with exporting(otlp.environment, {"CAKE_SPAN_GROUPS": "text"}):
        await rig.text("the question", 5)
        await rig.http.post("/v1/completions", json={"prompt": "go on", "max_tokens": 5, "n": 2})

    def texts(name, direction):
        messages = json.loads(attributes(*spans(otlp, name))[f"gen_ai.{direction}.messages"])
        return [message["parts"][0]["content"] for message in messages]

    assert texts("chat tested", "input") == ["question"]
    assert texts("chat tested", "output") == [expected_text("the question", 5)]
    assert texts("text_completion tested", "input") == ["go on"]
    whole = expected_text("go on", 5)
    assert texts("text_completion tested", "output") == [whole[-3:], whole]


async def test_clock_skew_gives_no_span_a_negative_duration(rig, exporting, otlp, monkeypatch):
    behind = SimpleNamespace(time_ns=lambda: time.time_ns() - 60 * 10**9)
    monkeypatch.setattr(worker_telemetry, "time", behind)
    async with exporting(otlp.environment):
        await rig.text("hello", 1)
    lengths = {s.name: s.end_time_unix_nano - s.start_time_unix_nano for s in spans(otlp)}
    assert lengths[PIPELINE_SPANS[0]] == min(lengths.values()) == 0


async def test_an_unsampled_caller_gets_no_trace_and_a_malformed_traceparent_starts_a_new_one(
    rig, exporting, otlp
):
    async with exporting(otlp.environment):
        await rig.text("hello", 2, extra_headers={"traceparent": f"00-{TRACE}-{CALLER}-00"})
        await rig.text("hello", 2, extra_headers={"traceparent": "nonsense"})
    (root,) = spans(otlp, "chat tested")
    assert not root.parent_span_id
    assert {span.trace_id for span in spans(otlp)} == {root.trace_id} != {bytes.fromhex(TRACE)}


async def test_without_an_endpoint_no_span_is_made_and_no_batch_is_marked(
    rig, exporting, monkeypatch
):
    monkeypatch.delattr("opentelemetry.sdk.trace.Tracer.start_span")
    monkeypatch.delattr(worker_telemetry, "StageSpan")
    async with exporting({}):
        assert await rig.text("hello", 5, **WITH_TRACEPARENT) == expected_text("hello", 5)


@pytest.fixture(scope="session", params=["absent", "mute"])
def bad_collector(request):
    """The port stays bound for the session, because exporter threads retry after a test ends."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if request.param == "mute":
            port.listen()
        yield f"http://{address_of(port)}"


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
async def test_a_bad_collector_blocks_neither_serving_nor_shutdown(
    rig, exporting, monkeypatch, protocol, bad_collector
):
    monkeypatch.setattr(sdk, "FLUSH_SECONDS", 0.1)
    environ = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": bad_collector,
        "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
        "OTEL_EXPORTER_OTLP_TIMEOUT": "30",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
        "OTEL_BSP_MAX_QUEUE_SIZE": "8",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
    }
    # A single blocking export would exceed this timeout. The span queue overflows too.
    async with asyncio.timeout(20), exporting(environ, {"CAKE_SPAN_GROUPS": "all"}):
        for _ in range(3):
            assert await rig.text("hello", 20) == expected_text("hello", 20)
            assert (await rig.http.get("/metrics")).ok


async def test_a_request_for_an_adapter_is_traced_under_its_name(rig, exporting, otlp):
    async with exporting(otlp.environment):
        config = rig.pipeline.serving_config
        adapter = SimpleNamespace(name="sql", digest="1")
        rig.pipeline.serving_config = replace(config, adapters=(adapter,))
        add = rig.engine.scheduler.add  # The fake stages hold no adapter.
        rig.engine.scheduler.add = lambda request: setattr(request, "adapter", 0) or add(request)
        for name in "sql", "":
            await rig.http.post(
                "/v1/completions", json={"model": name, "prompt": "Hi", "max_tokens": 1}
            )
    roots = [span for span in spans(otlp) if span.name.startswith("text_completion")]
    assert [span.name.split()[1] for span in roots] == ["sql", "tested"]
    for name in "gen_ai.request.model", "gen_ai.response.model":
        assert [attributes(span)[name] for span in roots] == ["sql", "tested"]

import asyncio

from cake_telemetry.sdk import Telemetry
from cake_telemetry.settings import TelemetrySettings
from tests.runtime.gateway.fleet import until_generated
from tests.runtime.rig import until
from tests.runtime.telemetry.test_metrics import scrape
from tests.telemetry.receiver import receiving

TRACE, PARENT = "ab" * 16, "cd" * 8
TRACED = {"extra_headers": {"traceparent": f"00-{TRACE}-{PARENT}-01"}}


async def test_metrics_count_waits_resumes_and_outcomes(fleet):
    gateway = await fleet.gateway(master := await fleet.master(0.004), api_key="none")
    reply = asyncio.create_task(gateway.text("hello", 100))
    (await until_generated([master], 20)).kill()
    await until(lambda: gateway.model().waiting)
    total = await scrape(gateway.url)
    assert total("cake_gateway_requests", model="tested", state="waiting") == 1
    assert total("cake_gateway_ready_backends") == total("cake_gateway_asleep") == 0
    master.revive()
    await reply
    await gateway.chat("any name", "none", temperature=9)
    total = await scrape(gateway.url)
    assert total("cake_gateway_resumes_total", model="tested", cause="crash") == 1
    assert total("cake_gateway_wait_duration_seconds_count") == 1
    outcomes = [total("cake_gateway_responses_total", outcome=name) for name in ("ok", "400")]
    assert outcomes == [1, 1] and total("cake_gateway_responses_total", model="any name") is None


async def test_one_trace_runs_from_the_client_through_both_masters(fleet, monkeypatch):
    monkeypatch.setattr("cake_telemetry.sdk.FLUSH_SECONDS", 60)
    with receiving() as otlp:
        for name, value in otlp.environment.items():
            monkeypatch.setenv(name, value)
        sdks = [Telemetry(name, TelemetrySettings.of(otlp.environment)) for name in "gab"]
        masters = [await fleet.master(0.004, telemetry=sdk) for sdk in sdks[1:]]
        gateway = await fleet.gateway(*masters, telemetry=sdks[0])
        reply = asyncio.create_task(gateway.text("hello", 100, **TRACED))
        (await until_generated(masters, 20)).kill()
        await reply
        await until(
            lambda: not any([gateway.gateway.busy(), *(m.rig.engine.busy() for m in masters)])
        )
        await asyncio.gather(*(asyncio.to_thread(sdk.close) for sdk in sdks))
    (own,) = [span for _, span in otlp.traces if span.name == "gateway tested"]
    assert (own.trace_id.hex(), own.parent_span_id.hex()) == (TRACE, PARENT)
    assert [event.name for event in own.events] == ["master lost"]
    below = {source["service.name"] for source, s in otlp.traces if s.parent_span_id == own.span_id}
    assert below == {"a", "b"}


async def test_a_gateway_that_exports_nothing_passes_the_trace_on(fleet):
    gateway = await fleet.gateway(master := await fleet.master())
    await gateway.text("hello", 2, **TRACED)
    assert f"00-{TRACE}-{PARENT}-01".encode() in b"".join(master.requests)


async def test_a_forwarded_refusal_is_not_counted_as_ok(fleet):
    gateway = await fleet.gateway(await fleet.master())
    assert (await gateway.post("/detokenize", {"tokens": "x"}))[0] == 400
    await until(lambda: not gateway.gateway.busy())
    assert (await scrape(gateway.url))("cake_gateway_responses_total", outcome="400") == 1

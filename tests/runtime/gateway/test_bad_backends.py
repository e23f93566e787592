"""A backend that is no master, or that breaks the relay protocol."""

import asyncio
import logging

import msgspec
import pytest
from aiohttp import web
from msgspec.msgpack import encode as encode_any

from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.api.relay import messages
from cake_runtime.api.relay.messages import Delta, Failure, Opened, encode
from cake_runtime.gateway import dispatch
from cake_runtime.serving import address_of, listen, serving
from tests.runtime.gateway.fleet import table_of

FINGERPRINT = {"weights": "w"}
OPENED = encode(Opened("tested", FINGERPRINT, [2], [], True))


class Stub:
    """Reports that it is ready, and gives every other request to `answer`."""

    @classmethod
    async def start(cls, fleet, answer, feature_level=FEATURE_LEVEL):
        status = MasterStatus(
            state="ready", model="tested", feature_level=feature_level, fingerprint=FINGERPRINT
        )

        async def handle(http):
            if http.path == "/status":
                return web.json_response(body=msgspec.json.encode(status))
            return await answer(http)

        (app := web.Application()).router.add_route("*", "/{path:.*}", handle)
        stub, listener = cls(), listen("127.0.0.1:0", "test")
        stub.url = f"http://{address_of(listener)}"
        await fleet.enter_async_context(serving(app, listener))
        return stub


def delta(choice=0):
    return encode(Delta(choice, [], [], "stop", None, {}, 1, 0, 0, None))


def framed(data):
    return len(data).to_bytes(4) + data


BAD_REPLIES = {
    "a web page": (200, b"<!doctype html>"),
    "no Opened": (200, delta()),
    "no choices": (200, encode(Opened("tested", FINGERPRINT, [], [], False)) * 2),
    "an unknown choice": (200, OPENED + delta(7)),
    "a negative choice": (200, OPENED + delta(-1)),
    "a name that is not UTF-8": (200, framed(OPENED[4:].replace(b"tested", b"\xff" * 6))),
    "an impossible status": (
        200,
        OPENED + framed(encode_any([2, {"message": "no", "status": 1}, False])),
    ),
    "an impossible refusal": (400, b'{"message": "no", "status": 999}'),
    "a refusal that is not UTF-8": (400, b'{"message": "\xff"}'),
    "a proxy's error": (502, b"Bad Gateway"),
}


@pytest.mark.parametrize("case", BAD_REPLIES)
async def test_a_reply_that_breaks_the_protocol_is_a_lost_connection(fleet, caplog, case):
    async def answer(http):
        status, body = BAD_REPLIES[case]
        await (response := web.StreamResponse(status=status)).prepare(http)
        await response.write(body)
        return response if status != 200 else await asyncio.Future()

    gateway = await fleet.gateway(await Stub.start(fleet, answer))
    status, body = await asyncio.wait_for(gateway.chat("tested"), 20)
    assert (status, body["error"]["code"]) == (502, "master_lost")
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


async def test_a_refusal_of_another_form_is_still_a_refusal(fleet):
    async def answer(_):
        return web.json_response({"error": {"message": "busy", "code": 503}}, status=503)

    gateway = await fleet.gateway(await Stub.start(fleet, answer))
    status, body = await gateway.chat("tested")
    assert (status, body["error"]["code"]) == (503, "overloaded")


async def test_masters_that_refuse_in_turn_keep_a_request_only_for_its_wait(fleet, monkeypatch):
    async def answer(_):
        await asyncio.sleep(0.2)
        body = messages.error_body(Failure("soon", code="not_ready", status=503).error())
        return web.json_response(body, status=503)

    monkeypatch.setattr(dispatch, "_BUSY_SECONDS", 0.01)
    monkeypatch.setattr("cake_runtime.gateway.backend.POLL_SECONDS", 0.01)
    stubs = [await Stub.start(fleet, answer) for _ in range(3)]
    gateway = await fleet.gateway(*stubs, wait_seconds=0.5)
    status, body = await asyncio.wait_for(gateway.chat("tested"), 10)
    assert status == 503 and "not ready after 0.5 s" in body["error"]["message"]


async def test_another_gateway_is_not_taken_for_a_master(fleet, caplog):
    caplog.set_level(logging.INFO)
    inner = await fleet.gateway(table=table_of())
    gateway = await fleet.gateway(inner, await fleet.master())
    assert [model.id async for model in gateway.client.models.list()] == ["tested"]
    assert f"{inner.url} is not a master" in caplog.text
    assert (await asyncio.wait_for(gateway.chat("any name"), 10))[0] == 200
    status, body = await asyncio.wait_for((await fleet.gateway(inner)).chat("tested"), 10)
    assert status == 503 and "no --backend is a master" in body["error"]["message"]


async def test_an_older_masters_stream_is_not_cut_inside_an_event(fleet):
    async def answer(http):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        for piece in b'data: {"choices": []}\n', b'\ndata: {"cho':
            await response.write(piece)
            await asyncio.sleep(0.05)
        http.transport.abort()
        return response

    gateway = await fleet.gateway(await Stub.start(fleet, answer, feature_level=0))
    response = await gateway.http.post("/v1/completions", json={"prompt": "hi", "stream": True})
    events = (await response.text()).split("\n\n")
    first, last = (msgspec.json.decode(event.removeprefix("data: ")) for event in events[:-1])
    assert first == {"choices": []} and last["error"]["code"] == "master_lost"

import asyncio
import json
import resource

import aiohttp
import pytest
from aiohttp import web

from cake_runtime import serving as servers
from tests.runtime.rig import KEY, credentials


async def test_a_server_may_open_three_connections_for_each_client(monkeypatch):
    limits = [(1024, 10**6)]
    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", lambda _, limit: limits.append(limit))
    async with servers.serving(web.Application(), servers.listen("127.0.0.1:0", "test")):
        assert limits[-1][0] > 3 * servers.MAX_CONNECTIONS


@pytest.mark.parametrize("secure", [False, True])
async def test_at_the_limit_an_idle_connection_is_evicted_and_a_busy_one_is_not(secure):
    async def work(_):
        working.set()
        await done.wait()
        return web.Response()

    async def status():
        async with aiohttp.ClientSession() as http:
            return (await http.get(url, ssl=keys.client)).status

    working, done, keys, app = asyncio.Event(), asyncio.Event(), credentials(KEY), web.Application()
    app.router.add_get("/", work)
    listener = servers.listen("127.0.0.1:0", "test")
    url = f"{'https' if secure else 'http'}://{servers.address_of(listener)}"
    async with servers.serving(app, listener, keys.server if secure else None, max_connections=1):
        first = asyncio.create_task(status())
        await working.wait()
        idle, writer = await asyncio.open_connection(*listener.getsockname())
        assert await status() == 503
        # Without TLS, the connection that was evicted to make room is told why.
        assert (await idle.read()).startswith(b"" if secure else b"HTTP/1.1 503")
        done.set()
        assert await first == 200
        writer.close()


async def test_probes_answer_and_other_requests_get_503_when_every_connection_is_busy(rig):
    await rig.serve({"a": "0-11"})

    async def send(request):
        reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
        rig.callback(writer.close)
        writer.write(request)
        return reader

    async def answer(path):
        reader = await send(b"GET %b HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n" % path)
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        return int(head.split()[1]), body

    servers._allow_open_files(4 * servers.MAX_CONNECTIONS)
    upload = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{"
    for _ in range(servers.MAX_CONNECTIONS):
        await send(upload)
    for _ in range(300):
        await send(b"")
    probes = [b"/health", b"/ready", b"/status", b"/metrics"]
    answers = await asyncio.gather(*map(answer, [b"/v1/models"] * 400 + probes))
    assert [status for status, _ in answers] == [503] * 400 + [200] * 4
    assert json.loads(answers[0][1])["error"]["code"] == "overloaded"


async def test_a_malformed_request_is_not_logged_with_its_key(rig, caplog):
    await rig.serve({"a": "0-11"})
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    writer.write(b"GET /v1/models HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer sesame\r\r\n\r\n")
    assert b"400" in await reader.readline()
    assert "sesame" not in caplog.text
    writer.close()

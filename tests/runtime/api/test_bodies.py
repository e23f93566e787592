import asyncio

from cake_runtime.api import bodies
from tests.runtime.fakes import expected_text


async def test_an_oversized_or_slow_body_is_rejected_early(rig, monkeypatch):
    monkeypatch.setattr(bodies, "BODY_SECONDS", 0.1)
    await rig.serve({"a": "0-11"})
    for length, status in ((1 << 30, b"413"), (10, b"408")):
        reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
        writer.write(
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n{" % length
        )
        assert (await reader.readline()).split()[1] == status
        writer.close()


async def start_upload(rig, sent, length):
    reader, writer = await asyncio.open_connection(*rig.url.removeprefix("http://").split(":"))
    rig.callback(writer.close)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % length
    writer.write(head + sent)
    await (await rig.http.get("/health")).read()  # The server has now read the upload too.
    return reader, writer


async def test_unfinished_uploads_take_no_place_in_the_queue_but_a_drain_waits_for_them(rig):
    await rig.serve({"a": "0-11"}, max_queue=4)
    body = b'{"prompt": "a", "max_tokens": 1}'
    uploads = [await start_upload(rig, body[:5], len(body)) for _ in range(8)]
    assert await rig.text("Hi", 5) == expected_text("Hi", 5)
    assert rig.engine.busy()
    rig.pipeline.draining = True
    for reader, writer in uploads:
        writer.write(body[5:])
        assert b"200" in await reader.readline()


async def test_the_largest_unfinished_upload_gives_way_when_memory_is_short(rig, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 3000)
    await rig.serve({"a": "0-11"})
    largest, _ = await start_upload(rig, b" " * 2000, 5000)
    smaller, writer = await start_upload(rig, b" " * 990, 992)
    assert await rig.text("Hi", 5) == expected_text("Hi", 5)
    assert b"429" in await largest.readline()
    writer.write(b"{}")
    assert b"400" in await smaller.readline()  # It has no prompt.


async def test_an_unfinished_upload_gives_way_to_what_a_whole_one_needs(rig, monkeypatch):
    monkeypatch.setattr(bodies, "MAX_HELD_BYTES", 3000)
    readers, read = [], bodies.BodyReader.read
    monkeypatch.setattr(bodies.BodyReader, "read", lambda r, *a: readers.append(r) or read(r, *a))
    await rig.serve({"a": "0-11"})
    stalled, _ = await start_upload(rig, b" " * 2000, 5000)
    with readers[0].holding(2000):
        assert b"429" in await stalled.readline()

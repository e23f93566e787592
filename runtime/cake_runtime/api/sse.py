"""Sends a stream, frames server-sent events (SSE), and merges several replies into one stream."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import msgspec
from aiohttp import web

KEEP_ALIVE_SECONDS = 10.0
"""Proxies and clients drop an idle stream, and a failover can produce no tokens for minutes."""
EVENT_STREAM = "text/event-stream"
COMMENT = b": keep-alive\n\n"

_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_T = TypeVar("_T")


def data_event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


def typed_event(event: Mapping[str, Any]) -> bytes:
    return b"event: %b\n%b" % (event["type"].encode(), data_event(msgspec.json.encode(event)))


async def send_stream(
    http: web.Request,
    frames: AsyncIterator[bytes],
    headers: Mapping[str, str],
    keep_alive: Callable[[], bytes],
) -> web.StreamResponse:
    """Writes the frames, and the result of `keep_alive` after each period without one."""
    response = web.StreamResponse(headers={**_HEADERS, **headers})
    await response.prepare(http)
    silent = True

    async def fill_silences() -> None:
        nonlocal silent
        with suppress(ConnectionError):
            while True:
                silent = True
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if silent:
                    await response.write(keep_alive())

    filler = asyncio.create_task(fill_silences())
    try:
        with suppress(ConnectionError):
            async for frame in frames:
                silent = False
                await response.write(frame)
    finally:
        filler.cancel()
    return response


@contextmanager
def merged(sources: Sequence[AsyncIterator[_T]]) -> Iterator[AsyncIterator[_T]]:
    """Yields the items of all sources as they arrive, until all are exhausted or one raises."""
    if len(sources) == 1:
        yield sources[0]
        return
    queue: asyncio.Queue[_T | Exception | None] = asyncio.Queue(len(sources))

    async def pump(source: AsyncIterator[_T]) -> None:
        try:
            async for item in source:
                await queue.put(item)
            await queue.put(None)
        except Exception as error:
            await queue.put(error)

    async def drain() -> AsyncIterator[_T]:
        for _ in sources:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item

    pumps = [asyncio.create_task(pump(source)) for source in sources]
    try:
        yield drain()
    finally:
        for task in pumps:
            task.cancel()

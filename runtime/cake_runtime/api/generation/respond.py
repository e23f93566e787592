"""Sends a request's updates to its client through a protocol's writer, streamed or whole."""

from collections.abc import AsyncIterator, Mapping

from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.adapter import ResponseWriter
from cake_runtime.api.generation.updates import ReplyUpdate
from cake_runtime.api.json_stream import send_json
from cake_runtime.api.sse import send_stream


async def respond(
    http: web.Request,
    writer: ResponseWriter,
    updates: AsyncIterator[ReplyUpdate],
    headers: Mapping[str, str],
    stream: bool,
) -> web.StreamResponse:
    if stream:
        headers = {"Content-Type": writer.content_type, **headers}
        return await send_stream(http, _frames(writer, updates), headers, writer.keep_alive)
    async for update in updates:
        writer.push(update)
    writer.finish()
    return await send_json(http, writer.whole(), headers)


async def _frames(
    writer: ResponseWriter, updates: AsyncIterator[ReplyUpdate]
) -> AsyncIterator[bytes]:
    if frames := writer.start():
        yield frames
    try:
        async for update in updates:
            if frames := writer.push(update):
                yield frames
    except CakeError as error:
        yield writer.fail(ApiError.of(error))
    except ApiError as error:
        yield writer.fail(error)
    else:
        yield writer.finish()

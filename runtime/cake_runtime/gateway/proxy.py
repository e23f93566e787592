"""Passes a request to a master as it is, and its response back. Such a response cannot resume."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import aiohttp
import msgspec
from aiohttp import web

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.ignored import IGNORED_HEADER
from cake_runtime.api.relay.messages import Failure
from cake_runtime.api.sse import EVENT_STREAM, data_event
from cake_runtime.gateway.backend import Backend, BackendLost, Body, read_at_most
from cake_runtime.gateway.dispatch import Dispatch, Refused

_HEADERS = (
    *("Content-Type", "Cache-Control", "X-Accel-Buffering"),
    *("Retry-After", "X-Should-Retry", IGNORED_HEADER),
)
MAX_ERROR_BYTES = 64 << 10
MAX_HELD_BYTES = 1 << 20


class Head(NamedTuple):
    status: int
    headers: dict[str, str]


async def forward(
    dispatch: Dispatch, method: str, path: str, body: Body, backend: Backend
) -> AsyncGenerator[Head | bytes, None]:
    begun = False
    try:
        async with dispatch.request(backend, method, path, body) as response:
            await raise_if_busy(response)
            headers = {n: response.headers[n] for n in _HEADERS if n in response.headers}
            piece = await _first_piece(backend, response)
            begun = True
            dispatch.progressed(0)
            yield Head(response.status, headers)
            while piece:
                yield piece
                piece = await backend.read(response)
    except BackendLost:
        if not begun:
            raise
        raise ApiError(
            "the reply lost its master, whose release cannot resume replies; send the request "
            "again, and upgrade the model's runtime",
            code="master_lost",
            status=502,
        ) from None


async def _first_piece(backend: Backend, response: aiohttp.ClientResponse) -> bytes:
    """JSON is of no use in part, so it is held back while another master could still give it."""
    held = bytearray(await backend.read(response))
    while response.content_type == "application/json" and len(held) < MAX_HELD_BYTES:
        if not (piece := await backend.read(response)):
            break
        held += piece
    return bytes(held)


async def raise_if_busy(response: aiohttp.ClientResponse) -> None:
    if response.status not in (429, 503):
        return
    error = ApiError("the master is busy; try again soon", code="overloaded", status=503)
    body = await read_at_most(response, MAX_ERROR_BYTES)
    with suppress(msgspec.DecodeError, ValueError, AttributeError):
        fields = msgspec.json.decode(body)
        # The relay protocol has no such wrapper.
        failure = msgspec.convert(fields.get("error", fields), Failure)
        error = ApiError(failure.message, code=failure.code, status=response.status)
    raise Refused(error)


async def send(http: web.Request, head: Head, pieces: AsyncIterator[object]) -> web.StreamResponse:
    response = web.StreamResponse(status=head.status, headers=head.headers)
    await response.prepare(http)
    is_events, unsent = response.content_type == EVENT_STREAM, b""
    with suppress(ConnectionError):
        try:
            async for piece in pieces:
                assert isinstance(piece, bytes)
                if is_events:  # Half an event would hide the error after it.
                    events, end, unsent = (unsent + piece).rpartition(b"\n\n")
                    piece = events + end
                await response.write(piece)
            await response.write(unsent)
        except ApiError as error:
            if is_events:
                await response.write(data_event(msgspec.json.encode(error.body())))
            elif http.transport:  # The client must not take half a body for a whole one.
                http.transport.abort()
    return response

"""Sends a JSON response of any size, in little memory and without stalling the event loop."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from aiohttp import web

_PIECE_BYTES = 128 << 10


async def send_json(
    http: web.Request, value: Any, headers: Mapping[str, str] | None = None
) -> web.StreamResponse:
    """Iterators in `value` become arrays, and are read only as fast as the client reads."""
    response, buffer = web.StreamResponse(headers=headers), bytearray()
    response.content_type = "application/json"
    for fragment in _fragments(value):
        buffer += fragment
        if len(buffer) >= _PIECE_BYTES:
            await response.prepare(http)
            await response.write(bytes(buffer))
            buffer.clear()
            await asyncio.sleep(0)
    if not response.prepared:
        return web.json_response(body=bytes(buffer), headers=headers)
    await response.write_eof(bytes(buffer))
    return response


def _fragments(value: Any) -> Iterator[bytes]:
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from _fragments(item)
        yield b"]"
    elif isinstance(value, dict) and any(isinstance(v, dict | Iterator) for v in value.values()):
        for index, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if index else b"{", msgspec.json.encode(key))
            yield from _fragments(item)
        yield b"}"
    else:
        yield msgspec.json.encode(value)

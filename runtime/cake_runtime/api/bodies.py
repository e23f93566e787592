"""Reads and parses JSON request bodies, with limits on their size, read time and nesting."""

import asyncio
import codecs
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import msgspec
from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.errors import ApiError

MAX_BODY_BYTES = 8 << 20
MAX_IMAGE_BODY_BYTES = 64 << 20
"""The limit where a body may hold images. The rest of it is still limited to `MAX_BODY_BYTES`."""
SMALL_BODY_BYTES = 32 << 10
"""A body of up to this size is quick to process, and never waits behind a larger one."""
MAX_HELD_BYTES = 256 << 20
"""The total size of all the bodies that are being read or tokenized."""
BODY_SECONDS = 60.0
MAX_NESTING = 32
MAX_PUNCTUATION = 250_000
"""The most brackets and commas in a body.

This bounds the number of JSON values, since decoding them blocks every stream.
"""


class BodyReader:
    """Reads request bodies within a memory budget that all requests share.

    Beyond it, the largest unfinished upload is refused, so stalled uploads cannot lock others out.
    """

    def __init__(self) -> None:
        self._held_bytes = 0
        self._uploads: dict[asyncio.Timeout, bytearray] = {}

    @asynccontextmanager
    async def read(self, http: web.Request, images: bool = False) -> AsyncIterator[bytearray]:
        """A body that the caller clears still counts, for what was parsed from it."""
        body = bytearray()
        try:
            await self._fill(body, http, MAX_IMAGE_BODY_BYTES if images else MAX_BODY_BYTES)
        finally:
            self._held_bytes -= len(body)
        with self.holding(len(body)):
            yield body

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Counts what a body refers to, and what is then kept with it."""
        excess = self._held_bytes + size - MAX_HELD_BYTES
        if excess > 0 and excess > sum(map(len, self._uploads.values())):
            raise _over_budget()
        self._charge(size)
        try:
            yield
        finally:
            self._held_bytes -= size

    async def _fill(self, body: bytearray, http: web.Request, limit: int) -> None:
        deadline = asyncio.timeout(BODY_SECONDS)
        self._uploads[deadline] = body
        try:
            async with deadline:
                while max(len(body), http.content_length or 0) <= limit:
                    piece = await http.content.readany()
                    if deadline not in self._uploads:
                        raise TimeoutError
                    if not piece:
                        return
                    body += piece
                    self._charge(len(piece))
        except TimeoutError:
            if deadline not in self._uploads:
                raise _over_budget() from None
            raise ApiError(f"the body took over {BODY_SECONDS:g} s to arrive", status=408) from None
        finally:
            self._uploads.pop(deadline, None)
        raise ApiError(f"the body is over the limit of {limit >> 20} MiB; send less", status=413)

    def _charge(self, size: int) -> None:
        self._held_bytes += size
        while self._held_bytes > MAX_HELD_BYTES and self._uploads:
            self._evict_largest()

    def _evict_largest(self) -> None:
        deadline = max(self._uploads, key=lambda deadline: len(self._uploads[deadline]))
        body = self._uploads.pop(deadline)
        self._held_bytes -= len(body)
        body.clear()
        if not deadline.expired():
            deadline.reschedule(0)


def _over_budget() -> CakeError:
    return CakeError("too much is being sent at once; try again soon", "QueueFull")


def check_text_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB without its images"
        raise ApiError(f"{message}; send less", status=413)


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
    if sum(map(body.count, b"[{,")) > MAX_PUNCTUATION:
        raise ApiError(f"the body has over {MAX_PUNCTUATION:,} brackets and commas", status=413)
    too_deep = ApiError(f"the body is nested deeper than the limit of {MAX_NESTING} levels")
    if body.startswith(codecs.BOM_UTF8):  # `removeprefix` would copy every bytearray.
        body = body[len(codecs.BOM_UTF8) :]
    try:
        parsed = msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the body must be a JSON object in UTF-8: {error}") from None
    except RecursionError:
        raise too_deep from None
    level: list[Any] = [parsed]
    for _ in range(MAX_NESTING):
        values = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        level = [value for value in values if isinstance(value, dict | list)]
        if not level:
            return parsed
    raise too_deep

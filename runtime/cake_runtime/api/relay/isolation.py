"""Lets the requests that may have crashed another master resume here one at a time.

The queue is the master's, so that all gateways share it. It holds up nothing else.
"""

import asyncio
from contextlib import suppress

from aiohttp import web

from cake_runtime.api.errors import ApiError
from cake_runtime.api.relay.messages import MAX_ISOLATION_SECONDS


class SuspectQueue:
    def __init__(self) -> None:
        self._running = 0
        self._front, self._idle, self._shared = asyncio.Lock(), asyncio.Event(), asyncio.Event()

    async def take_turn(self, http: web.Request) -> web.StreamResponse:
        """The headers start the turn, and closing the connection ends it.

        After `?seconds=` it starts even beside other turns. Each of them then gets a body, so that
        no suspect is blamed for a crash that another may have caused.
        """
        with suppress(TimeoutError):
            async with asyncio.timeout(_seconds(http)), self._front:
                while self._running:
                    await self._idle.wait()
        self._running += 1
        self._idle.clear()
        if self._running > 1:
            self._shared.set()
        try:
            await (response := web.StreamResponse()).prepare(http)
            await self._shared.wait()
            await response.write(b"shared")
            return await asyncio.Future()
        finally:
            self._running -= 1
            if not self._running:
                self._shared.clear()
                self._idle.set()


def _seconds(http: web.Request) -> float:
    with suppress(ValueError):
        if 0 <= (seconds := float(http.query.get("seconds", ""))) <= MAX_ISOLATION_SECONDS:
            return seconds
    raise ApiError(f"seconds must be a number from 0 to {MAX_ISOLATION_SECONDS}", "seconds")

"""Takes a master's lock for suspect requests, which all of a gateway's replicas share."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

import aiohttp

Open = Callable[[], AbstractAsyncContextManager[aiohttp.ClientResponse]]


class Isolation:
    def __init__(self) -> None:
        self._response: aiohttp.ClientResponse | None = None

    @property
    def held(self) -> bool:
        """It stays True if the master dies, until it is released."""
        return self._response is not None

    def release(self) -> None:
        if response := self._response:
            self._response = None
            response.close()

    @asynccontextmanager
    async def taken(self, open_lock: Open, seconds: float) -> AsyncIterator[None]:
        """Waits this long for the lock and then goes on without it, or holds it for this long."""
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(seconds):
                    response = await stack.enter_async_context(open_lock())
                self._response = response if response.ok else None
            except TimeoutError:
                pass
            timer = asyncio.get_running_loop().call_later(seconds, self.release)
            stack.callback(timer.cancel)
            stack.callback(self.release)
            yield

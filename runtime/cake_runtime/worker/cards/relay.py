"""Passes the frames of a link between the worker's port and a child, in order and undecoded.

Each side has a heartbeat of its own. So the link stays up while the child starts, and a frame that
is slow to cross the network does not look like silence to the child.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager, suppress

from aiohttp import WSMsgType

from cake_runtime.link.connection import Link, LinkLost
from cake_runtime.link.messages import BadFrame

_FLUSH_SECONDS = 0.5


async def relay(outer: Link, dialling: AbstractAsyncContextManager[Link]) -> None:
    """Runs until either side is lost, and raises the cause."""
    # The child reads at once, so a short queue will do. The network may not, and the master limits
    # what is in flight.
    inward, outward = asyncio.Queue[bytes](1), asyncio.Queue[bytes]()

    async def serve_child() -> None:
        async with dialling as inner:
            try:
                await _first(_write(inner, inward), _read(inner, outward))
            except LinkLost:  # The child's last frame may say why it hung up.
                await _first(outward.join(), asyncio.sleep(_FLUSH_SECONDS))
                raise

    await _first(serve_child(), _read(outer, inward), _write(outer, outward))


async def _read(link: Link, frames: asyncio.Queue[bytes]) -> None:
    with suppress(OSError):  # aiohttp could not answer a ping.
        while (frame := await link.socket.receive()).type is WSMsgType.BINARY:
            await frames.put(frame.data)
        if frame.type is WSMsgType.TEXT:
            raise BadFrame("a frame is text, not binary")
    raise LinkLost("the connection closed")


async def _write(link: Link, frames: asyncio.Queue[bytes]) -> None:
    while True:
        frame = await frames.get()
        with suppress(OSError):  # `_read` reports the lost connection.
            await link.socket.send_bytes(frame)
        frames.task_done()


async def _first(*jobs: Awaitable[None]) -> None:
    """Ends as the first job to end does, and cancels the others."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()

"""A TCP proxy that delays both directions, like a long cable. It does not limit bandwidth."""

import asyncio
import selectors
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from benchmarks.server import forked
from cake_runtime.serving import address_of, listen

_READ_BYTES = 1 << 20


@contextmanager
def delayed(address: str, seconds: float) -> Iterator[str]:
    """Gives another address for `address`, through which every byte takes `seconds` longer."""
    with ExitStack() as stack:
        with listen("127.0.0.1:0", "a delayed link") as listener:
            stack.enter_context(forked(_serve, listener, address, seconds))
            proxy = address_of(listener)
        yield proxy


def _serve(listener: socket.socket, address: str, seconds: float) -> None:
    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
        except OSError:
            writer.close()
            return
        await asyncio.gather(
            _carry(reader, far_writer, seconds), _carry(far_reader, writer, seconds)
        )

    async def forever() -> None:
        await (await asyncio.start_server(connect, sock=listener)).serve_forever()

    # epoll would round each delay up to a whole millisecond.
    asyncio.SelectorEventLoop(selectors.SelectSelector()).run_until_complete(forever())


async def _carry(
    source: asyncio.StreamReader, target: asyncio.StreamWriter, seconds: float
) -> None:
    """Reading goes on while earlier bytes wait, so that delays do not add up."""

    def deliver(data: bytes) -> None:
        if not target.is_closing():
            target.write(data)

    loop = asyncio.get_running_loop()
    target.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with suppress(OSError):
        while data := await source.read(_READ_BYTES):
            loop.call_later(seconds, deliver, data)
    loop.call_later(seconds, target.close)

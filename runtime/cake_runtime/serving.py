"""Process plumbing for the master and the workers: sockets, HTTP servers and graceful shutdown."""

import asyncio
import gc
import logging
import os
import re
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from cake_planner.errors import CakeError
from cake_runtime.connection_limiter import ConnectionLimiter

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 2048
IDLE_SECONDS = 75.0
"""A connection is closed after this long without a complete set of request headers."""
_BACKLOG = 1024
_POLL_SECONDS = 0.05


def listen(address: str, flag: str) -> socket.socket:
    """Binds immediately, so that a port in use is reported before the slow model load."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]*)):([0-9]{1,5})", address)
    if not match or int(match[3]) > 65535:
        raise CakeError(f"{flag} {address!r} is not an address; write it like 127.0.0.1:8080")
    family = socket.AF_INET6 if match[1] else socket.AF_INET
    try:
        endpoint = match[1] or match[2], int(match[3])
        return socket.create_server(endpoint, family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None) or 0
        cause = os.strerror(code) if code > 0 else "no such host"
        raise CakeError(
            f"cannot listen on {address}: {cause}; give {flag} another address"
        ) from None


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@asynccontextmanager
async def serving(
    app: web.Application,
    listener: socket.socket,
    tls: ssl.SSLContext | None = None,
    max_connections: int = MAX_CONNECTIONS,
) -> AsyncIterator[None]:
    limiter = ConnectionLimiter(max_connections, tls)
    app.middlewares.insert(0, limiter.middleware())
    runner = web.AppRunner(
        app,
        # Cancels a request when its client disconnects, so that generation stops.
        handler_cancellation=True,
        logger=log,
        access_log=None,
        keepalive_timeout=IDLE_SECONDS,
        shutdown_timeout=0.5,
    )
    await runner.setup()
    assert runner.server is not None
    # A gateway has up to two connections to a master for each of its clients'.
    _allow_open_files(4 * MAX_CONNECTIONS)
    accepting = asyncio.create_task(limiter.run(listener, runner.server))
    try:
        yield
    finally:
        accepting.cancel()
        await asyncio.wait([accepting])
        listener.close()
        await runner.cleanup()


def tune_gc_for_streaming() -> None:
    """Every token allocates short-lived objects. Without this, the frequent garbage collections
    would each scan all that the process has imported."""
    gc.freeze()
    gc.set_threshold(20_000)


class Shutdown:
    """Graceful shutdown: the first SIGTERM or Ctrl-C starts a drain, and a second cuts it short."""

    def __init__(self) -> None:
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self.request)

    def request(self) -> None:
        self._signals.put_nowait(None)

    async def requested(self) -> None:
        await self._signals.get()

    async def drain(self, busy: Callable[[], bool], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while busy() and self._signals.empty():
                    await asyncio.sleep(_POLL_SECONDS)


def _is_server_error(record: logging.LogRecord) -> bool:
    """Drops aiohttp's log of a malformed request, whose quoted line may contain an API key."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


log.addFilter(_is_server_error)


def _allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:  # RLIM_INFINITY is negative.
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))

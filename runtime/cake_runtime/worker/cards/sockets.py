"""The Unix sockets between a worker's processes, in a folder that only their user can enter."""

import asyncio
import os
import socket
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from cake_planner.errors import CakeError
from cake_runtime.link import connection
from cake_runtime.link.connection import MAX_FRAME_BYTES, Link, LinkLost

_DIAL_SECONDS = 10.0
_LONGEST_PARENT = 80
"""A socket's whole path is limited to about 100 bytes."""


def private_folder() -> str:
    try:
        is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_PARENT
        return tempfile.mkdtemp(prefix="cake-", dir=None if is_short else "/tmp")
    except OSError as error:
        raise CakeError(
            f"a worker's processes need a temporary folder for their sockets ({error}); set TMPDIR "
            "to a writable folder with a short path",
            "WorkerFailed",
        ) from None


def socket_path(folder: str, prefix: str) -> Path:
    """Where the process that serves this prefix of the worker's paths listens."""
    return Path(folder, prefix.removeprefix("/") or "0")


def listen_unix(path: Path) -> socket.socket:
    path.unlink(missing_ok=True)  # A process that was killed leaves its socket's file.
    return socket.create_server(str(path), family=socket.AF_UNIX)


def unix_session(path: Path) -> aiohttp.ClientSession:
    connector = aiohttp.UnixConnector(str(path))
    return aiohttp.ClientSession(
        "http://localhost", connector=connector, timeout=aiohttp.ClientTimeout()
    )


@asynccontextmanager
async def dial_unix(
    path: Path, route: str, headers: dict[str, str] | None = None
) -> AsyncIterator[Link]:
    async with unix_session(path) as session:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                websocket = await session.ws_connect(
                    route,
                    headers=headers,
                    heartbeat=connection.HEARTBEAT_SECONDS,
                    max_msg_size=MAX_FRAME_BYTES,
                )
        except (aiohttp.ClientError, OSError):
            raise unreachable(path) from None
        async with Link(websocket).running() as link:
            yield link


def unreachable(path: Path) -> LinkLost:
    return LinkLost(f"the process of card {path.name} does not answer")

"""How one card reaches another card of its worker: by a Unix socket, and by CUDA IPC if it can."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from cake_runtime.link.connection import PEER_PATH, Link
from cake_runtime.link.messages import Assignment
from cake_runtime.worker.cards.sockets import dial_unix, socket_path, unix_session, unreachable
from cake_runtime.worker.ipc import CudaIpc, IpcOffer, IpcUnusable

log = logging.getLogger(__name__)

IPC_PATH = "/ipc"
"""It is served only on the private sockets, and never relayed."""

_T = TypeVar("_T")


class Siblings:
    def __init__(self, folder: str, ipc: CudaIpc | None, compute: Executor) -> None:
        self._folder, self._ipc, self._compute = folder, ipc, compute

    def find(self, host: str, own_host: str) -> Path | None:
        """The socket of `host`, if that is a card of the worker that a master calls `own_host`."""
        match = re.fullmatch("([^/]+)(/[1-9][0-9]?)?", host)
        with suppress(ValueError):
            if match and _endpoint(match[1]) == _endpoint(own_host):
                path = socket_path(self._folder, match[2] or "")
                return path if path.exists() else None
        return None

    @asynccontextmanager
    async def dial(self, path: Path, host: str, assign: Assignment) -> AsyncIterator[Link]:
        if self._ipc and not assign.eager:
            try:
                await self._offer_ipc(self._ipc, path, host, assign)
                log.info("Activations reach %s by CUDA IPC", host)
            except IpcUnusable as error:
                log.info("Activations reach %s through the host's memory: %s", host, error)
        async with dial_unix(path, PEER_PATH) as link:
            yield link

    async def take_ipc_offer(self, request: web.Request) -> web.Response:
        try:
            if not self._ipc:
                raise IpcUnusable("that stage is not on one GPU")
            offer = msgspec.msgpack.decode(await request.read(), type=IpcOffer)
            await self._computed(self._ipc.accept, offer)
        except (IpcUnusable, msgspec.DecodeError) as error:
            return web.Response(status=web.HTTPConflict.status_code, text=str(error))
        return web.Response()

    async def _offer_ipc(self, ipc: CudaIpc, path: Path, host: str, assign: Assignment) -> None:
        layer = next(hop.layers.last + 1 for hop in assign.hops if hop.next_host == host)
        offer = await self._computed(ipc.offer, assign.epoch, layer, self._folder)
        try:
            # The answer waits for the sibling's load. The master notices if that never ends.
            async with (
                unix_session(path) as session,
                session.post(IPC_PATH, data=msgspec.msgpack.encode(offer)) as answer,
            ):
                if not answer.ok:
                    raise IpcUnusable(await answer.text())
        except aiohttp.ClientError:
            raise unreachable(path) from None
        ipc.use(offer)

    async def _computed(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """On the compute thread, no call can overlap the capture of a graph."""
        return await asyncio.wrap_future(self._compute.submit(call, *arguments))


def _endpoint(address: str) -> tuple[str | None, int | None]:
    """The master's HTTP client has normalised the address in its Host header in this way."""
    url = URL(f"ws://{address}")
    return url.raw_host, url.port

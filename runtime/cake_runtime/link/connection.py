"""A link: one websocket that carries messages, with a heartbeat and timing of its frames."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp
from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.link.messages import (
    Ack,
    AckRequest,
    BadFrame,
    Forward,
    Message,
    Sampled,
    decode,
    encode,
)
from cake_runtime.link.tls import SAME_KEY, Credentials
from cake_runtime.link.transit import TransitTimer

MASTER_PATH = "/link/v1/master"
PEER_PATH = "/link/v1/peer"
DRAFT_PREFIX = "/draft"
"""Under this prefix of its paths, a worker acts as a second worker, for the draft model."""
UNUSED_PARAMETER = "unused"
"""In this query parameter of `PEER_PATH`, a master tells a worker why it does not use it.

An older worker ignores a parameter, whereas it would refuse a new message.
"""

MAX_LINKS = 64
MAX_FRAME_BYTES = 128 << 20
"""Twice the float32 activations of 512 tokens at a hidden size of 32,768. A larger token budget is
allowed only if its activations also fit in half a frame."""
HEARTBEAT_SECONDS = 5.0
"""After this much silence a ping is sent, and its answer is due within half that time."""
_DIAL_SECONDS = 10.0
_CLOSE_SECONDS = 0.5
_PROBES, _PROBING_SECONDS = 3, 0.5

TRAFFIC = {"sent": 0, "received": 0}
"""The total size of the frames on all of this process's links."""

_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class LinkLost(CakeError):
    REASON = "WorkerUnreachable"

    def __init__(self, message: str) -> None:
        super().__init__(message, self.REASON)


class Link:
    def __init__(self, socket: _Socket) -> None:
        self.socket = socket
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._transit = TransitTimer()
        self._ack_due, self._acked = False, asyncio.Event()

    @property
    def delay_seconds(self) -> float:
        """Half the shortest round trip so far, or 0 before the first."""
        return self._transit.ack_delay

    def busy_seconds(self) -> float:
        """The total time for which batches from this end have been in transit."""
        return self._transit.seconds(time.monotonic())

    def send(self, message: Message) -> None:
        """Queues a message without waiting, so a frozen peer blocks nothing.

        The queue stays short because the master limits the batches in flight.
        """
        frame = encode(message)
        if isinstance(message, Forward | Sampled):
            self._time_frame(len(frame))
        self._outbox.put_nowait(frame)

    def _time_frame(self, size: int) -> None:
        if self._transit.fresh:
            self._probe()
        if self._transit.sent(time.monotonic(), size):
            self.send(AckRequest(next_frame=True))

    def _probe(self) -> None:
        self._transit.probed(time.monotonic())
        self.send(AckRequest(next_frame=False))

    async def measure_delay(self) -> None:
        """Times a few round trips for `delay_seconds`, unless that is known. It waits briefly."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PROBING_SECONDS):
                for _ in range(0 if self.delay_seconds else _PROBES):
                    self._acked.clear()
                    self._probe()
                    await self._acked.wait()

    async def receive(self) -> Message:
        """A task must always be waiting here, because aiohttp answers pings only while reading."""
        while True:
            match message := await self._read():
                case AckRequest(next_frame=True):
                    self._ack_due = True
                case AckRequest():
                    self.send(Ack())
                case Ack() if self._transit.awaited:
                    self._transit.confirmed(time.monotonic())
                    self._acked.set()
                case Ack():
                    raise BadFrame("a frame was refused: no receipt was asked for")
                case _:
                    break
        if self._ack_due:
            self._ack_due = False
            self.send(Ack())
            # Send the ack first, or it would time the work on the frame too.
            await asyncio.sleep(0)
        return message

    async def _read(self) -> Message:
        try:
            frame = await self.socket.receive()
        except OSError:  # aiohttp could not answer a ping.
            raise LinkLost("the connection closed") from None
        if frame.type is aiohttp.WSMsgType.BINARY:
            TRAFFIC["received"] += len(frame.data)
            return decode(frame.data)
        if frame.type is aiohttp.WSMsgType.TEXT:
            raise BadFrame("a frame is text, not binary")
        cause = self.socket.exception()
        if isinstance(cause, TimeoutError):
            raise LinkLost("it has gone silent")
        raise LinkLost(
            str(cause) if isinstance(cause, aiohttp.WebSocketError) else "the connection closed"
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Link"]:
        jobs = [asyncio.create_task(job) for job in (self._write(), self._send_pongs())]
        try:
            yield self
        finally:
            try:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        await self._outbox.join()
            finally:
                for job in jobs:
                    job.cancel()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self.socket.close(), _CLOSE_SECONDS)

    async def _send_pongs(self) -> None:
        """On a slow link a ping waits behind large frames, so both ends also send unasked pongs."""
        with suppress(OSError):
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS / 5)
                await self.socket.pong()

    async def _write(self) -> None:
        while True:
            frame = await self._outbox.get()
            with suppress(OSError):  # `receive` reports the lost connection.
                await self.socket.send_bytes(frame)
                TRAFFIC["sent"] += len(frame)
            self._outbox.task_done()


@asynccontextmanager
async def accept(request: web.Request) -> AsyncIterator[Link]:
    socket = web.WebSocketResponse(
        heartbeat=HEARTBEAT_SECONDS, max_msg_size=MAX_FRAME_BYTES, compress=False
    )
    await socket.prepare(request)
    async with Link(socket).running() as link:
        yield link


@asynccontextmanager
async def dial(host: str, path: str, credentials: Credentials | None) -> AsyncIterator[Link]:
    async with aiohttp.ClientSession() as session:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                socket = await session.ws_connect(
                    f"{'wss' if credentials else 'ws'}://{host}{path}",
                    ssl=credentials.client if credentials else True,
                    heartbeat=HEARTBEAT_SECONDS,
                    max_msg_size=MAX_FRAME_BYTES,
                )
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise LinkLost(_explain(host, error)) from None
        async with Link(socket).running() as link:
            yield link


def _explain(host: str, error: Exception) -> str:
    match error:
        case TimeoutError():
            return f"{host} does not answer"
        case aiohttp.ClientConnectorCertificateError():
            return f"{host} has another cluster key; {SAME_KEY}"
        case aiohttp.ClientSSLError():
            return f"{host} has no cluster key, or is not a worker; {SAME_KEY}"
        case aiohttp.ClientConnectorError() | UnicodeError():
            return f"cannot connect to {host} ({getattr(error, 'strerror', None) or error})"
        case aiohttp.ClientConnectionError():
            return f"{host} hung up, as it does when it wants a cluster key; {SAME_KEY}"
    return f"what listens at {host} is not a worker of this version"

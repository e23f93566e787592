"""Serves byte ranges over the link: the model's to workers that have none, and the adapters'."""

import asyncio
import json
import logging
import threading
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from pathlib import Path

from cake_planner.errors import CakeError
from cake_planner.model.checkpoint import Checkpoint, model_folder
from cake_planner.model.hub import INTERRUPTED, retrying
from cake_runtime.link.connection import Link
from cake_runtime.link.messages import (
    PIECE_BYTES,
    PIECE_WINDOW,
    BadFrame,
    Message,
    ModelOffer,
    RangeAck,
    RangeCancel,
    RangeData,
    RangeFailure,
    RangeRequest,
)
from cake_runtime.weights.adapters import ServedAdapter
from cake_runtime.weights.origins import ByteRange, FolderOrigin, HubOrCacheOrigin, Origin
from cake_runtime.weights.served_identity import ServedIdentity

log = logging.getLogger(__name__)

MAX_STREAMS = 32
"""The limit for one link. A worker opens 8 streams, and cancelled ones take a while to end."""
_LOG_SECONDS = 5.0
"""The bytes sent are logged after this long without a stream, or when the link closes."""


class WeightServer:
    def __init__(self, model: str, checkpoint: Checkpoint) -> None:
        self._extents: dict[str, tuple[int, int]] = {}
        for tensor in checkpoint.tensors.values():
            start, end = self._extents.get(tensor.file, (tensor.start, tensor.end))
            self._extents[tensor.file] = min(start, tensor.start), max(end, tensor.end)
        self.origin: FolderOrigin | HubOrCacheOrigin
        name = model
        if revision := checkpoint.revision:
            self.origin = HubOrCacheOrigin(model, revision)
        else:
            self.origin = FolderOrigin(model_folder(model), self._extents)
            name, revision = Path(model).resolve().name, self.origin.identity
        # This comes second, because it also proves that the origin found the checkpoint's files.
        self.identity = ServedIdentity(model, checkpoint)
        config = json.dumps(checkpoint.config).encode()
        self.offer = ModelOffer(
            name, bool(checkpoint.revision), revision, config, checkpoint.tensors
        )

    @asynccontextmanager
    async def session(
        self, link: Link, name: str = "", adapters: Sequence[ServedAdapter] = ()
    ) -> AsyncIterator["WeightSession"]:
        """Serves one link. The log calls the worker `name`, or else by its address."""
        peer = link.socket.get_extra_info("peername") or ("a worker",)
        session = WeightSession(self, link, name or ":".join(map(str, peer[:2])), adapters)
        try:
            yield session
        finally:
            session.close()

    def span_of(self, want: RangeRequest) -> ByteRange:
        first, last = self._extents.get(want.file, (0, 0))
        if not first <= want.start < want.end <= last:
            raise BadFrame("a frame was refused: it asks for bytes that are not the model's")
        return ByteRange(want.file, want.start, want.end)


class WeightSession:
    """The weight streams of one link."""

    def __init__(
        self,
        weight_server: WeightServer,
        link: Link,
        name: str,
        adapters: Sequence[ServedAdapter] = (),
    ) -> None:
        self._adapter_layers = {
            layer.described.digest: layer for each in adapters for layer in each.layers.values()
        }
        self.sent_bytes = self._logged_bytes = 0
        self._weight_server = weight_server
        self._link = link
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._offered = self._closed = False
        self._streams: dict[int, _Stream] = {}
        self._log_timer: asyncio.TimerHandle | None = None

    def offer(self) -> None:
        self._offered = True
        self._link.send(self._weight_server.offer)

    def handle(self, message: Message) -> bool:
        """Returns False if the message is not about weights."""
        if isinstance(message, RangeRequest):
            self._open(message)
        elif not isinstance(message, RangeAck | RangeCancel):
            return False
        elif stream := self._streams.get(message.stream):
            (stream.acknowledge if isinstance(message, RangeAck) else stream.stop)()
        return True

    def close(self) -> None:
        self._closed = True
        for stream in self._streams.values():
            stream.stop()
        self._log()

    def _open(self, want: RangeRequest) -> None:
        layer = self._adapter_layers.get(want.file)
        if not (self._offered or layer) or want.stream in self._streams:
            raise BadFrame("a frame was refused: it asks for weights out of turn")
        if layer and want.start < want.end <= layer.described.size:
            source: tuple[Origin, ByteRange] = layer, ByteRange(want.file, want.start, want.end)
        else:
            source = self._weight_server.origin, self._weight_server.span_of(want)
        if len(self._streams) >= MAX_STREAMS:
            self._link.send(RangeFailure(want.stream, INTERRUPTED, "too many streams are open"))
            return
        self._streams[want.stream] = stream = _Stream()
        # A daemon thread, so that one that waits for the Hub does not keep the process from
        # exiting.
        threading.Thread(
            target=self._send_range, args=(want.stream, stream, *source), daemon=True
        ).start()

    def _send_range(self, number: int, stream: "_Stream", origin: Origin, span: ByteRange) -> None:
        position = span.start

        def attempt() -> None:
            nonlocal position
            held = bytearray()
            with closing(origin.stream(ByteRange(span.file, position, span.end))) as read:
                for chunk in read:
                    stream.pause(0)
                    held += chunk
                    while 0 < (size := min(PIECE_BYTES, span.end - position)) <= len(held):
                        data = bytes(held[:size])
                        del held[:size]
                        stream.await_room()
                        self._post(RangeData(number, position, data, zlib.crc32(data)))
                        position += size

        try:
            retrying(attempt, stream.pause, lambda: position)
        except CakeError as error:
            self._post(RangeFailure(number, error.reason, str(error)))
        except _StreamStopped:
            pass
        finally:
            if not self._closed:
                self._loop.call_soon_threadsafe(self._end, number)

    def _post(self, message: RangeData | RangeFailure) -> None:
        if not self._closed:
            self._loop.call_soon_threadsafe(self._send, message)

    def _send(self, message: RangeData | RangeFailure) -> None:
        self._link.send(message)
        self.sent_bytes += len(message.data) if isinstance(message, RangeData) else 0

    def _end(self, number: int) -> None:
        del self._streams[number]
        if self._log_timer:
            self._log_timer.cancel()
        if not self._streams:
            self._log_timer = self._loop.call_later(_LOG_SECONDS, self._log)

    def _log(self) -> None:
        if fresh := self.sent_bytes - self._logged_bytes:
            log.info("Sent %s MiB of weights to %s", f"{fresh / 2**20:,.1f}", self._name)
        self._logged_bytes = self.sent_bytes


class _StreamStopped(Exception):
    pass


class _Stream:
    """Flow control for one sending thread: it waits for the worker's acks."""

    def __init__(self) -> None:
        self._room = threading.BoundedSemaphore(PIECE_WINDOW)
        self._stopped = threading.Event()

    def acknowledge(self) -> None:
        try:
            self._room.release()
        except ValueError:
            if not self._stopped.is_set():
                raise BadFrame("a frame was refused: it acknowledges unsent data") from None

    def stop(self) -> None:
        self._stopped.set()
        self.acknowledge()

    def await_room(self) -> None:
        self._room.acquire()
        self.pause(0)

    def pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise _StreamStopped

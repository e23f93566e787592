"""One master as the gateway sees it: its polled status, and the requests that are open there."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

import aiohttp
import msgspec

from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.master_status import MasterStatus
from cake_runtime.api.relay.messages import PREFIX

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0
AWAITED_POLL_SECONDS = 0.05
SILENCE_SECONDS = 8.0
"""A master that sends nothing for this long, neither a status nor tokens, is frozen or gone."""
_POLL_TIMEOUT_SECONDS = 2.0
_MISSES_TO_LOSE = 3
"""Time alone would not do, because the gateway itself may have been suspended."""
_MAX_STATUS_BYTES = 1 << 20
_PROXY_TIMEOUT = aiohttp.ClientTimeout(sock_connect=2)
_RELAY_TIMEOUT = aiohttp.ClientTimeout(sock_connect=2, sock_read=120)
"""A relayed reply has keep-alives. This finds its silence where polls cannot, as behind a Service
whose other masters answer them. It is long because a schema may take a minute to compile."""
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_PIECE_BYTES = 256 << 10

Body = bytes | bytearray


class BackendLost(Exception):
    def __init__(self, delivered: bool, silent: bool = False) -> None:
        self.delivered, self.silent = delivered, silent
        """Whether the request may have reached the master, and whether it was given up on."""


class Backend:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, hostname: str, changed: Callable[[], None]
    ) -> None:
        self.url, self._hostname = url, hostname
        self.status: MasterStatus | None = None
        """The last answer, however old."""
        self.answering = False
        self.is_other_server = False
        """Whether the last answer came from something that is not a master."""
        self.listed = True
        self.polled = asyncio.Event()
        """Set once the first poll has ended."""
        self._session, self._changed = session, changed
        self._aborts: dict[object, Callable[[], object]] = {}
        """What interrupts each open request."""
        self._others_load = self._misses = self._waiters = 0
        self._heard_at = time.monotonic()
        self._poll_now = asyncio.Event()
        self._logged_state = ""

    @property
    def ready(self) -> bool:
        return self.answering and self.status is not None and self.status.state == "ready"

    @property
    def relays(self) -> bool:
        """Whether it speaks the relay protocol. An older master is only proxied."""
        return self.status is not None and self.status.feature_level >= FeatureLevel.GATEWAY

    @property
    def wants_key(self) -> bool:
        """An older master does not say whether it needs one."""
        return not self.relays or (self.status is not None and self.status.keyed)

    @property
    def load(self) -> int:
        return len(self._aborts) + self._others_load

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """Polls often while a request waits for this master."""
        if not self._waiters:
            self._poll_now.set()
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1

    def doubt(self) -> None:
        """Takes the master out of use until its next answer."""
        self.answering = False

    def abort_requests(self) -> None:
        aborts, self._aborts = self._aborts, {}
        for abort in aborts.values():
            abort()

    async def keep_polling(self) -> None:
        """A master that has left the routing table is followed until its last request ends."""
        while self.listed or self._aborts:
            self._record(await self.fetch_status())
            await asyncio.sleep(AWAITED_POLL_SECONDS)
            self._poll_now.clear()
            if not self._waiters:
                with suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._poll_now.wait()

    async def fetch_status(self) -> MasterStatus | None:
        try:
            async with (
                asyncio.timeout(_POLL_TIMEOUT_SECONDS),
                self._session.get(f"{self.url}/status", allow_redirects=False) as response,
            ):
                status = _decode_status(await read_at_most(response, _MAX_STATUS_BYTES))
        except (*_NETWORK_ERRORS, ValueError):
            self.is_other_server = False
            return None
        # A proxy answers with 5xx while the master behind it is down.
        self.is_other_server = not status and response.status < 500
        is_another = status and self._hostname and status.hostname not in ("", self._hostname)
        return None if is_another else status

    @asynccontextmanager
    async def request(
        self, method: str, path: str, headers: Mapping[str, str], body: Body = b""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises `BackendLost` if the connection breaks or the master falls silent."""
        key, deadline = object(), asyncio.timeout(None)
        if is_large := len(body) > _PIECE_BYTES:
            headers = {**headers, "Content-Length": str(len(body))}
        try:
            async with deadline:
                self._aborts[key] = lambda: deadline.reschedule(0)
                response = await self._session.request(
                    method,
                    self.url + path,
                    headers=headers,
                    data=_pieces(body) if is_large else bytes(body),
                    allow_redirects=False,
                    timeout=_RELAY_TIMEOUT if path.startswith(PREFIX) else _PROXY_TIMEOUT,
                )
            async with response:
                if key not in self._aborts:
                    raise TimeoutError
                self._aborts[key] = response.close
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            self.doubt()
            raise BackendLost(delivered=False) from None
        except (*_NETWORK_ERRORS, msgspec.DecodeError):
            self.doubt()
            raise BackendLost(delivered=True, silent=key not in self._aborts) from None
        finally:
            self._aborts.pop(key, None)

    async def read(self, response: aiohttp.ClientResponse) -> bytes:
        """The next piece of a response, or nothing at its end."""
        data = await response.content.readany()
        self._heard_at = time.monotonic()
        return data

    def _record(self, status: MasterStatus | None) -> None:
        before, self.answering = self._summary(), status is not None
        if status:
            self.status, self._misses, self._heard_at = status, 0, time.monotonic()
            load = status.open if self.relays else status.running + status.waiting
            self._others_load = max(load - len(self._aborts), 0)
        else:
            self._misses += 1
            silence = time.monotonic() - self._heard_at
            if self._aborts and self._misses >= _MISSES_TO_LOSE and silence >= SILENCE_SECONDS:
                log.warning("%s has been silent for %.0f s", self.url, silence)
                self.abort_requests()
        self.polled.set()
        absence = "not a master" if self.is_other_server else "not answering"
        if (state := status.state if status else absence) != self._logged_state:
            log.info("%s is %s", self.url, state)
            self._logged_state = state
        if self._summary() != before:
            self._changed()

    def _summary(self) -> object:
        """What a waiting request cares about."""
        status = self.status if self.answering else None
        return status and (status.state, status.model, status.keyed, status.fingerprint)


def _decode_status(body: bytes) -> MasterStatus | None:
    """A gateway's status has a master's form, but names no model."""
    with suppress(msgspec.DecodeError, ValueError, RecursionError):
        if (status := msgspec.json.decode(body, type=MasterStatus)).model:
            return status
    return None


async def _pieces(body: Body) -> AsyncIterator[Body]:
    """A transport copies whatever it cannot send at once."""
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]


async def read_at_most(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    while len(body) < limit and (piece := await response.content.read(limit - len(body))):
        body += piece
    return bytes(body)

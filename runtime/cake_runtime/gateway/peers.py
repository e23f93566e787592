"""Shares a cache among a gateway's replicas: a write goes to all, and a miss asks them.

Messages are encrypted with the peer key, because a peer's address may pass to a stranger's pod.
"""

import asyncio
import hashlib
import hmac
import os
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from cake_runtime.api.auth import is_among
from cake_runtime.api.bodies import MAX_BODY_BYTES, MAX_IMAGE_BODY_BYTES, BodyReader
from cake_runtime.api.byte_cache import ByteCache
from cake_runtime.api.errors import ApiError
from cake_runtime.gateway.backend import read_at_most

PEER_PATH = "/relay/v1/peer"
AFFINITY_PATH = "/relay/v1/affinity"
_TOKEN_HEADER = "X-Cake-Peer"
"""It lets a caller send a body, which takes memory that clients need."""
_TIMEOUT = aiohttp.ClientTimeout(total=3)
_MAX_ENTRY_BYTES = MAX_BODY_BYTES - (64 << 10)
"""The entries of one push. A conversation that its images make larger is sent only on request."""
_MAX_ANSWER_BYTES = MAX_IMAGE_BODY_BYTES - (64 << 10)
_MAX_PUSHES = 32
_NONCE_BYTES = 12


class _Message(msgspec.Struct):
    sender: str
    entries: dict[str, bytes] = {}
    removed: list[str] = []
    wanted: list[str] = []


class SharedCache(ByteCache):
    def __init__(
        self,
        session: aiohttp.ClientSession,
        peers: Callable[[], Sequence[str]],
        key: str | None,
        bodies: BodyReader,
        path: str,
        max_bytes: int | None = None,
    ) -> None:
        super().__init__(max_bytes)
        self._path = path
        self._token = hmac.new(key.encode(), b"peer", "sha256").hexdigest() if key else ""
        self._session, self._peers, self._bodies = session, peers, bodies
        self._cipher = AESGCM(hashlib.sha256(key.encode()).digest()) if key else None
        self._id, self._own_urls = secrets.token_hex(8), set[str]()
        self._pushes: set[asyncio.Task[object]] = set()

    def share(self, entries: Mapping[str, bytes]) -> None:
        """Writes here, and sends a copy in the background, unless too many are on their way."""
        self.write(entries)
        if self._others() and len(self._pushes) < _MAX_PUSHES:
            message = _Message(self._id, _fitting(entries.items(), _MAX_ENTRY_BYTES))
            push = asyncio.create_task(self._send(message))
            self._pushes.add(push)
            push.add_done_callback(self._pushes.discard)

    async def fetch(self, keys: Sequence[str]) -> None:
        """Copies here what the peers have under these keys."""
        if keys:
            await self._send(_Message(self._id, wanted=[*keys]))

    async def remove_everywhere(self, keys: Sequence[str]) -> None:
        self.remove(keys)
        if self._pushes:  # One of them may hold these entries.
            await asyncio.wait(self._pushes)
        await self._send(_Message(self._id, removed=[*keys]))

    async def answer(self, http: web.Request) -> web.Response:
        message = None
        if self._token and is_among(http.headers.get(_TOKEN_HEADER, ""), [self._token]):
            async with self._bodies.read(http) as body:
                message = self._decrypt(bytes(body))
        if not message:
            raise ApiError("this route needs the gateway's --peer-key", status=403)
        if message.sender != self._id:
            self.write(message.entries)
            self.remove(message.removed)
        found = ((key, data) for key in message.wanted if (data := self.read(key)))
        answer = _Message(self._id, _fitting(found, _MAX_ANSWER_BYTES))
        return web.Response(body=self._encrypt(answer))

    def _others(self) -> list[str]:
        self._own_urls.intersection_update(peers := self._peers())
        return [url for url in peers if url not in self._own_urls] if self._cipher else []

    async def _send(self, message: _Message) -> None:
        if urls := self._others():
            body = self._encrypt(message)
            await asyncio.gather(*(self._exchange(url, body) for url in urls))

    async def _exchange(self, url: str, body: bytes) -> None:
        with suppress(aiohttp.ClientError, OSError):
            async with self._session.post(
                url + self._path,
                data=body,
                headers={_TOKEN_HEADER: self._token},
                timeout=_TIMEOUT,
                allow_redirects=False,
            ) as response:
                answer = self._decrypt(await read_at_most(response, MAX_IMAGE_BODY_BYTES))
            if answer and answer.sender == self._id:
                self._own_urls.add(url)
            elif answer:
                self.write(answer.entries)

    def _encrypt(self, message: _Message) -> bytes:
        assert self._cipher
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, msgspec.msgpack.encode(message), None)

    def _decrypt(self, body: bytes) -> _Message | None:
        with suppress(InvalidTag, ValueError):
            if self._cipher:
                data = self._cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], None)
                return msgspec.msgpack.decode(data, type=_Message)
        return None


def _fitting(entries: Iterable[tuple[str, bytes]], room: int) -> dict[str, bytes]:
    kept = {}
    for key, data in entries:
        if (size := len(key) + len(data) + 16) <= room:
            kept[key], room = data, room - size
    return kept

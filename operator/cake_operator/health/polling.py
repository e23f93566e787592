"""Polls the `/status` of a resource's pods, and queues the resource when a response matters."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import aiohttp
import msgspec
from yarl import URL

from cake_operator.kube.kinds import Object
from cake_planner.schema.master_status import API_PORT

MISSES_FORGIVEN = 2
LARGEST_ANSWER_BYTES = 1 << 20
TIMEOUT = aiohttp.ClientTimeout(total=3)

Key = TypeVar("Key")
Name = TypeVar("Name")
Answer = TypeVar("Answer")


@dataclass
class _Poll(Generic[Answer]):
    pod: tuple[str, str]
    """The pod's uid and IP address."""
    answer: Answer | None
    answered_at: float = field(default_factory=time.monotonic)
    task: asyncio.Task[None] = field(init=False)


def pod_url(address: str) -> URL:
    return URL.build(scheme="http", host=address, port=API_PORT)


class StatusPoller(ABC, Generic[Key, Name, Answer]):
    """`Key` identifies a resource, and `Name` one of its pods."""

    answer_type: type[Answer]

    def __init__(self, session: aiohttp.ClientSession, wake: Callable[[Key], None]) -> None:
        self.session = session
        self._wake = wake
        self._polls: dict[Key, dict[Name, _Poll[Answer]]] = {}

    @abstractmethod
    def _period(self, last: Answer | None) -> float:
        """The seconds until the next poll. `last` is None if the last one got no response."""

    @abstractmethod
    def _summary(self, answer: Answer | None) -> object:
        """The parts of a response whose change calls for a reconcile pass."""

    async def follow(self, key: Key, pods: Mapping[Name, Object]) -> dict[Name, Answer | None]:
        """Polls exactly these pods from now on, and returns their latest status."""
        wanted = {n: (pod["metadata"]["uid"], pod["status"]["podIP"]) for n, pod in pods.items()}
        polls = self._polls.setdefault(key, {})
        for name in [n for n, poll in polls.items() if poll.pod != wanted.get(n)]:
            polls.pop(name).task.cancel()

        async def start(name: Name) -> None:
            # Waiting for the first answer keeps a resource Ready across the operator's restart.
            poll = polls[name] = _Poll(wanted[name], await self._fetch(wanted[name][1]))
            poll.task = asyncio.create_task(self._keep_polling(key, poll))

        await asyncio.gather(*map(start, wanted.keys() - polls.keys()))
        if not polls:
            del self._polls[key]
        return self.answers(key)

    def answers(self, key: Key, uids: Collection[str] | None = None) -> dict[Name, Answer | None]:
        """The latest status of each polled pod, or of those that have these uids."""
        polls = self._polls.get(key, {}).items()
        return {n: poll.answer for n, poll in polls if uids is None or poll.pod[0] in uids}

    def ages(self, key: Key) -> dict[Name, float]:
        """How many seconds old each of the `answers` is."""
        now = time.monotonic()
        return {name: now - poll.answered_at for name, poll in self._polls.get(key, {}).items()}

    async def refresh(self, key: Key) -> bool:
        """Asks the pods that have been answering now. Returns whether all of them did."""
        polls = [poll for poll in self._polls.get(key, {}).values() if poll.answer]
        return all(await asyncio.gather(*(self._ask(key, poll) for poll in polls)))

    def close(self) -> None:
        for polls in self._polls.values():
            for poll in polls.values():
                poll.task.cancel()

    async def _keep_polling(self, key: Key, poll: _Poll[Answer]) -> None:
        misses = 0
        while True:
            await asyncio.sleep(self._period(None if misses else poll.answer))
            misses = 0 if await self._ask(key, poll) else misses + 1
            if misses > MISSES_FORGIVEN:
                self._record(key, poll, None)

    async def _ask(self, key: Key, poll: _Poll[Answer]) -> bool:
        if answer := await self._fetch(poll.pod[1]):
            self._record(key, poll, answer)
        return answer is not None

    def _record(self, key: Key, poll: _Poll[Answer], answer: Answer | None) -> None:
        before, poll.answer, poll.answered_at = poll.answer, answer, time.monotonic()
        if self._summary(before) != self._summary(answer):
            self._wake(key)

    async def _fetch(self, address: str) -> Answer | None:
        # The user chooses the image, so the response is not trusted.
        body = bytearray()
        try:
            async with self.session.get(
                pod_url(address) / "status",
                timeout=TIMEOUT,
                allow_redirects=False,
                auto_decompress=False,
            ) as response:
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > LARGEST_ANSWER_BYTES:
                        return None
            return msgspec.json.decode(body, type=self.answer_type) if response.ok else None
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, ValueError, RecursionError):
            return None

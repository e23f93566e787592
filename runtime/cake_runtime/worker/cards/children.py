"""All the child processes of a worker, and the links that it relays to them.

The first card stays in the worker's own process, so a worker with one card has no child until a
master asks for a draft model.
"""

import asyncio
import os
import shutil
import weakref
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from aiohttp import hdrs, web
from msgspec.structs import replace

from cake_planner.errors import CakeError
from cake_runtime.link.connection import DRAFT_PREFIX, MASTER_PATH, PEER_PATH, Link
from cake_runtime.link.messages import DeviceReport
from cake_runtime.link.tls import SAME_KEY
from cake_runtime.worker.cards.child import Child, ChildSpec
from cake_runtime.worker.cards.relay import relay
from cake_runtime.worker.cards.sockets import dial_unix, private_folder
from cake_runtime.worker.link_handler import link_handler
from cake_runtime.worker.watchdog import exit_for_restart
from cake_telemetry.settings import grace_seconds

UNUSED_DRAFT_SECONDS = 90.0
"""How long a draft model stays loaded without a master, which is enough to replace a master."""


class Children:
    """`spec` has the worker's own settings, and `stages` has the ranks of each of its cards."""

    def __init__(self, spec: ChildSpec, stages: Sequence[Sequence[str]]) -> None:
        self.folder = private_folder() if stages[1:] else ""
        self._remove_folder = weakref.finalize(self, shutil.rmtree, self.folder, True)
        """It also runs at a normal exit. A killed worker leaves the folder to its children."""
        self.cards = [
            Child(replace(spec, prefix=f"/{number}", ranks=list(ranks), folder=self.folder))
            for number, ranks in enumerate(stages[1:], 1)
        ]
        self.draft = Child(
            ChildSpec(
                worker=spec.worker,
                prefix=DRAFT_PREFIX,
                ranks=[stages[0][0]],
                log_level=spec.log_level,
                unused_seconds=UNUSED_DRAFT_SECONDS,
            )
        )
        self._has_key = bool(spec.cluster_key)
        self._before_draft: DeviceReport | None = None

    def start(self) -> None:
        for card in self.cards:
            card.start()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[list[DeviceReport]]:
        """Gives the cards' devices once they all listen, or raises the first one's error."""
        try:
            yield await asyncio.gather(*(card.ready() for card in self.cards))
        finally:
            grace = grace_seconds(os.environ)
            await asyncio.gather(*(child.stop(grace) for child in (*self.cards, self.draft)))
            self._remove_folder()

    async def stop_unused_draft(self) -> None:
        if not self.draft.links:
            await self.draft.stop()

    def busy(self) -> bool:
        return any(child.status.busy for child in (*self.cards, self.draft))

    def without_draft(self, device: DeviceReport, has_loaded: bool) -> DeviceReport:
        """Counts a draft model's memory as free, because the master sets it aside itself.

        A card that has loaded layers repeats its last report, which may have seen the draft model.
        """
        if self._before_draft and (self.draft.running or has_loaded):
            return max(device, self._before_draft, key=lambda report: report.available_bytes)
        return device

    def routes(self, describe: Callable[[], DeviceReport]) -> list[web.RouteDef]:
        """`describe` reports on the first card."""

        async def serve_draft(link: Link, request: web.Request) -> None:
            if not self._has_key:
                raise CakeError(
                    f"it receives a draft model only from a master that it trusts; {SAME_KEY}",
                    "InvalidDraft",
                )
            self._before_draft = describe()
            await self._relay(self.draft, MASTER_PATH, link, request)

        return [web.get(DRAFT_PREFIX + MASTER_PATH, link_handler(serve_draft))] + [
            web.get(card.spec.prefix + route, link_handler(partial(self._relay, card, route)))
            for card in self.cards
            for route in (MASTER_PATH, PEER_PATH)
        ]

    async def _relay(self, child: Child, route: str, link: Link, request: web.Request) -> None:
        headers = {str(hdrs.HOST): request.host, str(hdrs.X_FORWARDED_FOR): request.remote or ""}
        child.links += 1
        try:
            await relay(link, self._dial(child, route, headers))
        finally:
            child.links -= 1

    @asynccontextmanager
    async def _dial(self, child: Child, route: str, headers: dict[str, str]) -> AsyncIterator[Link]:
        try:
            await child.ready()
        except CakeError as error:
            # A worker that starts anew finds the GPUs that remain, and waits for a damaged model.
            if child is not self.draft:
                self._remove_folder()
                exit_for_restart(str(error))
            raise
        async with dial_unix(child.socket, route, headers) as link:
            yield link

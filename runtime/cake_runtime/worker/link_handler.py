"""Makes an HTTP handler of a function that serves one link."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import hdrs, web

from cake_planner.errors import CakeError
from cake_runtime.link.connection import Link, LinkLost, accept
from cake_runtime.link.messages import BadFrame, WorkerFailure

log = logging.getLogger(__name__)


def link_handler(
    serve: Callable[[Link, web.Request], Awaitable[None]],
) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        remote = request.remote or request.headers.get(hdrs.X_FORWARDED_FOR, "another card")
        async with accept(request) as link:
            try:
                await serve(link, request)
            except LinkLost as error:
                log.debug("The link from %s ended: %s", remote, error)
            except (BadFrame, CakeError) as error:
                log.warning("Closing the link from %s: %s", remote, error)
                link.send(WorkerFailure(getattr(error, "reason", "BadFrame"), str(error)))
        assert isinstance(link.socket, web.WebSocketResponse)
        return link.socket

    return handle

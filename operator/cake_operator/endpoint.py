"""Serves one URL, such as that of the operator's probes or of its metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp.typedefs import Handler


@asynccontextmanager
async def serving_url(url: str, handler: Handler, default_path: str = "/") -> AsyncIterator[None]:
    app, where = web.Application(), urlsplit(url)
    app.router.add_get(where.path or default_path, handler)
    runner = web.AppRunner(app, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, where.hostname, where.port).start()
        yield
    finally:
        await runner.cleanup()

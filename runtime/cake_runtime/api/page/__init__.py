"""Serves the web UI: a chat next to a view of the pipeline. The UI is an ordinary API client."""

from importlib.resources import files
from pathlib import PurePath

from aiohttp import web

_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
}
_HEADERS = {
    # Trusted Types make the browser itself refuse to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-cache",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}
_STATIC = files(__name__) / "static"
_FILES = {
    "/" if file.name == "index.html" else f"{prefix}/{file.name}": file
    for prefix, folder in {"/page": _STATIC, "/page/vendor": _STATIC / "vendor"}.items()
    for file in folder.iterdir()
    if file.is_file()
}
PATHS = frozenset(_FILES)


def routes() -> list[web.RouteDef]:
    return [web.get("/", _send), web.get("/page/{file:.+}", _send)]


async def _send(request: web.Request) -> web.Response:
    if not (file := _FILES.get(request.path)):
        raise web.HTTPNotFound
    content_type = _TYPES[PurePath(file.name).suffix]
    return web.Response(
        body=file.read_bytes(), content_type=content_type, charset="utf-8", headers=_HEADERS
    )

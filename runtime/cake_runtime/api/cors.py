"""Cross-origin resource sharing (CORS), which lets web pages of chosen origins call the API."""

import re
from collections.abc import Iterable

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from cake_planner.errors import CakeError
from cake_runtime.api.generation.ignored import IGNORED_HEADER

ANY_ORIGIN = "*"

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_EXPOSED_HEADERS = f"Retry-After, X-Should-Retry, {IGNORED_HEADER}"
_PREFLIGHT_SECONDS = 600


def parse_origin(text: str) -> str:
    """Returns the origin as a browser writes it in the Origin header."""
    if text == ANY_ORIGIN:
        return text
    match = _ORIGIN.fullmatch(text.lower())
    if not match or int(match[3] or 0) > 65535:
        raise CakeError(
            f"--cors-origin {text!r} is not an origin; write it like https://chat.example.com or "
            "http://localhost:3000, without a path, and repeat the flag for each one, or give '*'"
        )
    scheme, host, port = match.groups()
    is_default = port is None or int(port) == _DEFAULT_PORTS.get(scheme)
    return f"{scheme}://{host}" if is_default else f"{scheme}://{host}:{int(port)}"


def allow_origins(app: web.Application, origins: Iterable[str]) -> None:
    """Cookies and a browser's stored login are never allowed, so a page must send the API key."""
    allowed = set(map(parse_origin, origins))
    if not allowed:
        return

    def granted(request: web.Request) -> str | None:
        if ANY_ORIGIN in allowed:
            return ANY_ORIGIN
        origin = request.headers.get(hdrs.ORIGIN, "")
        return origin if origin.lower() in allowed else None

    @web.middleware
    async def answer_preflights(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not _is_preflight(request):
            return await handler(request)
        if not granted(request):
            return web.Response(status=403, text="this origin is not in the server's --cors-origin")
        return web.Response(status=204, headers=_preflight_headers(request))

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        """Unlike a middleware, this runs before a stream sends its headers."""
        response.headers.add(hdrs.VARY, hdrs.ORIGIN)
        if origin := granted(request):
            response.headers[hdrs.ACCESS_CONTROL_ALLOW_ORIGIN] = origin
            response.headers[hdrs.ACCESS_CONTROL_EXPOSE_HEADERS] = _EXPOSED_HEADERS

    app.middlewares.insert(0, answer_preflights)  # A browser sends no key with a preflight.
    app.on_response_prepare.append(add_headers)


def _is_preflight(request: web.Request) -> bool:
    asks = hdrs.ORIGIN in request.headers and hdrs.ACCESS_CONTROL_REQUEST_METHOD in request.headers
    return request.method == hdrs.METH_OPTIONS and asks


def _preflight_headers(request: web.Request) -> dict[str, str]:
    # Each client library adds headers of its own, and `*` would not cover Authorization. So every
    # header that is asked for is allowed.
    asked = ",".join(request.headers.getall(hdrs.ACCESS_CONTROL_REQUEST_HEADERS, ()))
    return {
        hdrs.ACCESS_CONTROL_ALLOW_METHODS: "GET, HEAD, POST, DELETE",
        hdrs.ACCESS_CONTROL_ALLOW_HEADERS: asked if asked.isascii() else "",
        hdrs.ACCESS_CONTROL_MAX_AGE: str(_PREFLIGHT_SECONDS),
    }

"""Authentication: a key for the API, and HTTP basic auth for the web UI."""

import base64
import hashlib
import hmac
from collections.abc import Collection

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from cake_planner.errors import CakeError
from cake_runtime.api import page
from cake_runtime.api.errors import ApiError
from cake_runtime.api.key_file import ApiKeyFile

TOPOLOGY_PATH = "/api/v1/topology"

_KEYLESS_PATHS = {"/health", "/ready", "/status", "/metrics", *page.PATHS}
"""All other paths need the API key, so a new route is protected by default."""
_LOGIN_PATHS = {TOPOLOGY_PATH, *page.PATHS}
_PAGE_HEADER = "X-Cake-Page"
"""Marks the page's requests. A 401 would make its browser forget our login, or a proxy's."""


def check_login(login: str) -> None:
    user, _, password = login.partition(":")
    if not (user and password and login.isprintable()):
        raise CakeError("--ui-auth is not a line like USER:PASSWORD; give both parts, or unset it")


def auth_middleware(
    key: str | None,
    login: str | None,
    key_file: ApiKeyFile | None = None,
    exempt: Collection[str] = (),
) -> Middleware:
    """A path that both the key and the login protect accepts either.

    The `exempt` paths authenticate their callers themselves.
    """
    if login is not None:
        check_login(login)
    fixed_keys, keyless = [key] if key else [], _KEYLESS_PATHS.union(exempt)
    basic = login and base64.b64encode(login.encode()).decode()

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        accepted = {}
        if (key or key_file) and request.path not in keyless:
            accepted["bearer"] = [*fixed_keys, *(key_file.keys() if key_file else ())]
        if basic and request.path in _LOGIN_PATHS:
            accepted["basic"] = [basic]
        if accepted:
            given = _credentials(request)
            if not sum(is_among(secret, accepted.get(scheme, [])) for scheme, secret in given):
                if "basic" in accepted:
                    raise _login_refused(given)
                raise key_refused(request)
        return await handler(request)

    return authenticate


def keys_of(request: web.Request) -> list[str]:
    """The API keys that a request presents, without any that no server could have."""
    keys = (secret for scheme, secret in _credentials(request) if scheme == "bearer")
    return [key for key in dict.fromkeys(keys) if key.isprintable()]


def _credentials(request: web.Request) -> list[tuple[str, str]]:
    """Each scheme and secret. Anthropic's clients send the key in x-api-key, or in both headers."""
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    sent = [(scheme.lower(), token), ("bearer", request.headers.get("x-api-key", ""))]
    return [(scheme, secret.strip()) for scheme, secret in sent if secret.strip()]


def _login_refused(given: list[tuple[str, str]]) -> ApiError:
    problem = "wrong" if given else "missing"
    message = f"the login is {problem}; give the user and password of the server's --ui-auth"
    return ApiError(message, code="invalid_login", status=401)


def refusal_status(request: web.Request) -> int:
    return 403 if _PAGE_HEADER in request.headers else 401


def key_refused(request: web.Request) -> ApiError:
    problem = (
        "wrong" if any(scheme == "bearer" for scheme, _ in _credentials(request)) else "missing"
    )
    advice = "send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
    message = f"the API key is {problem}; {advice}"
    return ApiError(message, code="invalid_api_key", status=refusal_status(request))


def is_among(given: str, secrets: list[str]) -> bool:
    """Compares with every secret, so that the time does not tell which one matched."""
    digest = _digest(given)
    return sum(hmac.compare_digest(digest, _digest(secret)) for secret in secrets) > 0


def _digest(secret: str) -> bytes:
    """Comparing fixed-length digests does not leak the length of the secret."""
    return hashlib.sha256(secret.encode(errors="surrogateescape")).digest()

"""API errors, and the middleware that logs each one and returns it in its protocol's format."""

import itertools
import logging
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from cake_planner.errors import CakeError
from cake_runtime.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

# OpenAI's clients retry on 429 and 5xx, so only errors that may be transient get those statuses.
_BY_REASON = {
    "QueueFull": (429, "queue_full"),
    "NotReady": (503, "not_ready"),
    "GenerationFailed": (500, "generation_failed"),
    "RequestCrashedStage": (500, "request_crashed_stage"),
}
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_CHALLENGES = {"invalid_login": 'Basic realm="Cake", charset="UTF-8"'}
_POLLED_PATHS = {"/ready", "/favicon.ico"}
_LOG_PERIOD_SECONDS = 60.0


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def of(cls, error: CakeError) -> "ApiError":
        status, code = _BY_REASON.get(error.reason, (400, None))
        return cls(str(error), code=code, status=status)

    def body(self) -> dict[str, Any]:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error_type = _ERROR_TYPES.get(self.status, default_type)
        return {
            "error": {
                "message": str(self),
                "type": error_type,
                "param": self.param,
                "code": self.code,
            }
        }


class ContextOverflow(ApiError):
    """A prompt leaves no room for a reply. `tokens` is a lower bound if it is not `exact`."""

    def __init__(
        self, tokens: int, context: int, param: str | None = None, exact: bool = True
    ) -> None:
        # LiteLLM and other clients recognise an overflow by the first words.
        super().__init__(
            f"this model's maximum context length is {context} tokens, and the prompt takes "
            f"{'' if exact else 'at least '}{tokens} tokens. A context of {context} leaves no room "
            "for a reply; shorten the prompt, or raise --context (spec.context in a CakeCluster)",
            param,
            "context_length_exceeded",
        )
        self.tokens, self.context = tokens, context


class CannotResume(ApiError):
    def __init__(self, cause: str) -> None:
        message = f"the reply lost its master and cannot go on, because {cause}"
        super().__init__(f"{message}; send the request again", code="cannot_resume", status=409)


ErrorBody = Callable[[ApiError], dict[str, Any]]


def error_middleware(bodies: Mapping[str, ErrorBody]) -> Middleware:
    """A path gets the format of the first of `bodies` that it starts with, or else OpenAI's."""
    refusals, numbers = ThrottledLog(log, _LOG_PERIOD_SECONDS), itertools.count(1)

    @web.middleware
    async def errors(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except Exception as cause:
            error = _as_api_error(request, cause)
            headers = _headers(error, cause)
        if request.path not in _POLLED_PATHS:
            # The message may quote the request's text, so the log gets only the error's kind.
            kind = ", ".join(repr(name[:64]) for name in (error.code, error.param) if name)
            refusals.warning(
                f"refusal {next(numbers)}: {request.method[:16]} {request.path[:64]!r} from "
                f"{request.remote} got {error.status} ({kind or HTTPStatus(error.status).phrase})"
            )
        formats = (body for path, body in bodies.items() if request.path.startswith(path))
        body = next(formats, ApiError.body)(error)
        return web.json_response(body, status=error.status, headers=headers)

    return errors


def _as_api_error(request: web.Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case CakeError():
            return ApiError.of(error)
        case web.HTTPException():
            return ApiError(_explain(request, error), status=error.status)
        case web.RequestPayloadError():
            return ApiError("the body does not match its Content-Encoding or its length")
        case ConnectionError():
            return ApiError("the connection was lost")
    log.error("%s %r failed", request.method, request.path, exc_info=error)
    return ApiError("the server failed; its log has the details", status=500)


def _headers(error: ApiError, cause: Exception) -> dict[str, str]:
    headers = {}
    if isinstance(cause, web.HTTPException) and "Allow" in cause.headers:
        headers["Allow"] = cause.headers["Allow"]
    if error.status in (429, 503):
        headers["Retry-After"] = "2"
    if error.code in ("request_crashed_stage", "request_crashed_master"):
        headers["X-Should-Retry"] = "false"  # OpenAI's and Anthropic's clients obey this.
    if error.status == 401:
        headers["WWW-Authenticate"] = _CHALLENGES.get(error.code or "", "Bearer")
    return headers


def _explain(request: web.Request, error: web.HTTPException) -> str:
    match error:
        case web.HTTPNotFound():
            paths = sorted({resource.canonical for resource in request.app.router.resources()})
            return f"there is no such route; these exist: {', '.join(paths)}"
        case web.HTTPMethodNotAllowed():
            return f"this route takes {' or '.join(sorted(error.allowed_methods))}"
    return error.reason

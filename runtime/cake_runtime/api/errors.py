"""API errors, and the middleware that returns every error in OpenAI's JSON format."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from cake_planner.errors import CakeError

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


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        return await handler(request)
    except ApiError as error:
        api_error = error
    except CakeError as error:
        api_error = ApiError.of(error)
    except web.HTTPException as error:
        api_error = ApiError(_explain(request, error), status=error.status)
        headers = {name: error.headers[name] for name in ["Allow"] if name in error.headers}
    except web.RequestPayloadError:
        api_error = ApiError("the body does not match its Content-Encoding or its length")
    except ConnectionError:
        api_error = ApiError("the connection was lost")
    except Exception:
        log.exception("%s %r failed", request.method, request.path)
        api_error = ApiError("the server failed; its log has the details", status=500)
    if api_error.status in (429, 503):
        headers["Retry-After"] = "2"
    if api_error.code == "request_crashed_stage":
        headers["X-Should-Retry"] = "false"  # OpenAI's clients obey this.
    if api_error.status == 401:
        headers["WWW-Authenticate"] = _CHALLENGES.get(api_error.code or "", "Bearer")
    return web.json_response(api_error.body(), status=api_error.status, headers=headers)


def _explain(request: web.Request, error: web.HTTPException) -> str:
    match error:
        case web.HTTPNotFound():
            paths = sorted(resource.canonical for resource in request.app.router.resources())
            return f"there is no such route; these exist: {', '.join(paths)}"
        case web.HTTPMethodNotAllowed():
            return f"this route takes {' or '.join(sorted(error.allowed_methods))}"
    return error.reason

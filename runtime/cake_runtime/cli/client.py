"""A small client of the streaming chat API.

It is blocking, so that Ctrl-C can always interrupt it.
"""

from collections.abc import Generator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from cake_planner.errors import CakeError
from cake_planner.schema.master_status import Task
from cake_runtime.api.tasks import wrong_task
from cake_runtime.gateway.limits import WAIT_SECONDS

SILENCE_SECONDS = 60.0
"""The read timeout. A healthy master sends a keep-alive at least every twenty seconds."""
MAX_LINE_BYTES = 1 << 20

_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None


class DeltaChoice(msgspec.Struct):
    delta: Delta
    finish_reason: str | None = None


class Usage(msgspec.Struct):
    completion_tokens: int


class ErrorBody(msgspec.Struct):
    message: str
    code: Any = None


class ListedModel(msgspec.Struct):
    id: str
    parent: Any = None


class ModelList(msgspec.Struct):
    data: list[ListedModel] = []


class _Status(msgspec.Struct):
    model: str = ""
    task: Task = "generate"


class StreamEvent(msgspec.Struct):
    choices: list[DeltaChoice] = []
    usage: Usage | None = None
    error: ErrorBody | None = None


class ChatClient:
    def __init__(self, url: str, key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._connection_class = _CONNECTIONS[parts.scheme]
            self._address = parts.hostname or "", parts.port or self._connection_class.default_port
            if not parts.hostname or parts.username or parts.query or " " in url:
                raise ValueError
        except (KeyError, ValueError):
            raise CakeError("--server is not a URL like http://localhost:8080") from None
        self._url = url
        self._base = parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": b"application/json"}
        if key:
            self._headers["Authorization"] = f"Bearer {key}".encode()

    def check(self, model: str | None = None) -> None:
        """Raises unless the server is reachable, accepts the API key, and answers to this name.

        It also raises for a model that writes no text, and wakes none.
        """
        # A request that names no model gets the base of a single model's adapters.
        names = [each.id for each in self._models() if model or not each.parent]
        if len(names) > 1 and model not in names:  # They may all be names of a single model.
            list(self._lines("GET", f"/models/{quote(model or '-')}"))
        self._require_chat_model(model or "")

    def _require_chat_model(self, model: str) -> None:
        """Another kind of server has no such status."""
        status = _Status()
        with suppress(CakeError, msgspec.DecodeError, UnicodeError, RecursionError):
            body = b"".join(self._lines("GET", f"/status?model={quote(model)}", versioned=False))
            status = msgspec.json.decode(body, type=_Status)
        if status.task != "generate":
            raise CakeError(str(wrong_task(status.model, status.task, "generate")))

    def _models(self) -> list[ListedModel]:
        body = b"".join(self._lines("GET", "/models"))
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return msgspec.json.decode(body, type=ModelList).data
        return []

    def complete(self, request: dict[str, Any]) -> Generator[StreamEvent]:
        """Streams a reply.

        Closing the generator closes the connection, which cancels the request.
        """
        body = request | {"stream": True, "stream_options": {"include_usage": True}}
        with closing(self._lines("POST", "/chat/completions", msgspec.json.encode(body))) as lines:
            for line in lines:
                if line.rstrip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    event = self._event(line.removeprefix(b"data: "))
                    if event.error:
                        raise CakeError(event.error.message)
                    yield event
        raise CakeError(f"{self._url} closed the connection before the reply ended")

    def _lines(
        self, method: str, path: str, body: bytes | None = None, versioned: bool = True
    ) -> Generator[bytes]:
        try:
            with closing(
                self._connection_class(*self._address, timeout=SILENCE_SECONDS)
            ) as connection:
                connection.request(
                    method, self._base + "/v1" * versioned + path, body, self._headers
                )
                # A gateway sends nothing while the request waits for its model to start.
                socket = connection.sock
                socket.settimeout(SILENCE_SECONDS + WAIT_SECONDS * (method == "POST"))
                with connection.getresponse() as response:
                    socket.settimeout(SILENCE_SECONDS)
                    self._require_success(response, path)
                    yield from iter(lambda: response.readline(MAX_LINE_BYTES), b"")
        except (OSError, HTTPException, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise CakeError(
                f"no answer from {self._url} ({cause}); start one with `cake serve MODEL`, or "
                "name another with --server"
            ) from None

    def _require_success(self, response: HTTPResponse, path: str) -> None:
        if response.status == 401:
            raise CakeError(f"{self._url} needs a valid API key; set CAKE_API_KEY")
        if response.status != 200:
            message = f"{self._url} answered {response.status} {response.reason}"
            if response.headers.get_content_type() == "application/json":
                error = self._event(response.read(MAX_LINE_BYTES)).error
                message = error.message if error else message
                if error and error.code == "model_not_found" and path != "/models":
                    message = self._choice_advice()
            raise CakeError(message)

    def _choice_advice(self) -> str:
        if names := [each.id for each in self._models()]:
            return f"choose a model of {self._url} with --model: {', '.join(names)}"
        return f"{self._url} has no model yet; add one, or name another server with --server"

    def _event(self, data: bytes) -> StreamEvent:
        try:
            return msgspec.json.decode(data, type=StreamEvent)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise CakeError(f"{self._url} does not implement the chat API: {error}") from None

"""What each protocol provides: a translation of the request, and a writer of the response."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.logprobs import TokenBytes
from cake_runtime.api.generation.request import ChatRequest, CompletionRequest
from cake_runtime.api.generation.resume import Resume
from cake_runtime.api.generation.updates import ReplyState, ReplyUpdate, usage
from cake_runtime.api.sse import EVENT_STREAM


@dataclass(frozen=True)
class Generation:
    """A request that has been accepted, with one reply for each choice."""

    params: ChatRequest | CompletionRequest
    model: str
    replies: Sequence[ReplyState]
    token_bytes: TokenBytes | None = None
    """Set if the request asked for log-probabilities."""
    prompt_texts: Sequence[str] = ()
    """The prompts of a text completion."""
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))

    def usage(self) -> dict[str, Any]:
        return usage(self.replies, self.params.n)


class ResponseWriter(ABC):
    """Formats one response. It is given every update, whether or not the response is a stream."""

    content_type = EVENT_STREAM
    id: str

    def start(self) -> bytes:
        """The frames that open a stream, before any update."""
        return b""

    @abstractmethod
    def push(self, update: ReplyUpdate) -> bytes:
        """The stream's frames for an update."""

    @abstractmethod
    def finish(self) -> bytes:
        """The stream's last frames."""

    @abstractmethod
    def fail(self, error: ApiError) -> bytes:
        """The frames that end a stream early."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """Frames that add nothing to the reply."""

    @abstractmethod
    def whole(self) -> Json:
        """The response that is not streamed, after `finish`. Iterators in it become arrays."""


@dataclass(frozen=True)
class Translation:
    params: ChatRequest | CompletionRequest
    writer: Callable[[Generation], ResponseWriter]
    ignored: Sequence[str] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    """The protocol's names for fields of `params`. "" marks a hint that the client did not send."""
    resume: Resume = field(default_factory=Resume)


Translate = Callable[[Json], Translation]
"""Reads a request's body. It runs on a thread."""

"""The relay protocol's paths and messages.

A request is JSON. Its response is a stream of MessagePack frames, each after its length: `Opened`,
then any number of `Delta`, and `Failed` if the replies end early. An empty frame is a keep-alive.

A gateway and a master may be of different releases, so add only optional fields.
"""

import struct
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, Generic, TypeVar

import msgspec

from cake_runtime.api.errors import ApiError, ContextOverflow
from cake_runtime.api.generation.defaults import RequestDefaults
from cake_runtime.api.generation.request import ChatRequest, CompletionRequest
from cake_runtime.api.generation.resume import Fingerprint, Resume
from cake_runtime.api.text.parsers.parts import OutputPart

PREFIX = "/relay/v1/"
PATHS = {ChatRequest: f"{PREFIX}chat", CompletionRequest: f"{PREFIX}completion"}
ISOLATION_PATH = f"{PREFIX}isolation"
MAX_ISOLATION_SECONDS = 100
"""The longest wait for a turn there. A gateway gives up on a silent response after 120 s."""
CONTENT_TYPE = "application/x-cake-relay"

_LENGTH = struct.Struct("!I")
_MAX_FRAME_BYTES = 1 << 28
"""Text, such as a web page, reads as a longer frame."""
KEEP_ALIVE = _LENGTH.pack(0)
_P = TypeVar("_P")


class RelayRequest(msgspec.Struct, Generic[_P]):
    """The fields of a `Translation`, which the gateway has made."""

    params: _P
    resume: Resume = msgspec.field(default_factory=Resume)
    ignored: list[str] = []
    names: dict[str, str] = {}


class Opened(msgspec.Struct, tag=0, array_like=True):
    model: str
    fingerprint: Fingerprint
    prompt_tokens: list[int]
    """The length of each unfinished choice's prompt."""
    prompt_texts: list[str]
    has_scores: bool
    defaults: RequestDefaults | None = None


class Delta(msgspec.Struct, tag=1, array_like=True):
    """A `ReplyUpdate`, and its reply's counts."""

    choice: int
    parts: list[OutputPart]
    scores: list[tuple[int, float, bytes]]
    """Each token with its log-probability and its packed alternatives."""
    finish_reason: str | None
    new_tokens: list[int] | None
    """None if the reply could not be resumed after this update."""
    token_bytes: dict[int, bytes]
    """The bytes of the tokens in `scores` that this stream has not named before."""
    reply_tokens: int
    reasoning_tokens: int
    cached_tokens: int
    stop_string: str | None


class Failure(msgspec.Struct):
    """An `ApiError`. It is also the JSON body of a refusal."""

    message: str
    param: str | None = None
    code: str | None = None
    status: int = 400
    overflow: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        if HTTPStatus(self.status) < HTTPStatus.BAD_REQUEST:
            raise ValueError("a failure needs an error's status")

    @classmethod
    def of(cls, error: ApiError) -> "Failure":
        overflow = (error.tokens, error.context) if isinstance(error, ContextOverflow) else None
        return cls(str(error), error.param, error.code, error.status, overflow)

    def error(self) -> ApiError:
        if not self.overflow:
            return ApiError(self.message, self.param, self.code, self.status)
        error = ContextOverflow(*self.overflow, self.param)
        error.args = (self.message,)
        return error


class Failed(msgspec.Struct, tag=2, array_like=True):
    failure: Failure
    draining: bool
    """Whether the master is shutting down, so that another may well succeed."""


Frame = Opened | Delta | Failed
_ENCODER, _DECODER = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Frame)


def error_body(error: ApiError) -> dict[str, Any]:
    return msgspec.structs.asdict(Failure.of(error))


ERROR_BODIES = {PREFIX: error_body}


def encode(frame: Frame) -> bytes:
    data = _ENCODER.encode(frame)
    return _LENGTH.pack(len(data)) + data


def take_frames(buffer: bytearray) -> Iterator[Frame]:
    """Removes the whole frames from the start of the buffer."""
    while len(buffer) >= _LENGTH.size:
        end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
        if len(buffer) < end:
            if end > _MAX_FRAME_BYTES:
                raise msgspec.DecodeError("the frame is too long")
            return
        data = buffer[_LENGTH.size : end]
        del buffer[:end]
        if data:
            yield _DECODER.decode(data)

"""The schemas and validation of OpenAI requests.

Unsupported parameters are rejected, not ignored.
"""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from cake_runtime.api.bodies import parse_object
from cake_runtime.api.errors import ApiError
from cake_runtime.batch import MAX_TOP_LOGPROBS

MAX_MESSAGES = 4096
MAX_CHOICES = 16
MAX_TOOLS = 128
MAX_BIASES = 1024

_Count = Annotated[int, Meta(ge=1)]
_Probability = Annotated[float, Meta(ge=0, le=1)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Top = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
_TokenId = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")]
_Biases = dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]]

_WITHOUT_EFFECT = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
"""These parameters are accepted because they do not affect the reply."""
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "suffix": [""],
    "modalities": [["text"]],
    "service_tier": ["auto", "default"],
    "store": [False],
}
"""Unsupported parameters that many clients send anyway, with the no-op values that are accepted."""


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class CalledFunction(msgspec.Struct):
    name: _Name
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: CalledFunction
    type: Literal["function"] = "function"


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None
    prefix: Any = None

    def __post_init__(self) -> None:
        if self.function_call or self.audio or self.prefix:
            raise ValueError("a message takes no function_call, audio or prefix here")
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and takes no tool_calls")
        if self.role == "tool" and not self.tool_call_id:
            raise ValueError("a tool message needs a tool_call_id")


class Function(msgspec.Struct):
    name: _Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(msgspec.Struct, tag="function"):
    function: Function


class ToolList(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Meta(min_length=1, max_length=MAX_TOOLS)]


class AllowedTools(msgspec.Struct, tag="allowed_tools"):
    allowed_tools: ToolList


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any]


class ResponseFormat(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")

    @property
    def schema(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.schema
        return {"type": "object"} if self.type == "json_object" else None


class StreamOptions(msgspec.Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """As in vLLM, every chunk carries the usage so far. The web UI computes tokens/s from it."""
    include_obfuscation: bool | None = None

    def __post_init__(self) -> None:
        if self.include_obfuscation:
            raise ValueError("this server does not honour include_obfuscation; leave it out")


class CommonParameters(msgspec.Struct, kw_only=True):
    """The parameters that chat and text completions share."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Probability | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=4)] = []
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[_Biases, Meta(max_length=MAX_BIASES)] = {}
    response_format: ResponseFormat | None = None

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def schema(self) -> dict[str, Any] | None:
        return self.response_format.schema if self.response_format else None


class ChatRequest(CommonParameters, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: _Top = 0
    tools: Annotated[list[Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    think: bool | None = None
    """Whether the model should reason. Like `reasoning_effort`, it is a hint."""
    continue_final_message: bool = False
    """Whether the reply goes on from the last message, which is then the assistant's."""

    def __post_init__(self) -> None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs: true", "top_logprobs")


class CompletionRequest(CommonParameters, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: _Top | None = None
    echo: bool = False

    def __post_init__(self) -> None:
        if self.echo and self.logprobs is not None:
            message = "this server gives no logprobs for a prompt; leave out echo or logprobs"
            raise ApiError(message, "echo", "unsupported_parameter")
        if len(self.prompts) * self.n > MAX_CHOICES:
            raise ApiError(f"prompts times n is over the limit of {MAX_CHOICES}", "prompt")

    @property
    def prompts(self) -> list[str | list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        tokens = [item for item in self.prompt if isinstance(item, int)]
        several = [item for item in self.prompt if not isinstance(item, int)]
        if tokens and several:
            raise ApiError("the prompt is a list of tokens or of prompts, not of both", "prompt")
        return several or [tokens]


_P = TypeVar("_P", bound=CommonParameters)


def parse_chat(body: bytes | bytearray) -> ChatRequest:
    return _parse(body, ChatRequest)


def parse_completion(body: bytes | bytearray) -> CompletionRequest:
    return _parse(body, CompletionRequest)


def _parse(body: bytes | bytearray, request_type: type[_P]) -> _P:
    given = {name: value for name, value in parse_object(body).items() if value is not None}
    for name in sorted(given.keys() - {*request_type.__struct_fields__, *_WITHOUT_EFFECT}):
        if given[name] not in _NEUTRAL.get(name, []):
            raise ApiError(
                f"this server does not honour {name[:64]!r}; leave it out. It takes "
                f"{', '.join(request_type.__struct_fields__)}",
                name[:64],
                "unsupported_parameter",
            )
    try:
        return msgspec.convert(given, request_type)
    except msgspec.ValidationError as error:
        field = re.search(r"(?:`\$\.|required field `)([^`]+)`$", str(error))
        raise ApiError(str(error).replace("`$.", "`")[-300:], field and field[1]) from None

"""The internal request, into which every protocol is translated.

It has the shape of OpenAI's chat and text completions, because chat templates take that shape too.
"""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from cake_runtime.api.errors import ApiError
from cake_runtime.batch import MAX_TOP_LOGPROBS

MAX_MESSAGES = 4096
MAX_CHOICES = 128
MAX_TOOLS = 1024
MAX_STOPS = 64
MAX_BIASES = 1024
NO_LIMIT = 2**31 - 1
"""A `max_tokens` that lets a reply run to the end of the context, whatever the default is."""

_Count = Annotated[int, Meta(ge=1)]
_Length = Annotated[int, Meta(ge=0, lt=2**31)]
_Probability = Annotated[float, Meta(ge=0, le=1)]
_Stop = Annotated[str, Meta(max_length=256)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Top = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
_Name = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,128}\Z")]
_TokenId = Annotated[str, Meta(pattern=r"^[0-9]{1,9}\Z")]
_Biases = dict[_TokenId, Annotated[float, Meta(ge=-100, le=100)]]


class SentImage(msgspec.Struct):
    url: str
    kind: str
    """The protocol's name for such a part. Like `param`, it is for errors."""
    param: str


class MessagePart(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "image"]
    text: str
    image: SentImage | None = None


TextPart = MessagePart
"""Its name in release 0.1.0."""


class CalledFunction(msgspec.Struct):
    """What a model wrote in an earlier turn, so neither field need be valid."""

    name: str
    arguments: str


class ToolCall(msgspec.Struct):
    id: str
    function: CalledFunction
    type: Literal["function"] = "function"


class ChatMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[MessagePart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None
    prefix: Any = None

    def __post_init__(self) -> None:
        if self.audio:
            raise ValueError("this model reads only text, so leave out the audio")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError(f"a {self.role} message takes no tool_calls")

    @property
    def images(self) -> list[SentImage]:
        parts = self.content if isinstance(self.content, list) else ()
        return [part.image for part in parts if part.image]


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


class ResponseFormat(msgspec.Struct):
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


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """As in vLLM, every chunk carries the usage so far. The web UI computes tokens/s from it."""
    include_obfuscation: bool | None = None


class SamplingParameters(msgspec.Struct, kw_only=True):
    """The parameters that have the same name in every protocol, or that none has a name for."""

    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: _Probability | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[_Length], Meta(max_length=MAX_STOPS)] = []
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    repeat_last_n: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    """How many of the latest tokens the repetition penalty covers. -1 means all."""
    ignore_eos: bool = False
    min_tokens: _Length = 0

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    def sampling_fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SamplingParameters.__struct_fields__}


class CommonParameters(SamplingParameters, kw_only=True):
    """The parameters that chat and text completions share."""

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    logit_bias: Annotated[_Biases, Meta(max_length=MAX_BIASES)] = {}
    response_format: ResponseFormat | None = None

    @property
    def token_limit(self) -> int:
        limits = (self.max_tokens, self.max_completion_tokens, NO_LIMIT)
        return min(limit for limit in limits if limit is not None)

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

    @property
    def images(self) -> list[SentImage]:
        return [image for message in self.messages for image in message.images]


class CompletionRequest(CommonParameters, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)]
    logprobs: _Top | None = None
    echo: bool = False
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    """With 0, the response holds only the prompt's `echo`."""
    suffix: str = ""
    """The text after the reply, which then fills in the middle."""

    def __post_init__(self) -> None:
        if self.suffix and (self.echo or not all(isinstance(p, str) for p in self.prompts)):
            raise ApiError("suffix needs a prompt that is text, and no echo", "suffix")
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

"""Server-wide defaults, set by flags, for the parameters that a request omits."""

from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from cake_planner.errors import CakeError
from cake_runtime.api.generation.request import ChatMessage, ChatRequest, CommonParameters

_RANGES: dict[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (0, 2**31 - 1),
    "repeat_penalty": (0.01, 100),
    "repeat_last_n": (0, 2**31 - 1),
    "seed": (0, 2**64 - 1),
    "sample_len": (1, 2**31 - 1),
}
_P = TypeVar("_P", bound=CommonParameters)


@dataclass(frozen=True)
class RequestDefaults:
    """The fields are named after the flags. None defers to the model's generation config."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    """The repetition penalty covers this many of the latest tokens. None means all of them."""
    seed: int | None = None
    sample_len: int | None = None
    """The maximum number of tokens in a reply."""
    system_prompt: str | None = None
    """Added to chats that have no system message."""

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                flag = f"--{name.replace('_', '-')}"
                raise CakeError(f"{flag} is {value}; give a value from {low} to {high}")
        try:
            (self.system_prompt or "").encode()
        except UnicodeEncodeError:
            raise CakeError("--system-prompt is not UTF-8; convert it to UTF-8") from None

    @property
    def parameters(self) -> dict[str, Any]:
        """The defaults that are also request parameters, under their API names."""
        named = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k,
            "repetition_penalty": self.repeat_penalty,
            "seed": self.seed,
            "max_tokens": self.sample_len,
        }
        return {name: value for name, value in named.items() if value is not None}

    def fill(self, params: _P) -> _P:
        """Returns the request with these defaults in place of the parameters that it omits."""
        missing = {name: v for name, v in self.parameters.items() if getattr(params, name) is None}
        if params.repeat_last_n is None:
            missing["repeat_last_n"] = self.repeat_last_n
        if params.max_completion_tokens:
            missing.pop("max_tokens", None)
        if (
            self.system_prompt
            and isinstance(params, ChatRequest)
            and not any(message.role in ("system", "developer") for message in params.messages)
        ):
            missing["messages"] = [ChatMessage("system", self.system_prompt), *params.messages]
        return msgspec.structs.replace(params, **missing)

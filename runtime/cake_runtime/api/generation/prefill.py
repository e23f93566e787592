"""A prefilled assistant turn, from which the reply goes on."""

from cake_runtime.api.errors import ApiError
from cake_runtime.api.text.dialects import ReasoningFormat
from cake_runtime.api.text.tools import Message


def with_prefill(
    messages: list[Message], thinking: ReasoningFormat | None
) -> tuple[list[Message], bool]:
    """The messages to render, and whether the last one has anything to go on from."""
    *earlier, last = messages
    if last["role"] != "assistant" or "tool_calls" in last:
        raise ApiError(
            "to go on from the last message, it must be the assistant's and have no tool calls",
            "messages",
        )
    if last["content"]:
        return messages, True
    if thinking and (reasoning := last.get("reasoning_content")):
        gap = "\n" if thinking.opener[-1].isalpha() else ""  # Gemma's opener ends with a word.
        text = f"{thinking.opener}{gap}{reasoning}"
        return [*earlier, {"role": "assistant", "content": text}], True
    return earlier or [{"role": "user", "content": ""}], False

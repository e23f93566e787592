"""Reads what all protocols spell nearly alike: content, tool calls and schemas. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.request import TextPart


class ContentPart(msgspec.Struct, kw_only=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None

    def as_text(self) -> str | None:
        """None for a part that is not text, such as an image."""
        return self.refusal if self.text is None else self.text


Content = str | Sequence[ContentPart] | None


class SentFunction(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class SentCall(msgspec.Struct):
    """A tool call in a client's history."""

    function: SentFunction
    id: str | None = None

    def as_tool_call(self) -> Json:
        return tool_call(self.id, self.function.name, self.function.arguments)


def tool_call(call_id: str | None, name: str, arguments: Any) -> Json:
    text = arguments if isinstance(arguments, str) else json_text(arguments or {})
    return {"id": call_id or "", "function": {"name": name, "arguments": text}}


def schema_format(schema: Any) -> Json:
    """The `response_format` that asks for a JSON schema."""
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def text_parts(content: Content, param: str) -> str | list[TextPart]:
    """Refuses other parts, because the answer to a question about an unseen image is wrong."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = []
    for part in content:
        if (text := part.as_text()) is None:
            raise text_only(f"the {part.type[:32]!r} part", param)
        parts.append(TextPart("text", text))
    return parts


def result_text(content: Content, param: str, ignored: list[str]) -> str:
    """A tool's result stays in an agent's history, so refusing its image would end the session."""
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if (text := part.as_text()) is None:
            ignored.append(f"{param}.{part.type}")
            text = f"[The tool's {part.type[:32]} is left out, as this model reads only text.]"
        texts.append(text)
    return "\n".join(texts)


def text_only(what: str, param: str) -> ApiError:
    return ApiError(f"this model reads only text; leave out {what}", param, "unsupported_content")


def json_text(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()

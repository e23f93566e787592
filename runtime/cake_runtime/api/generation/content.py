"""Reads what all protocols spell nearly alike: content, tool calls and schemas. No I/O."""

from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json
from cake_runtime.api.generation.request import ChatRequest, MessagePart, SentImage


class _ImageUrl(msgspec.Struct):
    url: str = ""


class ContentPart(msgspec.Struct, kw_only=True):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: str | _ImageUrl | None = None

    def as_image(self) -> str | None:
        """The URL of a part that is an image. It is empty for one that names an uploaded file."""
        if self.type not in ("image_url", "input_image"):
            return None
        url = self.image_url
        return url.url if isinstance(url, _ImageUrl) else url or ""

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


def message_parts(content: Content, param: str) -> str | list[MessagePart]:
    """Refuses other parts, because the answer to a question about an unseen file is wrong."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = []
    for part in content:
        if not (read := _read(part, param)):
            message = (
                f"this server reads only text and images; leave out the {part.type[:32]!r} part"
            )
            raise ApiError(message, param, "unsupported_content")
        parts += read
    return parts


def texts_of(content: Content, param: str) -> list[str]:
    parts = message_parts(content, param)
    if isinstance(parts, str):
        return [parts]
    if any(part.image for part in parts):
        raise misplaced_image(param)
    return [part.text for part in parts]


def result_content(content: Content, param: str, ignored: list[str]) -> str | list[MessagePart]:
    """A tool's result stays in an agent's history, so refusing a part would end the session."""
    if content is None or isinstance(content, str):
        return content or ""
    parts = []
    for part in content:
        parts += _read(part, param) or [MessagePart("text", _note(part.type, param, ignored))]
    return parts if any(part.image for part in parts) else "\n".join(part.text for part in parts)


def result_text(content: Content, param: str, ignored: list[str]) -> str:
    return _as_text(result_content(content, param, ignored), ignored)


def without_images(chat: ChatRequest, ignored: list[str], cause: str = "") -> ChatRequest:
    """The request, for a server that reads only text. `cause` is why, if the model could see."""
    messages = []
    for message in chat.messages:
        if images := message.images:
            if message.role != "tool":
                error = f"this model reads only text; leave out the {images[0].kind[:32]!r} part"
                error = f"images are not served, because {cause}" if cause else error
                raise ApiError(error, images[0].param, "unsupported_content")
            message = replace(message, content=_as_text(message.content or "", ignored))
        messages.append(message)
    return replace(chat, messages=messages)


def image_part(url: str, kind: str, param: str) -> MessagePart:
    return MessagePart("image", "", SentImage(url, kind, param))


def data_url(base64: str) -> str:
    return base64 if base64.startswith("data:") else f"data:;base64,{base64}"


def misplaced_image(param: str) -> ApiError:
    message = "only a user's message or a tool's result may hold an image; move it to one"
    return ApiError(message, param, "unsupported_content")


def _read(part: ContentPart, param: str) -> list[MessagePart]:
    if (url := part.as_image()) is not None:
        return [image_part(url, part.type, param)]
    return [] if (text := part.as_text()) is None else [MessagePart("text", text)]


def _as_text(parts: str | list[MessagePart], ignored: list[str]) -> str:
    if isinstance(parts, str):
        return parts
    return "\n".join(_note(i.kind, i.param, ignored) if (i := p.image) else p.text for p in parts)


def _note(kind: str, param: str, ignored: list[str]) -> str:
    ignored.append(f"{param}.{kind}")
    return f"[The tool's {kind[:32]} is left out, as this model reads only text.]"


def json_text(value: Any) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()

"""Prompts and replies as OpenTelemetry GenAI span attributes, for the `text` span group."""

import json
from collections.abc import Callable, Mapping, Sequence

from cake_runtime.api.generation.reply import Reply
from cake_runtime.api.generation.request import ChatMessage, ChatRequest, CommonParameters

Decode = Callable[[list[int]], str]

MAX_CHARACTERS = 16_384
"""The limit for input and for output.

A collector rejects an oversized export with all its spans.
"""
MAX_MESSAGES = 64


def transcript(
    params: CommonParameters, replies: Sequence[Reply], decode: Decode
) -> dict[str, str]:
    if isinstance(params, ChatRequest):
        inputs = [({"role": message.role}, _text(message)) for message in params.messages]
    else:
        prompts = (reply.request.tokens[: reply.prompt_tokens] for reply in replies[:: params.n])
        inputs = [({"role": "user"}, decode(prompt)) for prompt in prompts]
    outputs = [
        (
            {"role": "assistant", "finish_reason": reply.finish or "error"},
            decode(reply.request.tokens[reply.prompt_tokens :][: reply.reply_tokens]),
        )
        for reply in replies
    ]
    return {"gen_ai.input.messages": _latest(inputs), "gen_ai.output.messages": _latest(outputs)}


def _text(message: ChatMessage) -> str:
    content = message.content or ""
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _latest(messages: Sequence[tuple[Mapping[str, object], str]]) -> str:
    """Encodes the messages as JSON, dropping the oldest text that exceeds the limits."""
    kept, remaining = [], MAX_CHARACTERS
    for fields, text in reversed(messages[-MAX_MESSAGES:]):
        kept.append({**fields, "parts": [{"type": "text", "content": text[-remaining:]}]})
        if (remaining := remaining - len(text)) <= 0:
            break
    return json.dumps(kept[::-1])

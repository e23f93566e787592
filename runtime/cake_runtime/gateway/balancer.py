"""Chooses a replica: the one that has a conversation's prefix cached, unless it is much busier.

Pure. The gateway has no tokenizer, so it knows a conversation by how it begins.
"""

import hashlib
from collections.abc import Mapping

import msgspec

from cake_runtime.api.generation.request import ChatRequest, CompletionRequest, TextPart

_PROMPT_START = 128
"""How many characters or tokens of a text completion's prompt name its conversation."""
_SLACK = 4


def conversation_key(params: ChatRequest | CompletionRequest) -> str:
    """Equal for all the turns of a conversation. A shared system prompt is not enough for that."""
    start: object
    if isinstance(params, ChatRequest):
        roles = [message.role for message in params.messages]
        first = params.messages[: roles.index("user") + 1 if "user" in roles else 1]
        start = [_text(message.content) for message in first]
    else:
        start = params.prompts[0][:_PROMPT_START]
    return hashlib.sha256(msgspec.json.encode(start)).hexdigest()[:32]


def ranked(urls: Mapping[str, object], key: str) -> list[str]:
    """Rendezvous hashing, on which all of a gateway's replicas agree without a word."""
    return sorted(urls, key=lambda url: hashlib.sha256(f"{key}{url}".encode()).digest())


def choose(loads: Mapping[str, int], key: str, last: str = "") -> str:
    """`last` served the conversation before. Any other has nothing cached that is worth a wait."""
    least = min(loads.values())
    if last in loads and loads[last] <= 2 * least + _SLACK:
        return last
    return next(url for url in ranked(loads, key) if loads[url] <= least + 1)


def _text(content: str | list[TextPart] | None) -> str:
    """Some clients send a message in parts while it is the last, and as a string later."""
    return content if isinstance(content, str) else "".join(part.text for part in content or ())

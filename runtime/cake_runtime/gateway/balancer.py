"""Chooses a replica: one that has a request's prefix cached, unless it is much busier.

Pure. The gateway has no tokenizer, so it knows a prompt by hashes of how it begins.
"""

import hashlib
import zlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from cake_runtime.api.generation.request import ChatRequest, CompletionRequest, MessagePart

MAX_SLACK = 4
_SHORTEST_PREFIX_BYTES = 128
_BYTES_PER_SLACK = 256


class Prefix(NamedTuple):
    key: str
    slack: int
    """How much busier a replica that has it may be. A short prefix is not worth a wait."""


def prefixes(model: str, params: ChatRequest | CompletionRequest) -> list[Prefix]:
    """The whole opening, which all turns of a chat share, and then ever shorter parts of it."""
    opening, digest = _opening(params), hashlib.sha256(model.encode())
    found, start, end = [], 0, _SHORTEST_PREFIX_BYTES
    while end <= len(opening):
        digest.update(opening[start:end])
        found.append(Prefix(digest.hexdigest()[:32], min(end // _BYTES_PER_SLACK, MAX_SLACK)))
        start, end = end, 2 * end
    digest.update(opening[start:] + b"\xff")  # No UTF-8 has this byte, so the key is no part's.
    return [Prefix(digest.hexdigest()[:32], MAX_SLACK), *reversed(found)]


def choose(loads: Mapping[str, int], key: str, cached: Collection[str], slack: int) -> str:
    """The least busy of the `cached` replicas, or else one of the least busy of all."""
    least = min(loads.values())
    if near := [url for url in cached if url in loads and loads[url] <= 2 * least + slack]:
        return min(near, key=loads.__getitem__)
    # Rendezvous hashing, so that a gateway's replicas agree even before they hear of each other.
    idle = (url for url, load in loads.items() if load <= least + 1)
    return min(idle, key=lambda url: hashlib.sha256(f"{key}{url}".encode()).digest())


def _opening(params: ChatRequest | CompletionRequest) -> bytes:
    """A text completion's prompt, or a chat's tools and its messages up to the user's first."""
    if isinstance(params, CompletionRequest):
        return msgspec.json.encode(params.prompts[0])
    roles = [message.role for message in params.messages]
    first = params.messages[: roles.index("user") + 1 if "user" in roles else 1]
    texts = [_text(message.content) for message in first]
    images = [zlib.crc32(image.url.encode()) for message in first for image in message.images]
    return msgspec.json.encode([params.tools, *texts, *images])


def _text(content: str | list[MessagePart] | None) -> str:
    """Some clients send a message in parts while it is the last, and as a string later."""
    return content if isinstance(content, str) else "".join(part.text for part in content or ())

"""The `context` of /api/generate: a list of integers that a client sends back unread.

Ollama puts tokens there, and pastes their text before the next prompt. This one holds the turns, so
that the chat template renders them, and the server keeps no state.
"""

import json
import struct
from collections.abc import Sequence

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json

_WORD = struct.Struct("<i")


def pack_context(messages: Sequence[Json]) -> list[int]:
    # ASCII keeps every integer positive and within 32 bits, as typed clients need.
    data = json.dumps([[message["role"], message["content"]] for message in messages]).encode()
    return [word for (word,) in _WORD.iter_unpack(data + b" " * (-len(data) % _WORD.size))]


def unpack_context(context: Sequence[int]) -> list[Json]:
    try:
        data = b"".join(map(_WORD.pack, context))
        turns = msgspec.json.decode(data or b"[]", type=list[tuple[str, str]])
    except (struct.error, msgspec.DecodeError, UnicodeDecodeError):
        message = "the context is not from this server; leave it out, or use /api/chat"
        raise ApiError(message, "context") from None
    return [{"role": role, "content": content} for role, content in turns]

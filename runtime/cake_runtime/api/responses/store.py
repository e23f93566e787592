"""Keeps recent responses in memory, for `previous_response_id` and `item_reference`."""

import threading
from collections.abc import Sequence
from typing import Any

import msgspec
from cachetools import LRUCache

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json

MAX_STORED_BYTES = 128 << 20
_ENTRY_BYTES = 512
"""The memory of an entry's key and bookkeeping."""


class ResponseStore:
    """Requests are read on threads, so it has a lock. What was used least recently goes first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[tuple[str, str], bytes] = LRUCache(
            MAX_STORED_BYTES, getsizeof=lambda data: len(data) + _ENTRY_BYTES
        )

    def put(self, response: Json, inputs: Sequence[Any]) -> None:
        """Each response has its own copy of the whole conversation, so it outlives earlier ones."""
        values = {
            **{("item", item["id"]): item for item in response["output"]},
            ("conversation", response["id"]): [*inputs, *response["output"]],
            ("response", response["id"]): response,
        }
        encoded = {key: msgspec.json.encode(value) for key, value in values.items()}
        with self._lock:
            for key, data in encoded.items():
                if self._entries.getsizeof(data) <= self._entries.maxsize:
                    self._entries[key] = data

    def response(self, response_id: str) -> bytes:
        return self._get("response", response_id, "response_id", 404)

    def conversation(self, response_id: str) -> bytes:
        """The items up to the end of the response."""
        return self._get("conversation", response_id, "previous_response_id", 400)

    def item(self, item_id: str) -> bytes:
        return self._get("item", item_id, "input", 400)

    def delete(self, response_id: str) -> None:
        output = msgspec.json.decode(self.response(response_id))["output"]
        keys = [("response", response_id), ("conversation", response_id)]
        with self._lock:
            for key in [*keys, *(("item", item["id"]) for item in output)]:
                self._entries.pop(key, None)

    def _get(self, kind: str, key: str, param: str, status: int) -> bytes:
        with self._lock:
            if data := self._entries.get((kind, key)):
                return data
        raise _missing("item" if kind == "item" else "response", param, status)


def _missing(kind: str, param: str, status: int) -> ApiError:
    return ApiError(
        f"the {kind} is not stored: it had store: false, newer ones took its place, or the server "
        "restarted; send the whole conversation in `input`",
        param,
        "previous_response_not_found" if param == "previous_response_id" else "not_found",
        status,
    )

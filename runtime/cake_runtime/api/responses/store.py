"""Keeps recent responses in memory, for `previous_response_id` and `item_reference`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import msgspec

from cake_runtime.api.errors import ApiError
from cake_runtime.api.generation.leniency import Json


def key_of(kind: str, stored_id: str) -> str:
    return f"{kind}/{stored_id}"


class Cache(Protocol):
    def read(self, key: str) -> bytes | None: ...

    def write(self, entries: Mapping[str, bytes]) -> None: ...


class ResponseStore:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def put(self, response: Json, inputs: Sequence[Any]) -> None:
        """Each response has its own copy of the whole conversation, so it outlives earlier ones."""
        values = {
            **{key_of("item", item["id"]): item for item in response["output"]},
            key_of("conversation", response["id"]): [*inputs, *response["output"]],
            key_of("response", response["id"]): response,
        }
        self._cache.write({key: msgspec.json.encode(value) for key, value in values.items()})

    def response(self, response_id: str) -> bytes:
        return self._get("response", response_id, "response_id", 404)

    def conversation(self, response_id: str) -> bytes:
        """The items up to the end of the response."""
        return self._get("conversation", response_id, "previous_response_id", 400)

    def item(self, item_id: str) -> bytes:
        return self._get("item", item_id, "input", 400)

    def keys_of(self, response_id: str) -> list[str]:
        output = msgspec.json.decode(self.response(response_id))["output"]
        keys = [key_of("response", response_id), key_of("conversation", response_id)]
        return [*keys, *(key_of("item", item["id"]) for item in output)]

    def _get(self, kind: str, stored_id: str, param: str, status: int) -> bytes:
        if data := self._cache.read(key_of(kind, stored_id)):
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

"""One client's view of the responses that a gateway's replicas have stored."""

from collections.abc import Iterable, Mapping, Sequence

from cake_runtime.gateway.peers import SharedCache

_MAX_KEY_CHARACTERS = 128
"""Longer than the key of any id that a gateway makes."""


class ScopedCache:
    """A response of a model with its own API key is kept for the clients that send the same key."""

    def __init__(self, cache: SharedCache, client_scope: str, model_scope: str = "") -> None:
        self._shared, self._scope = cache, model_scope
        self._readable = dict.fromkeys([client_scope, ""])

    async def fetch(self, keys: Sequence[str]) -> int:
        """Asks the peers for those that are not here. Returns the size of all that were found."""
        missing = (key for key in keys if len(key) <= _MAX_KEY_CHARACTERS and not self.read(key))
        await self._shared.fetch(self._scoped(missing))
        return sum(len(self.read(key) or b"") for key in keys)

    async def remove(self, keys: Iterable[str]) -> None:
        await self._shared.remove_everywhere(self._scoped(keys))

    def read(self, key: str) -> bytes | None:
        return next(filter(None, map(self._shared.read, self._scoped([key]))), None)

    def write(self, entries: Mapping[str, bytes]) -> None:
        self._shared.share({f"{self._scope}/{key}": data for key, data in entries.items()})

    def _scoped(self, keys: Iterable[str]) -> list[str]:
        return [f"{scope}/{key}" for key in keys for scope in self._readable]

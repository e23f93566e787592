"""Decides whether a client may use a model whose masters need an API key, and which key they get.

A gateway with a key of its own has already checked its client, and presents the masters' key. One
without checks the client's key against the masters' keys if it has them, and passes it on.
"""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.auth import is_among, key_refused, keys_of
from cake_runtime.api.errors import ApiError
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.gateway.registry import Model

_MAX_TRIED_KEYS = 8


@dataclass(frozen=True)
class Grant:
    model: Model
    keys: Sequence[str] = ()
    """The keys to try on a master. While one is being replaced, a master may know only some."""
    verified: bool = True
    """Whether the client is known to be entitled. Only then does it count as demand."""
    scope: str = ""
    """Whose stored responses the reply joins. "" is everyone's who gets past the gateway."""


class Access:
    def __init__(self, has_own_key: bool, backend_key: str | None) -> None:
        self.has_own_key = has_own_key
        self._backend_keys = [backend_key] if backend_key else []
        self._files: dict[str, ApiKeyFile] = {}

    def grant(self, http: web.Request, candidates: Sequence[Model]) -> Grant:
        """Access to the first of the models that lets this client in."""
        grants = [grant for model in candidates if (grant := self._grant(http, model))]
        if not grants:
            raise key_refused(http)
        grant = max(grants, key=lambda grant: grant.verified)
        if grant.model.entry.asleep and not (grant.verified or grant.model.ready):
            raise ApiError(
                f"{grant.model.name} is asleep, and the gateway cannot check its API key; give the "
                "cluster's key in api.keySecretRef, or give the gateway a key",
                code="cannot_wake",
                status=403,
            )
        return grant

    def scope(self, http: web.Request) -> str:
        keys = [] if self.has_own_key else keys_of(http)[:1]
        return "".join(hashlib.sha256(key.encode()).hexdigest() for key in keys)

    def _grant(self, http: web.Request, model: Model) -> Grant | None:
        given = keys_of(http)
        statuses = [backend.status for backend in model.backends if backend.answering]
        keyed = model.entry.keyed or any(status and status.keyed for status in statuses)
        # An older master does not say whether it needs a key.
        if not keyed and all(backend.relays for backend in model.backends if backend.status):
            return Grant(model)
        known = [*self._backend_keys, *self._keys_in(model.entry.key_files)]
        if self.has_own_key:
            return Grant(model, known[:_MAX_TRIED_KEYS] or given)
        if not keyed:
            return Grant(model, given, scope=self.scope(http))
        if known:
            given = [key for key in given if is_among(key, known)]
        return Grant(model, given, bool(known), self.scope(http)) if given else None

    def _keys_in(self, paths: Sequence[str]) -> list[str]:
        for path in paths:
            if path not in self._files:
                with suppress(CakeError):
                    self._files[path] = ApiKeyFile(Path(path))
        files = filter(None, map(self._files.get, paths))
        return [key for file in files for key in sorted(file.keys())]

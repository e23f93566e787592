"""Decides whether a client may use a model whose masters need an API key, and which key they get.

A gateway with a key of its own has already checked its client, and presents the masters' key. One
without checks the client's key against the masters' keys if it has them, and passes it on.
"""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from cake_planner.errors import CakeError
from cake_runtime.api.auth import is_among, key_refused, keys_of, refusal_status
from cake_runtime.api.errors import ApiError
from cake_runtime.api.key_file import ApiKeyFile
from cake_runtime.gateway.registry import Model

_MAX_TRIED_KEYS = 8


@dataclass(frozen=True)
class Grant:
    model: Model
    keys: Callable[[], Sequence[str]]
    """The keys to try on a master. They may change while the request is open, and a master may
    then know only some."""
    refusal_status: int
    """For a client whose key the master refuses."""
    verified: bool = True
    """Whether the client is known to be entitled. Only then does it count as demand."""
    scope: str = ""
    """Whose stored responses the reply joins. "" is everyone's who gets past the gateway."""


class Access:
    def __init__(self, has_own_key: bool, backend_key: str | None) -> None:
        self._has_own_key = has_own_key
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
        keys = [] if self._has_own_key else keys_of(http)
        return hashlib.sha256("\n".join(keys).encode()).hexdigest() if keys else ""

    def _grant(self, http: web.Request, model: Model) -> Grant | None:
        given, status = keys_of(http), refusal_status(http)
        if self._has_own_key:
            return Grant(model, lambda: self._known_keys(model)[:_MAX_TRIED_KEYS] or given, status)
        statuses = [backend.status for backend in model.backends if backend.answering]
        if not (model.entry.keyed or any(each and each.keyed for each in statuses)):
            may_be_keyed = any(backend.status and backend.wants_key for backend in model.backends)
            return Grant(model, given.copy, status, scope=self.scope(http) if may_be_keyed else "")
        if known := self._known_keys(model):
            given = [key for key in given if is_among(key, known)]
        return Grant(model, given.copy, status, bool(known), self.scope(http)) if given else None

    def _known_keys(self, model: Model) -> list[str]:
        for path in model.entry.key_files:
            if path not in self._files:
                with suppress(CakeError):
                    self._files[path] = ApiKeyFile(Path(path))
        files = filter(None, map(self._files.get, model.entry.key_files))
        return [*self._backend_keys, *(key for file in files for key in sorted(file.keys()))]

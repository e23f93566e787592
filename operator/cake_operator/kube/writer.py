"""Writes the objects that a resource owns, and keeps the informer cache up with those writes."""

import logging
from http import HTTPStatus

from cake_operator.kube.api import KubeClient, KubeError, explained
from cake_operator.kube.drift import covers
from cake_operator.kube.kinds import Object, controller_uid, dig, name_of
from cake_operator.kube.owner import Owner
from cake_operator.kube.store import ObjectStore
from cake_planner.errors import CakeError
from cake_planner.schema.spec import API_VERSION

log = logging.getLogger(__name__)


class ObjectWriter:
    def __init__(self, api: KubeClient, store: ObjectStore) -> None:
        self._api = api
        self._store = store

    async def apply(self, owner: Owner, wanted: Object, live: Object | None) -> None:
        """Applies the object if it has drifted. Raises a CakeError if it is refused or taken."""
        if live and covers(live, wanted):
            return
        what = f"{wanted['kind']} {name_of(wanted)}"
        if not live and (other := _other_owner(await self._api.get(wanted), owner)):
            advice = f"delete it, or give the {owner.KIND.name} another name"
            raise CakeError(f"the {what} belongs to {other}; {advice}", "NameTaken")
        try:
            self._store.put(await self._api.apply(wanted))
        except KubeError as error:
            raise explained(error, what) from None
        log.info("%s/%s: applied %s", owner.namespace, owner.name, what)

    async def create_secret(self, owner: Owner, secret: Object) -> None:
        try:
            await self._api.create(secret)
            log.info("%s/%s: created Secret %s", owner.namespace, owner.name, name_of(secret))
        except KubeError as error:
            # A conflict means that an earlier pass created it, but failed to write the status.
            if error.status != HTTPStatus.CONFLICT:
                raise explained(error, f"Secret {name_of(secret)}") from None

    async def refresh_volumes(self, pod: Object, annotation: str, version: str) -> None:
        """Annotates the pod, so the kubelet refreshes its ConfigMap now instead of in a minute."""
        if dig(pod, "metadata", "annotations", annotation) != version:
            self._store.put(await self._api.annotate(pod, annotation, version))


def _other_owner(item: Object | None, owner: Owner) -> str | None:
    """Objects orphaned by a deleted resource of the same kind and name are adopted."""
    if item is None or controller_uid(item) == owner.uid:
        return None
    if controller_uid(item) is None and dig(item, "metadata", "labels", owner.LABEL) == owner.name:
        return None
    for other in dig(item, "metadata", "ownerReferences", default=[]):
        if other["apiVersion"] == API_VERSION and other["kind"] != owner.KIND.name:
            return f"the {other['kind']} {other['name']}"
    return "something else"

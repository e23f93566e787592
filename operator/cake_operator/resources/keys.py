"""The Secret with the key by which the pods of a cluster or a gateway authenticate each other.

The operator may create Secrets but not read them. So the status stores the Secret's name, and the
operator learns of its deletion only from a pod that cannot start.
"""

import secrets
from collections.abc import Sequence

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.health.pod_diagnostics import missing_secret
from cake_operator.kube.kinds import SECRET, Object, digest
from cake_operator.kube.owner import Owner
from cake_planner.schema.names import object_name

FIELD = "key"


def secret_name(cluster: CakeCluster, pods: Sequence[Object]) -> str:
    return current_secret(cluster, cluster.parsed_status.cluster_key_secret, pods)


def current_secret(owner: Owner, made: str, pods: Sequence[Object]) -> str:
    """The Secret to use. A deleted Secret's successor has a new name, which replaces every pod."""
    if made and made not in map(missing_secret, pods):
        return made
    # The uid avoids the Secret of a deleted owner of this name, which is about to be collected.
    return object_name(owner.name, "key", digest([owner.uid, made or None])[:8])


def new_secret(cluster: Owner, name: str) -> Object:
    # The key is added last, so that the object's digest says nothing about it.
    contents = {"immutable": True, "stringData": {FIELD: secrets.token_urlsafe(32)}}
    return cluster.own(SECRET, name, "key") | contents

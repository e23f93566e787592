"""Which API keys a cluster has, and whether a gateway can check them. Pure."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.gateways.gateway import CakeGateway
from cake_operator.kube.kinds import Object, dig
from cake_planner.schema.spec import KeyRef

_KEY_VARIABLES = {"CAKE_API_KEY", "CAKE_API_KEY_FILE"}


@dataclass(frozen=True)
class ClusterKeys:
    required: bool
    secrets: tuple[KeyRef, ...]
    """The Secrets that a gateway mounts. It cannot know a key that is given in another way."""


def keys_of(cluster: CakeCluster, masters: Iterable[Object] = ()) -> ClusterKeys:
    """`masters` are pod specs. Until a rollout has replaced them, they keep an earlier key."""
    refs = [dig(cluster.manifest, "spec", "api", "keySecretRef")]
    own_env = _key_variables(cluster.manifest["spec"].get("master", {}))
    required = names_key(cluster) or cluster.parsed_status.keyed
    for pod in masters:
        env = _key_variables(pod["containers"][0])
        required |= bool(env)
        refs += _mounted_keys(pod)
        # The master of release 0.1.0 gets `api.keySecretRef` in a variable.
        refs += [] if own_env else [dig(each, "valueFrom", "secretKeyRef") for each in env]
    # A name that no Secret can have would keep the gateway's pods from starting.
    valid = {(r["name"], r.get("key", "key")) for r in refs if r and _is_name(r["name"])}
    return ClusterKeys(required, tuple(KeyRef(*ref) for ref in sorted(valid)))


def names_key(cluster: CakeCluster) -> bool:
    """Whether the spec shows that the masters have a key. An image may also set one."""
    spec = cluster.manifest["spec"]
    return bool(dig(spec, "api", "keySecretRef") or _key_variables(spec.get("master", {})))


def can_wake(gateway: CakeGateway, cluster: CakeCluster) -> bool:
    """A gateway counts a request only if it can check the client's key, or none is needed."""
    if not (gateway.selects(cluster) and gateway.parsed_spec.replicas):
        return False
    keys = keys_of(cluster)
    return bool(not keys.required or keys.secrets or gateway.parsed_spec.api.key_secret_ref)


def _key_variables(container: Object) -> list[Object]:
    return [each for each in container.get("env", []) if each["name"] in _KEY_VARIABLES]


def _mounted_keys(pod: Object) -> Iterator[Object]:
    for volume in pod.get("volumes", []):
        match volume:
            case {"name": "api-keys", "secret": {"secretName": name, "items": [{"key": key}]}}:
                yield {"name": name, "key": key}


def _is_name(name: str) -> bool:
    return bool(re.fullmatch("[a-z0-9][-.a-z0-9]{0,252}", name))

"""The kinds of Kubernetes object that the operator uses, and its labels and annotations."""

import hashlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from cake_planner.inventory.resource_slices import DRIVER

Object = dict[str, Any]

CLUSTER_LABEL = "cakecluster.io/cluster"
GATEWAY_LABEL = "cakecluster.io/gateway"
PIPELINE_LABEL = "cakecluster.io/pipeline"
WORKLOAD_LABEL = "cakecluster.io/workload"
"""On a pod, the name of the StatefulSet, Deployment or Job that it belongs to."""
SERVING_LABEL = "cakecluster.io/serving"
"""While some master cannot serve, the others and their Service's selector have this label."""
ROLE_LABEL = "app.kubernetes.io/component"
MANAGED_LABEL = "app.kubernetes.io/managed-by"
MANAGED = {MANAGED_LABEL: "cake-operator"}

DIGEST_ANNOTATION = "cakecluster.io/digest"
"""On an object or a pod template, the `digest` of everything else that the operator set."""
TOPOLOGY_ANNOTATION = "cakecluster.io/topology"
ROUTES_ANNOTATION = "cakecluster.io/routes"
UPGRADE_ANNOTATION = "cakecluster.io/upgrade-to"
"""On a cluster or a gateway, the new default image that the user agrees to restart with."""
NODE_ANNOTATION = "cakecluster.io/node"
"""On a weight cache's PersistentVolumeClaim, the node whose workers use it."""

NVIDIA_RUNTIME = "nvidia"


class Kind(NamedTuple):
    api_version: str
    name: str
    plural: str
    labels: str = ""
    """The label selector of the watch. `fields` is its field selector."""
    fields: str = ""


CLUSTER = Kind("cakecluster.io/v1alpha1", "CakeCluster", "cakeclusters")
CAKE_JOB = Kind("cakecluster.io/v1alpha1", "CakeJob", "cakejobs")
GATEWAY = Kind("cakecluster.io/v1alpha1", "CakeGateway", "cakegateways")
NODE = Kind("v1", "Node", "nodes")
CLAIM = Kind("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
RUNTIME_CLASS = Kind(
    "node.k8s.io/v1", "RuntimeClass", "runtimeclasses", fields=f"metadata.name={NVIDIA_RUNTIME}"
)
STORAGE_CLASS = Kind("storage.k8s.io/v1", "StorageClass", "storageclasses")
EVENT = Kind("v1", "Event", "events", fields="type=Warning")
POD = Kind("v1", "Pod", "pods", labels=WORKLOAD_LABEL)
CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", labels=CLUSTER_LABEL)
SERVICE = Kind("v1", "Service", "services", labels=CLUSTER_LABEL)
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments", labels=CLUSTER_LABEL)
STATEFUL_SET = Kind("apps/v1", "StatefulSet", "statefulsets", labels=CLUSTER_LABEL)
JOB = Kind("batch/v1", "Job", "jobs", labels=f"{MANAGED_LABEL}={MANAGED[MANAGED_LABEL]}")
NETWORK_POLICY = Kind(
    "networking.k8s.io/v1", "NetworkPolicy", "networkpolicies", labels=CLUSTER_LABEL
)
BUDGET = Kind("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
RESOURCE_SLICE = Kind(
    "resource.k8s.io/v1", "ResourceSlice", "resourceslices", fields=f"spec.driver={DRIVER}"
)
RESOURCE_CLAIM = Kind("resource.k8s.io/v1", "ResourceClaim", "resourceclaims")
CLAIM_TEMPLATE = Kind(
    "resource.k8s.io/v1", "ResourceClaimTemplate", "resourceclaimtemplates", labels=CLUSTER_LABEL
)
LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
SECRET = Kind("v1", "Secret", "secrets")

OWNED = (
    CLAIM,
    CONFIG_MAP,
    SERVICE,
    NETWORK_POLICY,
    DEPLOYMENT,
    STATEFUL_SET,
    JOB,
    BUDGET,
    CLAIM_TEMPLATE,
)
DRA_KINDS = (RESOURCE_SLICE, RESOURCE_CLAIM, CLAIM_TEMPLATE)
"""Kubernetes serves these from 1.34 on."""
WATCHED = (
    CLUSTER,
    CAKE_JOB,
    GATEWAY,
    NODE,
    RUNTIME_CLASS,
    STORAGE_CLASS,
    EVENT,
    POD,
    RESOURCE_SLICE,
    RESOURCE_CLAIM,
    *OWNED,
)
KINDS = {kind.name: kind for kind in (*WATCHED, LEASE, SECRET)}


class ClusterKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


@dataclass(frozen=True)
class JobKey:
    """This is not a tuple, so that it never equals the key of a cluster of the same name."""

    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{CAKE_JOB.name} {self.namespace}/{self.name}"


@dataclass(frozen=True)
class GatewayKey:
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{GATEWAY.name} {self.namespace}/{self.name}"


def dig(value: Any, *path: str, default: Any = None) -> Any:
    """The value at a path of keys, any of which may be absent."""
    for key in path:
        value = value.get(key)
        if value is None:
            return default
    return value


def name_of(item: Object) -> str:
    return str(item["metadata"]["name"])


def condition(item: Object, wanted: str) -> Object:
    """The condition of that type, or an empty one."""
    conditions = dig(item, "status", "conditions", default=[])
    return next((found for found in conditions if found["type"] == wanted), {})


def condition_is_true(item: Object, wanted: str) -> bool:
    return condition(item, wanted).get("status") == "True"


def controller_uid(item: Object) -> str | None:
    owners = item["metadata"].get("ownerReferences", [])
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]

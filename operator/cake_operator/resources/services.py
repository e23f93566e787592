"""The Services and the NetworkPolicy, which all of a cluster's pipelines share. Pure."""

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.kube.kinds import CLUSTER_LABEL, NETWORK_POLICY, SERVICE, Object
from cake_operator.kube.owner import Owner
from cake_planner.schema.master_status import API_PORT, LINK_PORT, PROBE_PORT
from cake_planner.schema.names import headless_name
from cake_planner.schema.spec import ApiSpec


def shared_objects(cluster: CakeCluster) -> list[Object]:
    """These are applied first, so that a name conflict shows before any pod is created."""
    return [api_service(cluster), headless_service(cluster), link_policy(cluster)]


def api_service(cluster: CakeCluster) -> Object:
    return service_for(cluster, "master", cluster.parsed_spec.api)


def service_for(owner: Owner, role: str, api: ApiSpec) -> Object:
    spec = {
        "type": api.service_type,
        "selector": owner.selector(role),
        "ports": [{"name": "http", "port": API_PORT, "targetPort": API_PORT}],
    }
    return owner.own(SERVICE, owner.name, role, api.service_annotations, spec=spec)


def headless_service(cluster: CakeCluster) -> Object:
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": cluster.selector("worker"),
        "ports": [{"name": "link", "port": LINK_PORT}],
    }
    return cluster.own(SERVICE, headless_name(cluster.name), "worker", spec=spec)


def link_policy(cluster: CakeCluster) -> Object:
    """Restricts the workers' link port. The namespace's own policies govern the API."""
    own_pods = {"podSelector": {"matchLabels": {CLUSTER_LABEL: cluster.name}}}
    spec = {
        "podSelector": {"matchLabels": cluster.selector("worker")},
        "policyTypes": ["Ingress"],
        "ingress": [
            {"from": [own_pods], "ports": [{"protocol": "TCP", "port": LINK_PORT}]},
            {"ports": [{"protocol": "TCP", "port": PROBE_PORT}]},
        ],
    }
    return cluster.own(NETWORK_POLICY, headless_name(cluster.name), "worker", spec=spec)

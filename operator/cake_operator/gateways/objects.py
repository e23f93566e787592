"""Builds the objects of a CakeGateway. Pure."""

from collections.abc import Iterable

import msgspec
from msgspec import structs

from cake_operator.gateways.gateway import ROLE, CakeGateway
from cake_operator.gateways.routes import KEYS_FOLDER, key_file
from cake_operator.kube.kinds import BUDGET, CONFIG_MAP, DEPLOYMENT, WORKLOAD_LABEL, Object
from cake_operator.resources import keys
from cake_operator.resources.objects import API_KEY_ENV, UNLIMITED, api_key_volume, probe
from cake_operator.resources.pod_telemetry import with_telemetry
from cake_operator.resources.pods import Image, pod_template
from cake_planner.schema.master_status import API_PORT
from cake_planner.schema.names import object_name
from cake_planner.schema.routing_table import RoutingTable
from cake_planner.schema.spec import KeyRef

ROUTES_FOLDER = "/etc/cake"
ROUTES_FILE = "routes.json"
EXIT_SECONDS = 15
"""Covers the time for which a stopping pod serves in any case, and its exit after the drain."""


def workload_name(gateway: CakeGateway) -> str:
    """The name of the Deployment, the ConfigMap and the PodDisruptionBudget."""
    return object_name(gateway.name, ROLE)


def config_map(gateway: CakeGateway, table: RoutingTable) -> Object:
    data = {ROUTES_FILE: msgspec.json.format(msgspec.json.encode(table)).decode()}
    return gateway.own(CONFIG_MAP, workload_name(gateway), ROLE, data=data)


def budget(gateway: CakeGateway) -> Object:
    spec = {
        "selector": _selector(gateway),
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return gateway.own(BUDGET, workload_name(gateway), ROLE, spec=spec)


def deployment(
    gateway: CakeGateway, image: Image, peer_secret: str, cluster_keys: Iterable[KeyRef]
) -> Object:
    spec = {
        "replicas": gateway.parsed_spec.replicas,
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": {"maxUnavailable": 0, "maxSurge": "100%"},
        },
        "progressDeadlineSeconds": UNLIMITED,
        "selector": _selector(gateway),
        "template": _template(gateway, image, peer_secret, cluster_keys),
    }
    return gateway.own(DEPLOYMENT, workload_name(gateway), ROLE, spec=spec)


def _selector(gateway: CakeGateway) -> Object:
    return {"matchLabels": {WORKLOAD_LABEL: workload_name(gateway)}}


def _template(
    gateway: CakeGateway, image: Image, peer_secret: str, cluster_keys: Iterable[KeyRef]
) -> Object:
    name, spec = workload_name(gateway), gateway.parsed_spec
    volumes: list[tuple[str, Object]] = [
        (ROUTES_FOLDER, {"name": "routes", "configMap": {"name": name}})
    ]
    if key := spec.api.key_secret_ref:
        volumes.append(api_key_volume(key))
    if sources := [_key_source(ref) for ref in sorted(set(cluster_keys), key=key_file)]:
        volumes.append((KEYS_FOLDER, {"name": "cluster-keys", "projected": {"sources": sources}}))
    env = with_telemetry(msgspec.to_builtins(spec.pod.env), spec.telemetry, gateway.uid)
    spread = {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": _selector(gateway),
        # Otherwise the pods that a rollout replaces would push the new ones onto one node.
        "matchLabelKeys": ["pod-template-hash"],
    }
    return pod_template(
        None,
        image,
        workload=name,
        labels=gateway.selector(ROLE),
        settings=structs.replace(spec.pod, env=env),
        tolerations=msgspec.to_builtins(spec.pod.tolerations),
        args=[
            "gateway",
            f"--api=0.0.0.0:{API_PORT}",
            f"--routes={ROUTES_FOLDER}/{ROUTES_FILE}",
            f"--drain-seconds={spec.drain_timeout_seconds}",
            *spec.pod.args,
        ],
        env=API_KEY_ENV if key else {},
        secrets={"CAKE_PEER_KEY": {"name": peer_secret, "key": keys.FIELD}},
        volumes=volumes,
        container={
            "ports": [{"name": "http", "containerPort": API_PORT}],
            "startupProbe": probe(API_PORT, "/health", period=1, failures=300),
            "readinessProbe": probe(API_PORT, "/ready", period=2, failures=5),
            "livenessProbe": probe(API_PORT, "/health", period=10, failures=12),
        },
        pod={
            "affinity": spec.pod.affinity,
            "topologySpreadConstraints": [spread],
            "terminationGracePeriodSeconds": spec.drain_timeout_seconds + EXIT_SECONDS,
        },
    )


def _key_source(ref: KeyRef) -> Object:
    """It is optional, so that a missing Secret affects only its own model."""
    items = [{"key": ref.key, "path": key_file(ref)}]
    return {"secret": {"name": ref.name, "items": items, "optional": True}}

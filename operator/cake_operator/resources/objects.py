"""Builds each pipeline's topology ConfigMap, worker StatefulSets and master Deployment."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
from msgspec import structs

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.kube.kinds import (
    CLAIM_TEMPLATE,
    CONFIG_MAP,
    DEPLOYMENT,
    NVIDIA_RUNTIME,
    PIPELINE_LABEL,
    STATEFUL_SET,
    WORKLOAD_LABEL,
    Object,
)
from cake_operator.resources import keys
from cake_operator.resources.pod_telemetry import with_telemetry
from cake_operator.resources.pods import (
    CACHE_FOLDER,
    Image,
    adapter_argument,
    draft_argument,
    model_argument,
    on_nodes,
    pod_template,
    revision_options,
    secret_key_ref,
    shared_memory,
    with_cache,
)
from cake_planner.inventory.devices import Device
from cake_planner.inventory.gpus import GPU
from cake_planner.inventory.resource_slices import device_requests, is_claimed
from cake_planner.placement.cluster import ClusterPlan
from cake_planner.placement.split import StagePlan
from cake_planner.schema.feature_levels import FeatureLevel
from cake_planner.schema.master_status import API_PORT, LINK_PORT, PROBE_PORT
from cake_planner.schema.names import headless_name, master_name, topology_name
from cake_planner.schema.spec import DraftSpec, PodSettings, SecretRef
from cake_planner.schema.status import AdapterStatus, StageStatus
from cake_planner.schema.topology import WorkerEntry, render_topology

TOPOLOGY_FOLDER = "/etc/cake"
TOPOLOGY_FILE = "topology.yml"
API_KEY_FOLDER = "/etc/cake-api"
API_KEY_ENV = {"CAKE_API_KEY_FILE": f"{API_KEY_FOLDER}/keys"}
UNLIMITED = 2**31 - 1
IMAGE_REQUESTS: Any = {"requests": {"cpu": "100m", "memory": "1536Mi"}}
"""The default for a master that decodes images, one at a time, and keeps the latest."""


@dataclass(frozen=True)
class PipelineVersion:
    """What all the pods of a pipeline must agree on."""

    image: Image
    revision: str
    key_secret: str
    feature_level: int = 0
    draft_revision: str = ""
    adapters: Sequence[AdapterStatus] = ()
    decodes_images: bool = False
    """It does not depend on the plan, since a failover must not replace the master."""

    @property
    def secrets(self) -> dict[str, Object | None]:
        return {"CAKE_CLUSTER_KEY": {"name": self.key_secret, "key": keys.FIELD}}


def by_pipeline(stages: Iterable[StageStatus]) -> dict[int, list[StageStatus]]:
    return {number: list(own) for number, own in groupby(stages, lambda stage: stage.pipeline)}


def pipeline_objects(
    cluster: CakeCluster,
    plan: ClusterPlan,
    version: PipelineVersion,
    *,
    caches: Mapping[str, Object],
    nvidia_runtime: bool,
    model_is_local: bool,
) -> Iterator[Object]:
    """Yields the objects in the order to apply them, so that a pod finds what it mounts."""
    for number, pipeline in plan.pipelines.items():
        yield topology(cluster, number, pipeline.workers, version.feature_level)
        for name, stage in pipeline.workers.items():
            if is_claimed(stage.device.resource):
                yield claim_template(cluster, name, stage.device)
            cache = caches.get(name)
            yield worker(cluster, number, name, stage.device, version, nvidia_runtime, cache)
        load = pipeline.plan.workload or plan.workload
        yield master(cluster, number, load.context, version, model_is_local, load.kv_cache_tokens)


def topology(
    cluster: CakeCluster, pipeline: int, stages: Mapping[str, StagePlan], feature_level: int = 0
) -> Object:
    fills_gpus = feature_level >= FeatureLevel.KV_CACHE_SPECS
    # The cluster's domain need not be cluster.local, so the resolver's search path adds it.
    domain = f"{headless_name(cluster.name)}.{cluster.namespace}.svc"
    workers = [
        WorkerEntry(
            name=name,
            host=f"{name}-0.{domain}:{LINK_PORT}",
            layers=(stage.layers,),
            # The GPU product is left out, because a changed label would reload the pipeline.
            description=f"on {stage.device.node}",
            vram_bytes=stage.device.usable_bytes if fills_gpus and stage.device.shared else 0,
            draft=bool(stage.draft_bytes),
        )
        for name, stage in stages.items()
    ]
    data = {TOPOLOGY_FILE: render_topology(workers)}
    return cluster.own(CONFIG_MAP, topology_name(cluster.name, pipeline), "master", data=data)


def claim_template(cluster: CakeCluster, worker: str, device: Device) -> Object:
    """Claims the planned cards through DRA. The label tells the ledger whose the claim is."""
    claim = {"devices": {"requests": device_requests(device.resource)}}
    spec = {"metadata": {"labels": cluster.selector("worker")}, "spec": claim}
    return cluster.own(CLAIM_TEMPLATE, worker, "worker", spec=spec)


def worker(
    cluster: CakeCluster,
    pipeline: int,
    name: str,
    device: Device,
    version: PipelineVersion,
    nvidia_runtime: bool,
    cache: Object | None,
) -> Object:
    """A worker's StatefulSet. It does not name the layers, so a new split restarts no pod."""
    settings = _with_telemetry(cluster, cluster.parsed_spec.worker)
    if device.resource and nvidia_runtime and settings.runtime_class_name is None:
        settings = structs.replace(settings, runtime_class_name=NVIDIA_RUNTIME)
    env = {"CAKE_DEVICE": "cuda" if device.resource else "cpu"}
    # Other clusters may write to a hostPath, and a worker runs the kernels that it finds.
    if "persistentVolumeClaim" in (cache or {}) and version.feature_level >= FeatureLevel.GATEWAY:
        env["CAKE_KERNEL_CACHE"] = f"{CACHE_FOLDER}/kernels"
    # A token that only adapters need is the master's, or adding it would restart the workers.
    model, draft = cluster.parsed_spec.model, cluster.parsed_spec.draft
    no_token: dict[str, Object | None] = (
        {} if model.id or (draft and draft.id) else {"HF_TOKEN": None}
    )
    template = pod_template(
        cluster,
        version.image,
        workload=name,
        labels=_pipeline_labels(cluster, pipeline, "worker"),
        settings=settings,
        args=[
            "worker",
            f"--model={model_argument(cluster)}",
            *revision_options(cluster, version.revision),
            f"--name={name}",
            f"--address=0.0.0.0:{LINK_PORT}",
            f"--probe-address=0.0.0.0:{PROBE_PORT}",
            "--no-discovery",
            *[f"--tensor-parallel={device.ranks}"] * (device.ranks > 1),
            *settings.args,
        ],
        env=env,
        secrets=version.secrets | no_token,
        gpu=device.resource,
        ranks=device.ranks,
        volumes=[shared_memory(device.ranks)] * (device.ranks > 1),
        container={
            "ports": [
                {"name": "link", "containerPort": LINK_PORT},
                {"name": "probe", "containerPort": PROBE_PORT},
            ],
            **_probes(PROBE_PORT, started="/health"),
        },
        pod={"affinity": on_nodes([device.node])},
    )
    if cache:
        template = with_cache(template, cache, sets_group=settings.security_context is None)
    spec = {
        "replicas": 1,
        "serviceName": headless_name(cluster.name),
        # Under OrderedReady, a pod that never became ready would block a fix to its template.
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": {WORKLOAD_LABEL: name}},
        "template": template,
    }
    return cluster.own(STATEFUL_SET, name, "worker", spec=spec)


def master(
    cluster: CakeCluster,
    pipeline: int,
    context: int,
    version: PipelineVersion,
    model_is_local: bool,
    kv_cache_tokens: int = 0,
) -> Object:
    name, spec = master_name(cluster.name, pipeline), cluster.parsed_spec
    kv_cache_dtype = spec.model.kv_cache_dtype or "auto"
    files: Object = {
        "name": "topology",
        "configMap": {"name": topology_name(cluster.name, pipeline)},
    }
    env, key, volumes = {}, spec.api.key_secret_ref, [(TOPOLOGY_FOLDER, files)]
    if key and version.feature_level >= FeatureLevel.API_KEY_FILE:
        volumes.append(api_key_volume(key))
        env, key = API_KEY_ENV, None
    if spec.draft:  # The master's own pod has no room for it, if the plan has none.
        env = env | {"CAKE_LOCAL_DRAFT": "false"}
    if version.adapters:  # The master then no longer answers to any name.
        env = env | {"CAKE_CLUSTER_NAME": cluster.name}
    settings = _with_telemetry(cluster, spec.master)
    if version.decodes_images and not settings.resources:
        settings = structs.replace(settings, resources=IMAGE_REQUESTS)
    template = pod_template(
        cluster,
        version.image,
        workload=name,
        labels=_pipeline_labels(cluster, pipeline, "master"),
        settings=settings,
        tolerations=cluster.verbatim_spec.master.tolerations,
        args=[
            "master",
            f"--model={model_argument(cluster)}",
            *revision_options(cluster, version.revision),
            f"--served-name={spec.model.id or cluster.name}",
            f"--topology={TOPOLOGY_FOLDER}/{TOPOLOGY_FILE}",
            f"--api=0.0.0.0:{API_PORT}",
            f"--dtype={spec.model.dtype}",
            f"--quantization={spec.model.quantization}",
            f"--context={context}",
            f"--concurrency={spec.concurrency}",
            *[f"--kv-cache-tokens={kv_cache_tokens}"] * bool(kv_cache_tokens),
            *[f"--kv-cache-dtype={kv_cache_dtype}"] * (kv_cache_dtype != "auto"),
            *["--expert-offload"] * spec.placement.expert_offload,
            *_draft_options(spec.draft, version.draft_revision),
            *(f"--adapter={adapter_argument(adapter)}" for adapter in version.adapters),
            *spec.master.args,
        ],
        env=env,
        secrets=version.secrets | {"CAKE_API_KEY": secret_key_ref(key)},
        volumes=volumes,
        container={
            "ports": [{"name": "http", "containerPort": API_PORT}],
            **_probes(API_PORT, started="/ready"),
        },
        pod={"affinity": _master_affinity(cluster, pipeline, model_is_local)},
    )
    deployment = {
        "replicas": 1,
        # A worker accepts only one master at a time.
        "strategy": {"type": "Recreate"},
        "progressDeadlineSeconds": UNLIMITED,
        "selector": {"matchLabels": {WORKLOAD_LABEL: name}},
        "template": template,
    }
    return cluster.own(DEPLOYMENT, name, "master", spec=deployment)


def api_key_volume(key: SecretRef) -> tuple[str, Object]:
    """The kubelet keeps a mounted Secret current, whereas a variable is set once."""
    secret = {"secretName": key.name, "items": [{"key": key.key, "path": "keys"}]}
    return API_KEY_FOLDER, {"name": "api-keys", "secret": secret}


def _draft_options(draft: DraftSpec | None, commit: str) -> Iterator[str]:
    """They stay while a plan has no room for the draft model, or a failover would end streams."""
    if draft:
        yield f"--draft={draft_argument(draft)}"
    if draft and draft.id:
        yield f"--draft-revision={commit or draft.revision}"


def _with_telemetry(cluster: CakeCluster, settings: PodSettings) -> PodSettings:
    env = with_telemetry(
        msgspec.to_builtins(settings.env), cluster.parsed_spec.telemetry, cluster.uid
    )
    return structs.replace(settings, env=env)


def _pipeline_labels(cluster: CakeCluster, pipeline: int, role: str) -> dict[str, str]:
    return cluster.selector(role) | {PIPELINE_LABEL: str(pipeline)}


def _probes(port: int, started: str) -> Object:
    """Builds the probes. The startup probe polls the path `started` without a time limit.

    After its first 200, readiness and liveness depend only on `/health`.
    """
    return {
        "startupProbe": probe(port, started, period=2, failures=UNLIMITED),
        "readinessProbe": probe(port, "/health", period=5, failures=6),
        "livenessProbe": probe(port, "/health", period=10, failures=12),
    }


def probe(port: int, path: str, period: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def _master_affinity(cluster: CakeCluster, pipeline: int, model_is_local: bool) -> Object:
    """Refers to the workers by label, since node names would restart the master on each replan."""
    beside_a_worker = {
        "labelSelector": {"matchLabels": _pipeline_labels(cluster, pipeline, "worker")},
        "topologyKey": "kubernetes.io/hostname",
    }
    given = cluster.parsed_spec.master.affinity
    if model_is_local:
        required, near = (
            "requiredDuringSchedulingIgnoredDuringExecution",
            given.get("podAffinity", {}),
        )
        return given | {
            "podAffinity": near | {required: [*near.get(required, []), beside_a_worker]}
        }
    # Streams survive the loss of a worker's node but not the master's, so the two are kept apart.
    preferred = "preferredDuringSchedulingIgnoredDuringExecution"
    no_gpu = {"matchExpressions": [{"key": f"{GPU}.memory", "operator": "DoesNotExist"}]}
    return {
        "nodeAffinity": {preferred: [{"weight": 100, "preference": no_gpu}]},
        "podAntiAffinity": {preferred: [{"weight": 100, "podAffinityTerm": beside_a_worker}]},
    } | given

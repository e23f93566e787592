"""The pod template that workers, masters, inspection Jobs and gateways share."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import msgspec

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.kube.drift import stamped
from cake_operator.kube.kinds import WORKLOAD_LABEL, Object, dig
from cake_planner.inventory.resource_slices import is_claimed
from cake_planner.schema.spec import (
    ClaimSource,
    DraftSpec,
    HostPathSource,
    MasterSettings,
    NfsSource,
    PodSettings,
    SecretRef,
    VolumeSpec,
)
from cake_planner.schema.status import AdapterStatus

USER = 65532
OWN_IDS = {"runAsUser": USER, "runAsGroup": USER}
HOME = "/home/cake"
MODEL_MOUNT = "/models"
CACHE_VOLUME = "cache"
CACHE_MOUNT = "/cache"
CACHE_FOLDER = f"{CACHE_MOUNT}/cake"
GPU_TOLERATION = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
SMALL_REQUESTS = {"requests": {"cpu": "100m", "memory": "256Mi"}}
"""The default resources, since a pod that requests nothing is the first to be evicted."""
RANK_MIB = 512
"""The default memory request for each rank of a stage that has several."""
SHARED_MEMORY_MIB = 256
"""For each rank. NCCL passes data between GPUs through /dev/shm, which has 64 MiB by default."""

NO_GPU = {"NVIDIA_VISIBLE_DEVICES": "void"}
"""Under NVIDIA's runtime, a pod that asks for no GPU may otherwise see them all."""


@dataclass(frozen=True)
class Image:
    """The runtime image for a CakeCluster or CakeJob that names none."""

    name: str
    pull_policy: str = "IfNotPresent"


def model_argument(cluster: CakeCluster) -> str:
    model = cluster.parsed_spec.model
    if not model.volume:
        return str(model.id)
    # The whole volume is mounted, since a folder in a Hub cache links to files outside itself.
    return str(PurePosixPath(MODEL_MOUNT, model.volume.sub_path))


def draft_argument(draft: DraftSpec) -> str:
    return draft.id or str(PurePosixPath(MODEL_MOUNT, draft.sub_path or ""))


def adapter_argument(adapter: AdapterStatus) -> str:
    if adapter.id:
        return f"{adapter.name}={adapter.id}@{adapter.commit or adapter.revision}"
    return f"{adapter.name}={PurePosixPath(MODEL_MOUNT, adapter.sub_path)}"


def revision_options(cluster: CakeCluster, revision: str) -> list[str]:
    return [] if cluster.parsed_spec.model.volume else [f"--revision={revision}"]


def shared_memory(ranks: int) -> tuple[str, Object]:
    size = {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_MIB * ranks}Mi"}
    return "/dev/shm", {"name": "shm", "emptyDir": size}


def secret_key_ref(ref: SecretRef | None) -> Object | None:
    return {"name": ref.name, "key": ref.key} if ref else None


def on_nodes(nodes: Sequence[str]) -> Object:
    """Affinity for any of these nodes, by name, because the hostname label may differ from it."""
    terms = [
        {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
        for node in nodes
    ]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"nodeAffinity": required}


def pinned_node(template: Object) -> str:
    """The node that `on_nodes` has pinned a worker's template to, unless that was edited."""
    required = "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"
    match dig(template, "spec", "affinity", *required, "nodeSelectorTerms"):
        case [{"matchFields": [{"values": [str(node)]}]}]:
            return node
    return ""


def pod_template(
    cluster: CakeCluster | None,
    image: Image,
    *,
    workload: str,
    labels: dict[str, str],
    settings: PodSettings,
    args: Sequence[str],
    env: dict[str, str],
    secrets: dict[str, Object | None],
    tolerations: Sequence[Object] = (),
    gpu: str | None = None,
    ranks: int = 1,
    volumes: Sequence[tuple[str, Object]] = (),
    container: Object | None = None,
    pod: Object | None = None,
    reads_model: bool = True,
) -> Object:
    """A pod that meets the restricted Pod Security Standard, unless it mounts a hostPath or NFS.

    `settings` is the spec's `worker` or `master`, and `tolerations` are added to the placement's.
    The pod requests `ranks` units of the resource `gpu`, or with DRA has a claim from the template
    named `workload`. Each of `volumes` comes with its mount path, and `secrets` are variables from
    a Secret. `container` and `pod` hold this role's own fields. A gateway has no `cluster`.
    """
    if cluster:
        secrets = {
            "HF_TOKEN": secret_key_ref(cluster.parsed_spec.model.token_secret_ref),
            **secrets,
        }
        tolerations = [*cluster.verbatim_spec.placement.tolerations, *tolerations]
    volumes = [
        (HOME, {"name": "home", "emptyDir": {}}),
        ("/tmp", {"name": "tmp", "emptyDir": {}}),
        *(_model_volume(cluster) if cluster and reads_model else []),
        *volumes,
    ]
    cake = {
        "name": "cake",
        "image": settings.image or image.name,
        "imagePullPolicy": settings.image_pull_policy or image.pull_policy,
        # The kubelet would expand $(NAME), and could so put a Secret on the command line.
        "args": [argument.replace("$", "$$") for argument in args],
        "env": _environment(settings, env if gpu else env | NO_GPU, secrets),
        "resources": _resources(settings, gpu, ranks),
        "volumeMounts": [
            {"name": volume["name"], "mountPath": path}
            | ({} if "emptyDir" in volume else {"readOnly": True})
            for path, volume in volumes
        ],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec = {
        "containers": [cake | (container or {})],
        "volumes": [volume for _, volume in volumes],
        "tolerations": [GPU_TOLERATION, *tolerations],
        "automountServiceAccountToken": False,
        # A Service named `cake` would otherwise set variables that the runtime reads as options.
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        | (OWN_IDS if settings.security_context is None else settings.security_context),
    }
    optional = {
        "imagePullSecrets": settings.image_pull_secrets,
        "nodeSelector": settings.node_selector if isinstance(settings, MasterSettings) else None,
        "priorityClassName": settings.priority_class_name,
        "runtimeClassName": settings.runtime_class_name,
        "serviceAccountName": settings.service_account_name,
    }
    if gpu and is_claimed(gpu):
        spec["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": workload}]
    spec |= {key: value for key, value in optional.items() if value}
    metadata = {
        "labels": settings.labels | labels | {WORKLOAD_LABEL: workload},
        "annotations": settings.annotations,
    }
    return stamped({"metadata": metadata, "spec": spec | (pod or {})})


def with_cache(template: Object, source: Object, sets_group: bool = True) -> Object:
    """Adds a writable weight cache volume to a worker's pod template.

    Without `sets_group`, the volume's group is left to the user's `fsGroup` or to the platform.
    """
    spec, (cake,) = template["spec"], template["spec"]["containers"]
    mount = {"name": CACHE_VOLUME, "mountPath": CACHE_MOUNT}
    env = {
        entry["name"]: entry
        for entry in ({"name": "CAKE_CACHE", "value": CACHE_FOLDER}, *cake["env"])
    }
    spec = spec | {
        "containers": [
            cake | {"env": [*env.values()], "volumeMounts": [*cake["volumeMounts"], mount]}
        ],
        "volumes": [*spec["volumes"], {"name": CACHE_VOLUME, **source}],
    }
    if "hostPath" in source:
        spec["initContainers"] = [_cache_init_container(cake, mount, spec["securityContext"])]
    elif sets_group:
        group = {"fsGroup": USER, "fsGroupChangePolicy": "OnRootMismatch"}
        spec["securityContext"] = spec["securityContext"] | group
    return stamped(template | {"spec": spec})


def _cache_init_container(cake: Object, mount: Object, ids: Object) -> Object:
    """Creates the cache folder as root, because fsGroup does not apply to a hostPath."""
    as_root = {
        "runAsNonRoot": False,
        "runAsUser": 0,
        "capabilities": {"drop": ["ALL"], "add": ["CHOWN", "DAC_OVERRIDE", "FOWNER"]},
    }
    shared = ("image", "imagePullPolicy", "resources", "terminationMessagePolicy")
    return {key: cake[key] for key in shared} | {
        "name": CACHE_VOLUME,
        "command": [
            "install",
            "-d",
            f"--owner={ids.get('runAsUser', USER)}",
            f"--group={ids.get('runAsGroup', USER)}",
            "--mode=700",
            CACHE_FOLDER,
        ],
        "volumeMounts": [mount],
        "securityContext": cake["securityContext"] | as_root,
    }


def _model_volume(cluster: CakeCluster) -> list[tuple[str, Object]]:
    source: Object
    match cluster.parsed_spec.model.volume:
        case VolumeSpec(host_path=HostPathSource() as folder):
            # Without a type the kubelet would create a missing folder, and hide the real mistake.
            source = {"hostPath": {"type": folder.type or "Directory", "path": folder.path}}
        case VolumeSpec(persistent_volume_claim=ClaimSource() as claim):
            source = {"persistentVolumeClaim": {"claimName": claim.claim_name, "readOnly": True}}
        case VolumeSpec(nfs=NfsSource() as export):
            source = {"nfs": {"server": export.server, "path": export.path, "readOnly": True}}
        case _:
            return []
    return [(MODEL_MOUNT, {"name": "model", **source})]


def _environment(
    settings: PodSettings, own: dict[str, str], secrets: dict[str, Object | None]
) -> list[Object]:
    values = {"HOME": HOME, "HF_HOME": f"{HOME}/.cache/huggingface", **own}
    env: list[Object] = [{"name": name, "value": value} for name, value in values.items()]
    env += [{"name": n, "valueFrom": {"secretKeyRef": ref}} for n, ref in secrets.items() if ref]
    env += msgspec.to_builtins(settings.env)
    return list({entry["name"]: entry for entry in env}.values())


def _resources(settings: PodSettings, gpu: str | None, ranks: int) -> Object:
    default = SMALL_REQUESTS
    if ranks > 1:
        default = {"requests": {"cpu": f"{100 * ranks}m", "memory": f"{RANK_MIB * ranks}Mi"}}
    resources: Object = msgspec.to_builtins(settings.resources) or default
    if gpu and is_claimed(gpu):
        return resources | {"claims": [{"name": "gpu"}]}
    if gpu:
        return resources | {"limits": resources.get("limits", {}) | {gpu: ranks}}
    return resources

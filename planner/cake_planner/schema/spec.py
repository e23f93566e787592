"""The spec of a CakeCluster. Its fields and defaults are those of crds/cakeclusters.yaml."""

import re
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import msgspec.inspect
from msgspec import Meta, field

from cake_planner.errors import CakeError

GROUP = "cakecluster.io"
API_VERSION = f"{GROUP}/v1alpha1"
KIND = "CakeCluster"
MAX_ADAPTERS = 32
ADAPTER_NAME = r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,62}"
NO_IMAGES = "--no-images"
"""The flag in `master.args` that keeps the vision tower out of the plan."""

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Text = Annotated[str, Meta(min_length=1)]
Quantity = Annotated[
    str, Meta(pattern=r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$")
]
Size = Annotated[int, Meta(ge=1)] | Quantity
Objective = Literal["latency", "throughput"]


def is_hub_id(text: str) -> bool:
    """Whether the text is NAME, ORG/NAME, or ORG/NAME:VARIANT for a GGUF variant."""
    pattern = r"\w[\w.-]*(/\w[\w.-]*(:\w[\w.-]*)?)?"
    return len(text) <= 200 and bool(re.fullmatch(pattern, text, re.ASCII))


def split_variant(hub_id: str) -> tuple[str, str]:
    """Returns the repository of a Hub id, and its GGUF variant or an empty string."""
    repository, _, variant = hub_id.partition(":")
    return (repository, variant) if is_hub_id(hub_id) else (hub_id, "")


def require(rule: object, cure: str) -> None:
    if not rule:
        raise ValueError(cure)  # msgspec adds the path of the field.


def _check_sub_path(path: str) -> None:
    require(
        not path.startswith("/") and ".." not in path.split("/"),
        "write a subPath inside the volume, with no leading / and no ..",
    )


class SpecSection(
    msgspec.Struct, rename="camel", frozen=True, forbid_unknown_fields=True, omit_defaults=True
):
    """The base of all spec types. `msgspec.to_builtins` gives the JSON form, without defaults."""


class SecretRef(SpecSection, frozen=True):
    name: Text
    key: Text = "token"


class ClaimSource(SpecSection, frozen=True):
    claim_name: Text
    read_only: bool = False


class HostPathSource(SpecSection, frozen=True):
    path: str
    type: Literal["Directory", "DirectoryOrCreate"] | None = None

    def __post_init__(self) -> None:
        require(self.path.startswith("/"), "write the whole path, beginning with /")


class NfsSource(SpecSection, frozen=True):
    server: Text
    path: str
    read_only: bool = False

    def __post_init__(self) -> None:
        require(self.path.startswith("/"), "write the whole path, beginning with /")


class VolumeSpec(SpecSection, frozen=True):
    persistent_volume_claim: ClaimSource | None = None
    host_path: HostPathSource | None = None
    nfs: NfsSource | None = None
    sub_path: str = ""

    def __post_init__(self) -> None:
        require(
            [self.persistent_volume_claim, self.host_path, self.nfs].count(None) == 2,
            "set exactly one of persistentVolumeClaim, hostPath and nfs",
        )
        _check_sub_path(self.sub_path)


class CacheSpec(SpecSection, frozen=True):
    storage_class_name: Text | None = None
    host_path: str | None = None
    size: Size | None = None

    def __post_init__(self) -> None:
        if self.host_path is None:
            return
        require(self.host_path.startswith("/"), "write the whole hostPath, beginning with /")
        require(
            not self.storage_class_name, "storageClassName and hostPath are both set; remove one"
        )
        require(self.size is None, "a hostPath has no size; remove size")


class ModelSpec(SpecSection, frozen=True):
    id: str | None = None
    volume: VolumeSpec | None = None
    revision: Annotated[str, Meta(min_length=1, max_length=255)] = "main"
    token_secret_ref: SecretRef | None = None
    cache: CacheSpec = field(default_factory=CacheSpec)
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["none", "int8", "int4"] = "none"
    kv_cache_dtype: Literal["auto", "int8"] | None = None
    """The CRD has no default, which an older operator would find in every cluster."""

    def __post_init__(self) -> None:
        if self.volume is None:
            require(self.id, "set model.id to a Hub id, or model.volume to where the model is")
            require(
                is_hub_id(self.id or ""),
                "write a Hub id such as Qwen/Qwen3-32B; for a folder, use model.volume",
            )
            return
        require(self.id is None, "model.id and model.volume are both set; remove one")
        require(self.revision == "main", "a volume has no revisions; remove model.revision")
        require(self.cache == CacheSpec(), "a volume is read in place; remove model.cache")


class DraftSpec(SpecSection, frozen=True):
    id: str | None = None
    revision: Annotated[str, Meta(min_length=1, max_length=255)] = "main"
    sub_path: Text | None = None
    """A folder or GGUF file on the model's volume."""

    def __post_init__(self) -> None:
        if self.sub_path is None:
            require(self.id, "set draft.id to a Hub id, or draft.subPath to a folder on the volume")
            require(
                is_hub_id(self.id or ""),
                "write a Hub id such as Qwen/Qwen3-0.6B; for a folder, use draft.subPath",
            )
            return
        require(self.id is None, "draft.id and draft.subPath are both set; remove one")
        require(self.revision == "main", "a volume has no revisions; remove draft.revision")
        _check_sub_path(self.sub_path)


class AdapterSpec(SpecSection, frozen=True):
    name: str
    """What a request gives as its `model`."""
    id: str | None = None
    revision: Annotated[str, Meta(min_length=1, max_length=255)] = "main"
    sub_path: Text | None = None
    """A folder on the model's volume."""

    def __post_init__(self) -> None:
        require(
            re.fullmatch(ADAPTER_NAME, self.name),
            "name an adapter with a letter or digit, and up to 62 more letters, digits or ._:/-",
        )
        require(
            f"{self.revision}{self.sub_path}".isprintable(),
            "write an adapter's revision and subPath on one line",
        )
        if self.sub_path is None:
            require(self.id, "give an adapter a Hub id, or a subPath on the model's volume")
            require(
                is_hub_id(self.id or "") and re.fullmatch("[^:]+/[^:]+", self.id or ""),
                "write a Hub id such as org/sql-lora; for a folder, use subPath",
            )
            return
        require(self.id is None, "an adapter's id and subPath are both set; remove one")
        require(self.revision == "main", "a volume has no revisions; remove the adapter's revision")
        _check_sub_path(self.sub_path)


class Toleration(SpecSection, frozen=True):
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: Literal["", "NoSchedule", "PreferNoSchedule", "NoExecute"] = ""
    toleration_seconds: int | None = None

    def __post_init__(self) -> None:
        if self.operator == "Exists":
            require(not self.value, "Exists matches any value; remove value, or use operator Equal")
        else:
            require(self.key, "name a key, or set operator to Exists to tolerate every taint")
        require(
            self.toleration_seconds is None or self.effect == "NoExecute",
            "set effect to NoExecute, or remove tolerationSeconds",
        )


class NodeSettings(SpecSection, frozen=True):
    memory: Size | None = None
    """The memory of one GPU, which overrides the node's labels."""
    layers: Annotated[str, Meta(pattern=r"^[0-9]{1,6}(-[0-9]{1,6})?$")] | None = None
    """Pins the node to exactly these layers."""


class PlacementSpec(SpecSection, frozen=True):
    objective: Objective = "latency"
    min_stages: Count = 1
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    allow_cpu: bool = field(default=False, name="allowCPU")
    nodes: dict[str, NodeSettings] = {}
    grace_period_seconds: Annotated[int, Meta(ge=0, le=86400)] = 10
    expert_offload: bool = False
    tensor_parallel: Annotated[int, Meta(ge=1, le=64)] | None = None
    """The CRD has no default, which would change the placement's digest in every cluster."""
    cpu_only: bool = False

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1


class KeyRef(SecretRef, frozen=True):
    key: Text = "key"


class ApiSpec(SpecSection, frozen=True):
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] = "ClusterIP"
    key_secret_ref: KeyRef | None = None
    service_annotations: dict[str, str] = {}


class RolloutSpec(SpecSection, frozen=True):
    surge: bool = True
    drain_timeout_seconds: Annotated[int, Meta(ge=0, le=86400)] = 600


class ScaleUpSpec(SpecSection, frozen=True):
    gpu_memory: Size
    max_gpus: Annotated[int, Meta(ge=1, le=256)] = field(default=8, name="maxGPUs")


Env = list[dict[Literal["name", "value", "valueFrom"], Any]]


def check_env(env: Env) -> None:
    for variable in env:
        require(
            isinstance(variable.get("name"), str) and isinstance(variable.get("value", ""), str),
            "give each of env a name, and put a value such as 1 or true in quotes",
        )
        require(len(variable) < 3, "value and valueFrom are both set in env; remove one")
    require(
        len({variable["name"] for variable in env}) == len(env),
        "env sets a variable twice; remove one",
    )


RESERVED_FLAGS = re.compile(
    "(--(model|revision|dtype|quantization|context|concurrency|topology|name|address|api"
    "|probe-address|api-key|api-key-file|cluster-key|ui-auth|kv-cache-dtype|kv-cache-tokens"
    "|expert-offload|draft|draft-revision|tensor-parallel|adapter|host|port))(=|$)"
)
"""The plan or the Services depend on these flags, or they would put a secret in an argument
list."""


class PodSettings(SpecSection, frozen=True):
    """Lists and maps that go into a pod unchanged keep the form that Kubernetes gives them."""

    image: Text | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    image_pull_secrets: list[dict[Literal["name"], Text]] = []
    env: Env = []
    resources: dict[Literal["requests", "limits"], dict[str, int | Quantity]] = {}
    runtime_class_name: str | None = None
    priority_class_name: str | None = None
    annotations: dict[str, str] = {}
    labels: dict[str, str] = {}
    args: list[str] = []
    security_context: dict[str, Any] | None = None
    """If it is given, even empty, the operator sets no user or group id."""
    service_account_name: Text | None = None

    def __post_init__(self) -> None:
        require(
            not any(map(RESERVED_FLAGS.match, self.args)),
            "args has a flag that the operator sets or that holds a secret; use its field of the "
            "spec, or env with a secretKeyRef",
        )
        require(all(self.image_pull_secrets), "give each of imagePullSecrets a name")
        require(
            not any(key.startswith(f"{GROUP}/") for key in self.labels)
            and "app.kubernetes.io/component" not in self.labels,
            f"the operator sets app.kubernetes.io/component and the labels of {GROUP}; "
            "use other keys",
        )
        check_env(self.env)
        require(
            not any(
                key.startswith("nvidia.com/") for keys in self.resources.values() for key in keys
            ),
            "the plan hands out the GPUs; remove nvidia.com/gpu and its like, and raise "
            "placement.minStages to use more of them",
        )


class MasterSettings(PodSettings, frozen=True):
    node_selector: dict[str, str] = {}
    tolerations: tuple[Toleration, ...] = ()
    affinity: dict[str, Any] = {}


SpanGroup = Literal["request", "stages", "steps", "reconcile", "text", "all", "default", "none"]
Label = Annotated[str, Meta(max_length=256, pattern=r"^[^\x00-\x1f]*$")]


class TelemetrySpec(SpecSection, frozen=True):
    otlp_endpoint: Annotated[str, Meta(max_length=2048)] = ""
    span_groups: Annotated[tuple[SpanGroup, ...], Meta(max_length=16)] = ()
    run_id: Label = ""
    user_id: Label = ""

    def __post_init__(self) -> None:
        require(
            re.fullmatch(r"(https?://[][\w.:-]+(/[^\s?#]*)?)?", self.otlp_endpoint, re.ASCII),
            "write otlpEndpoint like http://collector:4317, with no password or query",
        )
        require(
            not re.search("/v1/(traces|metrics|logs)/?$", self.otlp_endpoint),
            "each signal's path is added to otlpEndpoint; remove /v1/ and what follows",
        )

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that give a process these settings."""
        values = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.otlp_endpoint,
            "CAKE_SPAN_GROUPS": ",".join(self.span_groups),
            "CAKE_RUN_ID": self.run_id,
            "CAKE_USER_ID": self.user_id,
        }
        return {name: value for name, value in values.items() if value}


class ClusterSpec(SpecSection, frozen=True):
    model: ModelSpec
    context: Count | None = None
    concurrency: Count = 4
    replicas: Annotated[int, Meta(ge=0, lt=2**31)] = 1
    placement: PlacementSpec = field(default_factory=PlacementSpec)
    api: ApiSpec = field(default_factory=ApiSpec)
    worker: PodSettings = field(default_factory=PodSettings)
    master: MasterSettings = field(default_factory=MasterSettings)
    telemetry: TelemetrySpec | None = None
    rollout: RolloutSpec = field(default_factory=RolloutSpec)
    scale_up: ScaleUpSpec | None = None
    idle_seconds: Count | None = None
    draft: DraftSpec | None = None
    adapters: Annotated[tuple[AdapterSpec, ...], Meta(max_length=MAX_ADAPTERS)] = ()

    def __post_init__(self) -> None:
        require(
            self.model.volume or not (self.draft and self.draft.sub_path),
            "draft.subPath is on the model's volume; set model.volume, or use draft.id",
        )
        require(
            self.model.volume or not any(adapter.sub_path for adapter in self.adapters),
            "an adapter's subPath is on the model's volume; set model.volume, or use its id",
        )
        names = {adapter.name for adapter in self.adapters}
        require(len(names) == len(self.adapters), "two adapters have one name; rename one")
        require(self.model.id not in names, "an adapter has the model's own name; rename it")
        sources = self.model, self.draft, *self.adapters
        require(
            any(source and source.id for source in sources) or not self.model.token_secret_ref,
            "a volume needs no Hub token; remove model.tokenSecretRef",
        )
        require(
            not (self.placement.cpu_only and (self.scale_up or self.placement.expert_offload)),
            "placement.cpuOnly takes no GPU; remove scaleUp and placement.expertOffload",
        )

    @property
    def wants_images(self) -> bool:
        """Whether plans count the vision tower, if the model has one. Ranks serve no images."""
        return NO_IMAGES not in self.master.args and self.placement.ranks == 1


Spec = TypeVar("Spec", bound=SpecSection)


def parse_spec(spec: object) -> ClusterSpec:
    return parse_as(ClusterSpec, spec)


def parse_as(root: type[Spec], spec: object) -> Spec:
    try:
        return msgspec.convert(_without_nulls(spec), root)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$", "`spec")
        misspelt = re.match("Invalid enum|Object contains unknown", problem)
        if misspelt and (known := _known(root, problem)):
            problem += f"; choose from {', '.join(known)}"
        raise CakeError(f"the spec is not valid: {problem}", "InvalidSpec") from None


def _known(root: type[SpecSection], problem: str) -> list[str]:
    """The valid fields or values at the path that a msgspec error message ends with."""

    def unwrap(kind: Any) -> Any:
        return getattr(kind, "types", [getattr(kind, "item_type", kind)])[0]

    kind: Any = msgspec.inspect.type_info(root)
    path = re.search(r"`spec([\w.\[\]]*)`$", problem)
    for name in re.findall(r"\.(\w+)|\[\.\.\.\]", path[1] if path else ""):
        fields = {field.encode_name: field.type for field in getattr(kind, "fields", ())}
        kind = unwrap(fields.get(name) if name else getattr(kind, "value_type", None))
    if isinstance(kind, msgspec.inspect.StructType):
        return [field.encode_name for field in kind.fields]
    return [value for value in getattr(getattr(kind, "key_type", kind), "values", ()) if value]


def _without_nulls(value: object) -> object:
    """Drops null values, which the API server also treats as absent."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value

"""The typed status of each resource. The fields are those of the CRDs in crds/.

`read_status` parses a status and `msgspec.to_builtins` gives the JSON to write. A field that the
CRD does not require has a default, and unknown fields are ignored, so a partial status or one that
a newer operator wrote still parses.
"""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import field


class StatusSection(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    """The base of all status types. A field that has its default value is not written."""


class Condition(StatusSection, frozen=True):
    type: str
    status: str
    reason: str
    message: str
    last_transition_time: str
    observed_generation: int | None = None


class ResourceStatus(StatusSection, frozen=True):
    """The fields that every resource has."""

    observed_generation: int | None = None
    phase: str = ""
    conditions: list[Condition] = []

    def condition(self, name: str) -> Condition | None:
        return next((each for each in self.conditions if each.type == name), None)

    def is_true(self, name: str) -> bool:
        found = self.condition(name)
        return found is not None and found.status == "True"

    def transition_time(self, name: str, value: str, now: str) -> str:
        """The `lastTransitionTime` that a condition has if it is now set to `value`."""
        old = self.condition(name)
        return old.last_transition_time if old and old.status == value else now


class StageStatus(StatusSection, frozen=True):
    """One worker of the plan. The fields with a default factory are written even when empty."""

    name: str = ""
    """The name of the worker's StatefulSet."""
    pipeline: int = field(default_factory=int)
    node: str = ""
    product: str = field(default_factory=str)
    resource: str = ""
    """The GPU resource that the pod requests, which is empty on a CPU."""
    layers: str = ""
    memory_bytes: int = field(default_factory=int)
    used_bytes: int = field(default_factory=int)
    ready: bool = field(default_factory=bool)
    shared: bool = False
    """Whether the KV cache leaves the rest of the GPU's memory to others."""
    host_bytes: int = 0
    """The experts that stay in the node's memory."""
    tensor_parallel: int = 0
    """The stage's GPUs, or its processes on a CPU, if several. The sizes are those of one."""
    draft_bytes: int = 0
    """The draft model's part of `used_bytes`, on the stage that has it."""
    vision_bytes: int = 0
    """The vision tower's part of `used_bytes`, on a first stage that has room for it."""

    @property
    def ranks(self) -> int:
        return self.tensor_parallel or 1


class AdapterStatus(StatusSection, frozen=True):
    """An entry of `spec.adapters`, with what the inspection has found."""

    name: str
    id: str = ""
    revision: str = ""
    sub_path: str = ""
    commit: str = ""
    rank: int = 0


class InspectionStatus(StatusSection, frozen=True):
    source: str = ""
    """A digest of the spec's fields that name the checkpoint."""
    shape: dict[str, Any] = {}
    """A ModelShape as JSON. It is parsed later, since another version may have written it."""
    image: str = ""
    """The runtime image that made the report. Release 0.1.0 did not record it."""
    draft_source: str = ""
    draft: dict[str, Any] = {}
    """Like `source` and `shape`, for the draft model."""
    adapters: list[AdapterStatus] = []
    adapter_weights: int = 0
    adapters_text_only: bool = False
    """Whether they were checked for masters that take no images, and so may change the tower."""


class RuntimeImageStatus(StatusSection, frozen=True, omit_defaults=False):
    name: str
    pull_policy: str
    served: bool = False


class LostStatus(StatusSection, frozen=True):
    """A stage or a pod on a lost node."""

    name: str
    node: str
    reason: str
    since: str
    """When the grace period began."""


class DrainingStatus(StatusSection, frozen=True):
    """A pipeline that is out of the Service, from before it is stopped until it serves again."""

    pipeline: int
    since: str


class MemoryCorrection(StatusSection, frozen=True):
    """A node that has less memory than its labels say."""

    node: str
    usable_bytes: int | None = None
    """The free memory that a worker found."""
    card_bytes: int | None = None
    """The memory of the node's smallest GPU."""


class LinkStatus(StatusSection, frozen=True):
    node: str
    delay_milliseconds: int
    """From a master to the node. It changes only if a measurement is far from it."""


class BottleneckStatus(StatusSection, frozen=True):
    pipeline: int
    stage: str
    node: str
    part: str
    message: str


class SkippedStatus(StatusSection, frozen=True):
    node: str = ""
    reason: str = ""


class SleepStatus(StatusSection, frozen=True):
    since: str
    gave_way_to: str = ""
    """The cluster that needed the GPUs, such as `CakeCluster ml/chat`."""


class ClusterStatus(ResourceStatus, frozen=True):
    endpoint: str = ""
    revision: str = ""
    inspection: InspectionStatus | None = None
    placement_digest: str = ""
    """The placement that `stages` were planned for. `kubectl cake replan` removes it."""
    runtime_image: RuntimeImageStatus | None = None
    cluster_key_secret: str = ""
    lost: list[LostStatus] = []
    corrections: list[MemoryCorrection] = []
    replicas: int | None = None
    ready_replicas: int | None = None
    selector: str = ""
    ready_stages: str = ""
    stages: list[StageStatus] = []
    bottlenecks: list[BottleneckStatus] = []
    stopped_stages: list[StageStatus] = []
    """The plan to return to after a scale to zero, or after sleep."""
    skipped: list[SkippedStatus] = []
    notes: list[str] = []
    feature_level: int = 0
    draining: list[DrainingStatus] = []
    context: int = 0
    context_digest: str = ""
    """The settings that `context` was chosen for. It is kept for as long as they stay."""
    served_context: int = 0
    """The longest context with which the cluster has been ready under those settings."""
    sleep: SleepStatus | None = None
    waiting_for: list[str] = []
    """While requests wait for the cluster: the holders of the GPUs that it needs."""
    keyed: bool = False
    """Whether the masters last reported an API key that the spec does not show."""
    links: list[LinkStatus] = []
    adapters: list[AdapterStatus] = []
    """Those that the plan has room for. They stay while an edit of the spec's is refused."""
    adapter_weights: int = 0
    """Their `Workload.adapter_weights`."""
    task: str = ""
    """`embed` or `rerank`, for a model that generates no text."""
    images: bool = False
    """Whether every master that serves takes images."""


class GatewayModel(StatusSection, frozen=True):
    name: str
    phase: str = ""
    waiting_for: list[str] = []


class CakeGatewayStatus(ResourceStatus, frozen=True):
    endpoint: str = ""
    replicas: int | None = None
    ready_replicas: int | None = None
    selector: str = ""
    models: list[GatewayModel] = []
    ready_models: str = ""
    sleeping_models: int | None = None
    runtime_image: RuntimeImageStatus | None = None
    peer_key_secret: str = ""
    notes: list[str] = []


class JobGpus(StatusSection, frozen=True):
    resource: str
    count: int


class JobStatus(ResourceStatus, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    nodes: list[str] = []
    gpus: JobGpus | None = None
    """The GPUs that the job holds on each of `nodes`."""
    job_uid: str = field(default="", name="jobUID")


Status = TypeVar("Status", bound=ResourceStatus)


def read_status(manifest: Mapping[str, Any], kind: type[Status]) -> Status:
    return msgspec.convert(manifest.get("status") or {}, kind)


def read_stages(
    stages: Iterable[StageStatus | Mapping[str, Any]], pipeline: int = 0
) -> list[StageStatus]:
    """Parses those stages that are JSON. One that names no pipeline belongs to `pipeline`."""
    return [
        s
        if isinstance(s, StageStatus)
        else msgspec.convert({"pipeline": pipeline, **s}, StageStatus)
        for s in stages
    ]


def describe_split(stages: Iterable[StageStatus]) -> str:
    return ", ".join(
        f"{stage.layers} on {stage.node}"
        + f" in {stage.ranks} ranks" * (stage.ranks > 1)
        + " beside the draft model" * bool(stage.draft_bytes)
        for stage in stages
    )

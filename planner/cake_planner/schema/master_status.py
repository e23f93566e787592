"""The response of a master's `/status`. The operator reads it, so it holds nothing secret."""

import hashlib
from typing import Literal

import msgspec

API_PORT = 8080
LINK_PORT = 10128
PROBE_PORT = 10129

MasterState = Literal["connecting", "loading", "ready", "failed", "draining"]
Task = Literal["generate", "embed", "rerank"]


class WorkerStatus(msgspec.Struct, rename="camel", kw_only=True):
    name: str
    host: str
    description: str = ""
    """Copied from the topology, where the operator writes the node's name."""
    layers: str = ""
    """Inclusive ranges, joined by commas."""
    state: MasterState = "connecting"
    message: str = ""
    progress: float = 0.0
    """The fraction of the worker's weights that is loaded."""
    device: str = ""
    memory_bytes: int = 0
    """The total memory of the worker's device."""
    available_bytes: int = 0
    """The device's free memory before any weights were loaded."""
    used_bytes: int = 0
    """The size of the worker's weights and KV cache."""
    busy: float = 0.0
    """The fraction of the last second that the worker spent computing."""
    link_busy: float = 0.0
    """The fraction of the last second spent sending the worker's output to the next stage."""
    own: bool = False
    """Whether the master started this worker itself, on its own host."""
    backend: str = ""
    hostname: str = ""
    os: str = ""
    tflops: float = 0.0
    """Copied from the topology. Planning does not use it."""
    lost_paths: dict[str, str] = {}
    """Each fast path that the model supports but the device cannot use, with the cause."""
    link_seconds: float = 0.0
    """Half the shortest round trip from the master to this worker, or 0 before one is measured."""


class Bottleneck(msgspec.Struct, frozen=True):
    stage: str
    part: Literal["stage", "link"]
    """A link is identified by the stage that sends on it."""
    share: float
    """The fraction of the pipeline's recent working time in which this part was busy."""
    message: str
    """The message has no figures, so it changes only when the bottleneck moves."""


class MasterStatus(msgspec.Struct, rename="camel", kw_only=True):
    state: MasterState
    reason: str = ""
    """Why the master is not ready, as one CamelCase word."""
    message: str = ""
    recovering: bool = False
    """Whether an earlier route has served and its replacement is not complete yet."""
    model: str = ""
    dtype: str = ""
    context: int = 0
    topology: str = ""
    """The `topology_digest` of the file that this state refers to."""
    stages: list[WorkerStatus] = []
    running: int = 0
    waiting: int = 0
    kv_blocks: int = 0
    free_kv_blocks: int = 0
    bottleneck: Bottleneck | None = None
    next_route: "MasterStatus | None" = None
    """While this route serves and the workers of a newer topology load: how far they are."""
    feature_level: int = 0
    open: int = 0
    """The API requests that are being received, prepared or answered."""
    idle_seconds: float | None = None
    """The time since the last request ended, or else since the model was first ready. It is 0 until
    then and while a request is open, and None below `FeatureLevel.GATEWAY`."""
    hostname: str = ""
    process: str = ""
    """A random id, which changes when the master restarts."""
    keyed: bool = False
    """Whether the API needs a key."""
    fingerprint: dict[str, str] = {}
    """What must be equal for another master to go on with this one's replies."""
    draft: "MasterStatus | None" = None
    """The draft model, whose state does not affect the master's."""
    task: Task = "generate"
    adapters: list[str] = []
    """The names of the LoRA adapters, which a request gives as its `model`."""
    images: bool = False
    """Whether the first stage holds a vision tower."""
    notes: list[str] = []
    """What the checkpoint offers and the master does not serve, with the way out."""


def topology_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]

"""The file that tells a gateway its models. The operator writes it, so it holds nothing secret.

A gateway may be of another release than the operator, so it ignores fields that it does not know.
"""

import msgspec

from cake_planner.schema.master_status import Task


class BackendEntry(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    url: str
    """The master's API, without a path."""
    hostname: str = ""
    """A master that reports another hostname is not used, since a pod's IP address is reused."""
    standby: bool = False
    """Whether it gets requests only while no other backend is ready. That suits a pipeline which a
    rollout is draining, and a cluster's Service, which finds a new master without the operator."""


class ModelEntry(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    name: str
    aliases: tuple[str, ...] = ()
    """Other names, such as the model's id. Several models may share one."""
    backends: tuple[BackendEntry, ...] = ()
    keyed: bool = False
    """Whether its masters need an API key."""
    key_files: tuple[str, ...] = ()
    """The gateway's copies of the masters' key files. One that is missing holds no key."""
    context: int = 0
    """The context length to list while no master answers, if it is known."""
    asleep: bool = False
    message: str = ""
    """Why no master is ready. A request that has waited too long gets it in its error."""
    failed: bool = False
    """Whether waiting is useless, so that new requests get `message` at once."""
    adapters: tuple[str, ...] = ()
    """The names of its LoRA adapters, so that a request for one wakes the model."""
    task: Task | None = None
    """None while it is unknown. A request for another task is refused, and wakes nothing."""
    images: bool = False


class RoutingTable(msgspec.Struct, rename="camel", frozen=True, omit_defaults=True):
    models: tuple[ModelEntry, ...] = ()
    peers: tuple[str, ...] = ()
    """The URLs of all the gateway's replicas, which share their stored responses."""

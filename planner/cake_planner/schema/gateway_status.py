"""The response of a gateway's `/status`, in which the operator reads the demand for each model."""

from typing import Literal

import msgspec

ModelState = Literal["ready", "starting", "asleep", "failed"]


class ModelStatus(msgspec.Struct, rename="camel", kw_only=True):
    name: str
    state: ModelState = "starting"
    message: str = ""
    ready_backends: int = 0
    open: int = 0
    """The authorised requests that have not ended, with those that wait."""
    waiting: int = 0
    """The requests that wait for a master. Any of them wakes a model that is asleep."""
    resuming: int = 0
    """The requests that have lost their master, and have not got further at another yet."""
    idle_seconds: float | None = None
    """The time since the last request ended: 0 while one is open, and None if there was none."""
    adapters: list[str] = []


class GatewayStatus(msgspec.Struct, rename="camel", kw_only=True):
    state: Literal["ready", "draining"] = "ready"
    routes: str = ""
    """The `topology_digest` of the routing table's file, as the gateway last read it."""
    models: list[ModelStatus] = []
    feature_level: int = 0

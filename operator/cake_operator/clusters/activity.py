"""A cluster's recent requests, as its masters and its gateways report them. Pure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from cake_operator.clusters.live import LivePipeline
from cake_planner.schema.gateway_status import ModelStatus


@dataclass(frozen=True)
class Activity:
    waiting: bool = False
    """Whether a request waits at a gateway."""
    idle_seconds: float = 0.0
    """It is 0 while a request is open, or might be, and infinite if none is known."""
    is_loading: bool = False
    """Whether no master has served yet."""


def activity_of(
    pipelines: Iterable[tuple[LivePipeline, float]], models: Iterable[tuple[ModelStatus, float]]
) -> Activity:
    """Each pipeline and each gateway pod's entry comes with the age of its report, in seconds."""
    idle, waiting, is_loading = [math.inf], False, True
    for model, age in models:
        waiting |= model.waiting > 0
        if model.open or model.waiting:
            idle.append(0)
        elif model.idle_seconds is not None:
            idle.append(model.idle_seconds + age)
    for pipeline, age in pipelines:
        answer = pipeline.answer
        if answer and (answer.open or answer.running or answer.waiting):
            idle.append(0)
        if pipeline.has_served or (answer and answer.state == "ready"):
            is_loading = False
            # A master that is in its Service and does not say how idle it is may have requests.
            idle.append(answer.idle_seconds + age if answer and answer.idle_seconds else 0)
    return Activity(waiting, max(min(idle), 0), is_loading)

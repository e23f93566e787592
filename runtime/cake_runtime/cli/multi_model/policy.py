"""Decides which models to load and to unload. Pure, and level-triggered."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Memory = tuple[int, ...]
"""The bytes that one model takes of each of the machine's memories."""
Fit = Callable[[str, tuple[Memory, ...]], Memory | None]
"""What the named model would take beside these others, or None if it does not fit there."""

TIME_SLICE_SECONDS = 10.0
"""How long a busy model keeps its memory while another waits for it. A model that took longer to
load keeps it for that long, so that at most half of the time goes into loading."""


@dataclass
class ModelState:
    name: str
    phase: Literal["unloaded", "loading", "ready", "stopping"] = "unloaded"
    memory: Memory = ()
    running: int = 0
    waiting: int = 0
    resuming: int = 0
    waiting_since: float = math.inf
    """Since when requests have waited for it to be loaded."""
    used_at: float = -math.inf
    started_at: float = 0.0
    ready_at: float = 0.0
    retry_at: float = -math.inf
    """After a failure, it is not loaded before this time."""
    preload: bool = False
    """Whether to load it without a request, if it fits as things are."""
    max_neighbours: float = math.inf
    """How many other models may stay loaded. It falls when a load runs out of memory."""

    @property
    def busy(self) -> bool:
        return self.running + self.waiting > 0


@dataclass
class Decision:
    load: dict[str, Memory] = field(default_factory=dict)
    unload: list[str] = field(default_factory=list)
    drain: list[str] = field(default_factory=list)
    """The models whose new requests must wait, so that their running ones come to an end."""
    needed_by: str = ""
    """The model that gets the memory, if they are not unloaded for being idle."""


def decide(
    models: Sequence[ModelState], fit: Fit, now: float, idle_seconds: float = math.inf
) -> Decision:
    """Only the longest wait is considered, so that small models cannot starve a large one."""
    loaded = [m for m in models if m.phase != "unloaded"]
    idle = [m for m in loaded if m.phase == "ready" and not m.busy]
    if expired := [m.name for m in idle if now - max(m.used_at, m.ready_at) >= idle_seconds]:
        return Decision(unload=expired)
    startable = [m for m in models if m.phase == "unloaded" and now >= m.retry_at]
    wanted = [m for m in startable if m.waiting]
    model = min(wanted, key=lambda m: (not m.resuming, m.waiting_since), default=None)
    for candidate in [model] if model else [m for m in startable if m.preload]:
        if memory := _room(candidate, loaded, fit):
            return Decision(load={candidate.name: memory})
    if not model:
        return Decision()
    victims = _victims(model, [m for m in loaded if m.phase != "stopping"], fit)
    if not all(_may_preempt(victim, model, now) for victim in victims):
        return Decision()
    names = [victim.name for victim in victims]
    if any(victim.running for victim in victims):
        return Decision(drain=names, needed_by=model.name)
    return Decision(unload=names, needed_by=model.name)


def _room(model: ModelState, others: Sequence[ModelState], fit: Fit) -> Memory | None:
    if len(others) > model.max_neighbours:
        return None
    memory = fit(model.name, tuple(m.memory for m in others))
    # A master places its layers by the memory that is free, and a loading model's still is.
    as_seen = fit(model.name, tuple(m.memory for m in others if m.phase != "loading"))
    return memory if memory == as_seen else None


def _victims(model: ModelState, loaded: Sequence[ModelState], fit: Fit) -> list[ModelState]:
    """The models that must go: the least recently used, and then the busy ones in their turn."""

    def keep_order(m: ModelState) -> tuple[bool, float]:
        return m.busy, m.started_at if m.busy else m.used_at

    kept: list[ModelState] = []
    for other in sorted(loaded, key=keep_order, reverse=True):
        if _room(model, [*kept, other], fit):
            kept.append(other)
    return [other for other in loaded if other not in kept]


def _may_preempt(victim: ModelState, model: ModelState, now: float) -> bool:
    if not victim.busy:
        return True
    time_slice = max(TIME_SLICE_SECONDS, victim.ready_at - victim.started_at)
    return victim.phase == "ready" and now - max(victim.ready_at, model.waiting_since) >= time_slice

"""Detects the stage or link that is the pipeline's bottleneck. Pure.

Every batch passes every stage and link, so their busy times are comparable. With one stream, the
busiest adds the most to each token's latency. With many streams, the others wait for it.
"""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from cake_planner.schema.master_status import Bottleneck, WorkerStatus

NAMED_AT = 1.4
"""A part is the bottleneck when it is this many times as busy as the other stages' mean."""
MARGIN = 1.15
"""Hysteresis: the current bottleneck's busy time is multiplied by this in each comparison."""
HALF_LIFE_SECONDS = 3.0
"""The half-life is counted in busy time, not wall time, so that short requests add up."""
EVIDENCE_SECONDS = 0.5
SETTLE_SECONDS = 3.0
"""How long a new verdict must hold before it is reported. Workers' reports lag by up to 1 s."""
LINGER_SECONDS = 30.0
"""How long a verdict outlasts the work, so that bursts do not each rewrite a cluster's status."""

_Part = tuple[str, Literal["stage", "link"]]


class BottleneckDetector:
    def __init__(self) -> None:
        self.bottleneck: Bottleneck | None = None
        self._busy: dict[_Part, float] = defaultdict(float)
        """Each part's busy seconds, with exponential decay."""
        self._working = self._idle = self._verdict_age = 0.0
        self._named: _Part | None = None
        self._proposed: _Part | None = None

    def observe(self, stages: Sequence[WorkerStatus], seconds: float) -> None:
        """Takes each stage's utilization over the last `seconds`, in the order of the route."""
        self._add(stages, seconds)
        if self._idle >= LINGER_SECONDS:
            self._busy.clear()
            self._working, self._named = 0.0, None
        verdict = self._verdict()
        self._verdict_age = self._verdict_age + seconds if verdict == self._proposed else 0.0
        self._proposed = verdict
        if self._verdict_age >= SETTLE_SECONDS:
            self._named = verdict
        self.bottleneck = self._describe(self._named, stages) if self._named else None

    def _add(self, stages: Sequence[WorkerStatus], seconds: float) -> None:
        shares: dict[_Part, float] = {}
        for stage in stages:
            shares[stage.name, "stage"], shares[stage.name, "link"] = stage.busy, stage.link_busy
        if not (most := max(shares.values(), default=0.0)):
            self._idle += seconds
            return
        kept = 0.5 ** (most * seconds / HALF_LIFE_SECONDS)
        self._idle, self._working = 0.0, kept * self._working + seconds
        for part, share in shares.items():
            self._busy[part] = kept * self._busy[part] + share * seconds

    def _verdict(self) -> _Part | None:
        scores = {
            part: s * (MARGIN if part == self._named else 1) for part, s in self._busy.items()
        }
        if max(scores.values(), default=0.0) < EVIDENCE_SECONDS:
            return None
        top = max(scores, key=scores.__getitem__)
        others = [s for part, s in self._busy.items() if part != top and part[1] == "stage"]
        return top if others and scores[top] >= NAMED_AT * fmean(others) else None

    def _describe(self, named: _Part, stages: Sequence[WorkerStatus]) -> Bottleneck:
        name, part = named
        if part == "stage":
            stage = name if "stage" in name.lower() else f"stage {name}"
            message = f"{stage} is the slowest; give it fewer layers or a faster device"
        else:
            message = f"the link {_link_name(name, stages)} is slower than any stage"
        return Bottleneck(name, part, round(self._busy[named] / self._working, 2), message)


def _link_name(name: str, stages: Sequence[WorkerStatus]) -> str:
    # A stage with several layer ranges may have several successors.
    if any("," in stage.layers for stage in stages):
        return f"out of {name}"
    names = [stage.name for stage in stages]
    if name == names[-1]:
        return f"from {name} through the master to {names[0]}"
    return f"from {name} to {names[names.index(name) + 1]}"

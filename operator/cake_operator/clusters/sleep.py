"""Decides when a cluster with `idleSeconds` sleeps, wakes, and may give way to another. Pure.

`preemption.py` chooses who gives way, and `sleep_tracker.py` connects the passes of the clusters.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from cake_operator.clusters.activity import Activity
from cake_operator.clusters.observed import Observed
from cake_operator.kube.kinds import ROLE_LABEL, condition_is_true, dig
from cake_planner.inventory.occupancy import ENDED
from cake_planner.schema.status import ClusterStatus, SleepStatus

GIVE_WAY_SECONDS = 3.0
"""A shorter pause is taken for the gap between one client's requests."""
LOADING_GIVE_WAY_SECONDS = 30.0
"""Leaves a client that gave up on a loading model the time to retry, before that work is lost."""
RECHECK_SECONDS = 2.0
STUCK_SECONDS = 60.0
"""Exceeds a worker's grace period, by which its final deletion moves `deletionTimestamp` back."""


@dataclass(frozen=True)
class SleepInputs:
    status: ClusterStatus
    now: datetime
    idle_seconds: int | None
    """The spec's value, or None if no gateway could wake the cluster."""
    activity: Activity
    is_listed: bool
    """Whether a pod of such a gateway answers the operator, and has the cluster in its table."""
    is_updating: bool = False
    """Whether pods of an earlier spec run. They could not come back if the new spec is bad."""
    holds_gpus: bool = False
    """Whether a worker has not ended yet, or the ledger still has its reservation."""
    asked_by: str = ""
    """The cluster that has chosen this one to give way."""


@dataclass(frozen=True)
class SleepDecision:
    asleep: SleepStatus | None = None
    is_wanted: bool = False
    """Whether requests wait for the cluster, so that others may have to give way."""
    sleeps_without_room: bool = False
    """Whether it has no pods and no requests, and so need not wait for GPUs that others hold."""
    idle_since: float | None = None
    """If it may give way, the Unix time of its last request."""
    recheck_seconds: float | None = None
    idle_holders: Sequence[str] = ()
    """The other clusters that may give way, longest idle first."""


AWAKE = SleepDecision()


def decide(inputs: SleepInputs) -> SleepDecision:
    status, activity = inputs.status, inputs.activity
    if status.sleep and inputs.holds_gpus:
        # If it woke now, it would find its old GPUs to be its own, and take them back.
        return SleepDecision(status.sleep, recheck_seconds=RECHECK_SECONDS)
    if inputs.idle_seconds is None or activity.waiting:
        return SleepDecision(is_wanted=activity.waiting)
    if status.sleep:
        return SleepDecision(status.sleep)
    if not (status.stages and inputs.is_listed):
        return SleepDecision(sleeps_without_room=inputs.is_listed)
    if inputs.is_updating or not activity.idle_seconds:
        return SleepDecision(recheck_seconds=RECHECK_SECONDS)

    idle = activity.idle_seconds
    until_sleep, until_offer = inputs.idle_seconds - idle, GIVE_WAY_SECONDS - idle
    if activity.is_loading:
        # A download may outlast idleSeconds, and a failed start must stay visible.
        until_sleep, until_offer = math.inf, LOADING_GIVE_WAY_SECONDS - idle
        idle = min(idle, _seconds_unready(status, inputs.now))
    since = inputs.now.timestamp() - idle if until_offer <= 0 else None
    if until_sleep <= 0 or (inputs.asked_by and since is not None):
        return SleepDecision(new_sleep(inputs.now, inputs.asked_by), idle_since=since)
    waits = [seconds for seconds in (until_sleep, until_offer) if 0 < seconds < math.inf]
    return SleepDecision(idle_since=since, recheck_seconds=min(waits, default=None))


def new_sleep(now: datetime, gave_way_to: str = "") -> SleepStatus:
    return SleepStatus(now.isoformat(timespec="seconds"), gave_way_to)


def has_workers(observed: Observed) -> bool:
    """A pod that is stuck, or on a lost node, is not waited for."""
    for pod in observed.pods:
        node = observed.node(dig(pod, "spec", "nodeName", default=""))
        end = dig(pod, "metadata", "deletionTimestamp")
        if (
            dig(pod, "metadata", "labels", ROLE_LABEL) == "worker"
            and dig(pod, "status", "phase") not in ENDED
            and condition_is_true(node or {}, "Ready")
            and not (end and _since(end, observed.now) > STUCK_SECONDS)
        ):
            return True
    return False


def _seconds_unready(status: ClusterStatus, now: datetime) -> float:
    ready = status.condition("Ready")
    return max(_since(ready.last_transition_time, now), 0) if ready else 0


def _since(timestamp: str, now: datetime) -> float:
    return (now - datetime.fromisoformat(timestamp)).total_seconds()

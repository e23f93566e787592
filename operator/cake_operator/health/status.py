"""Builds the status of a CakeCluster, and the Events for its changes."""

from msgspec import structs

from cake_operator.clusters import corrections
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.decision import Decision
from cake_operator.gateways.gateway import CakeGateway
from cake_operator.health.readiness import PROGRESS, Readiness
from cake_operator.kube.api import MANAGER
from cake_operator.kube.kinds import EVENT, Object
from cake_operator.kube.owner import Owner
from cake_operator.resources.objects import by_pipeline
from cake_planner.errors import CakeError
from cake_planner.schema.master_status import API_PORT
from cake_planner.schema.status import ClusterStatus, Condition, SleepStatus, describe_split

LONGEST_MESSAGE = 1024
STOPPED = CakeError("replicas is 0, so no pod runs; scale it up to serve again", "ScaledToZero")

SHORTAGES = {"NoFit", "NoGPULabels", "NodeLost", "Unschedulable", "ClaimNotFound", "SecretNotFound"}
"""Reasons that go away when a node, claim or Secret is added. Their phase is Pending."""


def status_of(
    cluster: CakeCluster,
    decision: Decision,
    readiness: Readiness,
    now: str,
) -> ClusterStatus:
    stages = [structs.replace(s, ready=s.name in readiness.stages) for s in decision.status.stages]
    endpoint, sleep = endpoint_of(cluster), decision.status.sleep
    no_pods = _asleep(sleep) if sleep else STOPPED
    # Falling asleep leaves the plan as it is, so it causes no Event about the split.
    plan = decision.status.stopped_stages if sleep else stages
    split = f"layers {describe_split(plan)}" if plan else str(no_pods)
    waiting = readiness.waiting
    # The plan serves with the last adapters while the spec's wait.
    has_served = bool(stages) and waiting in (None, decision.adapters)
    context = decision.status.context
    serving = f"serving at {endpoint}" + f" with a context of {context} tokens" * bool(context)
    done = ("Serving", serving) if stages else (no_pods.reason, str(no_pods))
    unplanned = decision.blocker or decision.shortfall or decision.adapters
    planned = condition_of(cluster, "Planned", unplanned, ("Planned", split), now)
    ready = condition_of(cluster, "Ready", waiting, done, now)
    # kstatus, which Helm and Flux follow, reads a true Ready as done and a true Stalled as failed.
    stalled = condition_of(cluster, "Stalled", None, (ready.reason, ready.message), now)
    image = decision.status.runtime_image
    return structs.replace(
        decision.status,
        observed_generation=cluster.manifest["metadata"]["generation"],
        phase=phase_of(ready.reason),
        conditions=[planned, ready, *[stalled] * (phase_of(ready.reason) == "Failed")],
        replicas=len(by_pipeline(stages)),
        ready_replicas=readiness.replicas,
        selector=",".join(f"{key}={value}" for key, value in cluster.selector("master").items()),
        endpoint=endpoint if stages else "",
        stages=stages,
        ready_stages=f"{sum(stage.ready for stage in stages)}/{len(stages)}" if stages else "",
        bottlenecks=readiness.bottleneck_statuses,
        images=readiness.images,
        notes=[*decision.status.notes, *readiness.notes],
        runtime_image=structs.replace(image, served=True) if image and has_served else image,
        served_context=max(decision.status.served_context, context * has_served),
    )


def endpoint_of(owner: Owner) -> str:
    return f"http://{owner.name}.{owner.namespace}.svc:{API_PORT}"


def _asleep(sleep: SleepStatus) -> CakeError:
    cause = f"gave way to {sleep.gave_way_to}" if sleep.gave_way_to else "has no requests"
    return CakeError(f"it {cause}, and sleeps until a request comes through a gateway", "Asleep")


def events_for(cluster: CakeCluster, status: ClusterStatus, now: str) -> list[Object]:
    """An Event for each new reason, new split and new memory correction, and for waking."""
    changes = corrections.new_warnings(cluster, status)
    if (slept := cluster.parsed_status.sleep) and not status.sleep and status.phase != "Stopped":
        changes["Waking"] = f"it has slept since {slept.since}"
    for new in status.conditions[:2]:  # Stalled only repeats Ready.
        old = cluster.parsed_status.condition(new.type)
        # The message of the reason Planned lists the split.
        if not old or (
            old.message != new.message if new.reason == "Planned" else old.reason != new.reason
        ):
            changes[new.reason] = new.message
    subject = cluster.reference | {"namespace": cluster.namespace}
    return [
        event_about(subject, reason, message, reason in ("Planned", "Waking", *PROGRESS), now)
        for reason, message in changes.items()
    ]


def event_about(subject: Object, reason: str, message: str, routine: bool, now: str) -> Object:
    return {
        "apiVersion": EVENT.api_version,
        "kind": EVENT.name,
        "metadata": {"generateName": f"{subject['name']}-", "namespace": subject["namespace"]},
        "involvedObject": subject,
        "type": "Normal" if routine else "Warning",
        "reason": reason,
        "message": message[:LONGEST_MESSAGE],
        "source": {"component": MANAGER},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def phase_of(reason: str) -> str:
    return PROGRESS.get(reason, "Pending" if reason in SHORTAGES else "Failed")


def condition_of(
    cluster: CakeCluster | CakeGateway,
    name: str,
    error: CakeError | None,
    success: tuple[str, str],
    now: str,
) -> Condition:
    reason, message = (error.reason, str(error)) if error else success
    value = str(error is None)
    since = cluster.parsed_status.transition_time(name, value, now)
    generation = cluster.manifest["metadata"]["generation"]
    return Condition(name, value, reason, message[:LONGEST_MESSAGE], since, generation)

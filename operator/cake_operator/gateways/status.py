"""Builds the status of a CakeGateway. Pure."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from cake_operator.clusters import images
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed
from cake_operator.gateways.adapter_names import adapter_names
from cake_operator.gateways.gateway import ROLE, CakeGateway
from cake_operator.gateways.objects import workload_name
from cake_operator.health.status import STOPPED, condition_of, endpoint_of, phase_of
from cake_operator.kube.kinds import DEPLOYMENT, condition_is_true, name_of
from cake_operator.resources.pods import Image
from cake_planner.errors import CakeError
from cake_planner.schema.gateway_status import GatewayStatus
from cake_planner.schema.status import CakeGatewayStatus, GatewayModel

MOST_CLASHES_NOTED = 16


def waiting_for(
    gateway: CakeGateway, observed: Observed, answers: Mapping[str, GatewayStatus | None]
) -> CakeError | None:
    """The first thing that keeps the gateway from being ready. Its models do not count."""
    wanted = gateway.parsed_spec.replicas
    workload = observed.workload(DEPLOYMENT, workload_name(gateway))
    pods = workload.current_pods if workload else []
    ready = [name_of(pod) for pod in pods if condition_is_true(pod, "Ready")]
    if workload and len(ready) < wanted:
        # The last entry has no pod, and so tells why the Deployment could not create one.
        states = [replace(workload, pods=own) for own in (*([pod] for pod in pods), [])]
        problem = next(filter(None, (state.problem for state in states)), None)
        return problem or CakeError(f"{len(ready)} of {wanted} pods are ready", "Starting")
    if silent := sorted(name for name in ready if wanted and not answers.get(name)):
        advice = "if this lasts, see that no NetworkPolicy keeps the operator from port 8080"
        return CakeError(f"{silent[0]} does not answer at /status; {advice}", "GatewayUnreachable")
    return None


def status_of(
    gateway: CakeGateway,
    clusters: Sequence[CakeCluster],
    observed: Observed,
    waiting: CakeError | None,
    default_image: Image,
    now: str,
) -> CakeGatewayStatus:
    is_serving = not waiting and bool(gateway.parsed_spec.replicas)
    serving = "Serving", f"serving at {endpoint_of(gateway)}"
    done = serving if is_serving else (STOPPED.reason, str(STOPPED))
    ready = condition_of(gateway, "Ready", waiting, done, now)
    stalled = condition_of(gateway, "Stalled", None, (ready.reason, ready.message), now)
    pods = [pod for pod in observed.pods if "deletionTimestamp" not in pod["metadata"]]
    statuses = {cluster.name: cluster.parsed_status for cluster in clusters}
    image = images.choose(gateway, observed, default_image)
    recorded = images.status_of(gateway, image)
    return CakeGatewayStatus(
        observed_generation=gateway.generation,
        phase=phase_of(ready.reason),
        conditions=[ready, *[stalled] * (phase_of(ready.reason) == "Failed")],
        endpoint=endpoint_of(gateway),
        replicas=len(pods),
        ready_replicas=sum(condition_is_true(pod, "Ready") for pod in pods),
        selector=",".join(f"{key}={value}" for key, value in gateway.selector(ROLE).items()),
        models=[GatewayModel(name, s.phase, s.waiting_for) for name, s in statuses.items()],
        ready_models=f"{sum(bool(s.ready_replicas) for s in statuses.values())}/{len(statuses)}",
        sleeping_models=sum(s.sleep is not None for s in statuses.values()),
        runtime_image=structs.replace(recorded, served=True)
        if recorded and is_serving
        else recorded,
        notes=[*_notes(gateway, clusters), *images.notes_on(gateway, image, default_image)],
    )


def _notes(gateway: CakeGateway, clusters: Sequence[CakeCluster]) -> Iterator[str]:
    if not clusters:
        yield f"the selector matches no CakeCluster in the namespace {gateway.namespace}"
    yield from adapter_names(clusters).clashes[:MOST_CLASHES_NOTED]
    if ignored := gateway.ignored_fields:
        yield f"this operator is older than the CRD, and ignores {', '.join(ignored)}"

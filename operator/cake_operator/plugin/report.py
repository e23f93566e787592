"""The output of `kubectl cake status`. Any field of a status may be stale or absent."""

from msgspec import structs
from rich.console import Console

from cake_operator.kube.kinds import (
    CLUSTER_LABEL,
    ROLE_LABEL,
    Object,
    condition,
    condition_is_true,
    dig,
    name_of,
)
from cake_operator.plugin.live import LiveCluster
from cake_operator.plugin.render import (
    draft_place,
    plain,
    product_of,
    show_notes,
    show_skipped,
    table,
    tower_place,
)
from cake_planner.errors import CakeError
from cake_planner.model.memory import GIB
from cake_planner.schema.status import ClusterStatus, read_status

_IS_IT_RUNNING = "if that lasts, see whether it runs: kubectl get pods -A | grep cake-operator"


def reports(live: LiveCluster, namespace: str | None, name: str | None) -> list[Object]:
    """Each cluster's status and pods, with warnings about what may be out of date."""
    clusters, unseen = live.clusters(namespace, name), []
    try:
        pods = live.cake_pods(namespace) if clusters else []
    except CakeError as error:
        pods, unseen = [], [f"pods are not shown: {error}"]
    return [
        {
            "name": name_of(cluster),
            "namespace": cluster["metadata"]["namespace"],
            "status": cluster.get("status", {}),
            "pods": [_summary(pod) for pod in pods if _belongs(pod, cluster)],
            "warnings": _staleness_warnings(cluster) + unseen,
        }
        for cluster in clusters
    ]


def show_report(console: Console, report: Object) -> None:
    status = read_status(report, ClusterStatus)

    def say(text: str, style: str = "") -> None:
        console.print(plain(text, style), soft_wrap=True)

    title = f"{report['namespace']}/{report['name']}: {status.phase or 'no status'}"
    if status.endpoint and status.is_true("Ready"):
        title += f" at {status.endpoint}"
    title += f" ({status.task})" * bool(status.task) + " (takes images)" * status.images
    say(title, "bold")
    for warning in report["warnings"]:
        say(f"Warning: {warning}", "yellow")
    if status.sleep and (ready := status.condition("Ready")) and ready.status == "True":
        say(f"Since {status.sleep.since}: {ready.message}")
    faults = (c for c in status.conditions if c.status != "True")
    for fault in dict.fromkeys(f"{c.reason}: {c.message}" for c in faults):
        say(fault, "red" if status.phase == "Failed" else "yellow")

    if status.stages:
        rows = table(">PIPELINE", "NODE", "PRODUCT", "LAYERS", ">USED", ">MEMORY", "READY")
        for stage in status.stages:
            place = (
                str(stage.pipeline),
                stage.node,
                product_of(stage.product, stage.ranks),
                stage.layers,
            )
            sizes = (f"{size / GIB:.1f}Gi" for size in (stage.used_bytes, stage.memory_bytes))
            rows.add_row(*map(plain, (*place, *sizes, "yes" if stage.ready else "no")))
        console.print("", rows)
    if pods := report["pods"]:
        rows = table("POD", "NODE", "STATE", ">RESTARTS")
        for pod in pods:
            rows.add_row(*(plain(str(pod[key])) for key in ("name", "node", "state", "restarts")))
        console.print("", rows)
    console.line(bool(status.stages or pods))
    for stage in status.stages:
        if stage.draft_bytes:
            where = draft_place(stage.node, stage.layers, stage.draft_bytes)
            say(f"Pipeline {stage.pipeline}: {where}")
        if stage.vision_bytes:
            say(f"Pipeline {stage.pipeline}: {tower_place(stage.node, stage.vision_bytes)}")
    for adapter in status.adapters:
        source = f"{adapter.id} at {adapter.commit[:12]}" if adapter.id else adapter.sub_path
        say(f"Adapter {adapter.name}: {source}, rank {adapter.rank}")
    for link in status.links:
        if link.delay_milliseconds:
            say(f"The link to {link.node} has a delay of {link.delay_milliseconds} ms")
    for bottleneck in status.bottlenecks:
        say(f"Bottleneck at {bottleneck.node}: {bottleneck.message}", "yellow")
    for pod in pods:
        if pod["message"]:
            say(f"{pod['name']}: {pod['message']}", "yellow")
    for lost in status.lost:
        say(f"Lost {lost.name} on {lost.node} at {lost.since}: {lost.reason}", "yellow")
    show_skipped(console, [structs.asdict(entry) for entry in status.skipped])
    show_notes(console, status.notes)


def _belongs(pod: Object, cluster: Object) -> bool:
    owner = pod["metadata"]["namespace"], pod["metadata"]["labels"][CLUSTER_LABEL]
    return owner == (cluster["metadata"]["namespace"], name_of(cluster))


def _staleness_warnings(cluster: Object) -> list[str]:
    observed = read_status(cluster, ClusterStatus).observed_generation
    if dig(cluster, "metadata", "deletionTimestamp"):
        return ["it is being deleted"]
    if observed in (None, -1):  # The CRD's default.
        return [f"the operator has not seen this cluster; {_IS_IT_RUNNING}"]
    if observed != cluster["metadata"]["generation"]:
        return [f"the operator has not seen the last edit; {_IS_IT_RUNNING}"]
    return []


def _summary(pod: Object) -> Object:
    containers = dig(pod, "status", "containerStatuses", default=[])
    state, message = _state(pod, containers)
    return {
        "name": name_of(pod),
        "role": pod["metadata"]["labels"].get(ROLE_LABEL, ""),
        "node": dig(pod, "spec", "nodeName", default=""),
        "state": state,
        "message": message,
        "restarts": sum(container["restartCount"] for container in containers),
    }


def _state(pod: Object, containers: list[Object]) -> tuple[str, str]:
    if dig(pod, "metadata", "deletionTimestamp"):
        return "Terminating", ""
    if condition_is_true(pod, "Ready"):
        return "Ready", ""
    if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
        return scheduled.get("reason", "Pending"), scheduled.get("message", "")
    for container in containers:
        if stop := dig(container, "state", "waiting") or dig(container, "state", "terminated"):
            # After a crash, the process's last output says more than the kubelet's back-off
            # message.
            detail = dig(container, "lastState", "terminated", "message") or stop.get("message", "")
            return stop.get("reason", "Waiting"), detail.strip().rpartition("\n")[2]
    status = pod.get("status", {})
    return status.get("reason") or status.get("phase", "Pending"), status.get("message", "")

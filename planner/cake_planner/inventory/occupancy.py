"""GPU occupancy: the GPUs that bound pods hold, or that CakeClusters and CakeJobs have reserved."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from cake_planner.inventory.resource_slices import allocated_devices, cards_of, is_claimed
from cake_planner.schema.job_spec import KIND as JOB_KIND
from cake_planner.schema.quantity import parse_quantity
from cake_planner.schema.spec import GROUP, KIND
from cake_planner.schema.status import ClusterStatus, JobStatus, StageStatus, read_status

VENDOR = "nvidia.com/"
JOB_LABEL = f"{GROUP}/job"
ENDED = ("Succeeded", "Failed")
"""The terminal phases of a pod, and of a CakeJob."""
_CLUSTER_LABEL = f"{GROUP}/cluster"

Object = Mapping[str, Any]


class GpuReservation(NamedTuple):
    holder: str
    """Such as `pod ml/train` or `CakeCluster ml/chat`."""
    units: int
    ours: bool = False

    @property
    def whole(self) -> bool:
        """Whether the holder needs all the memory of a time-sliced GPU, even with one share."""
        return self.holder.startswith((KIND, JOB_KIND))


@dataclass(frozen=True)
class GpuOccupancy:
    queues: Mapping[tuple[str, str], Sequence[GpuReservation]] = field(default_factory=dict)
    """The reservations by node and resource, in priority order: bound pods, jobs, plans by age."""
    own_plan: Sequence[StageStatus] = field(default=(), compare=False)
    """The `status.stages` of the cluster that is being planned."""
    bound: Mapping[tuple[str, str], int] = field(default_factory=dict, compare=False)
    """How many reservations at the head of each queue are those of bound pods or claims."""

    def seen_by(self, cluster: tuple[str, str], own_plan: Sequence[StageStatus]) -> "GpuOccupancy":
        """Marks the reservations of the cluster with this namespace and name as its own."""
        holder, queues = f"{KIND} {'/'.join(cluster)}", dict(self.queues)
        for place in self._places.get(holder, ()):
            queue = [hold._replace(ours=hold.holder == holder) for hold in queues[place]]
            pods = self.bound.get(place, 0)
            queues[place] = sorted(queue[:pods], key=lambda hold: not hold.ours) + queue[pods:]
        return GpuOccupancy(queues, own_plan, self.bound)

    def without(self, holders: Collection[str]) -> "GpuOccupancy":
        """The occupancy as it would be once these holders have gone."""
        gone, queues, bound = set(holders), {}, {}
        for place, queue in self.queues.items():
            if left := [hold for hold in queue if hold.holder not in gone]:
                pods = queue[: self.bound.get(place, 0)]
                queues[place], bound[place] = left, sum(hold.holder not in gone for hold in pods)
        return GpuOccupancy(queues, self.own_plan, bound)

    def granted(self, node: str, resource: str, units: int) -> list[GpuReservation]:
        """The reservations that get these units. A plan whose GPU is gone or taken gets none."""
        holds = []
        for hold in self.queues.get((node, resource), ()):
            if share := min(hold.units, units):
                holds.append(hold._replace(units=share))
                units -= share
        return holds

    @cached_property
    def by_node(self) -> Mapping[str, Mapping[str, Sequence[GpuReservation]]]:
        """The queues by node, and then by resource."""
        nodes: dict[str, dict[str, Sequence[GpuReservation]]] = {}
        for (node, resource), queue in self.queues.items():
            nodes.setdefault(node, {})[resource] = queue
        return nodes

    @cached_property
    def _places(self) -> Mapping[str, set[tuple[str, str]]]:
        places = defaultdict(set)
        for place, queue in self.queues.items():
            for hold in queue:
                places[hold.holder].add(place)
        return places


NOTHING_HELD = GpuOccupancy()


def held_gpus(
    pods: Iterable[Object],
    clusters: Iterable[Object],
    but: tuple[str, str] | None = None,
    jobs: Iterable[Object] = (),
    claims: Iterable[Object] = (),
) -> GpuOccupancy:
    """The `gpu_occupancy` of these objects as the API server lists them."""
    return gpu_occupancy(
        pods,
        ((each, read_status(each, ClusterStatus).stages) for each in clusters),
        ((each, read_status(each, JobStatus)) for each in jobs),
        but,
        claims,
    )


def gpu_occupancy(
    pods: Iterable[Object],
    clusters: Iterable[tuple[Object, Sequence[StageStatus]]],
    jobs: Iterable[tuple[Object, JobStatus]],
    but: tuple[str, str] | None,
    claims: Iterable[Object] = (),
) -> GpuOccupancy:
    """Each cluster comes with its planned stages, and each job with its status.

    `but` is the namespace and name of the cluster being planned, whose own GPUs are free to it.
    `claims` are ResourceClaims.
    """
    queues: dict[tuple[str, str], list[GpuReservation]] = defaultdict(list)
    bound: Counter[tuple[str, str, str]] = Counter()
    for pod in pods:
        node = pod.get("spec", {}).get("nodeName")
        if not node or not (requests := gpu_requests(pod)):
            continue
        holder = _holder(pod, "pod")
        for resource, units in requests.items():
            bound[holder, node, resource] += units
            queues[node, resource].append(GpuReservation(holder, units))
    for claim in claims:
        for place in allocated_devices(claim):
            queues[place].append(GpuReservation(_holder(claim, "ResourceClaim"), 1))
    for queue in queues.values():
        queue.sort(key=lambda hold: hold.holder)
    pod_counts = {place: len(queue) for place, queue in queues.items()}

    for each, status in sorted(jobs, key=lambda job: _key(job[0])):
        holder = f"{JOB_KIND} {'/'.join(_key(each))}"
        if (gpus := status.gpus) and status.phase not in ENDED:
            for node in status.nodes:
                if (unbound := gpus.count - bound[holder, node, gpus.resource]) > 0:
                    queues[node, gpus.resource].append(GpuReservation(holder, unbound))

    own_plan: Sequence[StageStatus] = ()
    # Every cluster sees the same order, so if two planned on one GPU, exactly one gives it up.
    for each, stages in sorted(
        clusters, key=lambda c: (c[0]["metadata"].get("creationTimestamp", ""), _key(c[0]))
    ):
        namespace, name = _key(each)
        own_plan = stages if (namespace, name) == but else own_plan
        holder = f"{KIND} {namespace}/{name}"
        planned = Counter((holder, s.node, gpu) for s in stages for gpu in _gpus_of(s))
        # Stages are matched to pods by count, so a renamed stage takes over the old pod's GPU.
        for (_, node, resource), units in planned.items():
            if (unbound := units - bound[holder, node, resource]) > 0:
                queues[node, resource].append(GpuReservation(holder, unbound))
    occupancy = GpuOccupancy(dict(queues), bound=pod_counts)
    return occupancy.seen_by(but, own_plan) if but else occupancy


def gpu_requests(pod: Object) -> Counter[str]:
    """The NVIDIA resources that the scheduler counts for a pod. A finished pod holds none.

    Init containers run one at a time before the others, but a sidecar among them keeps running.
    """
    status = pod.get("status") or {}
    # If DRA serves the extended resource, the pod's GPUs are counted with its ResourceClaim.
    if status.get("phase") in ENDED or status.get("extendedResourceClaimStatus"):
        return Counter()
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod.get("spec", {}).get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _requests(container)
        else:
            peak |= running + _requests(container)
    for container in pod.get("spec", {}).get("containers") or ():
        running += _requests(container)
    return running | peak


def _gpus_of(stage: StageStatus) -> list[str]:
    """The resource of each GPU that the stage takes."""
    if is_claimed(stage.resource):
        return cards_of(stage.resource)
    return [stage.resource] * stage.ranks if stage.resource else []


def _requests(container: Object) -> Counter[str]:
    resources = container.get("resources") or {}
    amounts = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return Counter({k: parse_quantity(v, k) for k, v in amounts.items() if k.startswith(VENDOR)})


def _holder(item: Object, kind: str) -> str:
    """Names the CakeCluster or CakeJob that a pod or claim belongs to, or else the object."""
    namespace, name = _key(item)
    labels = item["metadata"].get("labels") or {}
    cluster, job = labels.get(_CLUSTER_LABEL), labels.get(JOB_LABEL)
    return f"{KIND if cluster else JOB_KIND if job else kind} {namespace}/{cluster or job or name}"


def _key(item: Object) -> tuple[str, str]:
    return item["metadata"].get("namespace", "default"), item["metadata"]["name"]

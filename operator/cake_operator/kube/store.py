"""The informer cache, which lets a reconcile pass run without reading from the API server."""

from collections import defaultdict

from cake_operator.clusters.mixed_gpus import MixedGpuTracker
from cake_operator.health.pod_diagnostics import TELLING_EVENTS
from cake_operator.kube.kinds import (
    CLAIM,
    CLUSTER_LABEL,
    EVENT,
    GATEWAY_LABEL,
    JOB,
    KINDS,
    NODE,
    OWNED,
    POD,
    RESOURCE_SLICE,
    RUNTIME_CLASS,
    GatewayKey,
    JobKey,
    Kind,
    Object,
    dig,
    name_of,
)
from cake_operator.resources.profiles import DEFAULT_NAMESPACE
from cake_planner.inventory.occupancy import JOB_LABEL
from cake_planner.inventory.resource_slices import with_slices

REMEMBERED_DELETIONS = 4096

Index = dict[tuple[Kind, str, str], dict[str, Object]]


class ObjectStore:
    """Holds the newest version of each object, whether it came from a watch or from a write."""

    def __init__(self, own_namespace: str = DEFAULT_NAMESPACE) -> None:
        self.own_namespace = own_namespace
        self._by_kind: dict[Kind, dict[str, Object]] = defaultdict(dict)
        self._by_subject: Index = defaultdict(dict)
        self._by_name: Index = defaultdict(dict)
        self._versions: dict[str, int] = {}
        self._deleted: dict[str, int] = {}
        self._nodes: tuple[Object, ...] | None = None
        self._last_nodes: dict[str, Object] = {}
        self.mixed_gpus = MixedGpuTracker()

    def put(self, item: Object) -> bool:
        """Stores a version of an object. Returns whether anything that a pass reads has changed."""
        kind, uid, version = KINDS[item["kind"]], item["metadata"]["uid"], _version(item)
        if version <= self._versions.get(uid, self._deleted.get(uid, -1)):
            return False
        if kind is EVENT and item.get("reason") not in TELLING_EVENTS:
            return False
        self._versions[uid] = version
        kept, mixed = _trimmed(item), len(self.mixed_gpus.mixed)
        if kind is NODE:
            kept = self.mixed_gpus.steadied(kept)
        if kept == self._by_kind[kind].get(uid) and mixed == len(self.mixed_gpus.mixed):
            return False
        self._remove(kind, uid)
        self._by_kind[kind][uid] = kept
        for index, key in self._places(kept):
            index[key][uid] = kept
        return True

    def drop(self, item: Object) -> bool:
        """Removes an object and ignores late events about it. Returns whether it was stored."""
        kind, uid = KINDS[item["kind"]], item["metadata"]["uid"]
        self._deleted[uid] = max(_version(item), self._versions.pop(uid, -1))
        if len(self._deleted) > REMEMBERED_DELETIONS:
            del self._deleted[next(iter(self._deleted))]
        if kind is NODE:
            self.mixed_gpus.forget(name_of(item))
        return self._remove(kind, uid)

    def has(self, item: Object) -> bool:
        return item["metadata"]["uid"] in self._by_kind[KINDS[item["kind"]]]

    def find(self, kind: Kind, namespace: str, subject: str) -> list[Object]:
        """The objects of a kind that are labelled with a cluster's name, or the Events about a
        uid."""
        return list(self._by_subject.get((kind, namespace, subject), {}).values())

    def parts(self, kind: Kind, job: JobKey | GatewayKey) -> list[Object]:
        """The objects that are labelled with the name of a CakeJob or a CakeGateway."""
        return self.find(kind, job.namespace, str(job))

    def find_uid(self, kind: Kind, uid: str) -> Object | None:
        return self._by_kind[kind].get(uid)

    def get(self, kind: Kind, namespace: str, name: str) -> Object | None:
        # An older object of this name remains if its deletion was missed, so the latest one wins.
        return next(reversed(self._by_name.get((kind, namespace, name), {}).values()), None)

    def every(self, kind: Kind) -> list[Object]:
        return list(self._by_kind[kind].values())

    def present(self, kind: Kind, namespace: str) -> list[Object]:
        """A namespace's objects that are not being deleted, sorted by name."""
        own = {name_of(i): i for i in self.every(kind) if i["metadata"]["namespace"] == namespace}
        return [own[n] for n in sorted(own) if "deletionTimestamp" not in own[n]["metadata"]]

    def nodes(self) -> tuple[Object, ...]:
        """The nodes with their ResourceSlices, sorted by name.

        A node stays the same object until it changes, and so does the tuple.
        """
        if self._nodes is None:
            last, nodes = (
                self._last_nodes,
                with_slices(self.every(NODE), self.every(RESOURCE_SLICE)),
            )
            by_name = {name_of(node): node for node in nodes}
            self._last_nodes = {
                name: old if (old := last.get(name)) is node or (old and old == node) else node
                for name, node in sorted(by_name.items())
            }
            self._nodes = tuple(self._last_nodes.values())
        return self._nodes

    def _remove(self, kind: Kind, uid: str) -> bool:
        if kind in (NODE, RESOURCE_SLICE):
            self._nodes = None
        item = self._by_kind[kind].pop(uid, None)
        for index, key in self._places(item) if item else ():
            del index[key][uid]
            if not index[key]:
                del index[key]
        return item is not None

    def _places(self, item: Object) -> list[tuple[Index, tuple[Kind, str, str]]]:
        kind, namespace = KINDS[item["kind"]], item["metadata"].get("namespace", "")
        places = [(self._by_name, (kind, namespace, name_of(item)))]
        subject = dig(item, "involvedObject", "uid") if kind is EVENT else cluster_of(item)
        if owner := job_of(item) or gateway_of(item):
            subject = str(owner)
        return [*places, (self._by_subject, (kind, namespace, subject))] if subject else places


def cluster_of(item: Object) -> str | None:
    """The name of the CakeCluster that an object belongs to."""
    part = KINDS[item["kind"]] in (POD, *OWNED)
    return dig(item, "metadata", "labels", CLUSTER_LABEL) if part else None


def job_of(item: Object) -> JobKey | None:
    """The CakeJob that an object belongs to."""
    name = KINDS[item["kind"]] in (POD, JOB) and dig(item, "metadata", "labels", JOB_LABEL)
    return JobKey(item["metadata"]["namespace"], name) if name else None


def gateway_of(item: Object) -> GatewayKey | None:
    """The CakeGateway that an object belongs to."""
    name = KINDS[item["kind"]] in (POD, *OWNED) and dig(item, "metadata", "labels", GATEWAY_LABEL)
    return GatewayKey(item["metadata"]["namespace"], name) if name else None


def _version(item: Object) -> int:
    return int(item["metadata"].get("resourceVersion", -1))


def _trimmed(item: Object) -> Object:
    """Drops the fields that no pass reads, which saves memory and ignores node heartbeats."""
    kind = KINDS[item["kind"]]
    unread = {"managedFields", "resourceVersion"}
    if kind in (NODE, CLAIM, RUNTIME_CLASS) and not cluster_of(item):
        unread.add("annotations")
    kept = {**item, "metadata": {k: v for k, v in item["metadata"].items() if k not in unread}}
    if kind is NODE:
        conditions = dig(item, "status", "conditions", default=[])
        kept["status"] = {
            "allocatable": dig(item, "status", "allocatable", default={}),
            "capacity": dig(item, "status", "capacity", default={}),
            "conditions": [{"type": c["type"], "status": c["status"]} for c in conditions],
        }
    return kept

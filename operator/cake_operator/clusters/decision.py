"""The result of deciding: what one reconcile pass should apply, delete and report."""

from dataclasses import dataclass, field, replace

from msgspec import structs

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.lost_nodes import LostNodes
from cake_operator.clusters.observed import Observed
from cake_operator.kube.kinds import BUDGET, Object, name_of
from cake_planner.errors import CakeError
from cake_planner.placement.cluster import NoFit
from cake_planner.schema.status import ClusterStatus, SkippedStatus, StageStatus

MOST_SKIPPED_LISTED = 100
OLD_PLAN_RUNS = "the pods of the last plan are left running until a new one can be made"


@dataclass(frozen=True)
class Decision:
    status: ClusterStatus
    """Only the fields about the model and the plan are set. `health.status` adds the rest."""
    objects: list[Object] = field(default_factory=list)
    obsolete: list[Object] = field(default_factory=list)
    blocker: CakeError | None = None
    """Why there is no plan for the current spec."""
    shortfall: CakeError | None = None
    """Why the plan has fewer pipelines than the spec asks for."""
    lost_nodes: LostNodes = field(default_factory=LostNodes)
    has_stale_pipeline: bool = False
    """Whether a pipeline that could not be replanned is left running on its old plan."""
    workloads: list[Object] = field(default_factory=list)
    """All the StatefulSets and Deployments of the plan, including those that wait their turn."""
    rollout: CakeError | None = None
    """Why some pipeline still runs an earlier spec."""
    nominated: list[StageStatus] = field(default_factory=list)
    """The stages to reserve on the GPUs of the clusters that are asked to give way."""
    lacks_draft: bool = False
    """Whether the plan is complete, but for a draft model that has no room."""
    adapters: CakeError | None = None
    """Why the plan has the last adapters, and not the spec's."""

    @property
    def wants_devices(self) -> bool:
        return isinstance(self.blocker, NoFit) or self.shortfall is not None or self.lacks_draft

    def refused(self, cluster: CakeCluster, refusal: CakeError) -> "Decision":
        """What remains of this decision if its pods would not be admitted: the last plan."""
        last = cluster.parsed_status
        status = structs.replace(
            self.status,
            revision=last.revision,
            placement_digest=last.placement_digest,
            stages=last.stages,
            stopped_stages=last.stopped_stages,
            context=last.context,
            context_digest=last.context_digest,
            adapters=last.adapters,
            adapter_weights=last.adapter_weights,
            draining=[],
            notes=[OLD_PLAN_RUNS] if last.stages else [],
        )
        return replace(self, status=status, objects=[], obsolete=[], blocker=refusal, rollout=None)


def unwanted(objects: list[Object], observed: Observed) -> list[Object]:
    """The owned objects besides these, apart from the budget, which `disruption` decides on."""
    wanted = {(item["kind"], name_of(item)) for item in objects}
    # A claim stays Terminating while a pod mounts it, and need not be deleted again.
    return [
        item
        for key, item in observed.owned.items()
        if key not in wanted
        and key[0] != BUDGET.name
        and "deletionTimestamp" not in item["metadata"]
    ]


def listed(skipped: list[dict[str, str]]) -> list[SkippedStatus]:
    return [SkippedStatus(**entry) for entry in skipped[:MOST_SKIPPED_LISTED]]

"""Readiness: whether each planned pipeline serves, and what it is waiting for if not."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from cake_operator.clusters import links
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed
from cake_operator.health.pod_diagnostics import WorkloadState
from cake_operator.kube.kinds import CONFIG_MAP, DEPLOYMENT, STATEFUL_SET, Object, dig
from cake_operator.resources.objects import TOPOLOGY_FILE, by_pipeline
from cake_planner.errors import CakeError
from cake_planner.schema.master_status import MasterStatus, topology_digest
from cake_planner.schema.names import master_name, topology_name
from cake_planner.schema.status import BottleneckStatus, StageStatus

PROGRESS = {
    "Inspecting": "Inspecting",
    "Starting": "Starting",
    "Connecting": "Starting",
    "Draining": "Starting",
    "Loading": "Loading",
    "Updating": "Loading",
    "Serving": "Ready",
    "ScaledToZero": "Stopped",
    "Asleep": "Asleep",
    "WaitingForGPUs": "Pending",
}
"""The phase for each reason that is not a fault."""
_LONGEST_BOTTLENECK = 256
_LONGEST_NOTE = 512
_MOST_LOST_PATHS = 8
_MOST_MASTER_NOTES = 8


@dataclass(frozen=True)
class PipelineHealth:
    """The workloads of one pipeline, to be compared with what its master reports."""

    workers: Mapping[str, WorkloadState | None]
    nodes: Mapping[str, str]
    """The node of each worker."""
    master: WorkloadState | None
    topology: str
    """The digest of the topology that the master should be serving."""
    has_draft: bool = False

    @classmethod
    def of_stages(
        cls, cluster: CakeCluster, stages: list[StageStatus], observed: Observed
    ) -> dict[int, "PipelineHealth"]:
        pipelines = {}
        for number, own in by_pipeline(stages).items():
            files = observed.owned.get((CONFIG_MAP.name, topology_name(cluster.name, number)), {})
            pipelines[number] = cls(
                {stage.name: observed.workload(STATEFUL_SET, stage.name) for stage in own},
                {stage.name: stage.node for stage in own},
                observed.workload(DEPLOYMENT, master_name(cluster.name, number)),
                topology_digest(dig(files, "data", TOPOLOGY_FILE, default="")),
                any(stage.draft_bytes for stage in own),
            )
        return pipelines

    @property
    def unscheduled(self) -> CakeError | None:
        """Why the scheduler keeps a worker off the node that was planned for it."""
        for name, worker in self.workers.items():
            if worker and (problem := worker.problem) and problem.reason == "Unschedulable":
                return CakeError(f"planned on {self.nodes[name]}, {problem}", problem.reason)
        return None

    @property
    def master_pod(self) -> Object | None:
        """The master's pod, once it has an address."""
        pod = self.master.pod if self.master else None
        return pod if pod and dig(pod, "status", "podIP") else None

    @property
    def stuck_pods(self) -> list[Object]:
        return [pod for worker in self.workers.values() if worker for pod in worker.stuck_pods]

    def ready_stages(self, answer: MasterStatus | None) -> set[str]:
        if answer is None or answer.topology != self.topology:
            return set()
        loaded = {stage.name for stage in answer.stages if stage.state == "ready"}
        return loaded - set(self._unready_workers)

    def bottleneck_status(
        self, pipeline: int, answer: MasterStatus | None
    ) -> BottleneckStatus | None:
        """Leaves out the busy share, because each new figure would cause a status write."""
        named = answer.bottleneck if answer and answer.topology == self.topology else None
        if named is None or named.stage not in self.nodes:
            return None
        message = named.message[:_LONGEST_BOTTLENECK]
        return BottleneckStatus(pipeline, named.stage, self.nodes[named.stage], named.part, message)

    def lost_paths(self, answer: MasterStatus | None) -> list[str]:
        """A note for each lost fast path. Stages that lost it for the same cause share a note."""
        places: dict[tuple[str, str], dict[str, None]] = {}
        for stage in answer.stages if answer and answer.topology == self.topology else ():
            if stage.name in self.nodes:
                for loss in stage.lost_paths.items():
                    places.setdefault(loss, {})[self.nodes[stage.name]] = None
        return [
            f"lost fast path on {', '.join(nodes)} ({path}): {cause}"[:_LONGEST_NOTE]
            for (path, cause), nodes in list(places.items())[:_MOST_LOST_PATHS]
        ]

    def lost_draft(self, answer: MasterStatus | None) -> str:
        """Why a pipeline that serves has no draft tokens from its draft model."""
        is_current = answer and answer.state == "ready" and answer.topology == self.topology
        return _draft_trouble(answer) if answer and is_current and self.has_draft else ""

    def waiting_for(self, answer: MasterStatus | None) -> CakeError | None:
        """The first thing that keeps the pipeline from serving."""
        if self.unscheduled:
            return self.unscheduled
        # A master that responds has recovered from any crash, even if it is still loading.
        for workload in (*self.workers.values(), None if answer else self.master):
            if workload and workload.problem:
                return workload.problem
        if unready := self._unready_workers:
            return CakeError(f"waiting for the pods of {', '.join(unready)}", "Starting")
        if answer is None and self.master and self.master.ready:
            advice = "if this lasts, see that no NetworkPolicy keeps the operator from port 8080"
            return CakeError(
                f"the master does not answer at /status; {advice}", "MasterUnreachable"
            )
        if answer is None:
            return CakeError("waiting for the master to start", "Starting")
        if answer.next_route and answer.next_route.topology == self.topology:
            return _unready_master(answer.next_route)
        if answer.topology != self.topology and answer.state != "failed":
            return CakeError("waiting for the master to take up the plan", "Loading")
        if answer.state != "ready":
            return _unready_master(answer)
        if not (self.master and self.master.ready):
            return CakeError("waiting for the master to join its Service", "Loading")
        return None

    @property
    def _unready_workers(self) -> list[str]:
        return [name for name, worker in self.workers.items() if not (worker and worker.ready)]


@dataclass(frozen=True)
class Readiness:
    stages: set[str]
    """The names of the stages that serve."""
    replicas: int
    """How many pipelines serve."""
    waiting: CakeError | None
    """The first thing that keeps a pipeline from serving."""
    bottleneck_statuses: list[BottleneckStatus] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unscheduled: CakeError | None = None
    images: bool = False

    @classmethod
    def of(
        cls, pipelines: Mapping[int, PipelineHealth], answers: Mapping[int, MasterStatus | None]
    ) -> "Readiness":
        stages, waits, bottlenecks = set(), [], []
        for number, pipeline in pipelines.items():
            stages |= pipeline.ready_stages(answers.get(number))
            if wait := pipeline.waiting_for(answers.get(number)):
                which = f"pipeline {number}: " * (len(pipelines) > 1)
                waits.append(CakeError(f"{which}{wait}", wait.reason))
            elif bottleneck := pipeline.bottleneck_status(number, answers.get(number)):
                bottlenecks.append(bottleneck)
        # A pipeline that is merely starting must not hide another pipeline's fault.
        first = min(waits, key=lambda wait: wait.reason in PROGRESS, default=None)
        notes = [note for n, each in pipelines.items() for note in each.lost_paths(answers.get(n))]
        notes += [
            f"pipeline {number} serves without its draft model, {trouble}"
            for number, each in pipelines.items()
            if (trouble := each.lost_draft(answers.get(number)))
        ]
        stuck = next(filter(None, (each.unscheduled for each in pipelines.values())), None)
        serving = [a for n in pipelines if (a := answers.get(n)) and a.state == "ready"]
        notes += dict.fromkeys(note for answer in serving for note in _own_notes(answer))
        images = bool(serving) and all(answer.images for answer in serving)
        return cls(stages, len(pipelines) - len(waits), first, bottlenecks, notes, stuck, images)


def status_summary(answer: MasterStatus | None) -> object:
    """The parts of a master's status that reach the cluster's, without counts and busy shares."""
    return answer and [_summary(route) for route in (answer, answer.next_route) if route]


def _summary(answer: MasterStatus) -> object:
    stages = [(s.name, s.state, s.available_bytes, s.lost_paths) for s in answer.stages]
    messages = str(_unready_master(answer)), answer.bottleneck and answer.bottleneck.message
    delays = [
        None if ms is None else ms.bit_length() for ms in map(links.milliseconds, answer.stages)
    ]
    rest = stages, messages, delays, _draft_trouble(answer), _own_notes(answer), answer.images
    return answer.state, answer.reason, answer.topology, answer.keyed, *rest


def _own_notes(answer: MasterStatus) -> list[str]:
    return [note[:_LONGEST_NOTE] for note in answer.notes[:_MOST_MASTER_NOTES]]


def _draft_trouble(answer: MasterStatus) -> str:
    """Leaves out the progress of a load, because each new figure would cause a status write."""
    if not (draft := answer.draft) or draft.state in ("ready", "draining"):
        return ""
    if draft.state == "loading":
        return "which is loading"
    state = "has failed" if draft.state == "failed" else "is not connected"
    return (f"which {state}" + f": {draft.message}" * bool(draft.message))[:_LONGEST_NOTE]


def _unready_master(answer: MasterStatus) -> CakeError:
    if answer.state == "loading" and answer.stages:
        # Progress is rounded to 10%, because each new message causes a status write.
        shares = (
            f"{stage.name} {'ready' if stage.state == 'ready' else _percent(stage.progress)}"
            for stage in answer.stages
        )
        return CakeError(f"loading the layers: {', '.join(shares)}", "Loading")
    # The master's own reason is used only for a failure, since unknown reasons count as faults.
    named = answer.state == "failed" and re.fullmatch("[A-Za-z]{1,64}", answer.reason)
    reason = answer.reason if named else answer.state.capitalize()
    return CakeError(answer.message or f"the master is {answer.state}", reason)


def _percent(share: float) -> str:
    return f"{int(min(max(share, 0), 1) * 10) * 10}%"

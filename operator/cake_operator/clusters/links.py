"""The delays that the masters have measured to their workers' nodes. Pure.

The status stores them, since they are needed when a node is lost, or no longer has a stage.
"""

from collections.abc import Sequence

from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed
from cake_planner.placement.estimates import link_delay
from cake_planner.schema.master_status import WorkerStatus
from cake_planner.schema.status import LinkStatus

MOST_LISTED = 100
_LONGEST_SECONDS = 60


def revise(cluster: CakeCluster, observed: Observed) -> list[LinkStatus]:
    status = cluster.parsed_status
    nodes = {stage.name: stage.node for stage in status.stages}
    workers = [w for answer in observed.answers.values() if answer for w in answer.stages]
    measured: dict[str, int] = {}
    for worker in workers:
        if worker.name in nodes and (delay := milliseconds(worker)) is not None:
            measured[nodes[worker.name]] = min(delay, measured.get(nodes[worker.name], delay))
    known = {link.node: link.delay_milliseconds for link in status.links}
    known |= {n: ms for n, ms in measured.items() if n not in known or _differ(ms, known[n])}
    in_use = set(nodes.values())
    present = sorted(filter(observed.node, known), key=lambda node: (node not in in_use, node))
    return [LinkStatus(node, known[node]) for node in sorted(present[:MOST_LISTED])]


def delays(links: Sequence[LinkStatus]) -> dict[str, float]:
    return {link.node: link.delay_milliseconds / 1000 for link in links}


def milliseconds(worker: WorkerStatus) -> int | None:
    """None until the link has been measured."""
    is_measured = 0 < worker.link_seconds < _LONGEST_SECONDS
    return round(1000 * link_delay(worker.link_seconds)) if is_measured else None


def _differ(one: int, other: int) -> bool:
    """A jitter must not rewrite the status, even where it crosses a whole millisecond."""
    return max(one, other) > 2 * min(one, other) + 1

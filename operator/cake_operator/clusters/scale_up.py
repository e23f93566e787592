"""Placeholder pods, whose requests for the missing GPUs make a node autoscaler add nodes. Pure.

A worker cannot do this: it is pinned to a node, and there is no plan until the nodes exist.
"""

from bisect import bisect_left
from dataclasses import replace
from functools import cache

from cake_operator.clusters import planning
from cake_operator.clusters.cluster import CakeCluster
from cake_operator.clusters.observed import Observed
from cake_operator.clusters.planning import PlanInputs
from cake_operator.kube.kinds import DEPLOYMENT, WORKLOAD_LABEL, Object, dig
from cake_operator.resources.objects import UNLIMITED
from cake_operator.resources.pods import Image, pod_template
from cake_planner.inventory.gpus import GPU
from cake_planner.inventory.nodes import read_fleet
from cake_planner.model.memory import MIB
from cake_planner.placement.cluster import NoFit
from cake_planner.schema.names import object_name
from cake_planner.schema.quantity import parse_quantity
from cake_planner.schema.spec import ScaleUpSpec

ROLE = "placeholder"


def missing_gpus(inputs: PlanInputs, scale_up: ScaleUpSpec) -> int:
    """The fewest new GPUs with which as much of the spec fits as `maxGPUs` allows. It may be 0."""
    mebibytes = parse_quantity(scale_up.gpu_memory, "scaleUp.gpuMemory") // MIB
    labels = {f"{GPU}.memory": str(mebibytes)} | inputs.spec.placement.node_selector
    ranks = inputs.spec.placement.ranks
    status = {"allocatable": {GPU: str(ranks)}, "conditions": [{"type": "Ready", "status": "True"}]}

    @cache
    def extent(count: int) -> tuple[int, int]:
        # A real node's name cannot hold a space.
        names = (f"new node {number}" for number in range(count))
        new = [{"metadata": {"name": name, "labels": labels}, "status": status} for name in names]
        try:
            return planning.plan(replace(inputs, nodes=[*inputs.nodes, *new])).extent
        except NoFit:
            return 0, 0

    most = scale_up.max_gpus // ranks
    return ranks * bisect_left(range(most), extent(most), key=extent)


def placeholders(
    cluster: CakeCluster, scale_up: ScaleUpSpec, missing: int, observed: Observed, image: Image
) -> Object:
    """Each pod asks for the GPUs of one stage, so that they come on one node."""
    spec, name = cluster.parsed_spec, object_name(cluster.name, ROLE)
    ranks = spec.placement.ranks
    template = pod_template(
        cluster,
        image,
        workload=name,
        labels=cluster.selector(ROLE),
        settings=spec.worker,
        args=["infinity"],
        env={},
        secrets={},
        gpu=GPU,
        ranks=ranks,
        container={"command": ["sleep"]},
        pod={"nodeSelector": spec.placement.node_selector, "terminationGracePeriodSeconds": 0},
        reads_model=False,
    )
    body = {
        "replicas": min(
            missing // ranks + _on_known_gpus(cluster, name, observed), scale_up.max_gpus // ranks
        ),
        "strategy": {"type": "Recreate"},
        "progressDeadlineSeconds": UNLIMITED,
        "selector": {"matchLabels": {WORKLOAD_LABEL: name}},
        "template": template,
    }
    return cluster.own(DEPLOYMENT, name, ROLE, spec=body)


def _on_known_gpus(cluster: CakeCluster, name: str, observed: Observed) -> int:
    """Counts the placeholders that run on GPUs which the planner has already counted or rejected.

    Each needs another that stays pending. One on a new node that cannot be used yet does not, so a
    pool whose nodes never get their labels does not grow without end.
    """
    if (live := observed.workload(DEPLOYMENT, name)) is None:
        return 0
    began, count = live.controller["metadata"]["creationTimestamp"], 0
    spec = cluster.parsed_spec
    for pod in live.pods:
        node = observed.node(dig(pod, "spec", "nodeName", default=""))
        if node and "deletionTimestamp" not in pod["metadata"]:
            fleet = read_fleet([node], spec.placement, default_image=not spec.worker.image)
            count += bool(fleet.devices) or node["metadata"]["creationTimestamp"] <= began
    return count

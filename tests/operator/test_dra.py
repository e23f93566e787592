"""A node whose GPUs only DRA offers, with the real scheduler and claim controller."""

import pytest

from cake_operator.kube.kinds import NODE, RESOURCE_CLAIM, RESOURCE_SLICE
from cake_planner.inventory.resource_slices import DRIVER
from cake_planner.schema.feature_levels import FeatureLevel
from tests.operator import samples
from tests.operator.control_plane import control_plane, eventually, running
from tests.operator.tools import tool
from tests.operator.world import Operator, World
from tests.planner.inventory.dra_samples import card, resource_slice

CARDS = [card("gpu-0", "NVIDIA L4", "23034Mi"), card("gpu-1", "NVIDIA L40S", "46068Mi")]


@pytest.fixture(scope="module")
def scheduler(plane):
    rule = {"cel": {"expression": f"device.attributes['{DRIVER}'].type == 'gpu'"}}
    device_class = {"metadata": {"name": "gpu.nvidia.com"}, "spec": {"selectors": [rule]}}
    plane.must("POST", "apis/resource.k8s.io/v1/deviceclasses", device_class)
    options = f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"
    with running([tool("kube-scheduler"), *options], plane.folder / "scheduler.log"):
        yield


def test_each_cluster_claims_the_card_that_was_planned_for_it(world, scheduler):
    def allocated():
        claims = (claim for claim in world.list(RESOURCE_CLAIM) if claim["status"])
        return {
            claim["metadata"]["labels"]["cakecluster.io/cluster"]: result["device"]
            for claim in claims
            for result in claim["status"]["allocation"]["devices"]["results"]
        }

    node = samples.node("two-models")
    node["status"]["allocatable"] |= {"cpu": "8", "pods": "10"}
    world.create(NODE, node)
    for name in ("first", "second", "third"):
        world.submit(name)
        world.finish_inspection()
        if name == "first":
            world.until("NoGPULabels")
            world.create(RESOURCE_SLICE, resource_slice("two-models", *CARDS))
        eventually(lambda: world.cluster()["status"]["phase"] != "Inspecting")
        world.pods("inspect", 0)

    world.until("NoFit", saying=f"CakeCluster {world.namespace}/")
    eventually(lambda: allocated() == {"first": "gpu-1", "second": "gpu-0"})
    world.name = "first"
    (stage,) = world.cluster()["status"]["stages"]
    assert (stage["product"], stage["memoryBytes"] >> 20) == ("NVIDIA-L40S", 46068)


def test_a_stage_of_two_ranks_claims_two_equal_cards(world, scheduler):
    def allocated():
        claims = (claim for claim in world.list(RESOURCE_CLAIM) if claim["status"])
        results = (r for c in claims for r in c["status"]["allocation"]["devices"]["results"])
        return {result["device"] for result in results}

    node = samples.node("three-cards")
    node["status"]["allocatable"] |= {"cpu": "8", "pods": "10"}
    world.create(NODE, node)
    twin = card("gpu-2", "NVIDIA L4", "23034Mi")
    world.create(RESOURCE_SLICE, resource_slice("three-cards", *CARDS, twin))
    world.submit(placement={"tensorParallel": 2})
    world.finish_inspection(feature_level=FeatureLevel.SPECULATION)
    eventually(lambda: allocated() == {"gpu-0", "gpu-2"})


def test_the_operator_runs_where_dra_is_not_served(tmp_path):
    with control_plane(tmp_path, "--runtime-config=resource.k8s.io/v1=false") as plane:
        operator = Operator(plane)
        with operator.stack:
            operator.start()
            world = World(plane, "old", None)
            world.submit()
            world.until("Inspecting")
            operator.stop()

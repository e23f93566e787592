from datetime import UTC, datetime

import pytest

from cake_operator.clusters.observed import Observed
from cake_operator.gateways.access import can_wake
from cake_operator.gateways.gateway import CakeGateway
from cake_operator.gateways.routes import SelectedCluster, routing_table
from cake_operator.resources.objects import PipelineVersion, master
from cake_operator.resources.pods import Image
from cake_planner.schema.routing_table import BackendEntry
from cake_planner.schema.status import ClusterStatus, Condition, DrainingStatus, StageStatus
from tests.operator.samples import HUB, stored

KEY = {"api": {"keySecretRef": {"name": "new"}}}
KEY_IN_ENV = {"master": {"env": [{"name": "CAKE_API_KEY", "value": "secret"}]}}


def master_pod(cluster, pipeline=0, level=4, address="10.0.0.1", **metadata):
    version = PipelineVersion(Image("runtime"), "main", "cluster-key", level)
    pod = master(cluster, pipeline, 4096, version, False)["spec"]["template"]
    pod["metadata"] |= {"name": f"master-{pipeline}", **metadata}
    return pod | {"status": {"podIP": address}}


def entry_of(cluster, *pods):
    observed = Observed([], {}, pods, [], None, False, datetime.now(UTC))
    return routing_table([SelectedCluster(cluster, observed)], []).models[0]


def test_masters_that_drain_or_terminate_are_on_standby():
    cluster = stored(status=ClusterStatus(draining=[DrainingStatus(1, "")]))
    pods = [master_pod(cluster, number, address=f"fd00::{number + 1}") for number in range(5)]
    pods[0]["spec"]["hostNetwork"] = True
    pods[2]["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    pods[3]["status"]["phase"] = "Failed"
    pods[4]["status"] = {}
    assert entry_of(cluster, *pods).backends == (
        BackendEntry("http://[fd00::1]:8080"),
        BackendEntry("http://[fd00::2]:8080", "master-1", standby=True),
        BackendEntry("http://[fd00::3]:8080", "master-2", standby=True),
    )


@pytest.mark.parametrize("args", [["--served-name=gpt"], ["--eager", "--served-name", "gpt"]])
def test_a_served_name_is_an_alias(args):
    assert entry_of(stored(master={"args": args})).aliases == (HUB["id"], "gpt")


@pytest.mark.parametrize("level", [0, 4])
def test_the_key_of_an_old_master_stays_until_that_master_is_replaced(level):
    old = master_pod(stored(api={"keySecretRef": {"name": "old"}}), level=level)
    assert len(entry_of(stored(**KEY)).key_files) == 1
    assert len(entry_of(stored(**KEY), old).key_files) == 2
    assert (entry_of(stored(), old).keyed, entry_of(stored()).keyed) == (True, False)


@pytest.mark.parametrize("spec", [KEY_IN_ENV, {"api": {"keySecretRef": {"name": "../other"}}}])
def test_a_key_that_cannot_be_mounted_is_still_required(spec):
    entry = entry_of(stored(**spec))
    assert (entry.keyed, entry.key_files) == (True, ())


@pytest.mark.parametrize(
    ("reason", "stages", "generation", "failed"),
    [
        ("ModelNotFound", [], 1, True),
        ("ModelNotFound", [], 0, False),
        ("ModelNotFound", [StageStatus()], 1, False),
        ("Crashed", [], 1, False),
        ("NoFit", [], 1, False),
    ],
)
def test_a_model_has_failed_only_if_waiting_is_useless(reason, stages, generation, failed):
    ready = Condition("Ready", "False", reason, "why", "")
    status = ClusterStatus(observed_generation=generation, conditions=[ready], stages=stages)
    entry = entry_of(stored(status=status))
    assert (entry.failed, entry.message) == (failed, "why")


@pytest.mark.parametrize(
    ("gateway", "cluster", "expected"),
    [
        ({}, {}, True),
        ({}, KEY, True),
        ({}, KEY_IN_ENV, False),
        (KEY, KEY_IN_ENV, True),
        ({"replicas": 0}, {}, False),
        ({"replicas": "many"}, {}, False),
        ({"fieldOfANewerCrd": 1}, {}, True),
        ({"selector": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}}, {}, False),
    ],
)
def test_which_gateway_can_wake_which_cluster(gateway, cluster, expected):
    manifest = {"metadata": {"name": "models", "namespace": "default"}, "spec": gateway}
    assert can_wake(CakeGateway(manifest), stored(**cluster)) is expected

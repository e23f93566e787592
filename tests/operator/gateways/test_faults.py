"""Sleeping and routing while writes are refused, pods linger, or nothing happens at all."""

import re
import time

import pytest

from cake_operator.kube.api import path
from cake_operator.kube.kinds import POD, STATEFUL_SET, name_of
from tests.operator.control_plane import eventually
from tests.operator.world import uids

GPU = 24576
REFUSED = {"serviceAnnotations": {"not a key": "x"}}


@pytest.fixture(autouse=True)
def gateway(fleet, world):
    world.add_nodes(GPU)
    fleet.add_gateway(replicas=1)
    fleet.run_gateway("a", "b", count=1)


def passes(operator):
    pattern = r"^cake_operator_reconciles_total{.*} (\S+)$"
    return sum(map(float, re.findall(pattern, operator.scrape(), re.MULTILINE)))


def comes_to_rest(operator):
    def check():
        before = passes(operator)
        time.sleep(5)
        return before and passes(operator) == before

    eventually(check)


def test_a_cluster_whose_edit_is_refused_neither_sleeps_nor_gives_way(fleet, world):
    fleet.serve("a", idleSeconds=1)
    workers = uids(world.list(STATEFUL_SET))
    world.edit(api=REFUSED)
    world.until("Refused")
    fleet.submit("b", idleSeconds=60)
    fleet.demand("b", open=1, waiting=1)

    fleet.report("a", idle=99)

    fleet.stays("a", "Refused")
    assert "sleep" not in world.cluster()["status"]
    fleet.of("b").until("WaitingForGPUs", "only a cluster with idleSeconds")
    assert uids(world.list(STATEFUL_SET)) == workers
    fleet.of("a").edit(api={"serviceAnnotations": None})
    world.until("Asleep")


def test_a_gateway_whose_edit_is_refused_keeps_its_table_current(fleet, world):
    world.patch(fleet.gateway(), {"spec": {"api": REFUSED}})
    fleet.gateway_is("Refused")
    fleet.submit("a", api={"keySecretRef": {"name": "keys"}})
    assert fleet.entry("a").keyed


def test_a_worker_that_nobody_deletes_does_not_keep_a_cluster_asleep(fleet, world):
    fleet.serve("a", idleSeconds=1)
    (worker,) = fleet.pods("a", "worker")
    fleet.report("a", idle=9)
    world.until("Asleep")
    fleet.end_workers("a")
    copy = {"name": "copy", "labels": worker["metadata"]["labels"]}
    worker["spec"]["containers"][0].pop("resources")
    world.create(POD, {"metadata": copy, "spec": worker["spec"]})
    world.patch(
        world.cluster(), {"status": {"sleep": {"since": "2020-01-01T00:00:00Z"}}}, "/status"
    )

    fleet.demand("a", open=1, waiting=1)

    world.until("Starting")


def test_a_cluster_keeps_its_gpus_while_an_evicted_master_finishes_its_requests(fleet, world):
    fleet.serve("a", idleSeconds=1)
    (old,) = fleet.pods("a", "master")
    world.bind(name_of(old), "node-0")
    world.plane.must("DELETE", f"{path(POD, world.namespace, name_of(old))}?gracePeriodSeconds=600")
    (new,) = world.pods("master")
    world.run(new)
    world.until("Serving")

    fleet.report("a", idle=99)

    fleet.stays("a", "Serving")
    fleet.end_pod(old)
    world.until("Asleep")


def test_a_cluster_that_cannot_sleep_after_a_bad_edit_causes_no_passes(fleet, world, operator):
    fleet.serve("a", idleSeconds=60)
    world.edit(placement={"minStages": 2})
    world.until("NoFit")
    comes_to_rest(operator)


def test_a_busy_cluster_causes_no_passes_and_still_sleeps(fleet, world, operator):
    fleet.serve("a", idleSeconds=60)
    comes_to_rest(operator)
    fleet.report("a", idle=99)
    world.until("Asleep")

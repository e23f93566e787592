"""Sleeping, waking and giving way, on a real API server. One GPU holds one model."""

import sys
from subprocess import check_output

import pytest

from cake_operator.kube.api import path
from cake_operator.kube.kinds import CAKE_JOB, CLAIM, DEPLOYMENT, STATEFUL_SET
from cake_planner.schema.feature_levels import FeatureLevel
from tests.operator.control_plane import eventually
from tests.operator.world import uids

GPU = 24576


@pytest.fixture(autouse=True)
def gateway(fleet):
    fleet.add_gateway(replicas=1)
    fleet.run_gateway("a", "b", "c", count=1)


def holder(world, name):
    return f"CakeCluster {world.namespace}/{name}"


def nodes_of(status):
    return [stage["node"] for stage in status["stages"]]


def test_an_idle_cluster_sleeps_through_a_restart_and_wakes_on_its_nodes(fleet, world, operator):
    world.add_nodes(GPU)
    model = {"id": "example/llama-8b", "cache": {"storageClassName": "disks"}}
    before = fleet.serve("a", idleSeconds=60, model=model)
    spec, claims = world.cluster()["spec"], uids(world.list(CLAIM))
    world.add_nodes(81920)  # A fresh plan would take this one.

    fleet.report("a", idle=61)

    status = world.until("Asleep")
    assert (status["phase"], status["replicas"], "stages" in status) == ("Asleep", 0, False)
    assert world.list(STATEFUL_SET) == [] and len(world.list(DEPLOYMENT)) == 1
    world.plane.kubectl("wait", "-n", world.namespace, "cake/a", "--for=condition=Ready")
    command = [sys.executable, "-m", "cake_operator.plugin", "status", "-n", world.namespace]
    shown = check_output([*command, f"--kubeconfig={world.plane.kubeconfig}"], text=True)
    assert "a: Asleep\nSince 2" in shown
    assert not fleet.entry("a", lambda entry: entry.asleep and "sleeps" in entry.message).failed
    eventually(lambda: fleet.gateway()["status"]["sleepingModels"] == 1)
    fleet.end_workers("a")
    operator.restart()
    eventually(operator.is_alive)
    fleet.stays("a", "Asleep", 3)

    fleet.demand("a", open=1, waiting=1)

    assert nodes_of(fleet.start("a")) == nodes_of(before)
    assert (world.cluster()["spec"], uids(world.list(CLAIM))) == (spec, claims)
    assert claims and world.cluster()["metadata"]["generation"] == 1
    assert {("Normal", "Asleep"), ("Normal", "Waking")} <= set(world.events())


def test_requests_at_the_master_or_at_the_gateway_keep_a_cluster_awake(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=1)
    fleet.stays("a", "Serving", 3)
    fleet.demand("a", open=1)
    fleet.report("a", idle=99)
    fleet.stays("a", "Serving")
    fleet.demand("a", idle_seconds=99)
    world.until("Asleep")


def test_a_request_since_the_last_poll_keeps_a_cluster_awake(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=600, idle=99)
    master, polls = fleet.masters["a"], fleet.masters["a"].polls
    eventually(lambda: master.polls > polls)
    fleet.report("a", open=1)
    world.edit(idleSeconds=1)
    fleet.stays("a", "Serving", 4)


@pytest.mark.parametrize("cause", ["idleSeconds", "selector", "gateway", "key"])
def test_a_cluster_wakes_when_no_request_could_wake_it(fleet, world, cause):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=1)
    fleet.report("a", idle=9)
    world.until("Asleep")
    fleet.end_workers("a")

    if cause == "idleSeconds":
        world.edit(idleSeconds=None)
    elif cause == "selector":
        world.patch(fleet.gateway(), {"spec": {"selector": {"matchLabels": {"a": "b"}}}})
    elif cause == "gateway":
        world.delete(fleet.gateway())
    else:
        world.edit(master={"env": [{"name": "CAKE_API_KEY", "value": "secret"}]})

    fleet.start("a", idle=9)
    fleet.stays("a", "Serving", 3)


def test_a_key_that_only_the_master_reports_needs_a_gateway_with_a_key(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=1)
    fleet.masters["a"].status.keyed = True
    assert fleet.entry("a", lambda entry: entry.keyed).key_files == ()
    fleet.report("a", idle=9)
    fleet.stays("a", "Serving")

    world.patch(fleet.gateway(), {"spec": {"api": {"keySecretRef": {"name": "front"}}}})

    assert world.until("Asleep")["keyed"]
    assert fleet.entry("a", lambda entry: entry.asleep).keyed


def test_two_clusters_that_cannot_both_fit_answer_in_turn(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=3600)
    fleet.submit("b", idleSeconds=3600)
    fleet.of("b").until("Asleep")

    for awake, waker in ("ab", "ba"):
        fleet.demand(waker, open=1, waiting=1)
        status = fleet.of(waker).until("WaitingForGPUs", holder(world, awake))
        assert status["waitingFor"] == [holder(world, awake)]
        fleet.entry(waker, lambda entry, a=awake: holder(world, a) in entry.message)
        fleet.stays(awake, "Serving", 2)

        fleet.report(awake, idle=5)
        assert fleet.of(awake).until("Asleep")["sleep"]["gaveWayTo"] == holder(world, waker)
        # A new request for the cluster that gave way must not take the GPU back.
        fleet.demand(awake, open=1, waiting=1)
        fleet.stays(awake, "Asleep", 2)
        fleet.end_workers(awake)
        fleet.of(awake).until("WaitingForGPUs", holder(world, waker))
        fleet.start(waker)
        fleet.demand(waker)


def test_the_longest_idle_gives_way_and_a_waiting_job_does_not_get_its_gpu(fleet, world):
    world.add_nodes(GPU, GPU)
    fleet.serve("a", idleSeconds=3600, idle=100)
    longest = fleet.serve("b", idleSeconds=3600, idle=900)
    job = {"apiVersion": CAKE_JOB.api_version, "kind": CAKE_JOB.name, "metadata": {"name": "train"}}
    world.create(CAKE_JOB, job | {"spec": {"command": ["true"]}})

    def job_phase():
        where = path(CAKE_JOB, world.namespace, "train")
        return world.plane.must("GET", where)["status"].get("phase")

    eventually(lambda: job_phase() == "Waiting")
    fleet.submit("c", idleSeconds=3600)
    fleet.of("c").until("Asleep")

    fleet.demand("c", open=1, waiting=1)

    fleet.of("b").until("Asleep", "gave way")
    fleet.end_workers("b")
    assert nodes_of(fleet.start("c")) == nodes_of(longest)
    assert (job_phase(), fleet.of("a").cluster()["status"]["phase"]) == ("Waiting", "Ready")


def test_the_gpus_of_a_cluster_that_gives_way_come_free_together(fleet, world):
    world.add_nodes(GPU, GPU)
    fleet.serve("a", idleSeconds=3600, idle=100, placement={"minStages": 2})
    fleet.submit("b", idleSeconds=3600)
    fleet.demand("b", open=1, waiting=1)
    fleet.of("a").until("Asleep")
    fleet.end_workers("a", but_on="node-0")
    fleet.stays("b", "WaitingForGPUs", 2)
    fleet.end_workers("a")
    fleet.start("b")


def test_a_cluster_without_idle_seconds_never_gives_way(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idle=9999)
    fleet.submit("b", idleSeconds=60)
    fleet.demand("b", open=1, waiting=1)
    fleet.of("b").until("WaitingForGPUs", "only a cluster with idleSeconds")
    fleet.stays("a", "Serving", 3)
    fleet.demand("b")
    fleet.of("b").until("Asleep")


def test_a_bad_edit_does_not_let_the_pods_that_work_go(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=1)
    world.edit(placement={"minStages": 2})
    world.until("NoFit")
    fleet.report("a", idle=99)
    fleet.stays("a", "NoFit")
    assert len(world.list(STATEFUL_SET)) == 1


def test_edits_and_scaling_do_not_wake_a_cluster_but_are_checked(fleet, world):
    world.add_nodes(GPU)
    fleet.serve("a", idleSeconds=1)
    fleet.report("a", idle=9)
    world.until("Asleep")
    fleet.end_workers("a")

    world.edit(replicas=2)
    world.until("Asleep")
    world.edit(placement={"minStages": 2})
    assert "sleep" in world.until("NoFit")
    world.edit(replicas=0)
    assert "sleep" not in world.until("ScaledToZero")
    fleet.entry("a", lambda entry: entry.failed and not entry.asleep)
    assert world.list(STATEFUL_SET) == []


def test_an_older_image_is_refused_idle_seconds(fleet, world):
    world.add_nodes(GPU)
    fleet.submit("a", FeatureLevel.CLIENT_PROTOCOLS, idleSeconds=60)
    world.until("ImageTooOld", "idleSeconds")
    fleet.entry("a", lambda entry: entry.failed)

"""The policy for sleeping, and the activity that it is based on."""

import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from cake_operator.clusters import sleep
from cake_operator.clusters.activity import Activity, activity_of
from cake_operator.clusters.live import LivePipeline
from cake_operator.clusters.observed import Observed
from cake_operator.clusters.sleep import SleepInputs
from cake_planner.schema.gateway_status import ModelStatus
from cake_planner.schema.master_status import MasterStatus
from cake_planner.schema.status import ClusterStatus, Condition, SleepStatus, StageStatus
from tests.operator.samples import node

NOW = datetime(2030, 1, 1, tzinfo=UTC)
UNREADY = Condition("Ready", "False", "Loading", "", (NOW - timedelta(seconds=7)).isoformat())
RUNNING = ClusterStatus(stages=[StageStatus(name="w")], conditions=[UNREADY])
ASLEEP = ClusterStatus(sleep=SleepStatus(NOW.isoformat()))


def decide(idle, status=RUNNING, waiting=False, is_loading=False, **changes):
    inputs = SleepInputs(status, NOW, 60, Activity(waiting, idle, is_loading), is_listed=True)
    return sleep.decide(replace(inputs, **changes))


def test_it_may_give_way_after_a_pause_and_sleeps_after_its_idle_seconds():
    assert (decide(1).idle_since, decide(1).recheck_seconds) == (None, 2)
    assert (decide(45).idle_since, decide(45).recheck_seconds) == (NOW.timestamp() - 45, 15)
    assert not decide(59.9).asleep
    assert decide(60).asleep == sleep.new_sleep(NOW)


def test_it_gives_way_early_but_not_between_two_requests():
    assert decide(3, asked_by="b").asleep.gave_way_to == "b"
    assert not decide(2, asked_by="b").asleep


@pytest.mark.parametrize(
    "obstacle",
    [
        {"idle": 0},
        {"waiting": True},
        {"idle_seconds": None},
        {"is_listed": False},
        {"is_updating": True},
    ],
    ids=str,
)
def test_what_keeps_a_cluster_awake_also_keeps_it_from_giving_way(obstacle):
    decision = decide(**{"idle": 999, "asked_by": "b"} | obstacle)
    assert (decision.asleep, decision.idle_since) == (None, None)


def test_a_loading_cluster_has_no_timeout_and_gives_way_only_if_nobody_asked_for_it_lately():
    unused = decide(math.inf, is_loading=True)
    assert (unused.asleep, unused.idle_since) == (None, NOW.timestamp() - 7)
    assert decide(math.inf, is_loading=True, asked_by="b").asleep
    abandoned = decide(10, is_loading=True, asked_by="b")
    assert (abandoned.asleep, abandoned.recheck_seconds) == (None, 20)


def test_waking():
    assert decide(math.inf, ASLEEP, is_listed=False).asleep == ASLEEP.sleep
    assert decide(0, ASLEEP, waiting=True) == sleep.SleepDecision(is_wanted=True)
    assert decide(math.inf, ASLEEP, idle_seconds=None) == sleep.AWAKE
    assert decide(0, ASLEEP, waiting=True, holds_gpus=True).asleep == ASLEEP.sleep


def test_a_terminating_worker_is_waited_for_unless_it_is_stuck_or_its_node_is_lost():
    def has_workers(overdue, on="a"):
        end = (NOW - timedelta(seconds=overdue)).isoformat()
        labels = {"app.kubernetes.io/component": "worker"}
        pod = {"metadata": {"labels": labels, "deletionTimestamp": end}, "spec": {"nodeName": on}}
        return sleep.has_workers(Observed([node("a")], {}, [pod], [], None, False, NOW))

    assert (has_workers(30), has_workers(61), has_workers(0, on="lost")) == (True, False, False)


def master(ready=True, state="ready", **fields):
    answer = MasterStatus(state=state, **fields) if state else None
    return LivePipeline(SimpleNamespace(ready=ready), answer=answer), 2.0


def gateway(**fields):
    return ModelStatus(name="chat", **fields), 1.0


@pytest.mark.parametrize(
    ("masters", "gateways", "expected"),
    [
        ([master(idle_seconds=50)], [gateway()], Activity(idle_seconds=52)),
        ([master(idle_seconds=50)], [gateway(idle_seconds=9)], Activity(idle_seconds=10)),
        ([master(idle_seconds=50), master(idle_seconds=50, open=1)], [], Activity()),
        ([master(idle_seconds=50)], [gateway(), gateway(open=1)], Activity()),
        ([master(idle_seconds=50)], [gateway(waiting=1)], Activity(waiting=True)),
        ([master(idle_seconds=50), master(state=None)], [], Activity()),
        ([master(idle_seconds=None)], [], Activity()),
        ([master(idle_seconds=-99)], [], Activity()),
        ([master(idle_seconds=5), master(False, "loading")], [], Activity(idle_seconds=7)),
        ([master(False, "loading", idle_seconds=0)], [], Activity(False, math.inf, True)),
    ],
)
def test_the_most_recent_request_counts_and_an_unknown_one_is_open(masters, gateways, expected):
    assert activity_of(masters, gateways) == expected

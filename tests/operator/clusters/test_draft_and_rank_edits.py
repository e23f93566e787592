"""Edits of `spec.draft` and `placement.tensorParallel` in a cluster that serves."""

import pytest

from cake_planner.schema.feature_levels import FEATURE_LEVEL
from tests.operator.clusters.simulation import Simulation
from tests.operator.samples import DRAFT


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("before", "after"), [(2, 1), (4, 2), (4, 1), (1, 2), (2, 4)])
def test_a_change_of_ranks_finishes_although_the_old_pods_hold_the_gpus(before, after, replicas):
    nodes, placement = "ab"[:replicas], {"tensorParallel": before}
    fleet = {"level": FEATURE_LEVEL, "cards": max(before, after)}
    cluster = Simulation(nodes, **fleet, replicas=replicas, placement=placement)
    cluster.spec["placement"] = {"tensorParallel": after}
    cluster.run()
    assert (cluster.decision.rollout, len(cluster.routes)) == (None, replicas)
    assert {stage.ranks for stage in cluster.decision.status.stages} == {after}
    assert len(cluster.serving_nodes()) == len(cluster.decision.status.stages)


def test_a_replica_that_more_ranks_leave_no_room_for_gives_up_its_gpu():
    cluster = Simulation("a", level=FEATURE_LEVEL, cards=2, replicas=2, context=4096)
    cluster.spec["placement"] = {"tensorParallel": 2}
    cluster.run()
    assert [(stage.pipeline, stage.ranks) for stage in cluster.decision.status.stages] == [(0, 2)]
    assert cluster.serving_nodes() == ["a"]


def two_replicas(**mebibytes):
    return Simulation("ab", level=FEATURE_LEVEL, mebibytes=mebibytes, replicas=2, context=4096)


def test_a_draft_that_would_cost_a_replica_is_refused():
    cluster = two_replicas(a=20480, b=20480)
    cluster.add_draft(DRAFT)
    cluster.run()
    assert (cluster.outages, len(cluster.routes)) == (0, 2)
    assert "only 1 of 2 replicas would fit with the draft model" in str(cluster.decision.blocker)


def test_a_draft_goes_to_the_replica_that_has_room_and_comes_and_goes_without_an_outage():
    cluster = two_replicas(a=20480, b=24576)
    cluster.add_draft(DRAFT)
    cluster.run()
    assert [s.node for s in cluster.decision.status.stages if s.draft_bytes] == ["b"]
    del cluster.spec["draft"]
    cluster.run()
    assert not any(stage.draft_bytes for stage in cluster.decision.status.stages)
    assert (cluster.outages, len(cluster.routes), cluster.decision.rollout) == (0, 2, None)


def test_a_cache_claim_that_is_too_small_for_a_new_draft_is_named():
    model = {"id": "example/llama", "cache": {"storageClassName": "fast"}}
    cluster = Simulation("a", level=FEATURE_LEVEL, model=model, context=4096)
    cluster.add_draft(DRAFT)
    cluster.run()
    assert "cannot hold" not in str(cluster.decision.status.notes)
    (claim,) = (item for (kind, _), item in cluster.owned.items() if kind.endswith("Claim"))
    claim["spec"]["resources"]["requests"]["storage"] = "16Gi"
    cluster.run(1)
    assert "cannot hold the draft model too" in str(cluster.decision.status.notes)

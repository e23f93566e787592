"""Adapters and a vision tower that come to a cluster that serves."""

import msgspec
import pytest

from cake_operator.clusters import inspection
from cake_operator.clusters.sleep import SleepDecision, new_sleep
from cake_operator.health.readiness import Readiness
from cake_operator.health.status import status_of
from cake_operator.kube.drift import template_digest
from cake_planner.model.adapters import AdapterShape
from cake_planner.model.kv_cache import KVCacheSpec
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from tests.operator import samples
from tests.operator.clusters.simulation import IMAGE, Simulation
from tests.operator.samples import stored

SHAPE, WITH_TOWER = (
    msgspec.structs.replace(shape, caches=(KVCacheSpec(8, 128, 128),))
    for shape in (samples.SHAPE, samples.WITH_TOWER)
)
"""With caches, the context takes all the memory that is left."""
SQL = {"name": "sql", "id": "example/sql"}


def inspected(cluster, shape=SHAPE, weights=0, draft=None):
    found = [AdapterShape(each["name"], 16, "c" * 40) for each in cluster.spec.get("adapters", ())]
    status = inspection.status_of(stored(**cluster.spec), shape, IMAGE.name, draft, found, weights)
    cluster.status["inspection"] = msgspec.to_builtins(status)
    cluster.run()


def plan_of(cluster):
    status, owned = cluster.decision.status, cluster.owned.items()
    workers = {n: template_digest(item) for (kind, n), item in owned if kind == "StatefulSet"}
    return [(stage.name, stage.layers) for stage in status.stages], status.context, workers


def has_adapter(cluster, number=0):
    return "--adapter=sql=" in str(cluster.master(number))


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_adapter_comes_and_goes_without_an_outage_where_another_pipeline_can_serve(replicas):
    cluster = Simulation("ab", SHAPE, FEATURE_LEVEL, replicas=replicas)
    before = plan_of(cluster)
    cluster.spec["adapters"] = [SQL]
    inspected(cluster, weights=10**6)
    assert all(has_adapter(cluster, number) for number in range(replicas))
    assert plan_of(cluster) == before
    del cluster.spec["adapters"]
    cluster.run()
    assert (has_adapter(cluster), plan_of(cluster), cluster.outages) == (False, before, 0)


def test_a_lost_node_is_replaced_while_an_adapter_has_not_passed():
    cluster = Simulation("ab", SHAPE, FEATURE_LEVEL, adapters=[SQL])
    inspected(cluster, weights=10**6)
    master = template_digest(cluster.master())
    cluster.spec["adapters"] = [SQL, {"name": "typo", "id": "example/typo"}]
    cluster.change_node("a", unschedulable=True)
    cluster.run()
    assert (cluster.serving_nodes(), template_digest(cluster.master())) == (["b"], master)
    assert cluster.decision.adapters.reason == "Inspecting"


def test_a_sleeping_cluster_takes_the_adapters_that_fit_and_wakes_without_the_others():
    cluster = Simulation("a", SHAPE, FEATURE_LEVEL, idleSeconds=60)
    before, cluster.sleep = plan_of(cluster), SleepDecision(new_sleep(cluster.now))
    cluster.run(2)
    cluster.spec["adapters"] = [SQL]
    inspected(cluster, weights=10**6)
    cluster.spec["adapters"] = [SQL, {"name": "huge", "id": "example/huge"}]
    inspected(cluster, weights=10**9)
    assert [adapter.name for adapter in cluster.decision.status.adapters] == ["sql"]
    assert not cluster.pods and cluster.decision.adapters.reason == "AdaptersRefused"
    cluster.sleep = SleepDecision(is_wanted=True)
    cluster.run()
    assert (has_adapter(cluster), plan_of(cluster), cluster.serving_nodes()) == (
        True,
        before,
        ["a"],
    )


def test_a_replan_makes_room_for_adapters_that_the_running_plan_lacks_it_for():
    cluster = Simulation("ab", SHAPE, FEATURE_LEVEL, rollout={"surge": False})
    before = plan_of(cluster)
    cluster.spec["adapters"] = [SQL]
    inspected(cluster, weights=10**8)
    assert "`kubectl cake replan`" in str(cluster.decision.adapters)
    assert (has_adapter(cluster), plan_of(cluster), cluster.outages) == (False, before, 0)
    del cluster.status["placementDigest"]
    cluster.run()
    assert has_adapter(cluster) and cluster.serving_nodes() and not cluster.decision.adapters


def test_an_adapter_may_not_have_the_served_name():
    cluster = Simulation("a", SHAPE, FEATURE_LEVEL, master={"args": ["--served-name=sql"]})
    cluster.spec["adapters"] = [SQL]
    inspected(cluster, weights=1)
    assert "the model's own name" in str(cluster.decision.adapters) and not has_adapter(cluster)


@pytest.mark.parametrize(("spec", "has_room"), [({}, False), ({"context": 4096}, True)])
def test_the_first_report_of_a_tower_changes_no_plan(spec, has_room):
    cluster = Simulation("ab", SHAPE, FEATURE_LEVEL, **spec)
    before = plan_of(cluster)
    inspected(cluster, WITH_TOWER)
    status = cluster.decision.status
    assert plan_of(cluster) == before
    assert bool(status.stages[0].vision_bytes) == has_room
    assert ("no room for the vision tower (1.25 GiB on a)" in str(status.notes)) != has_room

    del cluster.status["placementDigest"]
    cluster.run()
    assert cluster.decision.status.stages[0].vision_bytes
    assert "vision tower" not in str(cluster.decision.status.notes)


def test_the_first_report_of_a_draft_models_tower_does_not_choose_the_context_again():
    cluster = Simulation("a", SHAPE, FEATURE_LEVEL, rollout={"surge": False})
    cluster.add_draft(samples.DRAFT)
    cluster.run()
    cluster.status["context"] = 8192  # As after a failover that had less room.
    cluster.run()
    before = plan_of(cluster)
    inspected(cluster, draft=msgspec.structs.replace(samples.DRAFT, vision=WITH_TOWER.vision))
    assert plan_of(cluster) == before


def test_adapters_that_passed_for_text_are_checked_again_before_a_master_takes_images():
    spec = {"adapters": [SQL], "master": {"args": ["--no-images"]}, "rollout": {"surge": False}}
    cluster = Simulation("a", WITH_TOWER, FEATURE_LEVEL, **spec)
    inspected(cluster, WITH_TOWER, weights=10**6)
    del cluster.spec["master"]
    cluster.run(1)
    assert "--no-images" in str(cluster.master())
    assert [item["kind"] for item in cluster.decision.objects] == ["Job"]
    inspected(cluster, WITH_TOWER, weights=10**6)
    assert has_adapter(cluster) and "--no-images" not in str(cluster.master())


def test_an_adapter_that_no_node_can_read_brings_no_gpu_for_a_sleeping_cluster():
    model = {"volume": {"nfs": {"server": "nas", "path": "/export"}}}
    spec = {"model": model, "idleSeconds": 60, "scaleUp": {"gpuMemory": "24Gi"}}
    cluster = Simulation("a", SHAPE, FEATURE_LEVEL, **spec)
    cluster.sleep = SleepDecision(new_sleep(cluster.now))
    cluster.run(2)
    del cluster.nodes["a"]
    cluster.spec["adapters"] = [SQL]
    cluster.run(2)
    assert not cluster.pods and not cluster.decision.blocker
    assert "no usable node" in str(cluster.decision.adapters)


def test_an_image_counts_as_having_served_although_an_adapter_is_refused():
    """Otherwise the next operator would restart the workers with its own default image."""
    cluster = Simulation("a", SHAPE, FEATURE_LEVEL)
    cluster.spec["adapters"] = [SQL]
    inspected(cluster, weights=10**9)
    readiness = Readiness(set(), 1, cluster.decision.adapters)
    status = status_of(stored(**cluster.spec), cluster.decision, readiness, "")
    assert status.phase == "Failed" and status.runtime_image.served

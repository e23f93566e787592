"""The context that the operator chooses and keeps, and the fields that need a newer image."""

import pytest

from cake_operator.clusters.context import context_to_keep
from cake_planner.schema.feature_levels import FEATURE_LEVEL
from cake_planner.schema.names import topology_name
from cake_planner.schema.status import MemoryCorrection
from tests.operator.clusters.simulation import Simulation
from tests.operator.samples import stored
from tests.operator.world import container
from tests.planner.placement.test_context import EIGHT_B, GPT_OSS_20B, MIXTURE

BIG = {"big": 81559}


def current(nodes, shape=EIGHT_B, **options):
    return Simulation(nodes, shape, FEATURE_LEVEL, **options)


def flags(cluster, number=0):
    return container(cluster.master(number)["spec"]["template"])["args"]


def test_a_lost_node_restarts_no_master_unless_the_context_must_shrink():
    cluster = current("ab", mebibytes=BIG)
    before = flags(cluster)
    assert {"--context=131072", "--kv-cache-tokens=131072"} < set(before)
    del cluster.nodes["big"]
    cluster.run()
    assert (cluster.serving_nodes(), flags(cluster)) == (["a", "b"], before)
    del cluster.nodes["b"]
    cluster.run()
    assert cluster.serving_nodes() == ["a"]
    assert 32768 < cluster.status["context"] < 131072
    assert f"--context={cluster.status['context']}" in flags(cluster)


def test_a_shrunk_context_is_restored_when_the_cluster_starts_again():
    cluster = current("a", mebibytes=BIG)
    big = cluster.nodes.pop("big")
    cluster.run()
    assert cluster.status["context"] < 131072
    cluster.spec["replicas"], cluster.nodes["big"] = 0, big
    cluster.run()
    cluster.spec["replicas"] = 1
    cluster.run()
    assert cluster.status["context"] == 131072


def test_a_shrunk_context_is_noted_and_a_replan_restores_it():
    cluster = current("a", mebibytes=BIG)
    big = cluster.nodes.pop("big")
    cluster.run()
    cluster.nodes["big"] = big
    cluster.run()
    assert cluster.status["context"] < 131072
    assert "has shrunk from 131072" in str(cluster.status["notes"])
    del cluster.status["placementDigest"]  # This is what `kubectl cake replan` does.
    cluster.run()
    assert (cluster.status["context"], "shrunk" in str(cluster.status)) == (131072, False)


@pytest.mark.parametrize(("served", "kept"), [(0, 0), (39936, 39936)])
def test_a_context_that_never_served_gives_way_to_a_memory_correction(served, kept):
    status = {"context": 39936, "servedContext": served, "contextDigest": stored().context_digest}
    cluster = stored(status=status)
    assert context_to_keep(cluster, []) == 39936
    assert context_to_keep(cluster, [MemoryCorrection("a", usable_bytes=20 << 30)]) == kept


def test_an_edit_goes_through_a_smaller_spare_without_an_outage_and_keeps_the_context():
    cluster = current("a", mebibytes=BIG)
    cluster.spec["master"] = {"args": ["--eager"]}
    cluster.run()
    assert (cluster.outages, cluster.serving_nodes()) == (0, ["big"])
    assert {"--eager", "--context=131072"} < set(flags(cluster))


def test_a_smaller_kv_cache_dtype_chooses_the_context_again():
    cluster = current("a")
    before = cluster.status["context"]
    cluster.spec["model"] = {"id": "example/llama-8b", "kvCacheDtype": "int8"}
    cluster.run()
    assert cluster.status["context"] > 1.8 * before
    assert "--kv-cache-dtype=int8" in flags(cluster)


def test_the_master_is_told_not_to_fill_a_card_whose_memory_the_user_has_named():
    cluster = current("a", placement={"nodes": {"a": {"memory": "22Gi"}}})
    assert "vram_bytes" in str(cluster.owned["ConfigMap", topology_name("chat", 0)])
    assert "vram_bytes" not in str(current("a").owned)


def test_expert_offload_reaches_the_master_and_the_status():
    cluster = current("a", MIXTURE, placement={"expertOffload": True})
    assert "--expert-offload" in flags(cluster)
    assert cluster.status["stages"][0]["hostBytes"] > 30 << 30


@pytest.mark.parametrize("reported", [GPT_OSS_20B, GPT_OSS_20B.at_level(0)])
def test_a_windowed_model_on_the_old_image_loses_a_node_under_the_old_sums(reported):
    sizes = {"big": 81559, "a": 20480, "b": 20480}
    old, new = (
        Simulation("", shape, level, sizes, context=49152, concurrency=4)
        for shape, level in ((reported, 0), (GPT_OSS_20B, FEATURE_LEVEL))
    )
    before = flags(old)
    for cluster in old, new:
        del cluster.nodes["big"]
        cluster.run()
    assert (len(old.serving_nodes()), len(new.serving_nodes()), flags(old)) == (2, 1, before)


@pytest.mark.parametrize(
    "edit",
    [
        {"model": {"id": "example/llama-8b", "kvCacheDtype": "int8"}},
        {"placement": {"expertOffload": True}},
        {"master": {"args": ["--strict"]}},
        {"master": {"args": ["--cors-origin", "*"]}},
        {"master": {"args": ["--cors-origin=https://a.example"]}},
    ],
)
def test_a_field_that_the_image_lacks_is_refused_and_the_pods_go_on(edit):
    cluster = Simulation("a")
    before = flags(cluster)
    assert "--context=4096" in before
    cluster.spec |= edit
    cluster.run()
    assert (cluster.outages, flags(cluster)) == (0, before)
    assert cluster.decision.blocker.reason == "ImageTooOld"
    assert "upgrade" in str(cluster.decision.blocker)


def test_a_current_image_gets_the_flags_that_an_older_one_lacks():
    cluster = current("a")
    cluster.spec |= {"master": {"args": ["--strict", "--cors-origin=*"]}}
    cluster.run()
    assert flags(cluster)[-2:] == ["--strict", "--cors-origin=*"]

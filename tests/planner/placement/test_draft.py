import re

import msgspec
import pytest

from cake_planner.errors import CakeError
from cake_planner.model.memory import CONTEXT_BYTES, PROCESS_BYTES
from cake_planner.placement.cluster import WITHOUT_DRAFT, NoFit, plan_cluster
from cake_planner.schema.spec import parse_spec
from tests.planner.samples import LLAMA_1B, LLAMA_8B, node, shape_of

SHAPE, DRAFT = shape_of(LLAMA_8B), shape_of(LLAMA_1B)
"""With their caches, they need about 17.7 and 3.9 GiB."""


def card(name, gib, product="Test"):
    return node(name, product, int(gib * 1024))


def planned(nodes, previous=None, draft=DRAFT, optional=False, delays=(), **spec):
    spec = parse_spec({"model": {"id": "a/b"}, "context": 4096} | spec)
    stages = previous.stage_statuses if previous else ()
    options = {"draft": draft, "draft_is_optional": optional, "delays": dict(delays)}
    result = plan_cluster(spec, SHAPE, nodes, stages, name="chat", **options)
    assert all(s.used_bytes <= s.device.usable_bytes for s in result.workers.values())
    return result


def hosts(plan):
    return [stage.node for stage in plan.stage_statuses if stage.draft_bytes]


def split(plan):
    return {stage.node: stage.layers for stage in plan.stage_statuses}


def test_the_layers_make_room_for_the_draft_on_the_fast_card():
    nodes = [card("fast", 16, "NVIDIA-H100"), card("slow", 16, "Tesla-T4")]
    with_it, without = planned(nodes), planned(nodes, draft=None)
    assert hosts(with_it) == ["fast"] and not hosts(without)
    counts = [
        {s.device.node: len(s.layers) for s in p.workers.values()} for p in (with_it, without)
    ]
    assert counts[0]["fast"] < counts[1]["fast"]


def test_a_new_draft_goes_where_there_is_room_and_moves_no_layer():
    nodes = [card("fast", 12, "NVIDIA-H100"), card("slow", 16, "Tesla-T4")]
    before = planned(nodes, draft=None)
    after = planned(nodes, before)
    assert (split(after), hosts(after)) == (split(before), ["slow"])
    assert planned([*nodes, card("new", 80, "NVIDIA-H100")], after).stages == after.stages
    assert planned(nodes, after, draft=None).stages == before.stages


def test_a_spare_takes_the_draft_with_the_lost_layers():
    nodes = {name: card(name, 14) for name in "abc"}
    before = planned(list(nodes.values()))
    (lost,) = hosts(before)
    after = planned([each for name, each in nodes.items() if name != lost], before)
    assert sorted(split(after).values()) == sorted(split(before).values())
    assert hosts(after) == ["c"]


def test_after_a_loss_it_serves_without_the_draft_until_there_is_room():
    nodes = [card(name, 11) for name in "abc"]
    before = planned(nodes)
    assert len(before.stages) == 3
    with pytest.raises(NoFit):
        planned(nodes[:2], before)
    bare = planned(nodes[:2], before, optional=True)
    assert (hosts(bare), bare.notes) == ([], [f"pipeline 0 {WITHOUT_DRAFT}"])
    assert planned(nodes[:2], bare, optional=True).stages == bare.stages
    assert len(hosts(planned(nodes, bare, optional=True))) == 1


def test_only_the_replica_without_room_goes_without_the_draft():
    nodes = [card("a", 20), card("roomy", 24)]
    first = planned(nodes, replicas=2)
    assert (len(first.pipelines), hosts(first), first.missing_drafts) == (2, ["roomy"], 1)
    assert planned(nodes, first, optional=True, replicas=2).stages == first.stages


def test_on_a_cpu_the_drafts_process_counts_against_the_memory_limit():
    (stage,) = planned([node("plain")], placement={"allowCPU": True}).stage_statuses
    (on_gpu,) = planned([card("a", 80)]).stage_statuses
    assert stage.draft_bytes == on_gpu.draft_bytes - CONTEXT_BYTES + PROCESS_BYTES


def test_no_fit_counts_the_draft_and_names_remedies_that_work():
    nodes = [card("a", 21.5)]
    with pytest.raises(NoFit, match=r"draft model \d\.\d\d GiB.* fit with no draft model") as error:
        planned(nodes)
    most = int(re.search(r"with context (\d+)", str(error.value))[1])
    assert hosts(planned(nodes, context=most)) == ["a"]
    with pytest.raises(NoFit):
        planned(nodes, context=most + 16)


def test_pins_keep_their_layers_and_the_draft_goes_beside_them_or_elsewhere():
    def pinned(sizes):
        pins = {"nodes": {"a": {"layers": "0-15"}}}
        result = planned([card(*each) for each in zip("ab", sizes, strict=True)], placement=pins)
        assert split(result) == {"a": "0-15", "b": "16-31"}
        return hosts(result)

    assert (pinned([16, 11]), pinned([11, 16])) == (["a"], ["b"])
    with pytest.raises(NoFit, match="the pins leave no stage room for the draft model"):
        pinned([11, 11])


def test_a_chosen_context_leaves_room_for_the_drafts_growing_cache():
    nodes = [card("a", 26)]
    with_it, without = (planned(nodes, draft=each, context=None) for each in (DRAFT, None))
    assert 16384 < with_it.workload.context < without.workload.context
    assert with_it.stage_statuses[0].draft_bytes > planned(nodes).stage_statuses[0].draft_bytes


def test_a_large_fleet_gives_each_replica_a_draft():
    nodes = [card(f"n{n}", 12 + n % 7) for n in range(100)]
    assert len(hosts(planned(nodes, replicas=3))) == 3


def test_a_recurrent_draft_is_refused():
    with pytest.raises(CakeError, match="recurrent") as error:
        planned([card("a", 80)], draft=msgspec.structs.replace(DRAFT, recurrent=True))
    assert error.value.reason == "InvalidDraft"


def test_a_slow_link_is_avoided_by_a_fresh_plan_and_moves_no_running_one():
    nodes, slow = [card(name, 14) for name in "abc"], {"a": 0.02, "b": 0}
    before = planned(nodes, draft=None)
    assert split(before).keys() == {"a", "b"}
    kept = planned(nodes, before, None, delays=slow)
    assert kept.stages == before.stages and "a fresh one is estimated" in kept.notes[0]
    assert split(planned(nodes, None, None, delays=slow)).keys() == {"b", "c"}
    # If every measured link is slow, the others probably are too.
    assert not planned(nodes, before, None, delays=dict.fromkeys("ab", 0.02)).notes

import random
import re
from dataclasses import replace
from itertools import combinations, groupby, pairwise, permutations

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from msgspec import structs

from cake_planner.errors import CakeError
from cake_planner.inventory.devices import Device
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.memory import GIB
from cake_planner.model.vision import VisionShape
from cake_planner.placement import search
from cake_planner.placement.replan import moved_layers
from cake_planner.placement.split import WORTH_STAYING, plan
from tests.planner.samples import LLAMA_70B, shape_of

BIG = shape_of(LLAMA_70B)
LOAD = memory.workload(BIG)
OBJECTIVES = ["latency", "throughput"]


def gpu(node, gib, gb_per_second=1000, slot=0):
    return Device(node, slot, "gpu", "GPU", int(gib * GIB), int(gib * GIB), gb_per_second * 1e9)


def counts(result):
    return {stage.device.node: len(stage.layers) for stage in result.stages}


def assignment(result):
    return [(stage.device, stage.layers) for stage in result.stages]


def side_by_side(devices):
    runs = [node for node, _ in groupby(device.node for device in devices)]
    return len(runs) == len(set(runs))


def times(shape, load, pairs):
    """The time of a token and of the slowest stage, or None if a stage does not fit."""
    stages = []
    for device, layers in pairs:
        need = memory.stage_bytes(shape, load, [layers], memory.needed_blocks(load))
        is_short = load.images and layers.first == 0 and len(layers) < shape.vision.layers
        if need > device.usable_bytes or is_short:
            return None
        read = len(layers) * memory.layer_bytes(shape, load)
        read += (layers.last == shape.layer_count - 1) * memory.vocabulary_bytes(shape, load)
        stages.append(read / device.bandwidth)
    hops = sum(0.0015 if a.node == b.node else 0.002 for (a, _), (b, _) in pairwise(pairs))
    return sum(stages) + hops, max(stages)


def brute_force(shape, load, devices, min_stages):
    """The times of every way to order some of the devices and cut the layers."""
    for size in range(min_stages, len(devices) + 1):
        for order in filter(side_by_side, permutations(devices, size)):
            for cuts in combinations(range(1, shape.layer_count), size - 1):
                ranges = [LayerRange(a, b - 1) for a, b in pairwise([0, *cuts, shape.layer_count])]
                if found := times(shape, load, list(zip(order, ranges, strict=True))):
                    yield found


def check_sound(result, shape, load, min_stages):
    devices = [stage.device for stage in result.stages]
    assert [i for s in result.stages for i in s.layers.indices] == list(range(shape.layer_count))
    assert len(set(devices)) == len(devices) >= min_stages
    assert side_by_side(devices)
    assert all(stage.used_bytes <= stage.device.usable_bytes for stage in result.stages)
    assert result.kv_blocks >= memory.needed_blocks(load)


@st.composite
def problems(draw):
    shape = shape_of(
        LLAMA_70B
        | {
            "num_hidden_layers": draw(st.sampled_from([6, 5, 7, 3, 2, 1])),
            "vocab_size": draw(st.sampled_from([1000, 128256])),
            "tie_word_embeddings": draw(st.booleans()),
        }
    )
    cards = st.tuples(
        st.sampled_from("abc"),
        st.sampled_from([2.5, 4.5, 6, 8, 16]) | st.floats(1, 12),
        st.sampled_from([300, 900, 1000, 3000]),
    )
    devices = [
        gpu(*card, slot) for slot, card in enumerate(draw(st.lists(cards, min_size=2, max_size=5)))
    ]
    load = memory.workload(shape, draw(st.sampled_from([100, 4096, 16384])))
    if draw(st.booleans()):  # The first stage then costs more, and may need several layers.
        weights, layers = draw(st.sampled_from([GIB // 8, GIB])), st.integers(1, shape.layer_count)
        shape = structs.replace(shape, vision=VisionShape(weights, 10**7, draw(layers)))
        load = replace(load, images=True)
    return shape, load, devices, draw(st.sampled_from([1, 1, 2, 3, 4]))


@settings(max_examples=300)
@given(problems())
def test_both_objectives_equal_brute_force(problem):
    shape, load, devices, min_stages = problem
    possible = list(brute_force(*problem))
    if not possible:
        event("no fit")
        with pytest.raises(CakeError) as refusal:
            plan(shape, load, devices, "latency", min_stages)
        assert refusal.value.reason == "NoFit"
        return
    quickest, steadiest = (plan(shape, load, devices, goal, min_stages) for goal in OBJECTIVES)
    event(f"{len(quickest.stages)} stages")
    check_sound(quickest, shape, load, min_stages)
    check_sound(steadiest, shape, load, min_stages)
    assert times(shape, load, assignment(quickest))[0] == pytest.approx(min(possible)[0])
    assert quickest.token_seconds == pytest.approx(min(possible)[0])
    bottleneck = min(slowest for _, slowest in possible)
    quickest_at_it = min(token for token, slowest in possible if slowest < bottleneck * 1.000001)
    assert times(shape, load, assignment(steadiest)) == pytest.approx((quickest_at_it, bottleneck))


@given(problems(), st.randoms(), st.sampled_from(OBJECTIVES))
def test_the_order_of_devices_changes_nothing(problem, shuffler, objective):
    shape, load, devices, min_stages = problem

    def outcome(listed):
        try:
            return plan(shape, load, listed, objective, min_stages)
        except CakeError as error:
            return str(error)

    assert outcome(devices) == outcome(shuffler.sample(devices, len(devices)))


def random_fleet(seed, nodes, most_gpus):
    draw = random.Random(seed)
    cards = [(draw.uniform(6, 80), draw.choice([300, 600, 900, 2000])) for _ in range(nodes)]
    return [
        gpu(f"n{index}", *card, slot)
        for index, card in enumerate(cards)
        for slot in range(draw.randint(1, most_gpus))
    ]


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("seed", range(20))
def test_the_search_for_large_fleets_comes_close_to_the_exact_one(seed, objective, monkeypatch):
    devices = random_fleet(seed, 7, 2)
    exact = plan(BIG, LOAD, devices, objective)
    monkeypatch.setattr(search, "EXACT_SELECTIONS", 0)
    likely = plan(BIG, LOAD, devices, objective)
    check_sound(likely, BIG, LOAD, 1)
    slack = 1.05 if objective == "latency" else 1.000001
    assert likely.cost(objective) <= slack * exact.cost(objective)


@pytest.mark.parametrize(
    ("objective", "stages"), [("latency", 1), ("latency", 80), ("throughput", 1)]
)
def test_a_thousand_nodes(objective, stages):
    result = plan(BIG, LOAD, random_fleet(0, 1000, 8), objective, stages)
    check_sound(result, BIG, LOAD, stages)
    assert {stage.device.bandwidth for stage in result.stages} == {2000e9}


def test_equal_speeds_share_layers_in_proportion_to_memory():
    devices = [gpu("a", 400), gpu("b", 200), gpu("c", 200)]
    assert counts(plan(BIG, LOAD, devices, min_stages=3)) == {"a": 40, "b": 20, "c": 20}


def test_local_stages_split_evenly_and_in_order():
    result = plan(BIG, LOAD, [gpu("local", 200, slot=n) for n in range(4)], min_stages=4)
    assert [(s.device.slot, len(s.layers)) for s in result.stages] == [(n, 20) for n in range(4)]


def test_latency_leaves_a_slow_device_out_and_throughput_uses_it():
    devices = [gpu("fast", 200, 3000), gpu("slow", 200, 1000)]
    assert counts(plan(BIG, LOAD, devices)) == {"fast": 80}
    assert counts(plan(BIG, LOAD, devices, min_stages=2)) == {"fast": 79, "slow": 1}
    assert counts(plan(BIG, LOAD, devices, "throughput")) == {"fast": 61, "slow": 19}


def test_a_plan_that_fits_stays_and_tells_of_a_better_one():
    devices = [gpu("a", 80), gpu("b", 80)]
    first = plan(BIG, LOAD, devices)
    assert plan(BIG, LOAD, [*devices, gpu("c", 90)], previous=assignment(first)) == first
    kept = plan(BIG, LOAD, [*devices, gpu("new", 200, 4000)], previous=assignment(first))
    assert kept.stages == first.stages
    assert counts(kept.better) == {"new": 80}


def test_a_plan_that_no_longer_holds_is_replaced():
    old, spare = [gpu("a", 80), gpu("b", 80)], gpu("c", 80)
    previous = assignment(plan(BIG, LOAD, old))
    assert counts(plan(BIG, LOAD, [old[0], spare], previous=previous)).keys() == {"a", "c"}
    assert len(plan(BIG, LOAD, [*old, spare], min_stages=3, previous=previous).stages) == 3
    longer = replace(LOAD, context=32768)
    assert len(plan(BIG, longer, [*old, spare], previous=previous).stages) == 3
    shallow = shape_of(LLAMA_70B | {"num_hidden_layers": 8})
    assert len(plan(shallow, LOAD, old, previous=previous).stages) == 1


def test_a_spare_takes_just_the_lost_layers_unless_it_is_much_slower():
    a, b, c = (gpu(name, 60) for name in "abc")
    previous = assignment(plan(BIG, LOAD, [a, b, c]))
    spare = gpu("spare", 100)
    replanned = assignment(plan(BIG, LOAD, [a, c, spare], previous=previous))
    assert replanned == [(spare if device is b else device, layers) for device, layers in previous]

    a, b, c = (gpu(name, 80) for name in "abc")
    previous = assignment(plan(BIG, LOAD, [a, b, c], min_stages=3))
    without_b = plan(BIG, LOAD, [a, c, gpu("slow", 80, 50)], previous=previous)
    assert counts(without_b).keys() == {"a", "c"}


def test_survivors_keep_their_order():
    a, b, c = (gpu(name, 80) for name in "abc")
    previous = [(c, LayerRange(0, 26)), (b, LayerRange(27, 53)), (a, LayerRange(54, 79))]
    assert list(counts(plan(BIG, LOAD, [a, c]))) == ["a", "c"]
    assert list(counts(plan(BIG, LOAD, [a, c], previous=previous))) == ["c", "a"]


@settings(max_examples=200)
@given(problems(), st.sampled_from(OBJECTIVES), st.integers(0, 4))
def test_a_replan_is_valid_and_moves_no_more_than_a_fresh_plan(problem, objective, lost):
    shape, load, devices, min_stages = problem
    try:
        previous = assignment(plan(shape, load, devices, objective, min_stages))
        rest = [device for device in devices if device is not previous[lost % len(previous)][0]]
        fresh = plan(shape, load, rest, objective, min_stages)
    except CakeError:
        return
    replanned = plan(shape, load, rest, objective, min_stages, previous)
    check_sound(replanned, shape, load, min_stages)
    assert replanned.cost(objective) <= WORTH_STAYING * fresh.cost(objective)
    assert moved_layers(assignment(replanned), previous) <= moved_layers(
        assignment(fresh), previous
    )


def refusal(devices, load=LOAD, **options):
    with pytest.raises(CakeError) as caught:
        plan(BIG, load, devices, **options)
    return str(caught.value)


@pytest.mark.parametrize("setting", ["context", "concurrency"])
def test_a_refusal_suggests_the_most_that_fits(setting):
    devices, load = [gpu("a", 80), gpu("b", 80)], replace(LOAD, context=32768)
    message = refusal(devices, load)
    assert "weights 131.4 GiB, KV cache 40.0 GiB" in message
    assert "160.0 GiB is usable on 2 devices" in message
    most = int(re.search(rf"with {setting} (\d+)", message)[1])
    plan(BIG, replace(load, **{setting: most}), devices)
    refusal(devices, replace(load, **{setting: most + 1}))


def test_other_refusals_name_their_cure():
    assert "add devices" in refusal([gpu("a", 24)])
    assert "no device is usable" in refusal([])
    assert "fit with dtype bfloat16" in refusal([gpu("a", 200)], replace(LOAD, dtype="float32"))
    assert "fewer than the 2 stages" in refusal([gpu("a", 200)], min_stages=2)
    assert "fit with minStages 1" in refusal([gpu("a", 200), gpu("b", 1)], min_stages=2)
    assert "at most 80" in refusal([gpu("a", 200)], min_stages=81)
    assert "layers cannot be divided" in refusal([gpu(f"n{n}", 1.5) for n in range(200)])


@pytest.mark.parametrize(("gib", "bits"), [(80, "int8"), (55, "int4")])
def test_a_refusal_names_the_mildest_quantization_that_fits(gib, bits):
    with pytest.raises(CakeError, match=f"it would fit with quantization {bits}$"):
        plan(BIG, LOAD, [gpu("a", gib)])
    assert plan(BIG, replace(LOAD, quantization=bits), [gpu("a", gib)]).stages

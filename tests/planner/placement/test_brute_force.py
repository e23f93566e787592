"""Drafts, ranks, towers and delays against a search of every order, split and draft host."""

from dataclasses import replace
from itertools import combinations, pairwise, permutations

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from msgspec import structs

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.draft import draft_bytes, draft_workload
from cake_planner.model.tensor_parallel import rank_shape
from cake_planner.model.vision import VisionShape
from cake_planner.placement import estimates, search
from cake_planner.placement.pins import PipelineRequirements
from tests.planner.placement.test_split import check_sound, gpu, side_by_side
from tests.planner.samples import LLAMA_1B, LLAMA_70B, shape_of

DRAFT = shape_of(LLAMA_1B | {"num_hidden_layers": 2, "vocab_size": 1000})


def every_plan(shape, load, devices, min_stages, draft):
    """The time of a pass with its draft steps, and that of the slowest stage."""
    small = draft_workload(DRAFT, shape, load)
    size = draft_bytes(DRAFT, small) + memory.CONTEXT_BYTES
    read = 2 * memory.layer_bytes(DRAFT, small) + memory.vocabulary_bytes(DRAFT, small)
    shapes = {ranks: rank_shape(shape, ranks) for ranks in (1, 2)}

    def stage(device, layers):
        own = shapes[device.ranks]
        need = memory.stage_bytes(own, load, [layers], memory.needed_blocks(load))
        weights = len(layers) * memory.layer_bytes(own, load)
        weights += (layers.last == shape.layer_count - 1) * memory.vocabulary_bytes(own, load)
        ring_steps = len(layers) * 4 * (device.ranks - 1)
        seconds = weights / device.bandwidth + ring_steps * estimates.GPU_RING_STEP_SECONDS
        return device.usable_bytes - need, seconds

    for count in range(min_stages, len(devices) + 1):
        for order in filter(side_by_side, permutations(devices, count)):
            delays = [0, *(device.delay for device in order), 0]
            nodes = ["master", *(device.node for device in order), "master"]
            links = sum(
                sum(d)
                for d, (a, b) in zip(pairwise(delays), pairwise(nodes), strict=True)
                if a != b
            )
            crossings = sum(a.node != b.node for a, b in pairwise(order))
            links += (count - 1) * search.MEASURED_HOP_SECONDS + crossings * search.LAN_SECONDS
            for cuts in combinations(range(1, shape.layer_count), count - 1):
                ranges = [LayerRange(a, b - 1) for a, b in pairwise([0, *cuts, shape.layer_count])]
                if load.images and len(ranges[0]) < shape.vision.layers:
                    continue
                spare, times = zip(*map(stage, order, ranges), strict=True)
                drafting = [estimates.DRAFT_STEPS * read / d.bandwidth for d in order]
                options = [t for t, room in zip(drafting, spare, strict=True) if room >= size]
                if min(spare) >= 0 and (options or not draft):
                    yield sum(times) + links + (min(options) if draft else 0), max(times)


@st.composite
def problems(draw):
    sizes = {"num_hidden_layers": draw(st.sampled_from([5, 6, 3, 1]))}
    shape = shape_of(LLAMA_70B | sizes | {"vocab_size": draw(st.sampled_from([1000, 128256]))})
    cards = st.tuples(
        st.sampled_from("abc"),
        st.sampled_from([3.5, 4.5, 6, 8, 16]) | st.floats(1, 12),
        st.sampled_from([300, 1000, 3000]),
    )
    delays = {node: draw(st.sampled_from([0, 0, 0.002, 0.01])) for node in "abc"}
    devices = [
        replace(gpu(*card, slot), delay=delays[card[0]], ranks=draw(st.sampled_from([1, 1, 2])))
        for slot, card in enumerate(draw(st.lists(cards, min_size=2, max_size=4)))
    ]
    load = memory.workload(shape, draw(st.sampled_from([100, 4096])))
    if draw(st.booleans()):
        layers = draw(st.integers(1, max(shape.layer_count - 2, 1)))
        shape = structs.replace(shape, vision=VisionShape(1 << 29, 10**7, layers))
        load = replace(load, images=True)
    return (
        shape,
        load,
        devices,
        draw(st.sampled_from([1, 1, 2, 3])),
        draw(st.sampled_from([DRAFT, DRAFT, None])),
    )


@settings(max_examples=200)
@given(problems())
def test_both_objectives_equal_brute_force(problem):
    shape, load, devices, min_stages, draft = problem
    possible = list(every_plan(*problem))
    event(f"fits: {bool(possible)}, draft: {bool(draft)}")
    for column, objective in enumerate(["latency", "throughput"]):
        requirements = PipelineRequirements(shape, load, objective, min_stages, draft)
        if not possible:
            with pytest.raises(CakeError, match=r"needs|stages were asked"):
                requirements.plan(devices, {})
            continue
        result = requirements.plan(devices, {})
        check_sound(result, shape, load, min_stages)
        assert sum(bool(stage.draft_bytes) for stage in result.stages) == bool(draft)
        assert result.cost(objective) == pytest.approx(min(each[column] for each in possible))
        assert requirements.keep(result.assignment, {}).draft_device == result.draft_device

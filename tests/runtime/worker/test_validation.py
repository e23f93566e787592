"""What a frame may say of images, adapters and pooled inputs."""

from dataclasses import replace

import pytest
from msgspec import structs

from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_planner.model.shape import PoolingShape, VisionShape
from cake_runtime.batch import Chunk, ImageSpan, PromptScoring
from cake_runtime.link.messages import Assignment, BadFrame, Forward, Hop
from cake_runtime.worker.validation import check_assignment, check_batch
from tests.runtime.fakes import SHAPE

EPOCH = (1, 1)
SEEING = structs.replace(SHAPE, vision=VisionShape(1, 1, layers=4))
TEXT = Assignment(EPOCH, [Hop(LayerRange(0, 11), "")], workload(SHAPE), 4, False)
IMAGES = structs.replace(TEXT, workload=replace(TEXT.workload, images=True, context=10**4))


def check(assign=IMAGES, shape=SEEING, **changes):
    chunk = replace(Chunk([1] * 8, 10, [0, 1]), **changes)
    check_batch(Forward(EPOCH, 0, 0, [chunk]), assign, shape)


def span(start, end, **fields):
    return ImageSpan(start, end, **{"digest": b"x"} | fields)


def test_images_may_touch_and_reach_beyond_their_chunk():
    spans = [span(5, 11, columns=3), span(11, 17, bidirectional=True), span(17, 30)]
    check(images=spans, rope_shift=-5, second_segment=18)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"adapter": 1}, "an adapter"),
        ({"adapter": -1}, "an adapter"),
        ({"second_segment": 19}, "a position"),
        ({"second_segment": -1}, "a position"),
        ({"rope_shift": 1}, "RoPE shift"),
        ({"rope_shift": -11}, "RoPE shift"),
        ({"rope_shift": -6, "images": [span(5, 11)]}, "RoPE shift"),
        ({"images": [span(-1, 12)]}, "out of"),
        ({"images": [span(2, 10)]}, "out of place"),
        ({"images": [span(18, 20)]}, "out of place"),
        ({"images": [span(12, 12)]}, "out of place"),
        ({"images": [span(12, 2**40)]}, "out of place"),
        ({"images": [span(10, 14), span(13, 15)]}, "out of place"),
        ({"images": [span(10, 9000)]}, "too long"),
        ({"images": [span(10, 12, digest=bytes(65))]}, "too long"),
        ({"images": [span(10, 14, columns=3)]}, "not whole"),
        ({"images": [span(10, 14, columns=-2)]}, "not whole"),
        ({"images": [span(9, 14, bidirectional=True)]}, "cuts"),
        ({"images": [span(10, 19, bidirectional=True)]}, "cuts"),
        ({"images": [span(10, 12)], "follows": 0, "samples": 8}, "placeholder"),
        ({"images": [span(10, 12)], "assign": TEXT}, "turned off"),
    ],
)
def test_a_chunk_out_of_bounds_is_refused(changes, words):
    with pytest.raises(BadFrame, match=words):
        check(**changes)


def test_the_first_stage_needs_a_tower_and_each_layer_that_takes_its_features():
    check_assignment(structs.replace(IMAGES, hops=[Hop(LayerRange(0, 3), "")]), SEEING)
    check_assignment(structs.replace(IMAGES, hops=[Hop(LayerRange(4, 4), "")]), SHAPE)
    for last, shape in (2, SEEING), (11, SHAPE):
        with pytest.raises(BadFrame, match="cannot take images"):
            check_assignment(structs.replace(IMAGES, hops=[Hop(LayerRange(0, last), "")]), shape)


def test_an_encoder_takes_whole_inputs_and_gives_no_tokens():
    encoder = structs.replace(SHAPE, pooling=PoolingShape("embed", 1, encoder=True))
    check_batch(Forward(EPOCH, 0, 0, [Chunk([1], 0, [], 1)] * 300), TEXT, encoder)
    for changes in {"start": 1}, {"blocks": [0]}, {"samples": 2}, {"scoring": PromptScoring([1])}:
        with pytest.raises(BadFrame):
            check(TEXT, encoder, **{"start": 0, "blocks": []} | changes)


def test_an_encoders_context_ends_with_its_table_of_positions():
    pooling, context = PoolingShape("embed", 1, encoder=True), TEXT.workload.context
    check_assignment(TEXT, structs.replace(SHAPE, pooling=pooling, max_context=context))
    with pytest.raises(BadFrame, match="its context"):
        check_assignment(TEXT, structs.replace(SHAPE, pooling=pooling, max_context=context - 1))

import pytest
import torch

from cake_planner.batching import blocks_for
from cake_runtime.batch import Chunk
from cake_runtime.model.cuda import graphs
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.forward_batch import ForwardBatch, PackedBatch
from tests.runtime import tiny
from tests.runtime.model.cuda.test_decoder import FUSED, fast, small_model
from tests.runtime.scoring import assert_stages_score_as_transformers

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("lengths", "bucket"),
    [([1], 1), ([1] * 3, 4), ([5, 1, 3], 16), ([1] * 128, 128), ([1] * 129, None), ([17], None)],
)
def test_a_batch_takes_the_smallest_graph_that_holds_it(lengths, bucket):
    batch = ForwardBatch.of([Chunk([0] * n, 0, [0] * blocks_for(n)) for n in lengths], CPU)
    assert graphs.bucket_for(batch, graphs.BUCKETS) == bucket


def test_block_tables_that_outgrow_the_buffer_take_no_graph():
    batch = ForwardBatch.of([Chunk([0], 0, [0] * (graphs.TABLE_ENTRIES + 1))], CPU)
    assert graphs.bucket_for(batch, graphs.BUCKETS) is None


@pytest.mark.parametrize("from_host", [False, True])
def test_filling_leaves_nothing_of_an_earlier_batch(from_host):
    def put(chunks, rows):
        batch = PackedBatch.of(chunks)
        padded.upload(batch, rows) if from_host else padded.fill(batch.on(CPU), rows)

    padded = graphs.PaddedBatches(8, CPU, mrope=True)
    seen = padded.blank(4)
    put([Chunk([9], 9, [9], samples=1, adapter=9, rope_shift=-1)] * 7, 8)
    put([Chunk([5, 6], 15, [2, 1], samples=1), Chunk([7], 0, [3], adapter=2)], 4)
    assert seen.adapters.tolist() == [0, 0, 2, 0]
    assert seen.rope_positions.tolist() == [15] * 3 + [16] * 3 + [0] * 6
    assert seen.tokens.tolist() == [5, 6, 7, 0]
    assert seen.positions.tolist() == [15, 16, 0, 0]
    assert seen.slot_mapping.tolist() == [47, 16, 48, -1]
    assert seen.sample_rows.tolist() == [1, 0, 0, 0]
    assert seen.spans.tolist() == [0, 2, 15, 0, 2, 1, 0, 2] + [-1] * 8
    assert seen.block_tables[:3].tolist() == [2, 1, 3]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows compute on garbage.
def test_padded_replays_equal_transformers(replays):
    model, [first, second] = small_model("qwen2"), tiny.random_prompts(8, 3)
    stages = tiny.stages_of(model, fast({*FUSED, FastPath.GRAPHS}), ("0", "1"))
    # A padding row that stored anything would overwrite KV cache slot 0, which is in use.
    batches = [
        [Chunk(first[:4], 0, [0]), Chunk(second[:1], 0, [tiny.BLOCKS - 1])],
        [Chunk(first[4:6], 4, [0], samples=2), Chunk(second[1:2], 1, [tiny.BLOCKS - 1])],
        [Chunk(second[2:], 2, [tiny.BLOCKS - 1], samples=1)],
        [Chunk(first[6:], 6, [0], samples=1)],
    ]
    logits = []
    for chunks in batches:
        output = None
        for stage, layers in stages:
            output = stage.forward(layers, chunks, output)
        logits.append(output.clone())
    wanted = tiny.reference_logits(model, [first, second])[[4, 5, 10, 7]]
    torch.testing.assert_close(torch.cat(logits), wanted, atol=5e-5, rtol=0)
    assert len(replays) == 2 * 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["gemma2", "granite"])
def test_prompts_are_scored_as_by_transformers_with_and_without_a_graph(name, replays):
    model = small_model(name)
    stages = tiny.stages_of(model, fast({*FUSED, FastPath.GRAPHS}), ("0-1",))
    # A batch of 6 tokens is too large for these graphs. The next has 4, and the last has 1.
    assert_stages_score_as_transformers(model, stages, (6, 2), 6)
    assert len(replays) == 2

"""tests/runtime/model/tensor_parallel holds the estimates against what ranks allocate."""

import pytest

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.tensor_parallel import check_divisible, rank_shape
from tests.planner.samples import LLAMA_70B, shape_of

NARROW = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16}


@pytest.mark.parametrize(
    ("sizes", "quantization", "ranks", "error"),
    [
        (NARROW, "none", 4, "3 KV heads among 4 ranks; use one of .*: 2, 3, 6$"),
        (NARROW, "none", 9, "6 attention heads among 9 ranks"),
        (NARROW, "int4", 6, "6 heads of 16 numbers, quantised in groups of 32, .*: 2, 3$"),
    ],
)
def test_a_refusal_names_the_part_and_the_numbers_that_work(sizes, quantization, ranks, error):
    shape = shape_of(LLAMA_70B | sizes)
    with pytest.raises(CakeError, match=error) as raised:
        check_divisible(shape, memory.workload(shape, quantization=quantization), ranks)
    assert raised.value.reason == "InvalidSpec"


def test_ranks_beyond_the_kv_heads_shrink_the_weights_but_not_the_cache():
    shape = shape_of(LLAMA_70B)
    load, layers = memory.workload(shape), [LayerRange(0, shape.layer_count - 1)]
    one, eight, sixteen = (rank_shape(shape, ranks) for ranks in (1, 8, 16))
    for count in memory.weight_bytes, memory.read_bytes:
        whole = count(one, load, layers)
        assert count(eight, load, layers) == pytest.approx(whole / 8, rel=0.002)
        assert whole / 16 < count(sixteen, load, layers) < whole / 15
    blocks = [memory.block_bytes(own, load, layers) for own in (one, eight, sixteen)]
    assert blocks[0] / 8 == blocks[1] == blocks[2]

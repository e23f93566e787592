"""Any number of ranks, every block type and the CUDA backend, with threads for ranks."""

import gc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.ggml import BLOCK_TYPES
from cake_planner.model.shape import model_shape
from cake_planner.model.tensor_parallel import check_divisible, rank_shape
from cake_runtime.model.backend import Backend
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.quantize import dequantize
from cake_runtime.model.tensor_parallel.shard import Shard
from cake_runtime.model.tensor_parallel.weights import ShardedWeights
from tests.runtime import tiny
from tests.runtime.ggml_blocks import BlockWeights
from tests.runtime.model.tensor_parallel.lockstep import Ranks, sharded_stages
from tests.runtime.model.test_formats import held_bytes, opened, quantise

CPU = torch.device("cpu")
PROMPTS = tiny.random_prompts(23, 5)
UNEVEN = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    gc.freeze()
    yield
    gc.unfreeze()


def plain(quantization="none"):
    return lambda meta_model: Backend(meta_model, CPU, torch.float32, quantization)


def assert_equal(stages, model, prompts=PROMPTS, chunk_tokens=11):
    found = tiny.staged_logits(stages, prompts, chunk_tokens)
    torch.testing.assert_close(found, tiny.reference_logits(model, prompts), atol=1e-4, rtol=0)


@given(st.integers(1, 9), st.integers(1, 9), st.data())
def test_each_query_head_is_on_one_rank_with_its_kv_head(kv_heads, group, data):
    heads = kv_heads * group
    counts = [n for n in range(1, heads + 1) if n <= kv_heads or n % kv_heads == 0]
    ranks = data.draw(st.sampled_from(counts))
    shards = [Shard(rank, ranks, heads, [kv_heads]) for rank in range(ranks)]
    assert [head for shard in shards for head in shard.own_heads(0)] == [*range(heads)]
    for shard in shards:
        assert {head // group for head in shard.own_heads(0)} == {*shard.own_kv_heads(0)} != set()


def test_the_ranks_take_turns_at_the_wider_band():
    shards = [Shard(rank, 2, 4, [2, 2]) for rank in range(2)]
    widths = [[len(shard.own_band(layer, 768, 256)) for layer in range(2)] for shard in shards]
    assert widths == [[256, 512], [512, 256]]


@pytest.mark.parametrize(
    ("name", "ranks", "sizes"),
    [
        ("phi3", 2, UNEVEN),
        ("cohere", 3, UNEVEN),
        ("gpt_oss", 4, {"num_attention_heads": 6}),
        ("gemma4_unified_text", 4, {}),
        ("deepseek_v3", 3, {"moe_intermediate_size": 48}),
    ],
)
def test_uneven_shares_and_shared_kv_heads_equal_transformers(name, ranks, sizes):
    model = tiny.tiny_model(name, **sizes)
    assert_equal(sharded_stages(model, ranks, plain()), model)


@pytest.mark.parametrize("type_name", BLOCK_TYPES)
def test_the_shares_of_ggml_blocks_make_up_the_whole(type_name):
    up, down = (f"model.layers.1.mlp.{name}_proj.weight" for name in ("up", "down"))
    tensors = {up: torch.empty(768, 256), down: torch.empty(4, 768)}
    whole = BlockWeights(tensors, lambda _: type_name)
    # In an odd layer, rank 1 has the first band.
    shares = [ShardedWeights(whole, Shard(rank, 2, 2, [2, 2]), "none") for rank in (1, 0)]
    for name, axis in (up, 0), (down, 1):
        linears = [share.linear(name) for share in shares]
        found = torch.cat([dequantize(own.kind, own.coded(0, own.rows)) for own in linears], axis)
        assert torch.equal(found, whole.linear(name).floats(0, len(tensors[name])))


@pytest.mark.parametrize(
    ("name", "columns", "cause"),
    [("self_attn.o_proj", 256, "would split a group of 256"), ("mlp.down_proj", 256, "too few")],
)
def test_a_cut_through_a_block_is_refused_by_name(name, columns, cause):
    name = f"model.layers.0.{name}.weight"
    whole = BlockWeights({name: torch.empty(4, columns)}, lambda _: "Q4_K")
    with pytest.raises(CakeError, match=f"cannot divide {name}, because .*{cause}"):
        ShardedWeights(whole, Shard(0, 2, 2, [2]), "none").linear(name)


def test_a_rank_reads_only_its_own_rows():
    class Counting(tiny.MemoryWeights):
        numbers = 0

        def read(self, name, start=0, stop=None):
            tensor = super().read(name, start, stop)
            self.numbers += tensor.numel() * ("gate_proj" in name or "embed" in name)
            return tensor

    weights = Counting(model := tiny.tiny_model("llama"))
    sharded_stages(model, 2, plain(), ["0"], weights)
    assert weights.numbers == (301 + 96) * 64


@pytest.mark.parametrize(
    ("name", "ranks", "weights", "sizes"),
    [
        ("llama", 2, "none", UNEVEN),
        ("qwen3", 4, "int8", {}),
        ("qwen2", 2, "int4", {}),
        ("qwen3_moe", 2, "gptq", {"moe_intermediate_size": 192, "num_experts": 8}),
        ("deepseek_v3", 2, "none", {}),
    ],
)
def test_the_planner_counts_what_the_largest_rank_holds(tmp_path, name, ranks, weights, sizes):
    sizes = sizes | {"intermediate_size": 384, "vocab_size": 1001}
    if stored := weights == "gptq":
        quantise(tmp_path, name, weights, **sizes)
    else:
        tiny.tiny_model(name, num_hidden_layers=2, **sizes).save_pretrained(tmp_path)
    shape, layers = model_shape(read_folder(tmp_path)), LayerRange(0, 1)
    load = memory.workload(shape, 64, 1, "float32", "none" if stored else weights)
    check_divisible(shape, load, ranks)
    stages = Ranks(ranks, *opened(tmp_path), plain(load.quantization), layers).stages
    one_rank = rank_shape(shape, ranks)

    held = max(held_bytes(stage._parts) for stage in stages)
    assert 0.995 * held <= memory.weight_bytes(one_rank, load, [layers]) <= 1.15 * held
    caches = (stage._segments[layers]._kv_caches.values() for stage in stages)
    cached = max(held_bytes([cache.stored for cache in own]) for own in caches)
    assert memory.kv_cache_bytes(one_rank, load, [layers], tiny.BLOCKS) == cached


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding rows cause these.
@pytest.mark.parametrize("name", ["llama-tied-biased", "gpt_oss", "deepseek_v3"])
def test_the_triton_kernels_and_graphs_equal_transformers(name, monkeypatch):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    from cake_runtime.model.cuda import graphs
    from cake_runtime.model.cuda.fast_backend import FastBackend
    from cake_runtime.model.cuda.fast_paths import FastPath
    from tests.runtime.model.cuda.test_decoder import small_model

    replays = []

    def record(work):
        work()  # No other rank runs now, so a sum here would never return.
        return lambda: replays.append(work())

    def backend(meta_model):
        return FastBackend(meta_model, CPU, torch.float32, "none", paths, (1,), ())

    monkeypatch.setattr(graphs, "GraphRecorder", lambda _device: record)
    model = small_model(name)
    paths = FastPath.of(MetaModel(model.config.to_dict()))
    assert_equal(sharded_stages(model, 2, backend, ("0", "1")), model, tiny.random_prompts(3), 2)
    assert len(replays) == 4

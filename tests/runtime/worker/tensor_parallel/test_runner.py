"""Two ranks in two processes, which all of these tests share, against transformers."""

import gc
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import psutil
import pytest
import torch

from cake_planner.errors import CakeError
from cake_planner.layers import LayerRange
from cake_planner.model.checkpoint import read_folder
from cake_planner.model.memory import workload
from cake_planner.model.shape import model_shape
from cake_runtime.batch import Chunk, LogitsParams
from cake_runtime.link.messages import Assignment, Hop, ModelOffer
from cake_runtime.model.cpu.backend import NativeBackend
from cake_runtime.model.forward_batch import PackedBatch
from cake_runtime.model.tensor_parallel.group import DistributedGroup
from cake_runtime.weights.origins import FolderOrigin
from cake_runtime.weights.source import CheckpointWeights
from cake_runtime.worker.choose_runner import open_runner
from cake_runtime.worker.runner import ModelRunner, OpenCheckpoint
from cake_runtime.worker.tensor_parallel import commands
from tests import llama_cpp
from tests.runtime import tiny
from tests.runtime.model import lora_cases, test_formats, test_gguf

PROMPTS = tiny.random_prompts(40, 5)
REFUSED = {
    **dict.fromkeys(("olmo2", "olmo3", "minimax_m2"), "norms over all heads"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "recurrent layers"),
    **dict.fromkeys(("nemotron_h", "granitemoehybrid"), "recurrent layers"),
}
ACCEPTED = [name for name in tiny.ALL_CONFIGS if name not in REFUSED]
ACT_ORDER = "gptq-act-order", "w4-act-order"


class TwoRanks:
    """Has a compute thread as a worker does, so that the tests' own thread keeps its cores."""

    def __init__(self):
        before = set(psutil.Process().children())
        self.runner, self._compute = (
            open_runner(None, None, ["cpu"] * 2, None),
            ThreadPoolExecutor(1),
        )
        (self.follower,) = set(psutil.Process().children()) - before
        self._threads = torch.get_num_threads()

    def use(self, folder):
        checkpoint = read_folder(folder)
        self.runner.shape = model_shape(checkpoint)
        self.runner._model = OpenCheckpoint(checkpoint, CheckpointWeights(str(folder), checkpoint))

    def load(self, *arguments, **settings):
        return self._compute.submit(load, self.runner, *arguments, **settings).result()

    def hold(self, stages, adapters):
        ranges, stage = [layers for _, layers in stages], stages[0][0]
        self._compute.submit(stage.hold, ranges, tiny.BLOCKS, adapters=adapters).result()
        return stages

    def close(self):
        self._compute.shutdown()
        self.runner.close()
        torch.set_num_threads(self._threads)


def load(runner, split=None, eager=False, progress=lambda *_: None, **settings):
    """By default, the ranks hold two ranges, so that the second starts from a hidden state."""
    split = ("0", f"1-{runner.shape.layer_count - 1}") if split is None else split
    hops = [Hop(LayerRange.parse(layers), "") for layers in split]
    wanted = replace(workload(runner.shape, 70, 4, "float32"), **settings)
    runner.load(Assignment((1, 1), hops, wanted, tiny.BLOCKS, eager), progress)
    return [(runner._stage, hop.layers) for hop in hops]


@pytest.fixture(scope="module")
def ranks():
    gc.freeze()  # Each load's garbage collection would otherwise scan transformers.
    with closing(TwoRanks()) as ranks:
        yield ranks
    gc.unfreeze()


def saved(ranks, folder, name, **sizes):
    (model := tiny.tiny_model(name, **sizes)).save_pretrained(folder)
    ranks.use(folder)
    return model


def assert_equal(stages, model, chunk_tokens=23):
    found = tiny.staged_logits(stages, PROMPTS, chunk_tokens)
    torch.testing.assert_close(found, tiny.reference_logits(model, PROMPTS), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ACCEPTED)
def test_every_accepted_family_equals_transformers(ranks, tmp_path, name):
    model = saved(ranks, tmp_path, name)
    assert_equal(ranks.load(), model)
    assert_equal(ranks.load(eager=True), model)
    assert isinstance(ranks.runner._stage.backend.group, DistributedGroup)


@pytest.mark.parametrize("name", ["llama-tied-biased", "phi3", "deepseek_v3"])
def test_followers_get_their_adapters_and_keep_them_until_they_change(ranks, tmp_path, name):
    saved(ranks, tmp_path, name)
    stages, (_, (first, second), wanted) = ranks.load(), lora_cases.case(name)
    in_order = [first, second], (1, 0, 2, 1)
    for adapters, numbers in in_order, in_order, ([second, first], (2, 0, 1, 2)):
        found = lora_cases.logits(ranks.hold(stages, adapters), numbers=numbers)
        torch.testing.assert_close(found, wanted, atol=2e-4, rtol=0)


def test_an_odd_number_of_kv_heads_is_divided_unevenly(ranks, tmp_path):
    sizes = {"hidden_size": 80, "num_attention_heads": 5, "num_key_value_heads": 5}
    model = saved(ranks, tmp_path, "llama-tied-biased", **sizes)
    assert_equal(ranks.load(), model)


def test_granite_4_is_accepted_without_recurrent_layers(ranks, tmp_path):
    sizes = test_gguf.CASES["granite4-micro"].config
    model = saved(ranks, tmp_path, "granitemoehybrid", **sizes)
    assert_equal(ranks.load(), model)


@pytest.mark.parametrize("name", REFUSED)
def test_every_other_family_is_refused_by_name(ranks, tmp_path, name):
    saved(ranks, tmp_path, name)
    for attempt in ranks.load, lambda: open_runner(str(tmp_path), None, ["cpu"] * 2, None):
        with pytest.raises(CakeError, match=f"cannot divide the {REFUSED[name]} of {name}; turn"):
            attempt()


@pytest.mark.parametrize(
    ("family", "format"),
    [
        *(
            ("qwen2", format)
            for format in test_formats.FORMATS
            if format not in (*ACT_ORDER, "gptq-3bit")
        ),
        ("llama", "gptq-3bit"),
        ("qwen3_moe", "fp8-blocks"),
        ("phi3", "awq"),
    ],
)
def test_a_quantised_checkpoint_gives_its_own_logits(ranks, tmp_path, family, format):
    sizes = {"head_dim": 64, "intermediate_size": 288, "moe_intermediate_size": 160}
    if family == "phi3":
        sizes = {"intermediate_size": 160}
    model = test_formats.quantise(tmp_path, family, format, **sizes)
    ranks.use(tmp_path)
    assert_equal(ranks.load(), model)


def test_experts_that_are_quantised_in_one_tensor_are_divided(ranks, tmp_path):
    model = test_formats.with_quantised_stacks(tmp_path, "gpt_oss", *test_formats.STACKS["gpt_oss"])
    ranks.use(tmp_path)
    assert_equal(ranks.load(), model)
    assert_equal(ranks.load(eager=True), model)


@pytest.mark.parametrize("format", ACT_ORDER)
def test_act_order_is_refused_by_name(ranks, tmp_path, format):
    test_formats.quantise(tmp_path, "llama", format)
    ranks.use(tmp_path)
    with pytest.raises(CakeError, match=r"cannot divide .*o_proj.weight, because act-order"):
        ranks.load()


@pytest.mark.external
def test_gguf_files_equal_one_rank(ranks, tmp_path):
    sizes = {"llama": {"hidden_size": 256, "head_dim": 128, "intermediate_size": 768}}
    sizes["deepseek2"] = {"moe_intermediate_size": 64}
    files = {name: tmp_path / f"{name}.gguf" for name in ("llama", "gpt-oss", "deepseek2")}
    for name in files:
        case = test_gguf.CASES[name]
        model = tiny.tiny_model(case.model, **case.config | sizes.get(name, {}))
        model.save_pretrained(tmp_path / name)
    llama_cpp.convert(*(llama_cpp.job(tmp_path / n, f, "--outtype=q8_0") for n, f in files.items()))
    blocks = tmp_path / "blocks.gguf"
    llama_cpp.run("llama-quantize", "--allow-requantize", files["llama"], blocks, "Q4_K_M", 1)
    for file in *files.values(), blocks:
        ranks.use(file)
        one = load(ModelRunner(str(file), None, "cpu"))
        found, wanted = (tiny.staged_logits(own, PROMPTS, 23) for own in (ranks.load(), one))
        torch.testing.assert_close(found, wanted, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [{"quantization": "int8"}, {"quantization": "int4"}, {"kv_cache_dtype": "int8"}],
    ids=str,
)
def test_quantising_at_load_costs_no_more_than_on_one_rank(ranks, tmp_path, settings):
    exact = tiny.reference_logits(saved(ranks, tmp_path, "qwen3"), PROMPTS)
    stages = ranks.load(**settings), load(ModelRunner(str(tmp_path), None, "cpu"), **settings)
    two, one = ((tiny.staged_logits(own, PROMPTS, 23) - exact).std() for own in stages)
    assert 0.7 * one < two < 1.1 * one


def test_chunking_changes_no_bit_of_the_c_step(ranks, tmp_path):
    # The logits of a whole prompt take several rounds through the shared memory.
    saved(ranks, tmp_path, "qwen3_moe", vocab_size=2001, moe_intermediate_size=64)
    stages = ranks.load(dtype="bfloat16", quantization="int4")
    assert isinstance(stages[0][0].backend, NativeBackend)
    first, *others = (tiny.staged_logits(stages, PROMPTS, tokens) for tokens in (40, 7, 1))
    assert all(torch.equal(first, other) for other in others)


def test_ranks_on_one_core_do_not_spin_for_each_other(ranks, tmp_path):
    def processor_seconds(stage, layers):
        began = time.thread_time()
        for _ in range(200):
            stage.forward(layers, [Chunk([1], 0, [0], samples=1)], None)
        return time.thread_time() - began

    saved(ranks, tmp_path, "llama", num_hidden_layers=12)
    [two], [one] = ranks.load(["0-11"]), load(ModelRunner(str(tmp_path), None, "cpu"), ["0-11"])
    cores, threads = os.sched_getaffinity(0), (0, ranks.follower.pid)
    try:
        for thread in threads:
            os.sched_setaffinity(thread, {min(cores)})
        shared = processor_seconds(*two)
    finally:
        for thread in threads:
            os.sched_setaffinity(thread, cores)
    assert shared < 8 * processor_seconds(*one), "spinning takes over 20 times as much"


def test_a_new_split_keeps_the_ranks_in_step_and_an_empty_one_frees_both(ranks, tmp_path):
    model = saved(ranks, tmp_path, "llama", intermediate_size=32768)
    ranks.load(["1-2"])
    assert_equal(ranks.load(["0-3"]), model)
    held = ranks.follower.memory_info().rss
    ranks.load([])
    share = sum(parameter.nbytes for parameter in model.parameters()) / 2
    assert held - ranks.follower.memory_info().rss > 0.8 * share


def test_a_model_from_the_master_is_prefetched_and_loaded(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("CAKE_CACHE", str(tmp_path / "cache"))
    (model := tiny.tiny_model("qwen3")).save_pretrained(folder := tmp_path / "model")
    checkpoint = read_folder(folder)
    origin, config = FolderOrigin(folder, ["model.safetensors"]), json.dumps(checkpoint.config)
    offer = ModelOffer("model", False, origin.identity, config.encode(), checkpoint.tensors)
    ranks.runner.accept(offer, origin)
    ranks.load(["0"])
    coming = [Hop(LayerRange(0, 3), "")], workload(ranks.runner.shape), tiny.BLOCKS, False
    ranks.runner.prefetch(Assignment((1, 2), *coming), lambda *_: None)
    shutil.rmtree(folder)
    assert_equal(ranks.load(), model)


def test_a_cancelled_load_leaves_the_ranks_in_step(ranks, tmp_path):
    def withdraw(share, _doing):
        if share > 0.3:
            raise InterruptedError

    model = saved(ranks, tmp_path, "llama")
    with pytest.raises(InterruptedError):
        ranks.load(progress=withdraw)
    assert_equal(ranks.load(), model)


def test_a_load_that_fails_on_a_follower_names_it_and_can_be_repeated(ranks, tmp_path):
    model = saved(ranks, tmp_path, "llama")
    ranks.load(["0"])
    limits = ranks.follower.rlimit(psutil.RLIMIT_NOFILE)
    ranks.follower.rlimit(psutil.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with pytest.raises(CakeError, match=r"^rank 1 on cpu: "):
            ranks.load()
    finally:
        ranks.follower.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert_equal(ranks.load(), model)


def test_ranks_on_different_fast_paths_are_refused(ranks, tmp_path):
    saved(ranks, tmp_path, "llama")
    [(stage, _)] = ranks.load(["0"])
    stage.backend.lost_paths["CUDA graphs"] = "the capture failed"
    with pytest.raises(CakeError, match=r"rank 0 has lost .*CUDA graphs.*the capture failed"):
        ranks.load()


def test_expert_offload_is_refused(ranks, tmp_path):
    saved(ranks, tmp_path, "mixtral")
    with pytest.raises(CakeError, match="cannot divide offloaded experts"):
        ranks.load(expert_offload=True)


def test_ranks_on_a_cpu_report_half_its_memory_each(ranks):
    two, one = ranks.runner.describe(), ModelRunner(None, None, "cpu").describe()
    assert (two.ranks, two.id, two.memory_bytes) == (2, one.id, one.memory_bytes // 2)


def test_the_ranks_listen_only_on_loopback(ranks):
    assert {socket.laddr.ip for socket in ranks.follower.net_connections()} == {"127.0.0.1"}


def test_a_step_carries_little_more_than_its_block_tables():
    seen = LogitsParams(1.1, [*range(8000)])
    chunks = [Chunk([7], 7999, [*range(500)], samples=1, steering=seen)] * 64
    step = commands.Step(LayerRange(0, 1), PackedBatch.of(chunks))
    assert len(commands.encode(step)) < 1.05 * 64 * 500 * 4

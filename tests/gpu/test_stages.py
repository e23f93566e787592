"""Whole stages on a GPU: the self-test, equality with transformers, CUDA graphs and memory."""

import dataclasses
import threading

import pytest
import torch
import triton

from benchmarks.gpu import GEMMA_3_27B, LLAMA_3_8B, QWEN3_30B_A3B, free_memory
from cake_planner.batching import MAX_BATCH_SAMPLES, MAX_BATCH_TOKENS, blocks_for
from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk
from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda import card, tiles
from cake_runtime.model.cuda.backend import TOLERANCES, cuda_backend
from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.sampler import sample
from cake_runtime.model.stage import Stage
from tests.runtime import tiny

PROMPTS = tiny.random_prompts(70, 5, 33)


def assert_same_logits(found, wanted, dtype):
    """Doubles the tolerance, because four layers round more than the probe model's single layer."""
    assert probe_model.deviation(found, wanted) < 2 * TOLERANCES[dtype]


def fast_stages(model, device, dtype, without=(), quantization="none"):
    def backend(meta_model):
        paths = set(FastPath.of(meta_model)) - set(without)
        return FastBackend(meta_model, device, dtype, quantization, paths, (1, 4, 16, 128), ())

    stages = tiny.stages_of(model, backend)
    assert [stage.backend.lost_paths for stage, _ in stages] == [{}] * 3
    return stages


@pytest.mark.parametrize(
    ("config", "quantization"),
    [(LLAMA_3_8B, "none"), (LLAMA_3_8B, "int8"), (GEMMA_3_27B, "none"), (QWEN3_30B_A3B, "int4")],
    ids=["llama", "llama-int8", "gemma", "mixture-int4"],
)
def test_the_self_test_accepts_every_fast_path(config, quantization, device, dtype):
    backend = cuda_backend(MetaModel(config), device, dtype, quantization)
    assert (backend.lost_paths, backend.paths) == ({}, set(FastPath.of(backend.meta_model)))


@pytest.mark.parametrize("name", tiny.STOCK_CONFIGS)
def test_the_self_test_accepts_every_fast_path_of_every_family(name, device):
    meta_model = MetaModel(tiny.tiny_model(name).config.to_dict())
    half = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
    assert cuda_backend(meta_model, device, half, "none").lost_paths == {}


@pytest.mark.parametrize("name", tiny.ALL_CONFIGS)
def test_three_stages_equal_transformers(name, device):
    """Runs in float32, so that no router picks another expert. Chunks of 1 and 5 replay graphs."""
    model = tiny.tiny_model(name)
    wanted = tiny.reference_logits(model, PROMPTS)
    for without in (), (FastPath.FUSED, FastPath.GRAPHS):
        stages = fast_stages(model, device, torch.float32, without)
        for chunk_tokens in (23,) if without else (1, 5, 23):
            found = tiny.staged_logits(stages, PROMPTS, chunk_tokens)
            assert_same_logits(found, wanted, torch.float32)


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_narrow_and_quantised_stages_equal_plain_ones(quantization, device, dtype):
    model = tiny.tiny_model("llama-tied-biased")
    fast = fast_stages(model, device, dtype, quantization=quantization)
    plain = tiny.stages_of(
        model, lambda meta_model: Backend(meta_model, device, torch.float32, quantization)
    )
    for chunk_tokens in (1, 40):
        found, wanted = (tiny.staged_logits(s, PROMPTS, chunk_tokens) for s in (fast, plain))
        assert_same_logits(found, wanted, dtype)


@pytest.mark.parametrize(("requests", "chunk_tokens"), [(1, 1), (3, 1), (5, 4), (30, 4)])
def test_graphs_equal_no_graphs(requests, chunk_tokens, device, dtype, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    model, prompts = tiny.tiny_model("qwen3"), tiny.random_prompts(*[20] * requests)
    found, wanted = (
        tiny.staged_logits(fast_stages(model, device, dtype, without), prompts, chunk_tokens)
        for without in ((), {FastPath.GRAPHS})
    )
    assert len(replays) == 3 * 20 // chunk_tokens
    assert_same_logits(found, wanted, dtype)


def test_a_step_that_cannot_be_captured_loses_only_its_graphs(device, monkeypatch):
    monkeypatch.setattr(tiles, "expert_rows", lambda *_: None)
    model = tiny.tiny_model("mixtral")
    backend = cuda_backend(MetaModel(model.config.to_dict()), device, torch.float32, "none")
    assert list(backend.lost_paths) == ["CUDA graphs"]
    found = tiny.staged_logits(tiny.stages_of(model, lambda _: backend), PROMPTS, 5)
    assert_same_logits(found, tiny.reference_logits(model, PROMPTS), torch.float32)


@pytest.mark.parametrize(
    ("config", "quantization"),
    [(config, kind) for config in (LLAMA_3_8B, QWEN3_30B_A3B) for kind in ("none", "int4")],
)
def test_dependent_launch_changes_no_bit(config, quantization, device, monkeypatch):
    def logits():
        stage, found = loaded(device, torch.float16, quantization, config), []
        for position in range(200):
            rows = (1, 1, 5, 20)[position // 50]
            chunks = [Chunk([position], position, [*range(16)], 1)]
            chunks += [Chunk([i], 0, [20 + i], 1) for i in range(1, rows)]
            found.append(stage.forward(LayerRange(0, 1), chunks, None)[:, :4096].clone())
        return torch.cat(found)

    early = logits()
    in_turn = dataclasses.replace(card.card_of(device, torch.float16), dependent_launch=False)
    monkeypatch.setattr(card, "card_of", lambda *_: in_turn)
    assert torch.equal(early, logits())


def test_a_worker_thread_loads_each_new_split_and_gives_greedy_text(device):
    model, texts = tiny.tiny_model("llama"), []

    def work():
        torch.cuda.set_device(device)
        backend = cuda_backend(MetaModel(model.config.to_dict()), device, torch.float32, "none")
        stage = Stage(backend, tiny.MemoryWeights(model))
        for split in (["0-3"], ["0", "1-3"], ["0-2", "3"]):
            ranges, text = [LayerRange.parse(layers) for layers in split], list(PROMPTS[2])
            stage.hold(ranges, tiny.BLOCKS)
            for start in (0, *range(33, 44)):
                chunk, output = Chunk(text[start:], start, [2, 0, 1], samples=1), None
                for layers in ranges:
                    output = stage.forward(layers, [chunk], output).clone()
                text += sample(output, [chunk]).tokens
            texts.append((text, dict(backend.lost_paths)))

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    wanted = list(PROMPTS[2])
    for _ in range(12):
        wanted.append(int(tiny.reference_logits(model, [wanted])[-1].argmax()))
    assert texts == [(wanted, {})] * 3


def loaded(device, dtype, quantization, config=LLAMA_3_8B):
    meta_model = MetaModel(config | {"num_hidden_layers": 2})
    backend = FastBackend(meta_model, device, dtype, quantization, FastPath.of(meta_model))
    stage = Stage(backend, probe_model.RandomWeights(meta_model, device))
    stage.hold([LayerRange(0, 1)], 256)
    return stage


def run_batches_of_every_kind(stage):
    crowd = [MAX_BATCH_TOKENS // MAX_BATCH_SAMPLES] * MAX_BATCH_SAMPLES
    for lengths in ([MAX_BATCH_TOKENS], [1], [3, 1], [17, 1], [1] * 130, crowd):
        chunks = [Chunk([1] * n, 0, list(range(blocks_for(n))), samples=1) for n in lengths]
        assert min(sample(stage.forward(LayerRange(0, 1), chunks, None), chunks).tokens) >= 0


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_no_request_waits_for_a_compile(quantization, device, monkeypatch):
    stage, compiled = loaded(device, torch.float16, quantization), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **it: compiled.append(it))
    run_batches_of_every_kind(stage)
    assert compiled == []


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_stage_stays_within_the_planned_memory(quantization, device):
    pytest.importorskip("msgspec", reason="the planner needs it")
    from cake_planner.model import memory
    from cake_planner.model.shape import LayerShape, ModelShape

    layer = LayerShape(4096 * (6144 + 4096 + 3 * 14336), 6144 + 2 * 4096 + 2 * 14336, 2 * 4096)
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    sizes |= {"layer_count": 2, "max_context": 8192, "heads": 32, "kv_heads": 8, "head_dim": 128}
    shape = ModelShape(family="llama", dtype="float16", tied=False, layer=layer, **sizes)
    workload = memory.workload(shape, quantization=quantization)
    free_memory()
    before = torch.cuda.memory_reserved(device)
    stage = loaded(device, torch.float16, quantization)
    run_batches_of_every_kind(stage)
    planned = memory.stage_bytes(shape, workload, [LayerRange(0, 1)], 256)
    assert torch.cuda.memory_reserved(device) - before <= planned

import functools
import sys

import pytest
import torch

from cake_runtime.model import attention as plain
from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda import decoder, experts, graphs
from cake_runtime.model.cuda.backend import TOLERANCES, cuda_backend
from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.kernels import attention, matmul
from cake_runtime.model.cuda.selftest import kernel_checks, probe_model, recurrent_probe
from cake_runtime.model.kv_cache import LayerKVCache
from cake_runtime.model.meta_model import MetaModel
from tests.runtime import tiny

CPU = torch.device("cpu")
ATTENTION, PRODUCTS, EXPERTS, RECURRENCE, FUSED, GRAPHS = FastPath

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def meta_model(name="mistral", **overrides):
    config = tiny.BASE | tiny.CONFIGS[name] | {"num_key_value_heads": 1} | overrides
    return MetaModel(config)


def chosen(quantization="none", **overrides):
    return cuda_backend(meta_model(**overrides), CPU, torch.float32, quantization)


@pytest.fixture(autouse=True)
def short_probe(monkeypatch):
    """Shortens the self-test for the slow interpreter. test_kernel_checks.py uses real lengths."""
    monkeypatch.setattr(probe_model, "_BATCHES", (((0, 3),),))
    monkeypatch.setattr(probe_model, "BUCKETS", (4,))
    monkeypatch.setattr(kernel_checks, "BATCHES", {"decoding": ((30, 32),)})
    monkeypatch.setattr(kernel_checks, "WINDOW", 9)
    monkeypatch.setattr(kernel_checks, "MATMUL_ROWS", (2,))
    monkeypatch.setattr(kernel_checks, "EXPERT_ROWS", 2)
    monkeypatch.setattr(kernel_checks, "EXPERT_SHAPE", (32, 32))


def test_every_working_fast_path_is_enabled(replays, caplog):
    backend = chosen("int4")
    assert (backend.paths, backend.lost_paths) == ({ATTENTION, PRODUCTS, FUSED, GRAPHS}, {})
    assert not caplog.records
    assert replays


def test_a_kernel_that_ignores_the_window_is_dropped_with_all_that_need_it(monkeypatch, caplog):
    correct = attention.attend_to_stored
    monkeypatch.setattr(attention, "attend_to_stored", lambda *given: correct(*given[:4], None))
    monkeypatch.setattr(LayerKVCache, "check_window", lambda *_: None)  # Only numbers decide.
    backend = chosen(sliding_window=512)
    assert (backend.paths, backend.attend) == ({PRODUCTS}, plain.attend)
    assert "differs from plain torch" in backend.lost_paths.pop("Triton attention")
    dependent = "fused layers", "CUDA graphs"
    assert backend.lost_paths == dict.fromkeys(dependent, "it needs Triton attention")
    assert "without Triton attention" in caplog.text


def test_kernels_that_are_wrongly_joined_leave_stock_layers(replays, monkeypatch, caplog):
    monkeypatch.setattr(decoder.DecoderSegment, "_mlp", lambda _, __, inputs, ___: inputs[None])
    assert chosen().paths == {ATTENTION, PRODUCTS, GRAPHS}
    assert "without fused layers" in caplog.text
    assert "logits of a small test" in caplog.text


def test_a_matmul_that_gives_nan_disables_only_its_own_fast_path(replays, monkeypatch, caplog):
    correct = matmul.multiply
    monkeypatch.setattr(matmul, "multiply", lambda *given: correct(*given) * torch.nan)
    assert chosen("int8").paths == {ATTENTION, FUSED, GRAPHS}
    assert "without Triton products" in caplog.text


def test_a_graph_that_does_nothing_is_dropped(monkeypatch, caplog):
    monkeypatch.setattr(graphs, "GraphRecorder", lambda _device: lambda _work: lambda: None)
    assert list(chosen().lost_paths) == ["CUDA graphs"]
    assert "without CUDA graphs" in caplog.text


def test_a_failed_capture_warns_once(caplog):
    assert list(chosen().lost_paths) == ["CUDA graphs"]  # A CPU has no stream to capture.
    assert caplog.text.count("without CUDA graphs") == 1


def test_a_capture_that_runs_out_of_memory_is_reported_as_that(monkeypatch):
    def record(_work):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(graphs, "GraphRecorder", lambda _device: record)
    with pytest.raises(torch.OutOfMemoryError):
        chosen()


def test_experts_that_cannot_be_stacked_are_never_captured(replays, monkeypatch):
    monkeypatch.setattr(experts, "is_stacked", lambda _mlp: False)
    model, paths = tiny.tiny_model("mixtral"), {ATTENTION, PRODUCTS, EXPERTS, FUSED, GRAPHS}
    [(stage, _)] = tiny.stages_of(
        model,
        lambda meta_model: FastBackend(meta_model, CPU, torch.float32, "none", paths, warm_rows=()),
        ["0"],
    )
    assert "stores the experts" in stage.backend.lost_paths["CUDA graphs"]


def test_a_missing_compiler_is_named(monkeypatch, caplog):
    def launch(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(type(attention._attend), "__getitem__", launch)
    monkeypatch.setattr(kernel_checks, "MATMUL_ROWS", (1,))
    backend = chosen()
    assert backend.paths == set()
    assert "Failed to find C compiler" in backend.lost_paths["Triton attention"]
    assert "Failed to find C compiler" in caplog.text


def test_without_triton_the_backend_is_plain(monkeypatch, caplog):
    for module in ("selftest.kernel_checks", "kernels.activation"):
        monkeypatch.delitem(sys.modules, f"cake_runtime.model.cuda.{module}")
        monkeypatch.delattr(f"cake_runtime.model.cuda.{module}")
    model = meta_model()
    monkeypatch.setitem(sys.modules, "triton", None)
    backend = cuda_backend(model, CPU, torch.float32, "none")
    assert (type(backend), len(backend.lost_paths)) == (Backend, 4)
    assert "import of triton halted" in caplog.text


def test_another_activation_keeps_stock_layers_and_loses_nothing(replays):
    backend = chosen(hidden_act="gelu")
    assert (backend.paths, backend.lost_paths) == ({ATTENTION, PRODUCTS, GRAPHS}, {})


@pytest.mark.parametrize(
    ("name", "others"),
    [
        ("qwen3_5_moe_text", {EXPERTS, RECURRENCE}),
        ("deepseek_v3", {EXPERTS}),
        ("gpt_oss", {EXPERTS, FUSED}),
    ],
)
def test_a_family_takes_the_paths_that_suit_it(replays, monkeypatch, name, others):
    short = functools.partial(recurrent_probe.outputs, prompt=3)
    monkeypatch.setattr(recurrent_probe, "outputs", short)
    backend = cuda_backend(
        MetaModel(tiny.tiny_model(name).config.to_dict()), CPU, torch.float32, "int8"
    )
    assert (backend.paths, backend.lost_paths) == ({ATTENTION, PRODUCTS, GRAPHS, *others}, {})


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_rounding_alone_stays_well_within_the_tolerances(name, monkeypatch):
    monkeypatch.undo()
    small = probe_model.shrink(meta_model(name))
    exact = probe_model.logits(Backend(small, CPU, torch.float32, "none"))
    for dtype in (torch.float16, torch.bfloat16):
        rounded = probe_model.logits(Backend(small, CPU, dtype, "none"))
        assert 0 < probe_model.deviation(rounded, exact) < TOLERANCES[dtype] / 2

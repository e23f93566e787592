"""Reruns the recurrent kernels' tests on a GPU, and adds real sizes and a CUDA graph."""

import torch

from cake_runtime.model import recurrent
from cake_runtime.model.cuda.kernels import recurrent as kernels
from cake_runtime.model.cuda.selftest import recurrent_probe
from cake_runtime.model.cuda.selftest.failures import KERNEL_TOLERANCES
from cake_runtime.model.cuda.selftest.probe_model import deviation
from cake_runtime.model.recurrent import Recurrent, RecurrentState
from tests.runtime.model.cuda.kernels import test_recurrent as cases
from tests.runtime.model.cuda.kernels.test_recurrent import *  # noqa: F403

REAL = 16, 32, 128, 128


def test_mixed_batches_at_full_size(device, dtype):
    decodes = dict.fromkeys(range(12), 1)
    batches = [{3: 1100, 0: 70}, decodes, decodes | {5: 200}, decodes]
    stock = cases.stock_layer(*REAL)
    cases.compare_with_transformers(kernels.advance, stock, batches, device, dtype)


def test_the_probe_at_full_size(device, dtype):
    stock = cases.stock_layer(*REAL).to("meta")
    found = recurrent_probe.outputs(kernels.advance, stock, device, dtype)
    wanted = recurrent_probe.outputs(recurrent.advance, stock, device, torch.float32)
    assert deviation(found, wanted) < KERNEL_TOLERANCES[dtype] / 2


def test_a_graph_follows_its_buffers(device, dtype):
    stock = cases.stock_layer(*REAL).to(device, dtype)
    layer, hidden = (
        Recurrent(stock, kernels.advance),
        cases.noise(8, cases.HIDDEN).to(device, dtype),
    )
    graphed, eager = RecurrentState.of(stock, 3, device), RecurrentState.of(stock, 3, device)
    held = cases.padded(cases.batch_of([(0, 0, 1)], device), 8)
    cases.run(layer, graphed, held, hidden)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = cases.run(layer, graphed, held, hidden)
    for spans in [(2, 0, 5), (0, 0, 1)], [(0, 1, 2), (1, 0, 2), (2, 5, 6)], [(1, 2, 3)]:
        batch = cases.batch_of(spans, device)
        held.spans.copy_(cases.padded(batch, 8).spans)
        held.state_slots.copy_(cases.padded(batch, 8).state_slots)
        graph.replay()
        wanted = cases.run(layer, eager, batch, hidden[: len(batch.tokens)]).float()
        assert deviation(output[: len(wanted)].float(), wanted) < cases.TOLERANCES[dtype]

"""Loads a model on a stub card, runs it and re-splits it as a worker would, and counts."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from cake_planner import memory
from cake_planner.families import OVERFLOW_FLOAT16
from cake_planner.layers import LayerRange
from cake_runtime.model.cuda import probe
from cake_runtime.model.decoder_loader import fits_decoder
from cake_runtime.model.experts import Experts
from cake_runtime.model.formats import open_weights
from cake_runtime.model.stage import Stage, choose_backend
from tests.cuda_stub import batches, stub
from tests.cuda_stub.checkpoint import FORMATS, ZeroCheckpoint
from tests.cuda_stub.models import CONFIGS

SPLITS = tuple(map(LayerRange.parse, ("0-1", "0", "1")))
"""The whole model, then a first stage, then a last stage, which loads again what was dropped."""


@dataclass(frozen=True)
class Case:
    family: str
    card: str
    weights: str = "none"
    """A quantisation at load, or a checkpoint's format."""

    @property
    def dtype(self):
        if self.card != "sm_75":
            return "bfloat16"
        return "float32" if self.family in OVERFLOW_FLOAT16 else "float16"

    def __str__(self):
        return f"{self.family}-{self.card}-{self.dtype if self.weights == 'none' else self.weights}"


@dataclass
class Split:
    layers: LayerRange
    planned_bytes: int
    peak_bytes: int = 0
    """What torch took from the card."""
    tensor_bytes: int = 0
    """The most that tensors held at once."""
    decoding: dict[tuple[int, str], stub.Counts] = field(default_factory=dict)
    others: dict[str, stub.Counts] = field(default_factory=dict)


@dataclass
class Measurement:
    fits_decoder: bool
    splits: list[Split]
    lost_paths: dict[str, str]
    faults: list[str]


def measure(case, splits=SPLITS):
    device, dtype = stub.CARDS[case.card], getattr(torch, case.dtype)
    format = case.weights if case.weights in FORMATS else None
    quantization = "none" if format else case.weights
    checkpoint = ZeroCheckpoint(CONFIGS[case.family], dtype, format)
    blueprint, shape = checkpoint.blueprint, checkpoint.model_shape()
    workload = memory.Workload(batches.CONTEXT, batches.STREAMS, case.dtype, quantization)
    blocks = memory.needed_blocks(workload)
    results = [Split(r, memory.stage_bytes(shape, workload, [r], blocks)) for r in splits]

    _start_afresh(device)
    left_over, faults = torch.cuda.memory_reserved(device), []
    stub.limit_memory(device, left_over + results[0].planned_bytes)
    with _passing_the_check_at_load():
        backend = choose_backend(blueprint, device, dtype, quantization, eager=False)
    stage = Stage(backend, open_weights(checkpoint, checkpoint.config))
    for split in results:
        if split is not results[0]:
            # `hold` starts so too. What was held before was the last plan's to count.
            stage.release(keep=blueprint.part_names(split.layers))
            _take_peaks(device)
        stub.limit_memory(device, left_over + split.planned_bytes)
        stage.hold([split.layers], blocks, slots=batches.STREAMS)
        if stub.graphs_use_freed_tensors(device):
            faults.append("a graph that points to a freed tensor")
        _run_batches(stage, split)
        split.peak_bytes -= left_over
    stage.release()
    if stub.has_context(stub.IDLE_CARD):
        faults.append("a context on another card")
    faults += stub.take_faults()
    return Measurement(fits_decoder(blueprint), results, dict(backend.lost_paths), faults)


def _run_batches(stage, split):
    config = stage.backend.blueprint.config

    def run(chunks):
        hidden = torch.empty(_rows(chunks), config.hidden_size, dtype=stage.backend.dtype)
        stub.take_counts()
        stage.run(split.layers, chunks, hidden if split.layers.first else None)
        return stub.take_counts()

    steps, others = (
        batches.decoding_steps(config.vocab_size),
        batches.other_batches(config.vocab_size),
    )
    split.decoding = {key: run(chunks) for key, chunks in steps.items()}
    planned = {k: v for k, v in others.items() if _rows(v) <= memory.MAX_BATCH_TOKENS}
    split.others = {name: run(chunks) for name, chunks in planned.items()}
    split.peak_bytes, split.tensor_bytes = _take_peaks(stage.backend.device)
    stub.limit_memory(stage.backend.device, 1 << 40)
    split.others |= {name: run(chunks) for name, chunks in others.items() if name not in planned}


def _take_peaks(device):
    peaks = stub.take_peak(device), torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peaks


def _rows(chunks):
    return sum(len(chunk.tokens) for chunk in chunks)


def _start_afresh(device):
    """A kernel that an earlier test loaded would hide that this model compiles it late."""
    torch.cuda.set_device(device)
    gc.unfreeze()
    for found in gc.get_objects():
        if type(found) is JITFunction:
            found.device_caches.clear()
    torch._C._cuda_clearCublasWorkspaces()
    gc.collect()
    gc.freeze()  # A load collects many times, and need not walk through transformers for each.
    torch.cuda.empty_cache()
    _take_peaks(device)


@contextmanager
def _passing_the_check_at_load():
    """Its kernels all run, but give zeros. The plain experts cannot even run on those."""
    with (
        mock.patch.object(probe, "deviation", lambda *_, **__: 0.0),
        mock.patch.object(Experts, "forward", lambda _, hidden, *__: hidden),
    ):
        yield

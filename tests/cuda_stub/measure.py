"""Loads, runs and re-splits a model on a stub GPU as a worker would, and counts the CUDA calls."""

import gc
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unittest import mock

import torch
from triton.runtime.jit import JITFunction

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_TOKENS
from cake_planner.layers import LayerRange
from cake_planner.model import memory
from cake_planner.model.families import OVERFLOW_FLOAT16
from cake_planner.model.tensor_parallel import rank_shape
from cake_runtime.model.choose_backend import choose_backend, expert_offload
from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.decoder_loader import fits_decoder
from cake_runtime.model.experts import Experts
from cake_runtime.model.formats import open_weights
from cake_runtime.model.sampler import sample
from cake_runtime.model.stage import Stage
from cake_runtime.model.tensor_parallel.group import Group
from tests.cuda_stub import batches, stub
from tests.cuda_stub.checkpoint import FORMATS, ZeroCheckpoint
from tests.cuda_stub.models import CONFIGS

SPLITS = tuple(map(LayerRange.parse, ("0-1", "0", "1")))
"""The whole model, then a first stage, then a last stage that must reload the dropped parts."""


@dataclass(frozen=True)
class Case:
    family: str
    card: str
    weights: str = "none"
    """The quantisation to apply at load, or the format of a quantised checkpoint."""
    kv_cache_dtype: str = "auto"
    offloaded: tuple[int, ...] = ()
    """The layers whose experts stay on the host."""
    ranks: int = 1
    """With several, the last rank runs, which has the largest share."""

    @property
    def dtype(self):
        if self.card != "sm_75":
            return "bfloat16"
        return "float32" if self.family in OVERFLOW_FLOAT16 else "float16"

    def __str__(self):
        weights = self.dtype if self.weights == "none" else self.weights
        extras = "-kv8" * (self.kv_cache_dtype == "int8") + f"-tp{self.ranks}" * (self.ranks > 1)
        return f"{self.family}-{self.card}-{weights}{extras}"


class Peak(NamedTuple):
    """Peak GPU memory in bytes."""

    tensors: int
    taken: int
    """What torch's allocator has taken from the GPU."""
    planned: int


@dataclass
class Split:
    layers: LayerRange
    decoding: dict[tuple[int, str], stub.Counts] = field(default_factory=dict)
    others: dict[str, stub.Counts] = field(default_factory=dict)
    peaks: dict[str, Peak] = field(default_factory=dict)


@dataclass
class Measurement:
    fits_decoder: bool
    splits: list[Split]
    lost_paths: dict[str, str]
    faults: list[str]
    ranks: int = 1


def measure(case, splits=SPLITS):
    worker = _Worker(case)
    results = [worker.serve(layers) for layers in splits]
    backend = worker.stage.backend
    worker.stage.release()
    if stub.has_context(stub.IDLE_CARD):
        worker.faults.append("a context on another card")
    faults = worker.faults + stub.take_faults()
    fused = fits_decoder(backend.meta_model)
    return Measurement(fused, results, backend.lost_paths, faults, case.ranks)


class _OneKernelGroup(Group):
    """Stands in for NCCL, whose sum is also one kernel on the current stream."""

    def _sum_in_place(self, tensor):
        tensor.add_(0)


class _Worker:
    def __init__(self, case):
        self._device, self._dtype = stub.CARDS[case.card], getattr(torch, case.dtype)
        format = case.weights if case.weights in FORMATS else None
        self._checkpoint = ZeroCheckpoint(CONFIGS[case.family], self._dtype, format)
        self._meta_model, self._shape = self._checkpoint.meta_model, self._checkpoint.model_shape()
        self._meta_model = self._meta_model.with_kv_cache_dtype(case.kv_cache_dtype)
        if case.ranks > 1:
            self._meta_model = self._meta_model.for_rank(case.ranks - 1, case.ranks)
        self._offloaded, self._rank_shape = case.offloaded, rank_shape(self._shape, case.ranks)
        types = case.dtype, "none" if format else case.weights, case.kv_cache_dtype
        self._workload = memory.Workload(batches.CONTEXT, batches.STREAMS, *types)
        self._blocks = memory.needed_blocks(self._workload)
        _reset_device(self._device)
        self._left_by_other_tests = stub.used_memory(self._device)
        self.stage, self.faults = None, []

    def serve(self, layers):
        split = Split(layers)
        if self.stage:  # `hold` also releases first. The freed memory belongs to the previous plan.
            self.stage.release(keep=self._meta_model.part_names(layers))
        else:
            with self._planned(split, "the self-test"):
                self.stage = self._new_stage()
        with self._planned(split, "the load"):
            offload = expert_offload(self.stage.backend, self._offloaded)
            windowed = memory.window_blocks(self._shape, self._workload, self._blocks)
            room = {"slots": batches.STREAMS, "window_blocks": windowed}
            self.stage.hold([layers], self._blocks, offload=offload, **room)
        if stub.graphs_use_freed_tensors(self._device):
            self.faults.append("a graph that points to a freed tensor")
        for key, chunks in batches.decoding_steps(self._shape.vocab_size).items():
            split.decoding[key] = self._run(split, step_name(*key), chunks)
        others = batches.other_batches(self._shape.vocab_size).items()
        # Run small batches first: the plan grows with the batch, and torch caches freed memory.
        for name, chunks in sorted(others, key=lambda batch: _rows(batch[1])):
            split.others[name] = self._run(split, name, chunks)
        return split

    def _new_stage(self):
        settings = self._device, self._dtype, self._workload.quantization
        with _passing_self_test():
            backend = choose_backend(self._meta_model, *settings, eager=False)
        backend.group = self._meta_model.shard and _OneKernelGroup()
        return Stage(backend, open_weights(self._checkpoint, self._checkpoint.config))

    def _run(self, split, name, chunks):
        if window := self._shape.window:
            chunks = [_with_window_table(chunk, window) for chunk in chunks]
        hidden = torch.empty(_rows(chunks), self._shape.hidden_size, dtype=self._dtype)
        with self._planned(split, name, len(hidden)):
            stub.take_counts()
            output = self.stage.forward(
                split.layers, chunks, hidden if split.layers.first else None
            )
            if self.stage.ends_model(split.layers):
                sample(output, chunks)
            else:
                torch.empty(output.shape, dtype=output.dtype, pin_memory=True).copy_(output)
            return stub.take_counts()

    @contextmanager
    def _planned(self, split, name, rows=0):
        device, others = self._device, self._left_by_other_tests
        room = self._blocks, max(rows, MAX_BATCH_TOKENS)
        planned = memory.stage_bytes(self._rank_shape, self._workload, [split.layers], *room)
        on_host = (index for index in self._offloaded if index in split.layers.indices)
        planned -= sum(memory.expert_bytes(self._shape, self._workload, i) for i in on_host)
        stub.limit_memory(device, others + planned)
        stub.take_peak(device)
        torch.cuda.reset_peak_memory_stats(device)
        yield
        tensors = torch.cuda.max_memory_allocated(device)
        split.peaks[name] = Peak(tensors, stub.take_peak(device) - others, planned)


def step_name(streams, setting):
    return f"{streams} streams with {setting}"


def _with_window_table(chunk, window):
    first = max(chunk.start + 1 - window, 0) // BLOCK_TOKENS
    return replace(chunk, window_blocks=list(range(len(chunk.blocks) - first)))


def _rows(chunks):
    return sum(len(chunk.tokens) for chunk in chunks)


def _reset_device(device):
    """Clears loaded kernels, since one from an earlier test would hide a late compile."""
    torch.cuda.set_device(device)
    gc.unfreeze()
    for found in gc.get_objects():
        if type(found) is JITFunction:
            found.device_caches.clear()
    torch._C._cuda_clearCublasWorkspaces()
    # Set torch's default for this GPU, because torch keeps that of the first GPU that it used.
    hopper = torch.cuda.get_device_capability(device) >= (9, 0)
    torch.backends.cuda.cublas_workspace_size((32768 if hopper else 8320) << 10)
    gc.collect()
    gc.freeze()  # A load collects garbage many times, and need not scan transformers each time.
    torch.cuda.empty_cache()


@contextmanager
def _passing_self_test():
    """Makes the self-test pass, since stub kernels give zeros. Plain experts fail on zeros."""
    with (
        mock.patch.object(probe_model, "deviation", lambda *_, **__: 0.0),
        mock.patch.object(Experts, "forward", lambda _, hidden, *__: hidden),
    ):
        yield

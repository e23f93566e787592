"""Compiles the kernels for GPU architectures that the host does not have, from real launches.

`python -m tests.runtime.model.cuda.compiling 75 90` prints a line for each kernel and target. It
needs a separate process, in which TRITON_INTERPRET is off.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_runtime.batch import Chunk
from cake_runtime.model.cuda import card
from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.matrix import TRITON_MATRICES
from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.cuda.selftest.random_codes import RandomCodes
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.stage import Stage
from tests.runtime.model.cuda import sass

# The KiB of shared memory that a thread block may have, from the table of compute capabilities in
# NVIDIA's CUDA programming guide.
SHARED_KIB = {61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {
    *("_store", "_attend", "_merge"),
    *("_add_and_norm", "_rotate_and_store", "_activate"),
    *("_multiply", "_expand", "_top_k", "_group_by_expert"),
}
LATER_BATCHES = ([1, 1, 1], [4, 1, 2], [1] * 16, [16], [17], [30, 1, 1], [1] * 70, [300, 1, 211])


def compile_elsewhere(cache_dir, *arguments):
    """Runs this module in a subprocess with these arguments, and returns its reports."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache_dir)}
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
    command = [sys.executable, "-m", __spec__.name, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_sound(reports, targets):
    for target in targets:
        assert {report["kernel"] for report in reports if report["target"] == target} == KERNELS
    assert [r for r in reports if r["shared"] > 1024 * SHARED_KIB[r["target"]]] == []
    assert [report for report in reports if report["tf32"]] == []
    assert [report for report in reports if report["after_load"]] == []
    assert [report for report in reports if report["wgmma_hazard"]] == []


class CompileOnlyDriver:
    """A Triton driver that can only compile. Triton caches by device, so each target is one."""

    def __init__(self, target):
        self.target = target

    def get_current_device(self):
        return self.target

    def get_current_stream(self, _device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.target, 32)


def report_compiles(target, dtype, head_dim, layouts=(), rows=()):
    """Loads stages and runs batches of many shapes, compiling kernels instead of launching them.

    It also multiplies a matrix of each of `layouts` by each number of `rows`.
    """
    triton.runtime.driver.set_active(CompileOnlyDriver(target))
    card.card_of = lambda *_: card.card_with(target // 10, 100, dtype)
    seen, after_load = set(), False

    def launch(function, grid):
        def compile_only(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                report = {"target": target, "kernel": kernel.name, "after_load": after_load}
                report |= {"shared": kernel.metadata.shared, "tf32": ".tf32" in kernel.asm["ptx"]}
                report["wgmma_hazard"] = sass.has_wgmma_hazard(kernel)
                print(json.dumps(report), flush=True)

        return compile_only

    JITFunction.__getitem__ = launch
    config = {"model_type": "qwen3_moe", "num_hidden_layers": 1, "vocab_size": 256}
    config |= {"num_experts": 40, "num_experts_per_tok": 2}
    config |= {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": head_dim}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 2}
    layers, weights = LayerRange(0, 0), probe_model.RandomWeights(MetaModel(config))
    for layout in layouts:
        source = RandomCodes(weights, "model.layers.0.self_attn.o_proj")
        matrix = TRITON_MATRICES[layout](source, torch.device("cpu"), dtype)
        for count in rows:
            matrix(torch.zeros(count, source.columns, dtype=dtype))
    for paths in (set(FastPath) - {FastPath.GRAPHS} - less for less in ({FastPath.FUSED}, set())):
        after_load, meta_model = False, MetaModel(config)
        backend = FastBackend(meta_model, torch.device("cpu"), dtype, "int4", paths)
        stage = Stage(backend, weights)
        stage.hold([layers], 1)
        after_load = True
        for start, lengths in enumerate(LATER_BATCHES):
            chunks = [Chunk([0] * n, start, [0] * blocks_for(start + n), 1) for n in lengths]
            stage.forward(layers, chunks, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("targets", nargs="+", type=int)
    parser.add_argument("--dtype", help="by default bfloat16, or float16 before sm_80")
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--layouts", nargs="+", default=[], help="grouped layouts to add")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 64, 128, 600])
    settings = parser.parse_args()
    for target in settings.targets:
        dtype = settings.dtype or ("bfloat16" if target >= 80 else "float16")
        report_compiles(
            target, getattr(torch, dtype), settings.head_dim, settings.layouts, settings.rows
        )

"""Two ranks on two GPUs, through NCCL and inside CUDA graphs, against transformers."""

import os
import subprocess
import sys

import pytest
import torch

from cake_planner.layers import LayerRange
from cake_runtime.model.backend import Backend
from cake_runtime.model.cuda.backend import TOLERANCES
from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.selftest import probe_model
from cake_runtime.model.meta_model import MetaModel
from cake_runtime.model.stage import Stage
from cake_runtime.model.tensor_parallel.group import DistributedGroup
from tests.runtime import tiny

PROMPTS = tiny.random_prompts(40, 5)
FAMILIES = "llama-tied-biased", "qwen2", "gpt_oss", "deepseek_v3"


def run_rank(rank, rendezvous):
    device, dtype, layers = torch.device("cuda", rank), torch.float32, LayerRange(0, 3)
    torch.cuda.set_device(device)
    group = DistributedGroup(rendezvous, rank, 2, device)
    for name in FAMILIES:
        model = tiny.tiny_model(name)
        own = MetaModel(model.config.to_dict()).for_rank(rank, 2)
        fast = FastBackend(own, device, dtype, "none", FastPath.of(own), (1, 4), (1,))
        for backend in Backend(own, device, dtype, "none"), fast:
            backend.group = group
            stage = Stage(backend, tiny.MemoryWeights(model))
            stage.hold([layers], tiny.BLOCKS)
            assert backend.lost_paths == {}
            for chunk_tokens in 23, 1:  # Single tokens replay the graphs.
                found = tiny.staged_logits([(stage, layers)], PROMPTS, chunk_tokens)
                wanted = tiny.reference_logits(model, PROMPTS)
                assert probe_model.deviation(found, wanted) < 2 * TOLERANCES[dtype], name


def test_two_ranks_equal_transformers(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    paths = os.pathsep.join(sys.path)
    command = [sys.executable, "-P", __file__, str(tmp_path / "rendezvous")]
    environment = os.environ | {"PYTHONPATH": paths}
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    run_rank(int(sys.argv[2]), sys.argv[1])
    os._exit(0)  # As in a worker, the process group is never destroyed.

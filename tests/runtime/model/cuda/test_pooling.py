import numpy as np
import torch

from cake_planner.layers import LayerRange
from cake_planner.model.families import POOLING
from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.meta_model import NORM, MetaModel
from cake_runtime.model.pooling.head import HeadSpec
from cake_runtime.model.pooling.stage import PoolingStage
from tests.runtime.tiny import MemoryWeights
from tests.runtime.tiny_pooling import prefill, save_embedder


def test_the_fused_step_and_its_graphs_give_every_row_for_pooling(tmp_path, device, replays):
    model = save_embedder(tmp_path, "qwen3", num_hidden_layers=1)
    meta_model, layers = MetaModel(model.config.to_dict() | {POOLING: {}}), LayerRange(0, 0)
    backend = FastBackend(
        meta_model, device, torch.float32, "none", FastPath.of(meta_model), (4,), ()
    )
    stage = PoolingStage(backend, MemoryWeights(model), HeadSpec("mean", False, [NORM], {}))
    stage.hold([layers], 2)
    prompts = [[5, 6, 7, 8, 9, 10], [11, 12, 13]]
    for prompt, vectors in zip(prompts, prefill({layers: stage}, prompts, 4), strict=True):
        wanted = model(torch.tensor([prompt])).last_hidden_state[0].sum(0).detach()
        np.testing.assert_allclose(sum(vectors), wanted, atol=1e-4)
    assert replays

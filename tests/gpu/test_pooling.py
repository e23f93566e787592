"""Embedders and rerankers on a GPU, against plain torch in float32 on the CPU."""

import numpy as np
import pytest
import torch

from cake_planner.model.families import ENCODERS
from cake_runtime.model.cuda.backend import TOLERANCES
from cake_runtime.model.cuda.selftest.probe_model import deviation
from tests.runtime.tiny_pooling import encode, open_stages, prefill, save_embedder, save_reranker

PROMPTS = [[4 + (7 * i + n) % 90 for i in range(n)] for n in (1, 5, 5, 7, 40, 129, 320)]
WIDE = {"hidden_size": 256, "intermediate_size": 512}


def on_both(folder, device, dtype, quantization="none"):
    name = str(dtype).removeprefix("torch.")
    stages = open_stages(folder, device=device, dtype=name, quantization=quantization)
    assert not any(stage.backend.lost_paths for stage in stages.values())
    return stages, open_stages(folder, quantization=quantization, eager=True)


def assert_close(found, wanted, dtype):
    found, wanted = (torch.tensor(np.array(vectors)) for vectors in (found, wanted))
    assert deviation(found, wanted) <= TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("family", "mode", "quantization"),
    [
        *((family, "mean", "none") for family in ENCODERS),
        ("bert", "cls", "int8"),
        ("modernbert", "max", "int4"),
    ],
)
def test_an_encoder_embeds(tmp_path, device, dtype, family, mode, quantization):
    save_embedder(tmp_path, family, mode, **WIDE)
    both = on_both(tmp_path, device, dtype, quantization)
    assert_close(*(encode(stages, {"input_ids": PROMPTS}) for stages in both), dtype)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_reranks(tmp_path, device, dtype, family):
    save_reranker(tmp_path, family, **WIDE)
    types = [[int(i > 2) for i in range(len(prompt))] for prompt in PROMPTS]
    inputs = {"input_ids": PROMPTS, "token_type_ids": types}
    found, wanted = (encode(stages, inputs) for stages in on_both(tmp_path, device, dtype))
    np.testing.assert_allclose(found, wanted, atol=2 * TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("mode", "quantization"), [("lasttoken", "none"), ("mean", "none"), ("lasttoken", "int8")]
)
def test_a_decoder_embeds_in_chunks(tmp_path, device, dtype, mode, quantization):
    """The last batches hold a single short chunk, which runs in a CUDA graph."""
    save_embedder(tmp_path, "qwen3", mode, **WIDE, head_dim=64)
    both = on_both(tmp_path, device, dtype, quantization)
    assert_close(*([*map(sum, prefill(stages, PROMPTS, 29))] for stages in both), dtype)

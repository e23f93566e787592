"""Embedders and rerankers on a GPU, against plain torch in float32 on the CPU."""

import numpy as np
import pytest
import torch

from cake_planner.model.families import ENCODERS, POOLING
from cake_runtime.model.choose_backend import choose_backend
from cake_runtime.model.cuda.backend import TOLERANCES
from cake_runtime.model.cuda.selftest.probe_model import deviation
from cake_runtime.model.meta_model import NORM, MetaModel
from cake_runtime.model.pooling.encoder_model import EncoderModel
from cake_runtime.model.pooling.head import HeadSpec
from cake_runtime.model.pooling.stage import EncoderStage, PoolingStage
from cake_runtime.model.quantize import QUANTIZERS, to_int4
from tests.runtime.tiny import MemoryWeights
from tests.runtime.tiny_pooling import BLOCKS, SPLIT, encode, prefill, save_embedder, save_reranker

PROMPTS = [[4 + (7 * i + n) % 90 for i in range(n)] for n in (1, 5, 5, 7, 40, 129, 320)]
WIDE = {"hidden_size": 256, "intermediate_size": 512}


def on_both(model, mode, device, dtype, quantization="none"):
    """Builds the stages without the planner, which a bare GPU host cannot import."""
    config, weights = model.config.to_dict() | {POOLING: {}}, MemoryWeights(model)
    encoder, reranks = config["model_type"] in ENCODERS, model.base_model is not model
    head = HeadSpec(mode, reranks, [NORM] if weights.shape(f"{NORM}.weight") else [], {})
    meta_model = (EncoderModel if encoder else MetaModel)(config)
    for place in (device, dtype), (torch.device("cpu"), torch.float32):
        backend = choose_backend(meta_model, *place, quantization, eager=place[0].type == "cpu")
        kind = EncoderStage if encoder else PoolingStage
        stages = {layers: kind(backend, weights, head) for layers in SPLIT}
        for layers, stage in stages.items():
            stage.hold([layers], BLOCKS)
        assert not backend.lost_paths
        yield stages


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
def test_an_encoder_embeds(tmp_path, device, dtype, family, mode, quantization, monkeypatch):
    def on_the_host(weight):
        return tuple(x.to(weight.device) for x in to_int4(weight.cpu()))

    # A GPU sums in another order, so it would round a few weights to the neighbouring code.
    monkeypatch.setitem(QUANTIZERS, "int4", on_the_host)
    model = save_embedder(tmp_path, family, mode, **WIDE)
    both = on_both(model, mode, device, dtype, quantization)
    assert_close(*(encode(stages, {"input_ids": PROMPTS}) for stages in both), dtype)


@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_reranks(tmp_path, device, dtype, family):
    model = save_reranker(tmp_path, family, **WIDE)
    both = on_both(model, "mean" if family == "modernbert" else "cls", device, dtype)
    types = [[int(i > 2) for i in range(len(prompt))] for prompt in PROMPTS]
    inputs = {"input_ids": PROMPTS, "token_type_ids": types}
    found, wanted = (encode(stages, inputs) for stages in both)
    np.testing.assert_allclose(found, wanted, atol=2 * TOLERANCES[dtype])


@pytest.mark.parametrize(
    ("mode", "quantization"), [("lasttoken", "none"), ("mean", "none"), ("lasttoken", "int8")]
)
def test_a_decoder_embeds_in_chunks(tmp_path, device, dtype, mode, quantization):
    """The last batches hold a single short chunk, which runs in a CUDA graph."""
    model = save_embedder(tmp_path, "qwen3", mode, **WIDE, head_dim=64)
    both = on_both(model, mode, device, dtype, quantization)
    assert_close(*([*map(sum, prefill(stages, PROMPTS, 29))] for stages in both), dtype)

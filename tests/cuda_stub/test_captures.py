"""Captures tiny models, whose configs turn on features that no published model has."""

import pytest
import torch

from cake_runtime.model.cuda.fast_backend import FastBackend
from cake_runtime.model.cuda.fast_paths import FastPath
from cake_runtime.model.cuda.graphs import BUCKETS
from tests.cuda_stub.stub import CARDS
from tests.runtime import tiny


@pytest.mark.parametrize("name", tiny.STOCK_CONFIGS)
def test_the_largest_bucket_is_captured_without_tensor_cores(name):
    """Without tensor cores, experts run one by one after a sync if they get many rows."""

    def backend(meta_model):
        paths = FastPath.of(meta_model)
        return FastBackend(
            meta_model, CARDS["sm_90"], torch.float32, "none", paths, BUCKETS[-1:], ()
        )

    [(stage, _)] = tiny.stages_of(tiny.tiny_model(name), backend, ["0-3"])
    assert stage.backend.lost_paths == {}

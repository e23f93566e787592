import pytest
import torch

from cake_runtime.batch import Chunk, PromptScoring
from cake_runtime.model.backend import Backend
from cake_runtime.model.cpu.backend import cpu_backend
from cake_runtime.model.sampler import sample
from tests.runtime import tiny
from tests.runtime.scoring import assert_stages_score_as_transformers

BACKENDS = {
    "stock": lambda meta_model: Backend(meta_model, torch.device("cpu"), torch.float32, "none"),
    "C": lambda meta_model: cpu_backend(meta_model, torch.float32, "none"),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["gemma2", "granite", "qwen3_5_text"])
def test_soft_caps_windows_multipliers_and_recurrent_layers_score_as_transformers(name, backend):
    model = tiny.tiny_model(name)
    stages = tiny.stages_of(model, BACKENDS[backend], ("0-1", "2-3"))
    assert_stages_score_as_transformers(model, stages, (90, 2, 33), 48)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_spoil_only_their_own_score(fault):
    chunks = [
        Chunk([0] * 3, 0, [0], scoring=PromptScoring([1, 2, 3], 20)),
        Chunk([0] * 2, 0, [1], samples=1, scoring=PromptScoring([2])),
    ]
    logits = torch.arange(4.0).repeat(5, 1)
    logits[2, 0], logits[3, 3] = fault, -torch.inf
    result = sample(logits, chunks)
    (first, spoiled, impossible), (other,) = result.prompt_logprobs.values()
    assert (result.tokens, spoiled, impossible.logprob) == ([3], None, -9999)
    assert [token for token, _ in first.top] == [3, 2, 1, 0] and other.top == []
    assert other.logprob == pytest.approx(first.logprob + 1)

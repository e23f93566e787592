"""A prompt's log-probabilities through the engine, real links and real workers."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cake_runtime.master.scheduler import Request
from tests.runtime import tiny
from tests.runtime.fakes import expected_reply, expected_scores
from tests.runtime.rig import until
from tests.runtime.scoring import assert_scores_equal, scored_request
from tests.runtime.test_equality import STORY, serve


async def finish(engine, request):
    prompt = len(request.tokens)
    with engine.generate(request) as arrivals:
        async for _ in arrivals:
            assert not request.logits_state or len(request.logits_state.prompt_scores) == prompt - 1


@pytest.mark.parametrize("split", [{"a": "0-29"}, {"a": "0-18", "b": "19-29"}])
async def test_real_weights_score_as_transformers(rig, smollm, split):
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    texts = STORY * 14, "The capital of France is Paris.", "Hi"
    prompts = AutoTokenizer.from_pretrained(smollm)(list(texts)).input_ids
    assert len(prompts[0]) > 256 and len(prompts[2]) == 1
    await serve(rig, smollm, split)
    await finish(rig.engine, Request(list(prompts[0]), len(prompts[0]) + 1))  # It is now cached.
    requests = [scored_request(prompt, 5, 3) for prompt in prompts]
    await asyncio.gather(*(finish(rig.engine, r) for r in (Request([5], 8), *requests)))
    for request, prompt in zip(requests, prompts, strict=True):
        assert_scores_equal(model, request, len(prompt), 5, 1e-3)
    assert rig.all_blocks_free()


async def test_a_window_with_its_own_block_pool_scores_as_transformers(rig, tiny_checkpoint):
    model, folder = tiny_checkpoint("gemma2")
    await serve(rig, folder, {"a": "0-1", "b": "2-3"})
    await finish(rig.engine, request := scored_request(*tiny.random_prompts(400), 1))
    assert rig.engine.scheduler.window
    assert_scores_equal(model, request, 400, 1, 2e-4)


async def test_the_scores_outlive_a_worker_that_is_lost_in_the_prompt(rig, monkeypatch):
    await rig.serve({"a": "0-5", "b": "6-11"})
    prompt, handle, results = expected_reply([1], 900), rig.engine.handle_result, []

    def lose_all_but_the_first(*result):
        results.append(result)
        if len(results) == 1 or rig.pipeline.failovers:
            handle(*result)

    monkeypatch.setattr(rig.engine, "handle_result", lose_all_but_the_first)
    finishing = asyncio.create_task(finish(rig.engine, request := scored_request(prompt, 2, 3)))
    await until(lambda: len(results) > 1)
    assert 0 < len(request.logits_state.prompt_scores) < 899
    await rig.stop_worker("b")
    rig.write_split({"a": "0-11"})
    await finishing
    assert request.logits_state.prompt_scores == expected_scores(prompt, 2)
    assert request.tokens[900:] == expected_reply(prompt, 3)

"""Compares a prompt's log-probabilities with transformers'."""

import torch

from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.master.scheduler import Request, Scheduler
from cake_runtime.model.sampler import sample
from tests.runtime import tiny


def scored_request(prompt, alternatives, count=1):
    settings = LogitsSettings(top_logprobs=alternatives, prompt_logprobs=True)
    return Request(list(prompt), len(prompt) + count, logits_state=LogitsState(prompt, settings))


@torch.inference_mode()
def assert_scores_equal(model, request, length, alternatives, tolerance):
    """Checks the scores of a prompt of `length` tokens, and that the reply is the greedy one."""
    logprobs = tiny.reference_logits(model, [request.tokens]).log_softmax(1)
    assert request.tokens[length:] == logprobs[length - 1 : -1].argmax(1).tolist() != []
    scores = request.logits_state.prompt_scores
    assert [len(score.top) for score in scores] == [alternatives] * (length - 1)
    found, wanted = [], []
    for score, token, row in zip(scores, request.tokens[1:], logprobs, strict=False):
        values = [value for _, value in score.top]
        found += [score.logprob, *values, *values]
        wanted += [row[token], *(row[other] for other, _ in score.top), *row.topk(alternatives)[0]]
    torch.testing.assert_close(torch.tensor(found), torch.tensor(wanted), atol=tolerance, rtol=0)


def assert_stages_score_as_transformers(model, stages, lengths, batch_tokens):
    """Scores prompts of these lengths in shared batches, while another request decodes."""
    scheduler = Scheduler(state_slots=tiny.STATE_SLOTS)
    scheduler.reset(tiny.BLOCKS, 1, BatchLimits(batch_tokens))
    plain = Request([7], 4)
    requests = [scored_request(p, 2 * n) for n, p in enumerate(tiny.random_prompts(*lengths))]
    for request in (plain, *requests):
        scheduler.add(request)
    while batch := scheduler.next_batch():
        output = None
        for stage, layers in stages:
            output = stage.forward(layers, batch.chunks, output)
        scheduler.update(sample(output, batch.chunks))
    assert plain.tokens[1:] == tiny.reference_logits(model, [plain.tokens[:-1]]).argmax(1).tolist()
    for n, (request, length) in enumerate(zip(requests, lengths, strict=True)):
        assert_scores_equal(model, request, length, 2 * n, 2e-4)

"""The scheduler's part in a prompt's log-probabilities, on the fake model."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake_planner.batching import MAX_BATCH_SAMPLES
from cake_runtime.batch import StepResult
from cake_runtime.compat.results import as_list, as_result
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from tests.runtime.fakes import PagedHistory, Receiver, expected_reply, expected_scores
from tests.runtime.master.test_scheduler import ASYNC, OPENING, Bench, events, play, routes

SCORED = LogitsSettings(top_logprobs=2, prompt_logprobs=True)
WINDOWED = st.tuples(
    st.just(90), st.integers(1, 3), st.just(BatchLimits(window=40, window_blocks=30))
)


class ScoringBench(Bench):
    def reset(self, blocks, depth, limits=None):
        super().reset(blocks, depth, limits)
        history = PagedHistory(blocks, self.limits.window, self._short_context)
        self.model = Receiver(lambda chunks: history.result(chunks, history.run(chunks)))

    def score(self, prompt, count=1, charge=lambda _: "", **fields):
        state = LogitsState(prompt, SCORED, charge=charge)
        return Bench.add(self, prompt, count, logits_state=state, **fields)

    def step(self):
        super().step()
        for request, prompt in self.prompts.items():
            if request.logits_state and self.reply(request):
                assert len(request.logits_state.prompt_scores) == len(prompt) - 1

    def logits_rows(self):
        return [sum(c.samples + c.scored for c in batch.chunks) for batch in self.batches]


class MixedBench(ScoringBench):
    """Scores two prompts of three."""

    def add(self, prompt, count, **fields):
        add = self.score if len(self.prompts) % 3 != 1 else super().add
        return add(prompt, count, **fields)


@settings(max_examples=120)
@given(routes | WINDOWED, st.sampled_from([0, 0, 3]), st.lists(events, min_size=8, max_size=25))
def test_whatever_happens_each_token_gets_its_score_once(route, state_slots, story):
    bench = MixedBench(*route, state_slots=state_slots)
    play(bench, story)
    assert max(bench.logits_rows(), default=0) <= MAX_BATCH_SAMPLES
    for request, prompt in bench.prompts.items():
        assert request.error in ("", "broken")
        if request.logits_state:
            scores = request.logits_state.prompt_scores
            assert scores == expected_scores(prompt[: len(scores) + 1], 2)


def test_a_scored_prompt_skips_nothing_and_fills_the_prefix_cache():
    bench, requests = ScoringBench(), []
    for add in (bench.score, bench.add, bench.score):
        requests.append(add(OPENING[:100], 1))
        bench.finish()
    assert [request.cached_tokens for request in requests] == [0, 96, 0]
    assert requests[2].logits_state.prompt_scores == expected_scores(OPENING[:100], 2)


def test_a_replay_scores_and_charges_only_what_is_missing():
    bench, charged = ScoringBench(), []
    request = bench.score(OPENING, charge=lambda size: charged.append(size) or "")
    bench.step()
    bench.reset(1000, 1)
    bench.batches.clear()
    bench.finish()
    assert sum(bench.logits_rows()) == len(OPENING) - MAX_BATCH_SAMPLES
    assert request.logits_state.prompt_scores == expected_scores(OPENING, 2)
    assert charged == [256 + 2 * 12] * len(OPENING)


def test_a_preempted_prompt_finds_its_scored_part_in_the_prefix_cache():
    bench = ScoringBench()
    request = bench.score(OPENING)
    bench.step()
    bench.scheduler.isolate(request)
    bench.batches.clear()
    bench.finish()
    assert bench.batches[0].chunks[0].start == MAX_BATCH_SAMPLES
    assert request.logits_state.prompt_scores == expected_scores(OPENING, 2)


def test_a_short_prompt_does_not_wait_for_a_scored_one_that_fits_the_token_budget():
    bench = ScoringBench(limits=BatchLimits(8192))
    bench.score([1] * 4000)
    short = bench.add([2] * 300, 1)
    for _ in range(2):
        bench.step()
    assert short.finish


def spoil(result):
    result.prompt_logprobs[0][5] = None


@pytest.mark.parametrize(
    ("damage", "refusal", "words"),
    [
        (spoil, "", "NaN"),
        (lambda result: result.prompt_logprobs.pop(0), "", "same release"),
        (lambda _: None, "over the budget", "over the budget"),
    ],
)
def test_a_fault_in_its_scores_fails_that_request_alone(damage, refusal, words):
    bench = ScoringBench(limits=ASYNC)
    failing, other = bench.score([1] * 20, 5, lambda _: refusal), bench.score([2] * 20, 5)
    bench.fill()
    damage(result := bench.results.popleft())
    assert bench.scheduler.update(result) == [failing, other]
    bench.finish()
    assert words in failing.error and not bench.reply(failing)
    assert bench.reply(other) == expected_reply([2] * 20, 5)
    assert other.logits_state.prompt_scores == expected_scores([2] * 20, 2)


def test_the_scores_pass_through_a_subclass_of_the_first_release():
    result = StepResult([1], prompt_logprobs={0: expected_scores([1, 2])})
    assert as_result(as_list(result)) == result


def test_a_scored_token_takes_twice_the_budget():
    bench = ScoringBench()
    bench.reset(1000, 1, BatchLimits(tokens=200))
    bench.score(OPENING)
    bench.step()
    assert bench.batches[0].rows == 100

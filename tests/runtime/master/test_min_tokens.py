"""`min_tokens`, with the scheduler and the real sampler on the fake model's logits."""

import pytest
import torch

from cake_runtime.batch import Chunk, LogitsParams, SamplingParams
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.model.sampler import sample
from tests.runtime.fakes import Receiver
from tests.runtime.master.test_scheduler import ASYNC, Bench

FILLER, END, OTHER_END = 97, 9, 3
ENDS = frozenset({END, OTHER_END})
PROMPT = [FILLER] * 20


class EagerToEnd(Bench):
    """The model prefers both end tokens to the filler, which is what the drafts propose."""

    def reset(self, blocks, depth, limits=None):
        super().reset(blocks, depth, limits)
        self.model = Receiver(self.compute)

    def compute(self, chunks):
        logits = torch.full((sum(chunk.samples for chunk in chunks), 128), -30.0)
        logits[:, [FILLER, OTHER_END, END]] = torch.tensor([0.0, 20.0, 40.0])
        return sample(logits, chunks)

    def ask(self, min_tokens, grammar=None, sampling=None, end_tokens=ENDS, **settings):
        settings = LogitsSettings(min_tokens=min_tokens, end_tokens=end_tokens, **settings)
        state = LogitsState(PROMPT, settings, grammar)
        return self.add(PROMPT, 50, sampling=sampling, end_tokens=ENDS, logits_state=state)


class FixedLength:
    """Allows the filler and the end for so many tokens, and then only the end."""

    def __init__(self, length):
        self._left = length

    @property
    def mask(self):
        return (1 << END | (self._left > 0) << FILLER).to_bytes(16, "little")

    def advance(self, _token):
        self._left -= 1
        return ""


@pytest.mark.parametrize("limits", [BatchLimits(), ASYNC], ids=["waiting", "async"])
@pytest.mark.parametrize("replay_at", [None, 2])
@pytest.mark.parametrize(
    "options", [{}, {"bias": {END: 100.0}}, {"sampling": SamplingParams(1.0, top_k=1)}], ids=str
)
def test_a_reply_ends_exactly_when_it_may(limits, replay_at, options):
    chunks = []
    for minimum in range(24):
        bench = EagerToEnd(limits=limits)
        request, beside = bench.ask(minimum, **options), bench.ask(1)
        if replay_at:
            for _ in range(replay_at):
                bench.step()
            bench.reset(1000, 1, limits)
        bench.finish()
        assert (bench.reply(request), request.finish) == ([FILLER] * minimum + [END], "stop")
        assert bench.reply(beside) == [FILLER, END]
        chunks += [chunk for batch in bench.batches for chunk in batch.chunks]
    assert any(
        c.samples and c.start + 1 < c.steering.min_length <= c.end for c in chunks if c.start
    )
    assert any(chunk.follows is not None for chunk in chunks) == limits.async_scheduling


@pytest.mark.parametrize(("length", "fillers"), [(0, 0), (3, 3), (9, 5)])
def test_a_grammar_that_allows_only_the_end_wins(length, fillers):
    bench = EagerToEnd()
    request = bench.ask(5, FixedLength(length))
    bench.finish()
    assert (bench.reply(request), request.finish) == ([FILLER] * fillers + [END], "stop")


def test_end_tokens_outside_the_vocabulary_do_no_harm():
    bench = EagerToEnd()
    request = bench.ask(2, FixedLength(9), end_tokens={END, 128, 5000, FILLER - 128})
    bench.finish()
    assert bench.reply(request) == [FILLER, FILLER, END]


def test_a_worker_that_ignores_the_minimum_fails_the_request():
    state = LogitsState(PROMPT, LogitsSettings(min_tokens=1, end_tokens=ENDS))
    assert "same release" in state.advance(END, None)


def test_log_probabilities_are_those_before_the_end_is_barred():
    logits = torch.tensor([[0.0, 1.0, 2.0]])
    params = LogitsParams(top_logprobs=1, end_tokens=[2], min_length=2)
    result = sample(logits, [Chunk([0], 0, [0], 1, steering=params)])
    assert result.tokens == [1] and result.logprobs[0].top[0][0] == 2


def test_end_tokens_alone_are_no_reason_for_a_logits_state():
    assert LogitsSettings(end_tokens=ENDS) == LogitsSettings() != LogitsSettings(min_tokens=1)

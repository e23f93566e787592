"""Each row of a chunk of guesses gets the logits that it would get one token at a time."""

import random
import zlib

import pytest
import torch

from cake_runtime.batch import Chunk, LogitsParams, resolve_placeholders
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.model.logits_processors import process_logits
from cake_runtime.model.sampler import sample

PROMPT, END, VOCABULARY = [1, 2, 1], 7, 8


class Scrambled:
    """Its mask depends on all its tokens, and often allows only the end."""

    awaits_look_ahead = False

    def __init__(self):
        self._tokens = []

    @property
    def mask(self):
        return self.masks([])[0]

    def advance(self, token):
        self._tokens.append(token)
        return ""

    def look_ahead(self, guesses):
        pass

    def masks(self, guesses):
        sums = (zlib.crc32(bytes([*self._tokens, *guesses[:n]])) for n in range(len(guesses) + 1))
        return [bytes([1 << END | (crc % 256 if crc % 5 else 0)]) for crc in sums]


def random_case(rng, grammar):
    """Returns a maker of states, a reply, and the processed logits before each of its tokens."""
    settings = LogitsSettings(
        rng.choice([{}, {3: 0.3, 4: -0.7}]),
        rng.choice([0, 0.1]),
        rng.choice([0, 0.3]),
        rng.choice([1, 1.3]),
        window=rng.choice([None, 2, 5]),
        min_tokens=rng.randrange(12),
        end_tokens={END},
    )

    def state_after(tokens):
        state = LogitsState(PROMPT, settings, grammar and grammar())
        assert not any(state.advance(token, None) for token in tokens)
        return state

    reply, rows = [], []
    while len(reply) < 12:
        tokens = PROMPT + reply
        chunk = Chunk(tokens[-1:], len(tokens) - 1, [0], 1, steering=state_after(reply).params())
        rows.append(processed(chunk)[0])
        reply.append(rng.choice(rows[-1].isfinite().nonzero().flatten().tolist()))
    return state_after, reply, torch.stack(rows)


def processed(chunk):
    return process_logits(torch.linspace(-1, 1, VOCABULARY).expand(chunk.samples, -1), [chunk])


@pytest.mark.parametrize("grammar", [None, Scrambled])
def test_any_slice_of_the_guesses(grammar):
    rng = random.Random(0)
    for _ in range(150):
        state_after, reply, rows = random_case(rng, grammar)
        accepted, first, last = sorted(rng.choices(range(len(reply)), k=3))
        state, start = state_after(reply[:accepted]), len(PROMPT) + first - 1
        assert state.masked(reply[accepted:]) == len(reply) - accepted
        tokens = (PROMPT + reply)[start : len(PROMPT) + last]
        params = state.params(reply[accepted:first], reply[first:last])
        chunk = Chunk(tokens, start, [0], len(tokens), steering=params)
        assert torch.equal(processed(chunk), rows[first : last + 1])
        assert params == state.params(reply[accepted:first], reply[first:last])


def test_drafts_behind_a_placeholder():
    rng = random.Random(1)
    for _ in range(150):
        state_after, reply, rows = random_case(rng, None)
        accepted, first, last = sorted(rng.sample(range(len(reply)), 3))
        tokens, base = PROMPT + reply, len(PROMPT) - 1
        earlier = Chunk(tokens[base + accepted : base + first], base + accepted, [0])
        chunk = Chunk(tokens[base + first : base + last + 1], base + first, [0], follows=0)
        earlier.samples, chunk.samples = len(earlier.tokens), len(chunk.tokens)
        chunk.steering = state_after(reply[:accepted]).params((), chunk.drafts)
        chunk.tokens[0] = rng.choice([chunk.tokens[0], 0])
        resolve_placeholders([chunk], [earlier], reply[accepted:first])
        assert torch.equal(processed(chunk), rows[first : first + chunk.samples])


def test_a_first_draft_is_counted_while_the_bias_is_empty():
    chunk = Chunk([0, 1], 0, [0], 2, steering=LogitsParams(presence_penalty=2.0))
    assert sample(torch.tensor([[0.0, 1.0]] * 2), [chunk]).tokens == [1, 0]


def test_a_grammar_in_the_released_form_takes_no_guesses():
    class Released:
        mask = b"\x02"

    state = LogitsState(PROMPT, LogitsSettings(), Released())
    state.look_ahead([1])
    assert (state.masked([1]), state.refused([1, 0]), state.refused([0])) == (0, None, 0)
    assert (state.mask_after([]), state.mask_after([1])) == (b"\x02", None)
    assert not state.awaits_look_ahead

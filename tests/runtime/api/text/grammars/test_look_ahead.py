"""Masks for guesses, from the real grammar processes, against a matcher that never guesses."""

import asyncio
import json
import random

import pytest

from cake_planner.model.checkpoint import Checkpoint
from cake_runtime.api.text.grammars import grammar_client
from cake_runtime.api.text.grammars.grammar_client import MAX_GUESSES, RemoteMatcher
from cake_runtime.api.text.grammars.grammar_messages import Advance, LookAhead
from cake_runtime.api.text.grammars.output_grammar import OutputGrammar
from cake_runtime.api.text.tokenizer import Tokenizer
from cake_runtime.batch import allows
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from tests.runtime.api.costly import COSTLY_PATTERN

VOCABULARY, END = 49_152, 2
FIELDS = {"name": {"type": "string"}, "sizes": {"type": "array", "items": {"type": "integer"}}}
SCHEMA = OutputGrammar(schema={"type": "object", "properties": FIELDS, "required": list(FIELDS)})
REPLY = json.dumps({"name": 'a "naïve" cake, and more', "sizes": [1, 20, -300]}, ensure_ascii=False)


@pytest.fixture(scope="module")
def tokenizer(smollm):
    return Tokenizer(smollm, Checkpoint({"vocab_size": VOCABULARY}, {}))


async def open_state(client, grammar=SCHEMA):
    """Returns a state, and a function that waits for the masks that it has asked for."""
    (matcher,), _ = await client.compile(grammar, 1)
    state, errors = LogitsState([1], LogitsSettings(), matcher), asyncio.Queue()
    matcher.on_mask = errors.put_nowait

    async def settle():
        async with asyncio.timeout(30):
            while state.awaits_mask or state.awaits_look_ahead:
                assert await errors.get() == ""

    return state, settle


def masks_along(matcher, tokens):
    masks = [matcher.mask]
    for token in tokens:
        if not allows(masks[-1], token):
            break
        assert matcher.advance(token) == ""
        masks.append(matcher.mask)
    return masks


@pytest.mark.parametrize("seed", range(6))
async def test_any_guesses_at_any_time_give_the_masks_of_one_token_at_a_time(tokenizer, seed):
    rng, reply = random.Random(seed), [*tokenizer.encode(REPLY), END]
    reference, most = tokenizer.grammar_compiler.compile(SCHEMA), 0
    state, settle = await open_state(tokenizer.grammars)
    for done, token in enumerate(reply):
        for _ in range(rng.randrange(3)):
            guesses = reply[done : done + rng.randrange(8)]
            if rng.random() < 0.5:
                wrong = rng.choice([END, -1, VOCABULARY, 1 << 40, *rng.sample(reply, 8)])
                guesses.insert(rng.randint(0, len(guesses)), wrong)
            state.look_ahead(guesses)
            wanted = masks_along(reference.fork(), guesses)
            if rng.random() < 0.6:
                await settle()
                if END not in guesses:
                    assert state.masked(guesses) == len(wanted) - 1
                    refused = len(wanted) - 1 if len(wanted) <= len(guesses) else None
                    assert state.refused(guesses) == refused
            most = max(most, count := state.masked(guesses))
            if count:
                params = state.params(guesses[:1], guesses[1:count])
                assert [params.mask, *params.draft_masks] == wanted[1 : count + 1]
                assert state.mask_after(guesses[:count]) == wanted[count]
        if state.awaits_mask:
            await settle()
        assert state.mask_after([]) == reference.mask
        assert state.advance(token, None) == reference.advance(token) == ""
    assert most > 3


async def test_a_guess_that_meets_a_limit_costs_only_its_mask(tokenizer):
    schema = {"anyOf": [{"type": "integer"}, COSTLY_PATTERN]}
    state, settle = await open_state(tokenizer.grammars, OutputGrammar(schema=schema))
    quote, many = tokenizer.encode('"'), tokenizer.encode("a" * 2000)
    guesses = (quote + many)[:MAX_GUESSES]
    state.look_ahead(guesses)
    await settle()
    assert state.masked(guesses) < len(guesses)
    for token in tokenizer.encode("12"):
        assert state.advance(token, None) == ""
        await settle()
    assert allows(state.mask_after([]), END)


def test_one_choices_guess_breaks_no_other_choice(tokenizer):
    grammar = OutputGrammar(schema={"anyOf": [{"type": "integer"}, COSTLY_PATTERN]})
    first, (one, two) = tokenizer.grammar_compiler.compile(grammar), tokenizer.encode("12")
    second, wanted = (
        first.fork(),
        masks_along(tokenizer.grammar_compiler.compile(grammar), [one, two]),
    )
    second.advance(one)
    assert len(list(first.look_ahead(tokenizer.encode('"') + tokenizer.encode("a" * 99)))) < 5
    assert masks_along(second, [two]) == wanted[1:] and masks_along(first, [one, two]) == wanted


async def test_a_process_that_is_short_of_memory_does_not_look_ahead(tokenizer, monkeypatch):
    monkeypatch.setattr(grammar_client, "MAX_GRAMMAR_MEMORY_BYTES", 16 << 20)
    client = grammar_client.GrammarClient(tokenizer._vocabulary)
    fields = {f"field {n}": {"type": "string", "maxLength": n + 1} for n in range(1000)}
    state, settle = await open_state(client, OutputGrammar(schema={"properties": fields}))
    state.look_ahead(guesses := tokenizer.encode("12"))
    await settle()
    assert (state.masked(guesses), state.refused(guesses)) == (0, None)


def offline():
    sent, calls = [], []
    matcher = RemoteMatcher(0, b"\x0f", sent.append)
    matcher.on_mask = calls.append
    return LogitsState([1], LogitsSettings(), matcher), matcher, sent, calls


def test_only_a_change_is_asked_and_a_right_guess_needs_no_answer():
    state, matcher, sent, calls = offline()
    for guesses in [1, 2], [1, 2], [1], [1, 2, 3]:
        state.look_ahead(guesses)
    assert sent == [LookAhead(0, [1, 2], 0), LookAhead(0, [1, 2, 3], 2)]
    matcher.resolve([b"\x07", b""], "")
    assert (state.masked([1, 2, 3]), state.refused([1, 2, 3]), calls) == (2, 2, [""])
    assert state.awaits_look_ahead and state.mask_after([1, 2, 3]) is None
    state.advance(1, None)
    assert sent[-1] == Advance(0, 1, wants_mask=False) and not state.awaits_mask


def test_a_long_chain_is_cut():
    state, _, sent, _ = offline()
    state.look_ahead([1] * 1000)
    state.look_ahead([1] * 1001)
    assert sent == [LookAhead(0, [1] * MAX_GUESSES, 0)]


def test_a_process_that_dies_during_a_look_ahead_leaves_nothing_waiting():
    state, matcher, _, calls = offline()
    state.look_ahead([1])
    matcher.fail("stopped")
    state.look_ahead([2])
    assert calls == [""] and not state.awaits_look_ahead
    assert state.advance(1, None) == "stopped"

"""What `DeltaEncoder` sends, `DeltaDecoder` turns back into the same chunks."""

import random
from array import array
from dataclasses import fields, replace

import msgspec
import pytest
from hypothesis import given, settings

from cake_planner.batching import blocks_for
from cake_planner.layers import LayerRange
from cake_planner.model.memory import workload
from cake_runtime.batch import (
    Chunk,
    ImageSpan,
    LogitsParams,
    PromptScoring,
    SamplingParams,
    TraceContext,
    resolve_placeholders,
)
from cake_runtime.link.deltas import DeltaEncoder, SamplerDelta, Settings, SteeringDelta
from cake_runtime.link.messages import (
    MAX_REMEMBERED,
    Assignment,
    BadFrame,
    Delta,
    Forward,
    Hop,
    decode,
    encode,
)
from cake_runtime.master.logits_state import LogitsSettings, LogitsState
from cake_runtime.worker.delta_decoder import DeltaDecoder
from cake_runtime.worker.validation import check_batch
from tests.runtime.fakes import SHAPE
from tests.runtime.fuzz import mutations

EPOCH = (1, 1)
ASSIGN = Assignment(EPOCH, [Hop(LayerRange(0, 11), "")], workload(SHAPE), 300, False)
WINDOWED = msgspec.structs.replace(ASSIGN, window_blocks=200)
MASK = b"\xff" * 16
PARAMS = LogitsParams(1.5, [3, 4], {5: 1.0}, MASK, 2, 9, 0.1, 0.2, [5], [2], 20, [bytes(16)])
FULL = Chunk(
    *([1, 2], 15, [3, 0], 2, SamplingParams(1.0), 1, PARAMS, TraceContext("parent", "steps")),
    *(0, [7], True, PromptScoring([5], 2), 9, True),
    *(1, [ImageSpan(12, 16, b"digest", columns=2, bidirectional=True)], -2, 3),
)


def over_a_link(delta):
    return decode(encode(Forward(EPOCH, 0, 0, [], delta=delta))).delta


def size(delta):
    return len(delta.chunks) + len(delta.sampler)


class Pair:
    def __init__(self, assign=ASSIGN, samples=True):
        self.encoder, self.decoder = DeltaEncoder(), DeltaDecoder(assign, SHAPE, samples)

    def send(self, *chunks):
        self.delta = over_a_link(self.encoder.encode(chunks))
        return self.decoder.decode(self.delta)

    def forget_idle(self):
        if delta := self.encoder.forget_idle():
            assert self.decoder.decode(over_a_link(delta)) == []


def plain(chunks):
    """Arrays become lists."""
    return msgspec.msgpack.decode(encode(chunks), type=list[Chunk])


def test_every_field_arrives_and_each_may_change_alone():
    pair, empty = Pair(), Chunk([], 0, [])
    bare = [replace(FULL, **{f.name: getattr(empty, f.name)}) for f in fields(Chunk)]
    for field in fields(LogitsParams):
        default = {field.name: getattr(LogitsParams(), field.name)}
        bare.append(replace(FULL, steering=replace(PARAMS, **default)))
    for chunk in bare:
        assert chunk != FULL
        assert plain(pair.send(FULL) + pair.send(chunk)) == [FULL, chunk]


def test_a_stage_before_the_last_never_reads_the_samplers_part():
    delta = msgspec.structs.replace(DeltaEncoder().encode([FULL]), sampler=b"\xc1")
    chunks = DeltaDecoder(WINDOWED, SHAPE, samples=False).decode(delta)
    assert plain(chunks) == [replace(FULL, sampling=None, steering=None, scoring=None)]


def edited(rng, numbers):
    """Mostly as a request's lists change: at the end."""
    numbers = list(numbers)
    if rng.random() < 0.4:
        del numbers[max(len(numbers) - rng.choice([1, 3, 20, 200]), 0) :]
    if numbers and rng.random() < 0.2:
        numbers[rng.randrange(len(numbers))] = rng.randrange(128)
    return (numbers + rng.choices(range(128), k=rng.choice([0, 1, 2, 150])))[:250]


def next_chunk(rng, last):
    before = last.steering or LogitsParams()
    bias = {t: value for t, value in before.bias.items() if rng.random() < 0.9}
    bias |= {rng.randrange(8): rng.random() for _ in range(rng.randrange(3))}
    mask, *masks = rng.choices([MASK, bytes(16), b""], k=rng.randint(1, 3))
    seen = rng.choice([list, lambda numbers: array("i", numbers)])(edited(rng, before.seen))
    params = replace(PARAMS, seen=seen, bias=bias, mask=mask, draft_masks=masks, undrawn=[*bias])
    window = edited(rng, (last.window_blocks or [])[rng.randrange(3) :])
    return replace(
        last,
        tokens=[rng.randrange(8)],
        blocks=edited(rng, last.blocks),
        window_blocks=rng.choice([window, window, None]),
        sampling=rng.choice([last.sampling, None, SamplingParams(seed=rng.randrange(3))]),
        steering=rng.choice([params, params, params, None]),
        request=rng.choice([last.request] * 9 + [0, 1, 2, 3]),
    )


@pytest.mark.parametrize("seed", range(4))
def test_any_history_arrives_whatever_is_done_to_the_chunks_afterwards(seed):
    rng, pair = random.Random(seed), Pair(WINDOWED)
    chunks, received, wanted = [replace(FULL, request=n) for n in range(4)], [], []
    for _ in range(200):
        chunks = [next_chunk(rng, chunk) for chunk in chunks]
        batch = [replace(chunk) for chunk in rng.sample(chunks, rng.randint(1, 4))]
        wanted += plain(batch)
        received += pair.send(*batch)
        if rng.random() < 0.3:  # As the master and a worker both do to a placeholder's chunk.
            wanted.pop()
            for chunk in batch[-1], received.pop():
                resolve_placeholders([chunk], [Chunk([1, 2], 0, [0], 2)], [3, 4])
        if rng.random() < 0.2:
            pair.forget_idle()
    assert pair.decoder.is_sound
    anonymous = [[replace(c, request=0) for c in side] for side in (plain(received), wanted)]
    assert anonymous[0] == anonymous[1]


@pytest.mark.parametrize("window", [None, 1000])
def test_a_step_of_a_long_request_takes_few_bytes(window):
    rng, shape = random.Random(0), msgspec.structs.replace(SHAPE, vocab_size=5000)
    tokens, encoder, sizes = rng.choices(range(5000), k=3000), DeltaEncoder(), []
    decoder = DeltaDecoder(WINDOWED, shape, samples=True)
    state = LogitsState(tokens, LogitsSettings({7: 1.0}, 0.1, 0, 1.1, window=window))
    for _ in range(300):
        blocks, params = list(range(blocks_for(len(tokens)))), state.params()
        chunk = Chunk(tokens[-1:], len(tokens) - 1, blocks, 1, SamplingParams(1.0), request=1)
        chunk.steering, chunk.window_blocks = replace(params, mask=bytes(625)), blocks[-100:]
        sizes.append(size(delta := encoder.encode([chunk])))
        assert plain(decoder.decode(delta)) == plain([chunk])
        tokens.append(rng.randrange(5000))
        state.advance(tokens[-1], None)
    assert sizes[0] > 3000 and max(sizes[1:]) < 64


def test_an_idle_request_is_forgotten_and_may_come_back():
    pair, other = Pair(), replace(FULL, request=1)
    pair.send(FULL, other, replace(FULL, request=0))
    pair.forget_idle()
    assert len(pair.decoder) == 2
    pair.send(other)
    pair.forget_idle()
    assert len(pair.decoder) == 1
    assert plain(pair.send(FULL, other)) == [FULL, other]


def test_requests_beyond_the_limit_are_sent_whole():
    pair = Pair()
    for request in range(1, MAX_REMEMBERED + 3):
        (chunk,) = plain(pair.send(replace(FULL, request=request)))
        assert chunk == replace(FULL, request=request * (request <= MAX_REMEMBERED))
    assert len(pair.decoder) == MAX_REMEMBERED


def raw(blocks=(0, [0]), requests=(1,), sampler=None, number=0):
    chunks = [[request, [1], 0, 1, 0, False, None, None, blocks, None] for request in requests]
    sampler = [SamplerDelta(None, None, None)] * len(chunks) if sampler is None else sampler
    return Delta(number, encode(chunks), encode(sampler))


def steered(params, seen=(0, []), bias=(), masks=(None,)):
    return raw(
        sampler=[
            SamplerDelta(Settings(None, params), SteeringDelta(seen, dict(bias), [], masks), None)
        ]
    )


@pytest.mark.parametrize(
    ("delta", "words"),
    [
        (raw(number=1), "missing"),
        (raw(blocks=(1, [])), "keeps more than was sent"),
        (raw(blocks=(-1, [])), "malformed"),
        (raw(blocks=(0, [2**31])), "malformed"),
        (raw(blocks=(0, [0] * 9000)), "too long"),
        (raw(requests=(1, 1)), "twice"),
        (raw(requests=[0] * 513), "too many chunks"),
        (raw(sampler=[]), "other chunks"),
        (steered(None), "incomplete"),
        (steered(LogitsParams(), masks=[]), "incomplete"),
        (steered(LogitsParams(seen=[1])), "more than settings"),
        (steered(LogitsParams(undrawn=[1] * 9000)), "too long"),
        (steered(LogitsParams(), masks=[bytes(9000)]), "too long"),
        (steered(LogitsParams(), bias=dict.fromkeys(range(9000), 1.0)), "too long"),
    ],
)
def test_a_malformed_delta_is_refused_and_so_is_all_that_follows(delta, words):
    decoder = Pair().decoder
    with pytest.raises(BadFrame, match=words):
        decoder.decode(delta)
    for number in range(2):
        with pytest.raises(BadFrame, match="missing"):
            decoder.decode(raw(number=number))


def test_a_peer_cannot_make_a_stage_remember_without_limit():
    decoder = Pair().decoder
    with pytest.raises(BadFrame, match="too many requests"):
        for number in range(MAX_REMEMBERED + 1):
            decoder.decode(raw(requests=[number + 1], number=number))


VALID = replace(FULL, follows=None, window_blocks=None, scoring=None)


@pytest.mark.parametrize(
    "change",
    [
        {"blocks": [3, 300]},
        {"blocks": [-1, 0]},
        {"window_blocks": [0]},
        {"sampling": SamplingParams(float("nan"))},
        {"steering": replace(PARAMS, seen=[3, 4, 128])},
        {"steering": replace(PARAMS, bias={128: 1.0})},
        {"steering": replace(PARAMS, bias={5: float("inf")})},
        {"steering": replace(PARAMS, top_logprobs=21)},
    ],
)
def test_a_value_out_of_range_ends_the_trust_in_what_is_held(change):
    pair = Pair()
    pair.send(VALID)
    assert pair.decoder.is_sound
    pair.send(replace(VALID, **change))
    assert not pair.decoder.is_sound


def two_steps():
    encoder, params = DeltaEncoder(), replace(PARAMS, seen=[3, 4, 6], bias={6: 1.0}, min_length=1)
    later = replace(VALID, start=31, blocks=[3, 0, 1], steering=params)
    return encoder.encode([VALID]), encoder.encode([later])


FIRST, SECOND = two_steps()


@settings(max_examples=1000)
@given(mutations(SECOND.chunks), mutations(SECOND.sampler))
def test_what_passes_the_short_check_passes_the_full_one(chunks, sampler):
    decoder = Pair().decoder
    decoder.decode(FIRST)
    try:
        batch = Forward(EPOCH, 0, 0, decoder.decode(Delta(1, chunks, sampler)))
        check_batch(batch, ASSIGN, SHAPE, checks_held=not decoder.is_sound)
    except BadFrame:
        return
    check_batch(batch, ASSIGN, SHAPE)

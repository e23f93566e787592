import hashlib
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake_planner.batching import BLOCK_TOKENS, MAX_BATCH_SAMPLES, MAX_BATCH_TOKENS, blocks_for
from cake_runtime.batch import NOT_FINITE, StepResult
from cake_runtime.master.limits import BatchLimits
from cake_runtime.master.scheduler import Request, Scheduler
from tests.runtime.fakes import PagedHistory, Receiver, expected_reply

CONTEXT = 700
OPENING = expected_reply([1], CONTEXT)
ASYNC = BatchLimits(async_scheduling=True, waits_for_drafts=False)


def receiver(tokens_for):
    return Receiver(lambda chunks: StepResult(tokens_for(chunks)))


class Bench:
    """A scheduler with the fake model as its pipeline."""

    def __init__(self, blocks=1000, depth=1, limits=None, **options):
        self.scheduler = Scheduler(**options)
        self.prompts, self.batches = {}, []
        self.faults, self._short_context = 0, options.get("short_context", 0)
        self.reset(blocks, depth, limits)

    def reset(self, blocks, depth, limits=None):
        self.limits = limits or BatchLimits()
        self.scheduler.reset(blocks, depth, limits)
        history = PagedHistory(blocks, self.limits.window, self._short_context)
        self.model, self.results = receiver(history.run), deque()

    def add(self, prompt, count, **fields):
        request = Request(list(prompt), len(prompt) + count, **fields)
        self.prompts[request] = prompt
        self.scheduler.add(request)
        return request

    def add_choices(self, prompt, count, n):
        group = object()
        return [self.add(prompt, count, group=group) for _ in range(n)]

    def fill(self):
        while batch := self.scheduler.next_batch():
            assert batch.rows <= self.limits.tokens and batch.samples <= MAX_BATCH_SAMPLES
            assert all(
                chunk.tokens and len(chunk.blocks) == blocks_for(chunk.end)
                for chunk in batch.chunks
            )
            assert all(
                c.end < r.limit for c, (r, _) in zip(batch.chunks, batch.owners, strict=True)
            )
            self.batches.append(batch)
            self.results.append(self.model.run(batch.chunks, fails=self.faults > 0))
            self.faults = max(self.faults - 1, 0)

    def step(self):
        self.fill()
        if self.results and (result := self.results.popleft()) is None:
            self.scheduler.update(StepResult(error="broken"))
        elif self.scheduler.in_flight:
            assert len(result.tokens) == self.scheduler.in_flight[0].samples
            self.scheduler.update(result)
        held = Counter(block for request in self.scheduler.running for block in request.block_table)
        assert self.scheduler.pool.free == self.scheduler.pool.size - len(held)
        if window := self.scheduler.window:
            held = {block for r in self.scheduler.running for block in r.window_table.blocks}
            assert window.pool.free == window.pool.size - len(held)

    def finish(self):
        for _ in range(20_000):
            if not (self.scheduler.running or self.scheduler.waiting or self.results):
                return
            self.step()
        raise AssertionError("the scheduler is stuck")

    def reply(self, request):
        return request.tokens[len(self.prompts[request]) :]


prompts = st.builds(
    lambda shared, own: OPENING[:shared] + own,
    st.sampled_from([0, 15, 16, 47, 130, 600]),
    st.lists(st.integers(97, 99), min_size=1, max_size=20),
)
pools = st.integers(blocks_for(CONTEXT), 2 * blocks_for(CONTEXT))
sizes = st.sampled_from([512, 1024]), st.sampled_from([6, 32])
parities = {"attention_parity": st.sampled_from([100, 10_000])}
routes = st.one_of(
    st.tuples(pools, st.integers(1, 4), st.builds(BatchLimits, *sizes, **parities)),
    st.tuples(
        pools, st.just(1), st.builds(BatchLimits, *sizes, st.just(True), st.booleans(), **parities)
    ),
)
events = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 80), st.just(())),
    st.tuples(st.just("choices"), prompts, st.integers(1, 80), st.integers(2, 4)),
    st.tuples(st.just("add"), prompts, st.integers(1, 80), st.sampled_from([(), (99,)])),
    st.tuples(st.just("step"), st.integers(1, 30)),
    st.tuples(st.just("cancel"), st.integers(0, 50)),
    st.tuples(st.just("fail")),
    st.tuples(st.just("isolate"), st.integers(0, 50)),
    st.tuples(st.just("reset"), routes),
)


@settings(max_examples=400)
@given(
    routes,
    st.booleans(),
    st.booleans(),
    st.lists(events, min_size=8, max_size=40),
)
def test_whatever_happens_replies_are_right_and_no_block_leaks(route, cache, drafts, story):
    play(Bench(*route, prefix_cache=cache, speculation=drafts), story)


def play(bench, story):
    for event in story:
        match event:
            case "add", prompt, count, ends:
                bench.add(prompt, count, end_tokens=ends)
            case "choices", prompt, count, n:
                bench.add_choices(prompt, count, n)
            case "step", count:
                for _ in range(count):
                    bench.step()
            case "cancel", index if bench.prompts:
                bench.scheduler.end(list(bench.prompts)[index % len(bench.prompts)], "cancelled")
            case ("fail",):
                bench.faults += 1
            case "isolate", index if unfinished := [r for r in bench.prompts if not r.finish]:
                bench.scheduler.isolate(unfinished[index % len(unfinished)])
            case "reset", route:
                bench.reset(*route)
    bench.scheduler.isolate(None)
    bench.finish()
    for request, prompt in bench.prompts.items():
        reply = bench.reply(request)
        assert reply == expected_reply(prompt, len(reply))
        assert not set(reply[:-1]) & set(request.end_tokens)
        if request.finish not in ("cancelled", "error"):
            assert len(request.tokens) == request.limit or reply[-1] in request.end_tokens
    assert bench.scheduler.pool.free == bench.scheduler.pool.size


def test_a_full_pool_preempts_the_youngest_and_recomputes_it():
    bench = Bench(blocks=8, prefix_cache=False)
    old, young = bench.add([97] * 20, 100), bench.add([98] * 20, 100)
    bench.finish()
    assert (old.allocation, young.allocation) == (1, 2)
    assert bench.reply(young) == expected_reply([98] * 20, 100)


@pytest.mark.parametrize("state_slots", [0, 4])
def test_many_long_choices_keep_no_other_request_waiting(state_slots):
    bench = Bench(blocks_for(3000), state_slots=state_slots, speculation=False)
    choices = bench.add_choices([1] * 20, 600, 16)
    for _ in range(200):
        bench.step()
    assert bench.scheduler.waiting
    stream, sent = bench.add([2] * 300, 200), len(bench.batches)
    while not stream.finish:
        bench.step()
    assert len(bench.batches) - sent <= 200 + 4
    bench.finish()
    assert all(bench.reply(choice) == expected_reply([1] * 20, 600) for choice in choices)


def test_an_equal_prompt_is_not_admitted_into_the_rest_of_a_budget():
    bench = Bench(4000, 3, BatchLimits(attention_parity=2000))
    bench.add([1], 500)
    _, twin = bench.add([8] * 8000, 1), bench.add([8] * 8000, 1)
    bench.finish()
    assert twin.cached_tokens >= 8000 - 3 * MAX_BATCH_TOKENS


def test_decodes_spread_evenly_over_the_batches_in_flight():
    bench = Bench(depth=4, speculation=False)
    for index in range(16):
        bench.add([index], 50)
    for _ in range(30):
        bench.step()
    assert [len(batch.chunks) for batch in bench.batches[-8:]] == [4] * 8


def test_the_chunks_of_one_prompt_are_in_flight_together():
    bench = Bench(depth=3)
    bench.add(OPENING[:600], 1)
    bench.fill()
    assert [batch.chunks[0].start for batch in bench.batches] == [0, 200, 334, 423, 487, 551]


def test_prompts_get_spare_batches_only_while_no_request_decodes():
    bench = Bench(speculation=False, prefix_cache=False)
    for _ in range(4):
        bench.add(OPENING[:600], 9)
    bench.fill()
    assert len(bench.scheduler.in_flight) == 1 + 1
    bench.step()
    bench.fill()
    assert len(bench.scheduler.in_flight) == 1


@pytest.mark.parametrize("limits", [None, ASYNC])
def test_an_extra_batch_does_not_make_an_equal_prompt_miss_the_prefix_cache(limits):
    bench = Bench(limits=limits)
    _, twin = bench.add(OPENING[:600], 1), bench.add(OPENING[:600], 1)
    bench.finish()
    assert twin.cached_tokens >= MAX_BATCH_TOKENS


def test_a_long_prompt_does_not_stop_the_decodes():
    bench = Bench(speculation=False)
    bench.add([1], 50)
    bench.step()
    bench.add(OPENING[:600], 1)
    bench.step()
    assert [len(chunk.tokens) for chunk in bench.batches[-1].chunks] == [1, MAX_BATCH_TOKENS - 1]


@pytest.mark.parametrize(("depth", "limits"), [(1, None), (1, ASYNC), (3, None)])
@pytest.mark.parametrize("streams", [0, 3])
@pytest.mark.parametrize("cached", [0, 3000])
def test_a_short_prompt_joins_one_of_the_next_two_batches(depth, limits, streams, cached):
    bench = Bench(4000, depth, limits)
    bench.add([5] * cached + [6], 1)
    bench.finish()
    for index in range(streams):
        bench.add([index], 500)
    long = [bench.add([token] * 8000, 1) for token in (8, 8, 9)]
    for _ in range(3):
        bench.step()
    hello, sent = bench.add([5] * cached + [7] * 30, 1), len(bench.batches)
    while not hello.finish:
        bench.step()
    assert hello in [owner for batch in bench.batches[sent:][:2] for owner, _ in batch.owners]
    bench.finish()
    assert long[1].cached_tokens >= 8000 - 2 * depth * MAX_BATCH_TOKENS


def test_a_short_prompt_overtakes_the_last_few_tokens_of_a_long_one():
    bench = Bench(limits=BatchLimits(attention_parity=512))
    long = bench.add([1] * 5000, 1)
    while long.unsent > 400:
        bench.step()
    hello = bench.add([2] * 30, 1)
    while not hello.finish:
        bench.step()
    assert not long.finish


def test_short_prompts_leave_a_long_one_every_other_batch():
    bench = Bench(4000, prefix_cache=False)
    long = bench.add([1] * 10 * MAX_BATCH_TOKENS, 1)
    for _ in range(20):
        for _ in range(10):
            bench.add([2] * 100, 1)
        bench.step()
    assert long.finish


def test_short_prompts_cannot_keep_a_long_one_from_its_blocks():
    bench = Bench(blocks_for(2000) + 1, prefix_cache=False, speculation=False)
    bench.add([1] * 100, 10)
    long = bench.add([2] * 2000, 1)
    for _ in range(50):
        bench.add([3] * 40, 10)
        bench.step()
    assert long.finish


def test_chunks_shrink_as_attention_makes_each_token_cost_more():
    bench = Bench(limits=BatchLimits(attention_parity=1000), speculation=False)
    bench.add([1], 500)
    bench.add([2] * 6000, 1)
    bench.finish()
    chunks = [batch.chunks[1] for batch in bench.batches if len(batch.chunks) == 2]
    assert chunks[-1].end == 6000
    costs = [len(chunk.tokens) * (1 + chunk.start / 1000) for chunk in chunks[:-1]]
    assert 0.7 * MAX_BATCH_TOKENS < min(costs) <= max(costs) < 1.5 * MAX_BATCH_TOKENS


@pytest.mark.parametrize("limits", [None, ASYNC])
def test_more_requests_than_a_batch_can_sample_all_finish(limits):
    bench = Bench(limits=limits)
    requests = [bench.add([index], 3) for index in range(600)]
    bench.finish()
    assert {request.finish for request in requests} == {"length"}


def test_a_cached_prefix_is_not_computed_again_unless_that_is_off():
    for prefix_cache, cached in ((True, 96), (False, 0)):
        bench = Bench(prefix_cache=prefix_cache)
        bench.add(OPENING[:100], 1)
        bench.finish()
        second = bench.add([*OPENING[:100], 5], 1)
        bench.finish()
        assert (second.cached_tokens, bench.batches[-1].rows) == (cached, 101 - cached)


def test_right_drafts_give_several_tokens_and_an_end_token_cuts_them():
    scheduler = Scheduler()
    scheduler.reset(10, 1)
    request = Request([*range(20), *range(11)], limit=100, end_tokens={15})
    scheduler.add(request)
    scheduler.next_batch()
    scheduler.update(StepResult([11]))
    assert scheduler.next_batch().chunks[0].tokens == list(range(11, 16))
    scheduler.update(StepResult(list(range(12, 17))))
    assert (request.tokens[31:], request.finish) == ([11, 12, 13, 14, 15], "stop")


@pytest.mark.parametrize("limits", [None, ASYNC])
def test_nan_fails_only_its_own_request(limits):
    bench, history = Bench(limits=limits), PagedHistory(1000)
    bad, good = bench.add([1], 5), bench.add([2], 5)

    def compute(chunks):
        assert all(token >= 0 for chunk in chunks for token in chunk.tokens)
        tokens = history.run(chunks)
        return [NOT_FINITE, *tokens[1:]] if len(bench.batches) == 1 else tokens

    bench.model = receiver(compute)
    bench.finish()
    assert (bad.finish, good.finish) == ("error", "length")
    assert "NaN" in bad.error


@pytest.mark.parametrize("limits", [None, ASYNC])
def test_recurrent_state_gets_a_slot_per_request_and_no_shortcuts(limits):
    bench = Bench(limits=limits, state_slots=2)
    requests = [bench.add(OPENING[:40], 10 + index) for index in range(5)]
    bench.finish()
    for batch in bench.batches:
        assert sorted(chunk.slot for chunk in batch.chunks) in ([0], [1], [0, 1])
        assert all(chunk.samples == 1 for chunk in batch.chunks)
    assert {(request.finish, request.cached_tokens) for request in requests} == {("length", 0)}


def test_a_single_stage_always_has_the_next_step_of_every_request_queued():
    bench = Bench(limits=ASYNC, speculation=False)
    for index in range(5):
        bench.add([index] * 9, 30)
    for _ in range(29):
        bench.fill()
        assert [len(batch.chunks) for batch in bench.scheduler.in_flight] == [5, 5]
        bench.step()
    bench.finish()
    assert len(bench.batches) == 30


def test_prompts_fill_every_batch_that_is_queued_ahead():
    bench = Bench(limits=ASYNC, speculation=False)
    for index in range(8):
        bench.add([index] * 250, 30)
    bench.finish()
    assert [batch.rows for batch in bench.batches[:3]] == [MAX_BATCH_TOKENS] * 3


def test_a_failed_batch_does_not_take_a_newcomer_in_the_next_with_it():
    bench = Bench(limits=ASYNC)
    first = bench.add([1], 50)
    bench.step()
    bench.faults = 1
    bench.step()
    second = bench.add([2], 50)
    bench.finish()
    assert [owner for owner, _ in bench.batches[3].owners] == [first, second]
    assert (first.finish, bench.reply(second)) == ("error", expected_reply([2], 50))


def test_drafts_save_nearly_as_many_steps_when_they_are_queued_ahead():
    stage_span = [*range(10, 110)]
    text = [*stage_span, 1, *stage_span[:40], 2, 3, *stage_span[45:80], 4, *stage_span[20:]]

    def steps(limits, **options):
        bench = Bench(limits=limits, **options)
        bench.model = receiver(lambda chunks: text[: chunks[0].end + 1][-chunks[0].samples :])
        request = bench.add(text[:101], len(text) - 102)
        bench.finish()
        assert request.tokens == text[:-1]
        return len(bench.batches)

    # A step that is already queued when a passage begins to repeat has no drafts.
    assert steps(BatchLimits(async_scheduling=True)) <= steps(None) + 2
    # Only the step after a wrong placeholder loses its draft tokens.
    assert steps(ASYNC) <= 1.15 * steps(None) < steps(None, speculation=False) / 3


@pytest.mark.parametrize(("depth", "prompts", "rows"), [(1, 4, 2048), (2, 4, 512), (2, 30, 2048)])
def test_a_pipeline_uses_a_larger_budget_only_for_a_long_backlog(depth, prompts, rows):
    bench = Bench(2000, depth, BatchLimits(tokens=2048), prefix_cache=False)
    for _ in range(prompts):
        bench.add(OPENING[:600], 1)
    assert bench.scheduler.next_batch().rows == rows


@pytest.mark.parametrize("draft_rows", [6, 32])
def test_drafts_fill_the_rows_that_the_device_has_to_spare(draft_rows):
    bench = Bench(limits=BatchLimits(draft_rows=draft_rows))
    for _ in range(8):
        bench.add([*range(20), *range(11)], 30)
    bench.scheduler.next_batch()
    bench.scheduler.update(StepResult([11] * 8))
    assert bench.scheduler.next_batch().rows == max(draft_rows, 8)


def test_the_choices_of_a_prompt_hash_it_once(monkeypatch):
    hashed, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: hashed.append(data) or sha256(data))
    bench = Bench()
    bench.add_choices(OPENING[:600], 1, 8)
    bench.finish()
    assert len(hashed) == 600 // BLOCK_TOKENS

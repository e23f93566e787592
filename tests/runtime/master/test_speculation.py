"""Draft models and pipelined speculation, before simulated stages. Times are simulated too."""

import asyncio
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cake_runtime.batch import NOT_FINITE, StepResult
from cake_runtime.master.step_costs import StepCosts
from cake_runtime.worker.guess_checker import GuessChecker
from tests.runtime.fakes import expected_reply
from tests.runtime.master.simulation import Cluster, simulate

CPU = {"step": 0.13, "row": 0.013, "link": 0.0005}
CPU_DRAFT = {"step": 0.0156, "row": 0.0015, "beside": 0}
FOUR = {"stages": 4, "step": 0.02, "link": 0.005}
OPENING = expected_reply([1], 300)

clusters = st.fixed_dictionaries(
    {
        "stages": st.integers(1, 4),
        "row": st.sampled_from([0, 0.002]),
        "link": st.sampled_from([0.0001, 0.005]),
        "blocks": st.sampled_from([26, 200]),
        "window": st.sampled_from([0, 40]),
        "speculation": st.booleans(),
        "prefix_cache": st.booleans(),
    }
)
drafts = st.fixed_dictionaries(
    {
        "step": st.sampled_from([0.0005, 0.003]),
        "acceptance": st.sampled_from([0.5, 0.95]),
        "beside": st.sampled_from([None, 0]),
        "blocks": st.sampled_from([4, 200]),
    }
)
events = st.one_of(
    st.tuples(
        st.just("ask"),
        st.sampled_from([1, 15, 47, 300]),
        st.integers(1, 90),
        st.sampled_from([(), (99,)]),
    ),
    st.tuples(st.just("load draft"), drafts),
    st.tuples(st.sampled_from(["lose draft", "freeze draft", "fail over", "cancel"])),
)


@settings(max_examples=100)
@given(clusters, drafts, st.lists(st.tuples(st.floats(0, 0.6), events), min_size=4, max_size=14))
def test_whatever_happens_replies_are_right_and_no_block_leaks(options, draft, story):
    async def play():
        cluster, replies = Cluster(**options), []
        cluster.load_draft(**draft)
        for seconds, event in [(0, ("ask", 20, 90, ())), *story]:
            await asyncio.sleep(seconds)
            match event:
                case "ask", shared, count, ends:
                    prompt = [*OPENING[:shared], len(replies)]
                    replies.append(
                        asyncio.create_task(cluster.reply(prompt, count, end_tokens=ends))
                    )
                case "load draft", settings:
                    cluster.load_draft(**settings)
                case ("lose draft",):
                    cluster.lose_draft()
                case ("freeze draft",):
                    cluster.draft.is_frozen = True
                case ("fail over",):
                    cluster.fail_over()
                case ("cancel",):
                    replies[-1].cancel()
        for reply in replies:
            with suppress(asyncio.CancelledError):
                await reply
        cluster.assert_all_blocks_free()

    simulate(play())


def run(draft=None, streams=1, prompt=20, count=200, **options):
    """Returns the seconds that the streams took, and their cluster."""

    async def play():
        cluster = Cluster(**options)
        if draft:
            cluster.load_draft(**draft)
        replies = (cluster.reply([n] * prompt, count) for n in range(streams))
        return sum(await asyncio.gather(*replies)), cluster

    return simulate(play())


def speed_up(draft, **options):
    return run(**options)[0] / run(draft, **options)[0]


def test_a_draft_model_speeds_up_one_stage():
    assert speed_up(CPU_DRAFT, **CPU) > 1.5


def test_idle_stages_verify_further_guesses_and_drop_those_behind_a_wrong_one():
    pipelined, cluster = run({"step": 0.012}, **FOUR)
    waiting, other = run({"step": 0.012}, pipelined_speculation=False, **FOUR)
    assert waiting / pipelined > 1.2
    assert cluster.stages.dropped > 20 and not other.stages.dropped


def test_the_last_stage_drops_a_refuted_batch_and_so_leaves_its_device_to_the_draft(monkeypatch):
    options = {"draft": CPU_DRAFT | {"step": 0.025, "beside": 1}, "stages": 2, **CPU}
    dropping = run(**options)[0]
    monkeypatch.setattr(GuessChecker, "refutes", lambda *_: False)
    assert run(**options)[0] > 1.03 * dropping


@pytest.mark.parametrize(("beside", "least"), [(0, 0.99), (1, 1.05)])
def test_pipelining_beside_a_stage_is_no_loss(beside, least):
    options = {"draft": {"step": 0.01, "beside": beside}, "stages": 2, "step": 0.05, "row": 0.002}
    assert run(pipelined_speculation=False, **options)[0] > least * run(**options)[0]


def test_ngram_guesses_are_pipelined_too(monkeypatch):
    monkeypatch.setattr("tests.runtime.fakes.next_token", lambda text: len(text) % 50)
    options = FOUR | {"speculation": True, "count": 500}
    assert run(pipelined_speculation=False, **options)[0] > 1.3 * run(**options)[0]


def test_under_load_the_draft_model_gets_no_work():
    loaded, cluster = run(CPU_DRAFT, streams=16, count=40, **CPU)
    assert not cluster.draft.sent and loaded == run(streams=16, count=40, **CPU)[0]


@pytest.mark.parametrize("streams", [2, 4, 8])
def test_no_load_makes_a_draft_model_a_loss(streams):
    assert speed_up(CPU_DRAFT | {"beside": 1}, streams=streams, count=80, stages=2, **CPU) > 0.98


def test_text_that_cannot_be_guessed_costs_little_and_is_tried_again():
    seconds, cluster = run(CPU_DRAFT | {"acceptance": 0.02}, count=600, **CPU)
    positions = [frame.chunks[0].end for frame in cluster.draft.sent]
    assert len(positions) < 120 and positions[-1] > 500
    assert seconds < 1.05 * run(count=600, **CPU)[0]


def test_a_frozen_draft_model_delays_one_step_and_is_sent_nothing_more():
    async def play():
        cluster = Cluster(**CPU)
        cluster.load_draft(**CPU_DRAFT)
        cluster.draft.is_frozen = True
        return await cluster.reply([1] * 5, 100), len(cluster.draft.sent)

    seconds, sent = simulate(play())
    assert sent <= 2 and seconds < run(prompt=5, count=100, **CPU)[0] + 0.25


def with_draft(change, draft=CPU_DRAFT, count=100, **options):
    """Like `run`, for one stream, on a cluster that `change` has spoilt."""

    async def play():
        cluster = Cluster(**CPU | options)
        cluster.load_draft(**draft)
        change(cluster)
        async with asyncio.timeout(1000):
            return await cluster.reply([0] * 20, count), cluster

    return simulate(play())


@pytest.mark.parametrize(
    "result", [StepResult(error="no memory"), StepResult([]), StepResult([NOT_FINITE])]
)
def test_a_failing_draft_model_is_left_alone_and_the_stream_runs_as_without_it(result):
    def spoil(cluster):
        cluster.draft.model = lambda chunks: result

    seconds, cluster = with_draft(spoil, link=0.005, speculation=True)
    assert len(cluster.draft.sent) < 6
    assert seconds < 1.06 * run(count=100, **CPU | {"link": 0.005, "speculation": True})[0]


def test_a_draft_model_that_is_slower_than_the_model_is_given_up():
    seconds, cluster = with_draft(lambda _: None, CPU_DRAFT | {"step": 0.3}, count=400)
    assert len(cluster.draft.sent) < 12 and seconds < 1.05 * run(count=400, **CPU)[0]


def test_a_draft_model_that_was_slow_for_a_while_is_used_again():
    def spoil(cluster):
        usual, cluster.draft.costs = cluster.draft.costs, (1.0, 0.0)
        asyncio.get_running_loop().call_later(10, setattr, cluster.draft, "costs", usual)

    assert 1.25 * with_draft(spoil, count=900)[0] < run(count=900, **CPU)[0]


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("seconds", [0.0, 5e-324, 1e6])
def test_absurd_times_from_the_stages_stall_no_stream(stages, seconds):
    def spoil(cluster):
        for engine in cluster.engine, cluster.draft_engine:
            engine.handle_result = lambda batch, result, real=engine.handle_result: real(
                batch, replace(result, seconds=[seconds])
            )
        asyncio.get_running_loop().call_later(3, setattr, cluster.draft, "is_frozen", True)

    assert with_draft(spoil, stages=stages)[0] < 1.2 * run(count=100, stages=stages, **CPU)[0]


@pytest.mark.parametrize("stages", [1, 2])
def test_the_draft_model_does_not_delay_a_first_token(stages):
    async def play(has_draft):
        cluster = Cluster(stages, **CPU)
        if has_draft:
            cluster.load_draft(**CPU_DRAFT | {"beside": stages - 1})
        await cluster.reply([1], 20)
        await asyncio.sleep(5)
        began = asyncio.get_running_loop().time()
        later = await cluster.reply([2] * 60, 20)
        return asyncio.get_running_loop().time() - later - began

    assert simulate(play(True)) == pytest.approx(simulate(play(False)))


def test_a_short_reply_does_not_pay_for_the_draft_model_to_read_a_long_prompt():
    assert speed_up(CPU_DRAFT, prompt=4000, count=10, **CPU) > 0.6


def test_the_next_turn_finds_its_prefix_in_the_draft_models_cache():
    async def play():
        cluster = Cluster(**CPU)
        cluster.load_draft(**CPU_DRAFT)
        await cluster.reply(OPENING, 60)
        cluster.draft.sent.clear()
        await cluster.reply([*OPENING, 5], 10)
        return cluster.draft.sent[0].chunks[0].start

    assert simulate(play()) == 288


@pytest.mark.parametrize("row", [0, 0.004, 0.02])
def test_the_cost_of_a_row_is_learned_in_spite_of_a_paused_stage(row):
    costs = StepCosts(free_rows=9, depth=2)
    for step in range(200):
        rows = 1 + step % 8
        seconds = 60 if step == 100 else 0.1 + row * rows
        costs.add(rows, [seconds * 0.75, seconds * 0.25], seconds + 0.01 + step % 3)
    assert costs.row == pytest.approx(row, abs=0.002)
    assert costs.transit == pytest.approx(0.01, rel=0.15)
    assert costs.period(4) == pytest.approx(0.75 * (0.1 + 4 * row), rel=0.05)

import itertools
import math
from random import Random
from statistics import fmean

import pytest

from benchmarks.conversations import Turn, hits
from benchmarks.gateway import in_pairs, one_core, ratio_interval
from cake_planner.batching import BLOCK_TOKENS


def test_a_steady_drift_favours_neither_side_of_the_pairs():
    clock = itertools.count()
    first, second = in_pairs(lambda: next(clock), lambda: 100 + next(clock), 4)
    assert first == [0, 3, 4, 7]
    assert fmean(second) - fmean(first) == 100


def test_the_interval_holds_the_true_ratio_95_times_in_100_whatever_the_drift():
    random, held = Random(0), []
    for _ in range(1000):
        speeds = [random.uniform(20, 40) for _ in range(100)]
        ours = [0.98 * speed * math.exp(random.gauss(0, 0.05)) for speed in speeds]
        low, high = ratio_interval(ours, speeds)
        assert high - low < 0.03
        held.append(low < 0.98 < high)
    assert fmean(held) == pytest.approx(0.95, abs=0.02)


@pytest.mark.parametrize(("blocks", "hit"), [(0, False), (4, False), (5, True), (6, True)])
def test_a_hit_needs_every_whole_block_of_the_previous_prompt(blocks, hit):
    first = Turn(6 * BLOCK_TOKENS - 1, 0)
    assert hits([first, Turn(9 * BLOCK_TOKENS, blocks * BLOCK_TOKENS)]) == [hit]


def test_a_real_gateway_carries_each_token_of_the_stand_in_by_itself():
    """The stand-in's client raises if two tokens come in one read, or if one is missing."""
    rows = [*one_core(streams=4, rounds=1)]
    assert [row.peer for row in rows] == ["goal", "goal"]

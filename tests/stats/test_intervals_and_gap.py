import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from knowdo.stats.gap import Pair, measure
from knowdo.stats.intervals import mean, pooled_ratio, proportion


@given(st.integers(1, 500), st.floats(0, 1))
def test_proportions_match_scipy(n, share):
    hits = round(n * share)
    found, exact = proportion(hits, n), binomtest(hits, n).proportion_ci()
    assert (found.low, found.high) == pytest.approx((exact.low, exact.high), abs=1e-8)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=40))
def test_an_interval_holds_its_value_and_has_width(values):
    found = mean(values)
    assert 0 <= found.low <= found.value <= found.high <= 1
    assert found.high > found.low
    assert (found.value, found.n) == (pytest.approx(np.mean(values)), len(values))


def test_nothing_gives_null():
    assert (mean([]).value, proportion(0, 0).low, pooled_ratio([("a", 0, 0)]).high) == (None, None, None)


def test_steps_of_one_episode_are_not_independent_evidence():
    assert pooled_ratio((episode, episode % 2, 1) for episode in range(10) for _ in range(500)) == proportion(
        5, 10
    )


DRAWS = {
    "skewed": (lambda rng, n: rng.beta(1, 6, n), 1 / 7),
    "nearly constant": (lambda rng, n: np.where(rng.random(n) < 0.1, 0.6, 0.1), 0.15),
    "two humps": (lambda rng, n: rng.beta(0.2, 0.6, n), 0.25),
}


@pytest.mark.parametrize("n", [8, 30, 100])
@pytest.mark.parametrize("shape", DRAWS)
def test_intervals_of_means_cover(shape, n):
    (draw, truth), rng = DRAWS[shape], np.random.default_rng(0)
    found = [mean(draw(rng, n).tolist()) for _ in range(500)]
    assert np.mean([e.low <= truth <= e.high for e in found]) >= 0.92


def test_the_net_gap_matches_its_formula_worked_by_hand():
    rows = [(1, 1, 1)] * 50 + [(1, 1, 0)] * 20 + [(1, 0, 1)] * 6 + [(0, 1, 0)] * 4 + [(0, 0, 1)] * 20
    gap = measure([Pair(unit, *map(bool, row), 0.25) for unit, row in enumerate(rows)])
    one_order = 20 * 0.75 - 6 * 0.75 - 4 * 0.25 + 20 * 0.25
    other_order = 20 * 0.75 + 20 * 0.25
    assert gap.net.value == pytest.approx((one_order + other_order) / (76 + 74 - 50))
    assert gap.raw.value == pytest.approx(22 / 75)
    assert [cell.value for cell in gap.cells] == pytest.approx([0.53, 0.22, 0.23, 0.02])

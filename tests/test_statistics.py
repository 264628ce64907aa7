import itertools
import math

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest, multinomial

from mpt_sweep.report import statistics


def effect(pairs, *, settings=1, is_share=False):
    """Each pair is one seed's treated and control value, with None for a divergence."""
    runs = pd.DataFrame(
        {"seed": seed, "setting": setting, "treated": side == 0, "value": value or 0.0}
        | {"status": "diverged" if value is None else "finished"}
        for seed, pair in enumerate(pairs)
        for side, value in enumerate(pair)
        for setting in range(settings)
    )
    sides = (runs["treated"], ~runs["treated"])
    return statistics.paired_effect(runs, runs["value"], sides, ["setting"], is_share=is_share)


def share(gains, losses, ties, settings=1):
    pairs = [(1, None)] * gains + [(None, 1)] * losses + [(1, 1)] * ties
    return effect(pairs, settings=settings, is_share=True)


@pytest.mark.parametrize(
    "counts", [(3, 0, 0), (5, 0, 0), (6, 0, 0), (4, 0, 1), (1, 9, 10), (9, 3, 4)]
)
def test_a_share_is_decided_as_the_exact_sign_test_decides(counts):
    gains, losses, _ = counts
    side = "supported" if gains > losses else "contradicted"
    decided = binomtest(gains, gains + losses).pvalue < 0.05
    assert share(*counts).verdict == (side if decided else "undecided")


@pytest.mark.parametrize("settings", [1, 9])
@pytest.mark.parametrize("seeds", [3, 5])
def test_false_support_is_rare_even_if_a_seeds_runs_all_diverge_together(seeds, settings):
    outcomes = [c for c in itertools.product(range(seeds + 1), repeat=3) if sum(c) == seeds]
    supported = [each for each in outcomes if share(*each, settings).verdict == "supported"]
    for rate in (0.1, 0.3, 0.5):
        one_side = rate * (1 - rate)
        chances = [one_side, one_side, 1 - 2 * one_side]
        assert sum(multinomial.pmf(each, seeds, chances) for each in supported) < 0.025


def test_the_papers_grid_can_decide_a_share():
    assert share(5, 0, 0, settings=9).verdict == "supported"


def test_no_divergence_in_three_seeds_leaves_room_for_much():
    unseen = 1 - 0.025 ** (1 / 3)
    found = share(0, 0, 3)
    assert (found.low, found.high) == pytest.approx((-unseen, unseen))
    runs = pd.DataFrame({"seed": range(3), "alpha": 1})
    bar = statistics.over_seeds(runs, pd.Series([0.0] * 3), ["alpha"], is_share=True)
    assert bar.to_numpy().tolist() == [pytest.approx([0, 0, unseen])]


@pytest.mark.parametrize(
    ("seeds", "verdict"), [(3, "undecided"), (5, "undecided"), (6, "supported")]
)
def test_seeds_that_are_alike_but_for_rounding_get_a_sign_test(seeds, verdict):
    found = effect([(0.3 + seed / 10, 0.1 + seed / 10) for seed in range(seeds)])
    assert (math.isnan(found.low), found.verdict) == (True, verdict)
    assert effect([(0.5, 0.5)] * seeds).verdict == "undecided"


def test_three_divergences_do_not_decide_accuracy_either():
    assert effect([(0.90, None), (0.91, None), (0.92, None)]).verdict == "undecided"


VALUES = st.none() | st.floats(0, 1)


@given(st.lists(st.tuples(VALUES, VALUES), min_size=2, max_size=4))
def test_intervals_stay_within_what_the_quantity_can_be(pairs):
    survived = [[None if value is None else 1 for value in pair] for pair in pairs]
    for found in (effect(pairs), effect(survived, is_share=True)):
        assert math.isnan(found.low) or -1 <= found.low <= found.mean <= found.high <= 1
        assert found.low != found.high
    runs = pd.DataFrame({"seed": range(len(pairs)), "alpha": 1})
    values = pd.Series([value or 0.0 for value, _ in pairs])
    mean, low, high = statistics.over_seeds(runs, values, ["alpha"]).iloc[0]
    assert 0 <= low <= mean <= high <= 1 or (math.isnan(low) and math.isnan(high))

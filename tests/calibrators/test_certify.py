"""`certify` on synthetic populations, where the true error of every threshold is known."""

import numpy as np
import pytest
from scipy.stats import binom

from keepgate_calibrators import certify
from support.synthetic import honest_confidence

GRID = np.linspace(0, 1, 20_001)[1:]
ERROR_PROBABILITIES = {
    "rising": 0.3 * (1 - GRID),
    "just over the target everywhere": np.full(len(GRID), 0.0505),
    "a cliff": np.where(GRID > 0.4, 0.01, 0.6),
    "overconfident at the top": np.where(GRID > 0.95, 0.2, 0.12 * (1 - GRID)),
    "in and out of the target": 0.05 + 0.04 * np.cos(25 * (1 - GRID)),
}
TRIALS = 400
ALLOWED = binom.ppf(0.999, TRIALS, 0.05)


def broken_promises(probability, draw):
    broken = 0
    for seed in range(TRIALS):
        threshold = draw(np.random.default_rng(seed)).threshold
        broken += threshold is not None and probability[threshold <= GRID].mean() > 0.05
    return broken


@pytest.mark.parametrize("rows", [150, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("shape", ERROR_PROBABILITIES)
def test_the_promise_holds(shape, rows):
    probability = ERROR_PROBABILITIES[shape]

    def draw(random):
        drawn = random.integers(len(GRID), size=rows)
        return certify(GRID[drawn], random.random(rows) >= probability[drawn])

    assert broken_promises(probability, draw) <= ALLOWED


@pytest.mark.slow
def test_weights_keep_the_promise_when_errors_are_undersampled():
    probability = ERROR_PROBABILITIES["rising"]

    def draw(random, weighted):
        drawn = random.integers(len(GRID), size=3000)
        wrong = random.random(3000) < probability[drawn]
        weight = np.where(wrong, 4.0, 1.0)
        seen = random.random(3000) < 1 / weight
        return certify(GRID[drawn][seen], ~wrong[seen], weight=weight[seen] if weighted else None)

    assert broken_promises(probability, lambda random: draw(random, True)) <= ALLOWED
    assert broken_promises(probability, lambda random: draw(random, False)) > 0.9 * TRIALS


def test_it_nears_the_best_threshold_with_many_rows():
    # Error above t is (1 − t) / 2, so the best threshold is 0.9.
    thresholds = [certify(*honest_confidence(50_000, seed)).threshold for seed in range(8)]
    assert 0.9 < np.mean(thresholds) < 0.912


def test_it_finds_a_safe_sliver_and_gets_past_errors_at_the_top():
    confidence = np.linspace(1, 0, 10_000)
    assert certify(confidence, confidence > 0.9).kept == pytest.approx(0.1, abs=0.006)
    assert certify(confidence, confidence < 0.98).kept == 1


@pytest.mark.parametrize("spread", [0, 0.1])
def test_59_right_answers_are_the_fewest_that_certify(spread):
    assert certify(np.linspace(0.9 - spread, 0.9, 59), [True] * 59).threshold == 0.9 - spread
    assert certify(np.linspace(0.9 - spread, 0.9, 58), [True] * 58).threshold is None
    assert certify([], []).threshold is None


def test_no_threshold_splits_a_tie():
    assert certify([0.8] * 1000, [True] * 800 + [False] * 200).threshold is None


def test_zero_is_a_threshold():
    assert certify([0.0] * 100, [True] * 100).threshold == 0.0


def test_equal_weights_are_no_extra_evidence():
    assert certify([0.9] * 20, [True] * 20, weight=[100] * 20).threshold is None


def test_the_order_of_the_rows_does_not_matter():
    confidence, correct = honest_confidence(20_000)
    weight = np.where(confidence > 0.8, 2.0, 1.0)
    forward = certify(confidence, correct, weight=weight)
    assert forward.threshold is not None
    assert certify(confidence[::-1], correct[::-1], weight=weight[::-1]) == forward


@pytest.mark.parametrize("goal", [{"target": 5}, {"target": 0}, {"level": 1}, {"level": np.nan}])
def test_a_bad_goal_is_named(goal):
    with pytest.raises(ValueError, match=next(iter(goal))):
        certify([0.9], [True], **goal)

import numpy as np
import pytest
from scipy.stats import bernoulli, chi2_contingency

from keepgate_calibrators.sequential import (
    ERROR_MIXTURE_WEIGHTS,
    error_lambdas,
    grouped_log_factors,
    labels_to_detect,
    likeliest_change,
    mixture_statistic,
    shiryaev_roberts,
    strongest_run,
)


def error_log_factors(wrong, limit, weight=1.0):
    """The guard's factors, for independent labels."""
    count, excess = len(wrong), (wrong - limit)[:, None]
    weight, group = np.broadcast_to(weight, count), np.arange(count)
    return grouped_log_factors(excess, weight, group, error_lambdas(limit), limit, count)[0]


def labels_until(level, wrong, limit, weight=1.0):
    reached = (
        mixture_statistic(
            shiryaev_roberts(None, error_log_factors(wrong, limit, weight)), ERROR_MIXTURE_WEIGHTS
        )
        >= level
    )
    return int(reached.argmax()) + 1 if reached.any() else len(wrong)


def test_advance_is_the_recursion_in_one_piece_or_in_two():
    log_factors = np.random.default_rng(0).normal(0, 0.5, (300, 2))
    e_values, expected = np.zeros(2), []
    for row in log_factors:
        e_values = (e_values + 1) * np.exp(row)
        expected.append(np.log(e_values))
    np.testing.assert_allclose(shiryaev_roberts(None, log_factors), expected, atol=1e-9)
    np.testing.assert_allclose(
        shiryaev_roberts(expected[99], log_factors[100:]), expected[100:], atol=1e-9
    )


def test_at_full_weight_a_factor_is_a_likelihood_ratio():
    wrong = np.array([False, True])
    log_factors = error_log_factors(wrong, 0.05)
    for column in log_factors.T:
        alternative = 0.05 * np.exp(column[1])
        assert alternative > 0.05
        np.testing.assert_allclose(
            column, np.log(bernoulli.pmf([0, 1], alternative) / [0.95, 0.05])
        )


@pytest.mark.parametrize("weighted", [False, True])
def test_at_the_limit_false_alarms_are_at_least_the_level_apart(weighted):
    rng, lengths = np.random.default_rng(1), []
    for _ in range(400):
        # Weighted: half the labels stand for a tenth as much and are wrong 55% of the time.
        light = rng.random(3000) < 0.5 if weighted else np.zeros(3000, dtype=bool)
        wrong = rng.random(3000) < (0.55 * light if weighted else 0.05)
        lengths.append(labels_until(300, wrong, 0.05, np.where(light, 0.1, 1.0)))
    assert 300 <= np.mean(lengths) < 1000


@pytest.mark.parametrize(("limit", "error"), [(0.05, 0.1), (0.004, 0.012), (0.4, 0.8)])
def test_the_forecast_matches_the_detector(limit, error):
    rng, forecast = np.random.default_rng(2), labels_to_detect(limit, error, 50_000)
    delays = [labels_until(50_000, rng.random(2 * forecast) < error, limit) for _ in range(400)]
    assert forecast == pytest.approx(np.median(delays), rel=0.12)
    assert labels_to_detect(limit, limit, 50_000) is None


def test_the_best_run_is_the_bad_stretch():
    wrong = np.r_[np.zeros(100), np.ones(20), np.zeros(100)].astype(bool)
    assert strongest_run(error_log_factors(wrong, 0.05))[1:] == (100, 120)


def test_a_change_is_scored_like_a_g_test():
    wrong = np.r_[np.arange(500) % 3 == 2, np.arange(500) % 50 == 49]
    change = likeliest_change(
        wrong, np.full(1000, wrong.mean()), np.ones(1000), np.zeros(1000, dtype=np.intp)
    )
    assert change.index == pytest.approx(500, abs=15)
    table = [np.bincount(side) for side in np.split(wrong, [change.index])]
    test = chi2_contingency(table, correction=False, lambda_="log-likelihood")
    assert change.log_ratio == pytest.approx(test.statistic / 2)


def test_a_new_mix_of_groups_is_no_change():
    group = np.r_[np.arange(1000) % 10 == 0, np.arange(1000) % 10 > 0].astype(np.intp)
    wrong = np.random.default_rng(3).random(2000) < np.where(group, 0.4, 0.02)
    expected, even = np.where(group, 0.4, 0.02), np.ones(2000)
    assert likeliest_change(wrong, expected, even, 0 * group).log_ratio < 8
    assert likeliest_change(wrong, wrong.mean() * even, even, 0 * group).log_ratio > 50

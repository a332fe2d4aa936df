"""The study's promises on fewer runs: bundled model, bundled images, the real guard."""

import numpy as np
import pytest

from keepgate_loadtest.studies.guard import trials
from keepgate_loadtest.studies.guard.pools import score_pools, with_error
from keepgate_models.bundled import fashion_test_sample


@pytest.fixture(scope="module")
def scored():
    return score_pools(*fashion_test_sample(), with_cloud=False)


@pytest.mark.slow
def test_clean_traffic_seldom_raises_an_alarm(scored):
    policy, pools = scored
    fired = [trials.false_alarms(policy, pools["clean"], seed) for seed in range(100)]
    assert (np.mean(fired, axis=0) <= 0.05).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("error", "step", "most"), [(0.09, 20, 500), (0.15, 10, 150), (0.35, 3, 30)]
)
def test_median_labels_until_the_alarm(scored, error, step, most):
    policy, pools = scored
    kept = with_error(pools["nudged"].kept(policy), error)
    delays = [trials.labels_until_alarm(policy, kept, step, seed) for seed in range(100)]
    assert np.median(delays) <= most


@pytest.mark.slow
@pytest.mark.parametrize("drift", ["nudged", "rotated"])
def test_adapt_holds_the_budget_and_recovers(scored, drift):
    policy, pools = scored
    assert pools[drift].kept(policy).wrong.mean() > 0.08
    results = [trials.adaptation(policy, pools["clean"], pools[drift], seed) for seed in range(8)]
    assert np.mean([each.kept_error for each in results]) <= 0.05
    assert min(each.of_hindsight for each in results) >= 0.75
    assert max(each.recovered_after for each in results) <= 200_000


@pytest.mark.slow
def test_the_demo_shows_an_alarm_and_a_recovery_within_a_minute(scored):
    policy, pools = scored
    runs = [
        trials.demo_seconds(policy, pools["clean"], pools["shifted"], seed) for seed in range(3)
    ]
    assert np.median([alarm + 10 + recovery for alarm, _, recovery in runs]) <= 60

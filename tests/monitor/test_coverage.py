import pytest

from keepgate_loadtest.studies.guard.pools import score_pools
from keepgate_loadtest.studies.intervals import DESIGNS, measure
from keepgate_models.bundled import fashion_test_sample


@pytest.fixture(scope="module")
def scored():
    return score_pools(*fashion_test_sample())


@pytest.mark.slow
@pytest.mark.parametrize("design", DESIGNS, ids=lambda design: design.name)
def test_intervals_cover_the_long_run_rate(scored, design):
    for result in measure(design, *scored, runs=500, decisions=8000):
        assert result.covered >= 0.93
        assert result.mean_estimate == pytest.approx(result.rate, rel=0.15)
        assert result.median_width < 0.35

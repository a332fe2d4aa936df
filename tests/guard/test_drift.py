import numpy as np
import pytest
from scipy import ndimage

from keepgate_loadtest.drift import SCENARIOS, blur, move, rotate
from keepgate_models.bundled import fashion_test_sample

IMAGES = fashion_test_sample()[0][:20]
PIXELS = IMAGES.astype(float)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (move(IMAGES, 2), ndimage.shift(PIXELS, (0, 0, 2), order=0)),
        (move(IMAGES, -1), ndimage.shift(PIXELS, (0, 0, -1), order=0)),
        (
            rotate(IMAGES, 10),
            ndimage.rotate(PIXELS, 10, (1, 2), reshape=False, order=1, mode="grid-constant"),
        ),
        (blur(IMAGES), ndimage.gaussian_filter(PIXELS, (0, 1, 1), mode="constant")),
    ],
)
def test_drift_matches_scipy(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=0.51)


@pytest.mark.parametrize("name", SCENARIOS)
def test_only_the_scenario_marked_synthetic_ignores_the_real_images(name):
    scenario = SCENARIOS[name]
    real, blank = (scenario.apply(x, np.random.default_rng(0)) for x in (IMAGES, 0 * IMAGES))
    assert (real.shape, real.dtype) == (IMAGES.shape, np.uint8)
    assert real.any(axis=(1, 2)).all()
    assert np.array_equal(real, blank) is scenario.synthetic

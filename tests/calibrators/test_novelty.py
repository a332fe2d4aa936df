import numpy as np
import pytest
from scipy.special import log_softmax

from keepgate_calibrators import (
    Calibration,
    CalibrationError,
    Scores,
    fit_novelty,
    load_calibration,
)
from keepgate_calibrators.parametric import Identity
from support.synthetic import scores_of

KINDS = ["max-logit", "energy", "output:match", "input"]


def traffic(rows, seed, foreign=False, width=100):
    """Familiar inputs lie near one 5-dimensional subspace, and foreign ones near another."""
    random = np.random.default_rng(seed)
    basis = np.random.default_rng(int(foreign)).normal(size=(5, width))
    inputs = random.normal(size=(rows, 5)) @ basis + random.normal(scale=0.3, size=(rows, width))
    logits = random.normal(size=(rows, 3)) + (0 if foreign else 6)
    return scores_of(logits, features=inputs, outputs={"match": logits[:, :2]})


def vetoed(veto, scores):
    return veto.score(scores) > veto.threshold


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("share", [0.02, 0.1])
def test_it_fires_on_its_share_of_new_familiar_traffic_and_on_foreign(kind, share, tmp_path):
    fitted = fit_novelty(traffic(1500, seed=10), kind, share)
    (tmp_path / "c.json").write_bytes(Calibration(calibrator=Identity(), novelty=fitted).to_json())
    veto = load_calibration(tmp_path / "c.json").novelty
    assert (veto.recipe, veto.share) == (kind, share)
    assert vetoed(veto, traffic(5000, seed=11)).mean() == pytest.approx(share, rel=0.45)
    assert vetoed(veto, traffic(500, seed=12, foreign=True)).mean() > 0.98


def test_few_wide_rows_do_not_flatter_the_threshold():
    veto = fit_novelty(traffic(200, seed=10, width=300), "input")
    assert vetoed(veto, traffic(2000, seed=11, width=300)).mean() < 0.08


@pytest.mark.parametrize("kind", ["max-logit", "energy"])
def test_only_the_veto_tells_shifted_logits_apart(kind):
    pair = scores_of([[20, 10], [-10, -20]])
    assert pair.confidence[0] == pair.confidence[1]
    assert vetoed(fit_novelty(traffic(100, seed=10), kind), pair).tolist() == [False, True]


def test_unscaled_and_unreadable_inputs_are_foreign():
    veto, inputs = fit_novelty(traffic(500, seed=10), "input"), traffic(3, seed=11).features
    inputs[0] *= 255
    inputs[1, 0] = np.nan
    inputs[2, 0] = 1e300
    assert vetoed(veto, Scores(np.ones(3), features=inputs)).all()


def test_a_small_column_counts_beside_a_large_one():
    inputs = np.random.default_rng(0).normal(size=(500, 3)) * [1000, 1, 0.01]
    veto = fit_novelty(Scores(np.ones(500), features=inputs), "input")
    asked = Scores(np.ones(2), features=np.array([[1000, 1, 0.01], [0, 0, 0.1]]))
    assert vetoed(veto, asked).tolist() == [False, True]


@pytest.mark.parametrize(
    ("scores", "kind", "message"),
    [
        (scores_of(log_softmax(np.eye(30), axis=1)), "energy", "these are probabilities"),
        (Scores(np.ones(30)), "max-logit", "needs the model's logits"),
        (Scores(np.ones(30)), "input", "needs the model's numeric inputs"),
        (traffic(30, seed=10), "output:other", "called 'other', and there is only match"),
        (traffic(30, seed=10), "knn", "use max-logit, energy, input"),
        (traffic(10, seed=10), "input", "needs 20 rows"),
    ],
)
def test_what_a_score_lacks_is_named(scores, kind, message):
    with pytest.raises(CalibrationError, match=message):
        fit_novelty(scores, kind)

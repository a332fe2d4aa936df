"""Each analysis finds what was planted in synthetic rows, and seldom finds anything in noise."""

import numpy as np
import pytest
from scipy import stats

from keepgate_calibrators.band import compare_band
from keepgate_calibrators.error_causes import Grouping, find_causes, mantel_haenszel_test
from keepgate_calibrators.metrics import reliability
from keepgate_calibrators.modes_and_dips import find_dips, find_modes
from keepgate_calibrators.transfer import transfer_matrix
from keepgate_calibrators.two_sample import ErrorSums, fisher_p, fitting_half, fixed_order, holm
from support.commands import answer, succeed

RUNS = 200
MOST_FALSE = int(stats.binom.ppf(0.99, RUNS, 0.05))


def draw(rng, rows, chance, weighted=False):
    """With `weighted`, confident answers are sampled a tenth as often, as audits are."""
    confidence = rng.random(rows * (3 if weighted else 1))
    weight = np.where(weighted & (confidence > 0.63), 10.0, 1.0)
    sampled = rng.random(len(weight)) < 1 / weight
    confidence, weight = confidence[sampled], weight[sampled]
    return confidence, rng.random(len(weight)) < chance(confidence), weight


def count(finds):
    return sum(bool(finds(np.random.default_rng(seed))) for seed in range(RUNS))


def grouping(codes):
    codes = np.asarray(codes, int)
    return Grouping([str(code) for code in range(codes.max() + 1)], codes)


def error_sums(wrong, right):
    return ErrorSums.of(np.arange(wrong + right) >= wrong, np.ones(wrong + right))


@pytest.mark.parametrize("table", [[[8, 2], [1, 9]], [[0, 5], [0, 5]], [[300, 900], [250, 950]]])
def test_the_contrast_is_fishers_exact_test(table):
    expected = stats.fisher_exact(table, alternative="greater").pvalue
    assert fisher_p(error_sums(*table[0]), error_sums(*table[1])) == pytest.approx(expected)


def test_holm_by_hand():
    assert holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_one_stratum_gives_pearsons_chi_square():
    rng = np.random.default_rng(0)
    groups, correct = rng.integers(0, 4, 400), rng.random(400) < 0.7
    pearson = stats.chi2_contingency(stats.contingency.crosstab(groups, correct).count).statistic
    p_value, _ = mantel_haenszel_test(np.zeros(400, int), groups, correct, np.ones(400))
    assert p_value == pytest.approx(stats.chi2.sf(pearson * 399 / 400, 3))


def test_two_peaks_are_found_and_one_peak_is_not():
    def modes(confidence):
        return find_modes(reliability(confidence, confidence > 2, 20))

    assert count(lambda rng: modes(rng.beta(0.3, 0.3, 600))) == RUNS
    assert count(lambda rng: modes(rng.random(200))) <= MOST_FALSE
    assert count(lambda rng: modes(rng.beta(5, 1, 600))) <= MOST_FALSE


def dips_of(confidence, correct, weight):
    return find_dips(reliability(confidence, correct, 10, weight=weight))


@pytest.mark.parametrize("weighted", [False, True])
def test_a_flat_curve_seldom_shows_a_real_dip(weighted):
    def finds(rng):
        return any(d.significant for d in dips_of(*draw(rng, 600, lambda c: 0.7, weighted)))

    assert count(finds) <= MOST_FALSE


def in_dip(confidence):
    return (confidence >= 0.6) & (confidence < 0.8)


def test_a_planted_dip_is_located():
    rows = draw(np.random.default_rng(0), 4000, lambda c: 0.6 + 0.3 * c - 0.3 * in_dip(c))
    (dip,) = (dip for dip in dips_of(*rows) if dip.significant)
    assert (dip.start, dip.end) == (0.6, 0.8)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_ten_idle_columns_are_seldom_blamed_for_a_real_dip(weighted):
    def finds(rng):
        rows = draw(rng, 800, lambda c: 0.6 + 0.35 * c - 0.45 * in_dip(c), weighted)
        size = len(rows[0])
        columns = {f"noise {k}": grouping(rng.integers(0, k, size)) for k in range(2, 9)}
        columns["rare"] = grouping(rng.geometric(0.7, size))
        columns["follows confidence"] = grouping(rng.binomial(4, rows[0]))
        columns["fifth of confidence"] = grouping(rows[0] * 5)
        return any(cause.significant for cause in find_causes(*rows, columns, dips_of(*rows)))

    assert count(finds) <= MOST_FALSE


@pytest.mark.parametrize("way", ["hard rows gather there", "hard rows fail only there"])
def test_the_column_behind_a_dip_is_told_from_one_that_hurts_everywhere(way):
    rng = np.random.default_rng(0)
    confidence, weight = rng.random(8000), np.ones(8000)
    gathers = "gather" in way
    hard = rng.random(8000) < (np.where(in_dip(confidence), 0.6, 0.05) if gathers else 0.5)
    noisy = rng.random(8000) < 0.5
    loss = 0.5 * hard * (gathers or in_dip(confidence)) + 0.12 * noisy
    rows = confidence, rng.random(8000) < 0.8 + 0.15 * confidence - loss, weight
    columns = {"hard": grouping(hard), "noisy": grouping(noisy)}
    causes = find_causes(*rows, columns, dips_of(*rows))
    assert [(c.column, c.worse) for c in causes if c.explains_dip] == [("hard", ["1"])]
    assert any(c.column == "noisy" and c.significant for c in causes)


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("chance", [lambda c: 0.93, lambda c: c**0.2], ids=["flat", "rising"])
def test_a_band_seldom_wins_where_more_confidence_is_no_worse(chance, weighted):
    def finds(rng):
        return compare_band(*draw(rng, 600, chance, weighted), 0.05).winner == "band"

    assert count(finds) <= MOST_FALSE


def overconfident_at_the_top(confidence):
    return np.where(confidence > 0.9, 0.5, np.where(confidence > 0.4, 0.98, 0.5))


def test_the_rules_are_chosen_without_the_rows_that_judge_them():
    confidence, correct, weight = draw(np.random.default_rng(0), 2000, overconfident_at_the_top)
    fitting = fitting_half(confidence, correct, weight)
    before = compare_band(confidence, correct, weight, 0.05)
    after = compare_band(confidence, correct & fitting, weight, 0.05)
    assert (before.band.high, before.band.raw_ceiling) == (after.band.high, after.band.raw_ceiling)
    assert (before.band.kept_error < 0.1, after.band.kept_error) == (True, 1)


def test_a_winning_band_is_served_by_its_config_lines(tmp_path):
    confidence, correct, weight = draw(np.random.default_rng(0), 4000, overconfident_at_the_top)
    np.savez(tmp_path / "all.npz", confidence=confidence, correct=correct)
    found = answer("report", tmp_path / "all.npz")["band"]
    assert found["winner"] == "band"
    assert found["band"]["raw_ceiling"] == pytest.approx(0.9, abs=0.04)

    held_out = ~fitting_half(confidence, correct, weight)
    np.savez(tmp_path / "held.npz", confidence=confidence[held_out], correct=correct[held_out])
    (tmp_path / "keepgate.yaml").write_text(found["config"])
    served = answer("replay", "-c", tmp_path / "keepgate.yaml", tmp_path / "held.npz")
    assert (served["kept"], served["kept_error"]) == (
        found["band"]["kept"],
        found["band"]["kept_error"],
    )


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(400, 400, 400), (80, 400, 3000)])
def test_calibration_seldom_fails_to_transfer_between_like_slices(sizes):
    def finds(rng):
        slices = {name: draw(rng, n, np.square) for name, n in zip("abc", sizes, strict=True)}
        return transfer_matrix(slices).failures

    assert count(finds) <= MOST_FALSE


def test_calibration_fails_to_transfer_to_a_slice_that_differs():
    rng = np.random.default_rng(0)
    chances = {"a": np.square, "b": np.square, "odd": np.sqrt}
    slices = {name: draw(rng, 3000, chance) for name, chance in chances.items()}
    found = transfer_matrix(slices | {"thin": draw(rng, 30, np.sqrt)})
    assert found.slices == ["a", "b", "odd"]
    pairs = {(failure.fitted_on, failure.tested_on) for failure in found.failures}
    assert pairs == {("a", "odd"), ("b", "odd"), ("odd", "a"), ("odd", "b")}
    assert found.ece[0][2] == pytest.approx(1 / 3, abs=0.04)
    assert found.ece[0][1] < 0.05 < found.ece_raw[1]


def test_the_report_names_the_column_that_explains_a_dip(tmp_path):
    rng = np.random.default_rng(0)
    confidence = rng.random(4000)
    arguments = np.where(in_dip(confidence) & (rng.random(4000) < 0.6), 3, rng.integers(0, 3, 4000))
    np.savez(
        tmp_path / "records.npz",
        confidence=confidence,
        correct=rng.random(4000) < 0.7 + 0.25 * confidence - 0.6 * (arguments == 3),
        arguments=arguments,
        catalog_size=rng.integers(1, 200, 4000),
        query=[f"query {i}" for i in range(4000)],
    )
    found = answer("report", tmp_path / "records.npz")
    assert {c["column"] for c in found["causes"]} == {"arguments", "catalog_size"}
    assert "It follows arguments = 3" in found["verdict"]
    assert "explains the dip" in succeed("report", tmp_path / "records.npz").out


@pytest.mark.parametrize("digits", [0, 2, 9])
def test_the_fixed_order_is_that_of_a_sort_by_all_three_keys(digits):
    rng = np.random.default_rng(0)
    confidence, correct = rng.random(300).round(digits), rng.random(300) < 0.5
    confidence[::50], weight = np.nan, rng.integers(1, 3, 300).astype(float)
    wanted = np.lexsort((weight, correct, confidence))
    assert fixed_order(confidence, correct, weight).tolist() == wanted.tolist()

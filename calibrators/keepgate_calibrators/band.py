"""Tests whether also escalating the most confident answers beats a single threshold."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from keepgate_calibrators.metrics import bin_index, mass_edges
from keepgate_calibrators.scores import Bools, Floats
from keepgate_calibrators.two_sample import SIGNIFICANCE, ErrorSums, fisher_p, fitting_half

MIN_ROWS = 80
_MAX_CUTS = 200
_MIN_KEPT_ROWS = 20
_MIN_KEPT_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class BandRule:
    """A rule that keeps from `high` up to `raw_ceiling`, and its results on held-out rows."""

    high: float
    raw_ceiling: float | None
    kept: float
    kept_error: float
    kept_error_low: float
    kept_error_high: float


@dataclass(frozen=True, slots=True)
class BandComparison:
    target: float
    target_reached: bool
    """The winner met the target on the fitting rows. If not, it was chosen for its low error."""
    held_out_rows: int
    threshold: BandRule
    band: BandRule
    p_value: float
    """For the band making fewer held-out errors than a threshold that keeps as much."""
    winner: Literal["threshold", "band"]


def _short_decimal_between(low: float, high: float) -> float:
    """A short decimal above `low` and, if there is room, under `high`."""
    middles = (round((low + high) / 2, digits) for digits in range(1, 18))
    return next((middle for middle in middles if low < middle < high), high)


def _cuts(confidence: Floats) -> Floats:
    """The possible ends of a band, from 0 to 1. No cut splits a tie."""
    values = np.unique(confidence)
    edges = mass_edges(confidence, np.ones(len(confidence)), _MAX_CUTS)[1:-1]
    above = np.searchsorted(values, np.union1d(edges, np.arange(1, 20) / 20))
    inner = np.unique(above[(above > 0) & (above < len(values))])
    return np.array(
        [0.0, *(_short_decimal_between(float(values[i - 1]), float(values[i])) for i in inner), 1.0]
    )


def _choose(
    confidence: Floats, correct: Bools, weight: Floats, target: float
) -> tuple[tuple[float, float | None], bool, float | None, float]:
    """Returns the best band, whether that band meets the target, the best threshold that meets
    it, and the threshold that keeps as much as the band."""
    cuts = _cuts(confidence)
    index, last = bin_index(confidence, cuts), len(cuts) - 1

    def spans(terms: Floats) -> Floats:
        """[i, j] sums the rows from cut i to cut j."""
        total = np.concatenate([[0.0], np.cumsum(np.bincount(index, terms, last))])
        return np.asarray(total[None, :] - total[:, None], dtype=np.float64)

    share, wrong = spans(weight) / weight.sum(), spans(weight * ~correct) / weight.sum()
    usable = (spans(np.ones(len(weight))) >= _MIN_KEPT_ROWS) & (share >= _MIN_KEPT_SHARE)
    error = np.divide(wrong, share, out=np.ones_like(share), where=usable)
    meets = usable & (error <= target + 1e-12)
    merit = np.where(meets, share, -1) if meets.any() else np.where(share >= 0.5, -error, -2)
    # Searching from the top makes a plain threshold win a tie.
    down, start = np.unravel_index(merit.T[::-1].argmax(), merit.shape)
    end = last - int(down)
    matched = np.abs(share[:last, last] - share[start, end]).argmin()
    threshold = float(cuts[meets[:, last].argmax()]) if meets[:, last].any() else None
    band = float(cuts[start]), None if end == last else float(cuts[end])
    return band, bool(meets.any()), threshold, float(cuts[matched])


def compare_band(
    confidence: Floats, correct: Bools, weight: Floats, target: float
) -> BandComparison | None:
    """Choose both rules on half of the rows and judge them on the rest. None for too few rows.

    Each rule keeps as much as it can within `target`, or half if nothing meets the target. A band
    can always copy a threshold, so it wins only by a significant gain on the held-out rows.
    """
    scored = ~np.isnan(confidence)
    if scored.sum() < MIN_ROWS:
        return None
    fitting = np.zeros(len(confidence), bool)
    fitting[scored] = fitting_half(confidence[scored], correct[scored], weight[scored])
    band, reached, threshold, matched = _choose(
        confidence[fitting], correct[fitting], weight[fitting], target
    )
    held_out = scored & ~fitting
    values, right, w = confidence[held_out], correct[held_out], weight[held_out]
    # An answer without a confidence is traffic that neither rule keeps.
    traffic = w.sum() * weight.sum() / weight[scored].sum()

    def keeps(high: float, ceiling: float | None = None) -> Bools:
        return (values >= high) & (values <= (1 if ceiling is None else ceiling))

    def error_sums(rows: Bools) -> ErrorSums:
        return ErrorSums.of(right[rows], w[rows])

    def evaluate(high: float, ceiling: float | None = None) -> BandRule:
        kept = error_sums(keeps(high, ceiling))
        return BandRule(high, ceiling, float(kept.mass / traffic), kept.error, *kept.interval)

    in_band, in_threshold = keeps(*band), keeps(matched)
    p_value = fisher_p(error_sums(in_threshold & ~in_band), error_sums(in_band & ~in_threshold))
    band_wins = p_value < SIGNIFICANCE
    return BandComparison(
        target=target,
        target_reached=reached if band_wins else threshold is not None,
        held_out_rows=len(values),
        threshold=evaluate(matched if threshold is None else threshold),
        band=evaluate(*band),
        p_value=p_value,
        winner="band" if band_wins else "threshold",
    )

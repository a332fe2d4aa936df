"""Calibration and ranking metrics of a confidence. A figure that is unknown is NaN.

Every function takes the confidence of each answer, whether the answer was right, and optionally
a weight: the inverse of the probability that the row was sampled.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from keepgate_calibrators.episodes import Codes, episode_totals
from keepgate_calibrators.scores import Bools, Floats, check_rows

Binning = Literal["width", "mass"]

MIN_RIGHT_AND_WRONG = 10
"""The right answers, and the wrong ones, that the normal approximations of `auroc_test` need."""
_MIN_PROBABILITY = 1e-15


def width_edges(bins: int) -> Floats:
    """i / bins, each the float nearest to it, so that 0.3 falls in the bin that starts at 0.3."""
    if isinstance(bins, bool) or not isinstance(bins, int | np.integer) or bins < 1:
        raise ValueError(f"bins is {bins!r}; use a whole number from 1 up, such as 15")
    return np.arange(bins + 1) / bins


def mass_edges(confidence: Floats, weight: Floats, bins: int) -> Floats:
    """Edges that give each bin about the same weight. Ties stay together, so bins may be fewer."""
    shares = width_edges(bins)[1:-1]
    if not len(confidence):
        return np.array([0.0, 1.0])
    order = np.arange(len(confidence)) if _ascending(confidence) else np.argsort(confidence)
    reached = np.cumsum(weight[order])
    starts = np.searchsorted(reached, shares * reached[-1] * (1 + 1e-12), side="right")
    inner = np.unique(confidence[order[np.minimum(starts, len(order) - 1)]])
    return np.concatenate([[0.0], inner[inner > confidence[order[0]]], [1.0]])


def bin_index(confidence: ArrayLike, edges: Floats) -> NDArray[np.intp]:
    """Bins close on the left, and the last holds 1.0."""
    return np.searchsorted(edges[1:-1], np.asarray(confidence), side="right")


@dataclass(frozen=True, slots=True)
class Reliability:
    """The sums behind a reliability diagram, one entry for each bin."""

    edges: Floats
    rows: NDArray[np.intp]
    sum_w: Floats
    sum_w2: Floats
    sum_w_confidence: Floats
    sum_w_wrong: Floats
    sum_w2_wrong: Floats
    max_weight: Floats

    @property
    def confidence(self) -> Floats:
        """Mean confidence; NaN in an empty bin."""
        return self._mean(self.sum_w_confidence)

    @property
    def accuracy(self) -> Floats:
        return self._mean(self.sum_w - self.sum_w_wrong)

    @property
    def ece(self) -> float:
        if not self.rows.any():
            return math.nan
        gaps = np.abs(self.sum_w - self.sum_w_wrong - self.sum_w_confidence)
        return float(gaps.sum() / self.sum_w.sum())

    @property
    def mce(self) -> float:
        """Maximum calibration error: the largest gap of any bin."""
        if not self.rows.any():
            return math.nan
        return float(np.nanmax(np.abs(self.accuracy - self.confidence)))

    @property
    def noise_floor(self) -> float:
        """The ECE that perfect calibration would show, on average, with these rows."""
        from keepgate_calibrators.intervals import noise_floor

        return noise_floor(self.sum_w, self.sum_w2, self.sum_w_confidence)

    def accuracy_intervals(self) -> Floats:
        """(bins, 2) 95% bounds on each bin's accuracy; 0 to 1 in an empty bin."""
        from keepgate_calibrators.intervals import weighted_interval

        sums = (self.sum_w, self.sum_w_wrong, self.sum_w2, self.sum_w2_wrong, self.max_weight)
        errors = [weighted_interval(*row) for row in zip(*sums, strict=True)]
        return np.asarray(1 - np.array(errors)[:, ::-1])

    def _mean(self, sums: Floats) -> Floats:
        return np.asarray(sums / np.where(self.rows > 0, self.sum_w, np.nan))


def reliability(
    confidence: ArrayLike,
    correct: ArrayLike,
    bins: int = 15,
    *,
    weight: ArrayLike | None = None,
    binning: Binning = "width",
    episode: Codes | None = None,
) -> Reliability:
    """Sort answers into bins of equal width or of equal mass. Noise is counted by episode."""
    values, right, w = check_rows(confidence, correct, weight)
    if binning not in ("width", "mass"):
        raise ValueError(f"binning is {binning!r}; use 'width' or 'mass'")
    edges = width_edges(bins) if binning == "width" else mass_edges(values, w, bins)
    index, size = bin_index(values, edges), len(edges) - 1
    group, wrong_mass, right_mass = episode_totals(index, episode, right, w)
    max_weight = np.zeros(size)
    np.maximum.at(max_weight, group, wrong_mass + right_mass)

    def total(terms: Floats, bin_of: Codes = index) -> Floats:
        return np.bincount(bin_of, terms, size).astype(np.float64)

    return Reliability(
        edges=edges,
        rows=np.bincount(index, minlength=size),
        sum_w=total(w),
        sum_w2=total(wrong_mass**2 + right_mass**2, group),
        sum_w_confidence=total(w * values),
        sum_w_wrong=total(w * ~right),
        sum_w2_wrong=total(wrong_mass**2, group),
        max_weight=max_weight,
    )


def ece(
    confidence: ArrayLike,
    correct: ArrayLike,
    bins: int = 15,
    *,
    weight: ArrayLike | None = None,
    binning: Binning = "width",
) -> float:
    """Expected calibration error: the mean gap between confidence and accuracy, over bins.

    >>> round(ece([0.92, 1.0, 0.0], [True, False, False], bins=10), 4)
    0.3067
    """
    return reliability(confidence, correct, bins, weight=weight, binning=binning).ece


def nll(confidence: ArrayLike, correct: ArrayLike, *, weight: ArrayLike | None = None) -> float:
    """Log loss of the confidence as a forecast that the answer is right."""
    values, right, w = check_rows(confidence, correct, weight)
    probability = np.where(right, values, 1 - values)
    return _average(-np.log(np.maximum(probability, _MIN_PROBABILITY)), w)


def brier(confidence: ArrayLike, correct: ArrayLike, *, weight: ArrayLike | None = None) -> float:
    """Mean squared gap between the confidence and whether the answer was right."""
    values, right, w = check_rows(confidence, correct, weight)
    return _average((values - right) ** 2, w)


def auroc(confidence: ArrayLike, correct: ArrayLike, *, weight: ArrayLike | None = None) -> float:
    """The probability that a right answer outranks a wrong one; a tie counts half."""
    return score_auroc(*check_rows(confidence, correct, weight))


def score_auroc(score: Floats, positive: Bools, weight: Floats | None = None) -> float:
    """The AUROC of any score, such as a novelty score, for telling positives from the rest."""
    w = np.ones(len(score)) if weight is None else weight
    positives, negatives = _by_value(score, positive, w)
    pairs = positives.sum() * negatives.sum()
    if pairs == 0:
        return math.nan
    return float(negatives @ (np.cumsum(positives) - positives / 2) / pairs)


def aurc(confidence: ArrayLike, correct: ArrayLike, *, weight: ArrayLike | None = None) -> float:
    """Area under the risk-coverage curve: kept error, averaged over each row's own threshold."""
    right, wrong = _by_value(*check_rows(confidence, correct, weight))
    return _average(np.cumsum(wrong) / np.cumsum(right + wrong), right + wrong)


class Ranking(NamedTuple):
    auroc: float
    low: float = math.nan
    high: float = math.nan
    p_value: float = math.nan
    """The probability of so high an AUROC from an uninformative score."""


def auroc_test(score: Floats, correct: Bools, weight: Floats) -> Ranking:
    """The AUROC of independent rows. A missing score ranks last, as no threshold keeps it.

    The 95% interval is DeLong's, on the logit scale; the test is Mann and Whitney's.
    """
    from scipy.special import expit, logit, ndtr, ndtri

    score = np.nan_to_num(score, nan=-np.inf, neginf=-np.inf)
    order = np.argsort(score)
    score, correct, weight = score[order], correct[order], weight[order]
    auroc = score_auroc(score, correct, weight)
    if min(correct.sum(), (~correct).sum()) < MIN_RIGHT_AND_WRONG:
        return Ranking(auroc)
    values = _ranks(score)
    right, wrong = (weight * side / (weight @ side) for side in (correct, ~correct))

    def share_below(mass: Floats) -> Floats:
        at = np.bincount(values, mass)
        return (np.cumsum(at) - at / 2)[values]

    pooled = weight / weight.sum()
    null_variance = pooled @ (share_below(pooled) - 0.5) ** 2 * (right @ right + wrong @ wrong)
    if null_variance < 1e-15:
        return Ranking(0.5, 0.5, 0.5, 1.0)
    p_value = float(ndtr((0.5 - auroc) / math.sqrt(null_variance)))
    if not 1e-9 < auroc < 1 - 1e-9:
        return Ranking(auroc, p_value=p_value)
    influence = right * (share_below(wrong) - auroc) + wrong * (1 - share_below(right) - auroc)
    half_width = ndtri(0.975) * math.sqrt(influence @ influence) / (auroc * (1 - auroc))
    low, high = expit(logit(auroc) + np.array([-half_width, half_width])).tolist()
    return Ranking(auroc, low, high, p_value)


def _by_value(score: Floats, positive: Bools, weight: Floats) -> tuple[Floats, Floats]:
    """The positive and the other weight at each distinct score, highest first."""
    index = _ranks(score)
    return (
        np.bincount(index, weight * positive).astype(np.float64)[::-1],
        np.bincount(index, weight * ~positive).astype(np.float64)[::-1],
    )


def _ranks(score: Floats) -> Codes:
    """Dense ranks, from 0 for the lowest score. A missing score counts as the lowest."""
    if len(score) and _ascending(score):
        return np.concatenate([[0], np.cumsum(score[1:] > score[:-1])])
    return np.unique(np.where(np.isnan(score), -np.inf, score), return_inverse=True)[1]


def _ascending(values: Floats) -> bool:
    """Lets a caller who wants several figures sort once for all of them."""
    return bool((values[1:] >= values[:-1]).all())


def _average(values: Floats, weight: Floats) -> float:
    return float(values @ weight / weight.sum()) if len(values) else math.nan

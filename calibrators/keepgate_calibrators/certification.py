"""Thresholds with a finite-sample guarantee, by Learn-then-Test.

Each candidate threshold is a hypothesis, "the error above it exceeds the target", with an exact
binomial p-value. Candidates are tested in chains from the most confident end. A chain stops at its
first failure, and one that reaches the next chain hands over its share of the allowed risk (the
fallback procedure), so the error curve need not be monotone. Which candidates are tested, and
where chains start, depends on the confidences alone and never on the labels.
"""

import math
import zlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from keepgate_calibrators.checks import Bools, check_fraction, check_rows
from keepgate_calibrators.scores import Floats

Counts = NDArray[np.int64]

MAIN_START = 0.25
"""The share kept where the main chain starts. Higher up, too few rows make tests fail by chance."""
_AMPLE_ERRORS = 15
"""More main chains start higher up, as long as the target allows this many errors there."""
SIDE_RISK = 0.03
"""The share of the risk for the chains above the main ones, and again for those below."""
FINE_FROM = 0.75
"""Past this share kept, error usually climbs steeply, and every distinct value is worth a test."""


@dataclass(frozen=True, slots=True)
class Certificate:
    """What `certify` found."""

    threshold: float | None
    """Keep answers whose confidence is at least this; None if no threshold is shown to be safe."""
    kept: float
    """The share of the tested rows at or above the threshold."""
    kept_error: float | None
    """The error among those rows."""
    rows: int
    """How many rows were tested: fewer than were given, if their weights differ."""


def certify(
    confidence: ArrayLike,
    correct: ArrayLike,
    target: float = 0.05,
    level: float = 0.95,
    *,
    weight: ArrayLike | None = None,
) -> Certificate:
    """The lowest threshold shown to keep error at most `target`, with confidence `level`.

    Rows must be independent draws from the traffic, and must not have been used to fit anything
    that reorders the confidences. `weight` is the inverse of each row's chance of being sampled.

    >>> certify([0.9] * 100 + [0.4] * 100, [True] * 100 + [False] * 100).threshold
    0.9
    """
    check_fraction("target", target)
    check_fraction("level", level)
    values, right, weights = check_rows(confidence, correct, weight)
    drawn = equal_chance_sample(values, weights)
    curve = RiskCurve.of(values[drawn], ~right[drawn])
    safe = np.flatnonzero(curve.certified(target, 1 - level))
    rows = int(drawn.sum())
    if not len(safe):
        return Certificate(None, 0.0, None, rows)
    kept, wrong = int(curve.kept[safe[-1]]), int(curve.wrong[safe[-1]])
    return Certificate(float(curve.thresholds[safe[-1]]), kept / rows, wrong / kept, rows)


@dataclass(frozen=True, slots=True)
class RiskCurve:
    """How many rows, and how many wrong ones, each distinct score keeps; highest score first."""

    thresholds: Floats
    kept: Counts
    wrong: Counts

    @classmethod
    def of(cls, score: Floats, wrong: Bools) -> "RiskCurve":
        negated, index = np.unique(-score, return_inverse=True)
        errors = np.bincount(index[wrong], minlength=len(negated))
        return cls(-negated, np.cumsum(np.bincount(index)), np.cumsum(errors))

    def certified(self, target: float, risk: float, start: float | None = None) -> Bools:
        """The thresholds that meet the target. All hold at once, except with chance `risk`.

        `start` is the share kept at which to stake most of the risk, if other rows have shown one.
        """
        safe = np.zeros(len(self.kept), dtype=bool)
        if not len(safe):
            return safe
        rows = int(self.kept[-1])
        chains = _chains(rows, target, risk, start)
        main = (own for own in chains.values() if own > SIDE_RISK * risk)
        worth_testing = np.searchsorted(self.kept, _sharp_sizes(rows, target, sum(main)))
        fine = np.flatnonzero(self.kept >= FINE_FROM * rows)
        tested = np.union1d(worth_testing, fine[fine >= min(worth_testing, default=0)])
        p = binomial_p(self.wrong[tested], self.kept[tested], target)
        firsts = np.searchsorted(self.kept[tested], list(chains))
        carried = 0.0
        for first, end, own in zip(firsts, [*firsts[1:], len(p)], chains.values(), strict=True):
            passed = np.logical_and.accumulate(p[first:end] <= carried + own)
            safe[tested[first:end]] = passed
            carried = carried + own if passed.all() else 0.0
        return safe


def binomial_p(wrong: ArrayLike, rows: ArrayLike, rate: float) -> Floats:
    """The chance of this few wrong rows, or fewer, if the true rate were `rate`."""
    from scipy.special import bdtr

    return np.asarray(bdtr(np.asarray(wrong), np.asarray(rows), rate), dtype=np.float64)


def rows_without_error(target: float, risk: float) -> int:
    """The fewest rows that can certify the target, which they do only if all are right."""
    return max(1, math.ceil(math.log(risk) / math.log1p(-target)))


def _chains(rows: int, target: float, risk: float, start: float | None) -> dict[int, float]:
    """The number of rows kept at the start of each chain, ascending, and the chain's risk."""
    last = round(rows * (MAIN_START if start is None else start))
    mains = [min(rows, max(last, rows_without_error(target, risk)))]
    while start is None and mains[0] // 2 >= _AMPLE_ERRORS / target:
        mains.insert(0, mains[0] // 2)
    above = [mains[0] // 3**step for step in range(1, 6)]
    below = sorted({min(rows, mains[-1] * 2**step) for step in range(1, 4)} | {rows})
    # A chain with too few rows to pass even without errors would only waste its risk.
    fewest = rows_without_error(target, SIDE_RISK * risk / 2)
    chains: dict[int, float] = {}
    for sizes in (above, below):
        useful = [size for size in sizes if size >= fewest and size not in mains]
        chains |= {size: SIDE_RISK * risk / len(useful) for size in useful}
    chains |= dict.fromkeys(mains, (risk - sum(chains.values())) / len(mains))
    return dict(sorted(chains.items()))


def _sharp_sizes(rows: int, target: float, risk: float) -> Counts:
    """The row counts at which one more error first becomes tolerable.

    A binomial test spends its whole risk only there. Testing the counts in between would give a
    chain more chances to stop and little more to gain.
    """
    from scipy.special import bdtrin

    most = int(rows * target)
    errors = np.arange(min(most, 500) + 1, dtype=np.float64)
    if most > 500:
        # Among so many errors, one more hardly matters.
        errors = np.union1d(errors, np.geomspace(500, most, 1000).round())
    sizes = np.ceil(bdtrin(errors, risk, target))
    return sizes[sizes <= rows].astype(np.int64)


def equal_chance_sample(score: Floats, weight: Floats) -> Bools:
    """Thin rows that had unequal chances of being sampled, so that all had the smallest one.

    What remains is a plain random sample of the traffic, to which exact tests apply.
    """
    if not len(weight) or weight.min() == weight.max():
        return np.ones(len(weight), dtype=bool)
    return np.asarray(repeatable_draws(score, weight) * weight.max() < weight)


def repeatable_draws(score: Floats, salt: Floats) -> Floats:
    """A uniform draw for each row: the same for the same rows, and blind to their labels.

    Rows with distinct scores get the same draws in any order.
    """
    order = np.argsort(score, kind="stable")
    content = np.concatenate([score[order], np.sort(salt)])
    # Rounded, so that a file saved with fewer digits still gets the same draws.
    seed = zlib.crc32(np.nan_to_num(content).astype(np.float32).astype(np.float64).round(3).data)
    draws = np.empty(len(score))
    draws[order] = np.random.default_rng(seed).random(len(score))
    return draws

"""Change detectors that stay valid though they are checked after every observation.

Each observation gives a factor whose mean is at most 1 while nothing is wrong, so a product of
factors is an e-process. The Shiryaev–Roberts statistic starts a new e-process at each observation
and sums their e-values: R ← (R + 1) × factor. R − n is then a supermartingale, and so is any
mixture of such statistics, so reaching `level` takes at least `level` observations on average.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from keepgate_calibrators.scores import Bools, Floats, Index

# The rises in the odds of an error that are looked for, and the mixture weight of each. Most goes
# to a doubling: larger rises show quickly whatever their weight.
_ODDS_RATIOS = np.array([1.35, 1.9, 3.3, 9.0])
ERROR_MIXTURE_WEIGHTS = np.array([0.1, 0.66, 0.14, 0.1])

_LOG_ZERO = -1e3
_MAX_GROUP_LOSS = 0.6
"""The share of an e-value that one group may cost at the largest λ, unless one row costs more."""


def shiryaev_roberts(
    log_e_value: ArrayLike | None, log_factors: Floats, prior_weight: ArrayLike = 1.0
) -> Floats:
    """(n, k) log R after each of n rows of k factors, starting from `log_e_value`, or from R = 0.

    `prior_weight`, at most 1, is the weight of the e-process that starts at each row.
    """
    start = _LOG_ZERO if log_e_value is None else log_e_value
    growth = np.cumsum(log_factors, axis=0)
    log_starts = log_factors - growth + np.log(prior_weight).reshape(-1, 1)
    log_starts[0] = np.logaddexp(log_starts[0], start)
    path: Floats = growth + np.logaddexp.accumulate(log_starts, axis=0)
    return path


def mixture_statistic(log_e_value: Floats, mixture_weights: Floats) -> Floats:
    """The mixture, to compare with the alarm level. The weights must sum to at most 1."""
    mixed: Floats = np.exp(np.minimum(log_e_value, 100)) @ mixture_weights
    return mixed


def strongest_run(log_factors: Floats, earliest_end: int = 0) -> tuple[int, int, int]:
    """The component, start and stop of the run with the largest e-value: the likeliest change.

    Only runs that end at row `earliest_end` or later are considered.
    """
    growth = np.vstack([np.zeros(log_factors.shape[1]), np.cumsum(log_factors, axis=0)])
    gain = growth - np.minimum.accumulate(growth, axis=0)
    gain[: earliest_end + 1] = -1
    stop, component = np.unravel_index(np.argmax(gain), gain.shape)
    start = stop - np.argmin(growth[stop::-1, component])
    return int(component), int(start), int(stop)


def running_sums(values: Floats, group: Index) -> tuple[Floats, Index]:
    """Each row's sum with the earlier rows of its group, and the last of those rows, or -1."""
    order = np.argsort(group, kind="stable")
    opens = np.r_[True, np.diff(group[order]) != 0]
    ordered = values[order]
    totals = np.cumsum(ordered, axis=0)
    sums, previous = np.empty_like(totals), np.empty_like(order)
    sums[order] = totals - (totals - ordered)[opens][np.cumsum(opens) - 1]
    previous[order] = np.where(opens, -1, np.roll(order, 1))
    return sums, previous


def grouped_log_factors(
    excess: Floats, weight: Floats, group: Index, lambdas: Floats, max_loss: float, last: int
) -> tuple[Floats, Floats]:
    """Log factors and prior weights for the `last` rows, if only whole groups are independent.

    A group has one factor, 1 + λ × Σ weight × excess / scale. That is linear in the group's sum,
    so the hypothesis stays one about rows, whichever groups are the long ones. Each row updates its
    group's factor, so groups may be interleaved and need never end. The scale is the size of the
    average row's group, or more if the largest group could otherwise cost too much.
    `excess` is (n, 1) or (n, k), and at least -`max_loss`.
    """
    gains = excess * weight[:, None]
    if group.max() + 1 == len(group) and weight.max() <= 1:
        return np.log1p(gains[-last:] * lambdas), np.ones(last)
    sums, previous = running_sums(np.column_stack([weight, gains]), group)
    group_weight = sums[:, 0]
    typical = np.cumsum(weight * (2 * group_weight - weight)) / np.cumsum(weight)
    largest = np.maximum.accumulate(group_weight)
    min_scale = largest * min(max_loss * lambdas.max() / _MAX_GROUP_LOSS, 1)
    scale = np.maximum(np.maximum(typical, min_scale), 1)
    scaled_sums, before = sums[:, 1:] / scale[:, None], previous[-last:]
    earlier = np.where(before[:, None] < 0, 0, scaled_sums[before])
    log_factors = np.log1p(scaled_sums[-last:] * lambdas) - np.log1p(earlier * lambdas)
    return log_factors, np.minimum(np.maximum(weight, 1) / scale, 1)[-last:]


def error_lambdas(limit: float, odds_ratios: Floats = _ODDS_RATIOS) -> Floats:
    """Each λ for which 1 + λ × (wrong − limit) is the likelihood ratio of that odds ratio."""
    lambdas: Floats = (odds_ratios - 1) / (1 + limit * (odds_ratios - 1))
    return lambdas


@lru_cache(maxsize=64)
def labels_to_detect(limit: float, error: float, level: float) -> int | None:
    """The median labels until the alarm once the error is `error`, from a seeded simulation.

    None if `error` is not above `limit`, or so little above it that detection is mostly chance.
    """
    if error <= limit:
        return None
    # Rare errors arrive as a Poisson process, so only their expected number matters.
    scale = min(1.0, max(limit / 0.02, error / 0.1))
    limit, error, level = limit / scale, error / scale, level * scale
    rng = np.random.default_rng(0)
    factors = 1 + np.outer([-limit, 1 - limit], error_lambdas(limit))
    runs = 1000
    statistic = np.zeros((runs, len(ERROR_MIXTURE_WEIGHTS)))
    for labels in range(1, 20_001):
        statistic = (statistic + 1) * factors[(rng.random(len(statistic)) < error).astype(int)]
        statistic = statistic[statistic @ ERROR_MIXTURE_WEIGHTS < level]
        if len(statistic) <= runs / 2:
            return math.ceil(labels / scale)
    return None


@dataclass(frozen=True, slots=True)
class Change:
    index: int
    """The first row after the change."""
    log_ratio: float


def likeliest_change(
    wrong: Bools,
    expected: Floats,
    weight: Floats,
    group: Index,
    joint_weight: Floats | None = None,
) -> Change:
    """The change point, by generalised likelihood ratio against each group's `expected` errors.

    `joint_weight` is a row's weight plus that of the rows that it depends on.
    """
    squares = weight * (weight if joint_weight is None else joint_weight)
    count = len(wrong)
    near_end = np.geomspace(1, max(count / 2, 1), 40).astype(int)
    splits = np.unique(np.r_[near_end, count - near_end, np.linspace(0, count, 40).astype(int)])
    splits = splits[(splits > 0) & (splits < count)]
    if not len(splits):
        return Change(0, 0.0)
    groups = int(group.max()) + 1
    cell = np.searchsorted(splits, np.arange(count), side="right") * groups + group
    sums = np.array(
        [
            np.bincount(cell, values, (len(splits) + 1) * groups).reshape(-1, groups).cumsum(axis=0)
            for values in (weight, weight * wrong, squares, weight * expected)
        ]
    )
    sides = np.stack([sums[:, :-1], sums[:, -1:] - sums[:, :-1]], axis=1)
    tiny = 1e-12
    size = sides[0] ** 2 / (sides[2] + tiny)
    rate, usual = np.clip(sides[[1, 3]] / (sides[0] + tiny), tiny, 1 - tiny)
    divergence = rate * np.log(rate / usual) + (1 - rate) * np.log((1 - rate) / (1 - usual))
    log_ratio = (size * divergence).sum(axis=(0, 2))
    best = int(np.argmax(log_ratio))
    return Change(int(splits[best]), float(log_ratio[best]))

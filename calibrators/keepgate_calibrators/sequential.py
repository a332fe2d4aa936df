"""Change detectors that stay valid though they are checked after every observation.

A bet is a factor whose mean is at most 1 while nothing is wrong. The Shiryaev–Roberts statistic
starts a fresh unit of money at each observation and multiplies all of it by the bet:
R ← (R + 1) × bet. R − n is then a supermartingale, and so is any weighted mean of such statistics,
so reaching `level` takes at least `level` observations on average.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from keepgate_calibrators.scores import Floats

# The rises in the odds of an error that are bet on, and each one's share of the money. Most goes
# on a doubling: larger rises show quickly whatever their share.
_ODDS_RATIOS = np.array([1.35, 1.9, 3.3, 9.0])
ERROR_SHARES = np.array([0.1, 0.66, 0.14, 0.1])

_NO_MONEY = -1e3
_MOST_LOST = 0.6
"""The share of its money that the boldest bet may lose on a group, unless one row can lose more."""


def advance(log_money: ArrayLike | None, log_bets: Floats, fresh: ArrayLike = 1.0) -> Floats:
    """(n, k) log R after each of n rows of k bets. None starts with nothing.

    `fresh`, at most 1, is the money put in before each row.
    """
    start = np.broadcast_to(_NO_MONEY if log_money is None else log_money, log_bets.shape[1:])
    growth = np.cumsum(log_bets, axis=0)
    deposits = log_bets - growth + np.log(fresh).reshape(-1, 1)
    deposits[0] = np.logaddexp(deposits[0], start)
    path: Floats = growth + np.logaddexp.accumulate(deposits, axis=0)
    return path


def mix(log_money: Floats, shares: Floats) -> Floats:
    """The statistic to compare with the level. `shares` must sum to at most 1."""
    mixed: Floats = np.exp(np.minimum(log_money, 100)) @ shares
    return mixed


def best_run(log_bets: Floats, reaching: int = 0) -> tuple[int, int, int]:
    """The bet and the rows, start to stop, that won the most: where a change most likely began.

    Only runs that end at row `reaching` or later are considered.
    """
    growth = np.vstack([np.zeros(log_bets.shape[1]), np.cumsum(log_bets, axis=0)])
    gain = growth - np.minimum.accumulate(growth, axis=0)
    gain[: reaching + 1] = -1
    stop, bet = np.unravel_index(np.argmax(gain), gain.shape)
    start = stop - np.argmin(growth[stop::-1, bet])
    return int(bet), int(start), int(stop)


def running_sums(values: Floats, group: NDArray[np.intp]) -> tuple[Floats, NDArray[np.intp]]:
    """Each row's sum with the earlier rows of its group, and the last of those rows, or -1."""
    order = np.argsort(group, kind="stable")
    opens = np.r_[True, np.diff(group[order]) != 0]
    ordered = values[order]
    totals = np.cumsum(ordered, axis=0)
    sums, previous = np.empty_like(totals), np.empty_like(order)
    sums[order] = totals - (totals - ordered)[opens][np.cumsum(opens) - 1]
    previous[order] = np.where(opens, -1, np.roll(order, 1))
    return sums, previous


def grouped_bets(
    excess: Floats, stake: Floats, group: NDArray[np.intp], sizes: Floats, worst: float, last: int
) -> tuple[Floats, Floats]:
    """Log bets and fresh money for the `last` rows, where only whole groups are independent.

    A group is one bet, 1 + size × Σ stake × excess / scale. That is linear in the group's sum, so
    the hypothesis stays one about rows, whichever groups are the long ones. Each row brings its
    group's bet up to date, so groups may be interleaved and need never end. The scale is the size
    of the average row's group, or more if the largest group could otherwise lose too much.
    `excess` is (n, 1) or (n, k), and at least -`worst`.
    """
    gains = excess * stake[:, None]
    if group.max() + 1 == len(group) and stake.max() <= 1:
        return np.log1p(gains[-last:] * sizes), np.ones(last)
    sums, previous = running_sums(np.column_stack([stake, gains]), group)
    so_far = sums[:, 0]
    typical = np.cumsum(stake * (2 * so_far - stake)) / np.cumsum(stake)
    least = np.maximum.accumulate(so_far) * min(worst * sizes.max() / _MOST_LOST, 1)
    scale = np.maximum(np.maximum(typical, least), 1)
    standing, before = sums[:, 1:] / scale[:, None], previous[-last:]
    earlier = np.where(before[:, None] < 0, 0, standing[before])
    log_bets = np.log1p(standing[-last:] * sizes) - np.log1p(earlier * sizes)
    return log_bets, np.minimum(np.maximum(stake, 1) / scale, 1)[-last:]


def error_bet_sizes(limit: float, odds_ratios: Floats = _ODDS_RATIOS) -> Floats:
    sizes: Floats = (odds_ratios - 1) / (1 + limit * (odds_ratios - 1))
    return sizes


def error_bets(wrong: NDArray[np.bool_], limit: float, stake: ArrayLike = 1.0) -> Floats:
    """(n, k) log bets against "the error is at most `limit`", to mix by ERROR_SHARES.

    `stake`, within (0, 1], is proportional to each label's sampling weight. At 1 the bets are
    likelihood ratios.
    """
    sizes = error_bet_sizes(limit)
    log_bets: Floats = np.log1p(np.outer(np.multiply(stake, wrong - limit), sizes))
    return log_bets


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
    bets = np.exp(error_bets(np.array([False, True]), limit))
    runs = 1000
    money = np.zeros((runs, len(ERROR_SHARES)))
    for labels in range(1, 20_001):
        money = (money + 1) * bets[(rng.random(len(money)) < error).astype(int)]
        money = money[money @ ERROR_SHARES < level]
        if len(money) <= runs / 2:
            return math.ceil(labels / scale)
    return None


@dataclass(frozen=True, slots=True)
class Change:
    index: int
    """The first row after the change."""
    log_ratio: float


def likeliest_change(
    wrong: NDArray[np.bool_],
    expected: Floats,
    weight: Floats,
    group: NDArray[np.intp],
    joint_weight: Floats | None = None,
) -> Change:
    """The split whose two sides stray furthest, in each group, from their `expected` errors.

    `joint_weight` is a row's weight together with that of the rows that it is not independent of.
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

"""One false-alarm budget, and one supply of labels, shared by many change detectors.

A detector that is given money m reaches `LEVEL` with a chance of at most m / LEVEL while nothing
is wrong with its own stream. So detectors that together get one unit a year raise a false alarm
about once in `LEVEL` years, however many they are.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from keepgate_calibrators.scores import Floats

YEARS_BETWEEN_FALSE_ALARMS = 20
LEVEL = 1.1 * YEARS_BETWEEN_FALSE_ALARMS
"""With a margin, since a year in which the pace of labels rises spends a little over 1."""
ODDS_RATIOS = np.array([1.2, 1.5, 2.1, 4.0, 9.0])
DEVICE_SHARES = np.array([0.02, 0.13, 0.55, 0.2, 0.1])
TAG_SHARES = np.array([0.15, 0.2, 0.5, 0.1, 0.05])
WHOLE_SHARES = np.array([0.65, 0.15, 0.1, 0.05, 0.05])
"""Many devices together have the labels to show a small rise."""
MOST_MOVED = 0.5
"""Of the labels. The rest stay where they are, or drift would hide where nobody looks."""

_YEAR, _WEEK = 365 * 86400.0, 7 * 86400.0


def faded(count: float, seconds: float) -> float:
    """A count of about the last week's labels, this much later."""
    return count * math.exp(-max(seconds, 0) / _WEEK)


def deposit(recent: float, labels: int, least_labels: float) -> float:
    """The money for each of these labels, after a `faded` count of `recent` ones.

    Over any period it adds up to at most its length in years, plus a week for each e-fold rise in
    the pace. False alarms are also at least `least_labels` apart.
    """
    week = _WEEK / _YEAR
    return week * math.log1p(labels / (recent + week * least_labels / LEVEL)) / labels


def relative_stakes(chance: Floats, new: int, memory: int) -> Floats:
    """The last `new` labels' weights, each over the largest among the `memory` up to it.

    A change of rate that applies to the whole stream then soon costs no evidence.
    """
    chance = chance[-(new + memory - 1) :]
    if chance.min() == chance.max():
        return np.ones(new)
    padded = np.concatenate([np.full(new + memory - 1 - len(chance), np.inf), chance])
    stakes: Floats = sliding_window_view(padded, memory).min(axis=1) / chance[-new:]
    return stakes


def label_factors(usual: Floats, room: Floats, pull: Floats) -> Floats:
    """What to multiply each device's rate by, so that the expected labels stay the same in all.

    `usual` is its labels at its own rate, above 0, and `room` its largest factor. `pull`, which
    sums to at most 1, is its part of the labels that can move.
    """
    extra = np.minimum(MOST_MOVED * usual.sum() * pull, usual * (room - 1))
    factors: Floats = 1 - extra.sum() / usual.sum() + extra / usual
    return factors

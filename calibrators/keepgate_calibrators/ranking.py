"""Whether a score ranks right answers above wrong ones, beyond what luck would give."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr, ndtri

from keepgate_calibrators.checks import Bools
from keepgate_calibrators.metrics import ranks, separation
from keepgate_calibrators.scores import Floats

FEWEST_OF_EACH = 10
"""Right answers, and wrong ones. With fewer, the normal approximations below do not hold."""


class Ranking(NamedTuple):
    auroc: float
    low: float = math.nan
    high: float = math.nan
    p_value: float = math.nan
    """The chance of so high an AUROC from a score that knows nothing."""


def rank_skill(score: Floats, correct: Bools, weight: Floats) -> Ranking:
    """For independent rows. A missing score ranks last, as no threshold keeps it.

    The 95% interval is DeLong's, on the logit scale; the test is Mann and Whitney's.
    """
    score = np.nan_to_num(score, nan=-np.inf, neginf=-np.inf)
    order = np.argsort(score)
    score, correct, weight = score[order], correct[order], weight[order]
    auroc = separation(score, correct, weight)
    if min(correct.sum(), (~correct).sum()) < FEWEST_OF_EACH:
        return Ranking(auroc)
    values = ranks(score)
    right, wrong = (weight * side / (weight @ side) for side in (correct, ~correct))

    def share_below(mass: Floats) -> Floats:
        at = np.bincount(values, mass)
        return (np.cumsum(at) - at / 2)[values]

    pooled = weight / weight.sum()
    by_luck = pooled @ (share_below(pooled) - 0.5) ** 2 * (right @ right + wrong @ wrong)
    if by_luck < 1e-15:
        return Ranking(0.5, 0.5, 0.5, 1.0)
    p_value = float(ndtr((0.5 - auroc) / math.sqrt(by_luck)))
    if not 1e-9 < auroc < 1 - 1e-9:
        return Ranking(auroc, p_value=p_value)
    pulls = right * (share_below(wrong) - auroc) + wrong * (1 - share_below(right) - auroc)
    reach = ndtri(0.975) * math.sqrt(pulls @ pulls) / (auroc * (1 - auroc))
    low, high = expit(logit(auroc) + np.array([-reach, reach])).tolist()
    return Ranking(auroc, low, high, p_value)

"""From sums over a biased sample of labels to figures about all traffic.

Each outcome is a stratum. Within one, a label weighs the inverse of its chance of being drawn;
those weights are then scaled to add up to the outcome's known number of decisions, which
corrects for the labels that never came back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from keepgate.monitor.tallies import Floats, Level, Sum
from keepgate.monitor.ties import Ties, tied_rate
from keepgate_calibrators.intervals import weighted_interval

MIN_COVERAGE = 0.9
"""Figures about all traffic are unknown unless this share of it is in outcomes with labels."""
STRICT_COVERAGE = 0.99
"""The same for figures about a part, where the unlabelled rest is likely to be the worst of it."""

_WEIGHT_EXPONENTS = np.array([0, 1, 2, 1, 1, 2, 1, 2])
"""How often the weight is a factor in each column of `Sum`. Scaling every weight by s leaves a
count alone, scales a sum of weights by s, and a sum of squared weights by s squared."""


class Rate(NamedTuple):
    """A share with its 95% interval; all None if unknown."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, slots=True)
class Stratum:
    decisions: float
    sums: Floats
    """The columns of `Sum`, over this stratum's labels."""
    heaviest: float
    """The weight that an error, or a wrong episode, which was not drawn might have had."""
    unjudged: float
    """The weight of feedback that left the edge's answer unjudged. It is no random part, so the
    labels cannot speak for it."""
    inflation: Floats
    """What episodes do to each column of `Sum`, for the parts that have no sums by episode."""
    ties: Ties | None = None

    @property
    def labels(self) -> int:
        return round(float(self.sums[Sum.COUNT]))

    @property
    def scale(self) -> float:
        return self.decisions / (float(self.sums[Sum.W]) + self.unjudged) if self.labels else 0.0

    @property
    def unlabelled(self) -> float:
        """The decisions that no label stands for."""
        return self.unjudged * self.scale if self.labels else self.decisions

    def scaled(self, sums: Floats) -> Floats:
        """Sums over some of this stratum's labels, as sums over the decisions they stand for."""
        # Corrections add and subtract, which leaves dust where no label is left.
        present = sums[..., :1] > 0.5
        result: Floats = sums * present * self.inflation * self.scale**_WEIGHT_EXPONENTS
        return result


def unjudged_weight(block: Floats) -> float:
    """From rows of a count and a weight, ignoring the dust that corrections leave."""
    count, weight = block.sum(axis=0).tolist()
    return float(weight) if count > 0.5 else 0.0


def tidy(value: float) -> float:
    """Without the last digits, which depend on the order in which the sums were taken."""
    return round(float(value), 12) + 0.0


def wrong_columns(level: Level) -> tuple[Sum, Sum]:
    return (Sum.W_WRONG, Sum.W2_WRONG) if level == "call" else (Sum.W_WRONG_TOOL, Sum.W2_WRONG_TOOL)


def unlabelled(strata: Sequence[Stratum]) -> float:
    return sum(stratum.unlabelled for stratum in strata)


def coverage(strata: Sequence[Stratum]) -> float:
    total = sum(stratum.decisions for stratum in strata)
    return (total - unlabelled(strata)) / total if total else 0.0


def heaviest(strata: Sequence[Stratum]) -> float:
    return max((stratum.heaviest * stratum.scale for stratum in strata), default=0.0)


def error_rate(strata: Sequence[Stratum], level: Level, needed: float = STRICT_COVERAGE) -> Rate:
    labelled = [stratum.scaled(stratum.sums) for stratum in strata if stratum.labels]
    if not labelled or coverage(strata) < needed:
        return Rate()
    parts = [(each.scale, each.ties) for each in strata if each.labels and each.ties is not None]
    sums = sum(labelled[1:], labelled[0])
    return bounded_rate(sums, level, heaviest(strata), unlabelled(strata), parts)


def bounded_rate(
    sums: Floats,
    level: Level,
    heaviest: float,
    unlabelled: float = 0.0,
    parts: Sequence[tuple[float, Ties]] = (),
) -> Rate:
    """The interval allows for the `unlabelled` decisions to be all right, or all wrong."""
    values = sums.tolist()
    mass, squares = values[Sum.W], values[Sum.W2]
    wrong, wrong_squares = (values[column] for column in wrong_columns(level))
    if any(ties for _, ties in parts):
        value, low, high = tied_rate(parts, level, heaviest)
    else:
        value = min(max(wrong / mass, 0.0), 1.0)
        low, high = weighted_interval(mass, wrong, squares, wrong_squares, heaviest)
    known = mass / (mass + unlabelled)
    return Rate(tidy(value), tidy(low * known), tidy(high * known + 1 - known))

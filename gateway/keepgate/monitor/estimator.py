"""From sums over a biased sample of labels to figures about all traffic.

Each outcome is a stratum. Within one, a label weighs the inverse of its probability of being
drawn. The weights are then scaled to add up to the outcome's known number of decisions, which
corrects for the labels that never came back.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from keepgate.monitor.totals import Level, SumColumn
from keepgate_calibrators.control_variates import controlled_rate
from keepgate_calibrators.intervals import (
    group_products,
    largest_group,
    merge_groups,
    weighted_interval,
)
from keepgate_calibrators.scores import Floats

MIN_COVERAGE = 0.9
"""Figures about all traffic are unknown unless this share of it is in outcomes with labels."""
STRICT_COVERAGE = 0.99
"""The same for figures about a part, where the unlabelled rest is likely to be the worst of it."""

_WEIGHT_EXPONENTS = np.array([0, 1, 2, 1, 1, 2, 1, 2])
"""How often the weight is a factor in each `SumColumn`. Scaling every weight by s leaves a
count alone, scales a sum of weights by s, and a sum of squared weights by s squared."""
DEPENDENCE_COLUMNS = 9
_SQUARES = [SumColumn.W2, SumColumn.W2_WRONG, SumColumn.W2_WRONG_TOOL]


@dataclass(frozen=True)
class LabelDependence:
    """What episodes and paired audits add to a table of labels, T: up to three more tables.

    Their nine columns are a label's weight, that weight if the answer is wrong at each of the two
    levels, and the six for the cloud that `controlled_rate` takes.

        T/groups   those columns summed for each episode
        T/own      the squares of the first three and the sum of the first, over rows in episodes
        T/control  the sums of all nine, then their products over the rows in no episode
    """

    sums: Floats
    """The columns of `SumColumn`, over the labels."""
    groups: Floats | None = None
    own: Floats | None = None
    control: Floats | None = None

    def __bool__(self) -> bool:
        return self.groups is not None or self.control is not None

    @property
    def in_episodes(self) -> float:
        return 0.0 if self.own is None else float(self.own[0, 3])

    @property
    def lone_squares(self) -> Floats:
        squares = self.sums[_SQUARES]
        return squares if self.own is None else np.maximum(squares - self.own[0, :3], 0)

    @cached_property
    def heaviest(self) -> float:
        return 0.0 if self.groups is None else largest_group(self.groups, self.in_episodes)

    @cached_property
    def inflation(self) -> Floats:
        """How much episodes add to each `SumColumn`, if each is wholly right or wrong."""
        factors = np.ones(len(SumColumn))
        if self.groups is not None:
            grouped = self.lone_squares + group_products(self.groups).diagonal()[:3]
            ratios = grouped / np.maximum(self.sums[_SQUARES], 0.5)
            factors[_SQUARES] = np.maximum(ratios, max(ratios[0], 1))
        return factors


def _dependent_rate(
    parts: Sequence[tuple[float, LabelDependence]], level: Level, heaviest: float
) -> tuple[float, float, float]:
    """The error rate and its interval over several outcomes, each with the scale of its weights."""
    totals, together, blocks = (
        np.zeros(DEPENDENCE_COLUMNS),
        np.zeros((DEPENDENCE_COLUMNS, DEPENDENCE_COLUMNS)),
        [],
    )
    for scale, dependence in parts:
        scales = np.array([scale] * 3 + [1] * (DEPENDENCE_COLUMNS - 3))
        sums, lone = (
            np.zeros(DEPENDENCE_COLUMNS),
            np.zeros((DEPENDENCE_COLUMNS, DEPENDENCE_COLUMNS)),
        )
        if dependence.control is not None:
            sums, lone = dependence.control[0].copy(), dependence.control[1:].copy()
        sums[:3] = dependence.sums[[SumColumn.W, SumColumn.W_WRONG, SumColumn.W_WRONG_TOOL]]
        every, call, tool = dependence.lone_squares
        lone[:3, :3] = [[every, call, tool], [call, call, tool], [tool, tool, tool]]
        totals += sums * scales
        together += lone * np.outer(scales, scales)
        if dependence.groups is not None:
            blocks.append(dependence.groups * [1, *scales])
    if blocks:
        # An episode may have several outcomes.
        groups = merge_groups(*blocks)
        together += group_products(groups)
        mass = sum(scale * dependence.in_episodes for scale, dependence in parts)
        heaviest = max(heaviest, largest_group(groups, mass))
    used = [0, 1 if level == "call" else 2, *range(3, DEPENDENCE_COLUMNS)]
    return controlled_rate(totals[used], together[np.ix_(used, used)], heaviest)


class Rate(NamedTuple):
    """A share with its 95% interval; all None if unknown."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, slots=True)
class Stratum:
    decisions: float
    sums: Floats
    """The columns of `SumColumn`, over this stratum's labels."""
    heaviest: float
    """The largest weight that an undrawn error, or an undrawn wrong episode, might have had."""
    unjudged: float
    """The weight of feedback that left the edge's answer unjudged. It is not a random sample,
    so the labels say nothing about it."""
    inflation: Floats
    """The factor by which episodes raise each `SumColumn`, for tables with no sums by episode."""
    dependence: LabelDependence | None = None

    @property
    def labels(self) -> int:
        return round(float(self.sums[SumColumn.COUNT]))

    @property
    def scale(self) -> float:
        return (
            self.decisions / (float(self.sums[SumColumn.W]) + self.unjudged) if self.labels else 0.0
        )

    @property
    def unlabelled(self) -> float:
        """The decisions that no label stands for."""
        return self.unjudged * self.scale if self.labels else self.decisions

    def scaled(self, sums: Floats) -> Floats:
        """Sums over some of this stratum's labels, as sums over the decisions they stand for."""
        # Corrections add and subtract, which leaves rounding error where no label is left.
        present = sums[..., :1] > 0.5
        result: Floats = sums * present * self.inflation * self.scale**_WEIGHT_EXPONENTS
        return result


def unjudged_weight(block: Floats) -> float:
    """From rows of a count and a weight, ignoring the rounding error that corrections leave."""
    count, weight = block.sum(axis=0).tolist()
    return float(weight) if count > 0.5 else 0.0


def round_figure(value: float) -> float:
    """Without the last digits, which depend on the order in which the sums were taken."""
    return round(float(value), 12) + 0.0


def wrong_columns(level: Level) -> tuple[SumColumn, SumColumn]:
    return (
        (SumColumn.W_WRONG, SumColumn.W2_WRONG)
        if level == "call"
        else (SumColumn.W_WRONG_TOOL, SumColumn.W2_WRONG_TOOL)
    )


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
    parts = [
        (each.scale, each.dependence)
        for each in strata
        if each.labels and each.dependence is not None
    ]
    sums = sum(labelled[1:], labelled[0])
    return bounded_rate(sums, level, heaviest(strata), unlabelled(strata), parts)


def bounded_rate(
    sums: Floats,
    level: Level,
    heaviest: float,
    unlabelled: float = 0.0,
    parts: Sequence[tuple[float, LabelDependence]] = (),
) -> Rate:
    """The interval allows for the `unlabelled` decisions to be all right, or all wrong."""
    values = sums.tolist()
    mass, squares = values[SumColumn.W], values[SumColumn.W2]
    wrong, wrong_squares = (values[column] for column in wrong_columns(level))
    if any(dependence for _, dependence in parts):
        value, low, high = _dependent_rate(parts, level, heaviest)
    else:
        value = min(max(wrong / mass, 0.0), 1.0)
        low, high = weighted_interval(mass, wrong, squares, wrong_squares, heaviest)
    known = mass / (mass + unlabelled)
    return Rate(
        round_figure(value), round_figure(low * known), round_figure(high * known + 1 - known)
    )

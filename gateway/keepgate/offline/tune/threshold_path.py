"""The ordered candidate thresholds that tune tests, from keeping nothing to keeping everything.

With miss goals, some predicted classes get a higher threshold. The pilot rows choose how much
higher, in log odds. The certifying rows only decide how far along the path it is safe to go.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from keepgate.core.policy import NEVER, Evidence, Policy, Reason, decide
from keepgate.data.records import Records
from keepgate.offline.tune.goal import Goal
from keepgate_calibrators import Examples, Scores
from keepgate_calibrators.certification import MAIN_START
from keepgate_calibrators.episodes import Codes, SamplingDesign
from keepgate_calibrators.numerics import LOG_EPSILON, log_odds, sigmoid
from keepgate_calibrators.parametric import Beta
from keepgate_calibrators.scores import Bools, Floats

_MISS_AIM = 0.6
_ERROR_AIM = 0.8
"""Certified thresholds land at about these shares of their goals."""
_MIN_ROWS_TO_ESTIMATE = 500
"""With fewer pilot rows, a fixed start for the tests does better than an estimated one."""
_NEAREST_SHARE = 0.1
_ROUNDING_ROOM = 0.05
"""Rounding may move a threshold by this fraction of the span of the nearest kept rows."""
_FLOAT_NOISE = 1e-13


@dataclass(frozen=True)
class CalibratedRows:
    """Answers with their calibrated confidence, and what the thresholds could do with each."""

    records: Records
    evidence: Evidence
    wrong: Bools
    keepable: Bools
    """Kept if `high` is low enough."""
    servable: Bools
    """Served in an outage if `low` is low enough."""
    cases: dict[str, Bools]
    """For each class with a miss goal: the rows that truly are of it."""
    misses: dict[str, Bools]
    """Of those cases, the rows whose answer omits the class, or finds too few of its objects.

    A wrong answer with no label may hide any class that it does not name. It is a miss of each and
    a case of none, which is the worst that it could be wherever the thresholds fall.
    """
    design: SamplingDesign | None

    @classmethod
    def of(
        cls,
        records: Records,
        evidence: Evidence,
        vetoes: Policy,
        miss_classes: Collection[str],
        design: SamplingDesign | None,
    ) -> "CalibratedRows":
        reasons = decide(vetoes.model_copy(update={"low": 0.0, "high": 0.0}), evidence)
        cases, misses = {}, {}
        true, found = (records.true_names(), records.found_names()) if miss_classes else ([], [])
        unknown = np.array([names is None for names in true], dtype=bool)
        for name in miss_classes:
            cases[name] = np.array([name in (names or ()) for names in true], dtype=bool)
            not_found = np.array([name not in names for names in found], dtype=bool)
            misses[name] = (cases[name] | unknown) & not_found
        keepable, servable = reasons == Reason.CONFIDENT, reasons <= Reason.UNCERTAIN
        return cls(records, evidence, ~records.correct, keepable, servable, cases, misses, design)

    def __len__(self) -> int:
        return len(self.wrong)

    @property
    def confidence(self) -> Floats:
        return self.evidence.confidence

    @property
    def weight(self) -> Floats:
        return np.ones(len(self)) if self.design is None else self.design.weight

    def design_of(self, rows: Bools | Codes) -> SamplingDesign | None:
        return None if self.design is None else self.design.take(rows)

    @cached_property
    def names(self) -> list[tuple[str, ...]]:
        """The class or tools that each answer names."""
        return self.records.answer_names()


@dataclass(frozen=True, slots=True)
class ThresholdPath:
    offsets: dict[str, float] = field(default_factory=dict)
    """For each class, the extra log odds that an answer needs if it names that class."""

    def position(self, rows: CalibratedRows) -> Floats:
        """Each row is kept from this point of the path downwards."""
        if not self.offsets:
            return rows.confidence
        extra = [max((self.offsets.get(n, 0.0) for n in row), default=0) for row in rows.names]
        return log_odds(rows.confidence) - np.array(extra, dtype=np.float64)

    def position_of(self, high: float) -> float:
        """The point of the path at which `high` has this value."""
        return float(log_odds(np.array(high))) if self.offsets else high

    def thresholds(self, position: float, rows: CalibratedRows) -> tuple[float, dict[str, float]]:
        """`high` and `high_by_class` at a point of the path."""
        if not self.offsets:
            return round_threshold(position, rows.confidence), {}

        def threshold_at(offset: float) -> float:
            # Just under the point, so that rounding cannot drop the row that lies on it.
            probability = float(sigmoid(np.array(position + offset - 1e-9)))
            threshold = probability * (1 + 2 * LOG_EPSILON) - LOG_EPSILON
            return NEVER if threshold > 1 else round_threshold(max(threshold, 0.0), rows.confidence)

        high = threshold_at(0.0)
        by_offset = {offset: threshold_at(offset) for offset in set(self.offsets.values())}
        return high, {
            name: by_offset[h] for name, h in sorted(self.offsets.items()) if by_offset[h] > high
        }


def round_threshold(threshold: float, confidence: Floats) -> float:
    """The threshold rounded down to few digits, but not so far that it keeps another row.

    Nor is it moved far against the spacing of the nearest rows. Where a calibrator is almost flat,
    the fourth digit can span every raw confidence, and no row need lie below to stop it.
    """
    above = confidence[confidence > threshold]
    nearest = np.abs((above if len(above) else confidence[confidence < threshold]) - threshold)
    reach = float(np.quantile(nearest, _NEAREST_SHARE)) if len(nearest) else 0.0
    lowest = threshold - max(_ROUNDING_ROOM * reach, _FLOAT_NOISE)
    below = confidence[confidence < threshold].max(initial=lowest)
    for digits in range(4, 16):
        for short in (round(threshold, digits), math.floor(threshold * 10**digits) / 10**digits):
            if below < short <= threshold:
                return short
    return threshold


def plan_path(
    pilot: CalibratedRows, weight: Floats, goal: Goal, predicted: set[str]
) -> ThresholdPath:
    """Guess on the pilot rows where each class's threshold will land."""
    if not goal.max_miss:
        return ThresholdPath()
    confidence, names = pilot.confidence, pilot.names
    thresholds: dict[str, float] = {}
    base = 0.0
    for name, limit in goal.max_miss.items():
        threshold = _miss_threshold(pilot, weight, name, limit)
        hiding = [names[row] for row in np.flatnonzero(pilot.misses[name] & pilot.keepable)]
        # Only a class with many cases shows which predictions never hide it.
        many_cases = pilot.cases[name].sum() >= 3 / limit
        for prediction in set().union(*hiding) if many_cases else predicted - {name}:
            thresholds[prediction] = max(thresholds.get(prediction, 0.0), threshold)
        if () in hiding:
            # "No tool" names no class, so only the base threshold can hold it back.
            base = max(base, threshold)
    own_threshold = np.array(
        [max((thresholds.get(n, 0.0) for n in row), default=0.0) for row in names]
    )
    passing = pilot.keepable & (confidence >= own_threshold)
    base = max(
        base,
        _error_threshold(pilot, weight, passing, goal.target),
        _error_threshold(pilot, weight, pilot.servable, goal.outage_target),
    )
    extra = log_odds(np.array(list(thresholds.values()))) - log_odds(np.array([base]))
    return ThresholdPath(
        {name: more for name, more in zip(thresholds, extra.tolist(), strict=True) if more > 0}
    )


def _miss_threshold(pilot: CalibratedRows, weight: Floats, name: str, limit: float) -> float:
    missed = np.flatnonzero(pilot.misses[name] & pilot.keepable)
    missed = missed[np.argsort(-pilot.confidence[missed])]
    too_many = np.cumsum(weight[missed]) > _MISS_AIM * limit * weight[pilot.cases[name]].sum()
    if not too_many.any():
        return 0.0
    return min(float(np.nextafter(pilot.confidence[missed[too_many.argmax()]], 2)), 1.0)


def _error_threshold(pilot: CalibratedRows, weight: Floats, passing: Bools, target: float) -> float:
    order = np.flatnonzero(passing)
    order = order[np.argsort(-pilot.confidence[order])]
    error = np.cumsum((weight * pilot.wrong)[order]) / np.cumsum(weight[order])
    within = np.flatnonzero(error <= _ERROR_AIM * target)
    return float(pilot.confidence[order[within[-1]]]) if len(within) else 1.0


@dataclass(frozen=True, slots=True)
class PilotEstimate:
    """The error that the pilot rows lead one to expect, for each share kept."""

    share: Floats
    error: Floats

    @classmethod
    def of(cls, position: Floats, wrong: Bools, weight: Floats) -> "PilotEstimate":
        if len(position) < _MIN_ROWS_TO_ESTIMATE:
            return cls(np.empty(0), np.empty(0))
        index = np.unique(-position, return_inverse=True)[1]
        mass = np.bincount(index, weight) / weight.sum()
        share = np.cumsum(mass)
        rank = 1 - share + mass / 2
        smooth = Beta.fit(Examples.of(Scores(rank[index]), ~wrong, weight))
        return cls(share, np.cumsum(mass * (1 - smooth.confidence(Scores(rank)))) / share)

    @classmethod
    def claimed(cls, confidence: Floats, weight: Floats) -> "PilotEstimate":
        """What the confidences themselves lead one to expect. It reads no label."""
        order = np.argsort(-confidence)
        kept = np.cumsum(weight[order])
        return cls(kept / weight.sum(), np.cumsum((weight * (1 - confidence))[order]) / kept)

    def best_start(self, target: float, max_share: float = 1.0) -> float | None:
        """The share kept at which a test of the target is likeliest to pass, if known."""
        power = np.where(self.share <= max_share, (target - self.error) * np.sqrt(self.share), 0)
        if not len(power) and max_share == 1:
            return None
        if not (power > 0).any():
            return min(MAIN_START, max_share)
        return float(self.share[power.argmax()])

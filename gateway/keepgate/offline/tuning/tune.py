"""Fit a calibrator and certify the policy as it will be served."""

from dataclasses import dataclass, field, replace

import numpy as np

from keepgate.cascade.edge import UNVERSIONED, Edge
from keepgate.core.errors import RequestError
from keepgate.core.policy import Evidence, Policy, Reason, decide
from keepgate.offline.records.records import Records
from keepgate.offline.records.replay import evidence_of, with_recorded_novelty
from keepgate.offline.tuning.cautions import cautions, check_watched
from keepgate.offline.tuning.fit import Recipe, fit
from keepgate.offline.tuning.goal import Goal
from keepgate.offline.tuning.path import shorten
from keepgate.offline.tuning.rows import Rows
from keepgate.offline.tuning.sample import Sample
from keepgate.offline.tuning.shortfall import Shortfall, explain
from keepgate.offline.tuning.trial import Trial, certify_low
from keepgate_calibrators import Calibration, CalibrationError
from keepgate_calibrators.checks import Bools
from keepgate_calibrators.examples import Index
from keepgate_calibrators.fitting import Choice, check_kind


@dataclass(frozen=True, slots=True)
class Figures:
    """What a policy did to the certifying rows. Shares are of all traffic."""

    kept: float
    kept_error: float
    vetoed: float
    served_in_outage: float
    outage_error: float
    missed: dict[str, float]


@dataclass(frozen=True, slots=True)
class Tuning:
    """A certified policy with its figures, or else the shortfall."""

    goal: Goal
    calibration: Calibration
    choice: Choice
    rows: int
    pilot_rows: int
    tested_rows: int
    unlabelled_rows: int
    """Rows that were counted as wrong."""
    policy: Policy | None = None
    low_certified: bool = False
    figures: Figures | None = None
    shortfall: Shortfall | None = None
    warnings: list[str] = field(default_factory=list)


def tune(
    records: Records, goal: Goal, recipe: Recipe | None = None, served: Policy | None = None
) -> Tuning:
    """`records` should include their unlabelled rows. `served` supplies the vetoes."""
    try:
        return _tune(records, goal, recipe or Recipe(), served or Policy(high=0))
    except CalibrationError as error:
        raise RequestError(str(error)) from error


def _tune(records: Records, goal: Goal, recipe: Recipe, served: Policy) -> Tuning:
    check_kind(recipe.calibrator)
    sample = Sample.of(records)
    check_watched(sample.records, goal, served)
    vetoes = served.model_copy(update={"high_by_class": {}}) if goal.max_miss else served
    # Beside class thresholds, even a rising calibrator changes which answers are kept first.
    by_class = bool(goal.max_miss or (vetoes.high_by_class and recipe.calibrator != "none"))
    pilot_index, tested_index = sample.divide(by_class or recipe.needs_pilot(sample))
    calibration, choice = fit(sample, pilot_index, recipe, pilot_only=by_class)

    def rows_at(index: Index) -> Rows:
        taken = sample.records.take(index)
        return Rows.of(taken, _evidence(taken, calibration, recipe), vetoes, goal.max_miss)

    pilot, tested, weight = rows_at(pilot_index), rows_at(tested_index), sample.weight[pilot_index]
    labelled = int(sample.records.known.sum())
    common = Tuning(
        goal=goal,
        calibration=calibration,
        choice=choice,
        rows=labelled,
        pilot_rows=len(pilot),
        tested_rows=len(tested),
        unlabelled_rows=len(sample.records) - labelled,
        warnings=list(cautions(sample, goal, recipe, served, calibration)),
    )
    trial = Trial.of(tested, pilot, weight, goal)
    if (point := trial.furthest(goal)) is None or not trial.within_cap(point, goal):

        def trial_for(other: Goal) -> Trial:
            # Only a path with class thresholds depends on the goal.
            return Trial.of(tested, pilot, weight, other) if goal.max_miss else trial

        return replace(common, shortfall=explain(trial_for, goal, labelled, common.unlabelled_rows))

    low = certify_low(tested, pilot, weight, goal)
    if low is not None and (trial.path.handicaps or vetoes.high_by_class):
        # An outage also serves what class thresholds hold back, so `high` must stay above `low`.
        higher = trial.furthest(goal, least_high=low)
        point = higher if higher is not None and trial.within_cap(higher, goal) else point
    high, high_by_class = trial.path.thresholds(float(trial.curve.thresholds[point]), tested)
    low_fits = (
        low is not None
        and not (tested.servable & (high <= tested.confidence) & (tested.confidence < low)).any()
    )
    policy = vetoes.model_copy(
        update={
            "low": high if low is None else min(shorten(low, tested.confidence), high),
            "high": high,
            "high_by_class": high_by_class or vetoes.high_by_class,
        }
    )
    # Without class thresholds, `low` equal to `high` serves the kept answers and no others.
    certified = low_fits or not policy.high_by_class
    return replace(common, policy=policy, low_certified=certified, figures=_figures(policy, tested))


def _evidence(records: Records, calibration: Calibration, recipe: Recipe) -> Evidence:
    edge = Edge(None, records.kind, calibration, records.model_hash or UNVERSIONED, "")
    if isinstance(recipe.novelty, str | None):
        return evidence_of(records, edge)
    return with_recorded_novelty(records, edge)


def _figures(policy: Policy, rows: Rows) -> Figures:
    reasons = decide(policy, rows.evidence)
    kept, served = reasons == Reason.CONFIDENT, reasons <= Reason.UNCERTAIN

    def share(part: Bools, whole: Bools) -> float:
        return float(np.mean(part[whole]))

    return Figures(
        kept=float(kept.mean()),
        kept_error=share(rows.wrong, kept),
        vetoed=float((~rows.servable).mean()),
        served_in_outage=float(served.mean()),
        outage_error=share(rows.wrong, served),
        missed={
            name: float((kept & rows.misses[name]).sum() / cases.sum())
            for name, cases in rows.cases.items()
        },
    )

"""One run of `tune`: fit a calibrator, and certify the policy as it will be served."""

from dataclasses import dataclass, field, replace

import numpy as np

from keepgate.cascade.edge import UNVERSIONED, Edge
from keepgate.core.errors import RequestError
from keepgate.core.policy import Evidence, Policy, Reason, decide
from keepgate.data.drift import since_last_rise
from keepgate.data.missing_labels import errors_to_exceed
from keepgate.data.prompt_contexts import Contexts, rows_with_common_contexts
from keepgate.data.records import Records
from keepgate.offline.replay import evidence_of, with_recorded_novelty
from keepgate.offline.tune.fit import FitOptions, fit
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.goal_tests import GoalTests, certify_low
from keepgate.offline.tune.sample import PILOT_SHARE, TuningSample
from keepgate.offline.tune.shortfall import Shortfall, explain
from keepgate.offline.tune.threshold_path import CalibratedRows, round_threshold
from keepgate.offline.tune.warnings import check_records, tuning_warnings
from keepgate_calibrators import Calibration, CalibrationError
from keepgate_calibrators.fitting import Choice, check_kind
from keepgate_calibrators.scores import Bools, Index


@dataclass(frozen=True, slots=True)
class PolicyFigures:
    """What a policy did to the certifying rows. Shares are of all traffic."""

    kept: float
    kept_error: float
    vetoed: float
    served_in_outage: float
    outage_error: float
    missed: dict[str, float]


@dataclass(frozen=True, slots=True)
class TuneResult:
    """A certified policy with its figures, or else the shortfall."""

    goal: Goal
    calibration: Calibration
    choice: Choice
    rows: int
    pilot_rows: int
    tested_rows: int
    unlabelled_rows: int
    """Rows that were counted as wrong."""
    tested_episodes: int | None = None
    guessed_episodes: bool = False
    policy: Policy | None = None
    low_certified: bool = False
    figures: PolicyFigures | None = None
    shortfall: Shortfall | None = None
    warnings: list[str] = field(default_factory=list)
    contexts: Contexts | None = None
    """Those that the certificate covers. None if the records do not say."""


def tune(
    records: Records,
    goal: Goal,
    options: FitOptions | None = None,
    served: Policy | None = None,
    *,
    missing_at_random: bool = False,
) -> TuneResult:
    """`records` should include their unlabelled rows. `served` supplies the vetoes."""
    recent, warning = since_last_rise(records)
    if warning and not recent.known.any():
        raise RequestError(f"{warning} None of those has an answer yet; wait for some")
    covered, contexts, coverage = rows_with_common_contexts(recent)
    if coverage and not covered.known.any():
        raise RequestError(f"{coverage} None of the other rows has an answer yet; wait for some")
    tuning = _tune_with_missing(
        covered, goal, options or FitOptions(), served or Policy(high=0), missing_at_random
    )
    warnings = [*filter(None, [warning, coverage]), *tuning.warnings]
    return replace(tuning, contexts=contexts, warnings=warnings)


def _tune_with_missing(
    records: Records, goal: Goal, options: FitOptions, served: Policy, missing_at_random: bool
) -> TuneResult:
    try:
        check_kind(options.calibrator)
        sample = TuningSample.of(records, missing_at_random)
        tuning = _tune(sample, goal, options, served)
        if not sample.skipped.any():
            return tuning
        optimistic = _tune(TuningSample.of(records, missing_at_random=True), goal, options, served)
        return _with_cost_of_skipping(tuning, optimistic, sample, options)
    except CalibrationError as error:
        raise RequestError(str(error)) from error


def _with_cost_of_skipping(
    tuning: TuneResult, optimistic: TuneResult, sample: TuningSample, options: FitOptions
) -> TuneResult:
    """Say what the skipped rows could hide. `optimistic` took them as missing at random."""
    shortfall, records = tuning.shortfall, sample.records
    by_cloud = records.source == "cloud"
    lack = "were drawn for review and have no label"
    if by_cloud:
        lack = "got no usable answer from the cloud, outages aside"
    text = f"{sample.skipped.sum():,} rows {lack}. "
    text += "They may be the hard cases, so they count as wrong. "
    if optimistic.policy is not None and optimistic.figures is not None:
        evidence = _evidence(records, optimistic.calibration, options)
        kept = decide(optimistic.policy, evidence) == Reason.CONFIDENT
        skipped = sample.skipped[kept]
        errors = errors_to_exceed(
            sample.weight[kept], ~records.correct[kept], skipped, tuning.goal.target
        )
        text += f"Were they like the others, {optimistic.figures.kept:.1%} could be kept"
        text += (
            ". "
            if errors is None
            else f", but {errors:,} of the {skipped.sum():,} that would be kept, if wrong, are "
            "enough to break the budget. "
        )
    elif shortfall is not None and optimistic.shortfall is not None:
        # Labelling them would not be enough, so name the cause that would remain.
        shortfall = replace(optimistic.shortfall, nearest=shortfall.nearest)
    if by_cloud:
        text += "Wait for queued audits; `keepgate check --cloud` tries the cloud on one input."
    else:
        text += (
            "Label them, or, if skipping has nothing to do with being wrong, pass --missing random "
            "(`review: {missing: random}` in the config)."
        )
    return replace(tuning, shortfall=shortfall, warnings=[text, *tuning.warnings])


def _tune(sample: TuningSample, goal: Goal, options: FitOptions, served: Policy) -> TuneResult:
    check_records(sample, goal, served)
    vetoes = served.model_copy(update={"high_by_class": {}}) if goal.max_miss else served
    # With class thresholds, even a monotone calibrator changes which answers are kept first.
    by_class = bool(goal.max_miss or (vetoes.high_by_class and options.calibrator != "none"))

    def pilot_share(growth: float) -> float:
        return PILOT_SHARE if by_class else options.pilot_share(sample, growth)

    pilot_index, tested_index = sample.split(pilot_share(1.0))
    calibration, choice = fit(sample, pilot_index, options, pilot_only=by_class)

    def rows_at(index: Index) -> CalibratedRows:
        taken = sample.records.take(index)
        design = None if sample.design is None else sample.design.take(index)
        return CalibratedRows.of(
            taken, _evidence(taken, calibration, options), vetoes, goal.max_miss, design
        )

    pilot, tested, weight = rows_at(pilot_index), rows_at(tested_index), sample.weight[pilot_index]
    labelled, episode = int(sample.records.known.sum()), tested.records.episode
    common = TuneResult(
        goal=goal,
        calibration=calibration,
        choice=choice,
        rows=labelled,
        pilot_rows=len(pilot),
        tested_rows=len(tested),
        unlabelled_rows=len(sample.records) - labelled,
        tested_episodes=None if episode is None else len(np.unique(episode)),
        guessed_episodes=sample.episode_warning is not None,
        warnings=list(tuning_warnings(sample, goal, options, served, calibration)),
    )
    tests = GoalTests.of(tested, pilot, weight, goal, options.calibrated)
    if (point := tests.furthest(goal)) is None or not tests.within_cap(point, goal):

        def tests_for(other: Goal) -> GoalTests:
            # Only a path with class thresholds depends on the goal.
            if not goal.max_miss:
                return tests
            return GoalTests.of(tested, pilot, weight, other, options.calibrated)

        shortfall = explain(tests_for, goal, labelled, common.unlabelled_rows, pilot_share)
        return replace(common, shortfall=shortfall)

    low = certify_low(tested, pilot, weight, goal)
    if low is not None and (tests.path.offsets or vetoes.high_by_class):
        # An outage also serves what class thresholds hold back, so `high` must stay above `low`.
        higher = tests.furthest(goal, min_high=low)
        point = higher if higher is not None and tests.within_cap(higher, goal) else point
    high, high_by_class = tests.path.thresholds(float(tests.curve.thresholds[point]), tested)
    low_fits = (
        low is not None
        and not (tested.servable & (high <= tested.confidence) & (tested.confidence < low)).any()
    )
    policy = vetoes.model_copy(
        update={
            "low": high if low is None else min(round_threshold(low, tested.confidence), high),
            "high": high,
            "high_by_class": high_by_class or vetoes.high_by_class,
        }
    )
    # Without class thresholds, `low` equal to `high` serves the kept answers and no others.
    certified = low_fits or not policy.high_by_class
    return replace(common, policy=policy, low_certified=certified, figures=_figures(policy, tested))


def _evidence(records: Records, calibration: Calibration, options: FitOptions) -> Evidence:
    edge = Edge(None, records.kind, calibration, records.model_hash or UNVERSIONED, "")
    if isinstance(options.novelty, str | None):
        return evidence_of(records, edge)
    return with_recorded_novelty(records, edge)


def _figures(policy: Policy, rows: CalibratedRows) -> PolicyFigures:
    reasons = decide(policy, rows.evidence)
    kept, served = reasons == Reason.CONFIDENT, reasons <= Reason.UNCERTAIN
    weight, every = rows.weight, np.ones_like(kept)

    def share(part: Bools, whole: Bools) -> float:
        return float(weight[part & whole].sum() / weight[whole].sum())

    return PolicyFigures(
        kept=share(kept, every),
        kept_error=share(rows.wrong, kept),
        vetoed=share(~rows.servable, every),
        served_in_outage=share(served, every),
        outage_error=share(rows.wrong, served),
        missed={
            name: float(weight[kept & rows.misses[name]].sum() / weight[cases].sum())
            for name, cases in rows.cases.items()
        },
    )

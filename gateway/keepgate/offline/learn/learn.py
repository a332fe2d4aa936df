"""One run of `learn`: split the rows, fit a head, certify it, and publish it if it is better."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import msgspec
import numpy as np

from keepgate.cascade.edge import load_edge
from keepgate.cloud.version import cloud_version
from keepgate.core.errors import ConfigError
from keepgate.data.records import Records, Source
from keepgate.data.training_log import TrainingLog, among, pack
from keepgate.offline.learn.configured import ConfiguredLearner
from keepgate.offline.learn.holdout import Holdout, evaluate, rows_to_run
from keepgate.offline.learn.sources import LearningData, is_given
from keepgate.offline.learn.split import MAX_HOLDOUT_ROWS, Split, split_rows
from keepgate.offline.learn.training import (
    FeatureRunner,
    TrainedHead,
    TrainingSet,
    build_training_set,
    train,
)
from keepgate.offline.tune.fit import FitOptions
from keepgate.offline.tune.goal import Goal
from keepgate.offline.tune.repeated_tries import Tuner, share_of_risk, with_risk_share
from keepgate.offline.tune.tune import TuneResult, tune
from keepgate.releases.store import ReleaseChange
from keepgate_calibrators import Scores
from keepgate_calibrators.certification import rows_without_error
from keepgate_calibrators.scores import Bools, Floats
from keepgate_calibrators.two_sample import ErrorSums
from keepgate_models.heads.file import HeadFile
from keepgate_models.heads.model import HeadedModel

Obstacle = Literal[
    "no_answers",
    "no_new_rows",
    "too_few_rows",
    "too_few_classes",
    "unseen_traffic",
    "unfamiliar",
    "bad_teacher",
    "not_certified",
    "not_better",
]
_MIN_GAIN = 0.01
"""The share of the traffic that a new head must keep beyond the current release."""
_AUDITS_OVER_FEWEST = 2
_MIN_ERRORS_TO_RESCALE = 10
"""With fewer errors, a calibrator is nearly flat, and would call a doubtful answer certain."""
_TEACHER_SLACK = 2
"""A good teacher's error may be this many times the target, since it also gets hard requests."""


@dataclass(frozen=True, slots=True)
class TeacherQuality:
    """What true labels show about the cloud, whose answers a head may learn from."""

    labels: int
    wrong: float | None
    """The share of those labelled answers that the cloud got wrong."""
    on_kept: bool = False
    """The labels are those of requests that the head would keep."""
    bad: bool = False


@dataclass(frozen=True, slots=True)
class LearnResult:
    """What a run found. Without an `obstacle`, the head is certified and better."""

    goal: Goal
    source: Source
    answers: int
    new_answers: int
    obstacle: Obstacle | None = None
    classes: list[Any] = field(default_factory=list)
    rare_classes: list[str] = field(default_factory=list)
    fitted_rows: int = 0
    head: HeadFile | None = None
    records: Records | None = None
    tuning: TuneResult | None = None
    try_number: int | None = None
    kept_before: float | None = None
    """The share of the held-out rows that the current release keeps."""
    kept_before_within_goal: float | None = None
    teacher: TeacherQuality | None = None
    unseen: float = 0.0
    """The share of the held-out traffic that no answered row represents."""
    used_rows: bytes = b""
    warnings: list[str] = field(default_factory=list)


def learn(
    learner: ConfiguredLearner,
    data: LearningData,
    goal: Goal,
    source: Source,
    missing_at_random: bool = False,
) -> LearnResult:
    """Changes no release, but counts the try, since the user will have seen its result."""
    data = data.for_cloud(cloud_version(learner.snapshot.config.cloud), source)
    draws, kind = data.draws(source), learner.snapshot.edge.kind
    used = among(data.rows, learner.training_log.used())
    split = split_rows(data, source, used, missing_at_random)
    result = LearnResult(goal, source, int(draws.answered.sum()), split.new_answers)
    if not split.new_answers:
        return replace(result, obstacle="no_new_rows" if result.answers else "no_answers")
    nothing = np.zeros(len(data), bool)
    teacher = _judge_teacher(data, split, nothing, goal.target)
    training_set = build_training_set(*_training_answers(data, source, teacher), split, kind)
    result = replace(result, classes=training_set.classes, rare_classes=training_set.rare)
    answered = split.held[draws.answered[split.held]]
    fewest = rows_without_error(goal.target, 1 - goal.level)
    # A try that can hardly pass would only leave less risk for the next one.
    hopeless = (split.audited_evidence or np.inf) < _AUDITS_OVER_FEWEST * fewest
    if hopeless or len(np.unique(split.episode[answered])) < fewest:
        return replace(result, obstacle="too_few_rows")
    if len(training_set.classes) < 2:
        return replace(result, obstacle="too_few_classes")
    rows = rows_to_run(draws, split.held, missing_at_random)
    result = replace(result, unseen=float(draws.take(split.held).unrepresented().mean()))
    if len(rows) > 2 * MAX_HOLDOUT_ROWS:
        return replace(result, obstacle="unseen_traffic")

    runner = FeatureRunner(data, learner.base)
    trained = train(runner, training_set, learner.features)
    head = HeadFile.of(
        trained.kernel,
        training_set.classes,
        model_hash=learner.base.fingerprint,
        features=trained.features,
        source=source,
    )
    model, veto = HeadedModel(learner.base, head), learner.veto_share
    holdout = evaluate(runner, model, learner.in_force, split, rows, source, kind, veto is not None)
    if np.isnan(holdout.records.confidence[holdout.records.known]).all():
        return replace(result, obstacle="unfamiliar", warnings=_refusal_warnings(runner))
    number = _count_try(learner, runner, trained, training_set, holdout.records)
    tuner = _tuner(learner, holdout, goal, missing_at_random)
    tuning = with_risk_share(tuner, goal, share_of_risk(number))
    if tuning.shortfall is not None:
        nearest = _looser_target(tuner, holdout, goal, number, missing_at_random)
        tuning = replace(tuning, shortfall=replace(tuning.shortfall, nearest=nearest))
    before, within_goal = holdout.kept_before(goal, missing_at_random)
    if source == "cloud":
        kept = _kept(data, split, trained, holdout, tuning)
        teacher = _judge_teacher(data, split, kept, goal.target)
    result = replace(
        result,
        fitted_rows=len(trained.rows),
        head=head,
        records=holdout.records,
        tuning=tuning,
        try_number=number,
        kept_before=before,
        kept_before_within_goal=within_goal,
        teacher=teacher if source == "cloud" or teacher.bad else None,
        warnings=_refusal_warnings(runner),
    )
    if obstacle := _obstacle(result, tuning, within_goal):
        return replace(result, obstacle=obstacle)
    head = msgspec.structs.replace(head, used_rows=pack(runner.seen.values()))
    passed = np.flatnonzero(split.training).tolist() + split.held.tolist()
    unanswered = pack(data.rows[row] for row in passed if row not in runner.seen)
    return replace(result, head=head, used_rows=unanswered + head.used_rows)


def _judge_teacher(data: LearningData, split: Split, kept: Bools, target: float) -> TeacherQuality:
    """Check the cloud's answers against true labels.

    The teacher is bad if the labels show that it misses the target on what the head would keep.
    It is also bad if it misses by far overall, and nothing shows that the kept part is better.
    The newest answers are also judged alone, or a long good past would hide a recent failure.
    """
    judged, newest = np.isfinite(data.cloud_correct), np.zeros(len(data), bool)
    newest[split.held] = True
    weight = np.maximum(data.cloud.base_weight, data.truth.base_weight)

    def error_sums(rows: Bools) -> ErrorSums:
        return ErrorSums.of(data.cloud_correct[rows] == 1, weight[rows], split.episode[rows])

    for rows in (judged, judged & newest):
        overall, on_kept = error_sums(rows), error_sums(rows & kept)
        if on_kept.interval[0] > target:
            return TeacherQuality(on_kept.rows, on_kept.error, on_kept=True, bad=True)
        if overall.interval[0] > _TEACHER_SLACK * target and not on_kept.error <= target:
            return TeacherQuality(overall.rows, overall.error, bad=True)
    on_kept = error_sums(judged & kept)
    sums = on_kept if on_kept.rows else error_sums(judged)
    return TeacherQuality(sums.rows, sums.error if sums.rows else None, on_kept=bool(on_kept.rows))


def _obstacle(result: LearnResult, tuning: TuneResult, to_beat: float) -> Obstacle | None:
    if result.source == "cloud" and result.teacher is not None and result.teacher.bad:
        return "bad_teacher"
    if tuning.figures is None:
        return "unseen_traffic" if result.unseen > result.goal.target else "not_certified"
    return "not_better" if tuning.figures.kept < to_beat + _MIN_GAIN else None


def _training_answers(
    data: LearningData, source: Source, teacher: TeacherQuality
) -> tuple[list[Any], Floats]:
    """The answers to train on, with their weights.

    A good teacher's answers may fill in for missing labels, since only labels will certify.
    """
    if source == "cloud" or teacher.bad:
        return data.answers(source), data.draws(source).base_weight
    from_cloud = ~is_given(data.labels) & (data.cloud_correct != 0)
    rows = zip(from_cloud.tolist(), data.cloud_answers, data.labels, strict=True)
    answers = [cloud_answer if use_cloud else label for use_cloud, cloud_answer, label in rows]
    # Either draw could have given a row its answer. The likelier one approximates their union.
    cloud_weight = np.where(is_given(data.cloud_answers), data.cloud.base_weight, np.inf)
    return answers, np.fmin(data.truth.base_weight, cloud_weight)


def _count_try(
    learner: ConfiguredLearner,
    runner: FeatureRunner,
    trained: TrainedHead,
    training_set: TrainingSet,
    records: Records,
) -> int:
    """This try's number. The same rows give the same head and test, and so the same try."""
    parts = [
        msgspec.json.encode(list(runner.seen.values())),
        training_set.target.tobytes(),
        records.correct.tobytes(),
    ]
    name = hashlib.sha256(b"".join([*parts, trained.features.encode()])).hexdigest()[:12]
    in_force = learner.model_in_force

    def counted(log: TrainingLog) -> TrainingLog:
        earlier = log.tries if log.in_force == in_force else ()
        tries = tuple(dict.fromkeys([*earlier, name]))
        return msgspec.structs.replace(log, in_force=in_force, tries=tries)

    try:
        return learner.training_log.change(counted).tries.index(name) + 1
    except OSError as error:
        raise ConfigError(
            f"cannot write {learner.training_log.path}: {error.strerror}; make its folder writable"
        ) from error


def _tuner(learner: ConfiguredLearner, holdout: Holdout, goal: Goal, at_random: bool) -> Tuner:
    records, served = holdout.records, learner.snapshot.config.policy
    # The head was calibrated on other rows. A rescale keeps the order, so these rows may fit it.
    # With class thresholds it would change which rows are kept first, and bias the test.
    errors = (records.known & ~records.correct).sum()
    rescale = errors >= _MIN_ERRORS_TO_RESCALE and not (goal.max_miss or served.high_by_class)
    options = FitOptions("beta" if rescale else "none", calibrated=True)
    if learner.veto_share is not None and records.scores.features is not None:
        options = replace(options, novelty="input", novelty_share=learner.veto_share)
    return partial(tune, records, options=options, served=served, missing_at_random=at_random)


def _looser_target(
    tuner: Tuner, holdout: Holdout, goal: Goal, number: int, at_random: bool
) -> list[tuple[Goal, float]]:
    """The nearest target that would give a new head, with the share that the head would keep.

    It must also pass as the next try, which is what a run becomes if more rows have arrived.
    """
    shortfall = with_risk_share(tuner, goal, share_of_risk(number + 1)).shortfall
    for looser, _ in shortfall.nearest if shortfall else ():
        if looser.target == goal.target:
            continue
        figures = with_risk_share(tuner, looser, share_of_risk(number)).figures
        if figures and figures.kept >= holdout.kept_before(looser, at_random)[1] + _MIN_GAIN:
            return [(looser, figures.kept)]
    return []


def _kept(
    data: LearningData, split: Split, trained: TrainedHead, holdout: Holdout, tuning: TuneResult
) -> Bools:
    """The rows, on either side of the split, that are confident enough to be kept."""
    raw = np.full(len(data), np.nan)
    judged = np.isfinite(data.cloud_correct[trained.rows])
    raw[trained.rows[judged]] = trained.kernel.answer(trained.values[judged])[1]
    raw[split.held] = holdout.records.confidence
    if tuning.policy is None:
        return np.zeros(len(data), bool)
    return tuning.calibration.calibrator.confidence(Scores(raw)) >= tuning.policy.high


def _refusal_warnings(runner: FeatureRunner) -> list[str]:
    if not runner.refused:
        return []
    return [f"{len(runner.refused):,} stored inputs do not fit this model ({runner.refused[0]})."]


def publish(
    learner: ConfiguredLearner, result: LearnResult, reason: str, *, in_shadow: bool
) -> ReleaseChange:
    """Put a certified head, with its calibrator and thresholds, in force or in shadow."""
    head, tuning, records, snapshot = result.head, result.tuning, result.records, learner.snapshot
    if result.obstacle or head is None or tuning is None or records is None:
        raise ValueError("this run found no head to publish")
    edge = load_edge(snapshot.config, calibrated=False, model=HeadedModel(learner.base, head))
    tuned = replace(snapshot, edge=edge).release_change(tuning, records)
    content = head.to_json()
    file = snapshot.file_name("head", hashlib.sha256(content).hexdigest()[:12])
    changes, files = {"edge.head": file, **tuned.changes}, {file: content, **tuned.files}
    change = replace(tuned, changes=changes, files=files, reason=reason)
    put = snapshot.store.put_in_shadow if in_shadow else snapshot.store.put_in_force
    put(change, snapshot.content)
    # Last, so that a crash wastes no rows. Until then, the head itself lists its rows.
    learner.remember(result.used_rows)
    return change

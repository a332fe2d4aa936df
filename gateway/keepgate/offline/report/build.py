"""Building the report from records. Its field names are the keys of `report --json`."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from keepgate.core.decision import Grade
from keepgate.data.cells import CategoricalColumn, numbers, truths
from keepgate.data.correctness import detailed
from keepgate.data.dataset import covered_rows
from keepgate.data.episodes import with_episodes
from keepgate.data.missing_labels import missing_labels
from keepgate.data.records import (
    COMPARISON_COLUMNS,
    JUDGE_AGREES,
    JUDGED_BY,
    Correctness,
    Records,
    Source,
)
from keepgate.monitor.estimator import MIN_COVERAGE, STRICT_COVERAGE
from keepgate.monitor.judge_agreement import CELLS, judge_check
from keepgate.offline.report.confidence_methods import (
    SIGNIFICANCE,
    Confidences,
    compare_confidences,
)
from keepgate.offline.report.figures import (
    LabelledAnswers,
    ReportFigures,
    count_keeping_thresholds,
    figures_of,
    kept_sums,
)
from keepgate.offline.report.groups import OTHER, candidate_columns, distinct_values, largest_groups
from keepgate_calibrators.band import BandComparison, compare_band
from keepgate_calibrators.error_causes import Cause, find_causes
from keepgate_calibrators.metrics import auroc_test
from keepgate_calibrators.transfer import Transfer, transfer_matrix
from keepgate_calibrators.two_sample import ErrorSums

JSON_FORMAT = 1
_MAX_SLICES = 50
_MAX_LABELS = 200
_RESULT_NAMES = {
    Grade.RIGHT: "right_call",
    Grade.WRONG_ARGUMENTS: "wrong_arguments",
    Grade.WRONG: "wrong_tool_or_needless_call",
    Grade.RIGHT_NO_TOOL: "right_no_tool",
    Grade.MISSED_CALL: "missed_call",
}


@dataclass(frozen=True, slots=True)
class LabelFigures:
    true_rows: int
    """The rows that truly have the label."""
    given_rows: int
    """The rows whose answer has the label."""
    recall: float
    recall_low: float
    recall_high: float
    precision: float
    precision_low: float
    precision_high: float


@dataclass(frozen=True, slots=True)
class ResultClass:
    rows: int
    share: float
    mean_confidence: float


@dataclass(frozen=True)
class Report(ReportFigures):
    """The figures of all rows, then the same for each group, then the analyses."""

    format: int
    name: str
    bins: int
    target: float
    source: Source
    correctness: Correctness
    model_hash: str | None
    weighted: bool
    unlabelled_rows: int
    unrepresented_rows: int
    """The unlabelled rows in a wide range of confidence without any label."""
    skipped_rows: int
    """The unlabelled rows that were drawn for review, and are not merely recent."""
    episodes: int | None
    """The number of episodes among the labelled rows, if those rows are not independent."""
    dependence: str | None
    """A warning, if the episodes had to be guessed."""
    coverage: float
    notes: list[str]
    slices: dict[str, ReportFigures]
    levels: dict[str, ReportFigures] | None
    """For tool calls: `call` and `tool`."""
    answers: dict[str, ReportFigures] | None
    """For tool calls: `calls` and `no_tool`, by what the edge answered."""
    results: dict[str, ResultClass] | None
    by_label: dict[str, LabelFigures] | None
    """Where several labels can apply at once."""
    band: BandComparison | None
    transfer: Transfer | None
    causes: list[Cause]
    beats_chance: bool | None
    """Whether the confidence ranks answers better than luck would. None if the rows are too few."""
    confidences: Confidences | None
    """For a chat server's answers, where `score` compared the confidence methods."""
    judge: dict[str, Any] | None
    """How a judging model's verdicts compare with the labels."""


def _rows_by_name(rows: Iterable[Sequence[str] | None]) -> defaultdict[str, list[int]]:
    found = defaultdict(list)
    for row, names in enumerate(rows):
        for name in names or ():
            found[name].append(row)
    return found


def _share(
    answers: LabelledAnswers, rows: list[int], others: list[int]
) -> tuple[float, float, float]:
    """The share of `rows` that is also among `others`, with its interval."""
    if not rows:
        return math.nan, math.nan, math.nan
    part, found = answers.take(np.array(rows, np.intp)), np.isin(rows, others)
    low, high = ErrorSums.of(found, part.weight, part.episode).interval
    return float(np.average(found, weights=part.weight)), 1 - high, 1 - low


def _by_label(records: Records, answers: LabelledAnswers) -> dict[str, LabelFigures] | None:
    """The labels that are missed or added most often come first."""
    if not records.kind.scores_each_name or records.predictions is None:
        return None
    truths = records.true_names()
    if unexplained := truths.count(None):
        # Leaving these out would overstate every label's figures.
        records.notes.append(
            f"{unexplained:,} answers were called wrong with no label, so there are no figures "
            "for each label"
        )
        return None
    true, given = _rows_by_name(truths), _rows_by_name(records.answer_names())
    names = sorted({*true, *given, *records.kind.known_names})
    names.sort(key=lambda name: -len({*true[name]} ^ {*given[name]}))
    if len(names) > _MAX_LABELS:
        records.notes.append(f"only the {_MAX_LABELS} labels with the most mistakes have figures")
    return {
        name: LabelFigures(
            len(true[name]),
            len(given[name]),
            *_share(answers, true[name], given[name]),
            *_share(answers, given[name], true[name]),
        )
        for name in names[:_MAX_LABELS]
    }


def _results(records: Records, answers: LabelledAnswers) -> dict[str, ResultClass] | None:
    if records.correct_tool is None or records.results is None or (records.results < 0).any():
        return None
    classes = {}
    for result, name in _RESULT_NAMES.items():
        rows = answers.take(records.results == result)
        scored = rows.take(~np.isnan(rows.confidence))
        mean = np.average(scored.confidence, weights=scored.weight) if len(scored) else math.nan
        share = rows.weight.sum() / answers.weight.sum()
        classes[name] = ResultClass(len(rows), float(share), float(mean))
    return classes


def _by_answer_kind(
    records: Records, answers: LabelledAnswers, bins: int
) -> dict[str, ReportFigures] | None:
    if records.correct_tool is None or records.predictions is None:
        return None
    given, kind = distinct_values(records.predictions), records.kind
    graded = detailed(kind, given)
    named = given.apply(lambda answer: answer is not None and len(kind.names(answer)) > 0)
    kinds = {"calls": graded & named, "no_tool": graded & ~named}
    return {
        k: figures_of(answers.take(rows), bins) for k, rows in kinds.items() if rows.any()
    } or None


def _levels(
    records: Records, answers: LabelledAnswers, own: ReportFigures, bins: int
) -> dict[str, ReportFigures] | None:
    if records.correct_tool is None:
        return None
    return {
        level: own
        if level == records.correctness
        else figures_of(replace(answers, correct=correct, cloud_correct=None), bins)
        for level, correct in (("call", records.correct_call), ("tool", records.correct_tool))
    }


def _slices(names: CategoricalColumn, answers: LabelledAnswers) -> dict[str, LabelledAnswers]:
    grouping = largest_groups(names, _MAX_SLICES)
    return {name: answers.take(grouping.codes == code) for code, name in enumerate(grouping.names)}


def _without_whole_traffic(figures: ReportFigures, everything: Records) -> ReportFigures:
    """Blank the figures about all traffic, for records in which only some outcomes have labels."""
    steps = count_keeping_thresholds(everything.confidence)
    covered = covered_rows(everything.table, everything.known, everything.source)
    kept = kept_sums(steps, np.ones(len(steps)))
    kept_covered = kept_sums(steps, covered.astype(np.float64))
    scan = []
    for point, rows, covered_count in zip(figures.scan, kept, kept_covered, strict=True):
        point = replace(point, escalated=float(1 - rows / len(steps)), overall_accuracy=math.nan)
        if covered_count < STRICT_COVERAGE * rows:
            point = replace(point, **_unknown("kept_error", "kept_error_low", "kept_error_high"))
        scan.append(point)
    scalars = [name for name, value in vars(figures).items() if isinstance(value, float)]
    return replace(figures, scan=scan, modes=None, **_unknown(*scalars))


def _judge(records: Records) -> dict[str, Any] | None:
    if records.source != "truth" or JUDGED_BY in records.table or JUDGE_AGREES not in records.table:
        return None
    passed, judged = truths(records.table, JUDGE_AGREES)
    return judge_check(
        np.bincount((passed + 2 * records.correct)[judged], minlength=CELLS).tolist()
    )


def _unknown(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, math.nan)


def build_report(everything: Records, bins: int = 15, target: float = 0.05) -> Report:
    """`everything` may hold unlabelled rows, and must hold a labelled one."""
    everything, dependence = with_episodes(everything)
    records = everything.labelled()
    missing = missing_labels(
        everything, covered_rows(everything.table, everything.known, everything.source)
    )
    weight = np.ones(len(records)) if records.weight is None else records.weight
    answers = LabelledAnswers(
        records.confidence, records.correct, weight, records.cloud_correct, records.episode
    )
    figures = figures_of(answers, bins)
    partial = records.coverage < MIN_COVERAGE
    names = None if records.slices is None else distinct_values(records.slices)
    slices = {} if partial or names is None else _slices(names, answers)

    # The band, the transfer and the causes rest on tests that need independent rows.
    chosen, independent = answers.independent()
    scored = ~np.isnan(independent.confidence)
    columns = {
        name: replace(grouping, codes=grouping.codes[chosen[scored]])
        for name, grouping in (candidate_columns(records, names) if scored.any() else {}).items()
    }
    independent_slices = {
        name: rows.independent()[1] for name, rows in slices.items() if name != OTHER
    }
    p_value = auroc_test(independent.confidence, independent.correct, independent.weight).p_value
    table = records.table
    comparison = {
        name: numbers(table, name)[chosen] for name in COMPARISON_COLUMNS if name in table
    }
    return Report(
        **vars(_without_whole_traffic(figures, everything) if partial else figures),
        format=JSON_FORMAT,
        beats_chance=None if partial or math.isnan(p_value) else p_value < SIGNIFICANCE,
        confidences=compare_confidences(comparison, independent.correct, independent.weight),
        judge=_judge(records),
        name=records.table.name,
        bins=bins,
        target=target,
        source=records.source,
        correctness=records.correctness,
        model_hash=records.model_hash,
        weighted=bool(np.ptp(weight) > 0),
        unlabelled_rows=len(records.unlabelled),
        unrepresented_rows=int(everything.in_unlabelled_range().sum()),
        skipped_rows=0 if missing is None else int(missing.skipped.sum()),
        episodes=None if records.episode is None else len(independent),
        dependence=dependence,
        coverage=records.coverage,
        notes=records.notes,
        slices={name: figures_of(rows, bins) for name, rows in slices.items()},
        levels=None if partial else _levels(records, answers, figures, bins),
        answers=None if partial else _by_answer_kind(records, answers, bins),
        results=None if partial else _results(records, answers),
        by_label=None if partial else _by_label(records, answers),
        band=None
        if partial
        else compare_band(independent.confidence, independent.correct, independent.weight, target),
        transfer=transfer_matrix(
            {n: (a.confidence, a.correct, a.weight) for n, a in independent_slices.items()}, bins
        ),
        causes=find_causes(
            independent.confidence[scored],
            independent.correct[scored],
            independent.weight[scored],
            columns,
            figures.dips,
        ),
    )

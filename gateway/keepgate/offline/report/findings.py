"""The report's findings in plain words."""

import math
from dataclasses import dataclass

from keepgate.monitor.estimator import MIN_COVERAGE
from keepgate.offline.report.build import Report
from keepgate.offline.report.confidence_methods import finding
from keepgate.offline.report.figures import ScanPoint
from keepgate.offline.report.groups import OTHER
from keepgate_calibrators.error_causes import Cause
from keepgate_calibrators.modes_and_dips import Dip

_FEW_ROWS = 100
_MIN_KEPT_ROWS = 20
_MAX_NAMED = 3
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True, slots=True)
class SourceTerms:
    """The words for each source. The cloud errs too, so differing from it is no "error"."""

    right: str
    wrong: str
    accuracy: str
    error: str


SOURCE_TERMS = {
    "truth": SourceTerms("right", "wrong", "accuracy", "error"),
    "cloud": SourceTerms(
        "in agreement with the cloud", "at odds with the cloud", "agreement", "disagreement"
    ),
}


def percent(value: float, digits: int = 1) -> str:
    return "unknown" if math.isnan(value) else f"{value:.{digits}%}"


def printable(text: str) -> str:
    """Escape control characters, which could command the terminal or reverse the text."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def clipped(name: str) -> str:
    """A long name loses its middle, since names often differ only at the end."""
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}…{name[1 - half :]}"


def _calibration(report: Report, terms: SourceTerms) -> str:
    if math.isnan(report.ece):
        return "No labelled row has a confidence, so its honesty is unknown."
    floor = percent(report.ece_noise_floor, 2)
    figures = f"ECE {percent(report.ece, 2)}, where noise alone gives {floor}"
    gap = report.overconfidence
    direction = f"{'overstates' if gap > 0 else 'understates'} the {terms.accuracy}"
    if report.ece <= report.ece_noise_limit:
        if abs(gap) > report.overconfidence_noise_limit:
            return (
                f"The confidence {direction} by {100 * abs(gap):.1f} points on average, which is "
                f"more than noise, though the bins alone do not show it ({figures})."
            )
        if (report.episodes or report.rows) < _FEW_ROWS:
            return f"There are too few rows to tell whether the confidence is honest ({figures})."
        return f"The confidence is honest, as far as these rows can tell ({figures})."
    fault = (
        "is too high in places and too low in others" if abs(gap) < report.ece / 2 else direction
    )
    return f"The confidence {fault} ({figures}), so it cannot be read as a chance until calibrated."


def _ranking(report: Report) -> list[str]:
    if math.isnan(report.auroc):
        return []
    grades = ((0.85, "well"), (0.7, "moderately well"), (0.6, "poorly"), (0.4, "hardly at all"))
    grade = next((word for floor, word in grades if report.auroc >= floor), "backwards")
    sentences = [f"It ranks the answers {grade} (AUROC {report.auroc:.3f}; 0.5 is chance)."]
    if report.beats_chance is False:
        sentences.append("On these rows it does not beat chance.")
    return sentences if report.confidences is None else [*sentences, finding(report.confidences)]


def lowest_threshold_within_target(report: Report) -> ScanPoint | None:
    """The lowest threshold of the scan whose whole interval is within the target."""
    return next((point for point in report.scan if point.kept_error_high <= report.target), None)


def _budget(report: Report, terms: SourceTerms) -> str:
    goal = f"{report.target * 100:g}% kept {terms.error}"
    known = [point for point in report.scan if not math.isnan(point.kept_error)]
    if (safe := lowest_threshold_within_target(report)) is not None:
        return (
            f"For {goal}, a threshold of {safe.threshold:g} keeps "
            f"{percent(1 - safe.escalated)} at {percent(safe.kept_error, 2)}. That is "
            "hindsight: `keepgate tune` certifies a threshold for new traffic."
        )
    for point in known:
        if point.kept_error <= report.target and point.kept_rows >= min(
            _MIN_KEPT_ROWS, report.rows
        ):
            return (
                f"A threshold of {point.threshold:g} meets {goal} on these rows, keeping "
                f"{percent(1 - point.escalated)}, but that may be luck: the true rate could be "
                f"{percent(point.kept_error_high)}. `keepgate tune` says how many rows it needs."
            )
    if not known:
        return f"Whether any threshold meets {goal} is unknown."
    best = min(known, key=lambda point: point.kept_error_high)
    return (
        f"No threshold of the scan meets {goal} on more than a handful of rows. The nearest is "
        f"{best.threshold:g}, which keeps {percent(1 - best.escalated)} at "
        f"{percent(best.kept_error)}; `keepgate tune` searches more finely."
    )


def describe_cause(cause: Cause, terms: SourceTerms) -> str:
    named = [clipped(name) for name in cause.worse if name != OTHER][:_MAX_NAMED]
    rest = " and others" if len(named) < len(cause.worse) else ""
    groups = ", ".join(named) + rest if named else "a rarer value"
    return (
        f"{clipped(cause.column)} = {groups} ({percent(cause.error)} {terms.error}, against "
        f"{percent(cause.expected_error)} for all answers as confident)"
    )


def describe_dip(dip: Dip, causes: list[Cause], terms: SourceTerms) -> str:
    found = [c for c in causes if c.explains_dip and (c.start, c.end) == (dip.start, dip.end)]
    why = "; ".join(describe_cause(cause, terms) for cause in found)
    return (
        f"More confidence is not always better: {terms.accuracy} drops from "
        f"{percent(dip.accuracy_before)} to {percent(dip.accuracy)} between {dip.start:.3g} and "
        f"{dip.end:.3g}, by more than noise." + (f" It follows {why}." if why else "")
    )


def describe_shape(figures: Report, terms: SourceTerms) -> list[str]:
    sentences = []
    if (modes := figures.modes) is not None:
        sentences.append(
            f"The confidence is bimodal, with peaks from {modes.low:g} and from {modes.high:g}; "
            f"{percent(modes.share_below_valley)} of answers lie under the valley at "
            f"{modes.valley:g}."
        )
    by_tool = (figures.levels or {}).get("tool", figures)
    groups = (
        ("floor of exactly 0", figures.at_zero, by_tool.at_zero),
        ("ceiling of exactly 1", figures.at_one, by_tool.at_one),
    )
    for place, tied, tool_tied in groups:
        if tied.rows > 1:
            also = f" ({tool_tied.right:,} by tool alone)" if tool_tied != tied else ""
            sentences.append(
                f"{tied.rows:,} answers sit on a {place}, where no threshold tells them apart; "
                f"{tied.right:,} of them are {terms.right}{also}."
            )
    return sentences


def _evidence_caveats(report: Report) -> list[str]:
    sentences = [report.dependence] if report.dependence else []
    if report.episodes is not None and not sentences:
        sentences.append(
            f"The rows are in {report.episodes:,} episodes, and the intervals allow for that."
        )
    if report.skipped_rows:
        sentences.append(
            f"{report.skipped_rows:,} rows were drawn for review and have no label. If those are "
            "the hard cases, the figures flatter the model; `keepgate tune` allows for that."
        )
    return sentences


def verdict(report: Report) -> list[str]:
    terms = SOURCE_TERMS[report.source]
    if report.coverage < MIN_COVERAGE:
        return [
            f"Only {percent(report.coverage)} of this traffic is in outcomes that have labels, so "
            f"the overall {terms.accuracy} and ECE are unknown. Label some decisions of every "
            "outcome. The reliability table and the histogram show the labelled outcomes only.",
            _budget(report, terms),
            *_evidence_caveats(report),
        ]
    level = ""
    if report.levels is not None:
        level = {"call": ", arguments included", "tool": ", by tool alone"}[report.correctness]
    sentences = [
        f"Of {report.rows:,} answers, {percent(report.accuracy, 2)} are {terms.right}{level}"
        f"{' (weighted)' if report.weighted else ''}; on average the model claims "
        f"{percent(report.mean_confidence, 2)}.",
        *_evidence_caveats(report),
        _calibration(report, terms),
        *_ranking(report),
        _budget(report, terms),
        *(describe_dip(dip, report.causes, terms) for dip in report.dips if dip.significant),
    ]
    if report.band is not None and report.band.winner == "band":
        sentences.append("A band that also escalates the most confident answers beats a threshold.")
    if report.transfer is not None and report.transfer.failures:
        sentences.append("A calibration fitted on one slice does not carry over to every other.")
    if report.unrepresented_rows:
        sentences.insert(
            0,
            f"The judged rows are not a fair sample: {report.unrepresented_rows:,} others lie in a "
            "range of confidence where none was judged. What follows is not about all traffic.",
        )
    elif report.unlabelled_rows and not report.weighted:
        sentences.append(
            f"{report.unlabelled_rows:,} more rows could not be judged. The figures hold for them "
            "only if the judged rows are a fair sample."
        )
    return sentences

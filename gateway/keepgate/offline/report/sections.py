"""The report as titled sections of text and tables, for the terminal and the page alike."""

import math
from dataclasses import dataclass, field
from typing import Any

from keepgate.offline.report.build import Report
from keepgate.offline.report.confidence_methods import Confidences, finding
from keepgate.offline.report.figures import ReportFigures
from keepgate.offline.report.findings import (
    SOURCE_TERMS,
    SourceTerms,
    clipped,
    describe_shape,
    percent,
)

_EXPLANATIONS = {
    "ECE": ": a bin's mean gap",
    "MCE": ": the largest gap",
    "NLL": ": log loss",
    "Brier": ": squared loss",
    "AUROC": ": ranking, best at 1",
    "AURC": ": ranking, best at 0",
}
_BEATS = {True: "yes", False: "no", None: "unknown"}


@dataclass(frozen=True, slots=True)
class TextTable:
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True, slots=True)
class ReportSection:
    title: str
    text: list[str] = field(default_factory=list)
    table: TextTable | None = None
    charts: tuple[str, ...] = ()
    config: str | None = None


def cell(value: float, form: str = ".2%") -> str:
    return "-" if math.isnan(value) else format(value, form)


def span(low: float, high: float, form: str = ".1%") -> str:
    return "-" if math.isnan(low) else f"{low:{form}} to {high:{form}}"


def p_cell(p_value: float) -> str:
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"


def _scalars(figures: ReportFigures, terms: SourceTerms) -> dict[str, str]:
    return {
        "rows": f"{figures.rows:,}",
        terms.accuracy: cell(figures.accuracy),
        "mean confidence": cell(figures.mean_confidence),
        "ECE": cell(figures.ece),
        "chance level": cell(figures.ece_noise_floor),
        "ECE, equal mass": cell(figures.ece_equal_mass),
        "its chance level": cell(figures.ece_equal_mass_noise_floor),
        "MCE": cell(figures.mce),
        "NLL": cell(figures.nll, ".4f"),
        "Brier": cell(figures.brier, ".4f"),
        "AUROC": cell(figures.auroc, ".4f"),
        "AURC": cell(figures.aurc, ".4f"),
    }


def summary(report: Report) -> ReportSection:
    terms = SOURCE_TERMS[report.source]
    groups: dict[str, ReportFigures] = {"all rows": report}
    if report.levels is not None:
        groups = {"full call": report.levels["call"], "tool level": report.levels["tool"]}
    groups |= {name.replace("_", " "): group for name, group in (report.answers or {}).items()}
    columns = [_scalars(group, terms) for group in groups.values()]
    text = [
        f"ECE uses {report.bins} bins. Its chance level is what a perfectly calibrated model would "
        "show on as many rows."
    ]
    if report.answers is not None:
        level = "full-call" if report.correctness == "call" else "tool"
        text.append(f'Calls and "no tool" split the rows by the edge\'s answer, at {level} level.')
    rows = [
        [name + _EXPLANATIONS.get(name, ""), *(c[name] for c in columns)] for name in columns[0]
    ]
    return ReportSection("Figures", text, TextTable(["", *groups], rows))


def results(report: Report) -> ReportSection | None:
    if report.results is None:
        return None
    rows = [
        [name.replace("_", " "), f"{r.rows:,}", cell(r.share), cell(r.mean_confidence)]
        for name, r in report.results.items()
    ]
    text = ["The cloud's answer stands in for the label."] if report.source == "cloud" else []
    return ReportSection(
        "Tool-call results", text, TextTable(["", "rows", "share", "mean confidence"], rows)
    )


def labels(report: Report) -> ReportSection | None:
    if not report.by_label:
        return None
    rows = [
        [
            *(name, f"{each.true_rows:,}", f"{each.given_rows:,}"),
            *(cell(each.recall), span(each.recall_low, each.recall_high)),
            *(cell(each.precision), span(each.precision_low, each.precision_high)),
        ]
        for name, each in report.by_label.items()
    ]
    text = [
        "Recall is the share of a label's cases that the edge found. Precision is the share of its "
        "uses that were right. Both cover all of the edge's answers, kept or not."
    ]
    if report.source == "cloud":
        text.append("The cloud's answer stands in for the truth.")
    header = ["label", "cases", "uses", "recall", "95% interval", "precision", "95% interval"]
    return ReportSection("By label", text, TextTable(header, rows))


def reliability(report: Report) -> ReportSection:
    terms = SOURCE_TERMS[report.source]
    rows = [
        [
            *(span(b.start, b.end, ".3f"), f"{b.rows:,}", cell(b.confidence), cell(b.accuracy)),
            span(b.accuracy_low, b.accuracy_high),
        ]
        for b in report.reliability
        if b.rows
    ]
    header = ["bin", "rows", "confidence", terms.accuracy, "95% interval"]
    text = [f"An honest confidence equals the {terms.accuracy} in every bin."]
    return ReportSection("Reliability", text, TextTable(header, rows), ("reliability",))


def scan(report: Report) -> ReportSection:
    terms = SOURCE_TERMS[report.source]
    columns = {
        "threshold": [f"{p.threshold:.2f}" for p in report.scan],
        "escalated": [cell(p.escalated) for p in report.scan],
        f"kept {terms.error}": [cell(p.kept_error) for p in report.scan],
        "95% interval": [span(p.kept_error_low, p.kept_error_high) for p in report.scan],
    }
    text = ["Answers at or above a threshold are kept. The confidence is as given, uncalibrated."]
    if report.levels is not None:
        other, name = (
            ("tool", "tool level") if report.correctness == "call" else ("call", "full call")
        )
        columns[f"{terms.error}, {name}"] = [cell(p.kept_error) for p in report.levels[other].scan]
    charts = ("scan",)
    if report.cloud_rows:
        columns["overall accuracy"] = [cell(p.overall_accuracy) for p in report.scan]
        text.append("Overall accuracy has the cloud answer what is escalated.")
        if report.cloud_rows < report.rows:
            text.append(
                f"The cloud answered {report.cloud_rows:,} of the rows; they stand for the others "
                "of like confidence, and the figure is left out where they are too few."
            )
    table = TextTable(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])
    return ReportSection(
        "Threshold scan", text, table, (*charts, "cloud") if report.cloud_rows else charts
    )


def histogram(report: Report) -> ReportSection:
    terms = SOURCE_TERMS[report.source]
    text = describe_shape(report, terms)
    if report.modes is None and not math.isnan(report.accuracy):
        text.insert(0, "The confidence shows no second peak beyond noise.")
    if not report.at_zero.rows:
        text.append("No answer sits on a floor of exactly 0.")
    rows = [
        [span(b.start, b.end, ".2f"), f"{b.rows:,}", cell(b.share), cell(b.accuracy)]
        for b in report.histogram
    ]
    table = TextTable(["confidence", "rows", "share", terms.accuracy], rows)
    return ReportSection("Histogram", text, table, ("histogram",))


def slices(report: Report) -> ReportSection | None:
    if not report.slices:
        return None
    terms = SOURCE_TERMS[report.source]
    scalars = {name: _scalars(figures, terms) for name, figures in report.slices.items()}
    header = ["slice", *next(iter(scalars.values()))]
    text = [
        f"{clipped(name)}: {terms.accuracy} drops from {percent(dip.accuracy_before)} to "
        f"{percent(dip.accuracy)} between {dip.start:.3g} and {dip.end:.3g}."
        for name, figures in report.slices.items()
        for dip in figures.dips
        if dip.p_value * len(report.slices) < 0.05
    ]
    rows = [[name, *values.values()] for name, values in scalars.items()]
    return ReportSection("By slice", text, TextTable(header, rows))


def confidences(found: Confidences | None) -> ReportSection | None:
    if found is None:
        return None
    rows = [
        [
            *(name, f"{each.rows:,}", cell(each.auroc, ".3f")),
            *(span(each.auroc_low, each.auroc_high, ".3f"), _BEATS[each.beats_chance]),
            *(f"+{each.seconds:.2f}", f"+{each.tokens:,.0f}"),
        ]
        for name, each in found.methods.items()
    ]
    text = [
        finding(found),
        f"An answer alone takes {found.answer_seconds:.2f} s and {found.answer_tokens:,.0f} "
        "tokens, read and written. An AUROC of 0.5 is chance.",
    ]
    if found.best is not None:
        text.append("To switch, set `edge.chat.confidence`, and score other examples to tune on.")
    header = ["confidence", "rows", "AUROC", "95% interval", "beats chance", "seconds", "tokens"]
    return ReportSection("Ways to a confidence", text, TextTable(header, rows))


def model_judge(check: dict[str, Any] | None) -> ReportSection | None:
    if check is None:
        return None
    text = [
        f"The judging model and the labels agree on {check['agreement']:.1%} of the "
        f"{check['answers']:,} answers that both judged. It passed {check['passed_wrong']:,} wrong "
        f"answers, and failed {check['failed_right']:,} right ones.",
        "It compares an answer with the cloud's, so the cloud's own mistakes are among these.",
    ]
    return ReportSection("The judging model", text)

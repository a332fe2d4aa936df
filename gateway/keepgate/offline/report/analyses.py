"""The report's sections on dips, causes, bands and transfer, and the order of all sections."""

import math

from keepgate.monitor.estimator import MIN_COVERAGE
from keepgate.offline.report import sections
from keepgate.offline.report.build import Report
from keepgate.offline.report.findings import (
    SOURCE_TERMS,
    clipped,
    describe_cause,
    describe_dip,
    lowest_threshold_within_target,
)
from keepgate.offline.report.sections import ReportSection, TextTable, cell, p_cell, span
from keepgate_calibrators import band, transfer
from keepgate_calibrators.error_causes import Cause


def band_config(report: Report) -> str | None:
    """Policy lines for a config without a calibrator. None unless the verdict supports them."""
    found, safe = report.band, lowest_threshold_within_target(report)
    if found is None:
        return None
    rule = found.band if found.winner == "band" else found.threshold
    # A rule that is chosen right at the target lands just over it half the time, by noise alone.
    held_out = rule.kept_error_low if found.winner == "band" else rule.kept_error
    met, warning = found.target_reached and held_out <= found.target, ""
    if met and (found.winner == "band" or safe is not None):
        high, ceiling = rule.high, rule.raw_ceiling
        if rule.kept_error > found.target:
            warning = f"  # misses the target of {found.target:g} on these rows, within noise"
    elif safe is not None:
        high, ceiling = safe.threshold, None
    else:
        return None
    lines = [f"policy:{warning}", f"  low: {high!r}", f"  high: {high!r}"]
    if ceiling is not None:
        lines.append(f"  raw_ceiling: {ceiling!r}")
    return "\n".join(lines)


def _dips(report: Report) -> ReportSection:
    terms, title = SOURCE_TERMS[report.source], "Where the curve is not monotone"
    if not report.dips:
        return ReportSection(
            title, [f"Nowhere: {terms.accuracy} never falls from one bin to the next."]
        )
    text = [describe_dip(dip, report.causes, terms) for dip in report.dips if dip.significant]
    rows = [
        [
            *(span(d.start, d.end, ".3f"), f"{d.rows:,}", cell(d.accuracy)),
            *(span(d.before, d.start, ".3f"), cell(d.accuracy_before), p_cell(d.p_value)),
            "real" if d.significant else "may be noise",
        ]
        for d in report.dips
    ]
    header = ["dip", "rows", terms.accuracy, "range before", terms.accuracy, "p", ""]
    return ReportSection(
        title, text or ["The curve falls, but no more than noise could."], TextTable(header, rows)
    )


def _cause_finding(cause: Cause) -> str:
    if cause.explains_dip:
        return "explains the dip"
    return "matters" if cause.significant else "no sign"


def _causes(report: Report) -> ReportSection:
    terms, title = SOURCE_TERMS[report.source], "Which columns explain a dip"
    if not report.causes:
        return ReportSection(
            title, ["Add columns such as an argument count, and each will be tested."]
        )
    text = []
    if not any(dip.significant for dip in report.dips):
        text.append("No dip is clearly more than noise, so there is none to explain.")
    elif not any(cause.explains_dip for cause in report.causes):
        text.append("No column explains a dip.")
    text += [
        f"Worse than its confidence shows: {describe_cause(cause, terms)}."
        for cause in report.causes
        if cause.significant and cause.share_of_dip is None
    ]
    text.append(
        "Each column is tested among answers of nearly equal confidence, and p allows for the "
        "number of tests."
    )
    rows = [
        [
            cause.column,
            "all" if cause.share_of_dip is None else span(cause.start, cause.end, ".3f"),
            p_cell(cause.p_value),
            cell(cause.share_of_dip or 0, ".0%")
            if cause.significant and cause.share_of_dip is not None
            else "-",
            _cause_finding(cause),
        ]
        for cause in report.causes
    ]
    return ReportSection(
        title, text, TextTable(["column", "confidence", "p", "share of dip", ""], rows)
    )


def _band(report: Report) -> ReportSection | None:
    terms, title, found = SOURCE_TERMS[report.source], "One threshold or a band", report.band
    if found is None:
        if report.coverage < MIN_COVERAGE:
            return None
        return ReportSection(title, [f"Unknown: this needs {band.MIN_ROWS} rows or more."])
    goal, config = f"{found.target * 100:g}% kept {terms.error}", band_config(report)
    if found.winner == "band":
        finding = f"The band wins: it has less {terms.error} than a threshold that keeps as much"
    elif found.band.raw_ceiling is None:
        finding = "One threshold wins: the best band has no ceiling, and is that threshold"
    else:
        finding = "One threshold wins: a band does no better, beyond noise"
    text = [
        f"{finding} (p {'' if found.p_value < 0.001 else '= '}{p_cell(found.p_value)}). Both were "
        f"chosen on half of the rows and judged on the other {found.held_out_rows:,}.",
        f"The winner keeps as much as it could at {goal} on the first half."
        if found.target_reached
        else f"The winner did not meet {goal} even on the first half; it is shown for comparison.",
        f"The lines below aim at {goal}, in a config without a calibrator. They carry "
        "no guarantee: `keepgate tune` certifies `high`, with any `raw_ceiling` in place."
        if config
        else f"No config lines are offered, because neither is shown to meet {goal}.",
    ]
    rows = [
        [
            *(name, f"{rule.high!r} to {rule.raw_ceiling or 1!r}", cell(rule.kept)),
            *(cell(rule.kept_error), span(rule.kept_error_low, rule.kept_error_high)),
        ]
        for name, rule in (("threshold", found.threshold), ("band", found.band))
    ]
    table = TextTable(["", "keeps", "kept", f"kept {terms.error}", "95% interval"], rows)
    return ReportSection(title, text, table, config=config)


def _transfer(report: Report) -> ReportSection | None:
    title, found = "Does calibration transfer between slices", report.transfer
    if found is None:
        if len(report.slices) < 2:
            return None
        return ReportSection(
            title, [f"Unknown: this needs two slices of {transfer.MIN_ROWS} rows."]
        )
    finding = "No sign that it fails: no slice does clearly worse with another's calibration."
    if found.failures:
        worst = found.failures[0]
        pairs = len(found.slices) * (len(found.slices) - 1)
        finding = (
            f"Not always: {len(found.failures)} of {pairs} pairs (*) do worse than the slice's own "
            f"fit, beyond noise. The worst is fitted on {clipped(worst.fitted_on)} and tested on "
            f"{clipped(worst.tested_on)}. `keepgate tune --by-slice` calibrates each slice."
        )
    method = (
        "Each cell is the ECE on a slice's held-out half (columns), after beta calibration on "
        "half of one slice (rows)."
    )
    failed = {(failure.fitted_on, failure.tested_on) for failure in found.failures}
    rows = [
        [
            fitted,
            *(
                ("* " if (fitted, tested) in failed else "") + cell(ece)
                for tested, ece in zip(found.slices, row, strict=True)
            ),
        ]
        for fitted, row in zip(found.slices, found.ece, strict=True)
    ]
    references = {
        "(all slices)": found.ece_pooled,
        "(uncalibrated)": found.ece_raw,
        "(chance level)": found.noise_floor,
    }
    rows += [[name, *map(cell, row)] for name, row in references.items()]
    return ReportSection(title, [finding, method], TextTable(["fitted on", *found.slices], rows))


def all_sections(report: Report) -> list[ReportSection]:
    found = [
        None if math.isnan(report.accuracy) else sections.summary(report),
        sections.confidences(report.confidences),
        sections.model_judge(report.judge),
        sections.results(report),
        sections.labels(report),
        sections.reliability(report),
        sections.scan(report),
        sections.histogram(report),
        _dips(report),
        _causes(report),
        _band(report),
        sections.slices(report),
        _transfer(report),
    ]
    return [section for section in found if section is not None]

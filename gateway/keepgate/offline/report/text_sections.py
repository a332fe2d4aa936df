"""The sections that only a report on text has."""

from typing import Any

from keepgate.offline.report.confidences import Confidences, finding
from keepgate.offline.report.sections import Grid, Section, cell, span

_BEATS = {True: "yes", False: "no", None: "unknown"}


def confidences(found: Confidences | None) -> Section | None:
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
    return Section("Ways to a confidence", text, Grid(header, rows))


def model_judge(check: dict[str, Any] | None) -> Section | None:
    if check is None:
        return None
    text = [
        f"The judging model and the labels agree on {check['agreement']:.1%} of the "
        f"{check['answers']:,} answers that both judged. It passed {check['passed_wrong']:,} wrong "
        f"answers, and failed {check['failed_right']:,} right ones.",
        "It compares an answer with the cloud's, so the cloud's own mistakes are among these.",
    ]
    return Section("The judging model", text)

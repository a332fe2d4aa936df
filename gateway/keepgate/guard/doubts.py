"""Why an interval that is within the budget may still not be a yes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

_OLD_LABEL_SHARE = 0.25
"""A newest label older than this share of the window leaves the rest of it unobserved."""
_OLD_DECISION_SHARE = 0.5
"""The same for the newest decision that has a label, however lately the label came."""
_EARLY_WARNINGS = {
    "traffic": "The traffic has changed, which the labels may not show yet.",
    "calibration": "Calibration has drifted: confidence no longer matches how often it is right.",
}


class Doubt(NamedTuple):
    text: str
    headline: str | None = None
    """Where "within budget" would claim too much."""


def doubts(stats: dict[str, Any]) -> Iterator[Doubt]:
    """The gravest first."""
    source, review = stats["guard"]["source"], stats["review"]
    if source == "cloud":
        yield from true_labels_differ(stats)
    yield from _many_complaints(stats)
    for text in messages(stats, "all", "bursts"):
        yield Doubt(text, "Not proven: requests seem to come in bursts")
    if source == "truth" and review["missing"] != "random":
        if hidden := missing_labels(stats):
            yield Doubt(hidden, "Not proven: the answers with no label could break the budget")
        elif review["recent"] > stats["sources"]["truth"]["outcomes"]["kept"]["labels"]:
            waiting = f"{review['recent']:,} drawn kept answers, over half, still await a label."
            yield Doubt(waiting + _keep_up(stats))
    if source == "cloud":
        yield from _missing_audits(stats)
        yield from map(Doubt, about_kept(stats, "low_response"))
    yield from map(Doubt, about_kept(stats, "never_drawn"))
    window = stats["window"]["seconds"]
    if (stats["kept_label_age"][source] or 0) > _OLD_LABEL_SHARE * window:
        yield Doubt("No label has come lately on a kept answer, so recent traffic is unchecked.")
    elif source == "truth" and (review["reached_age"] or 0) > _OLD_DECISION_SHARE * window:
        yield Doubt("Only old kept answers have labels, so recent traffic is unchecked.")
    yield from map(Doubt, early_warnings(stats))


def true_labels_differ(stats: dict[str, Any]) -> Iterator[Doubt]:
    truth, limit = stats["sources"]["truth"], stats["guard"]["limit"]
    if limit is not None and (truth["kept_error"] or 0) > limit:
        text = (
            f"True labels put kept error at {truth['kept_error']:.1%} (95% interval "
            f"{truth['kept_error_low']:.1%} to {truth['kept_error_high']:.1%}). The cloud cannot "
            "see the mistakes that it shares."
        )
        yield Doubt(text, "Not proven: true labels show more errors than the cloud")


def _many_complaints(stats: dict[str, Any]) -> Iterator[Doubt]:
    """They are no sample, but each is a mistake, so their share is a floor under the error."""
    complaints, kept = stats["review"]["complaints"], stats["decisions"]["kept"]
    limit = stats["guard"]["limit"]
    if limit is not None and complaints > limit * kept:
        text = (
            f"{complaints:,} of {kept:,} kept answers ({complaints / kept:.1%}) drew a complaint. "
            "If those are right, the budget is broken, whatever the other answers were. Check "
            "some of them, and label recent drawn answers."
        )
        yield Doubt(text, "Not proven: complaints alone exceed the budget")


def wrong_to_break(stats: dict[str, Any]) -> int | None:
    """How many overdue answers would have to be wrong to put the estimate over the budget."""
    review, limit = stats["review"], stats["guard"]["limit"]
    if limit is None or not review["overdue"]:
        return None
    share, error = review["overdue_share"], stats["sources"]["truth"]["kept_error"]
    needed = math.floor((limit - error * (1 - share)) * review["overdue"] / share + 1e-6) + 1
    return max(needed, 0) if needed <= review["overdue"] else None


def missing_labels(stats: dict[str, Any]) -> str | None:
    """None unless the draws with no label could put the budget in doubt."""
    review, limit = stats["review"], stats["guard"]["limit"]
    if review["missing"] == "random" or limit is None or not review["overdue"]:
        return None
    if review["kept_error_high"] <= limit:
        return None
    effect = f"If all are wrong, kept error could be {review['kept_error_high']:.1%}."
    if needed := wrong_to_break(stats):
        effect = f"If {needed:,} of them are wrong, the budget is broken."
    return (
        f"{review['overdue']:,} drawn kept answers were left without a label. {effect} Label "
        "them, or set review: {missing: random} if being skipped has nothing to do with being "
        f"wrong.{_keep_up(stats)}"
    )


def _missing_audits(stats: dict[str, Any]) -> Iterator[Doubt]:
    audit, limit = stats["audit"], stats["guard"]["limit"]
    if limit is not None and audit["unanswered"] and audit["kept_error_high"] > limit:
        text = (
            f"{audit['unanswered']:,} audits have failed or still wait, and they may be the hard "
            "cases. If the cloud would have disagreed with all of them, disagreement could be "
            f"{audit['kept_error_high']:.1%}. Mend the cloud, or lower audit.rate to what it can "
            "answer."
        )
        yield Doubt(text, "Not proven: the audits with no answer could break the budget")


def _keep_up(stats: dict[str, Any]) -> str:
    if not (pace := stats["review"]["keep_up"]):
        return ""
    daily = f", or review.per_day: {pace['per_day']:.10g}" if pace["per_day"] else ""
    return f" The labels so far would keep up with review.rate: {pace['rate']:g}{daily}."


def early_warnings(stats: dict[str, Any]) -> list[str]:
    alarms = stats["guard"]["alarms"]
    return [text for name, text in _EARLY_WARNINGS.items() if alarms[name]["state"] == "firing"]


def about_kept(stats: dict[str, Any], code: str, source: str | None = None) -> list[str]:
    # The monitor words one warning for each outcome; only the kept one bears on the budget.
    found = messages(stats, source or stats["guard"]["source"], code)
    return [text for text in found if " kept " in text]


def messages(stats: dict[str, Any], source: str, *codes: str) -> list[str]:
    return [
        warning["message"]
        for warning in stats["warnings"]
        if warning["source"] == source and warning["code"] in codes
    ]

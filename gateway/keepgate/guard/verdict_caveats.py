"""The reasons to withhold a plain yes, read from the figures of /v1/stats."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from keepgate.guard.next_steps import HOW_TO_FILL_GAPS, RETUNE, labelling_step, retuning_step
from keepgate.monitor.evidence import FALLBACK_ERROR, MISS

ERROR_NAME = {"truth": "kept error", "cloud": "kept answers' disagreement with the cloud"}
_BAD_SLICE = 2
"""The budget is about all kept answers, so a slice is named only at this many times the limit."""
_OLD_LABEL_SHARE = 0.25
"""A newest label older than this share of the window leaves the rest of it unobserved."""
_OLD_DECISION_SHARE = 0.5
"""The same for the newest decision that has a label, however lately the label came."""
_EARLY_WARNINGS = {
    "traffic": "The traffic has changed, which the labels may not show yet.",
    "calibration": "Calibration has drifted: confidence no longer matches how often it is right.",
}


class VerdictCaveat(NamedTuple):
    text: str
    next_step: str
    headline: str | None = None
    """Replaces "within budget", where that would claim too much."""


def goal_name(finding: dict[str, Any], source: str) -> str:
    if finding["name"].startswith(MISS):
        return f"the miss rate of {finding['name'].removeprefix(MISS)!r}"
    return ERROR_NAME[source]


def describe_finding(finding: dict[str, Any]) -> str:
    share = "unknown" if finding["share"] is None else f"{finding['share']:.1%}"
    return f"{share} on {finding['answered']:,} labels, against {finding['limit'] * 100:g}%"


def shown_over_limit(finding: dict[str, Any]) -> dict[str, Any] | None:
    """Labels from before the window count only while those in it look no better."""
    window: dict[str, Any] = finding["window"]
    if window["side"] == "over":
        return window
    return finding if finding["side"] == "over" and not window["agrees"] else None


def window_disagrees(finding: dict[str, Any], source: str) -> VerdictCaveat:
    goal, figure = goal_name(finding, source), describe_finding(finding["window"])
    return VerdictCaveat(f"In this window alone, {goal} is {figure}.", labelling_step(source))


def verdict_caveats(stats: dict[str, Any]) -> Iterator[VerdictCaveat]:
    """Reasons to withhold a plain yes, the most serious first."""
    source, review = stats["guard"]["source"], stats["review"]
    if source == "cloud":
        yield from true_labels_differ(stats)
    yield from many_complaints(stats)
    yield from _harm_outside_the_budget(stats)
    for text in warning_messages(stats, "all", "bursts"):
        step = 'Give related requests the same `"episode"`, such as the id of their event.'
        yield VerdictCaveat(text, step, "Not proven: requests seem to come in bursts")
    unexcused = source == "truth" and review["missing"] != "random"
    if unexcused and review["recent"] > stats["sources"]["truth"]["outcomes"]["kept"]["labels"]:
        waiting = f"{review['recent']:,} sampled kept answers, over half, still await a label."
        yield VerdictCaveat(waiting + _keep_up(stats), HOW_TO_FILL_GAPS["truth"])
    for text in kept_warnings(stats, "never_drawn"):
        rate = {"truth": "review.rate", "cloud": "audit.rate"}[source]
        yield VerdictCaveat(text, f"Keep `{rate}` above 0, so that any answer can be checked.")
    window = stats["window"]["seconds"]
    if (stats["kept_label_age"][source] or 0) > _OLD_LABEL_SHARE * window:
        yield VerdictCaveat(
            "No label has come lately on a kept answer, so recent traffic is unchecked.",
            labelling_step(source),
        )
    elif source == "truth" and (review["reached_age"] or 0) > _OLD_DECISION_SHARE * window:
        text = "Only old kept answers have labels, so recent traffic is unchecked."
        yield VerdictCaveat(text, labelling_step(source))
    for text in early_warnings(stats):
        yield VerdictCaveat(text, f"If the change is there to stay, run {RETUNE}.")


def _harm_outside_the_budget(stats: dict[str, Any]) -> Iterator[VerdictCaveat]:
    """Wrong answers that kept error as a whole does not show."""
    source, limit = stats["guard"]["source"], stats["guard"]["limit"]
    if limit is None:
        return
    for name, figures in stats["slices"].items():
        own = figures["sources"][source]
        if (own["kept_error_low"] or 0) > _BAD_SLICE * limit:
            text = f"In the slice {name!r}, {ERROR_NAME[source]} is {own['kept_error']:.1%}."
            yield VerdictCaveat(
                text,
                retuning_step(" --by-slice"),
                f"Within budget overall, but not in the slice {name!r}",
            )
    truth = stats["sources"]["truth"]
    if (truth["escalated_error_low"] or 0) > 0.5:
        text = (
            f"True labels show that {truth['escalated_error']:.1%} of the cloud's answers to "
            "escalations are wrong."
        )
        step = "Check the model, prompt and class names under `cloud` in the config."
        yield VerdictCaveat(text, step, "Within budget, but the cloud is mostly wrong")
    fallback = stats["evidence"][source].get(FALLBACK_ERROR)
    if fallback is None or fallback["side"] == "within":
        return
    if over := shown_over_limit(fallback):
        text = f"The error of what an outage serves is {describe_finding(over)}."
        step = "Raise `policy.low`, so that fewer doubtful answers are served in an outage."
        yield VerdictCaveat(text, step, "Within budget, but fallbacks are over their limit")
    elif stats["decisions"]["fallback"]:
        yield VerdictCaveat(
            f"{stats['decisions']['fallback']:,} fallbacks were served, and the fallback limit is "
            f"not proven: the error of what an outage serves is {describe_finding(fallback)}.",
            "Label more answers at `/review`, or raise `policy.low` to serve fewer fallbacks.",
        )


def missing_answers(stats: dict[str, Any]) -> Iterator[VerdictCaveat]:
    if stats["guard"]["source"] == "cloud":
        yield from _missing_audits(stats)
    elif hidden := missing_labels_message(stats):
        yield VerdictCaveat(
            hidden,
            HOW_TO_FILL_GAPS["truth"],
            "Not proven: the answers with no label could break the budget",
        )


def true_labels_differ(stats: dict[str, Any]) -> Iterator[VerdictCaveat]:
    truth, limit = stats["sources"]["truth"], stats["guard"]["limit"]
    if limit is not None and (truth["kept_error"] or 0) > limit:
        text = (
            f"True labels put kept error at {truth['kept_error']:.1%} (95% interval "
            f"{truth['kept_error_low']:.1%} to {truth['kept_error_high']:.1%}). The cloud cannot "
            "see the mistakes that it shares."
        )
        yield VerdictCaveat(
            text, labelling_step("truth"), "Not proven: true labels show more errors than the cloud"
        )


def many_complaints(stats: dict[str, Any]) -> Iterator[VerdictCaveat]:
    """Complaints are no random sample, but their share is a lower bound on the error."""
    complaints, kept = stats["review"]["complaints"], stats["decisions"]["kept"]
    limit = stats["guard"]["limit"]
    if limit is not None and complaints > limit * kept:
        text = (
            f"{complaints:,} of {kept:,} kept answers ({complaints / kept:.1%}) drew a complaint. "
            "If those are right, the budget is broken, whatever the other answers were. Check "
            "some of them, and label recent answers."
        )
        yield VerdictCaveat(
            text, labelling_step("truth"), "Not proven: complaints alone exceed the budget"
        )


def wrong_to_break(stats: dict[str, Any]) -> int | None:
    """How many overdue answers would have to be wrong to put the estimate over the budget."""
    review, limit = stats["review"], stats["guard"]["limit"]
    if limit is None or not review["overdue"]:
        return None
    share, error = review["overdue_share"], stats["sources"]["truth"]["kept_error"]
    needed = math.floor((limit - error * (1 - share)) * review["overdue"] / share + 1e-6) + 1
    return max(needed, 0) if needed <= review["overdue"] else None


def missing_labels_message(stats: dict[str, Any]) -> str | None:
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
        f"{review['overdue']:,} sampled kept answers were left without a label. {effect} Label "
        "them, or set review: {missing: random} if being skipped has nothing to do with being "
        f"wrong.{_keep_up(stats)}"
    )


def _missing_audits(stats: dict[str, Any]) -> Iterator[VerdictCaveat]:
    audit, limit = stats["audit"], stats["guard"]["limit"]
    if limit is not None and audit["unanswered"] and audit["kept_error_high"] > limit:
        text = (
            f"{audit['unanswered']:,} audits have failed or still wait, and they may be the hard "
            "cases. If the cloud would have disagreed with all of them, disagreement could be "
            f"{audit['kept_error_high']:.1%}."
        )
        yield VerdictCaveat(
            text,
            HOW_TO_FILL_GAPS["cloud"],
            "Not proven: the audits with no answer could break the budget",
        )


def _keep_up(stats: dict[str, Any]) -> str:
    if not (pace := stats["review"]["keep_up"]):
        return ""
    daily = f", or review.per_day: {pace['per_day']:.10g}" if pace["per_day"] else ""
    return f" The labels so far would keep up with review.rate: {pace['rate']:g}{daily}."


def early_warnings(stats: dict[str, Any]) -> list[str]:
    alarms = stats["guard"]["alarms"]
    return [text for name, text in _EARLY_WARNINGS.items() if alarms[name]["state"] == "firing"]


def kept_warnings(stats: dict[str, Any], code: str) -> list[str]:
    # The monitor words one warning for each outcome; only the kept one bears on the budget.
    found = warning_messages(stats, stats["guard"]["source"], code)
    return [text for text in found if " kept " in text]


def warning_messages(stats: dict[str, Any], source: str, *codes: str) -> list[str]:
    return [
        warning["message"]
        for warning in stats["warnings"]
        if warning["source"] == source and warning["code"] in codes
    ]

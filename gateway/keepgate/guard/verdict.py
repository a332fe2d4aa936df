"""The answer to "is my budget holding?", in words that claim no more than the evidence does."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from keepgate.guard import doubts
from keepgate.guard.guard import Guard
from keepgate.monitor.monitor import Monitor
from keepgate.monitor.settings import ReviewSettings
from keepgate_calibrators.controlled import growth_to_settle

State = Literal["holding", "qualified", "unsure", "defended", "broken", "unknown"]

_MEASURE = {"truth": "kept error", "cloud": "kept answers' disagreement with the cloud"}
_EVIDENCE = {"truth": "labels on kept answers", "cloud": "audits"}
_HOW_TO_GET_LABELS = {
    "truth": "Label some in the dashboard's review queue, or send labels to /v1/feedback.",
    "cloud": "Configure a cloud and set audit.rate above 0, so that some are also sent to it.",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    headline: str
    detail: str
    doubts: list[str] = field(default_factory=list)
    labels_to_settle: int | None = None
    """More labels on kept answers that would end `unsure`, if the estimate stayed as it is."""
    wrong_to_break: int | None = None
    """How many of the overdue kept answers would have to be wrong to break the budget."""


def judged_stats(
    monitor: Monitor, guard: Guard, review: ReviewSettings | None = None
) -> dict[str, Any]:
    """The figures, the guard's status, and the verdict on the two, as /v1/stats shows them."""
    stats = {**monitor.stats(), "guard": guard.status()}
    stats["review"] = {"missing": (review or ReviewSettings()).missing, **stats["review"]}
    if message := doubts.missing_labels(stats):
        warning = {"source": "truth", "code": "missing_labels", "message": message}
        stats["warnings"] = [*stats["warnings"], warning]
    return {"verdict": asdict(judge(stats)), **stats}


def verdict_metric(monitor: Monitor, guard: Guard, review: ReviewSettings | None = None) -> Metric:
    return state_metric(judged_stats(monitor, guard, review)["verdict"]["state"])


def state_metric(current: State) -> Metric:
    family = GaugeMetricFamily(
        "keepgate_verdict", "1 for the verdict's state, 0 for the others.", labels=["state"]
    )
    for state in get_args(State):
        family.add_metric([state], state == current)
    return family


def judge(stats: dict[str, Any]) -> Verdict:
    """By the source that the guard reads, unless true labels say worse."""
    guard = stats["guard"]
    if guard["alarm"] or guard["alarms"]["kept_error"]["state"] == "contained":
        return _from_alarm(stats)
    verdict = _overruled(stats) or _why_unknown(stats) or _from_interval(stats)
    return replace(verdict, wrong_to_break=doubts.wrong_to_break(stats))


def _from_interval(stats: dict[str, Any]) -> Verdict:
    source, limit = stats["guard"]["source"], stats["guard"]["limit"]
    figures, measure = stats["sources"][source], _MEASURE[source]
    found = list(doubts.doubts(stats))
    texts = [each.text for each in found]
    if limit is None:
        detail = "Add one to the config, such as guard: {limit: 0.05}, for a verdict and an alarm."
        return Verdict("unknown", "No error budget is set", detail, texts)
    if figures["kept_error_high"] <= limit:
        detail = f"The whole 95% interval of {measure} is within the budget."
        if found and found[0].headline:
            detail = f"The 95% interval of {measure} is within the budget, but cannot be trusted."
            return Verdict("qualified", found[0].headline, detail, texts)
        if found:
            return Verdict("qualified", "Within budget, with reservations", detail, texts)
        if source == "cloud":
            detail += " Mistakes that the cloud shares are not seen: only true labels show those."
            return Verdict("holding", "Yes, as far as the cloud can tell", detail)
        return Verdict("holding", "Yes, the budget is holding", detail)
    if figures["kept_error_low"] > limit:
        detail = (
            f"The whole 95% interval of {measure} is above the budget. The alarm is quiet, so "
            "look at the chart for whether the excess is past or slight."
        )
        texts += doubts.about_kept(stats, "low_response") if source == "truth" else []
        return Verdict("broken", "No, this window is over budget", detail, texts)
    more = _labels_to_settle(figures, limit)
    outlook = "The estimate is so near the budget that more labels may never settle it."
    if more is not None:
        outlook = f"If the estimate stays, about {more:,} more {_EVIDENCE[source]} will settle it."
    detail = f"The 95% interval of {measure} reaches both sides of the budget. {outlook}"
    return Verdict("unsure", "Not proven either way", detail, texts, more)


def _labels_to_settle(figures: dict[str, Any], limit: float) -> int | None:
    rate, low, high = (figures[f"kept_error{end}"] for end in ("", "_low", "_high"))
    more = (growth_to_settle(rate, low, high, limit) - 1) * figures["outcomes"]["kept"]["labels"]
    if more == math.inf:
        return None
    return max(math.ceil(more), 1) if more < 100 else int(float(f"{more:.2g}"))


def _overruled(stats: dict[str, Any]) -> Verdict | None:
    guard, low = stats["guard"], stats["sources"]["truth"]["kept_error_low"]
    if guard["source"] == "truth" or stats["window"]["status"] != "current":
        return None
    if guard["limit"] is None or low is None or low <= guard["limit"]:
        return None
    [doubt] = doubts.true_labels_differ(stats)
    detail = f"{doubt.text} The guard reads only the cloud; set guard.source: truth to be alarmed."
    few = doubts.about_kept(stats, "low_response", "truth")
    return Verdict("broken", "No, true labels show that this window is over budget", detail, few)


def _from_alarm(stats: dict[str, Any]) -> Verdict:
    guard = stats["guard"]
    notes = ["The guard reads the latest labels; the figures here average the whole window."]
    if guard["source"] == "cloud":
        notes.append("The guard's error here is disagreement with the cloud, not with the truth.")
        notes += [each.text for each in doubts.true_labels_differ(stats)]
    notes += doubts.about_kept(stats, "low_response")
    notes += doubts.messages(stats, "all", "stale", "rebuilding", "bursts")
    if guard["alarm"]:
        return Verdict("broken", "No, the alarm is firing", guard["message"], notes)
    return Verdict("defended", "The guard has raised the thresholds", guard["message"], notes)


def _why_unknown(stats: dict[str, Any]) -> Verdict | None:
    source = stats["guard"]["source"]
    if stats["window"]["status"] != "current":
        detail = " ".join(doubts.messages(stats, "all", stats["window"]["status"]))
        return Verdict("unknown", "Unknown: the figures are not current", detail)
    if not any(stats["decisions"].values()):
        detail = "Figures appear with the first request to /v1/predict. The API page has examples."
        return Verdict("unknown", "No decisions in this window yet", detail)
    if not stats["decisions"]["kept"]:
        detail = (
            "The budget is about kept answers, and this window has none. With labels on the "
            "others, the dashboard's what-if shows what lower thresholds would have done."
        )
        return Verdict("unknown", "Nothing is being kept", detail)
    if stats["sources"][source]["kept_error"] is None:
        missing = {"truth": "has a label", "cloud": "has been audited"}[source]
        headline, early = f"Unknown: no kept answer {missing}", doubts.early_warnings(stats)
        return Verdict("unknown", headline, _HOW_TO_GET_LABELS[source], early)
    return None

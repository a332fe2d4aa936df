"""The answer to "is my budget holding?", in words that claim no more than the interval does."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from keepgate.guard.guard import Guard
from keepgate.monitor.monitor import Monitor

State = Literal["holding", "qualified", "unsure", "defended", "broken", "unknown"]

_OLD_LABEL_SHARE = 0.25
"""A newest label older than this share of the window leaves the rest of it unobserved."""
_ASSUMPTIONS = ("low_response", "never_drawn")
_MEASURE = {"truth": "kept error", "cloud": "kept answers' disagreement with the cloud"}
_HOW_TO_GET_LABELS = {
    "truth": "Label some in the review queue below, or send labels to /v1/feedback.",
    "cloud": "Configure a cloud and set audit.rate above 0, so that some are also sent to it.",
}
_EARLY_WARNINGS = {
    "traffic": "The traffic has changed, which the labels may not show yet.",
    "calibration": "Calibration has drifted: confidence no longer matches how often it is right.",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    state: State
    headline: str
    detail: str
    doubts: list[str] = field(default_factory=list)


def judged_stats(monitor: Monitor, guard: Guard) -> dict[str, Any]:
    """The figures, the guard's status, and the verdict on the two, as /v1/stats shows them."""
    stats = {**monitor.stats(), "guard": guard.status()}
    return {"verdict": asdict(judge(stats)), **stats}


def verdict_metric(monitor: Monitor, guard: Guard) -> Metric:
    current = judged_stats(monitor, guard)["verdict"]["state"]
    family = GaugeMetricFamily(
        "keepgate_verdict", "1 for the verdict's state, 0 for the others.", labels=["state"]
    )
    for state in get_args(State):
        family.add_metric([state], state == current)
    return family


def judge(stats: dict[str, Any]) -> Verdict:
    """From /v1/stats, by the source that the guard reads."""
    guard = stats["guard"]
    if guard["alarm"] or guard["alarms"]["kept_error"]["state"] == "contained":
        return _from_alarm(stats)
    if unknown := _why_unknown(stats):
        return unknown
    figures, measure = stats["sources"][guard["source"]], _MEASURE[guard["source"]]
    limit, doubts = guard["limit"], _doubts(stats)
    if limit is None:
        detail = "Add one to the config, such as guard: {limit: 0.05}, for a verdict and an alarm."
        return Verdict("unknown", "No error budget is set", detail, doubts)
    if figures["kept_error_high"] <= limit:
        detail = f"The whole 95% interval of {measure} is within the budget."
        if doubts:
            return Verdict("qualified", "Within budget, with reservations", detail, doubts)
        if guard["source"] == "cloud":
            detail += " Mistakes that the cloud shares are not seen: only true labels show those."
            return Verdict("holding", "Yes, as far as the cloud can tell", detail)
        return Verdict("holding", "Yes, the budget is holding", detail)
    if figures["kept_error_low"] > limit:
        detail = (
            f"The whole 95% interval of {measure} is above the budget. The alarm is quiet, so "
            "look at the chart for whether the excess is past or slight."
        )
        return Verdict("broken", "No, this window is over budget", detail, doubts)
    within = figures["kept_error"] <= limit
    detail = (
        f"The best estimate of {measure} is {'within' if within else 'above'} the budget, but its "
        "95% interval reaches both sides. More labels will narrow it."
    )
    headline = "Not proven: it looks within budget" if within else "Not proven: it looks too high"
    return Verdict("unsure", headline, detail, doubts)


def _from_alarm(stats: dict[str, Any]) -> Verdict:
    guard = stats["guard"]
    doubts = ["The guard reads the latest labels; the figures here average the whole window."]
    if guard["source"] == "cloud":
        doubts.append("The guard's error here is disagreement with the cloud, not with the truth.")
    doubts += _messages(stats, "all", ("stale", "rebuilding"))
    if guard["alarm"]:
        return Verdict("broken", "No, the alarm is firing", guard["message"], doubts)
    return Verdict("defended", "The guard has raised the thresholds", guard["message"], doubts)


def _why_unknown(stats: dict[str, Any]) -> Verdict | None:
    source = stats["guard"]["source"]
    if stats["window"]["status"] != "current":
        detail = " ".join(_messages(stats, "all", (stats["window"]["status"],)))
        return Verdict("unknown", "Unknown: the figures are not current", detail)
    if not any(stats["decisions"].values()):
        detail = "Figures appear with the first request to /v1/predict. The API page has examples."
        return Verdict("unknown", "No decisions in this window yet", detail)
    if not stats["decisions"]["kept"]:
        detail = (
            "The budget is about kept answers, and this window has none. With labels on the "
            "others, the what-if below shows what lower thresholds would have done."
        )
        return Verdict("unknown", "Nothing is being kept", detail)
    if stats["sources"][source]["kept_error"] is None:
        missing = {"truth": "has a label", "cloud": "has been audited"}[source]
        headline = f"Unknown: no kept answer {missing}"
        return Verdict("unknown", headline, _HOW_TO_GET_LABELS[source], _early_warnings(stats))
    return None


def _doubts(stats: dict[str, Any]) -> list[str]:
    source = stats["guard"]["source"]
    # The monitor words one warning for each outcome; only the kept one bears on the budget.
    doubts = [text for text in _messages(stats, source, _ASSUMPTIONS) if " kept " in text]
    if (stats["label_age"][source] or 0) > _OLD_LABEL_SHARE * stats["window"]["seconds"]:
        doubts.append("No label has come lately, so the interval says nothing of recent traffic.")
    return doubts + _early_warnings(stats)


def _early_warnings(stats: dict[str, Any]) -> list[str]:
    alarms = stats["guard"]["alarms"]
    return [text for name, text in _EARLY_WARNINGS.items() if alarms[name]["state"] == "firing"]


def _messages(stats: dict[str, Any], source: str, codes: tuple[str, ...]) -> list[str]:
    return [
        warning["message"]
        for warning in stats["warnings"]
        if warning["source"] == source and warning["code"] in codes
    ]

"""The answer to "is my budget holding?", in words that claim no more than the evidence does."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, get_args

import msgspec
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from keepgate.guard.evidence import LiveEvidence, Serving
from keepgate.guard.guard import Guard
from keepgate.guard.next_steps import HOW_TO_FILL_GAPS, RETUNE, WAIT, labelling_step, retuning_step
from keepgate.guard.verdict_caveats import (
    ERROR_NAME,
    VerdictCaveat,
    describe_finding,
    early_warnings,
    goal_name,
    kept_warnings,
    many_complaints,
    missing_answers,
    missing_labels_message,
    shown_over_limit,
    true_labels_differ,
    verdict_caveats,
    warning_messages,
    window_disagrees,
    wrong_to_break,
)
from keepgate.monitor.caveats import LOW_RESPONSE
from keepgate.monitor.evidence import FALLBACK_ERROR, KEPT_ERROR, MISS
from keepgate.monitor.monitor import Monitor

State = Literal["holding", "certified", "qualified", "unsure", "defended", "broken", "unknown"]

_EVIDENCE = {"truth": "labels on kept answers", "cloud": "audits"}
_LABELS_TO_FORECAST = 100
_BIASED_FEEDBACK = (
    ' Send the ratings that users volunteer with "complaint": true. Set review: {missing: random} '
    "only if getting a label has nothing to do with being wrong."
)
_LABELS_TO_AGREE = 20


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
    next_step: str | None = None
    """One sentence on what to do, with commands and config in backticks. A yes may have none."""


def judged_stats(
    monitor: Monitor, guard: Guard, evidence: LiveEvidence, certified_at: float | None = None
) -> dict[str, Any]:
    """`certified_at` is the time of the config's certificate, if the config still matches it."""
    found = evidence.summary(Serving(guard.policy.low, guard.policy.high))
    found |= {"certified": certificate_stands(guard, certified_at)}
    missing = "random" if evidence.goals.missing_at_random else "unknown"
    return with_verdict(monitor.stats(), guard.status(), found, missing)


def certificate_stands(guard: Guard, certified_at: float | None) -> bool:
    """False once any alarm has fired since the certificate was made."""
    return certified_at is not None and not any(
        each["event"] == "alarm" and each["time"] >= certified_at for each in guard.history()
    )


def with_verdict(
    figures: dict[str, Any], guard: dict[str, Any], evidence: dict[str, Any], missing: str
) -> dict[str, Any]:
    """The figures, the guard's status, the evidence and the verdict, as /v1/stats shows them."""
    review = {"missing": missing, **figures["review"]}
    stats = {**figures, "guard": guard, "evidence": evidence, "review": review}
    if message := missing_labels_message(stats):
        warning = {"source": "truth", "code": "missing_labels", "message": message}
        stats["warnings"] = [*stats["warnings"], warning]
    return {"verdict": msgspec.to_builtins(judge(stats)), **stats}


@cache
def state_metric(current: State) -> Metric:
    family = GaugeMetricFamily(
        "keepgate_verdict", "1 for the verdict's state, 0 for the others.", labels=["state"]
    )
    for state in get_args(State):
        family.add_metric([state], state == current)
    return family


def judge(stats: dict[str, Any]) -> Verdict:
    """The verdict by the source that the guard reads, unless true labels show a broken budget."""
    guard = stats["guard"]
    alarmed = guard["alarm"] or guard["alarms"]["kept_error"]["state"] == "contained"
    if alarmed and not guard["inconclusive"]:
        return _from_alarm(stats)
    verdict = _over(stats) or _cannot_tell(stats) or _why_unknown(stats) or _from_evidence(stats)
    return replace(verdict, wrong_to_break=wrong_to_break(stats))


def _goals(stats: dict[str, Any], source: str | None = None) -> dict[str, Any]:
    """The findings on the goals that are about kept answers."""
    found = stats["evidence"].get(source or stats["guard"]["source"], {})
    return {name: each for name, each in found.items() if name != FALLBACK_ERROR}


def _is_current(stats: dict[str, Any]) -> bool:
    return bool(stats["window"]["status"] == "current" and stats["evidence"]["complete"])


def _over(stats: dict[str, Any]) -> Verdict | None:
    judged_by = stats["guard"]["source"]
    for source in (judged_by, "truth") if _is_current(stats) else ():
        for over in filter(None, map(shown_over_limit, _goals(stats, source).values())):
            detail = (
                f"At the thresholds in force, {goal_name(over, source)} is over its limit: "
                f"{describe_finding(over)}."
            )
            headline, notes = (
                "No, this window is over budget",
                warning_messages(stats, "all", "bursts"),
            )
            step = retuning_step()
            if source != judged_by:
                step = retuning_step(" --source truth")
                headline = "No, true labels show that this window is over budget"
                detail += " The guard reads only the cloud; set guard.source: truth to be alarmed."
            elif over["name"] != KEPT_ERROR:
                headline = f"No, {over['name'].removeprefix(MISS)!r} is missed too often"
                goal = f"{over['name'].removeprefix(MISS)}={over['limit']:g}"
                step = retuning_step(f" --max-miss {shlex.quote(goal)}")
            else:
                detail += " The alarm is quiet, so the excess may be past or slight."
            return Verdict(
                "broken", headline, detail, notes + early_warnings(stats), next_step=step
            )
    return None


def _cannot_tell(stats: dict[str, Any]) -> Verdict | None:
    """The labels that came look bad, but the draws without one could explain that."""
    guard, source = stats["guard"], stats["guard"]["source"]
    figures = stats["sources"][source]
    kept = figures["outcomes"]["kept"]
    if not guard["alarm"]:
        if not (_is_current(stats) and guard["limit"] and kept["labels"]):
            return None
        excused = source == "truth" and stats["review"]["missing"] == "random"
        few = (kept["response_rate"] or 1) < LOW_RESPONSE
        if excused or not few or (figures["kept_error_low"] or 0) <= guard["limit"]:
            return None
    detail = (
        f"The {_EVIDENCE[source]} are over the budget, but only {kept['labels']:,} of "
        f"{kept['drawn']:,} sampled kept answers have one, and wrong answers may get one more "
        f"often.{_BIASED_FEEDBACK * (source == 'truth')}"
    )
    notes = [guard["message"]] if guard["alarm"] else []
    notes += [each.text for each in many_complaints(stats)]
    step = HOW_TO_FILL_GAPS[source]
    return Verdict("unsure", "Cannot tell from this feedback", detail, notes, next_step=step)


def _from_evidence(stats: dict[str, Any]) -> Verdict:
    source, limit = stats["guard"]["source"], stats["guard"]["limit"]
    goals, caveats = _goals(stats), list(verdict_caveats(stats))
    if limit is None:
        detail = "The budget is the share of kept answers that may be wrong."
        step = "Add `guard: {limit: 0.05}` to the config, for a verdict and an alarm."
        return _unknown("No error budget is set", detail, step, [each.text for each in caveats])
    kept, missing = goals[KEPT_ERROR], list(missing_answers(stats))
    unproven = [each for each in goals.values() if each["side"] != "within"]
    disagreeing = [each for each in goals.values() if not each["window"]["agrees"]]
    shown = f"{ERROR_NAME[source]} at the thresholds in force"
    if not unproven:
        if disagreeing or wrong_to_break(stats) is not None:
            caveats += missing or [window_disagrees(each, source) for each in disagreeing]
        detail = f"With 95% confidence, {shown} is within the budget: {describe_finding(kept)}."
        if caveats:
            return _qualified(f"The labels put {shown} within the budget.", caveats)
        if source == "cloud":
            detail += " Mistakes that the cloud shares are not seen: only true labels show those."
            return Verdict("holding", "Yes, as far as the cloud can tell", detail)
        return Verdict("holding", "Yes, the budget is holding", detail)

    first = unproven[0]
    more = first["to_settle"]
    more = more if more is None or more < 100 else int(float(f"{more:.2g}"))
    if not first["answered"]:
        outlook = "It has no labels yet."
    elif more is None:
        outlook = "It is so near its limit that more labels may never settle it."
    else:
        unit = _EVIDENCE[source] if first is kept else "labelled cases"
        outlook = f"If that stays, about {more:,} more {unit} will settle it."
    detail = f"Not yet proven: {goal_name(first, source)} is {describe_finding(first)}. {outlook}"
    if first["unanswered"]:
        detail += (
            f" {first['unanswered']:,} of those picked for checking have no answer, and count "
            "against it."
        )
    more = more if first is kept else None
    # From a few errors, the count that would settle it is little more than a guess.
    is_early = kept["answered"] < _LABELS_TO_FORECAST
    step = labelling_step(
        source, None if is_early and (more or 0) > 10 * _LABELS_TO_FORECAST else more
    )
    agreed = not disagreeing and all(each["agrees"] for each in goals.values())
    labelled = kept["answered"] >= _LABELS_TO_AGREE
    if stats["evidence"]["certified"] and agreed and labelled and not caveats:
        detail = f"The certified config is in force, and no alarm has fired. {detail}"
        routine = labelling_step(source)
        step = f"Nothing is wrong; so that a change is noticed, {routine[0].lower()}{routine[1:]}"
        return Verdict(
            "certified", "Certified, and the live labels agree", detail, [], more, next_step=step
        )
    caveats += missing
    looks_within = stats["sources"][source]["kept_error_high"] <= limit
    if looks_within and first is kept and any(each.headline for each in caveats):
        return _qualified(
            f"The labels that came put {ERROR_NAME[source]} within the budget.", caveats
        )
    over = (each["share"] is not None and each["share"] > each["limit"] for each in unproven)
    if any(over) and not is_early:
        step = f"{step[:-1]}, or certify new thresholds with {RETUNE}."
    doubts = [each.text for each in caveats]
    return Verdict("unsure", "Not proven either way", detail, doubts, more, next_step=step)


def _unknown(headline: str, detail: str, step: str, doubts: Sequence[str] = ()) -> Verdict:
    return Verdict("unknown", headline, detail, list(doubts), next_step=step)


def _qualified(detail: str, caveats: list[VerdictCaveat]) -> Verdict:
    caveats = sorted(caveats, key=lambda each: each.headline is None)
    headline = caveats[0].headline or "Within budget, with reservations"
    doubts = [each.text for each in caveats]
    return Verdict("qualified", headline, detail, doubts, next_step=caveats[0].next_step)


def _from_alarm(stats: dict[str, Any]) -> Verdict:
    guard = stats["guard"]
    state: State
    notes = []
    if guard["source"] == "cloud":
        notes.append("The guard's error here is disagreement with the cloud, not with the truth.")
        notes += [each.text for each in true_labels_differ(stats)]
    notes += kept_warnings(stats, "low_response")
    notes += warning_messages(stats, "all", "stale", "rebuilding", "bursts")
    if guard["alarm"]:
        state, headline = "broken", "No, the alarm is firing"
    else:
        state, headline = "defended", "The guard has raised the thresholds"
    step = f"Find what changed, and if it is there to stay, run {RETUNE}."
    if guard["action"] != "adapt":
        step = f"Let the guard keep less with `guard.action: adapt`, or run {RETUNE}."
    return Verdict(state, headline, guard["message"], notes, next_step=step)


def _why_unknown(stats: dict[str, Any]) -> Verdict | None:
    source = stats["guard"]["source"]
    if stats["window"]["status"] != "current":
        detail = " ".join(warning_messages(stats, "all", stats["window"]["status"]))
        return _unknown("Unknown: the figures are not current", detail, WAIT)
    if not stats["evidence"]["complete"]:
        detail = "The labels are being read from the ledger."
        return _unknown("Unknown: the figures are not current", detail, WAIT)
    if not any(stats["decisions"].values()):
        step = "Send requests with `POST /v1/predict`; the API page at `/docs` has examples."
        return _unknown("No decisions in this window yet", "A request starts the figures.", step)
    if not stats["decisions"]["kept"]:
        detail = "The budget is about answers kept on the device, and this window has none."
        step = f"Once some answers are checked, find a threshold with {RETUNE}."
        return _unknown("Nothing is being kept", detail, step)
    if stats["sources"][source]["kept_error"] is None:
        missing = {"truth": "has a label", "cloud": "has been audited"}[source]
        headline, early = f"Unknown: no kept answer {missing}", early_warnings(stats)
        detail = "Only checking a sample of the kept answers can show how many are wrong."
        return _unknown(headline, detail, labelling_step(source), early)
    return None

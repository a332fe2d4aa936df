"""The four answers that every first screen and `keepgate status` show, and the timeline.

Commands and config lines in the text are in backticks.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from keepgate.cascade.timeline import Event
from keepgate.fleet.hub.attention import list_names
from keepgate.guard.next_steps import RETUNE
from keepgate.guard.verdict import Verdict

Tone = Literal["good", "plain", "warn", "bad"]

_NEWS_SECONDS = 86400.0
_STALE_SECONDS = 60.0
_NOTABLE_CHANGE = 0.1
_EVENTS_SHOWN = 2
_TONES: dict[str, Tone] = {
    "holding": "good",
    "certified": "plain",
    "unknown": "plain",
    "broken": "bad",
}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
_FIRING = {
    "kept_error": "errors have risen",
    "calibration": "confidence has drifted",
    "traffic": "the traffic has changed",
}
_RELEASE_EVENTS = {
    "applied": "A new release was put in force",
    "shadowed": "A candidate is tried on live requests, without answering them",
    "promoted": "The candidate was put in force",
    "dropped": "The candidate was dropped",
    "rolled_back": "The release was rolled back",
    "not_rolled_back": "The release could not be rolled back",
    "not_learned": "Learning found nothing better",
}
_SWITCHES = ("applied", "promoted", "rolled_back")
_WARNINGS = {
    "ledger_failing": ("The ledger is failing", "Mend the disk or database at `ledger.url`."),
    "unrecorded": (
        "Some decisions were not recorded",
        "Check the disk or database at `ledger.url`.",
    ),
    "ledger_incident": (
        "The ledger had an incident",
        "Check the disk or database at `ledger.url`.",
    ),
    "clock_jumped": ("The clock has jumped", "Check the machine's time with `timedatectl`."),
    "hub_failing": (
        "The hub gets no reports",
        "Check `hub.url` and `hub.key_file`, and that the hub is up.",
    ),
}
_TRY_CLOUD = (
    "Find out why with `keepgate check --cloud`; requests return to the cloud by themselves."
)
TRY_PROVIDER = "Check the provider's status page, and the URL given to `keepgate proxy`."
_CLOUD_TROUBLE = {
    "cloud_over_spend": (
        "The spend cap is used up",
        "Raise `cloud.spend.limit`, or wait for the next period.",
    ),
    "cloud_over_share": (
        "More answers need the cloud than its share allows",
        "Raise `cloud.max_share`.",
    ),
    "cloud_over_rate": (
        "More answers need the cloud than its rate allows",
        "Raise `cloud.max_per_second`.",
    ),
    "cloud_spend_unknown": (
        "The cloud is not asked, since the ledger cannot say what has been spent",
        "Mend the disk or database at `ledger.url`.",
    ),
    "cloud_busy": ("Too many calls to the cloud are waiting", "Raise `cloud.max_in_flight`."),
    "cloud_rejected": ("The cloud refuses the requests as bad", _TRY_CLOUD),
    "cloud_unauthorized": (
        "The cloud refuses the gateway's key",
        "Renew the key, and try it with `keepgate check --cloud`.",
    ),
    "cloud_quota_exhausted": (
        "The account's quota at the cloud is used up",
        "Raise the quota at the provider, and try it with `keepgate check --cloud`.",
    ),
}


@dataclass(frozen=True, slots=True)
class Answer:
    question: str
    headline: str
    detail: str = ""
    notes: Sequence[str] = ()
    tone: Tone = "plain"


@dataclass(frozen=True, slots=True)
class Problem:
    """Something that is wrong now, whatever the verdict is."""

    headline: str
    detail: str
    next_step: str


@dataclass(frozen=True, slots=True)
class Status:
    """The four answers for one cascade."""

    name: str | None
    state: str
    """The verdict's state."""
    budget: Answer
    local: Answer
    changes: Answer
    next_step: Answer
    problems: Sequence[Problem] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class StatusReply:
    """The four answers for each cascade. Commands and config lines are in backticks."""

    role: Literal["gateway", "hub", "proxy"]
    cascades: list[Status]


def status_of(
    name: str | None,
    verdict: Verdict,
    local: Answer | None = None,
    changes: Answer | None = None,
    problems: Sequence[Problem] = (),
) -> Status:
    tone = _TONES.get(verdict.state, "warn")
    steps = [each.next_step for each in problems]
    steps.insert(0 if tone == "bad" else len(steps), verdict.next_step or "")
    first, *others = list(dict.fromkeys(filter(None, steps))) or ["Nothing."]
    urgency: Tone = "warn" if problems and tone != "bad" else tone
    return Status(
        name,
        verdict.state,
        Answer("Is the budget holding?", verdict.headline, verdict.detail, verdict.doubts, tone),
        local or local_answer(None, 0),
        changes or _changes("Unknown"),
        Answer("What should I do?", first, "", others, urgency),
        problems,
    )


def ago(seconds: float) -> str:
    return "just now" if seconds < 2 else f"{duration(seconds)} ago"


def duration(seconds: float) -> str:
    unit, size = next((u for u in _UNITS if seconds >= 2 * u[1] or seconds == u[1]), _UNITS[-1])
    amount = max(round(seconds / size), 1)
    return f"{amount:,} {unit}{'s' * (amount != 1)}"


def _percent(share: float) -> str:
    """Never rounds to all or to none."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 0.001), 0.999):.1%}"


def money(amount: float) -> str:
    return f"{amount:,.2f}" if abs(amount) >= 0.1 or not amount else f"{amount:.2g}"


def local_answer(
    kept: int | None, requests: int, when: str = "so far", notes: Sequence[str] = ()
) -> Answer:
    question = "How much stays on the device?"
    if kept is None or not requests:
        return Answer(question, "Unknown" if kept is None else "No requests yet")
    detail = (
        f"{kept:,} of {requests:,} requests {when} got the device's own answer, without the cloud."
    )
    return Answer(question, f"{_percent(kept / requests)} is kept", detail, notes)


def gateway_local(
    stats: dict[str, Any], recent: dict[str, Any] | None, has_cloud: bool, proxied: bool
) -> Answer:
    if (savings := stats["savings"]) is None:
        return local_answer(None, 0)
    if (amount := savings["money_saved"]) is not None:
        worth = f", worth {money(amount)}"
    elif proxied:
        worth = "; the model's price is unknown"
    else:
        worth = "; set `cloud.spend.per_call` to see the money"
    notes = [f"That saved {savings['calls_saved']:,} cloud calls{worth}."]
    if not has_cloud:
        notes = ["No cloud is configured, so no call is saved."]
    answer = local_answer(savings["kept"], savings["requests"], notes=notes)
    if not (recent and savings["requests"]) or (now := recent["kept_share"]) is None:
        return answer
    notes = [*notes, f"Now: {_percent(now)} of the latest {recent['decisions']:,}."]
    if abs(now - savings["kept_share"]) > _NOTABLE_CHANGE:
        headline = f"{_percent(now)} now, {_percent(savings['kept_share'])} so far"
        answer = replace(answer, headline=headline)
    return replace(answer, notes=notes)


def hub_local(stats: dict[str, Any]) -> Answer:
    counts = stats["decisions"]
    when = f"in the last {duration(stats['window']['seconds'])}"
    note = "Each saved a cloud call, unless it was audited. Only the devices know the prices."
    return local_answer(counts["kept"], sum(filter(None, counts.values())), when, [note])


def _changes(
    headline: str, detail: str = "", notes: Sequence[str] = (), tone: Tone = "plain"
) -> Answer:
    return Answer("Has anything changed?", headline, detail, notes, tone)


def changes_answer(
    events: Sequence[Event],
    problems: Sequence[Problem],
    now: float,
    firing: Sequence[str] = (),
    calm: str = "",
) -> Answer:
    """`events` are the latest first. `calm` is said while nothing is wrong."""
    news = [each for each in events if now - each.time < _NEWS_SECONDS]
    notes = [
        f"{_describe_event(each)}, {ago(now - each.time)}."
        for each in (news or events[:1])[:_EVENTS_SHOWN]
    ]
    found = [*firing, *(each.headline[0].lower() + each.headline[1:] for each in problems)]
    if found:
        first, *others = found
        also = f"Also, {'; '.join(others)}." if others else ""
        return _changes(f"Yes: {first}", also, notes, "warn")
    return _changes("Yes, in the last day" if news else "No change seen", calm, notes)


def _describe_event(event: Event) -> str:
    where = f" on {list_names(event.devices)}" if event.devices else ""
    more = f" and {len(event.changes) - 1} more" if len(event.changes) > 1 else ""
    return event.title + where + (f" ({event.changes[0]}{more})" if event.changes else "")


def cascade_changes(
    stats: dict[str, Any],
    events: Sequence[Event],
    problems: Sequence[Problem],
    now: float,
    news: Sequence[str] = (),
) -> Answer:
    alarms = stats["guard"]["alarms"]
    firing = [text for name, text in _FIRING.items() if alarms[name]["since"] is not None]
    source = "cloud" if stats["autopilot"] else stats["guard"]["source"]
    figures, against = stats["sources"][source], " against the cloud" * (source == "cloud")
    calm = "Drift in confidence shows only once answers are checked."
    if figures["ece"] is not None:
        calm = (
            f"Confidence is off by {figures['ece']:.1%} on average (calibration error{against}); "
            f"chance alone would give {figures['ece_noise_floor']:.1%}."
        )
    return changes_answer(events, problems, now, [*news, *firing], calm)


def warning_problems(stats: dict[str, Any]) -> Iterator[Problem]:
    for each in stats["warnings"]:
        if found := _WARNINGS.get(each["code"]):
            yield Problem(found[0], each["message"].removeprefix(f"{found[0]}: "), found[1])


def gateway_problems(stats: dict[str, Any], recent: dict[str, Any] | None) -> Iterator[Problem]:
    if error := stats["config_error"]:
        detail = f"The last good one is in force: {error}"
        yield Problem(
            "The config on disk was refused",
            detail,
            "Correct the config until `keepgate check` passes.",
        )
    yield from warning_problems(stats)
    if recent and recent["foreign"]:
        detail = "They are unlike those that the release in force was fitted on, so none is kept."
        step = f"If such inputs are there to stay, label some and run {RETUNE}."
        switches = [
            each for each in (stats["sets"] or {}).get("history", ()) if each["event"] in _SWITCHES
        ]
        if switches and switches[-1]["event"] != "rolled_back":
            step = (
                "If the traffic from before the last release is back, run `keepgate rollback`, or "
                "else `keepgate learn --write`."
            )
        yield Problem("Many inputs are unfamiliar", detail, step)


def cloud_problem(
    cloud: dict[str, Any],
    trouble: dict[str, Any] | None,
    policy: dict[str, Any],
    now: float,
    proxied: bool,
) -> Problem | None:
    """Why escalations get no answer. `trouble` is what the latest decisions show."""
    if not cloud["configured"]:
        return None
    spend, failure = cloud["spend"], cloud["last_failure"]
    spent = spend["spent"] / spend["limit"] if spend and spend["spent"] and spend["limit"] else 0
    answered_since = trouble and (cloud["last_answer_time"] or 0) > trouble["time"]
    if spent >= 1:
        last: dict[str, Any] = {"reason": "cloud_over_spend", "time": now}
    elif cloud["breaker"] != "closed" and failure:
        last = failure
    elif trouble and not (answered_since and trouble["outage"]):
        last = trouble
    else:
        return None
    reason = last["reason"]
    headline, step = _CLOUD_TROUBLE.get(reason, ("The cloud is not answering", _TRY_CLOUD))
    if reason == "cloud_not_configured":
        return None
    cause = ""
    if reason == "cloud_over_spend" and spent < 1:
        headline, step = (
            "The spend cap is pacing the calls",
            "Raise `cloud.spend.limit` or `cloud.spend.head_start`.",
        )
        cause = (
            f"{math.floor(100 * spent)}% is spent, and the rest is released evenly over the "
            f"{spend['per']}. "
        )
    elif answered_since and last is trouble and reason not in _CLOUD_TROUBLE:
        headline = "The cloud often fails to answer"
    if now - last["time"] > _STALE_SECONDS:
        cause += f"That was so when it was last needed, {ago(now - last['time'])}. "
    if proxied:
        detail = f"{cause}Callers get its errors as they are."
        return Problem("Calls to the provider fail", detail, TRY_PROVIDER)
    instead = "no answer (abstained)"
    if policy["low"] not in (None, policy["high"]):
        instead = (
            f"the edge's answer if its confidence is at least {policy['low']:.4g} (fallback), and "
            f"otherwise {instead}"
        )
    return Problem(
        headline,
        f"{cause}In place of the cloud's answer, callers get {instead}. The budget does not "
        "cover these.",
        step,
    )


def gateway_timeline(recorded: Sequence[Event], steps: Sequence[dict[str, Any]]) -> list[Event]:
    """The latest first. `steps` are the releases'; an edit that one of them made is listed once."""
    events, since = [], 0.0
    for each in recorded:
        if each.changes:
            made = (s for s in steps if since < s["time"] <= each.time and s["event"] in _SWITCHES)
            told = {change.partition(": ")[0] for step in made for change in step["changes"]}
            left = [change for change in each.changes if change.partition(": ")[0] not in told]
            since, each = each.time, msgspec.structs.replace(each, changes=left)
            if not left:
                continue
        events.append(each)
    events += [
        Event(
            s["time"],
            "release",
            _RELEASE_EVENTS[s["event"]]
            + " automatically" * (s["automatic"] and s["event"] in _SWITCHES),
            s["reason"],
            s["changes"],
        )
        for s in steps
    ]
    return latest_first(events)


def rollout_events(rollout: dict[str, Any]) -> Iterator[Event]:
    name = f"The rollout of {rollout['bundle']}"
    yield Event(rollout["started"], "release", f"{name} began")
    if rollout["state"] != "running":
        yield Event(rollout["since"], "release", f"{name} is {rollout['state']}", rollout["reason"])


def latest_first(events: Sequence[Event]) -> list[Event]:
    return sorted(events, key=lambda each: each.time)[::-1]

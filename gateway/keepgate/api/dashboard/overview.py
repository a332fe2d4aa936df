"""Everything that a gateway's dashboard draws, gathered for one poll."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keepgate.api.dashboard import status
from keepgate.api.dashboard.status import Status, status_of
from keepgate.cascade.setup import Setup
from keepgate.core import clock
from keepgate.core.decision import Decision
from keepgate.core.errors import KeepgateError, RequestError, Unavailable
from keepgate.core.policy import NEVER, REASON_NAMES, Evidence, Policy, Reason, decide
from keepgate.guard.next_steps import WAIT, for_cascade
from keepgate.guard.status import time_to_detect
from keepgate.guard.verdict import Verdict
from keepgate.ledger.protocol import Ledger
from keepgate.monitor.figures import LABEL_SOURCES
from keepgate.monitor.monitor import Monitor
from keepgate.monitor.rows import THRESHOLDS
from keepgate.service import Service

VERDICT_TIMEOUT = 3
HISTORY_POINTS = 24
"""Each point is judged on its own labels, so more points would only mean wider bands."""
_LABELS_PER_POINT = 50
RECENT_DECISIONS = 200
_RECENT_ESCALATIONS = 20
"""The latest escalations, by which the cloud's state is judged."""
_IN_A_ROW = 5
_MIN_FOREIGN = 5
_FOREIGN_SHARE = 0.25
"""Well above the share of usual inputs that a novelty check flags, which is 5% or so."""
_INPUT_VETOES = {
    REASON_NAMES[reason] for reason in (Reason.NOVEL_INPUT, Reason.EDGE_WARNING, Reason.EDGE_FAILED)
}
"""Vetoes that no change of the policy lifts."""


def recent(setup: Setup, ledger: Ledger, now: float) -> dict[str, Any] | None:
    """What is happening now, which the window's averages can hide. Blocks.

    None if the window has no decisions, or they cannot be read.
    """
    since = now - setup.config.monitor.window
    try:
        latest = [
            each for each in ledger.latest(setup.scope, RECENT_DECISIONS) if each.time >= since
        ]
        if not latest or (first := ledger.first_sequence(setup.scope, since)) is None:
            return None
        oldest = ledger.decisions_after(first - 1, 1, scope=setup.scope)
    except Unavailable:
        return None
    novel = sum(each.reason == REASON_NAMES[Reason.NOVEL_INPUT] for each in latest)
    return {
        "began": min(each.time for each in [*latest, *(each for _, each in oldest)]),
        "decisions": len(latest),
        "kept_share": _kept_now(setup, latest),
        "foreign": novel >= max(_MIN_FOREIGN, _FOREIGN_SHARE * len(latest)),
        "cloud_trouble": cloud_trouble(latest),
    }


def _kept_now(setup: Setup, latest: Sequence[Decision]) -> float | None:
    """The share that the policy in force keeps, so a move shows before any new traffic does."""
    if setup.autopilot is not None:
        # Its audits are not kept either.
        return sum(each.outcome == "kept" for each in latest) / len(latest)
    confidence, raw, margin = np.array(
        [(each.confidence, each.raw_confidence, each.margin) for each in latest], dtype=float
    ).T
    evidence = Evidence(
        confidence,
        raw,
        [each.edge_prediction for each in latest],
        margin,
        flagged=np.array([each.reason in _INPUT_VETOES for each in latest]),
        names=setup.edge.kind.names,
    )
    try:
        return float(np.mean(decide(setup.guard.policy, evidence) == Reason.CONFIDENT))
    except RequestError:
        return None


def cloud_trouble(latest: Sequence[Decision]) -> dict[str, Any] | None:
    """None if the cloud is well. Trouble is five failures in a row, or half of the latest."""
    awaited = (each for each in latest if each.cloud_failure not in ("caller_left", "cancelled"))
    asked = [each for each in awaited if each.cloud_drawn and each.outcome != "kept"][
        -_RECENT_ESCALATIONS:
    ]
    failed = [each for each in asked if each.cloud_failure is not None]
    last = [each.cloud_failure for each in asked[-_IN_A_ROW:]]
    if not any(last) or not (all(last) or 2 * len(failed) >= len(asked)):
        return None
    [(reason, _)] = Counter(filter(None, last)).most_common(1)
    until = [each.cloud_failure for each in asked if each.time <= failed[-1].time]
    # One answer ends an outage, but says little of a cloud that fails now and then.
    outage = all(until[-_IN_A_ROW:])
    if outage and asked[-1].cloud_failure is None:
        return None
    return {"reason": reason, "time": failed[-1].time, "outage": outage}


async def statuses(service: Service) -> list[Status]:
    return await asyncio.gather(*(_status_in_time(service, name) for name in service.names))


def not_running(name: str, cause: str) -> Status:
    step = "Correct the config until `keepgate check` passes."
    return status_of(name, Verdict("unknown", "This cascade is not running", cause, next_step=step))


async def _status_in_time(service: Service, name: str) -> Status:
    try:
        async with asyncio.timeout(VERDICT_TIMEOUT):
            found: Status = (await first_screen(service, name))["status"]
            return found
    except TimeoutError:
        headline = "Unknown: its figures are slow to come"
        return status_of(name, Verdict("unknown", headline, "", next_step=WAIT))
    except KeepgateError as error:
        return not_running(name, service.problems.get(name) or str(error))


async def first_screen(service: Service, name: str, proxied: bool = False) -> dict[str, Any]:
    """`proxied`: the cascade is a proxy's task, so it has no `cloud` section to advise on."""
    cascade = service.cascade(name)
    stats, now, cloud = await service.stats(name), clock.now(), cascade.link.health()
    latest = await asyncio.to_thread(recent, cascade.setup, service.ledger, now)
    recorded = await asyncio.to_thread(cascade.timeline.read)
    timeline = status.gateway_timeline(recorded, (stats["sets"] or {}).get("history", ()))
    trouble = latest and latest["cloud_trouble"]
    cloud_problem = status.cloud_problem(cloud, trouble, stats["policy"], now, proxied)
    problems = [*filter(None, [cloud_problem]), *status.gateway_problems(stats, latest)]
    if service.named:
        problems = [replace(p, next_step=for_cascade(p.next_step, name) or "") for p in problems]
    local = status.gateway_local(stats, latest, cloud["configured"], proxied)
    changes = status.cascade_changes(stats, timeline, problems, now)
    return {
        "time": now,
        "stats": stats,
        "status": status_of(name, Verdict(**stats["verdict"]), local, changes, problems),
        "timeline": timeline,
        "cloud": cloud,
        "cloud_problem": cloud_problem,
        "recent": latest,
    }


async def overview(service: Service, name: str, proxied: bool) -> dict[str, Any]:
    cascade, shown = service.cascade(name), await first_screen(service, name, proxied)
    setup, stats = cascade.setup, shown["stats"]
    return {
        **shown,
        "form": setup.edge.kind.review(None)["form"],
        "audits": cascade.auditor.health(),
        "latency": cascade.path.request_metrics.latency(),
        "threshold_steps": THRESHOLDS,
        "policy_rules": _rules(setup.config.policy),
        "pace": _pace(setup, stats),
        **await asyncio.to_thread(charts_of, setup.monitor),
    }


def charts_of(monitor: Monitor) -> dict[str, Any]:
    """Blocks."""
    sources = monitor.stats()["sources"]
    labels = max(sources[source]["labels"] for source in LABEL_SOURCES)
    return {
        "history": monitor.history(min(max(labels // _LABELS_PER_POINT, 4), HISTORY_POINTS)),
        "latest": {source: monitor.latest(source) for source in LABEL_SOURCES},
        "reliability": monitor.reliability(),
        "no_slice": monitor.unsliced(),
        "histogram": monitor.histogram(),
    }


def _rules(policy: Policy) -> dict[str, str]:
    """All of the policy but its two thresholds, each as a value for the config."""
    rules = policy.model_dump(exclude={"low", "high"}, exclude_defaults=True)
    if policy.always_escalate:
        rules["always_escalate"] = sorted(policy.always_escalate)
    if by_class := policy.high_by_class:
        rules["high_by_class"] = {k: "never" if v == NEVER else v for k, v in by_class.items()}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in rules.items()}


def _pace(setup: Setup, stats: dict[str, Any]) -> dict[str, Any]:
    """How soon the guard would notice trouble: as labels arrive, and as `review.per_day` plans."""
    guard, review = setup.config.guard, setup.config.review
    figures, traffic = stats["sources"][guard.source], stats["decisions_per_day"]
    decisions = sum(filter(None, stats["decisions"].values()))

    def forecast(kept_in_window: int | None, per_day: float | None) -> dict[str, Any]:
        daily = per_day * kept_in_window / decisions if per_day and kept_in_window else None
        together = stats["guard"]["draws_per_episode"]
        wait = time_to_detect(guard, figures["kept_error"], daily, together)
        return {**wait, "kept_labels_per_day": daily}

    planned = None
    if review.per_day and traffic and guard.source == "truth":
        planned = forecast(stats["decisions"]["kept"], min(review.per_day, review.rate * traffic))
    return {
        "per_day": review.per_day,
        "review_chance": setup.monitor.review_probability(review),
        "observed": forecast(figures["outcomes"]["kept"]["labels"], traffic),
        "planned": planned,
    }

"""Everything that the page draws, gathered for one poll."""

import asyncio
import json
from typing import Any

from keepgate.app.service import Service
from keepgate.cascade.setup import Setup
from keepgate.core import clock
from keepgate.core.policy import NEVER, Policy
from keepgate.guard.forecast import time_to_detect
from keepgate.http.dashboard.recent import recent
from keepgate.monitor.rows import THRESHOLDS

HISTORY_POINTS = 24
"""Each point is judged on its own labels, so more points would only mean wider bands."""


async def overview(service: Service, name: str) -> dict[str, Any]:
    cascade = service.cascade(name)
    stats, setup = await service.stats(name), cascade.setup
    return {
        "time": clock.now(),
        "form": setup.edge.kind.review(None)["form"],
        "stats": stats,
        "verdict": stats["verdict"],
        "cloud": cascade.link.health(),
        "audits": cascade.auditor.health(),
        "latency": cascade.path.counters.latency(),
        "guard_history": setup.guard.history(),
        "threshold_steps": THRESHOLDS,
        "policy_rules": _rules(setup.config.policy),
        "recent": await asyncio.to_thread(recent, setup, service.ledger, clock.now()),
        **await asyncio.to_thread(_computed, setup, stats),
    }


def _rules(policy: Policy) -> dict[str, str]:
    """All of the policy but its two thresholds, each as a value for the config."""
    rules = policy.model_dump(exclude={"low", "high"}, exclude_defaults=True)
    if policy.always_escalate:
        rules["always_escalate"] = sorted(policy.always_escalate)
    if by_class := policy.high_by_class:
        rules["high_by_class"] = {k: "never" if v == NEVER else v for k, v in by_class.items()}
    return {key: json.dumps(value, ensure_ascii=False) for key, value in rules.items()}


def _computed(setup: Setup, stats: dict[str, Any]) -> dict[str, Any]:
    return {
        "history": setup.monitor.history(HISTORY_POINTS),
        "reliability": setup.monitor.reliability(),
        "no_slice": setup.monitor.unsliced(),
        "histogram": setup.monitor.histogram(),
        "pace": _pace(setup, stats),
    }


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
        "review_chance": setup.monitor.review_chance(review),
        "observed": forecast(figures["outcomes"]["kept"]["labels"], traffic),
        "planned": planned,
    }

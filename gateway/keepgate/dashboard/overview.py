"""Everything that the page draws, gathered for one poll."""

import asyncio
import time
from typing import Any

from keepgate.cascade.service import Service
from keepgate.cascade.setup import Setup
from keepgate.dashboard.verdict import judge
from keepgate.guard.forecast import time_to_detect
from keepgate.monitor.fold import THRESHOLDS

HISTORY_POINTS = 24
"""Each point is judged on its own labels, so more points would only mean wider bands."""


async def overview(service: Service) -> dict[str, Any]:
    stats, setup = await service.stats(), service.setup
    return {
        "time": time.time(),
        "task": setup.config.edge.task,
        "stats": stats,
        "verdict": judge(stats),
        "cloud": service.link.health(),
        "audits": service.auditor.health(),
        "latency": service.path.counters.latency(),
        "ledger": {"problem": service.recorder.problem, "unrecorded": service.recorder.unrecorded},
        "guard_history": setup.guard.history(),
        "threshold_steps": THRESHOLDS,
        **await asyncio.to_thread(_computed, setup, stats),
    }


def _computed(setup: Setup, stats: dict[str, Any]) -> dict[str, Any]:
    return {
        "history": setup.monitor.history(HISTORY_POINTS),
        "reliability": setup.monitor.reliability(),
        "histogram": setup.monitor.histogram(),
        "pace": _pace(setup, stats),
    }


def _pace(setup: Setup, stats: dict[str, Any]) -> dict[str, Any]:
    """How soon the guard would notice trouble: as labels arrive, and as `review.per_day` plans."""
    config, monitor = setup.config, setup.monitor
    figures = stats["sources"][config.guard.source]
    decisions, per_day = sum(filter(None, stats["decisions"].values())), monitor.decisions_per_day()

    def forecast(kept_labels_in_window: float) -> dict[str, Any]:
        daily = per_day * kept_labels_in_window / decisions if per_day and decisions else None
        found = time_to_detect(config.guard, figures["kept_error"], daily)
        return {**found, "kept_labels_per_day": daily}

    chance = monitor.review_chance(config.review)
    planning = config.review.per_day is not None and config.guard.source == "truth"
    return {
        "per_day": config.review.per_day,
        "review_chance": chance,
        "observed": forecast(figures["outcomes"]["kept"]["labels"]),
        "planned": forecast(chance * (stats["decisions"]["kept"] or 0)) if planning else None,
    }

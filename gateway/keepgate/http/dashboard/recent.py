"""What is happening now, which the window's averages can hide.

It is read from the ledger's latest decisions, so every replica shows the same.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from keepgate.cascade.setup import Setup
from keepgate.core.decision import Decision
from keepgate.core.errors import RequestError, Unavailable
from keepgate.core.policy import REASON_NAMES, Evidence, Reason, decide
from keepgate.ledger.protocol import Ledger

DECISIONS = 200
_QUESTIONS = 20
"""The latest escalations, by which the cloud's state is judged."""
_IN_A_ROW = 5
_LEAST_FOREIGN = 5
_FOREIGN_SHARE = 0.25
"""Well above the share of usual inputs that a novelty check flags, which is 5% or so."""
_OF_THE_INPUT = {
    REASON_NAMES[reason] for reason in (Reason.NOVEL_INPUT, Reason.EDGE_WARNING, Reason.EDGE_FAILED)
}
"""Vetoes that no change of the policy lifts."""


def recent(setup: Setup, ledger: Ledger, now: float) -> dict[str, Any] | None:
    """None if the window has no decisions, or they cannot be read. Blocks."""
    since = now - setup.config.monitor.window
    try:
        latest = [each for each in ledger.latest(setup.scope, DECISIONS) if each.time >= since]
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
        "novel_share": novel / len(latest),
        "foreign": novel >= max(_LEAST_FOREIGN, _FOREIGN_SHARE * len(latest)),
        "cloud_trouble": cloud_trouble(latest),
    }


def _kept_now(setup: Setup, latest: Sequence[Decision]) -> float | None:
    """The share that the policy in force keeps, so a move shows before any new traffic does."""
    confidence, raw, margin = np.array(
        [(each.confidence, each.raw_confidence, each.margin) for each in latest], dtype=float
    ).T
    evidence = Evidence(
        confidence,
        raw,
        [each.edge_prediction for each in latest],
        margin,
        flagged=np.array([each.reason in _OF_THE_INPUT for each in latest]),
        names=setup.edge.kind.names,
    )
    try:
        return float(np.mean(decide(setup.guard.policy, evidence) == Reason.CONFIDENT))
    except RequestError:
        return None


def cloud_trouble(latest: Sequence[Decision]) -> dict[str, Any] | None:
    """Unless the last few escalations were answered: they all failed, or half of the latest did."""
    awaited = (each for each in latest if each.cloud_failure != "caller_left")
    asked = [each for each in awaited if each.cloud_drawn and each.outcome != "kept"][-_QUESTIONS:]
    failed = [each for each in asked if each.cloud_failure is not None]
    last = [each.cloud_failure for each in asked[-_IN_A_ROW:]]
    if not any(last) or not (all(last) or 2 * len(failed) >= len(asked)):
        return None
    [(reason, _)] = Counter(filter(None, last)).most_common(1)
    outcomes = Counter(each.outcome for each in failed)
    return {
        "reason": reason,
        "time": failed[-1].time,
        "asked": len(asked),
        "fallback": outcomes["fallback"],
        "abstained": outcomes["abstained"],
    }

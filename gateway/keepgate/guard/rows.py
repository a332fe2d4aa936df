"""Decisions as the arrays that the guard computes on."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepgate.core.decision import Decision
from keepgate.core.policy import REASON_NAMES, Policy, Reason
from keepgate.guard.settings import GuardSettings
from keepgate.kinds.compare import answer_names, compare

Rows = NDArray[np.void]
Mask = NDArray[np.bool_]

_DECISION = [
    ("time", "<f8"),
    ("confidence", "<f8"),
    ("chance", "<f4"),
    ("kept", "?"),
    ("escalated", "?"),
    ("vetoed", "?"),
    ("class_held", "?"),  # Under its class's own threshold: it may fall back, but is never kept.
]
TRAFFIC = np.dtype(_DECISION)
LABEL = np.dtype(
    [
        *_DECISION,
        ("id", "<u8"),
        ("wrong", "?"),
        ("stake", "<f4"),
        # Whether each alarm has bet on this label since it last started afresh.
        ("kept_error", "?"),
        ("calibration", "?"),
    ]
)

_UNVETOED = frozenset(REASON_NAMES[: Reason.LOW_CONFIDENCE + 1])


def pick(rows: Rows, which: Mask) -> Rows:
    """`rows[which]`, which numpy does many times more slowly on records."""
    return rows.compress(which)


def join(first: Rows, second: Rows) -> Rows:
    return np.frombuffer(bytearray(first.tobytes() + second.tobytes()), first.dtype)


def in_time_order(rows: Rows) -> Rows:
    return rows.take(np.argsort(rows["time"], kind="stable"))


def servable(rows: Rows, low: float) -> Mask:
    """The answers that this `low` would serve in an outage."""
    mask: Mask = ~rows["vetoed"] & (rows["confidence"] >= low)
    return mask


def keepable(rows: Rows, high: float) -> Mask:
    """The answers that this `high` would keep."""
    mask: Mask = servable(rows, high) & ~rows["class_held"]
    return mask


def traffic_rows(
    decisions: Sequence[Decision],
    settings: GuardSettings,
    policy: Policy,
    dtype: np.dtype[np.void] = TRAFFIC,
) -> Rows:
    rows = np.zeros(len(decisions), dtype)
    rows["time"] = [d.time for d in decisions]
    rows["confidence"] = np.array([d.confidence for d in decisions], dtype=np.float64)
    if settings.source == "truth":
        rows["chance"] = [d.review_chance for d in decisions]
    else:
        rows["chance"] = [d.cloud_chance for d in decisions]
    rows["kept"] = [d.outcome == "kept" for d in decisions]
    rows["escalated"] = [d.outcome == "escalated" for d in decisions]
    rows["vetoed"] = [d.reason not in _UNVETOED for d in decisions]
    if by_class := policy.high_by_class:
        rows["class_held"] = rows["confidence"] < [
            max((by_class.get(name, 0.0) for name in answer_names(d.edge_prediction)), default=0.0)
            for d in decisions
        ]
    return rows


def label_of(decision: Decision, source: str) -> Any:
    """What the edge answer is judged against; None unless the decision was drawn at random."""
    if source == "truth":
        return decision.label if decision.review and decision.review_chance > 0 else None
    return decision.cloud_prediction if decision.cloud_drawn and decision.cloud_chance > 0 else None


def label_rows(decisions: Sequence[Decision], settings: GuardSettings, policy: Policy) -> Rows:
    """Labelled decisions in the order they were made, which says nothing about their labels."""
    rows = traffic_rows(decisions, settings, policy, LABEL)
    digests = b"".join([blake2b(d.id.encode(), digest_size=8).digest() for d in decisions])
    rows["id"] = np.frombuffer(digests, "<u8")
    results = [compare(d.edge_prediction, label_of(d, settings.source)) for d in decisions]
    by_tool = settings.correctness == "tool"
    wrong = {each: not (each.correct_tool if by_tool else each.correct) for each in set(results)}
    rows["wrong"] = [wrong[result] for result in results]
    # Decisions of one batch may share a time.
    return rows.take(np.lexsort((rows["id"], rows["time"])))

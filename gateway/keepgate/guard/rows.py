"""Decisions as the arrays that the guard computes on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepgate.core.decision import Decision
from keepgate.core.judgement import Grade, Judgement
from keepgate.core.policy import Policy
from keepgate.guard.settings import GuardSettings
from keepgate.monitor.sources import CHANCE_FIELD, UNVETOED, drawn_judgement, was_drawn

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
    ("episode", "<u4"),  # A hash of its name; 0 for none.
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


def hashed(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(), digest_size=4).digest(), "little")


def id_hashes(decisions: Sequence[Decision]) -> NDArray[np.uint64]:
    digests = b"".join([blake2b(d.id.encode(), digest_size=8).digest() for d in decisions])
    return np.frombuffer(digests, "<u8")


def widened(rows: Rows, dtype: np.dtype[np.void]) -> Rows:
    """Rows of an earlier format, with zeros in the fields that it lacked."""
    wide = np.zeros(len(rows), dtype)
    for name in rows.dtype.names or ():
        wide[name] = rows[name]
    return wide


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


_ASSUMED_WRONG = Judgement(Grade.WRONG, "guard", names=None)


def cautious_judgement(decision: Decision, source: str) -> Judgement | None:
    """Where the cloud's answer was called wrong and the edge gave another, the edge's is unjudged.

    It counts as wrong here. Both often are, so leaving it out would certify unsafe thresholds.
    """
    if source == "truth" and decision.judgement is None and decision.cloud_judgement is not None:
        return _ASSUMED_WRONG if was_drawn(decision, source) else None
    return drawn_judgement(decision, source)


@dataclass(frozen=True, slots=True)
class RowMaker:
    settings: GuardSettings
    policy: Policy
    names: Callable[[Any], Sequence[str]]
    """The names in an answer, which `policy.high_by_class` goes by."""

    def traffic(self, decisions: Sequence[Decision], dtype: np.dtype[np.void] = TRAFFIC) -> Rows:
        rows = np.zeros(len(decisions), dtype)
        rows["time"] = [d.time for d in decisions]
        rows["confidence"] = np.array([d.confidence for d in decisions], dtype=np.float64)
        rows["chance"] = list(map(attrgetter(CHANCE_FIELD[self.settings.source]), decisions))
        rows["kept"] = [d.outcome == "kept" for d in decisions]
        rows["escalated"] = [d.outcome == "escalated" for d in decisions]
        rows["vetoed"] = [d.reason not in UNVETOED for d in decisions]
        episodes = [d.episode for d in decisions]
        if hashes := {name: hashed(name) for name in set(episodes) if name is not None}:
            rows["episode"] = [0 if name is None else hashes[name] for name in episodes]
        if self.policy.high_by_class:
            own_high = [self._class_threshold(d.edge_prediction) for d in decisions]
            rows["class_held"] = rows["confidence"] < own_high
        return rows

    def labels(self, decisions: Sequence[Decision]) -> Rows:
        """Labelled decisions in the order they were made, which says nothing about their labels."""
        rows = self.traffic(decisions, LABEL)
        rows["id"] = id_hashes(decisions)
        by_tool = self.settings.correctness == "tool"
        wrong = {each: not (each.correct_tool if by_tool else each.correct) for each in Grade}
        judgements = [cautious_judgement(d, self.settings.source) for d in decisions]
        rows["wrong"] = [wrong[each.grade] for each in judgements if each is not None]
        # Decisions of one batch may share a time.
        return rows.take(np.lexsort((rows["id"], rows["time"])))

    def _class_threshold(self, answer: Any) -> float:
        names = () if answer is None else self.names(answer)
        return max((self.policy.high_by_class.get(name, 0.0) for name in names), default=0.0)

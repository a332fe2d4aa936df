"""Reads the ledger's logs into batches, and turns those into the arrays that the alarms use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from operator import attrgetter
from typing import Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from keepgate.core.decision import Decision, Grade, Judgement, Scope
from keepgate.core.policy import Policy
from keepgate.guard.settings import GuardSettings
from keepgate.ledger.protocol import DecisionLog, StateStore
from keepgate.monitor.bursts import input_fingerprint
from keepgate.monitor.evidence import Rows, short_hash
from keepgate.monitor.follower import LogChunk
from keepgate.monitor.sources import PROBABILITY_FIELD, UNVETOED, drawn_judgement, was_drawn
from keepgate_calibrators.scores import Bools

# The columns are a stored format.
_DECISION = [
    ("time", "<f8"),
    ("confidence", "<f8"),
    ("chance", "<f4"),  # The probability with which the decision was drawn for a label.
    ("kept", "?"),
    ("escalated", "?"),
    ("vetoed", "?"),
    ("class_held", "?"),  # Under its class's own threshold: it may fall back, but is never kept.
    ("episode", "<u4"),  # A hash of the episode's name; 0 for none.
]
TRAFFIC = np.dtype(_DECISION)
LABEL = np.dtype(
    [
        *_DECISION,
        ("id", "<u8"),
        ("wrong", "?"),
        ("stake", "<f4"),  # The label's sampling weight, relative to the largest of its time.
        # Whether each alarm has counted this label since the alarm last restarted.
        ("kept_error", "?"),
        ("calibration", "?"),
        ("input", "<i4"),  # Equal for equal inputs; 0 where unknown.
    ]
)
KEPT_LABEL = np.dtype(
    [("id", "<u8"), ("episode", "<u4"), ("chance", "<f4"), ("stake", "<f4"), ("wrong", "?")]
)
"""The columns of `LABEL` that a hub stores for a kept answer."""

_ASSUMED_WRONG = Judgement(Grade.WRONG, "guard", names=None)
_SAMPLE_RUNS, _RUN_LENGTH = 4, 128
_DUE_PAGE_SIZES = (32, 96, 384, 1536, 2048, 2048, 2048)
_CLOCK_FAULT = 3600.0
"""Seconds. A decision dated further ahead than this came from a faulty clock."""
_SAVE_SECONDS_BUSY, _SAVE_SECONDS_QUIET, _BUSY_ENTRIES = 30.0, 600.0, 1000


class GuardLedger(DecisionLog, StateStore, Protocol):
    """The parts of the ledger that the guard uses."""


def id_hashes(decisions: Sequence[Decision]) -> NDArray[np.uint64]:
    digests = b"".join([blake2b(d.id.encode(), digest_size=8).digest() for d in decisions])
    return np.frombuffer(digests, "<u8")


def as_dtype(rows: Rows, dtype: np.dtype[np.void]) -> Rows:
    """A copy with these columns. Those that `rows` lacks are zero."""
    copy = np.zeros(len(rows), dtype)
    for name in set(rows.dtype.names or ()) & set(dtype.names or ()):
        copy[name] = rows[name]
    return copy


def apply_corrections(labels: Rows, corrections: Rows) -> bool:
    """Update `labels` in place, matching by id. True if any label changed."""
    _, at, source = np.intersect1d(labels["id"], corrections["id"], return_indices=True)
    changed = bool((labels["wrong"][at] != corrections["wrong"][source]).any())
    labels["wrong"][at] = corrections["wrong"][source]
    return changed


def pick(rows: Rows, which: Bools) -> Rows:
    """`rows[which]`, which numpy does many times more slowly on records."""
    return rows.compress(which)


def join(first: Rows, second: Rows) -> Rows:
    """`np.concatenate`, which numpy does many times more slowly on records."""
    parts = [np.ascontiguousarray(rows).view(np.uint8) for rows in (first, second)]
    return np.concatenate(parts).view(first.dtype)


def in_time_order(rows: Rows) -> Rows:
    return rows.take(np.argsort(rows["time"], kind="stable"))


def servable(rows: Rows, low: float) -> Bools:
    """The answers that this `low` would serve in an outage."""
    mask: Bools = ~rows["vetoed"] & (rows["confidence"] >= low)
    return mask


def keepable(rows: Rows, high: float) -> Bools:
    """The answers that this `high` would keep."""
    mask: Bools = servable(rows, high) & ~rows["class_held"]
    return mask


def _cautious_judgement(decision: Decision, source: str) -> Judgement | None:
    """The source's judgement of the edge's answer, counting an unjudged answer as wrong.

    The edge's answer is unjudged when feedback only says that the cloud's different answer was
    wrong. Both often are, so leaving it out would certify unsafe thresholds.
    """
    if source == "truth" and decision.judgement is None and decision.cloud_judgement is not None:
        return _ASSUMED_WRONG if was_drawn(decision, source) else None
    return drawn_judgement(decision, source)


@dataclass(frozen=True, slots=True)
class RowBuilder:
    """Turns decisions into `TRAFFIC` and `LABEL` arrays."""

    settings: GuardSettings
    policy: Policy
    names: Callable[[Any], Sequence[str]] = lambda answer: ()
    """The names in an answer, which `policy.high_by_class` goes by."""

    def traffic(self, decisions: Sequence[Decision], dtype: np.dtype[np.void] = TRAFFIC) -> Rows:
        rows = np.zeros(len(decisions), dtype)
        rows["time"] = [d.time for d in decisions]
        rows["confidence"] = np.array([d.confidence for d in decisions], dtype=np.float64)
        rows["chance"] = list(map(attrgetter(PROBABILITY_FIELD[self.settings.source]), decisions))
        rows["kept"] = [d.outcome == "kept" for d in decisions]
        rows["escalated"] = [d.outcome == "escalated" for d in decisions]
        rows["vetoed"] = [d.reason not in UNVETOED for d in decisions]
        by_cloud = self.settings.source == "cloud"
        episodes = [(by_cloud and d.cache_source) or d.episode for d in decisions]
        if hashes := {name: short_hash(name) for name in set(episodes) if name is not None}:
            rows["episode"] = [0 if name is None else hashes[name] for name in episodes]
        if self.policy.high_by_class:
            own_high = [self._class_threshold(d.edge_prediction) for d in decisions]
            rows["class_held"] = rows["confidence"] < own_high
        return rows

    def labels(self, decisions: Sequence[Decision]) -> Rows:
        """In the order that the decisions were made, which is independent of their labels."""
        rows = self.traffic(decisions, LABEL)
        rows["id"] = id_hashes(decisions)
        rows["input"] = [input_fingerprint(d) or 0 for d in decisions]
        by_tool = self.settings.correctness == "tool"
        wrong = {each: not (each.correct_tool if by_tool else each.correct) for each in Grade}
        judgements = [_cautious_judgement(d, self.settings.source) for d in decisions]
        rows["wrong"] = [wrong[each.grade] for each in judgements if each is not None]
        # Decisions of one batch may share a time.
        return rows.take(np.lexsort((rows["id"], rows["time"])))

    def _class_threshold(self, answer: Any) -> float:
        names = () if answer is None else self.names(answer)
        return max((self.policy.high_by_class.get(name, 0.0) for name in names), default=0.0)


class Cursors(msgspec.Struct, frozen=True):
    """The last sequence number read from each log."""

    decisions: int = 0
    revisions: int = 0
    due: int = 0
    """With a label delay: the last decision old enough for its label to be read."""

    @classmethod
    def before_end(cls, ends: tuple[int, int], entries: int) -> "Cursors":
        decisions, revisions = (max(end - entries, 0) for end in ends)
        return cls(decisions, revisions, decisions)


def save_is_due(unsaved_entries: int, seconds_since_save: float) -> bool:
    """Seldom, to write little more than the ledger does. A restart reads the unsaved logs again."""
    interval = _SAVE_SECONDS_BUSY if unsaved_entries >= _BUSY_ENTRIES else _SAVE_SECONDS_QUIET
    return unsaved_entries > 0 and abs(seconds_since_save) >= interval


@dataclass(slots=True)
class Batch:
    cursors: Cursors
    traffic: list[Decision]
    """New decisions: all of them, or a sample when there are many."""
    episode_starts: list[Decision]
    """The same, with only the first decision that each episode has in this chunk."""
    drawn: list[Decision]
    """Of all the new decisions, those that were drawn for a true label."""
    labelled: dict[str, Decision] = field(default_factory=dict)
    """By id, each with its latest label."""
    corrected: set[str] = field(default_factory=set)
    """The ids in `labelled` that were read before with another judgement."""


class BatchBuilder:
    """Picks the new traffic and the new labels out of a chunk of the logs."""

    def __init__(self, ledger: DecisionLog, settings: GuardSettings, scope: Scope) -> None:
        self._ledger, self._settings, self._scope = ledger, settings, scope
        self._next_due = (-1, -math.inf)

    def build(self, chunk: LogChunk, cursors: Cursors, now: float) -> Batch:
        """Changes nothing, so after a failure it can simply be tried again."""
        new = [decision for _, decision in chunk.decisions]
        batch = Batch(
            cursors, _sample(new), _sample(_episode_starts(new)), [d for d in new if d.review]
        )
        self._add_revisions(batch, chunk)
        end = chunk.until.decisions
        # A database restored from a backup may end before the cursors.
        due = min(cursors.due, end)
        if not self._settings.label_delay:
            due = end
            if self._settings.source == "cloud":
                # An escalation is recorded with the cloud's answer, so no revision brings it.
                self._add_labelled(batch, batch.traffic)
        elif chunk.last and due < end:
            due = self._add_due(batch, due, end, now)
        batch.cursors = Cursors(*chunk.until, due)
        return batch

    def _add_labelled(self, batch: Batch, decisions: list[Decision]) -> None:
        for each in decisions:
            if _cautious_judgement(each, self._settings.source) is not None:
                batch.labelled[each.id] = each

    def _add_revisions(self, batch: Batch, chunk: LogChunk) -> None:
        source = self._settings.source
        last_due = batch.cursors.due if self._settings.label_delay else math.inf
        for revision in chunk.revisions:
            after = revision.after
            new, old = (
                _cautious_judgement(after, source),
                _cautious_judgement(revision.before, source),
            )
            if new is None or new == old or revision.decision_sequence > last_due:
                continue
            if old is not None and after.id not in batch.labelled:
                batch.corrected.add(after.id)
            batch.labelled[after.id] = after

    def _add_due(self, batch: Batch, due: int, end: int, now: float) -> int:
        """With a label delay, a decision is looked up again once it is that old."""
        made_by = now - self._settings.label_delay
        if self._next_due[0] == due and made_by < self._next_due[1] < now + _CLOCK_FAULT:
            return due
        for size in _DUE_PAGE_SIZES:
            page = self._ledger.decisions_after(due, size, current=True, scope=self._scope)
            for sequence, decision in page:
                if sequence > end:
                    return end
                # One decision dated far ahead by a faulty clock must not hold up all the rest.
                if made_by < decision.time < now + _CLOCK_FAULT:
                    self._next_due = (due, decision.time)
                    return due
                due = sequence
                self._add_labelled(batch, [decision])
            if len(page) < size:
                return end
        return due


def _episode_starts(decisions: list[Decision]) -> list[Decision]:
    # Autopilot's refits move the confidences, which would look like a change of traffic.
    decisions = [each for each in decisions if each.budget is None]
    first = {each.episode: each for each in reversed(decisions)}
    return [each for each in decisions if each.episode is None or first[each.episode] is each]


def _sample(decisions: list[Decision]) -> list[Decision]:
    """A few evenly spaced runs, of which the last is the newest."""
    if len(decisions) <= _SAMPLE_RUNS * _RUN_LENGTH:
        return decisions
    stride = len(decisions) // _SAMPLE_RUNS
    stops = [len(decisions) - run * stride for run in reversed(range(_SAMPLE_RUNS))]
    return [each for stop in stops for each in decisions[stop - _RUN_LENGTH : stop]]

"""Follows the ledger's two logs, a bounded stretch at a time."""

import math
from dataclasses import dataclass, field

import msgspec

from keepgate.core.decision import Decision, Scope
from keepgate.guard.rows import label_of
from keepgate.guard.settings import GuardSettings
from keepgate.ledger.protocol import Ledger

BACKLOG = 5_000
"""How far back in each log a guard with no stored state starts."""
_SAMPLE_RUNS, _RUN_LENGTH = 4, 128
_REVISIONS_PER_STEP = 5_000
_PAGES_PER_STEP = (32, 96, 384, 1536, 2048, 2048, 2048)
_CLOCK_FAULT = 3600.0


class Cursors(msgspec.Struct, frozen=True):
    """The last sequence number read from each log."""

    decisions: int = 0
    revisions: int = 0
    due: int = 0
    """With a label delay: the last decision old enough for its label to be read."""

    @classmethod
    def near_end(cls, ledger: Ledger) -> "Cursors":
        decisions, revisions = (max(end - BACKLOG, 0) for end in ledger.log_ends())
        return cls(decisions, revisions, decisions)


@dataclass(slots=True)
class News:
    """What one step read, for one edge version."""

    cursors: Cursors
    traffic: list[Decision] = field(default_factory=list)
    """New decisions: all of them, or a sample when there are many."""
    labelled: dict[str, Decision] = field(default_factory=dict)
    """By id, as they last stood."""
    corrected: set[str] = field(default_factory=set)
    """The ids among those that had been read with another label."""


class Reader:
    def __init__(self, ledger: Ledger, settings: GuardSettings, scope: Scope) -> None:
        self._ledger, self._settings, self._scope = ledger, settings, scope
        self._next_due = (-1, -math.inf)

    def read(self, cursors: Cursors, now: float) -> News:
        """Changes nothing, so a failed read can simply be tried again."""
        decisions_end, revisions_end = self._ledger.log_ends()
        news = News(cursors)
        # A database restored from a backup may end before the cursors.
        revisions, due = min(cursors.revisions, revisions_end), min(cursors.due, decisions_end)
        if decisions_end > cursors.decisions:
            news.traffic = self._sample(cursors.decisions, decisions_end)
        if revisions_end > revisions:
            revisions = self._read_revisions(news, revisions_end)
        if not self._settings.label_delay:
            due = decisions_end
            if self._settings.source == "cloud":
                # An escalation is recorded with the cloud's answer, so no revision brings it.
                self._note_labelled(news, news.traffic)
        elif revisions >= revisions_end and due < decisions_end:
            due = self._read_due(news, now)
        news.cursors = Cursors(decisions_end, revisions, due)
        return news

    def _note_labelled(self, news: News, decisions: list[Decision]) -> None:
        source = self._settings.source
        for each in decisions:
            if self._scope.holds(each) and label_of(each, source) is not None:
                news.labelled[each.id] = each

    def _sample(self, after: int, end: int) -> list[Decision]:
        if end - after <= _SAMPLE_RUNS * _RUN_LENGTH:
            runs = [(after, end - after)]
        else:
            after = max(after, end - BACKLOG)
            stride = (end - after) // _SAMPLE_RUNS
            runs = [(end - _RUN_LENGTH - n * stride, _RUN_LENGTH) for n in range(_SAMPLE_RUNS)]
        return [
            decision
            for start, length in sorted(runs)
            for sequence, decision in self._ledger.decisions_after(start, length)
            if sequence <= min(start + length, end) and self._scope.holds(decision)
        ]

    def _read_revisions(self, news: News, end: int) -> int:
        source = self._settings.source
        last_due = news.cursors.due if self._settings.label_delay else math.inf
        revisions = self._ledger.revisions_after(news.cursors.revisions, _REVISIONS_PER_STEP)
        for revision in revisions:
            after = revision.after
            if not self._scope.holds(after) or revision.decision_sequence > last_due:
                continue
            label, earlier = label_of(after, source), label_of(revision.before, source)
            # By repr, because Python holds True equal to 1.
            if label is None or repr(label) == repr(earlier):
                continue
            if earlier is not None and after.id not in news.labelled:
                news.corrected.add(after.id)
            news.labelled[after.id] = after
        return revisions[-1].sequence if revisions else end

    def _read_due(self, news: News, now: float) -> int:
        due, made_by = news.cursors.due, now - self._settings.label_delay
        if self._next_due[0] == due and self._next_due[1] > made_by:
            return due
        for size in _PAGES_PER_STEP:
            page = self._ledger.decisions_after(due, size, current=True)
            ready = []
            for sequence, decision in page:
                # One decision dated far ahead by a faulty clock must not hold up all the rest.
                if made_by < decision.time < now + _CLOCK_FAULT:
                    self._next_due = (due, decision.time)
                    break
                due = sequence
                ready.append(decision)
            self._note_labelled(news, ready)
            if len(ready) < size:
                break
        return due

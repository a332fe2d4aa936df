"""From a stretch of the logs to the traffic and labels that the guard's rules look at."""

import math
from dataclasses import dataclass, field

import msgspec

from keepgate.core.decision import Decision, Scope
from keepgate.guard.rows import cautious_judgement
from keepgate.guard.settings import GuardSettings
from keepgate.ledger.protocol import DecisionLog
from keepgate.monitor.follower import Stretch

_SAMPLE_RUNS, _RUN_LENGTH = 4, 128
_DUE_PAGE_SIZES = (32, 96, 384, 1536, 2048, 2048, 2048)
_CLOCK_FAULT = 3600.0


class Cursors(msgspec.Struct, frozen=True):
    """The last sequence number read from each log."""

    decisions: int = 0
    revisions: int = 0
    due: int = 0
    """With a label delay: the last decision old enough for its label to be read."""


@dataclass(slots=True)
class Batch:
    cursors: Cursors
    traffic: list[Decision]
    """New decisions: all of them, or a sample when there are many."""
    openers: list[Decision]
    """The same, with only the first decision that each episode has in this stretch."""
    drawn: int
    """How many of all the new decisions were drawn for a true label."""
    labelled: dict[str, Decision] = field(default_factory=dict)
    """By id, as they last stood."""
    corrected: set[str] = field(default_factory=set)
    """The ids among those that had been read with another judgement."""


class BatchMaker:
    def __init__(self, ledger: DecisionLog, settings: GuardSettings, scope: Scope) -> None:
        self._ledger, self._settings, self._scope = ledger, settings, scope
        self._next_due = (-1, -math.inf)

    def make(self, stretch: Stretch, cursors: Cursors, now: float) -> Batch:
        """Changes nothing, so after a failure it can simply be tried again."""
        new = [decision for _, decision in stretch.decisions]
        batch = Batch(cursors, _sample(new), _sample(_openers(new)), sum([d.review for d in new]))
        self._add_revisions(batch, stretch)
        end = stretch.until.decisions
        # A database restored from a backup may end before the cursors.
        due = min(cursors.due, end)
        if not self._settings.label_delay:
            due = end
            if self._settings.source == "cloud":
                # An escalation is recorded with the cloud's answer, so no revision brings it.
                self._add_labelled(batch, batch.traffic)
        elif stretch.last and due < end:
            due = self._add_due(batch, due, end, now)
        batch.cursors = Cursors(*stretch.until, due)
        return batch

    def _add_labelled(self, batch: Batch, decisions: list[Decision]) -> None:
        for each in decisions:
            if cautious_judgement(each, self._settings.source) is not None:
                batch.labelled[each.id] = each

    def _add_revisions(self, batch: Batch, stretch: Stretch) -> None:
        source = self._settings.source
        last_due = batch.cursors.due if self._settings.label_delay else math.inf
        for revision in stretch.revisions:
            after = revision.after
            new, old = (
                cautious_judgement(after, source),
                cautious_judgement(revision.before, source),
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


def _openers(decisions: list[Decision]) -> list[Decision]:
    first = {each.episode: each for each in reversed(decisions)}
    return [each for each in decisions if each.episode is None or first[each.episode] is each]


def _sample(decisions: list[Decision]) -> list[Decision]:
    """A few evenly spaced runs, of which the last is the newest."""
    if len(decisions) <= _SAMPLE_RUNS * _RUN_LENGTH:
        return decisions
    stride = len(decisions) // _SAMPLE_RUNS
    stops = [len(decisions) - run * stride for run in reversed(range(_SAMPLE_RUNS))]
    return [each for stop in stops for each in decisions[stop - _RUN_LENGTH : stop]]

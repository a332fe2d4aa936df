"""Gathers the evidence on a running rollout from the hub's ledger."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import msgspec
import numpy as np

from keepgate.core.decision import OUTCOMES, Decision
from keepgate.fleet.hub.devices import DeviceRegistry
from keepgate.fleet.hub.ledger import HubLedger
from keepgate.fleet.hub.rollouts.rules import Rollout, RolloutDraws
from keepgate.fleet.hub.views import CascadeView
from keepgate.guard.ledger_arrays import Cursors, save_is_due
from keepgate.ledger.state_store import StateCell
from keepgate.monitor.evidence import Goals, draw_rows, is_evidence
from keepgate.monitor.follower import Cursor, Follower, LogChunk

_CHUNKS_PER_PASS = 16
_MAX_VERSIONS = 20
_MIN_REQUESTS = 50
"""Fewer give no share of kept answers to compare."""


class TrialState(msgspec.Struct):
    """The evidence on a rollout so far. A stored format."""

    offer: str
    cursors: Cursors
    draws: RolloutDraws = msgspec.field(name="evidence")
    question: str = ""
    """What the draws were judged by. A change starts them again."""
    versions: dict[str, list[str]] = {}
    """For each device, the config versions under which it has run the bundle."""
    on_bundle: dict[str, tuple[int, int]] = {}
    before: dict[str, tuple[int, int]] = {}
    """Each device's kept answers and requests, with the bundle and without it."""
    after_alarm: bool = False
    """An alarm was firing when the rollout began."""

    def kept_shares(self) -> tuple[float | None, float | None]:
        """What the bundle keeps, and what its devices would have kept of as many requests."""
        kept, requests = _summed(self.on_bundle.values())
        if requests < _MIN_REQUESTS:
            return None, None
        fleet, expected = _summed(self.before.values()), 0.0
        if fleet[1] < _MIN_REQUESTS:
            return kept / requests, None
        for name, (_, count) in self.on_bundle.items():
            own = self.before.get(name, (0, 0))
            own = own if own[1] >= _MIN_REQUESTS else fleet
            expected += count * own[0] / own[1]
        return kept / requests, expected / requests


def _summed(pairs: Iterable[tuple[int, int]]) -> tuple[int, int]:
    kept, requests = np.sum([(0, 0), *pairs], axis=0).tolist()
    return kept, requests


class TrialReader:
    """Only the follower's thread calls it."""

    def __init__(self, ledger: HubLedger, registry: DeviceRegistry, view: CascadeView) -> None:
        self._registry, self._cascade, self._scope = registry, view.name, view.scope
        self._ledger = ledger
        self._cell = StateCell(ledger, view.scope.state_name("rollout-labels"), TrialState)
        self._state: TrialState | None = None
        self._unsaved, self._saved_at, self._urgent = 0, 0.0, False

    def open(self, rollout: Rollout, view: CascadeView, goals: Goals, alarm: bool) -> TrialState:
        state = self._state or self._cell.load()
        if state is None or state.offer != rollout.offer:
            start = Cursors(*rollout.start, rollout.start[0])
            state = TrialState(rollout.offer, start, RolloutDraws(), after_alarm=alarm)
            for each in view.monitor.device_totals() or ():
                counts = each.sums[: len(OUTCOMES)]
                own = round(counts[OUTCOMES.index("kept")]), round(counts.sum())
                state.before[each.device] = _summed([state.before.get(each.device, (0, 0)), own])
            self._urgent = True
        elif not state.question:
            # An earlier keepgate stored no unanswered draws, so read what the ledger still has.
            horizon = self._ledger.horizon()
            state.cursors = Cursors(
                *map(max, rollout.start, (horizon.decisions, horizon.revisions))
            )
        question = f"{goals.source}/{goals.correctness}/{sorted(goals.max_miss)}"
        if state.question not in ("", question):
            state.draws = RolloutDraws()
        state.draws.enter(rollout.stage)
        state.question, self._state = question, state
        return state

    def read(self, state: TrialState, rollout: Rollout, goals: Goals, follower: Follower) -> bool:
        """Whether there was anything new."""
        start = state.cursors
        self._note_versions(state, rollout.bundle)
        for _ in range(_CHUNKS_PER_PASS):
            at = state.cursors
            chunk = follower.after(self._scope, Cursor(at.decisions, at.revisions))
            if not all(self._registry.knows(each, self._cascade) for _, each in chunk.decisions):
                # The report that brought them may have come since the registry was read.
                self._registry.refresh()
                self._note_versions(state, rollout.bundle)
            self._take(state, chunk, rollout, goals)
            state.cursors = Cursors(*chunk.until, chunk.until.decisions)
            self._unsaved += len(chunk.decisions) + len(chunk.revisions)
            if chunk.last:
                break
        return state.cursors != start

    def save(self, state: TrialState, now: float) -> None:
        """A new config version is saved at once, since the ledger cannot give it again."""
        if self._urgent or save_is_due(self._unsaved, now - self._saved_at):
            self._state = state if self._cell.save(state) else None
            self._unsaved, self._saved_at, self._urgent = 0, now, False

    def _note_versions(self, state: TrialState, bundle: str) -> None:
        for name, device in self._registry.devices.items():
            own, known = device.cascade(self._cascade), state.versions.get(name, [])
            if own and own.runs(bundle) and own.config_version not in known:
                state.versions[name] = [*known, own.config_version][-_MAX_VERSIONS:]
                self._urgent = True

    def _take(self, state: TrialState, chunk: LogChunk, rollout: Rollout, goals: Goals) -> None:
        if_random = replace(goals, missing_at_random=True)
        at_random = {
            name
            for name in state.versions
            if (own := self._registry.profile(name, self._cascade)) and own.missing == "random"
        }

        def by_bundle(decision: Decision) -> bool:
            return decision.config_version in state.versions.get(decision.origin, ())

        def counts(decision: Decision) -> bool:
            return is_evidence(decision, if_random if decision.origin in at_random else goals)

        new, latest = {}, {}
        for _, each in chunk.decisions:
            totals = state.on_bundle if by_bundle(each) else state.before
            kept, requests = totals.get(each.origin, (0, 0))
            totals[each.origin] = kept + (each.outcome == "kept"), requests + 1
            if totals is state.on_bundle and counts(each):
                new[each.id] = each
        for revision in chunk.revisions:
            each = latest[revision.after.id] = revision.after
            # A label alone never adds a draw, unless the draw was excused until then.
            if by_bundle(each) and counts(each) and not counts(revision.before):
                new[each.id] = each
        excused = [each for each in latest.values() if not counts(each)]
        added: Sequence[Decision] = list(new.values())
        stage = set(rollout.added)
        state.draws.add(draw_rows(added, goals), [each.origin in stage for each in added], goals)
        state.draws.revise(draw_rows(list(latest.values()), goals), draw_rows(excused, goals))

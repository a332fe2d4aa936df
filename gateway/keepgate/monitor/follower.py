"""Keeps tallies in step with the ledger's two logs."""

import secrets
import time
from collections.abc import Sequence
from itertools import takewhile
from typing import Protocol, Self

import msgspec

from keepgate.core.decision import Scope
from keepgate.ledger.protocol import HEAD, CheckpointChange, Horizon, Ledger, Revision
from keepgate.monitor import checkpoint
from keepgate.monitor.checkpoint import Position
from keepgate.monitor.fold import Entry, Fold
from keepgate.monitor.settings import MonitorSettings
from keepgate.monitor.slices import SliceRegistry
from keepgate.monitor.tallies import EVERY_SLICE, Blocks, Tallies, first_bucket

_ROWS_PER_READ = 2000


class Consumer(Protocol):
    def step(self, now: float) -> None: ...


def follow(ledger: Ledger, consumers: Sequence[Consumer], now: float) -> None:
    """Feed each consumer what is new. A failure is raised once the others have had their turn."""
    failures = []
    for consumer in consumers:
        try:
            consumer.step(now)
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures[0]


class Overtaken(Exception):
    """The ledger no longer holds the history that these tallies were following."""


class Follower:
    """One lineage of tallies. It is used by one thread at a time."""

    def __init__(
        self,
        ledger: Ledger,
        settings: MonitorSettings,
        scope: Scope,
        position: Position,
        buckets: dict[int, Blocks] | None = None,
    ) -> None:
        self._ledger, self._settings, self._scope = ledger, settings, scope
        self.ledger_name = ledger.name
        self.position = position
        self.tallies = Tallies(settings.window, position.first_bucket, buckets)
        self.rows_unsaved = 0
        self._slices = SliceRegistry(settings.max_slices, position.slices)
        self._name = checkpoint.checkpoint_name(settings, scope)

    @classmethod
    def resume(
        cls, ledger: Ledger, settings: MonitorSettings, scope: Scope, now: float
    ) -> Self | None:
        """From the stored checkpoint, if there is one that can still be followed on from."""
        parts = ledger.load_checkpoint(checkpoint.checkpoint_name(settings, scope))
        position = checkpoint.unpack_position(parts.pop(HEAD, None))
        if position is None or not _usable(position, ledger, first_bucket(now, settings.window)):
            return None
        buckets = {}
        for number, part in parts.items():
            if (blocks := checkpoint.unpack_blocks(part)) is None:
                return None
            buckets[number] = blocks
        return cls(ledger, settings, scope, position, buckets)

    @classmethod
    def rebuild(cls, ledger: Ledger, settings: MonitorSettings, scope: Scope, now: float) -> Self:
        """From the window's start, or from the horizon: before it, only labelled rows are left."""
        floor, revisions = ledger.log_ends()
        horizon = ledger.horizon()
        first = ledger.first_sequence(scope, now - settings.window)
        if first is not None:
            floor, revisions = max(first - 1, horizon.decisions), horizon.revisions
        position = Position(
            lineage=secrets.token_hex(8),
            floor=floor,
            complete_since=horizon.time,
            decisions=floor,
            revisions=revisions,
            first_bucket=first_bucket(now, settings.window),
            slices={},
        )
        return cls(ledger, settings, scope, position)

    def advance(self, now: float, deadline: float) -> bool:
        """Read on until the logs' present ends (True) or a monotonic deadline. Raises Overtaken."""
        position = self.position
        decisions_end, revisions_end = self._ledger.log_ends()
        if (
            self._ledger.name != self.ledger_name
            or position.decisions > decisions_end
            or position.revisions > revisions_end
            or _clock_went_back(self.tallies.first, first_bucket(now, self._settings.window))
        ):
            raise Overtaken
        out_of_time = False
        while position.decisions < decisions_end or position.revisions < revisions_end:
            if out_of_time:
                return False
            if not self._read_once(revisions_end):
                raise Overtaken
            out_of_time = time.monotonic() > deadline
        return True

    def _read_once(self, revisions_end: int) -> bool:
        position, ledger = self.position, self._ledger
        revisions, decisions = [], []
        if position.revisions < revisions_end:
            revisions = ledger.revisions_after(position.revisions, _ROWS_PER_READ)
        # Revisions go first where they can, so that retention never deletes them unread.
        ready = list(takewhile(lambda r: r.decision_sequence <= position.decisions, revisions))
        if not ready:
            decisions = ledger.decisions_after(position.decisions, _ROWS_PER_READ)
        # Checked after reading, since another replica may be deleting.
        if ledger.name != self.ledger_name or _behind(position, ledger.horizon()):
            return False

        fold, width = Fold(self._settings), self.tallies.width
        admit = self._slices.admit
        entries = [
            (each, admit(each.slice, number, int(each.time // width)), 1)
            if each.slice
            else (each, EVERY_SLICE, 1)
            for number, each in decisions
            if self._scope.holds(each)
        ]
        fold.traffic(entries)
        fold.labels(entries)
        self._fold_revisions(fold, ready)
        self.tallies.add(fold.changes)
        if decisions:
            position.decisions = decisions[-1][0]
        if ready:
            position.revisions = ready[-1].sequence
        self.rows_unsaved += len(decisions) + len(ready)
        return bool(decisions or ready)

    def _fold_revisions(self, fold: Fold, revisions: list[Revision]) -> None:
        changed: list[Entry] = []
        late: list[Entry] = []
        for revision in revisions:
            before, after = revision.before, revision.after
            if not self._scope.holds(after):
                continue
            name = self._slices.find(after.slice, revision.decision_sequence)
            if revision.time - after.time > self._settings.window:
                if before.label is None and after.label is not None:
                    late.append(
                        (msgspec.structs.replace(after, time=revision.time), EVERY_SLICE, 1)
                    )
            elif revision.decision_sequence > self.position.floor:
                changed += ((before, name, -1), (after, name, 1))
        fold.labels(changed)
        fold.late(late)

    def save(self, now: float) -> Self:
        """Store what has changed. Returns the follower to go on with.

        That is another one where a replica stored its own lineage first: all then adopt it, which
        is how they come to agree even on what retention and the limit on slices leave out.
        """
        position, tallies, window = self.position, self.tallies, self._settings.window
        head = self._ledger.load_checkpoint(self._name, head_only=True).get(HEAD)
        stored = checkpoint.unpack_position(head)
        if self._ledger.name != self.ledger_name:
            return self
        whole = stored is None or stored.lineage != position.lineage
        if stored is not None and whole:
            if adopted := self.resume(self._ledger, self._settings, self._scope, now):
                return adopted
        elif stored is not None and (
            stored.decisions > position.decisions or stored.revisions > position.revisions
        ):
            return self

        position.first_bucket, position.slices = tallies.first, self._slices.places
        parts = {
            number: ((number + 1) * tallies.width + window, checkpoint.pack_blocks(blocks))
            for number, blocks in tallies.buckets.items()
            if whole or number in tallies.unsaved
        }
        newest = max([now, *((number + 1) * tallies.width for number in tallies.buckets)])
        parts[HEAD] = (newest + 2 * window, checkpoint.pack_position(position))
        if self._ledger.save_checkpoint(self._name, CheckpointChange(now, head, parts, whole)):
            tallies.unsaved.clear()
            self.rows_unsaved = 0
        return self


def _behind(position: Position, horizon: Horizon) -> bool:
    return position.decisions < horizon.decisions or position.revisions < horizon.revisions


def _clock_went_back(oldest_held: int, oldest_wanted: int) -> bool:
    """By more than the replicas' clocks may differ, so that dropped buckets are needed again."""
    return oldest_held > oldest_wanted + 8


def _usable(position: Position, ledger: Ledger, oldest_wanted: int) -> bool:
    decisions_end, revisions_end = ledger.log_ends()
    return not (
        position.decisions > decisions_end
        or position.revisions > revisions_end
        or _behind(position, ledger.horizon())
        or _clock_went_back(position.first_bucket, oldest_wanted)
    )

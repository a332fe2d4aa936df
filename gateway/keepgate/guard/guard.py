"""The guard: follows the ledger, raises alarms and sets the thresholds in force."""

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from prometheus_client import Metric

from keepgate.core.decision import Scope
from keepgate.core.errors import Unavailable
from keepgate.core.policy import Policy
from keepgate.guard.edits import yield_to_edit
from keepgate.guard.reader import Cursors, Reader
from keepgate.guard.settings import GuardSettings
from keepgate.guard.state import State, Store, digest
from keepgate.guard.status import describe, metrics
from keepgate.guard.watch import Watch
from keepgate.ledger.protocol import Ledger

log = logging.getLogger(__name__)

# Events are saved at once. Anything else can be read from the logs again after a restart, and is
# saved seldom enough to write little more than the ledger does.
_SAVE_BUSY, _SAVE_QUIET, _BUSY_ENTRIES = 30.0, 600.0, 1000
_ATTEMPTS = 3


class Guard:
    """Call `step` from one thread; everything else is safe from any."""

    policy: Policy
    """The policy in force."""

    def __init__(
        self,
        ledger: Ledger,
        settings: GuardSettings,
        policy: Policy,
        scope: Scope,
        names: Callable[[Any], Sequence[str]] = lambda answer: (),
    ) -> None:
        self._ledger, self._settings, self._configured = ledger, settings, policy
        self._reader = Reader(ledger, settings, scope)
        self._store = Store(ledger, settings, policy, scope)
        self._names = names
        self._started = False
        self._unsaved_entries = 0
        self.policy = policy
        self._watch = self._new_watch(Cursors())
        # A gateway must start without its ledger; the first step that works opens it again.
        with suppress(Unavailable):
            self._open(time.time())
        self._publish()

    def step(self, now: float) -> None:
        """Take in what is new in the ledger. After Unavailable, simply call it again later."""
        watch, cursors = self._watch, self._watch.state.cursors
        try:
            self._catch_up(now)
            for _ in range(_ATTEMPTS):
                if self._advance(now):
                    break
                self._adopt(self._store.reload())
        finally:
            # A raised threshold applies here even if it could not be stored.
            if self._watch is not watch or watch.state.cursors != cursors:
                self._publish()

    def status(self) -> dict[str, Any]:
        return dict(self._status)

    def history(self) -> list[dict[str, Any]]:
        """The latest alarms and moves, oldest first."""
        return [msgspec.structs.asdict(event) for event in self._history]

    def collect(self) -> Iterable[Metric]:
        return metrics(self._status)

    def _new_watch(self, cursors: Cursors) -> Watch:
        settings, policy = self._settings, self._configured
        state = State(settings=settings.model_dump(), policy=digest(policy), cursors=cursors)
        return Watch(settings, policy, state)

    def _open(self, now: float) -> None:
        settings, policy = self._settings, self._configured
        state, edited = self._store.open()
        if state is None:
            self._watch = self._new_watch(Cursors.near_end(self._ledger))
        elif edited:
            self._watch = yield_to_edit(state, settings, policy, now)
        else:
            self._watch = Watch(settings, policy, state)
        self._must_save = edited or state is None
        self._ledger_name = self._ledger.name

    def _adopt(self, state: State | None) -> None:
        if state is not None:
            self._watch = Watch(self._settings, self._configured, state)
            self._must_save, self._unsaved_entries = False, 0

    def _catch_up(self, now: float) -> None:
        if not self._started:
            # Another replica may have moved since this guard was built.
            self._open(now)
            self._started = True
        if self._ledger.name != self._ledger_name:
            # The database began again. What the guard has learnt still holds.
            self._adopt(self._store.reload())
            self._watch.state.cursors = Cursors()
            self._ledger_name, self._must_save = self._ledger.name, True
        self._adopt(self._store.poll())

    def _advance(self, now: float) -> bool:
        """False if another replica saved first, so that this work must be done on its state."""
        watch, state = self._watch, self._watch.state
        news = self._reader.read(state.cursors, now)
        if news.cursors != state.cursors:
            watch.absorb(news, now)
            self._unsaved_entries += len(news.traffic) + len(news.labelled) + 1
        pause = _SAVE_BUSY if self._unsaved_entries >= _BUSY_ENTRIES else _SAVE_QUIET
        overdue = self._unsaved_entries and abs(now - state.saved) >= pause
        if watch.unsaved or self._must_save or overdue:
            if not self._store.save(state, now, signal=bool(watch.unsaved)):
                return False
            for event in watch.unsaved:
                level = logging.WARNING if event.event in ("alarm", "moved") else logging.INFO
                log.log(level, "guard, %s, %s: %s", event.alarm, event.event, event.reason)
            watch.unsaved, self._must_save, self._unsaved_entries = [], False, 0
        return True

    def _publish(self) -> None:
        low, high = self._watch.thresholds
        if (low, high) != (self.policy.low, self.policy.high):
            self.policy = self._configured.model_copy(update={"low": low, "high": high})
        self._status = describe(self._watch)
        self._history = self._watch.state.history

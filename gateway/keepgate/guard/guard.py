"""The guard: follows the ledger, raises alarms and sets the thresholds in force."""

import logging
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from prometheus_client import Metric

from keepgate.guard.edits import yield_to_edit
from keepgate.guard.reader import Cursors, Reader
from keepgate.guard.settings import GuardSettings
from keepgate.guard.state import State, Store, digest
from keepgate.guard.status import describe, metrics
from keepgate.guard.watch import Watch
from keepgate.ledger.protocol import Ledger
from keepgate.policy import Policy

log = logging.getLogger(__name__)

# Events are saved at once. Anything else can be read from the logs again after a restart.
_SAVE_EVERY = 30.0
_ATTEMPTS = 3


class Guard:
    """Call `step` from one thread; everything else is safe from any."""

    policy: Policy
    """The policy in force."""

    def __init__(
        self, ledger: Ledger, settings: GuardSettings, policy: Policy, edge_version: str
    ) -> None:
        self._ledger, self._settings, self._configured = ledger, settings, policy
        self._ledger_name = ledger.name
        self._reader = Reader(ledger, settings, edge_version)
        self._store = Store(ledger, settings, policy, edge_version)
        self._started = self._changed = False
        self.policy = policy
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

    def _open(self, now: float) -> None:
        settings, policy = self._settings, self._configured
        state, edited = self._store.open()
        if state is None:
            cursors = Cursors.near_end(self._ledger)
            state = State(settings=settings.model_dump(), policy=digest(policy), cursors=cursors)
        if edited:
            self._watch = yield_to_edit(state, settings, policy, now)
            state = self._watch.state
            state.saved, self._changed = -_SAVE_EVERY, True
        else:
            self._watch = Watch(settings, policy, state)
            self._changed = not state.saved

    def _adopt(self, state: State | None) -> None:
        if state is not None:
            self._watch, self._changed = Watch(self._settings, self._configured, state), False

    def _catch_up(self, now: float) -> None:
        if not self._started:
            # Another replica may have moved since this guard was built.
            self._open(now)
            self._started = True
        if self._ledger.name != self._ledger_name:
            # The database began again. What the guard has learnt still holds.
            self._adopt(self._store.reload())
            self._watch.state.cursors, self._watch.state.saved = Cursors(), -_SAVE_EVERY
            self._ledger_name, self._changed = self._ledger.name, True
        self._adopt(self._store.poll())

    def _advance(self, now: float) -> bool:
        """False if another replica saved first, so that this work must be done on its state."""
        watch, state = self._watch, self._watch.state
        news = self._reader.read(state.cursors, now)
        if news.cursors != state.cursors:
            watch.absorb(news, now)
            self._changed = True
        if watch.unsaved or (self._changed and abs(now - state.saved) >= _SAVE_EVERY):
            if not self._store.save(state, now, signal=bool(watch.unsaved)):
                return False
            for event in watch.unsaved:
                level = logging.WARNING if event.event in ("alarm", "moved") else logging.INFO
                log.log(level, "guard, %s, %s: %s", event.alarm, event.event, event.reason)
            watch.unsaved, self._changed = [], False
        return True

    def _publish(self) -> None:
        low, high = self._watch.thresholds
        if (low, high) != (self.policy.low, self.policy.high):
            self.policy = self._configured.model_copy(update={"low": low, "high": high})
        self._status = describe(self._watch)
        self._history = self._watch.state.history

"""Everything the guard remembers, and how replicas share it through the ledger."""

import hashlib
import json
from typing import Any, Literal

import msgspec
import numpy as np

from keepgate.core.decision import Scope
from keepgate.core.fields import Section
from keepgate.core.policy import Policy
from keepgate.guard.alarms import AlarmState, DrawCounts
from keepgate.guard.early_warning import EarlyWarning
from keepgate.guard.ledger_arrays import LABEL, TRAFFIC, Cursors, as_dtype
from keepgate.guard.settings import GuardSettings
from keepgate.guard.weights import MinLabelProbability
from keepgate.ledger.protocol import StateStore
from keepgate.ledger.state_store import StateCell
from keepgate.monitor.evidence import Rows

_VERSION = 2
"""Version 1 had no episodes."""
_SIDE_BY_SIDE_SECONDS, _ABANDONED_SECONDS = 60.0, 1800.0

EventKind = Literal["alarm", "contained", "cleared", "moved", "yielded", "relearned"]


class GuardEvent(msgspec.Struct, frozen=True):
    time: float
    event: EventKind
    alarm: str | None
    low: float | None
    high: float | None
    reason: str


class Freshness(msgspec.Struct):
    """Which labels describe the present traffic, and when they were last looked at."""

    start: float = 0.0
    """Decisions made before this are stale."""
    better_than: tuple[float, float] | None = None
    """If the start is a change for the better: the thresholds in force just before it."""
    next_review: int = 0
    next_certificate: int = 0
    """These two are values of `GuardState.labels_read`."""
    traffic_returned: bool = False

    def note_traffic_returned(self, now: float, thresholds: tuple[float, float]) -> None:
        """Start afresh when the early warning ends, which is far sooner than labels show a change.

        Once only, or a flapping warning would never let scarce labels add up.
        """
        if not self.traffic_returned:
            self.start, self.better_than, self.traffic_returned = now, thresholds, True
            self.next_review = self.next_certificate = 0


class GuardState(msgspec.Struct, kw_only=True):
    settings: dict[str, Any]
    policy: str
    """A digest of the configured policy."""
    cursors: Cursors
    saved: float = 0.0
    labels_read: int = 0
    drawn: int = 0
    """Decisions that were drawn for a true label."""
    kept_draws: DrawCounts = msgspec.field(default_factory=DrawCounts)
    other_draws: DrawCounts = msgspec.field(default_factory=DrawCounts)
    labels: Rows = msgspec.field(default_factory=lambda: np.zeros(0, LABEL))
    traffic: Rows = msgspec.field(default_factory=lambda: np.zeros(0, TRAFFIC))
    kept_probability: MinLabelProbability = msgspec.field(
        default_factory=MinLabelProbability, name="kept_chance"
    )
    other_probability: MinLabelProbability = msgspec.field(
        default_factory=MinLabelProbability, name="other_chance"
    )
    kept_error: AlarmState = msgspec.field(default_factory=AlarmState)
    fresh: Freshness = msgspec.field(default_factory=Freshness)
    edited_at: float = 0.0
    """When an edit last overruled the alarm. Only later decisions may raise it again."""
    contained: bool = False
    """The alarm is on, but the raised thresholds hold the budget."""
    raised: tuple[float, float] | None = None
    """`low` and `high`, while they differ from the configured ones."""
    raised_at: float = 0.0
    calibration: AlarmState = msgspec.field(default_factory=AlarmState)
    calibration_fresh: Freshness = msgspec.field(default_factory=Freshness)
    calibration_confident: bool = msgspec.field(default=True, name="calibration_sure")
    """Whether the calibration alarm was raised by answers of high confidence."""
    early: EarlyWarning = msgspec.field(default_factory=EarlyWarning)
    history: list[GuardEvent] = []
    cloud: str | None = None
    """The version of the cloud that gave the labels, where it is the judge."""

    def __post_init__(self) -> None:
        if self.labels.dtype != LABEL:
            # Stored by an earlier version, with fewer columns.
            self.labels, self.traffic = (
                as_dtype(self.labels, LABEL),
                as_dtype(self.traffic, TRAFFIC),
            )


class _NewestConfig(msgspec.Struct):
    """The config that started last. It is saved after each event, for replicas to poll."""

    config: str
    since: float


def digest(*sections: Section) -> str:
    # Without the defaults, so that a key added by an upgrade does not look like an edit.
    values = [
        {
            name: value
            for name, value in section
            if value != type(section).model_fields[name].default
        }
        for section in sections
    ]
    text = json.dumps(values, sort_keys=True, default=sorted)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


class SharedState:
    """One state for each edge version and config, so that different configs never clash."""

    def __init__(
        self, ledger: StateStore, settings: GuardSettings, policy: Policy, scope: Scope
    ) -> None:
        self._ledger = ledger
        self._inherited: SharedState | None = None
        if scope.inherits is not None:
            earlier = Scope(scope.edge_version, scope.inherits)
            self._inherited = SharedState(ledger, settings, policy, earlier)
        self._config = digest(settings, policy)
        self.name = scope.state_name(f"guard/{scope.edge_version}")
        self._newest = StateCell(ledger, self.name, _NewestConfig, _VERSION)
        self._own = self._cell_of(self._config)
        self._seen_signal = 0
        """The revision of `_newest` when the state was last polled."""
        self._announce = False
        """The next save must record this config as the newest."""

    def _cell_of(self, config: str) -> StateCell[GuardState]:
        return StateCell(self._ledger, f"{self.name}/{config}", GuardState, _VERSION)

    @property
    def exists(self) -> bool:
        return self._own.revision > 0

    def open(self) -> tuple[GuardState | None, bool]:
        """The state to continue from, and whether it was another config's."""
        newest = self._newest.load_or_discard()
        self._seen_signal = self._newest.revision
        own = self._own.load_or_discard()
        self._announce = newest is None or newest.config != self._config
        if newest is None and own is None and self._inherited:
            # Moving a config under `cascades:`, or back, must not end an alarm.
            return self._inherited.open()
        if newest is None or newest.config == self._config:
            return own, False
        other = self._cell_of(newest.config).load_or_discard()
        if other is None:
            return own, False
        if own and own.saved > max(
            newest.since + _SIDE_BY_SIDE_SECONDS, other.saved - _ABANDONED_SECONDS
        ):
            # Both configs have been running, so this is a restart and not an edit.
            self._announce = False
            return own, False
        return other, True

    def reload(self) -> GuardState | None:
        """The stored state, if it is not the one last read or written here."""
        changed = self._own.stored_revision() != self._own.revision
        return self._own.load_or_discard() if changed else None

    def poll(self) -> GuardState | None:
        """The stored state, if another replica has recorded an event in it."""
        signal = self._newest.stored_revision()
        if signal in (0, self._seen_signal):
            return None
        state = self.reload()
        self._seen_signal = signal
        return state

    def save(self, state: GuardState, now: float, signal: bool) -> bool:
        """False if another replica saved first. With `signal`, the others reload at once."""
        state.saved = now
        if not self._own.save(state):
            self._announce = False
            return False
        while signal or self._announce:
            newest = self._newest.load_or_discard()
            if newest is None or self._announce:
                newest = _NewestConfig(self._config, now)
            if self._newest.save(newest):
                signal = self._announce = False
        return True

"""Live figures over the window, read from the ledger so that every replica shows the same."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from typing import Any

from prometheus_client import Metric

from keepgate.core.decision import OUTCOMES, Scope
from keepgate.core.errors import Unavailable
from keepgate.ledger.protocol import Ledger
from keepgate.monitor import metrics, views
from keepgate.monitor.follower import Follower, Overtaken
from keepgate.monitor.review import review_chance
from keepgate.monitor.settings import MonitorSettings, ReviewSettings
from keepgate.monitor.snapshot import Snapshot
from keepgate.monitor.tallies import Level, first_bucket

log = logging.getLogger(__name__)

_REBUILD_STEP = 1.0
"""Seconds that one refresh spends on a rebuild, so that its thread gets on with other work."""
_SAVE_INTERVAL = 60.0
_SAVE_AFTER_ROWS = 2_500
"""Bounds what a start after a crash has to read again."""


class Monitor:
    """`refresh` and `save` block on the ledger. All else is quick, and safe from any thread."""

    def __init__(
        self, ledger: Ledger, settings: MonitorSettings, scope: Scope, level: Level = "call"
    ) -> None:
        self._ledger, self._settings, self._scope = ledger, settings, scope
        self._level = level
        self._lock = threading.Lock()
        self._follower: Follower | None = None
        self._published: tuple[Any, ...] | None = None
        self._snapshot = Snapshot(settings, level)
        self._pace: tuple[int, float | None] = (0, None)
        self._caught_up = False
        self._problem: str | None = None
        self._now = self._saved_at = self._since = 0.0

    def refresh(self, now: float | None = None) -> None:
        """Catch up with the ledger. If it cannot be read, the figures say that they are stale."""
        with self._lock:
            self._now = time.time() if now is None else now
            try:
                self._follow()
                self._problem = None
            except Unavailable as error:
                self._problem = str(error)
            self._publish()
            self._pace = self._snapshot.pace(self._now)

    step = refresh

    def save(self) -> None:
        """Store the tallies now, so that the next start has nothing to read again."""
        with self._lock:
            self._save()

    def stats(self) -> dict[str, Any]:
        """The monitor's part of /v1/stats. Nested values are shared: do not alter them."""
        snapshot = self._snapshot
        status = "rebuilding" if not snapshot.whole else "current"
        warnings = snapshot.caveats
        if self._problem is not None:
            status = "stale"
            message = f"The figures are not being updated: {self._problem}."
            warnings = [{"source": "all", "code": status, "message": message}, *warnings]
        elif not snapshot.whole:
            message = "The figures are being rebuilt from the ledger, and are unknown until then."
            warnings = [{"source": "all", "code": status, "message": message}]
        summary = snapshot.summary
        arrivals = {s: summary["sources"][s]["last_label_time"] for s in ("truth", "cloud")}
        return {
            **summary,
            **({} if snapshot.whole else {"decisions": dict.fromkeys(OUTCOMES)}),
            "window": {
                "status": status,
                "seconds": self._settings.window,
                "since": self._since if snapshot.whole else None,
                "edge_version": self._scope.edge_version,
                "level": self._level,
                "ledger": self._ledger.name or None,
            },
            "decisions_per_day": self._pace[1],
            "label_age": {
                source: None if arrived is None else round(max(self._now - arrived, 0.0), 3)
                for source, arrived in arrivals.items()
            },
            "warnings": warnings,
        }

    def history(self, points: int = 42) -> list[dict[str, Any]]:
        """Kept error, served error and ECE over time, oldest first."""
        return views.history(self._snapshot.buckets, self._settings, self._level, max(points, 1))

    def reliability(self) -> dict[str, Any]:
        return views.reliability(self._snapshot.population, self._level)

    def histogram(self) -> dict[str, Any]:
        return views.histogram(self._snapshot.population)

    def what_if(self, low: float | None, high: float | None) -> dict[str, Any]:
        """None, like infinity, stands for never."""
        low, high = (math.inf if each is None else each for each in (low, high))
        return views.what_if(self._snapshot.population, low, high, self._level)

    def review_chance(self, review: ReviewSettings) -> float:
        """The chance with which to draw the next decisions for review."""
        pace = self._pace if self._snapshot.whole else None
        return review_chance(review, self._settings.window, pace)

    def collect(self) -> Iterable[Metric]:
        snapshot = self._snapshot
        yield from metrics.figure_metrics(self.stats())
        # Partial or stale sums would be averaged with those of the replicas that are current.
        if snapshot.whole and self._problem is None:
            yield from metrics.fleet_metrics(
                snapshot.population, self._level, snapshot.ledger, self._scope.edge_version
            )

    def _follow(self) -> None:
        start = (self._ledger, self._settings, self._scope, self._now)
        for _ in range(3):
            if self._follower is None:
                self._caught_up = False
                self._follower = Follower.resume(*start) or Follower.rebuild(*start)
            follower = self._follower
            deadline = math.inf if self._caught_up else time.monotonic() + _REBUILD_STEP
            try:
                self._caught_up = follower.advance(self._now, deadline)
            except Overtaken:
                log.warning("the ledger's history changed; rebuilding the live figures")
                self._follower, self._caught_up = None, False
                continue
            overdue = abs(self._now - self._saved_at) >= _SAVE_INTERVAL
            if follower.rows_unsaved >= (1 if overdue else _SAVE_AFTER_ROWS):
                self._save()
            if self._follower is follower:
                return

    def _save(self) -> None:
        if self._follower is None or not self._follower.rows_unsaved:
            return
        self._saved_at = self._now
        try:
            self._follower = self._follower.save(self._now)
        except Unavailable as error:
            # A full disk can still be read, and the tallies can always be rebuilt.
            log.debug("the live figures were not saved: %s", error)

    def _publish(self) -> None:
        follower = self._follower
        if follower is None or not self._caught_up:
            if self._snapshot.whole:
                self._snapshot, self._published = Snapshot(self._settings, self._level), None
            return
        tallies, position = follower.tallies, follower.position
        dropped = tallies.drop_before(first_bucket(self._now, self._settings.window))
        self._since = max(tallies.first * tallies.width, position.complete_since)
        state = (position.lineage, position.decisions, position.revisions)
        if dropped or state != self._published:
            self._published = state
            self._snapshot = Snapshot(self._settings, self._level, tallies, follower.ledger_name)

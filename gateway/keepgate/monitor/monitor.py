"""Live figures over the window, read from the ledger so that every replica shows the same."""

import logging
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from prometheus_client import Metric

from keepgate.core.decision import OUTCOMES, Scope
from keepgate.core.errors import Unavailable
from keepgate.core.memo import Memo
from keepgate.monitor import charts, metrics
from keepgate.monitor.caveats import LOW_RESPONSE
from keepgate.monitor.fine_totals import FineTotals
from keepgate.monitor.follower import Follower, Lag
from keepgate.monitor.running_totals import MonitorLedger, RunningTotals
from keepgate.monitor.sampling import review_probability, sustainable_review
from keepgate.monitor.settings import MonitorSettings, ReviewSettings
from keepgate.monitor.snapshot import Snapshot
from keepgate.monitor.totals import BUCKETS, Blocks, ExcludedFeedback, Level, first_bucket

log = logging.getLogger(__name__)

_REBUILD_STEP = 1.0
"""Seconds that one pass spends on a rebuild, so that its thread gets on with other work."""
_SAVE_INTERVAL = 60.0
_SAVE_AFTER_ROWS = 2_500
"""Bounds what a start after a crash has to read again."""
_FINE_BUCKETS, _FINE_DECISIONS = 24, 300_000
"""Traffic within this many buckets and decisions is read again, to chart it in finer steps."""


class Monitor:
    """`catch_up` and `save` block on the ledger. All else is safe from any thread."""

    totals_type = RunningTotals

    def __init__(
        self, ledger: MonitorLedger, settings: MonitorSettings, scope: Scope, level: Level = "call"
    ) -> None:
        self._ledger, self._settings, self._scope = ledger, settings, scope
        self._level = level
        self.lag: Lag | None = None
        """Set by whatever keeps calling `catch_up`."""
        self._lock = threading.Lock()
        self._running: RunningTotals | None = None
        self._snapshot = Snapshot(settings, level)
        self._pace: tuple[int, float | None] = (0, None)
        self._fine: FineTotals | None = None
        self._fine_lock, self._fine_from = threading.Lock(), ("", 0)
        self._metrics: Memo[Metric] = Memo()
        self._caught_up = False
        self._problem: str | None = None
        self._now = self._saved_at = self._since = 0.0

    def catch_up(self, follower: Follower, now: float) -> None:
        """If this fails, the figures say that they are stale."""
        with self._lock:
            self._now = now
            try:
                self._read(follower)
                self._problem = None
            except Unavailable as error:
                self._problem = str(error)
            except Exception:
                self._problem = "keepgate failed, and its log has the cause"
                raise
            finally:
                self._publish()
                self._pace = self._snapshot.pace(now)

    @property
    def up_to_date(self) -> bool:
        """Whether the last pass read all that there was."""
        return self._caught_up and self._problem is None

    def save(self) -> None:
        """Store the totals now, so that the next start has nothing to read again."""
        with self._lock:
            self._save()

    def stats(self) -> dict[str, Any]:
        """The monitor's part of /v1/stats. Nested values are shared: do not alter them."""
        snapshot = self._snapshot
        status = "rebuilding" if not snapshot.complete else "current"
        warnings = snapshot.caveats
        if message := self._why_stale(snapshot):
            status = "stale"
            warnings = [{"source": "all", "code": status, "message": message}, *warnings]
        elif not snapshot.complete:
            message = "The figures are being rebuilt from the ledger, and are unknown until then."
            warnings = [{"source": "all", "code": status, "message": message}]
        excluded = snapshot.population.row("apart", "kept", len(ExcludedFeedback))
        samples = snapshot.population.samples.items()
        return {
            **snapshot.summary,
            **({} if snapshot.complete else {"decisions": dict.fromkeys(OUTCOMES)}),
            "window": {
                "status": status,
                "seconds": self._settings.window,
                "since": self._since if snapshot.complete else None,
                "edge_version": self._scope.edge_version,
                "level": self._level,
                "ledger": self._ledger.name or None,
            },
            "decisions_per_day": self._pace[1],
            "label_age": {name: self._age(each.last_label_time) for name, each in samples},
            "kept_label_age": {name: self._age(s.last_kept_label_time) for name, s in samples},
            "review": {
                **snapshot.missing(self._now),
                "reached_age": self._age(snapshot.unreviewed.time),
                "keep_up": self._keep_up(snapshot),
                "complaints": round(excluded[ExcludedFeedback.COMPLAINTS]),
            },
            "audit": snapshot.missing_audits,
            "warnings": warnings,
        }

    def _why_stale(self, snapshot: Snapshot) -> str | None:
        if (problem := self._problem) is not None:
            return f"The figures are not being updated: {problem}."
        if snapshot.complete and self.lag is not None and self.lag.behind:
            return (
                "The figures have fallen behind the ledger, and lack the latest decisions and "
                "labels. The machine is too busy, or the ledger is slow to read."
            )
        return None

    def warns_of(self, code: str) -> bool:
        """Far cheaper than `stats`."""
        return any(each["code"] == code for each in self._snapshot.caveats)

    def _age(self, time: float | None) -> float | None:
        return None if time is None else round(max(self._now - time, 0.0), 3)

    def _keep_up(self, snapshot: Snapshot) -> dict[str, Any] | None:
        """The review rate that the labels keep up with. None unless they fall well short."""
        truth, decisions = snapshot.summary["sources"]["truth"], snapshot.population.counts
        drawn = sum(each["drawn"] for each in truth["outcomes"].values())
        if not 0 < truth["labels"] < LOW_RESPONSE * drawn:
            return None
        span = self._now - min(snapshot.buckets) * self._settings.window / BUCKETS
        return sustainable_review(truth["labels"], sum(decisions.values()), self._pace[1], span)

    def history(self, points: int = 42) -> list[dict[str, Any]]:
        """The error figures and ECE over time, oldest first. It may block."""
        return charts.history(*self._steps(), self._settings, self._level, max(points, 1))

    def latest(self, source: str) -> dict[str, Any] | None:
        """Kept error lately, which the window's average can hide. It may block."""
        return charts.latest(*self._steps(), self._settings, self._level, source)

    def _steps(self) -> tuple[dict[int, Blocks], float]:
        """The finest buckets to be had, and their width."""
        snapshot, width = self._snapshot, self._settings.window / BUCKETS
        buckets, decisions = snapshot.buckets, sum(snapshot.population.counts.values())
        with self._fine_lock, suppress(Unavailable):
            fine, self._fine = self._fine, None
            if 0 < decisions <= _FINE_DECISIONS and max(buckets) - min(buckets) < _FINE_BUCKETS:
                if not (fine and fine.valid) or self._fine_from != (snapshot.ledger, min(buckets)):
                    fine = FineTotals(self._ledger, self._settings, self._scope, self._now)
                self._fine, self._fine_from = fine, (snapshot.ledger, min(buckets))
                if fine.catch_up() and fine.buckets and fine.width < width:
                    return {n: dict(each) for n, each in fine.buckets.items()}, fine.width
        return buckets, width

    def unsliced(self) -> dict[str, Any] | None:
        return self._snapshot.unsliced

    def reliability(self) -> dict[str, Any]:
        return charts.reliability(self._snapshot.population, self._level)

    def histogram(self) -> dict[str, Any]:
        return charts.histogram(self._snapshot.population)

    def what_if(self, low: float | None, high: float | None) -> dict[str, Any]:
        """None, like infinity, stands for never."""
        low, high = (math.inf if each is None else each for each in (low, high))
        return charts.what_if(self._snapshot.population, low, high, self._level)

    def review_probability(self, review: ReviewSettings) -> float:
        """The mean probability with which to draw the next decisions for review."""
        pace = self._pace if self._snapshot.complete else None
        return review_probability(review, self._settings.window, pace)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.get((self._snapshot, self._why_stale(self._snapshot)), self._collect)

    def _collect(self) -> Iterable[Metric]:
        snapshot = self._snapshot
        yield from metrics.figure_metrics(self.stats())
        # Partial or stale sums would be averaged with those of the replicas that are current.
        if snapshot.complete and not self._why_stale(snapshot):
            yield from metrics.window_sum_metrics(
                snapshot.population, self._level, snapshot.ledger, self._scope.edge_version
            )

    def _read(self, follower: Follower) -> None:
        start = (self._ledger, self._settings, self._scope, self._now)
        deadline = time.monotonic() + _REBUILD_STEP
        while True:
            if self._running is None:
                self._caught_up = False
                kind = self.totals_type
                self._running = kind.resume(*start) or kind.rebuild(*start)
            running = self._running
            chunk = follower.after(self._scope, running.position.cursor)
            if chunk.gap or running.outdated(self._now):
                log.warning("the ledger's history changed; rebuilding the live figures")
                self._running, self._caught_up = None, False
            else:
                running.add(chunk)
                self._caught_up |= chunk.last
            out_of_time = not self._caught_up and time.monotonic() > deadline
            if chunk.last or out_of_time:
                overdue = abs(self._now - self._saved_at) >= _SAVE_INTERVAL
                if running.rows_unsaved >= (1 if overdue else _SAVE_AFTER_ROWS):
                    self._save()
                # Saving may adopt another replica's totals, which have more to read.
                if out_of_time or self._running is running:
                    return

    def _save(self) -> None:
        if self._running is None or not self._running.rows_unsaved:
            return
        self._saved_at = self._now
        try:
            self._running = self._running.save(self._now)
        except Unavailable as error:
            # A full disk can still be read, and the totals can always be rebuilt.
            log.debug("the live figures were not saved: %s", error)

    def _publish(self) -> None:
        running = self._running
        if running is None or not self._caught_up:
            if self._snapshot.complete:
                self._snapshot = Snapshot(self._settings, self._level)
            return
        totals = running.totals
        dropped = totals.drop_before(first_bucket(self._now, self._settings.window))
        self._since = max(totals.first * totals.width, running.position.complete_since)
        if dropped or running.unpublished:
            running.unpublished = False
            self._snapshot = Snapshot(
                self._settings,
                self._level,
                totals,
                running.ledger_name,
                running.position.unreviewed,
            )

"""What a cascade has kept and asked of the cloud over time, whichever model was in force."""

from collections.abc import Iterable, Iterator
from copy import copy
from enum import IntEnum
from typing import Any, Protocol

import msgspec
from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.cloud.protocol import NOT_ASKED
from keepgate.core.decision import Decision, Scope
from keepgate.core.memo import Memo
from keepgate.ledger.protocol import DecisionLog, StateStore
from keepgate.ledger.state_store import StateCell
from keepgate.monitor.follower import Cursor, Follower, LogChunk

_MAX_POINTS, _MAX_VERSIONS = 96, 50
_CHUNKS_PER_PASS = 4
_SAVE_SECONDS = 30.0


class Count(IntEnum):
    """The order is a stored format."""

    KEPT = 0
    ESCALATED = 1
    CACHED = 2
    UNANSWERED = 3
    AUDITS = 4
    LABELS = 5


class AutopilotCounts(msgspec.Struct):
    """The decisions under one budget of autopilot's. The names are stored, and in /v1/stats."""

    requests: int = 0
    """Kept or answered by the cloud: those that the promise is about."""
    kept: int = 0
    cloud_calls: int = 0
    """Audits and calls that failed are included, and retries are not."""
    audits: int = 0
    unanswered_audits: int = 0
    fallbacks: int = 0
    abstained: int = 0
    local_only: int = 0
    """Also those that had no input to send."""

    def add(self, decision: Decision) -> None:
        outcome = decision.outcome
        if not decision.cloud_chance:
            self.local_only += 1
        elif outcome == "kept":
            self.requests += 1
            self.kept += 1
        else:
            self.requests += outcome == "escalated"
            self.fallbacks += outcome == "fallback"
            self.abstained += outcome == "abstained"
            asked = decision.cloud_drawn and decision.cloud_failure not in NOT_ASKED
            self.cloud_calls += asked and not decision.cached
            if decision.cloud_chance < 1:
                self.audits += 1
                self.unanswered_audits += outcome != "escalated"


class SavingsLedger(DecisionLog, StateStore, Protocol):
    """The parts of the ledger that the savings use."""


class _State(msgspec.Struct):
    cursors: dict[str, tuple[int, int]] = {}
    """For each edge version; the latest in force is last."""
    forgotten: tuple[int, int] = (0, 0)
    """A version that has no cursor was counted no further than this."""
    width: int = 2
    """Seconds per point. It doubles whenever there are too many points."""
    points: dict[int, list[int]] = {}
    autopilot: dict[float, AutopilotCounts] = {}
    """By budget."""


class Savings:
    """The counts are stored with the cursors that they were read up to, so none counts twice."""

    def __init__(self, ledger: SavingsLedger, scope: Scope) -> None:
        self.scope = scope
        """Of the release in force."""
        self._ledger = ledger
        self._cell = StateCell(ledger, scope.state_name("savings/1"), _State)
        self._state, self._ledger_name = _State(), ""
        self._saved_at, self._unsaved = 0.0, False
        self._shown: tuple[int, dict[int, list[int]]] | None = None
        self._shown_autopilot: dict[float, AutopilotCounts] | None = None
        self._metrics: Memo[Metric] = Memo()

    def catch_up(self, follower: Follower, now: float) -> None:
        # Read the logs' ends first: that is what notices a replaced database.
        if follower.ends and self._ledger_name != self._ledger.name:
            self._load()
        state, version = self._state, self.scope.edge_version
        known = version in state.cursors
        state.cursors[version] = state.cursors.pop(version) if known else self._start(state)
        if len(state.cursors) > _MAX_VERSIONS:
            state.forgotten = max(state.forgotten, state.cursors.pop(next(iter(state.cursors))))
        complete = True
        # Answers and labels for the previous release may still be arriving.
        for version in list(state.cursors)[-2:]:
            scope = msgspec.structs.replace(self.scope, edge_version=version)
            for _ in range(_CHUNKS_PER_PASS):
                chunk = follower.after(scope, Cursor(*state.cursors[version]))
                state.cursors[version] = chunk.until
                self._add(chunk)
                if chunk.last:
                    break
            complete &= chunk.last
        if complete:
            self._shown = state.width, {key: list(row) for key, row in state.points.items()}
            self._shown_autopilot = {key: copy(each) for key, each in state.autopilot.items()}
        if abs(now - self._saved_at) >= _SAVE_SECONDS:
            self._saved_at = now
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        if self._cell.save(self._state):
            self._unsaved = False
        else:
            self._load()

    def totals(self) -> dict[Count, int] | None:
        """None until the ledger has been read."""
        if (shown := self._shown) is None:
            return None
        return {count: sum(row[count] for row in shown[1].values()) for count in Count}

    def under_autopilot(self, budget: float) -> AutopilotCounts | None:
        """None until the ledger has been read."""
        shown = self._shown_autopilot
        return None if shown is None else shown.get(budget, AutopilotCounts())

    def answers(self, source: str) -> int:
        """How many labels or cloud answers there have been to learn from."""
        counts = (Count.LABELS,) if source == "truth" else (Count.ESCALATED, Count.AUDITS)
        totals = self.totals()
        return sum(totals[count] for count in counts) if totals else 0

    def summary(self, price: float | None) -> dict[str, Any] | None:
        """The `savings` of /v1/stats. `price` is that of one call."""
        if (totals := self.totals()) is None or self._shown is None:
            return None
        width, points = self._shown
        series = [
            {"start": key * width, "end": (key + 1) * width, **_shares(row)}
            for key, row in sorted(points.items())
            if _requests(row)
        ]
        row = list(totals.values())
        return {
            "since": series[0]["start"] if series else None,
            **_shares(row),
            **{count.name.lower(): totals[count] for count in Count if count != Count.LABELS},
            **savings_figures(
                _requests(row), row[Count.KEPT] + row[Count.CACHED], row[Count.AUDITS], price
            ),
            "cloud_calls": totals[Count.ESCALATED] + totals[Count.AUDITS],
            "over_time": series,
        }

    def collect(self) -> Iterable[Metric]:
        return self._metrics.get(self._shown, self._collect)

    def _collect(self) -> Iterator[Metric]:
        if (totals := self.totals()) is not None:
            counts = GaugeMetricFamily(
                "keepgate_savings_requests",
                "Requests over all releases and replicas, by cost. Audits are of kept ones.",
                labels=["kind"],
            )
            for count in list(Count)[: Count.LABELS]:
                counts.add_metric([count.name.lower()], totals[count])
            yield counts

    def _load(self) -> None:
        self._state, self._unsaved = self._cell.load_or_discard() or _State(), False
        self._ledger_name = self._ledger.name

    def _start(self, state: _State) -> tuple[int, int]:
        """Before the horizon only labelled rows are left, and they would bias the shares."""
        horizon = self._ledger.horizon()
        decisions, revisions = state.forgotten
        if state.cursors and self._ledger.first_sequence(self.scope, 0.0) is None:
            revisions = max(cursor[1] for cursor in state.cursors.values())
        return max(decisions, horizon.decisions), max(revisions, horizon.revisions)

    def _add(self, chunk: LogChunk) -> None:
        state = self._state
        for time, count in _counted(chunk):
            key = int(time // state.width)
            if key not in state.points:
                state.points[key] = [0] * len(Count)
            state.points[key][count] += 1
            self._unsaved = True
        for _, decision in chunk.decisions:
            if (budget := decision.budget) is not None:
                if budget not in state.autopilot:
                    state.autopilot[budget] = AutopilotCounts()
                state.autopilot[budget].add(decision)
        while len(state.points) > _MAX_POINTS:
            points, state.points, state.width = state.points, {}, 2 * state.width
            for key, row in points.items():
                other = state.points.get(key // 2, [0] * len(Count))
                state.points[key // 2] = [a + b for a, b in zip(row, other, strict=True)]


def savings_figures(
    requests: float, spared: float, audits: float, price: float | None
) -> dict[str, Any]:
    """The saving against sending every request. One that the cloud failed to answer is none."""
    saved = round(spared - audits)
    return {
        "calls_saved": saved,
        "calls_saved_share": saved / requests if requests else None,
        "price_per_call": price,
        "money_saved": None if price is None else round(saved * price, 9),
    }


def _counted(chunk: LogChunk) -> Iterator[tuple[float, Count]]:
    for _, decision in chunk.decisions:
        if decision.outcome == "kept":
            yield decision.time, Count.KEPT
        elif decision.outcome == "escalated":
            yield decision.time, Count.CACHED if decision.cached else Count.ESCALATED
        else:
            yield decision.time, Count.UNANSWERED
    for revision in chunk.revisions:
        before, after = revision.before, revision.after
        if before.cloud_prediction is None and after.cloud_prediction is not None:
            yield after.time, Count.AUDITS
        if before.label_time is None and after.label_time is not None:
            yield after.time, Count.LABELS


def _requests(row: list[int]) -> int:
    return sum(row[: Count.AUDITS])


def _shares(row: list[int]) -> dict[str, Any]:
    requests = _requests(row)
    return {
        "requests": requests,
        "kept_share": row[Count.KEPT] / requests if requests else None,
        "cached_share": row[Count.CACHED] / requests if requests else None,
    }

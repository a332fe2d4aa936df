"""The draws behind the verdict. They outlast the monitor's window and the ledger's retention."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np

from keepgate.core.decision import Decision, Scope
from keepgate.core.errors import Unavailable
from keepgate.core.policy import Policy
from keepgate.guard.ledger_arrays import GuardLedger, as_dtype, in_time_order, join, pick
from keepgate.guard.state import digest
from keepgate.ledger.state_store import StateCell
from keepgate.monitor.caveats import LOW_RESPONSE
from keepgate.monitor.evidence import (
    DRAW,
    KEPT_ERROR,
    Goals,
    Rows,
    claims_of,
    draw_rows,
    draws_of,
    is_evidence,
    short_hash,
)
from keepgate.monitor.follower import Cursor, Follower, LogChunk
from keepgate.monitor.sources import PROBABILITY_FIELD, UNVETOED
from keepgate_calibrators.evidence import Claim, assess, assess_latest
from keepgate_calibrators.fleet_budgets import relative_weights

MAX_DRAWS = 20_000
_BACKLOG = 100_000
"""In decisions: how far back a new log starts, unless the window reaches further."""
_CHUNKS_PER_PASS = 8
_WEIGHT_MEMORY = 200
_ERRORS_TO_LOOK_BACK = 20
_SAVE_SECONDS_BUSY, _SAVE_SECONDS_QUIET = 60.0, 3600.0
_REFRESH_SECONDS = _AUDIT_WAIT = 60.0

_HELD = np.dtype(
    [
        *DRAW.descr,
        ("vetoed", "?"),
        ("class_held", "?"),
        ("server", "<u4"),  # A hash of the machine and its edge version.
        ("config", "<u4"),
        ("model", "<u4"),  # A hash of the model that the edge's chat server named.
    ]
)
"""A stored format."""


class Serving(NamedTuple):
    """What a gateway has in force. Its draws are replayed through these thresholds."""

    low: float
    high: float
    since: float = 0.0
    """Earlier draws were made under other vetoes or another cloud."""
    config_version: str | None = None
    """Given by a hub, which does not know the thresholds by class."""


class _Saved(msgspec.Struct):
    basis: str
    """The vetoes and the cloud. If they change, the evidence starts again."""
    reading: str
    """The settings that turn decisions into rows. If they change, the ledger is read again."""
    ledger: str
    since: float
    cursor: tuple[int, int]
    rows: Rows
    max_chance: float = 1.0
    """Under heavy traffic, draws are thinned until none is likelier than this."""
    models: dict[int, int] = {}
    """By `server`: the latest `model`. Only its draws count."""


def _thinning_draw(ids: Any) -> Any:
    """Uniform from 0 to 1, the same on every replica, and blind to the label."""
    return ids / 2.0**64


def _server(decision: Decision) -> str:
    return f"{decision.origin} {decision.edge_version}"


class _DrawLog:
    """One source's draws. Only the follower's thread changes it; `rows` is replaced whole."""

    def __init__(
        self,
        ledger: GuardLedger,
        scope: Scope,
        goals: Goals,
        policy: Policy,
        names: Callable[[Any], Sequence[str]],
        now: float,
    ) -> None:
        self._ledger, self._scope, self._goals = ledger, scope, goals
        self._by_class, self._names, self._created = policy.high_by_class, names, now
        vetoes = digest(policy.model_copy(update={"low": 0.0, "high": 0.0}))
        self.basis = f"{vetoes}/{goals.cloud_version}"
        self.reading = repr((goals.correctness, goals.missing_at_random, sorted(goals.max_miss)))
        name = scope.state_name(f"draws/{scope.edge_version}/{goals.source}")
        self._cell = StateCell(ledger, name, _Saved)
        self._state: _Saved | None = None
        self._saved_at, self._unsaved = -math.inf, 0
        self.rows: Rows = np.zeros(0, _HELD)
        self.since, self.caught_up = 0.0, False

    def catch_up(self, follower: Follower, now: float, window: float) -> None:
        ends = follower.ends
        if self._state is None or self._state.ledger != self._ledger.name:
            self._state, self.caught_up = self._open(ends, now - window), False
        state = self._state
        for _ in range(_CHUNKS_PER_PASS):
            chunk = follower.after(self._scope, Cursor(*state.cursor))
            if chunk.gap:
                self._skip_gap(state, follower.ends, now - window)
                continue
            self._add(state, chunk)
            _bound(state, now - window)
            if chunk.last:
                break
        self.rows, self.since = state.rows, state.since
        self.caught_up |= chunk.last and not chunk.gap
        interval = _SAVE_SECONDS_BUSY if self._unsaved > MAX_DRAWS else _SAVE_SECONDS_QUIET
        if abs(now - self._saved_at) >= interval:
            self._saved_at = now
            # A full disk can still be read, and the logs can be read again.
            with suppress(Unavailable):
                self.save()

    def save(self) -> None:
        """Replicas read the same logs, so it does not matter whose copy is stored."""
        if self._state is not None and self._unsaved:
            self._cell.overwrite(self._state)
            self._unsaved = 0

    def _open(self, ends: Cursor, window_start: float) -> _Saved:
        saved, since = self._cell.load_or_discard(), 0.0
        if saved is not None:
            since = saved.since if saved.basis == self.basis else self._created
            wanted = (self.basis, self.reading, self._ledger.name)
            if (saved.basis, saved.reading, saved.ledger) == wanted:
                return saved
        self._unsaved, self._saved_at = 1, -math.inf
        start, rows = self._start(ends, window_start, since), np.zeros(0, _HELD)
        return _Saved(self.basis, self.reading, self._ledger.name, since, start, rows)

    def _start(self, ends: Cursor, window_start: float, since: float) -> Cursor:
        """Never before the horizon, where only labelled decisions are left."""
        horizon = self._ledger.horizon()
        first = self._ledger.first_sequence(self._scope, max(window_start, since))
        start = ends.decisions - (0 if since > window_start else _BACKLOG)
        start = max(start if first is None else min(start, first - 1), horizon.decisions)
        return ends if start >= ends.decisions else Cursor(start, horizon.revisions)

    def _skip_gap(self, state: _Saved, ends: Cursor, window_start: float) -> None:
        cursor, horizon = Cursor(*state.cursor), self._ledger.horizon()
        if cursor.beyond(ends):
            # A backup was restored.
            state.cursor, state.rows = self._start(ends, window_start, state.since), state.rows[:0]
        else:
            state.cursor = max(cursor[0], horizon.decisions), max(cursor[1], horizon.revisions)

    def _add(self, state: _Saved, chunk: LogChunk) -> None:
        goals, rows = self._goals, state.rows
        named = {_server(d): d.server_model for _, d in chunk.decisions if d.server_model}
        models = state.models | {short_hash(key): short_hash(name) for key, name in named.items()}
        if models != state.models:
            # A new array, because summaries are cached by its identity.
            state.models, rows = models, rows.copy()
        new = {d.id: d for _, d in chunk.decisions if is_evidence(d, goals)}
        revised: dict[str, Decision] = {}
        for each in chunk.revisions:
            # A draw that was excused enters with its answer.
            enters = each.after.id in new or not is_evidence(each.before, goals)
            (new if enters else revised)[each.after.id] = each.after
        if new:
            fresh = [d for d in new.values() if d.time >= state.since and is_evidence(d, goals)]
            if state.max_chance < 1:
                field = PROBABILITY_FIELD[goals.source]
                fresh = [
                    d
                    for d in fresh
                    if _thinning_draw(short_hash(d.id, 8)) * getattr(d, field) < state.max_chance
                ]
            rows = join(rows, self._rows(fresh))
            if (np.diff(rows["time"]) < 0).any():
                rows = in_time_order(rows)
        if revised:
            changed = self._rows(list(revised.values()))
            counts = np.array([is_evidence(each, goals) for each in revised.values()])
            order = np.argsort(changed["id"])
            held = np.flatnonzero(np.isin(rows["id"], changed["id"]))
            source = order[np.searchsorted(changed["id"], rows["id"][held], sorter=order)]
            rows, stays = rows.copy(), np.ones(len(rows), bool)
            rows[held], stays[held] = changed[source], counts[source]
            rows = rows if stays.all() else pick(rows, stays)
        moved = tuple(chunk.until) != tuple(state.cursor)
        self._unsaved += len(chunk.decisions) + len(chunk.revisions) + moved
        state.rows, state.cursor = rows, chunk.until

    def _rows(self, decisions: list[Decision]) -> Rows:
        rows = as_dtype(draw_rows(decisions, self._goals), _HELD)
        rows["vetoed"] = [d.reason not in UNVETOED for d in decisions]
        for column, names in (
            ("server", list(map(_server, decisions))),
            ("model", [d.server_model for d in decisions]),
            ("config", [d.config_version for d in decisions]),
        ):
            hashes = {name: short_hash(name) for name in set(names)}
            rows[column] = [hashes[name] for name in names]
        if self._by_class:
            rows["class_held"] = [self._held_by_class(d) for d in decisions]
        return rows

    def _held_by_class(self, decision: Decision) -> bool:
        answer, confidence = decision.edge_prediction, decision.confidence or 0.0
        names = () if answer is None else self._names(answer)
        return any(confidence < self._by_class.get(name, 0.0) for name in names)

    def replayed(self, serving: Serving | Mapping[str, Serving]) -> Rows:
        """The rows of what serves now, as its thresholds would have decided them."""
        rows, state = self.rows, self._state
        if state and state.models:
            latest = [state.models.get(each, 0) for each in rows["server"].tolist()]
            rows = pick(rows, (rows["model"] == 0) | (rows["model"] == latest))
        if isinstance(serving, Serving):
            rows, (low, high), as_recorded = rows.copy(), serving[:2], np.zeros(len(rows), bool)
        else:
            entries = [
                (short_hash(name), *each[:3], short_hash(each.config_version))
                for name, each in serving.items()
            ]
            table = np.array([*sorted(entries), (math.inf,) * 5])
            own = table[np.searchsorted(table[:, 0], rows["server"])]
            counts = (own[:, 0] == rows["server"]) & (rows["time"] >= own[:, 3])
            rows, (_, low, high, _, config) = pick(rows, counts), own[counts].T
            as_recorded = rows["config"] == config
        held = rows["class_held"] | (as_recorded & ~rows["kept"])
        # NaN is the confidence of an answer that no threshold decided.
        unscored = np.isnan(rows["confidence"]) & rows["kept"]
        rows["servable"] = unscored | (~rows["vetoed"] & (rows["confidence"] >= low))
        rows["kept"] = unscored | (rows["servable"] & ~held & (rows["confidence"] >= high))
        rows["chance"] = np.minimum(rows["chance"], state.max_chance if state else 1)
        return rows


def _bound(state: _Saved, window_start: float) -> None:
    """Forget the oldest draws. If the window alone has too many, thin them instead.

    Thinning goes by id, so that a draw is still held when its label comes, however late.
    """
    rows = state.rows
    recent = len(rows) - int(np.searchsorted(rows["time"], window_start))
    if recent < MAX_DRAWS // 8:
        state.max_chance = 1.0
    if len(rows) <= MAX_DRAWS:
        return
    rows = rows[-max(recent, 3 * MAX_DRAWS // 4) :]
    while len(rows) > 3 * MAX_DRAWS // 4:
        state.max_chance *= 0.75
        rows = pick(rows, _thinning_draw(rows["id"]) * rows["chance"] < state.max_chance)
    state.rows = rows


class LiveEvidence:
    """What the draws show about each goal. Only the follower's thread calls `catch_up`."""

    def __init__(
        self,
        ledger: GuardLedger,
        scope: Scope,
        goals: Goals,
        policy: Policy,
        window: float,
        now: float,
        names: Callable[[Any], Sequence[str]] = lambda answer: (),
        previous: "LiveEvidence | None" = None,
    ) -> None:
        self.goals, self._scope, self._window, self._now = goals, scope, window, now
        self._logs: dict[str, _DrawLog] = {}
        self._summary: tuple[Any, list[Rows], dict[str, Any]] | None = None
        # True labels may show a broken budget whatever the cloud says.
        for source in {goals.source, "truth"} if goals.limit else ():
            cloud = goals.cloud_version if source == "cloud" else None
            own = replace(goals, source=source, cloud_version=cloud)
            log = _DrawLog(ledger, scope, own, policy, names, now)
            old = previous._logs.get(source) if previous and previous._scope == scope else None
            reusable = old is not None and (old.basis, old.reading) == (log.basis, log.reading)
            self._logs[source] = old if old and reusable else log

    @property
    def since(self) -> float:
        """When the evidence last started again; 0 if it never has."""
        return max((log.since for log in self._logs.values()), default=0.0)

    def catch_up(self, follower: Follower, now: float) -> None:
        self._now = now
        for log in self._logs.values():
            log.catch_up(follower, now, self._window)

    def save(self) -> None:
        for log in self._logs.values():
            log.save()

    def summary(self, serving: Serving | Mapping[str, Serving]) -> dict[str, Any]:
        """`evidence` in /v1/stats. A hub gives what each device serves, by "NAME EDGE_VERSION"."""
        key, rows = (serving, self._now // _REFRESH_SECONDS), [x.rows for x in self._logs.values()]
        known = self._summary
        if not (known and known[0] == key and list(map(id, known[1])) == list(map(id, rows))):
            found = {
                name: self._findings(log.replayed(serving), name)
                for name, log in self._logs.items()
            }
            known = self._summary = key, rows, found
        complete = all(log.caught_up for log in self._logs.values())
        return {"complete": complete, "since": self.since or None, **known[2]}

    def _findings(self, rows: Rows, source: str) -> dict[str, Any]:
        wait = _AUDIT_WAIT, _AUDIT_WAIT
        if source == "truth":
            delay = self.goals.label_delay
            wait = max(self._window / 168, delay), max(self._window / 4, delay)
        recent = rows[np.searchsorted(rows["time"], self._now - self._window) :]
        draws, recent_draws = (draws_of(each, self._now, wait=wait) for each in (rows, recent))
        found = {}
        for claim, recent_claim in zip(
            claims_of(rows, self.goals), claims_of(recent, self.goals), strict=True
        ):
            # Over months the rate of draws changes, and the lowest must not mute all the others.
            weight = np.ones(len(rows))
            if len(chance := rows["chance"][claim.exposed].astype(np.float64)):
                weight[claim.exposed] = relative_weights(chance, len(chance), _WEIGHT_MEMORY)
            held = assess_latest(replace(draws, weight=weight), claim)
            window = assess(recent_draws, recent_claim)
            found[claim.name] = held._asdict() | {"window": window._asdict()}
        return found

    def confirms_alarm(self, onset: float) -> bool:
        """Whether an alarm is more than an effect of which draws got their answers.

        Either most were answered, or some gateway is over the limit even if the rest were right.
        """
        limit, log = self.goals.limit, self._logs.get(self.goals.source)
        if limit is None or log is None or not log.caught_up:
            return True
        kept = pick(log.rows, log.rows["kept"])
        answered = np.flatnonzero(~np.isnan(kept["wrong"]))
        kept = kept[: answered[-1] + 1] if len(answered) else kept
        # The onset was chosen for the errors after it, so look further back as well.
        start = min(
            int(np.searchsorted(kept["time"], onset)), len(kept) - _ERRORS_TO_LOOK_BACK / limit
        )
        latest = kept[max(int(start), 0) :]
        if np.count_nonzero(~np.isnan(latest["wrong"])) >= LOW_RESPONSE * len(latest):
            return True
        window = kept[np.searchsorted(kept["time"], self._now - self._window) :]
        servers = np.unique(latest["server"][latest["wrong"] == 1])
        parts = [latest, window, *(pick(latest, latest["server"] == each) for each in servers)]
        claims = (Claim.error(KEPT_ERROR, limit, each["kept"], each["wrong"]) for each in parts)
        return any(
            assess(*pair).side == "over" for pair in zip(map(draws_of, parts), claims, strict=True)
        )

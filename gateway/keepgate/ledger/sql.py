"""The ledger, in SQL that SQLite and PostgreSQL both accept."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, product
from typing import Any

from keepgate.core.clock import now as current_time
from keepgate.core.decision import Decision, Label, Scope
from keepgate.core.errors import Unavailable, UnknownDecision
from keepgate.ledger import codec, retention
from keepgate.ledger.database import ROWS_PER_STATEMENT, Database, in_parts, placeholders
from keepgate.ledger.lost_keys import LostKeys
from keepgate.ledger.protocol import (
    ApplyAnswer,
    ApplyLabel,
    Horizon,
    QueuedAudit,
    ReviewLease,
    Revision,
)
from keepgate.ledger.review_queue import SPARE_PICKS, lease_free, pick_awaiting
from keepgate.ledger.rows import (
    AWAITING,
    CURRENT,
    LABELLED,
    UNDRAWN,
    Reviser,
    audit_insertion,
    indexed_version,
    insertion,
    storable,
)
from keepgate.ledger.sql_stores import SqlShadows, SqlState

_ROWS_PER_SCAN = 500
_ROWS_PER_SKIP = 20_000


def _indexed_versions(scope: Scope) -> list[str]:
    return [indexed_version(scope.edge_version, cascade) for cascade in scope.cascades]


def _index_runs(scope: Scope) -> list[tuple[Any, Any]]:
    """Each pair of version and review state. Within a pair, the index is in the log's order."""
    return list(product(_indexed_versions(scope), (UNDRAWN, AWAITING, LABELLED)))


class SqlLedger(SqlState, SqlShadows):
    """See the parts of `Ledger` for what each method promises."""

    def __init__(self, database: Database, clock: Callable[[], float] = current_time) -> None:
        super().__init__(database)
        self._clock = clock
        # A crash may have come between a deletion and its scrub.
        self._needs_scrub = True
        self._last_searches: dict[tuple[str, Scope], tuple[float, int]] = {}
        self._append_failure: str | None = None
        self._lost_keys = LostKeys()

    @property
    def name(self) -> str:
        return self._database.name

    def append(self, decisions: Sequence[Decision]) -> None:
        try:
            self._insert(decisions)
        except Unavailable as error:
            self._append_failure = str(error)
            raise
        self._append_failure = None
        with suppress(Unavailable):
            self._lost_keys.store_some(self._database)

    def note_lost(self, decisions: Sequence[Decision]) -> None:
        self._lost_keys.note(decisions)

    def _insert(self, decisions: Sequence[Decision]) -> None:
        audited = [each for each in decisions if each.audit_request is not None]
        if not audited and 0 < len(decisions) <= ROWS_PER_STATEMENT:
            self._database.write(*insertion(decisions))
            return
        with self._database.transaction() as session:
            for part in in_parts(audited):
                session.execute(*audit_insertion(part))
            for part in in_parts(decisions):
                session.execute(*insertion(part))

    def add_labels(self, labels: Sequence[Label], apply: ApplyLabel) -> list[Decision]:
        keys: dict[tuple[str, ...], set[str]] = {}
        for label in labels:
            if label.key is not None:
                keys.setdefault(label.cascades, set()).add(label.key)
        labelled = []
        with self._database.transaction() as session:
            now, reviser = self._clock(), Reviser(session, self._database.dialect)
            by_id = reviser.by_id({label.id for label in labels if label.id is not None})
            by_key = {where: reviser.latest_by_key(keys[where], where) for where in keys}
            for index, label in enumerate(labels):
                if label.id is not None:
                    found = by_id.get(label.id)
                else:
                    found = by_key.get(label.cascades, {}).get(label.key)
                    if found and self._lost_keys.may_be_superseded(found.decision, label.cascades):
                        found = None
                if found is None:
                    if self._append_failure:
                        # The decision may be missing only because the disk is full.
                        raise Unavailable(self._append_failure)
                    what = f"key {label.key!r}" if label.id is None else f"id {label.id!r}"
                    raise UnknownDecision(
                        f"item {index}: no decision has the {what:.80}; check it against the "
                        "reply. Retention may also have deleted the decision, or it may have been "
                        "made while the ledger was failing"
                    )
                apply(index, found.decision, label, now)
                labelled.append(found)
            reviser.store_changes(labelled, now)
        return [found.decision for found in labelled]

    def get(self, decision_id: str) -> Decision | None:
        query = f"SELECT {CURRENT}, logits, input FROM keepgate_decisions WHERE id = ?"
        rows = self._database.read(query, [storable(decision_id)])
        return codec.unpack(*rows[0]) if rows else None

    def scan(self, cascades: Sequence[str] | None = None, since: float = 0.0) -> Iterator[Decision]:
        query = f"""SELECT sequence, {CURRENT}, logits, input FROM keepgate_decisions
            WHERE sequence > ? AND sequence <= ? AND time >= ?
            ORDER BY sequence LIMIT {_ROWS_PER_SCAN}"""
        after, end = 0, self.log_ends()[0]
        while rows := self._database.read(query, [after, end, since]):
            after = rows[-1][0]
            # Not in the query, which must also read a ledger that has no such column yet.
            for decision in codec.unpack_rows(row[1:] for row in rows):
                if cascades is None or decision.cascade in cascades:
                    yield decision

    def _log(self, table: str, entry: str, where: str, values: list[Any], limit: int) -> str:
        """A chunk of a log as one string, since fetching rows would release the GIL for each."""
        query = f"""SELECT {self._database.dialect.concatenate}(entry, '\n') FROM (
            SELECT '[' || sequence || ',' || {entry} || ']' AS entry FROM {table}
            WHERE {where} ORDER BY sequence LIMIT ?) AS chunk"""
        return self._database.read(query, [*values, limit])[0][0] or ""

    def _in_scope(self, scope: Scope, after: int, limit: int, order: str) -> tuple[str, list[Any]]:
        """A condition for a scope's first or last rows. It reads no rows of a busier cascade."""
        run = f"""SELECT * FROM (SELECT sequence FROM keepgate_decisions WHERE edge_version = ?
            AND review_state = ? AND sequence > ? ORDER BY sequence {order} LIMIT ?) AS run"""
        runs = _index_runs(scope)
        where = f"sequence IN ({' UNION ALL '.join([run] * len(runs))} ORDER BY 1 {order} LIMIT ?)"
        return where, [*chain(*((*each, after, limit) for each in runs)), limit]

    def decisions_after(
        self, sequence: int, limit: int, *, current: bool = False, scope: Scope | None = None
    ) -> list[tuple[int, Decision]]:
        where, values = "sequence > ?", [sequence]
        if scope is not None:
            where, values = self._in_scope(scope, sequence, limit, "ASC")
        entry = CURRENT if current else "record"
        return codec.unpack_decision_log(
            self._log("keepgate_decisions", entry, where, values, limit)
        )

    def revisions_after(
        self, sequence: int, limit: int, scope: Scope | None = None
    ) -> list[Revision]:
        where, values = "sequence > ?", [sequence, *(scope.cascades if scope else ())]
        if scope is not None:
            where += f" AND cascade_name IN ({placeholders(len(scope.cascades))})"
        entry = "decision_sequence || ',' || change"
        return codec.unpack_revision_log(
            self._log("keepgate_revisions", entry, where, values, limit)
        )

    def log_ends(self) -> tuple[int, int]:
        [(decisions, revisions, pruned_decisions, pruned_revisions, name)] = self._database.read(
            """SELECT (SELECT max(sequence) FROM keepgate_decisions),
                (SELECT max(sequence) FROM keepgate_revisions), pruned_decisions, pruned_revisions,
                name FROM keepgate_meta"""
        )
        # Another replica may have created a new ledger in the same database.
        self._database.name = name
        return max(decisions or 0, pruned_decisions), max(revisions or 0, pruned_revisions)

    def cascades_after(self, decisions: int, revisions: int) -> set[str]:
        # A decision's own `cascade_name` lies behind its input, which may be large.
        query = """SELECT edge_version FROM keepgate_decisions WHERE sequence > ?
            UNION SELECT '@' || cascade_name FROM keepgate_revisions WHERE sequence > ?"""
        rows = self._database.read(query, [decisions, revisions])
        return {version.partition("@")[2] for (version,) in rows}

    def horizon(self) -> Horizon:
        query = "SELECT pruned_decisions, pruned_revisions, pruned_time FROM keepgate_meta"
        return Horizon(*self._database.read(query)[0])

    def first_sequence(self, scope: Scope, since: float) -> int | None:
        lowest = """(SELECT min(sequence) FROM keepgate_decisions
            WHERE edge_version = ? AND review_state = ?)"""
        runs = _index_runs(scope)
        [firsts] = self._database.read(
            f"SELECT {placeholders(len(runs), lowest)}", list(chain(*runs))
        )
        first = min((number for number in firsts if number is not None), default=None)
        return self._first_since(scope, first, since)

    def _first_since(self, scope: Scope, first: int | None, since: float) -> int | None:
        """Times need not rise with the sequence, so this scans. It resumes the last search."""
        if first is None:
            return None
        search = (self.name, scope)
        last_since, last_found = self._last_searches.get(search, (0.0, 0))
        end = self.log_ends()[0]
        if last_since <= since and last_found <= end:
            first = max(first, last_found)
        query = """SELECT sequence FROM keepgate_decisions
            WHERE sequence >= ? AND sequence < ? AND time >= ? ORDER BY sequence LIMIT 1"""
        for start in range(first, end + 1, _ROWS_PER_SKIP):
            if rows := self._database.read(query, [start, start + _ROWS_PER_SKIP, since]):
                self._last_searches[search] = (since, rows[0][0])
                return int(rows[0][0])
        return None

    def latest(self, scope: Scope, limit: int) -> list[Decision]:
        where, values = self._in_scope(scope, 0, limit, "DESC")
        found = self._log("keepgate_decisions", CURRENT, where, values, limit)
        return [decision for _, decision in codec.unpack_decision_log(found) if decision.id]

    def awaiting_review(
        self, scope: Scope, since: float, limit: int, lease: ReviewLease | None = None
    ) -> list[Decision]:
        picked: list[int] = []
        if (first := self.first_sequence(scope, since)) is not None:
            count = limit if lease is None else limit + len(lease.skipped) + SPARE_PICKS
            versions, last = self._versions_to_review(scope), self.log_ends()[0]
            picked = pick_awaiting(self._database, versions, first, last, count)
        if lease is not None:
            picked = lease_free(self._database, picked, since, limit, lease, self._clock())
        query = f"""SELECT {CURRENT}, logits, input FROM keepgate_decisions
            WHERE sequence = ? AND time >= ?"""
        return codec.unpack_rows(
            row for n in picked for row in self._database.read(query, [n, since])
        )

    def _versions_to_review(self, scope: Scope) -> list[str]:
        return _indexed_versions(scope)

    def claim_audits(self, cascades: Sequence[str], limit: int, lease: float) -> list[QueuedAudit]:
        now = self._clock()
        free = f"claimed_until <= ? AND cascade_name IN ({placeholders(len(cascades))})"
        with self._database.transaction() as session:
            rows = session.execute(
                f"""SELECT sequence, id, request FROM keepgate_audits WHERE {free}
                ORDER BY sequence LIMIT ?""",
                [now, *cascades, limit],
            ).fetchall()
            if rows:
                session.execute(
                    f"UPDATE keepgate_audits SET claimed_until = ? WHERE {free} AND sequence <= ?",
                    [now + lease, now, *cascades, rows[-1][0]],
                )
        return [QueuedAudit(id, request) for _, id, request in rows]

    def finish_audits(
        self,
        answers: Sequence[tuple[str, Any, float | None]],
        apply: ApplyAnswer,
        failures: Mapping[str, str] | None = None,
    ) -> None:
        ids = [id for id, _, _ in answers]
        with self._database.transaction() as session:
            for part in in_parts(ids):
                session.execute(
                    f"DELETE FROM keepgate_audits WHERE id IN ({placeholders(len(part))})", part
                )
            reviser = Reviser(session, self._database.dialect)
            by_id = reviser.by_id(ids)
            for id, prediction, confidence in answers:
                decision = by_id[id].decision if id in by_id and prediction is not None else None
                # After a lease ran out, two replicas may answer; the first one stands.
                if decision is not None and decision.cloud_prediction in (None, prediction):
                    apply(decision, prediction, confidence)
            for id, found in by_id.items():
                if found.decision.cloud_prediction is not None:
                    found.decision.audit_failure = None
                elif failures and id in failures:
                    found.decision.audit_failure = failures[id]
            reviser.store_changes(by_id.values(), self._clock())
        self._needs_scrub = True

    def inherit_audits(self, scope: Scope, cloud_version: str) -> None:
        theirs = """cascade_name = ? AND EXISTS (SELECT 1 FROM keepgate_decisions AS made
            WHERE made.id = keepgate_audits.id AND edge_version LIKE ? AND record LIKE ?)"""
        model = scope.edge_version.partition("-")[0]
        values = [scope.inherits, f"{model}%", f'%,"{cloud_version}",%']
        if self._database.read(f"SELECT 1 FROM keepgate_audits WHERE {theirs} LIMIT 1", values):
            query = f"UPDATE keepgate_audits SET cascade_name = ? WHERE {theirs}"
            self._database.write(query, [scope.cascade, *values])

    def audit_backlog(self, cascades: Sequence[str]) -> tuple[int, int]:
        query = f"""SELECT count(*), sum(length(request)) FROM keepgate_audits
            WHERE cascade_name IN ({placeholders(len(cascades))})"""
        [(count, size)] = self._database.read(query, cascades)
        return count, int(size or 0)

    def stored_bytes(self) -> int:
        return self._database.stored_bytes()

    def pinned_bytes(self) -> int:
        return retention.pinned_bytes(self._database, self._clock())

    def row_counts(self) -> tuple[int, int]:
        [(spared, horizon)] = self._database.read(
            "SELECT spared, pruned_decisions FROM keepgate_meta"
        )
        return spared, self.log_ends()[0] - horizon

    def delete_oldest(self, limit: int, before: float, labelled: bool) -> int:
        with self._database.transaction() as session:
            if labelled:
                passed = retention.delete_oldest_labelled(session, limit, before)
            else:
                passed = retention.advance_horizon(session, limit, before)
                passed += retention.delete_revisions(session, limit, self._clock())
        self._needs_scrub |= passed > 0
        return passed

    def scrub(self) -> None:
        if self._needs_scrub:
            self._needs_scrub = False
            done = False
            try:
                done = self._database.scrub()
            finally:
                self._needs_scrub |= not done

    def close(self) -> None:
        self._database.close()

"""The ledger, in SQL that SQLite and PostgreSQL both accept."""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from keepgate.core.decision import Decision, Label
from keepgate.core.errors import Unavailable, UnknownDecision
from keepgate.ledger import codec, deletion
from keepgate.ledger.database import Database
from keepgate.ledger.protocol import (
    HEAD,
    CheckpointChange,
    Horizon,
    QueuedAudit,
    Revision,
    StoredState,
)
from keepgate.ledger.review_queue import pick_awaiting
from keepgate.ledger.rows import (
    CURRENT,
    ROWS_PER_STATEMENT,
    find,
    in_parts,
    insertion,
    marks,
    revise,
    storable,
)
from keepgate.ledger.schema import AWAITING, LABELLED, UNDRAWN

_ROWS_PER_SCAN = 500
_ROWS_PER_SKIP = 20_000


class SqlLedger:
    """See `Ledger` for what each method promises."""

    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        self._database, self._clock = database, clock
        # A crash may have come between a deletion and its scrub.
        self._needs_scrub = True
        self._last_search = (("", ""), 0.0, 0)
        self._append_failure: str | None = None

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

    def _insert(self, decisions: Sequence[Decision]) -> None:
        audits = [(d.id, d.audit_request) for d in decisions if d.audit_request is not None]
        if not audits and 0 < len(decisions) <= ROWS_PER_STATEMENT:
            self._database.write(*insertion(decisions))
            return
        with self._database.transaction() as session:
            for part in in_parts(decisions):
                session.execute(*insertion(part))
            for queued in in_parts(audits):
                values = marks(len(queued), "(?,?)")
                statement = f"INSERT INTO keepgate_audits (id, request) VALUES {values}"
                session.execute(statement, list(chain(*queued)))

    def add_labels(
        self, labels: Sequence[Label], check: Callable[[int, Decision, Label], None] | None = None
    ) -> list[Decision]:
        ids = {label.id for label in labels if label.id is not None}
        keys = {label.key for label in labels if label.key is not None}
        labelled = []
        with self._database.transaction() as session:
            now = self._clock()
            by_id, by_key = find(session, self._database.dialect, ids, keys)
            for index, label in enumerate(labels):
                found = by_key.get(label.key) if label.id is None else by_id.get(label.id)
                if found is None:
                    if self._append_failure:
                        # A full disk can still be read, but the fault is not the caller's.
                        raise Unavailable(self._append_failure)
                    what = f"key {label.key!r}" if label.id is None else f"id {label.id!r}"
                    raise UnknownDecision(
                        f"item {index}: no decision has the {what:.80}; check it against the "
                        "reply. Retention may also have deleted the decision, or it may have been "
                        "made while the ledger was failing"
                    )
                decision = found.decision
                if check is not None:
                    check(index, decision, label)
                if label.complaint:
                    decision.complaint = label.label
                # By repr, since Python holds True equal to 1.
                elif repr(decision.label) != repr(label.label):
                    decision.label, decision.label_time = label.label, now
                labelled.append(found)
            revise(session, labelled, now)
        return [found.decision for found in labelled]

    def get(self, decision_id: str) -> Decision | None:
        query = f"SELECT {CURRENT}, logits, input FROM keepgate_decisions WHERE id = ?"
        rows = self._database.read(query, [storable(decision_id)])
        return codec.unpack(*rows[0]) if rows else None

    def scan(self, edge_version: str | None = None, since: float = 0.0) -> Iterator[Decision]:
        query = f"""SELECT sequence, {CURRENT}, logits, input FROM keepgate_decisions
            WHERE sequence > ? AND sequence <= ? AND time >= ?
            AND edge_version = COALESCE(?, edge_version) ORDER BY sequence LIMIT {_ROWS_PER_SCAN}"""
        end = self.log_ends()[0]
        first = 1 if edge_version is None else self.first_sequence(edge_version, since)
        after = end if first is None else first - 1
        while rows := self._database.read(query, [after, end, since, edge_version]):
            after = rows[-1][0]
            yield from codec.unpack_rows(row[1:] for row in rows)

    def _log(self, table: str, entry: str, after: int, limit: int) -> str:
        """A stretch of a log as one string: row by row, the GIL would change hands for each."""
        query = f"""SELECT {self._database.dialect.concatenate}(entry, '\n') FROM (
            SELECT '[' || sequence || ',' || {entry} || ']' AS entry FROM {table}
            WHERE sequence > ? ORDER BY sequence LIMIT ?) AS stretch"""
        return self._database.read(query, [after, limit])[0][0] or ""

    def decisions_after(
        self, sequence: int, limit: int, *, current: bool = False
    ) -> list[tuple[int, Decision]]:
        entries = self._log("keepgate_decisions", CURRENT if current else "record", sequence, limit)
        return codec.unpack_decision_log(entries)

    def revisions_after(self, sequence: int, limit: int) -> list[Revision]:
        entries = self._log("keepgate_revisions", "decision || ',' || change", sequence, limit)
        return codec.unpack_revision_log(entries)

    def log_ends(self) -> tuple[int, int]:
        [(decisions, revisions, pruned_decisions, pruned_revisions, name)] = self._database.read(
            """SELECT (SELECT max(sequence) FROM keepgate_decisions),
                (SELECT max(sequence) FROM keepgate_revisions), pruned_decisions, pruned_revisions,
                name FROM keepgate_meta"""
        )
        # Another replica may have begun a new ledger in the same database.
        self._database.name = name
        return max(decisions or 0, pruned_decisions), max(revisions or 0, pruned_revisions)

    def horizon(self) -> Horizon:
        query = "SELECT pruned_decisions, pruned_revisions, pruned_time FROM keepgate_meta"
        return Horizon(*self._database.read(query)[0])

    def first_sequence(self, edge_version: str, since: float) -> int | None:
        # One look-up for each state is what lets the index answer.
        lowest = """(SELECT min(sequence) FROM keepgate_decisions
            WHERE edge_version = ? AND review_state = ?)"""
        states = [edge_version, UNDRAWN, edge_version, AWAITING, edge_version, LABELLED]
        [firsts] = self._database.read(f"SELECT {lowest}, {lowest}, {lowest}", states)
        first = min((number for number in firsts if number is not None), default=None)
        if first is None:
            return None
        # Times need not rise with the sequence, so older rows are read; but only once.
        question = (self.name, edge_version)
        asked, earlier, answer = self._last_search
        end = self.log_ends()[0]
        if asked == question and earlier <= since and answer <= end:
            first = max(first, answer)
        query = """SELECT sequence FROM keepgate_decisions
            WHERE sequence >= ? AND sequence < ? AND time >= ? ORDER BY sequence LIMIT 1"""
        for start in range(first, end + 1, _ROWS_PER_SKIP):
            if rows := self._database.read(query, [start, start + _ROWS_PER_SKIP, since]):
                self._last_search = (question, since, rows[0][0])
                return int(rows[0][0])
        return None

    def awaiting_review(self, edge_version: str, since: float, limit: int) -> list[Decision]:
        first = self.first_sequence(edge_version, since)
        if first is None:
            return []
        picked = pick_awaiting(self._database, edge_version, first, self.log_ends()[0], limit)
        query = f"""SELECT {CURRENT}, logits, input FROM keepgate_decisions
            WHERE sequence = ? AND time >= ?"""
        return codec.unpack_rows(
            row for n in picked for row in self._database.read(query, [n, since])
        )

    def claim_audits(self, limit: int, lease: float) -> list[QueuedAudit]:
        now = self._clock()
        with self._database.transaction() as session:
            rows = session.execute(
                """SELECT sequence, id, request FROM keepgate_audits WHERE leased_until <= ?
                ORDER BY sequence LIMIT ?""",
                [now, limit],
            ).fetchall()
            if rows:
                session.execute(
                    """UPDATE keepgate_audits SET leased_until = ?
                    WHERE leased_until <= ? AND sequence <= ?""",
                    [now + lease, now, rows[-1][0]],
                )
        return [QueuedAudit(id, request) for _, id, request in rows]

    def finish_audits(self, answers: Sequence[tuple[str, Any, float | None]]) -> None:
        ids = [id for id, _, _ in answers]
        with self._database.transaction() as session:
            for part in in_parts(ids):
                session.execute(
                    f"DELETE FROM keepgate_audits WHERE id IN ({marks(len(part))})", part
                )
            by_id, _ = find(session, self._database.dialect, ids)
            for id, prediction, confidence in answers:
                decision = by_id[id].decision if id in by_id and prediction is not None else None
                # After a lease ran out, two replicas may answer; the first one stands.
                if decision is not None and decision.cloud_prediction is None:
                    decision.cloud_prediction, decision.cloud_confidence = prediction, confidence
            revise(session, by_id.values(), self._clock())
        self._needs_scrub = True

    def audit_backlog(self) -> tuple[int, int]:
        query = "SELECT count(*), sum(length(request)) FROM keepgate_audits"
        [(count, size)] = self._database.read(query)
        return count, int(size or 0)

    def load_state(self, name: str) -> StoredState | None:
        query = "SELECT revision, value FROM keepgate_state WHERE name = ?"
        rows = self._database.read(query, [name])
        return StoredState(*rows[0]) if rows else None

    def save_state(self, name: str, value: bytes, expected_revision: int) -> bool:
        with self._database.transaction() as session:
            query = "SELECT revision FROM keepgate_state WHERE name = ?"
            rows = session.execute(query, [name]).fetchall()
            if (rows[0][0] if rows else 0) != expected_revision:
                return False
            session.execute(
                """INSERT INTO keepgate_state (name, revision, value) VALUES (?, ?, ?)
                ON CONFLICT (name)
                DO UPDATE SET revision = excluded.revision, value = excluded.value""",
                [name, expected_revision + 1, value],
            )
        return True

    def load_checkpoint(self, name: str, head_only: bool = False) -> dict[int, bytes]:
        query = "SELECT part, value FROM keepgate_checkpoints WHERE name = ?"
        return dict(self._database.read(query + f" AND part = {HEAD}" * head_only, [name]))

    def save_checkpoint(self, name: str, change: CheckpointChange) -> bool:
        with self._database.transaction() as session:
            query = "SELECT value FROM keepgate_checkpoints WHERE name = ? AND part = ?"
            heads = session.execute(query, [name, HEAD]).fetchall()
            if (heads[0][0] if heads else None) != change.expected_head:
                return False
            session.execute("DELETE FROM keepgate_checkpoints WHERE expires < ?", [change.time])
            if change.whole:
                session.execute("DELETE FROM keepgate_checkpoints WHERE name = ?", [name])
            for part, (expires, value) in change.parts.items():
                session.execute(
                    """INSERT INTO keepgate_checkpoints (name, part, expires, value)
                    VALUES (?, ?, ?, ?) ON CONFLICT (name, part)
                    DO UPDATE SET expires = excluded.expires, value = excluded.value""",
                    [name, part, expires, value],
                )
        return True

    def stored_bytes(self) -> int:
        return self._database.stored_bytes()

    def pinned_bytes(self) -> int:
        return deletion.pinned_bytes(self._database, self._clock())

    def row_counts(self) -> tuple[int, int]:
        [(spared, horizon)] = self._database.read(
            "SELECT spared, pruned_decisions FROM keepgate_meta"
        )
        return spared, self.log_ends()[0] - horizon

    def delete_oldest(self, limit: int, before: float, labelled: bool) -> int:
        with self._database.transaction() as session:
            if labelled:
                passed = deletion.delete_spared(session, limit, before)
            else:
                passed = deletion.advance_horizon(session, limit, before)
                passed += deletion.delete_revisions(session, limit, self._clock())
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

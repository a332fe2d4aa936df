"""What a device has yet to send, read from its own ledger. Every method blocks."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from keepgate.config.hub import HubSettings
from keepgate.core import clock
from keepgate.fleet.protocol import DecisionRows, shuffle_bytes
from keepgate.ledger import codec
from keepgate.ledger.database import Database, in_parts, placeholders
from keepgate.ledger.protocol import DecisionLog, Horizon
from keepgate.ledger.rows import UNDRAWN
from keepgate.monitor.follower import Cursor

MAX_BATCH_BYTES = 4 * 2**20
"""The limit on a batch's records and logits, and again on its inputs, unless one row is larger."""
_PEER = "hub"
_SIZE = "length(record) + COALESCE(length(revised), 0) + COALESCE(length(logits), 0)"


@dataclass(frozen=True, slots=True)
class SyncBatch:
    ledger: str
    after: Cursor
    until: Cursor
    ends: Cursor
    horizon: Horizon
    rows: DecisionRows
    swept: int
    """The last row sent again after retention deleted revisions, or 0; see `Outbox._revised`."""


class Outbox:
    def __init__(self, ledger: DecisionLog, database: Database) -> None:
        self._ledger, self._database = ledger, database
        self._swept = 0

    def cursor(self) -> Cursor:
        """How far the hub has acknowledged."""
        query = """SELECT sent_decisions, sent_revisions FROM keepgate_sync_positions
            WHERE peer = ? AND ledger_name = ?"""
        rows = self._database.read(query, [_PEER, self._ledger.name])
        return Cursor(*rows[0]) if rows else Cursor(0, 0)

    def acknowledge(self, batch: SyncBatch, cursor: Cursor) -> None:
        self._swept = batch.swept if cursor == batch.until else 0
        if cursor != batch.after:
            self._database.write(
                """INSERT INTO keepgate_sync_positions
                (peer, ledger_name, sent_decisions, sent_revisions, time) VALUES (?, ?, ?, ?, ?)
                ON CONFLICT (peer, ledger_name) DO UPDATE SET time = excluded.time,
                sent_decisions = excluded.sent_decisions,
                sent_revisions = excluded.sent_revisions""",
                [_PEER, batch.ledger, *cursor, clock.now()],
            )

    def unsent_since(self) -> float:
        """When the first decision that the hub lacks was made."""
        query = "SELECT time FROM keepgate_decisions WHERE sequence > ? ORDER BY sequence LIMIT 1"
        rows = self._database.read(query, [self.cursor().decisions])
        return rows[0][0] if rows else math.inf

    def pack(
        self,
        settings: HubSettings,
        limit: int,
        also: Sequence[str] = (),
        text_cascades: Collection[str] = (),
    ) -> SyncBatch:
        """Up to `limit` new decisions and as many revised ones, and those with these ids."""
        # Read the ends first, so that each row is at least as new as the revisions passed over.
        ends, name, after = Cursor(*self._ledger.log_ends()), self._ledger.name, self.cursor()
        until = self._last_that_fits(after.decisions, ends.decisions, limit)
        inputs: dict[int, bytes] = {}
        if settings.inputs == "review":
            inputs, until = self._inputs(after.decisions, until)
        revised, revised_until, swept = self._revised(after, ends, limit)
        for part in in_parts(also):
            query = (
                f"SELECT sequence FROM keepgate_decisions WHERE id IN ({placeholders(len(part))})"
            )
            revised |= {n for (n,) in self._database.read(query, part) if n <= after.decisions}
        where = "sequence > ? AND sequence <= ?"
        parts = [self._read(where, [after.decisions, until], settings.logits)]
        for numbers in in_parts(sorted(revised)):
            parts.append(self._read(f"sequence IN ({placeholders(len(numbers))})", numbers, False))
        entries = "\n".join(text for text, _ in parts if text)
        entries = codec.copies_without_text(entries, text_cascades, settings.inputs == "review")
        rows = DecisionRows(entries.encode(), shuffle_bytes(parts[0][1]), inputs)
        # Read the horizon last, so that it covers whatever was deleted meanwhile.
        horizon = self._ledger.horizon()
        return SyncBatch(name, after, Cursor(until, revised_until), ends, horizon, rows, swept)

    def _last_that_fits(self, after: int, end: int, limit: int) -> int:
        """The last decision that fits into a batch."""
        query = f"""SELECT count(*), max(sequence), sum(size) FROM (SELECT sequence, {_SIZE} AS size
            FROM keepgate_decisions WHERE sequence > ? AND sequence <= ?
            ORDER BY sequence LIMIT ?) AS next"""
        while after < end:
            [(count, last, size)] = self._database.read(query, [after, end, limit])
            if count <= 1 or size <= MAX_BATCH_BYTES:
                return int(last) if count == limit else end
            limit = max(count * MAX_BATCH_BYTES // int(size), 1)
        return after

    def _revised(self, after: Cursor, ends: Cursor, limit: int) -> tuple[set[int], int, int]:
        """The sent decisions that have changed, and how far that takes the log of revisions.

        Where retention has deleted unsent revisions, all the rows that it spared are sent again.
        The third value is how far that sweep has come.
        """
        if not after.decisions or after.revisions >= ends.revisions:
            return set(), max(after.revisions, ends.revisions), 0
        query = """SELECT sequence, decision_sequence FROM keepgate_revisions
            WHERE sequence > ? AND sequence <= ? ORDER BY sequence LIMIT ?"""
        log = self._database.read(query, [after.revisions, ends.revisions, limit])
        horizon = self._ledger.horizon()
        if after.revisions >= horizon.revisions:
            until = log[-1][0] if len(log) == limit else ends.revisions
            return {number for _, number in log if number <= after.decisions}, until, 0
        query = """SELECT sequence FROM keepgate_decisions WHERE sequence > ? AND sequence <= ?
            ORDER BY sequence LIMIT ?"""
        last = min(after.decisions, horizon.decisions)
        spared = {n for (n,) in self._database.read(query, [self._swept, last, limit])}
        if len(spared) == limit:
            return spared, after.revisions, max(spared)
        return spared, horizon.revisions, 0

    def _inputs(self, after: int, until: int) -> tuple[dict[int, bytes], int]:
        """The inputs that may be sent, and the last decision that then fits into the batch."""
        query = f"""SELECT sequence, record, length(input) FROM keepgate_decisions
            WHERE sequence > ? AND sequence <= ? AND review_state <> {UNDRAWN}
            AND length(input) <= {MAX_BATCH_BYTES} ORDER BY sequence"""
        chosen, bytes_left = [], MAX_BATCH_BYTES
        for sequence, record, size in self._database.read(query, [after, until]):
            decision = codec.unpack(record)
            if decision is not None and decision.review and not decision.local_only:
                if (bytes_left := bytes_left - size) < 0:
                    until = sequence - 1
                    break
                chosen.append(sequence)
        query = "SELECT sequence, input FROM keepgate_decisions WHERE sequence IN ({})"
        parts = (
            self._database.read(query.format(placeholders(len(p))), p) for p in in_parts(chosen)
        )
        return {sequence: input for rows in parts for sequence, input in rows}, until

    def _read(self, where: str, values: Sequence[int], logits: bool) -> tuple[str, bytes]:
        """The entries and the logits, each as one string, so that the GIL is released only once."""
        dialect = self._database.dialect
        scores = "CASE WHEN length(logits) % 8 = 0 THEN logits END" if logits else "NULL"
        query = f"""SELECT {dialect.concatenate}('[' || sequence || ',' || COALESCE(size, 0) || ','
                || record || ',' || COALESCE(revised, 'null') || ']', '\n'),
            {dialect.concatenate}(scores, '') FROM (SELECT sequence, record, revised,
                length({scores}) AS size, {dialect.hexadecimal.format(scores)} AS scores
                FROM keepgate_decisions WHERE {where} ORDER BY sequence) AS chosen"""
        [(entries, digits)] = self._database.read(query, values)
        return entries or "", bytes.fromhex(digits or "")

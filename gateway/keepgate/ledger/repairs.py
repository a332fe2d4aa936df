"""Rows that would otherwise stay for ever: dated by a wrong clock, or queued for nobody."""

from collections.abc import Sequence

from keepgate.ledger.database import Database
from keepgate.ledger.rows import marks

_ROWS_PER_COMMIT = 20_000
_DEADLINES = {
    "revisions": "time",
    "early_labels": "time",
    "audits": "claimed_until",
    "review_leases": "leased_until",
}


def redate(database: Database, after: int, earliest: float, latest: float, now: float) -> None:
    """Rows past a sequence number with an impossible time count as made now, and leases end.

    Only the columns that retention and look-ups go by: a decision's record never changes.
    """
    [(end,)] = database.read("SELECT max(sequence) FROM keepgate_decisions")
    for start in range(after, end or 0, _ROWS_PER_COMMIT):
        database.write(
            """UPDATE keepgate_decisions SET time = ?
            WHERE sequence > ? AND sequence <= ? AND (time < ? OR time > ?)""",
            [now, start, start + _ROWS_PER_COMMIT, earliest, latest],
        )
    for table, column in _DEADLINES.items():
        query = f"UPDATE keepgate_{table} SET {column} = ? WHERE {column} > ?"
        database.write(query, [now, latest])


def drop_stranded_audits(database: Database, cascades: Sequence[str], before: float) -> int:
    """Those of any other cascade, unless a gateway has queued or tried them since a time."""
    stranded = f"""FROM keepgate_audits WHERE cascade_name NOT IN ({marks(len(cascades))})
        AND claimed_until < ? AND ? > (SELECT time FROM keepgate_decisions
        WHERE keepgate_decisions.id = keepgate_audits.id)"""
    values = [*cascades, before, before]
    [(count,)] = database.read(f"SELECT count(*) {stranded}", values)
    if count:
        database.write(f"DELETE {stranded}", values)
    return int(count)

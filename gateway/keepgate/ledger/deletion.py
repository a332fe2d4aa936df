"""Deleting old rows, so that what lies beyond the horizon is always whole."""

from itertools import takewhile

from keepgate.ledger.database import Session
from keepgate.ledger.schema import LABELLED


def advance_horizon(session: Session, limit: int, before: float) -> int:
    """Move the horizon over the next decisions made before a time, deleting the unlabelled."""
    [(start,)] = session.execute("SELECT pruned_decisions FROM keepgate_meta").fetchall()
    count, end, newest = _oldest(session, "sequence > ?", start, limit, before)
    if count:
        session.execute(
            f"""DELETE FROM keepgate_decisions
            WHERE sequence > ? AND sequence <= ? AND review_state <> {LABELLED}""",
            [start, end],
        )
        session.execute(
            """UPDATE keepgate_meta SET pruned_decisions = ?, spared = spared +
            (SELECT count(*) FROM keepgate_decisions WHERE sequence > ? AND sequence <= ?)""",
            [end, start, end],
        )
        session.execute(
            "UPDATE keepgate_meta SET pruned_time = ? WHERE pruned_time < ?", [newest, newest]
        )
        _delete_orphaned_audits(session)
    return count + _delete_revisions(session, limit, end or start)


def delete_spared(session: Session, limit: int, before: float) -> int:
    """Delete the oldest of the labelled decisions that the horizon has passed."""
    [(horizon,)] = session.execute("SELECT pruned_decisions FROM keepgate_meta").fetchall()
    count, end, _ = _oldest(session, "sequence <= ?", horizon, limit, before)
    if count:
        session.execute("DELETE FROM keepgate_decisions WHERE sequence <= ?", [end])
        session.execute("UPDATE keepgate_meta SET spared = spared - ?", [count])
        _delete_orphaned_audits(session)
    return count


def _oldest(
    session: Session, side: str, horizon: int, limit: int, before: float
) -> tuple[int, int, float]:
    """The leading run of decisions made before a time: its length, last number and latest time."""
    query = f"SELECT sequence, time FROM keepgate_decisions WHERE {side} ORDER BY sequence LIMIT ?"
    first = session.execute(query, [horizon, 1]).fetchall()
    if not first or first[0][1] >= before:
        return 0, 0, 0.0
    [(count, end, newest)] = session.execute(
        f"""WITH oldest AS ({query})
        SELECT count(*), max(sequence), max(time) FROM oldest WHERE sequence < COALESCE(
            (SELECT min(sequence) FROM oldest WHERE time >= ?), {2**62})""",
        [horizon, limit, before],
    ).fetchall()
    return count, end, newest


def _delete_revisions(session: Session, limit: int, horizon: int) -> int:
    """Only from the log's start, and none that a rebuild of the figures would need."""
    query = "SELECT sequence, decision FROM keepgate_revisions ORDER BY sequence LIMIT ?"
    first = session.execute(query, [1]).fetchall()
    if not first or first[0][1] > horizon:
        return 0
    rows = session.execute(query, [limit]).fetchall()
    spent = [sequence for sequence, _ in takewhile(lambda row: row[1] <= horizon, rows)]
    session.execute("DELETE FROM keepgate_revisions WHERE sequence <= ?", [spent[-1]])
    session.execute("UPDATE keepgate_meta SET pruned_revisions = ?", [spent[-1]])
    return len(spent)


def _delete_orphaned_audits(session: Session) -> None:
    session.execute(
        """DELETE FROM keepgate_audits WHERE NOT EXISTS
        (SELECT 1 FROM keepgate_decisions WHERE keepgate_decisions.id = keepgate_audits.id)"""
    )

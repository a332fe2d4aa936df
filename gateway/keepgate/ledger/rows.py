"""Writing, finding and revising the rows of the decisions table."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from keepgate.decision import Decision
from keepgate.ledger import codec
from keepgate.ledger.database import Session
from keepgate.ledger.schema import AWAITING, LABELLED, UNDRAWN

CURRENT = "COALESCE(revised, record)"
"""A decision as it now stands."""


class Found(NamedTuple):
    sequence: int
    stored: str
    decision: Decision
    """To be altered, and then passed to `revise`."""


@cache
def insert_statement(rows: int) -> str:
    """One statement for many rows: each statement makes this thread wait for the GIL again."""
    return (
        "INSERT INTO keepgate_decisions"
        " (id, time, edge_version, review_state, key, record, logits, input)"
        f" VALUES {','.join(['(?,?,?,?,?,?,?,?)'] * rows)}"
    )


def _review_state(decision: Decision) -> int:
    if decision.label is not None:
        return LABELLED
    if decision.review:
        return AWAITING
    return UNDRAWN if decision.complaint is None else LABELLED


def insert_values(decisions: Sequence[Decision]) -> list[Any]:
    values: list[Any] = []
    for each in decisions:
        key = None if each.key is None else each.key.encode()
        values += (each.id, each.time, each.edge_version, _review_state(each), key)
        values += (codec.pack(each), each.logits, each.input)
    return values


def storable(text: str) -> str:
    """Callers may ask for any id; those that a database would choke on match nothing."""
    return text if text.isprintable() else ""


def find(session: Session, id: str | None, key: str | None = None) -> Found | None:
    select = f"SELECT sequence, {CURRENT} FROM keepgate_decisions WHERE "
    if id is not None:
        rows = session.execute(select + "id = ?", [storable(id)]).fetchall()
    else:
        latest = "key = ? ORDER BY time DESC, sequence DESC LIMIT 1"
        rows = session.execute(select + latest, [(key or "").encode(errors="replace")]).fetchall()
    decision = codec.unpack(rows[0][1]) if rows else None
    return None if decision is None else Found(rows[0][0], rows[0][1], decision)


def revise(session: Session, found: Found, now: float) -> None:
    sequence, before, decision = found
    after = codec.pack(decision)
    if after != before:
        session.execute(
            "UPDATE keepgate_decisions SET revised = ?, review_state = ? WHERE sequence = ?",
            [after, _review_state(decision), sequence],
        )
        session.execute(
            "INSERT INTO keepgate_revisions (decision, time, change) VALUES (?, ?, ?)",
            [sequence, now, codec.pack_change(now, before, after)],
        )

"""Writing, finding and revising decisions, many to a statement.

Each statement costs a round trip or a wait for the GIL, and replies wait while one writes.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from keepgate.core.decision import Decision
from keepgate.ledger import codec
from keepgate.ledger.database import (
    CopySession,
    Session,
    SqlDialect,
    in_parts,
    placeholders,
    update,
)

UNDRAWN, AWAITING, LABELLED = 0, 1, 2
"""The stored values of `review_state`."""
CURRENT = "COALESCE(revised, record)"
"""SQL for a decision with its latest label and audit."""
TARGET = """keepgate_decisions (id, time, edge_version, cascade_name, origin, review_state,
    request_key, record, logits, input)"""


class StoredDecision(NamedTuple):
    sequence: int
    stored: str
    decision: Decision
    """The caller alters it, and then calls `store_changes`."""


def storable(id: str) -> str:
    """Callers may ask for any id. One that the database would reject matches nothing."""
    return id if id.isprintable() else ""


def indexed_version(edge_version: str, cascade: str) -> str:
    """The `edge_version` column, whose index must tell apart two cascades with one model."""
    return f"{edge_version}@{cascade}" if cascade else edge_version


def _review_state(decision: Decision) -> int:
    if decision.label is not None or decision.judgement is not None:
        return LABELLED
    if decision.review:
        return AWAITING
    return UNDRAWN if decision.complaint is None and decision.label_time is None else LABELLED


def as_row(decision: Decision) -> tuple[Any, ...]:
    """The columns of `TARGET`."""
    return (
        decision.id,
        decision.time,
        indexed_version(decision.edge_version, decision.cascade),
        decision.cascade,
        decision.origin,
        _review_state(decision),
        None if decision.key is None else decision.key.encode(),
        codec.pack(decision),
        decision.logits,
        codec.pack_input(decision),
    )


def insertion(decisions: Sequence[Decision]) -> tuple[str, list[Any]]:
    return _insert_statement(len(decisions)), [*chain.from_iterable(map(as_row, decisions))]


@cache
def _insert_statement(count: int) -> str:
    values = placeholders(count, "(?,?,?,?,?,?,?,?,?,?)")
    return f"INSERT INTO {TARGET} VALUES {values} ON CONFLICT (id) DO NOTHING"


def insert_many(session: Session, decisions: Sequence[Decision], all_new: bool) -> None:
    """With `all_new` it may use COPY, which raises Unstorable if a decision is stored already."""
    if all_new and decisions and isinstance(session, CopySession):
        session.copy(TARGET, map(as_row, decisions))
        return
    for part in in_parts(decisions):
        session.execute(*insertion(part))


def audit_insertion(decisions: Sequence[Decision]) -> tuple[str, list[Any]]:
    """Comes before `insertion`: a decision that is there already has had its audit queued."""
    statement = f"""INSERT INTO keepgate_audits (id, cascade_name, request)
        SELECT * FROM (VALUES {placeholders(len(decisions), "(?,?,?)")}) AS given
        WHERE NOT EXISTS (SELECT 1 FROM keepgate_decisions WHERE id = given.column1)
        ORDER BY column1 ON CONFLICT (id) DO NOTHING"""
    return statement, [v for each in decisions for v in (each.id, each.cascade, each.audit_request)]


class Reviser:
    """Finds and changes decisions in one transaction. Two look-ups of a row share one object."""

    def __init__(self, session: Session, dialect: SqlDialect) -> None:
        self._session, self._dialect = session, dialect
        self._found: dict[int, StoredDecision] = {}

    def by_id(self, ids: Iterable[str]) -> dict[str, StoredDecision]:
        return {
            each.decision.id: each
            for part in in_parts([storable(id) for id in ids])
            for each in self._select(f"id IN ({placeholders(len(part))})", part)
        }

    def latest_by_key(
        self, keys: Iterable[str], cascades: Sequence[str]
    ) -> dict[Any, StoredDecision]:
        latest = f"""sequence IN (SELECT (SELECT sequence FROM keepgate_decisions
            WHERE request_key = wanted.column1 AND cascade_name IN ({placeholders(len(cascades))})
            ORDER BY time DESC, sequence DESC LIMIT 1) FROM (VALUES {{}}) AS wanted)"""
        return {
            each.decision.key: each
            for part in in_parts([key.encode(errors="replace") for key in keys])
            for each in self._select(
                latest.format(placeholders(len(part), "(?)")), [*cascades, *part]
            )
        }

    def _select(self, condition: str, values: Sequence[Any]) -> list[StoredDecision]:
        query = f"""SELECT {self._dialect.concatenate}(
            '[' || sequence || ',' || {CURRENT} || ']', '\n')
            FROM keepgate_decisions WHERE {condition}"""
        [(entries,)] = self._session.execute(query, values).fetchall()
        return [
            self._found.setdefault(
                sequence, StoredDecision(sequence, codec.pack(decision), decision)
            )
            for sequence, decision in codec.unpack_decision_log(entries or "")
            if decision.id
        ]

    def store_changes(self, found: Iterable[StoredDecision], now: float) -> None:
        """Store the decisions that have been altered, and log them in the order given."""
        packed = {each.sequence: (each, codec.pack(each.decision)) for each in found}
        changed = [(each, after) for each, after in packed.values() if after != each.stored]
        rows = [(each.sequence, after, _review_state(each.decision)) for each, after in changed]
        update(self._session, "keepgate_decisions", ("revised", "review_state"), rows)
        for part in in_parts(changed):
            changes = [
                (sequence, decision.cascade, now, codec.pack_change(now, before, after))
                for (sequence, before, decision), after in part
            ]
            self._session.execute(
                f"""INSERT INTO keepgate_revisions (decision_sequence, cascade_name, time, change)
                VALUES {placeholders(len(part), "(?,?,?,?)")}""",
                list(chain(*changes)),
            )

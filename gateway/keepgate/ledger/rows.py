"""Writing, finding and revising decisions, many to a statement.

Each statement costs a round trip or a wait for the GIL, and replies wait while one writes.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from keepgate.core.decision import Decision
from keepgate.ledger import codec
from keepgate.ledger.database import Dialect, Session
from keepgate.ledger.schema import AWAITING, LABELLED, UNDRAWN

ROWS_PER_STATEMENT = 64
CURRENT = "COALESCE(revised, record)"
"""A decision as it now stands."""

Item = TypeVar("Item")


class Found(NamedTuple):
    sequence: int
    stored: str
    decision: Decision
    """To be altered, and then passed to `revise`."""


def in_parts(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    for start in range(0, len(items), ROWS_PER_STATEMENT):
        yield items[start : start + ROWS_PER_STATEMENT]


def marks(count: int, each: str = "?") -> str:
    return ",".join([each] * count)


def storable(id: str) -> str:
    """Callers may ask for any id; those that a database would choke on match nothing."""
    return id if id.isprintable() else ""


def _review_state(decision: Decision) -> int:
    if decision.label is not None:
        return LABELLED
    if decision.review:
        return AWAITING
    return UNDRAWN if decision.complaint is None else LABELLED


def insertion(decisions: Sequence[Decision]) -> tuple[str, list[Any]]:
    values: list[Any] = []
    for each in decisions:
        key = None if each.key is None else each.key.encode()
        values += (each.id, each.time, each.edge_version, _review_state(each), key)
        values += (codec.pack(each), each.logits, each.input)
    statement = (
        "INSERT INTO keepgate_decisions"
        " (id, time, edge_version, review_state, key, record, logits, input) VALUES "
    )
    return statement + marks(len(decisions), "(?,?,?,?,?,?,?,?)"), values


def find(
    session: Session, dialect: Dialect, ids: Iterable[str], keys: Iterable[str] = ()
) -> tuple[dict[str, Found], dict[str | None, Found]]:
    """Decisions by id, and the latest for each key. One that is named twice is found once."""
    found: dict[int, Found] = {}

    def select(condition: str, values: Sequence[Any]) -> list[Found]:
        query = f"""SELECT {dialect.concatenate}('[' || sequence || ',' || {CURRENT} || ']', '\n')
            FROM keepgate_decisions WHERE {condition}"""
        [(entries,)] = session.execute(query, values).fetchall()
        return [
            found.setdefault(sequence, Found(sequence, codec.pack(decision), decision))
            for sequence, decision in codec.unpack_decision_log(entries or "")
            if decision.id
        ]

    by_id = {
        each.decision.id: each
        for part in in_parts([storable(id) for id in ids])
        for each in select(f"id IN ({marks(len(part))})", part)
    }
    latest = """sequence IN (SELECT (SELECT sequence FROM keepgate_decisions
        WHERE key = wanted.column1 ORDER BY time DESC, sequence DESC LIMIT 1)
        FROM (VALUES {}) AS wanted)"""
    by_key = {
        each.decision.key: each
        for part in in_parts([key.encode(errors="replace") for key in keys])
        for each in select(latest.format(marks(len(part), "(?)")), part)
    }
    return by_id, by_key


def revise(session: Session, found: Iterable[Found], now: float) -> None:
    """Store and log the decisions that have changed since they were found."""
    packed = {each.sequence: (each, codec.pack(each.decision)) for each in found}
    changed = [(each, after) for each, after in packed.values() if after != each.stored]
    for part in in_parts(changed):
        choice = f"CASE sequence {'WHEN ? THEN ? ' * len(part)} END"
        session.execute(
            f"""UPDATE keepgate_decisions SET revised = {choice}, review_state = {choice}
            WHERE sequence IN ({marks(len(part))})""",
            [
                *chain(*((each.sequence, after) for each, after in part)),
                *chain(*((each.sequence, _review_state(each.decision)) for each, _ in part)),
                *(each.sequence for each, _ in part),
            ],
        )
        changes = [
            (each.sequence, now, codec.pack_change(now, each.stored, after)) for each, after in part
        ]
        session.execute(
            "INSERT INTO keepgate_revisions (decision, time, change) VALUES "
            + marks(len(part), "(?,?,?)"),
            list(chain(*changes)),
        )

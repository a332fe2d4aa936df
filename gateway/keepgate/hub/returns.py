"""Feedback that was given at the hub, on its way back to the devices."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from keepgate.core.decision import Decision, Label
from keepgate.ledger.database import Session
from keepgate.ledger.rows import in_parts, marks
from keepgate.sync.messages import MAX_RETURNS, Return

_REPLY_BYTES = 4 * 2**20
_LABEL = msgspec.json.Decoder(Label)


class Pending(NamedTuple):
    number: int
    time: float
    label: Label
    size: int


def pack_label(label: Label) -> str:
    return msgspec.json.encode(label).decode()


def unpack_label(stored: str) -> Label:
    return _LABEL.decode(stored)


def queue(session: Session, given: Sequence[tuple[Decision, Label, float]]) -> None:
    for part in in_parts(given):
        values = [
            value
            for decision, label, time in part
            for named in [msgspec.structs.replace(label, id=decision.id, key=None, cascades=())]
            for value in (decision.origin, decision.id, time, pack_label(named))
        ]
        session.execute(
            f"""INSERT INTO keepgate_returns (device, id, time, label)
            VALUES {marks(len(part), "(?,?,?,?)")}""",
            values,
        )


def pending(
    session: Session, device: str, received: Sequence[tuple[int, str]] = ()
) -> list[Pending]:
    """Oldest first, after deleting those that the device has received."""
    query = "SELECT sequence, time, label FROM keepgate_returns WHERE device = ? ORDER BY sequence"
    rows = session.execute(query, [device]).fetchall()
    found = [Pending(number, time, unpack_label(label), len(label)) for number, time, label in rows]
    # A hub that was restored gives out numbers again, so the id must match too.
    done = set(received)
    return _without(session, found, {e.number for e in found if (e.number, e.label.id) in done})


def drop_overtaken(
    session: Session, found: list[Pending], revised: Sequence[Decision]
) -> list[Pending]:
    """The last label wins, also where it was given on the device."""
    times = {each.id: each.label_time or 0.0 for each in revised}
    overtaken = {
        each.number
        for each in found
        if not each.label.complaint and times.get(each.label.id or "", 0.0) > each.time
    }
    return _without(session, found, overtaken)


def _without(session: Session, found: list[Pending], numbers: set[int]) -> list[Pending]:
    for part in in_parts(sorted(numbers)):
        session.execute(
            f"DELETE FROM keepgate_returns WHERE sequence IN ({marks(len(part))})", part
        )
    return [each for each in found if each.number not in numbers]


def for_device(found: Sequence[Pending], skew: float) -> list[Return]:
    returns, room = [], _REPLY_BYTES
    for each in found[:MAX_RETURNS]:
        returns.append(Return(each.number, each.time - skew, each.label))
        if (room := room - each.size) < 0:
            break
    return returns

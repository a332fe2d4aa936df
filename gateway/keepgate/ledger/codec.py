"""A decision as the ledger stores it: a JSON array, a third of the size of a JSON object."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import msgspec

from keepgate.core.decision import Decision, Judgement
from keepgate.core.local_only import withhold_text
from keepgate.core.threads import pause
from keepgate.ledger.migrations.schema_1 import add_judgements
from keepgate.ledger.protocol import Revision

log = logging.getLogger(__name__)


class _Record(msgspec.Struct, array_like=True, gc=False):
    """The order of these fields is the stored format: only ever append, and give a default."""

    id: str
    time: float
    edge_version: str
    config_version: str
    outcome: Any
    reason: str
    edge_prediction: Any
    raw_confidence: float | None
    confidence: float | None
    key: str | None
    slice: str | None
    margin: float | None
    novelty: float | None
    review_chance: float
    review: bool
    cloud_chance: float
    cloud_drawn: bool
    cloud_failure: str | None
    cloud_prediction: Any
    cloud_confidence: float | None
    latency: float
    label: Any
    label_time: float | None
    complaint: Any
    local_only: bool = False
    cascade: str | None = None
    """None in a record of schema 1."""
    origin: str = ""
    judgement: Judgement | None = None
    agreement: Judgement | None = None
    cloud_judgement: Judgement | None = None
    episode: str | None = None
    fingerprint: int | None = None
    paired: bool = False
    cached: bool = False
    context: str | None = None
    server_model: str | None = None
    cloud_version: str | None = None
    cache_source: str | None = None
    audit_failure: str | None = None
    names_classes: bool = False
    withheld: bool = False
    budget: float | None = None
    free_text: bool = False


def _from_numpy(value: Any) -> Any:
    """In-process callers may hand over numpy values."""
    return value.tolist()


_fields = attrgetter(*_Record.__struct_fields__)
_encode = msgspec.json.Encoder(enc_hook=_from_numpy).encode
_decode = msgspec.json.Decoder(_Record).decode
_decision_entry = msgspec.json.Decoder(tuple[int, _Record])
_copy_entry = msgspec.json.Decoder(tuple[int, int, _Record, _Record | None])
_decode_change = msgspec.json.Decoder(tuple[float, _Record, _Record]).decode
_revision_entry = msgspec.json.Decoder(tuple[int, int, float, _Record, _Record])
_BEFORE_MESSAGES = b"\0"
"""In the `input` column, it separates the input from the messages. JSON never holds this byte."""
_MAYBE_PRIVATE = re.compile(r',true(?:\]|,"[^"]*",")').search
"""Finds `local_only` before a record's cascade and origin, or at the end of one of schema 1; and
`free_text`, as long as that is the last field."""
_GARBLED = (msgspec.DecodeError, RecursionError, UnicodeError)
_PLACEHOLDER = _decode(
    '["",0,"","","abstained","",null,null,null,null,null,null,null,0,false,0,false,'
    "null,null,null,0,null,null,null]"
)
"""Stands in for a garbled record. No edge has its version, so it enters no figure."""


def _decision(record: _Record) -> Decision:
    decision = Decision(*msgspec.structs.astuple(record))
    if record.cascade is None:
        decision.cascade = ""
        try:
            add_judgements(decision)
        except (KeyError, TypeError):
            log.error("skipping a damaged row of the ledger: %.40r", record.id)
            return _decision(_PLACEHOLDER)
    return decision


def pack(decision: Decision) -> str:
    """Everything but the logits, the input and the audit request."""
    return _encode(_fields(decision)).decode()


def pack_input(decision: Decision) -> bytes | None:
    if decision.messages is None:
        return decision.input
    return (decision.input or b"") + _BEFORE_MESSAGES + decision.messages


def unpack(record: str, logits: bytes | None = None, input: bytes | None = None) -> Decision | None:
    """None for a garbled row: one flipped bit should cost one decision, not the ledger."""
    try:
        decision = _decision(_decode(record))
    except _GARBLED:
        log.error("skipping a damaged row of the ledger: %.40r", record)
        return None
    decision.logits = logits
    add_input(decision, input or b"")
    return decision if decision.id else None


def add_input(decision: Decision, packed: bytes) -> None:
    given, _, messages = packed.partition(_BEFORE_MESSAGES)
    decision.input, decision.messages = given or None, messages or None


def unpack_rows(rows: Iterable[Sequence[Any]]) -> list[Decision]:
    """From (record, logits, input) rows."""
    return [decision for row in rows if (decision := unpack(*row)) is not None]


def pack_change(time: float, before: str, after: str) -> str:
    return f"{time!r},{before},{after}"


def _repack_record(stored: str) -> str:
    """A record that is damaged, or has nothing to judge, stays as it is."""
    decision = unpack(stored)
    return pack(decision) if decision and (decision.judgement or decision.agreement) else stored


def _repack_change(stored: str) -> str:
    try:
        time, *records = _decode_change(f"[{stored}]")
    except _GARBLED:
        return stored
    before, after = map(_decision, records)
    return pack_change(time, pack(before), pack(after)) if before.id and after.id else stored


REPACKERS = {"decisions": _repack_record, "revisions": _repack_change}
"""For the upgrade from schema 1, by log."""


def unpack_decision_log(entries: str) -> list[tuple[int, Decision]]:
    """From `[sequence,record]` entries on lines of their own."""
    pause()
    rows = _decode_lines(entries, _decision_entry, [_PLACEHOLDER])
    pause()
    # SQL does not guarantee the order within an aggregate.
    rows.sort(key=itemgetter(0))
    return [(number, _decision(record)) for number, record in rows]


def unpack_revision_log(entries: str) -> list[Revision]:
    """From `[sequence,decision sequence,change]` entries on lines of their own."""
    rows = _decode_lines(entries, _revision_entry, [0, 0.0, _PLACEHOLDER, _PLACEHOLDER])
    rows.sort(key=itemgetter(0))
    return [
        Revision(number, time, _decision(before), _decision(after), decision_number)
        for number, decision_number, time, before, after in rows
    ]


def unpack_copies(entries: str) -> list[tuple[int, int, Decision, Decision | None]]:
    """From `[sequence,bytes of logits,record,revised]` entries, in the order given."""
    rows = _decode_lines(entries, _copy_entry, [0, _PLACEHOLDER, None])
    return [(n, size, _decision(a), b and _decision(b)) for n, size, a, b in rows]


def copies_without_text(entries: str, text_cascades: Collection[str], reviewed: bool) -> str:
    """The same entries as `unpack_copies` reads, as a hub may hold them.

    `text_cascades` answer in text, which older records do not say. With `reviewed`, a decision
    that is drawn for review keeps its text, unless it is local only.
    """

    def may_hold_text(text: str) -> bool:
        return bool(text_cascades or '"arguments"' in text or _MAYBE_PRIVATE(text))

    def rewrite(line: str) -> str:
        for number, size, first, later in unpack_copies(line):
            if first.id and reviewed and first.review and not first.local_only:
                return line
            is_text = first.free_text or first.cascade in text_cascades
            names = first.names_classes if first.local_only else not is_text
            revised = "null" if later is None else pack(withhold_text(later, names))
            return f"[{number},{size},{pack(withhold_text(first, names))},{revised}]"
        return ""

    if not may_hold_text(entries):
        return entries
    lines = entries.split("\n")
    return "\n".join(rewrite(line) if may_hold_text(line) else line for line in lines)


def _decode_lines(
    entries: str, decoder: msgspec.json.Decoder[Any], placeholder: list[Any]
) -> list[Any]:
    try:
        rows = decoder.decode_lines(entries)
    except _GARBLED:
        rows = []
        for line in entries.split("\n"):
            try:
                rows.append(decoder.decode(line))
            except _GARBLED:
                log.error("skipping a damaged row of the ledger: %.40r", line)
                # Its number is kept, so that readers move past it.
                if number := re.match(r"\[(\d+),", line):
                    rows.append((int(number[1]), *placeholder))
    return rows

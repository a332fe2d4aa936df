"""What a candidate would have answered, stored beside the decisions that it shadowed."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from keepgate.core.decision import Decision
from keepgate.ledger import codec
from keepgate.ledger.database import Database
from keepgate.ledger.protocol import ShadowAnswer
from keepgate.ledger.rows import CURRENT

_ROWS_PER_READ = 250
_encode = msgspec.json.Encoder(enc_hook=lambda value: value.tolist()).encode
_decode = msgspec.json.Decoder(ShadowAnswer).decode


class SqlShadows:
    """See `ShadowStore` for what each method promises."""

    _database: Database

    def add_shadow_answers(self, trial: str, answers: Sequence[tuple[str, ShadowAnswer]]) -> None:
        with self._database.transaction() as session:
            for decision_id, answer in answers:
                session.execute(
                    """INSERT INTO keepgate_shadow_answers (decision_sequence, candidate, record)
                    SELECT sequence, ?, ? FROM keepgate_decisions WHERE id = ?
                    ON CONFLICT DO NOTHING""",
                    [trial, _encode(answer).decode(), decision_id],
                )

    def shadow_answers(self, trial: str) -> Iterator[tuple[Decision, ShadowAnswer]]:
        query = f"""SELECT sequence, {CURRENT}, answer FROM keepgate_decisions JOIN (
            SELECT decision_sequence, record AS answer FROM keepgate_shadow_answers
            WHERE candidate = ? AND decision_sequence > ?
            ORDER BY decision_sequence LIMIT {_ROWS_PER_READ}) AS page
            ON sequence = decision_sequence ORDER BY sequence"""
        rows: list[Any] = [(0,)]
        while rows := self._database.read(query, [trial, rows[-1][0]]):
            for _, record, answer in rows:
                if (decision := codec.unpack(record)) is not None:
                    yield decision, _decode(answer)

    def forget_shadow_answers(self, trial: str) -> None:
        self._database.write("DELETE FROM keepgate_shadow_answers WHERE candidate = ?", [trial])

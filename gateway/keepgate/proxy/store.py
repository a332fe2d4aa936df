"""The proxy's own tables in the ledger: its tasks, and the responses that it made."""

import zlib
from collections.abc import Sequence
from typing import Any

import msgspec

from keepgate.cloud.usage import Usage
from keepgate.core.decision import id_prefix
from keepgate.ledger.database import Database
from keepgate.ledger.migrations import proxy_schema
from keepgate.proxy.templates import Template


class TaskRecord(msgspec.Struct, kw_only=True):
    """A task as it is stored. Add a field with a default; any other change needs a migration."""

    id: str
    fingerprint: str
    """The whole hash of its calls' fixed part. The id holds only the start."""
    template: Template
    api: str
    model: str
    """As the provider's last reply named it."""
    title: str
    classes: list[str] | None
    last_call: float
    requests: int = 0
    kept: int = 0
    last_kept: int = 0
    """The value of `requests` at the last kept answer."""
    unread: int = 0
    """Calls whose text the encoder could not read whole."""
    priced_calls: int = 0
    tokens: Usage = Usage()
    """The sum over the `priced_calls`: those whose reply counted its tokens."""
    budget: float | None = None
    advice: str | None = None
    differing_bound: float | None = None
    """These three are as of the last time that its cascade was loaded."""


class StoredResponse(msgspec.Struct):
    owner: str
    """A hash of the caller's key with the response's id."""
    input: list[dict[str, Any]]
    response: dict[str, Any]


class ProxyStore:
    """Every method blocks, and raises Unavailable if storage fails."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def open(self) -> list[TaskRecord]:
        with self._database.transaction() as session:
            proxy_schema.migrate(session, self._database.dialect)
        rows = self._database.read("SELECT record FROM keepgate_tasks")
        return [msgspec.json.decode(record, type=TaskRecord) for (record,) in rows]

    def save_tasks(self, records: Sequence[TaskRecord]) -> None:
        with self._database.transaction() as session:
            for record in records:
                session.execute(
                    """INSERT INTO keepgate_tasks (id, record) VALUES (?, ?)
                    ON CONFLICT (id) DO UPDATE SET record = excluded.record""",
                    [record.id, msgspec.json.encode(record).decode()],
                )

    def delete_task(self, id: str) -> None:
        """With all that it has learned. Its decisions go by the ledger's retention."""
        with self._database.transaction() as session:
            session.execute("DELETE FROM keepgate_tasks WHERE id = ?", [id])
            for table in "keepgate_state", "keepgate_checkpoints":
                session.execute(f"DELETE FROM {table} WHERE name LIKE ?", [f"%@{id}%"])

    def save_response(self, id: str, stored: StoredResponse) -> int:
        """Returns the bytes that it takes."""
        value = zlib.compress(msgspec.json.encode(stored), 1)
        query = "INSERT INTO keepgate_responses (id, value) VALUES (?, ?)"
        self._database.write(query, [id, value])
        return len(value)

    def response(self, id: str) -> StoredResponse | None:
        rows = self._database.read("SELECT value FROM keepgate_responses WHERE id = ?", [id])
        if not rows:
            return None
        return msgspec.json.decode(zlib.decompress(rows[0][0]), type=StoredResponse)

    def delete_response(self, id: str) -> None:
        self._database.write("DELETE FROM keepgate_responses WHERE id = ?", [id])

    def expire_responses(self, before: float) -> int:
        """Returns the bytes that the others take."""
        oldest = id_prefix(before)
        self._database.write("DELETE FROM keepgate_responses WHERE id < ?", [oldest])
        [(size,)] = self._database.read("SELECT sum(length(value)) FROM keepgate_responses")
        return int(size or 0)

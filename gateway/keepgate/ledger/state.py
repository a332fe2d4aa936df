"""States and checkpoints: named values that change only from the version that the writer saw."""

from keepgate.ledger.database import Database
from keepgate.ledger.protocol import HEAD, CheckpointChange, StoredState


class SqlState:
    """See `StateStore` and `CheckpointStore` for what each method promises."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def load_state(self, name: str) -> StoredState | None:
        query = "SELECT revision, value FROM keepgate_state WHERE name = ?"
        rows = self._database.read(query, [name])
        return StoredState(*rows[0]) if rows else None

    def save_state(self, name: str, value: bytes, expected_revision: int) -> bool:
        with self._database.transaction() as session:
            query = "SELECT revision FROM keepgate_state WHERE name = ?"
            rows = session.execute(query, [name]).fetchall()
            if (rows[0][0] if rows else 0) != expected_revision:
                return False
            session.execute(
                """INSERT INTO keepgate_state (name, revision, value) VALUES (?, ?, ?)
                ON CONFLICT (name)
                DO UPDATE SET revision = excluded.revision, value = excluded.value""",
                [name, expected_revision + 1, value],
            )
        return True

    def load_checkpoint(self, name: str, head_only: bool = False) -> dict[int, bytes]:
        query = "SELECT part, value FROM keepgate_checkpoints WHERE name = ?"
        return dict(self._database.read(query + f" AND part = {HEAD}" * head_only, [name]))

    def save_checkpoint(self, name: str, change: CheckpointChange) -> bool:
        with self._database.transaction() as session:
            query = "SELECT value FROM keepgate_checkpoints WHERE name = ? AND part = ?"
            heads = session.execute(query, [name, HEAD]).fetchall()
            if (heads[0][0] if heads else None) != change.expected_head:
                return False
            session.execute("DELETE FROM keepgate_checkpoints WHERE expires < ?", [change.time])
            if change.whole:
                session.execute("DELETE FROM keepgate_checkpoints WHERE name = ?", [name])
            for part, (expires, value) in change.parts.items():
                session.execute(
                    """INSERT INTO keepgate_checkpoints (name, part, expires, value)
                    VALUES (?, ?, ?, ?) ON CONFLICT (name, part)
                    DO UPDATE SET expires = excluded.expires, value = excluded.value""",
                    [name, part, expires, value],
                )
        return True

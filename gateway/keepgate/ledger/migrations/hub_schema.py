"""The tables that only a hub's ledger has, and the steps from each released schema to the next."""

from keepgate.ledger.database import Session, SqlDialect
from keepgate.ledger.migrations.schema import migrate_own_tables

VERSION_STATE = "hub-tables"
"""The revision of this state is the schema's version."""

_SCHEMA_1 = (
    """CREATE TABLE keepgate_devices (
        name TEXT PRIMARY KEY,
        key_digest TEXT,
        revoked SMALLINT NOT NULL DEFAULT 0,
        standing TEXT NOT NULL DEFAULT '{{}}',
        profile {blob})""",
    # Feedback given at the hub, until its device has stored it.
    """CREATE TABLE keepgate_returns (
        sequence {serial_key},
        device TEXT NOT NULL,
        id TEXT NOT NULL,
        time DOUBLE PRECISION NOT NULL,
        label TEXT NOT NULL)""",
    "CREATE INDEX keepgate_returns_by_device ON keepgate_returns (device, sequence)",
    "CREATE INDEX keepgate_origins ON keepgate_decisions (origin, sequence)",
)

MIGRATIONS = [_SCHEMA_1]
"""Entry n leads from schema n to n + 1. A released entry is never edited."""


def migrate(session: Session, dialect: SqlDialect) -> None:
    migrate_own_tables(session, dialect, "hub", MIGRATIONS)

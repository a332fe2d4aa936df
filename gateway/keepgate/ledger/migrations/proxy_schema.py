"""The tables that only a proxy's ledger has, and the steps from each schema to the next."""

from keepgate.ledger.database import Session, SqlDialect
from keepgate.ledger.migrations.schema import migrate_own_tables

_SCHEMA_1 = (
    "CREATE TABLE keepgate_tasks (id TEXT PRIMARY KEY, record TEXT NOT NULL)",
    "CREATE TABLE keepgate_responses (id TEXT PRIMARY KEY, value {blob} NOT NULL)",
)

MIGRATIONS = [_SCHEMA_1]
"""Entry n leads from schema n to n + 1. A released entry is never edited."""


def migrate(session: Session, dialect: SqlDialect) -> None:
    migrate_own_tables(session, dialect, "proxy", MIGRATIONS)

"""From the config to a ledger."""

import time
from collections.abc import Callable

from keepgate.core.errors import ConfigError
from keepgate.ledger.backfill import store_old_judgements
from keepgate.ledger.database import Database
from keepgate.ledger.protocol import Ledger
from keepgate.ledger.settings import LedgerSettings
from keepgate.ledger.sql import SqlLedger
from keepgate.ledger.sqlite import SqliteDatabase


def open_ledger(
    settings: LedgerSettings, *, read_only: bool = False, clock: Callable[[], float] = time.time
) -> Ledger:
    """Raises ConfigError for what waiting cannot mend. A ledger that is merely down still opens."""
    database = _open_database(settings, read_only)
    if not read_only:
        store_old_judgements(database)
    return SqlLedger(database, clock)


def _open_database(settings: LedgerSettings, read_only: bool) -> Database:
    if settings.sqlite_file is not None:
        return SqliteDatabase(settings.sqlite_file, settings, read_only)
    try:
        from keepgate.ledger.postgres import PostgresDatabase
    except ImportError as error:
        raise ConfigError(
            'a PostgreSQL ledger needs psycopg; run pip install ".[postgres]" in keepgate\'s folder'
        ) from error
    return PostgresDatabase(settings, read_only)

"""Opens the ledger that the config names."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from keepgate.core.clock import now
from keepgate.core.errors import ConfigError, Unavailable
from keepgate.ledger import codec
from keepgate.ledger.database import Database, Role
from keepgate.ledger.maintenance import Maintenance
from keepgate.ledger.migrations.backfill import store_old_judgements
from keepgate.ledger.protocol import Ledger, StateStore
from keepgate.ledger.settings import LedgerSettings
from keepgate.ledger.sql import SqlLedger
from keepgate.ledger.sql_stores import SqlState
from keepgate.ledger.sqlite import SqliteDatabase


def open_ledger(
    settings: LedgerSettings, *, read_only: bool = False, clock: Callable[[], float] = now
) -> Ledger:
    """Raises ConfigError for a permanent fault. A ledger that is merely down still opens."""
    database = open_database(settings, "reader" if read_only else "owner")
    if not read_only:
        store_old_judgements(database, codec.REPACKERS, threading.Event())
    return SqlLedger(database, clock)


def open_with_maintenance(
    settings: LedgerSettings, stop: threading.Event
) -> tuple[Ledger, Maintenance]:
    """For a gateway. Setting `stop` leaves the rest of an upgrade to the next start."""
    database = open_database(settings, "owner")
    store_old_judgements(database, codec.REPACKERS, stop)
    ledger = SqlLedger(database, now)
    return ledger, Maintenance(ledger, database)


@contextmanager
def open_state_store(settings: LedgerSettings) -> Iterator[StateStore]:
    """For a command that may run beside a gateway of any version: all have the same state table."""
    with closing(open_database(settings, "guest")) as database:
        yield SqlState(database)


def check_ledger(settings: LedgerSettings) -> str:
    """Raises what would stop a gateway from connecting, and writes nothing."""
    if settings.sqlite_file is not None:
        file = Path(settings.sqlite_file)
        if file.is_absolute() and file.parent.exists() and not os.access(file.parent, os.W_OK):
            return f"SQLite, {file}, in a folder that this user CANNOT write; set ledger.url"
        return f"SQLite, {file}"
    with closing(open_database(settings, "probe")) as database:
        try:
            database.read("SELECT 1")
        except Unavailable as error:
            return f"PostgreSQL, NOT reached, so a gateway would start without it: {error}"
    return "PostgreSQL, connected"


def open_database(settings: LedgerSettings, role: Role) -> Database:
    if settings.sqlite_file is not None:
        return SqliteDatabase(settings.sqlite_file, settings, role)
    try:
        from keepgate.ledger.postgres import PostgresDatabase
    except ImportError as error:
        raise ConfigError(
            'a PostgreSQL ledger needs psycopg; run pip install ".[postgres]" in keepgate\'s folder'
        ) from error
    return PostgresDatabase(settings, role)

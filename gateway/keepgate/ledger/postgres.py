"""PostgreSQL as the ledger's database, shared by any number of replicas."""

import itertools
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from keepgate.core.errors import ConfigError, Unavailable
from keepgate.ledger.database import (
    Incidents,
    QueryResult,
    Role,
    Session,
    SqlDialect,
    TimedLock,
    Unstorable,
    max_wait,
    upgrades,
)
from keepgate.ledger.migrations import schema
from keepgate.ledger.settings import LedgerSettings

log = logging.getLogger(__name__)

_DIALECT = SqlDialect(
    serial_key="BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    blob="BYTEA",
    concatenate="string_agg",
    hexadecimal="encode({}, 'hex')",
    has_meta_table="""SELECT 1 FROM pg_tables
        WHERE tablename = 'keepgate_meta' AND schemaname = current_schema()""",
)
_WHERE = "on PostgreSQL"
_WRITERS_LOCK = int.from_bytes(b"keepgate")
# Settings last for one transaction, since a pooler lends its connection to others after each.
# A replica that freezes in a transaction must not hold up the others for long.
_LIMITS = """SET LOCAL idle_in_transaction_session_timeout = {milliseconds};
    SET LOCAL statement_timeout = {milliseconds}"""
# With asynchronous commits, even a crash of the server's process would lose some.
_BEGIN = f"""BEGIN ISOLATION LEVEL READ COMMITTED, {{access}}; {_LIMITS};
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off';
    SELECT pg_advisory_xact_lock({_WRITERS_LOCK})"""
# libpq gives no error code for a refused connection.
_MISCONFIGURED = re.compile(
    "password|does not exist|pg_hba|permission denied|invalid|certificate"
    # PgBouncer's words for the same.
    "|authentication failed|no such user|no such database"
)
_REFUSED_VALUES = (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded)
_MIN_RETRY_PAUSE = 0.25
_SAMPLE = 100
_ROW_OVERHEAD = 200
"""Bytes for a decision's fixed columns, header and index entries."""


@lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql)


class _Connection:
    """One connection, used by one thread at a time."""

    def __init__(self, max_wait: float) -> None:
        self.lock = TimedLock(max_wait)
        self.connection: psycopg.Connection[Any] | None = None
        self._max_wait = max_wait
        self._deadline: float | None = None
        self._socket: socket.socket | None = None

    def attach(self, connection: psycopg.Connection[Any]) -> None:
        self.connection = connection
        self._socket = socket.socket(fileno=socket.dup(connection.fileno()))

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> QueryResult:
        try:
            return self._cursor().execute(_numbered(sql), parameters or None, prepare=False)
        finally:
            self._deadline = None

    def read(self, sql: str, parameters: Sequence[Any] = (), /) -> QueryResult:
        """Under a time limit at the server.

        Not in a pipeline: psycopg ends one with a Flush message, and if that comes after the
        reply, PgBouncer lends this client a connection and never takes it back.
        """
        limits = _LIMITS.format(milliseconds=round(self._max_wait * 1000))
        self.execute(f"BEGIN ISOLATION LEVEL READ COMMITTED; {limits}")
        result = self.execute(sql, parameters)
        self.execute("COMMIT")
        return result

    def copy(self, target: str, rows: Iterable[Sequence[Any]]) -> None:
        try:
            with self._cursor().copy(f"COPY {target} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        finally:
            self._deadline = None

    def _cursor(self) -> psycopg.RawCursor[Any]:
        if self.connection is None:
            raise psycopg.OperationalError("the connection is closed")
        self._deadline = time.monotonic() + self._max_wait
        return psycopg.RawCursor(self.connection)

    def abort_if_overdue(self) -> None:
        """A frozen server keeps its sockets open, and libpq would wait on them for ever."""
        deadline, raw_socket = self._deadline, self._socket
        if deadline is not None and raw_socket is not None and time.monotonic() > deadline:
            with suppress(OSError):
                raw_socket.shutdown(socket.SHUT_RDWR)

    def drop(self) -> None:
        for resource in (self.connection, self._socket):
            if resource is not None:
                resource.close()
        self.connection = self._socket = None


class PostgresDatabase:
    """Errors are raised without their cause, since a cause may quote the password."""

    dialect = _DIALECT

    def __init__(self, settings: LedgerSettings, role: Role) -> None:
        self.name, self.incidents = "", Incidents()
        self._settings, self._role = settings, role
        self._max_wait = max_wait(settings.timeout)
        self._begin = _BEGIN.format(
            access="READ ONLY" if role == "reader" else "READ WRITE",
            milliseconds=round(self._max_wait * 1000),
        )
        try:
            self._parameters: dict[str, Any] = dict(conninfo_to_dict(settings.url))
        except (psycopg.Error, UnicodeError):
            raise ConfigError(
                "ledger.url is not a valid PostgreSQL URL; write it like "
                "postgresql://user@host:5432/name, and give the password by ledger.password_env"
            ) from None
        self._password = self._parameters.pop("password", None)
        self._writer, self._reader = _Connection(self._max_wait), _Connection(self._max_wait)
        self._retry_at, self._last_problem = 0.0, ""
        self._closed = threading.Event()
        threading.Thread(
            target=self._enforce_deadlines, name="keepgate-postgres", daemon=True
        ).start()
        try:
            self._connect(self._reader)
        except BaseException as error:
            if isinstance(error, psycopg.Error):
                problem = self._describe(error)
                if role != "reader" and not _MISCONFIGURED.search(str(error)):
                    if role == "owner":
                        log.error("starting without the ledger: %s", problem)
                    return
                error = ConfigError(
                    f"cannot open the ledger: {problem}; check ledger.url and the password"
                )
            self.close()
            raise error from None

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self._locked(self._reader) as conn:
            return self._first_statement(conn, partial(conn.read, sql, parameters)).fetchall()

    def write(self, sql: str, parameters: Sequence[Any]) -> None:
        with self.transaction() as session:
            session.execute(sql, parameters)

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with self._locked(self._writer) as conn:
            self._first_statement(conn, partial(conn.execute, self._begin))
            try:
                yield conn
            except BaseException:
                try:
                    conn.execute("ROLLBACK")
                except psycopg.Error:
                    conn.drop()
                raise
            conn.execute("COMMIT")

    def stored_bytes(self) -> int:
        """Estimated from the oldest and newest rows: a table's files do not shrink on deletion."""
        size = " + ".join(
            f"COALESCE(pg_column_size({column}), 0)"
            for column in ("request_key", "record", "revised", "logits", "input")
        )
        decisions = f"SELECT {size} + {_ROW_OVERHEAD} AS size FROM keepgate_decisions"
        [(total,)] = self.read(
            f"""SELECT (spared
                + GREATEST((SELECT max(sequence) FROM keepgate_decisions) - pruned_decisions, 0))
            * (SELECT COALESCE(avg(size), 0) FROM (({decisions} ORDER BY sequence LIMIT {_SAMPLE})
                UNION ALL ({decisions} ORDER BY sequence DESC LIMIT {_SAMPLE})) AS ends)
            + GREATEST((SELECT max(sequence) FROM keepgate_revisions) - pruned_revisions, 0)
            * (SELECT COALESCE(avg(pg_column_size(newest)), 0) FROM
                (SELECT * FROM keepgate_revisions ORDER BY sequence DESC LIMIT {_SAMPLE}) AS newest)
            FROM keepgate_meta"""
        )
        return int(total)

    def maintain(self) -> None:
        """The server manages its own files."""

    def scrub(self) -> bool:
        """The server's own vacuum and log settings decide when deleted rows are overwritten."""
        return True

    def close(self) -> None:
        for conn in (self._writer, self._reader):
            with suppress(Unavailable), conn.lock:
                conn.drop()
        self._closed.set()

    @contextmanager
    def _locked(self, conn: _Connection) -> Iterator[_Connection]:
        with conn.lock:
            try:
                yield conn
                return
            except (psycopg.Error, ConfigError) as error:
                conn.drop()
                problem = self._describe(error)
                failure = Unstorable if isinstance(error, _REFUSED_VALUES) else Unavailable
        raise failure(f"the ledger cannot be used ({problem}); try again later") from None

    def _first_statement(self, conn: _Connection, run: Callable[[], QueryResult]) -> QueryResult:
        """Reconnects once if an idle connection has died. At a first statement, no work is lost."""
        if self._closed.is_set():
            raise Unavailable("the ledger is closed")
        if conn.connection is not None:
            started = time.monotonic()
            try:
                return run()
            except psycopg.OperationalError:
                if time.monotonic() - started > self._settings.timeout:
                    raise
                conn.drop()
        started = time.monotonic()
        if started < self._retry_at:
            raise psycopg.OperationalError(self._last_problem)
        try:
            self._connect(conn)
        except (psycopg.Error, ConfigError) as error:
            # Replies wait on a connection attempt, so a slow failure is repeated seldom.
            now = time.monotonic()
            self._retry_at = now + max(_MIN_RETRY_PAUSE, 3 * (now - started))
            self._last_problem = self._describe(error)
            raise
        return run()

    def _connect(self, conn: _Connection) -> None:
        self._password = self._read_password() or self._password
        defaults = {"connect_timeout": 2, "application_name": "keepgate"}
        given = self._parameters | {"password": self._password, "client_encoding": "utf8"}
        parameters: dict[str, Any] = {**defaults, **given}
        conn.attach(psycopg.connect(autocommit=True, **parameters))
        try:
            self._prepare(conn)
        except BaseException:
            conn.drop()
            raise

    def _prepare(self, conn: _Connection) -> None:
        version, name = schema.inspect(conn, _DIALECT, _WHERE)
        if self._role == "reader":
            schema.require_ledger(version, "the PostgreSQL database")
        elif version < len(schema.MIGRATIONS) and upgrades(self._role, version):
            conn.execute(self._begin)
            name = schema.migrate(conn, _DIALECT, _WHERE)
            conn.execute("COMMIT")
        self.name = name

    def _read_password(self) -> str | None:
        variable, file = self._settings.password_env, self._settings.password_file
        if variable is not None:
            if not os.environ.get(variable):
                raise ConfigError(
                    "ledger.password_env names a variable that is not set; give the variable's "
                    "name there, and export the password in it"
                )
            return os.environ[variable]
        try:
            return None if file is None else file.read_text("utf-8-sig").rstrip("\r\n")
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise ConfigError(f"cannot read ledger.password_file {file}: {cause}") from None

    def _describe(self, error: BaseException) -> str:
        text = str(error).replace(self._password, "***") if self._password else str(error)
        return text.partition("\n")[0]

    def _enforce_deadlines(self) -> None:
        while not self._closed.wait(0.5):
            self._writer.abort_if_overdue()
            self._reader.abort_if_overdue()

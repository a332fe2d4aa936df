"""A SQLite file as the ledger's database: it may fill up, vanish or be damaged while in use."""

import logging
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from keepgate.core.errors import ConfigError, Unavailable
from keepgate.ledger.database import (
    FullDisk,
    Incidents,
    Role,
    Session,
    SqlDialect,
    TimedLock,
    Unstorable,
    max_wait,
    upgrades,
)
from keepgate.ledger.migrations import schema
from keepgate.ledger.settings import IN_MEMORY, LedgerSettings
from keepgate.ledger.sqlite_files import INDEX, LOG, MAIN, DiskReserve, SqliteFiles

log = logging.getLogger(__name__)

_DIALECT = SqlDialect(
    # Without AUTOINCREMENT, the numbers of deleted rows would be given out again.
    serial_key="INTEGER PRIMARY KEY AUTOINCREMENT",
    blob="BLOB",
    concatenate="group_concat",
    hexadecimal="hex({})",
    has_meta_table="SELECT 1 FROM sqlite_master WHERE name = 'keepgate_meta'",
)
_FAILURES = (sqlite3.Error, OSError)
_ROWS_PER_CHECKPOINT = 600


def _code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _is_damage(error: BaseException) -> bool:
    return _code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _is_disk_full(error: BaseException) -> bool:
    """A quota or a limit on a file's size shows as a failed write."""
    name = getattr(error, "sqlite_errorname", "")
    return name in ("SQLITE_FULL", "SQLITE_IOERR_WRITE", "SQLITE_IOERR_SHMSIZE")


def _checkpoint(writer: sqlite3.Connection) -> bool:
    return not writer.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]


class SqliteDatabase:
    """One connection writes and another reads, so that no reader holds up a commit."""

    dialect = _DIALECT

    def __init__(self, file: str, settings: LedgerSettings, role: Role) -> None:
        self.name, self.incidents = "", Incidents()
        self._file, self._settings, self._role = file, settings, role
        self._read_only = role == "reader"
        self._files, self._reserve = SqliteFiles(file), DiskReserve(file)
        self._full_since: float | None = None
        self._in_memory = file == IN_MEMORY
        # Whoever needs both locks takes the write lock first.
        self._write_lock = TimedLock(max_wait(settings.timeout))
        self._read_lock = (
            self._write_lock if self._in_memory else TimedLock(max_wait(settings.timeout))
        )
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._next_scrub = 0.0
        self._checkpointed_rows = 0
        self._closed = False
        try:
            self._connect()
        except _FAILURES as error:
            temporary = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_BUSY)
            if self._read_only or _code(error) not in temporary:
                raise ConfigError(
                    f"cannot open the ledger {file}: {error}; check ledger.url, and that its "
                    "folder exists and may be written to"
                ) from error
            log.error("starting without the ledger %s: %s", file, error)

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        try:
            while True:
                with self._read_lock:
                    if self._reader is not None:
                        return self._reader.execute(sql, parameters).fetchall()
                with self._write_lock:
                    self._live_writer()
        except _FAILURES as error:
            raise self._failed(error) from error

    def write(self, sql: str, parameters: Sequence[Any]) -> None:
        with self._write_lock:
            try:
                self._live_writer().execute(sql, parameters)
            except _FAILURES as error:
                raise self._failed(error) from error

    @contextmanager
    def transaction(self) -> Iterator[Session]:
        with self._write_lock:
            try:
                with self._live_writer() as connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield connection
            except _FAILURES as error:
                raise self._failed(error) from error

    def stored_bytes(self) -> int:
        query = """SELECT (page_count - freelist_count) * page_size
            - (SELECT total(length(value)) FROM keepgate_state)
            - (SELECT total(length(value)) FROM keepgate_checkpoints)
            FROM pragma_page_count(), pragma_freelist_count(), pragma_page_size()"""
        return int(self.read(query)[0][0])

    def scrub(self) -> bool:
        if time.monotonic() < self._next_scrub:
            return False
        with self._write_lock:
            # Waiting for the lock says nothing about the disk.
            started = time.monotonic()
            try:
                return self._empty_log(self._live_writer())
            except _FAILURES as error:
                raise self._failed(error) from error
            finally:
                # Commits wait meanwhile, so a slow disk is scrubbed less often.
                self._next_scrub = started + min(50 * (time.monotonic() - started), 30)

    def maintain(self) -> FullDisk | None:
        if self._in_memory:
            return None
        has_space, due = self._reserve.fill(), self._prepare_checkpoint()
        with self._write_lock:
            try:
                writer = self._live_writer((LOG, INDEX))
                if has_space and self._full_since is not None:
                    self._full_since = None
                    self._fit_to_disk(writer)
                if due:
                    writer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
                    self._checkpointed_rows = writer.total_changes
            except _FAILURES as error:
                raise self._failed(error) from error
            if self._full_since is None:
                return None
            query = "SELECT * FROM pragma_freelist_count(), pragma_page_size()"
            [(free_pages, page_size)] = self.read(query)
            capacity = self.stored_bytes() + free_pages * page_size
            return FullDisk(time.monotonic() - self._full_since, capacity)

    def close(self) -> None:
        self._closed = True
        self._disconnect()

    def _prepare_checkpoint(self) -> bool:
        """Flush the log if a checkpoint is due, so that no commit waits for that. True if due.

        The writer then checkpoints under its lock: before SQLite 3.51.3, a checkpoint on another
        connection can race with a commit, and lose it.
        """
        with self._write_lock:
            rows = 0 if self._writer is None else self._writer.total_changes
        if 0 <= rows - self._checkpointed_rows < _ROWS_PER_CHECKPOINT:
            return False
        # The second flush takes what came during the first.
        self._files.flush_log()
        self._files.flush_log()
        return True

    def _live_writer(self, companions: Sequence[str] = (LOG,)) -> sqlite3.Connection:
        """SQLite would go on committing to a deleted file, so look before every write."""
        if self._writer is not None and not self._in_memory:
            if self._files.changed(MAIN):
                message = f"the ledger {self._file} was deleted or replaced, and was opened afresh"
                self.incidents.note("deleted", message)
                self._disconnect()
                # The old file's log must not be applied to the new file.
                if not self._files.changed(LOG):
                    self._files.set_aside((LOG, INDEX), "orphaned")
            elif gone := next(filter(self._files.changed, companions), None):
                self._rescue_log(self._writer, self._file + gone)
        if self._closed:
            raise Unavailable("the ledger is closed")
        try:
            return self._writer or self._connect()
        except ConfigError as error:
            raise Unavailable(str(error)) from error

    def _rescue_log(self, writer: sqlite3.Connection, gone: str) -> None:
        """Only this connection can still reach the latest commits."""
        with self._read_lock:
            if not _checkpoint(writer):
                raise Unavailable(f"{gone} was deleted; close other programs that use the ledger")
            self._disconnect()
        self.incidents.note(
            "log_deleted",
            f"{gone} was deleted while in use. Its commits were saved; find what deleted it",
        )

    def _fit_to_disk(self, writer: sqlite3.Connection) -> None:
        """On a full disk the file stops growing, so that what is free is left to its log."""
        full = self._full_since is not None
        writer.execute(f"PRAGMA max_page_count = {1 if full else 2**30}").fetchall()
        writer.execute(f"PRAGMA wal_autocheckpoint = {50 if full else 5000}").fetchall()

    def _handle_full_disk(self) -> None:
        if self._full_since is None:
            self._full_since = time.monotonic()
            self.incidents.note("disk_full", f"the disk of the ledger {self._file} was full")
            self._reserve.release()
        if self._writer is not None:
            self._fit_to_disk(self._writer)
            self._empty_log(self._writer)

    def _empty_log(self, writer: sqlite3.Connection) -> bool:
        # Another process may be reading; commits must not wait for it.
        writer.execute("PRAGMA busy_timeout = 0")
        try:
            with self._read_lock:
                return _checkpoint(writer)
        finally:
            writer.execute(f"PRAGMA busy_timeout = {self._settings.timeout * 1000:.0f}")

    def _connect(self) -> sqlite3.Connection:
        try:
            return self._open_both()
        except sqlite3.DatabaseError as error:
            if self._role != "owner" or not _is_damage(error):
                raise
            self._replace_damaged(error)
            return self._open_both()

    def _open(self, mode: str) -> sqlite3.Connection:
        connection = sqlite3.connect(
            IN_MEMORY if self._in_memory else f"{Path(self._file).absolute().as_uri()}?mode={mode}",
            uri=True,
            timeout=self._settings.timeout,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=256,
        )
        connection.text_factory = lambda stored: stored.decode(errors="replace")
        return connection

    def _open_both(self) -> sqlite3.Connection:
        if self._read_only and not Path(self._file).exists():
            schema.require_ledger(0, self._file)
        if not (self._read_only or self._in_memory):
            Path(self._file).parent.mkdir(parents=True, exist_ok=True)
            self._files.make_private()
        writer = self._open("ro" if self._read_only else "rwc")
        try:
            name = self._prepare(writer)
            reader = writer if self._in_memory else self._open("ro")
        except BaseException:
            writer.close()
            raise
        self._files.remember()
        self._writer, self._reader, self.name = writer, reader, name
        return writer

    def _prepare(self, connection: sqlite3.Connection) -> str:
        version, name = schema.inspect(connection, _DIALECT, self._file)
        if self._read_only:
            schema.require_ledger(version, self._file)
            return name
        power = self._settings.durability == "power"
        for pragma in (
            "journal_mode = WAL",
            f"synchronous = {'FULL' if power else 'NORMAL'}",
            f"fullfsync = {power}",
            # Deleted inputs are overwritten, not just unlinked.
            "secure_delete = ON",
            "journal_size_limit = 33554432",
        ):
            connection.execute(f"PRAGMA {pragma}").fetchall()
        if version < len(schema.MIGRATIONS) and upgrades(self._role, version):
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                name = schema.migrate(connection, _DIALECT, self._file)
        # This also reads the file, and so makes its log.
        self._fit_to_disk(connection)
        return name

    def _disconnect(self) -> None:
        with self._write_lock, self._read_lock:
            for connection in (self._reader, self._writer):
                if connection is not None:
                    with suppress(sqlite3.Error):
                        connection.close()
            self._reader = self._writer = None

    def _failed(self, error: BaseException) -> Unavailable:
        if isinstance(error, sqlite3.DataError | sqlite3.IntegrityError | sqlite3.ProgrammingError):
            return Unstorable(f"the ledger cannot store this ({error})")
        if self._role == "owner" and _is_disk_full(error):
            with self._write_lock, suppress(sqlite3.Error):
                self._handle_full_disk()
        if self._role == "owner" and _is_damage(error):
            with self._write_lock, suppress(OSError):
                if self._still_damaged():
                    self._replace_damaged(error)
        return Unavailable(
            f"the ledger cannot be used ({error}); check its disk, and try again later"
        )

    def _still_damaged(self) -> bool:
        """Another thread may have met the same damage, and have replaced the file already."""
        try:
            with closing(self._open("ro")) as connection:
                return connection.execute("PRAGMA integrity_check(1)").fetchall() != [("ok",)]
        except sqlite3.Error as error:
            return _is_damage(error)

    def _replace_damaged(self, error: BaseException) -> None:
        # Moved before closing, since closing would write the log into the damaged file.
        kept = self._files.set_aside((MAIN, LOG, INDEX), "damaged")
        self._disconnect()
        self.incidents.note(
            "damaged",
            f"the ledger was damaged ({error}); it is kept as {kept}, and a new one began",
        )

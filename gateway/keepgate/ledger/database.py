"""The interface that SQLite and PostgreSQL both implement, and helpers for building SQL."""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar, get_args, runtime_checkable

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from keepgate.core.clock import uptime
from keepgate.core.errors import Unavailable

log = logging.getLogger(__name__)

ROWS_PER_STATEMENT = 64
_INCIDENT_SHOWN_SECONDS = 86400.0

Item = TypeVar("Item")
Role = Literal["owner", "guest", "reader", "probe"]
"""Only an owner upgrades or repairs the ledger. A guest may create one, a reader only reads, and a
probe only tests the connection."""
IncidentKind = Literal[
    "deleted", "log_deleted", "damaged", "disk_full", "made_room", "stranded_audits"
]


class Incidents:
    """The storage faults that the ledger has handled, for metrics and warnings."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = dict.fromkeys(get_args(IncidentKind), 0)
        self._latest: dict[str, tuple[float, str]] = {}

    def note(self, kind: IncidentKind, message: str) -> None:
        log.error("%s", message)
        self.counts[kind] += 1
        self._latest[kind] = (uptime(), message)

    def recent(self) -> list[str]:
        since = uptime() - _INCIDENT_SHOWN_SECONDS
        return [message for when, message in sorted(self._latest.copy().values()) if when > since]

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(
            "keepgate_ledger_incidents", "Faults that the ledger met and handled.", labels=["kind"]
        )
        for kind, count in self.counts.items():
            family.add_metric([kind], count)
        yield family


class Unstorable(Unavailable):
    """The database refuses these values, so trying them again would not help."""


@dataclass(frozen=True, slots=True)
class SqlDialect:
    """The SQL on which SQLite and PostgreSQL differ."""

    serial_key: str
    blob: str
    concatenate: str
    has_meta_table: str
    hexadecimal: str
    """With `{}` for the blob."""


@dataclass(frozen=True, slots=True)
class FullDisk:
    seconds: float
    """For how long it has been full."""
    capacity: int
    """The bytes of rows that the file can hold without growing."""


class TimedLock:
    """A re-entrant lock that gives up, so that one stuck call does not hang all the others."""

    def __init__(self, timeout: float) -> None:
        self._lock, self._timeout = threading.RLock(), timeout

    def __enter__(self) -> None:
        if not self._lock.acquire(timeout=self._timeout):
            raise Unavailable("the ledger is not responding; check its storage, and try again")

    def __exit__(self, *_: object) -> None:
        self._lock.release()


def max_wait(timeout: float) -> float:
    """How long a call that no reply waits on may be held up, given `ledger.timeout`."""
    return max(2 * timeout, 5.0)


def upgrades(role: Role, version: int) -> bool:
    return role == "owner" or (role == "guest" and version == 0)


class QueryResult(Protocol):
    def fetchall(self) -> list[Any]: ...


class Session(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> QueryResult:
        """Run one statement whose parameters are marked `?`."""
        ...


@runtime_checkable
class CopySession(Protocol):
    """A session that has a quicker way than INSERT."""

    def copy(self, target: str, rows: Iterable[Sequence[Any]]) -> None: ...


class Database(Protocol):
    """Connects on demand, and turns every failure of storage into Unavailable."""

    dialect: SqlDialect
    incidents: Incidents
    name: str
    """The ledger's name as of the last connection; empty before the first."""

    def read(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]: ...

    def write(self, sql: str, parameters: Sequence[Any]) -> None:
        """Commit one statement."""
        ...

    def transaction(self) -> AbstractContextManager[Session]:
        """Writers take turns, so sequence order is commit order."""
        ...

    def stored_bytes(self) -> int: ...

    def maintain(self) -> FullDisk | None:
        """Look for deleted files, and keep a reserve of disk space."""
        ...

    def scrub(self) -> bool:
        """Erase deleted data from the database's own log. False if it has to be tried again."""
        ...

    def close(self) -> None: ...


def in_parts(items: Sequence[Item]) -> Iterator[Sequence[Item]]:
    for start in range(0, len(items), ROWS_PER_STATEMENT):
        yield items[start : start + ROWS_PER_STATEMENT]


def placeholders(count: int, each: str = "?") -> str:
    return ",".join([each] * count)


def update(
    session: Session, table: str, columns: Sequence[str], rows: Sequence[Sequence[Any]]
) -> None:
    """Each row is a sequence number, and then a value for each column."""
    for part in in_parts(rows):
        choice = f"CASE sequence {'WHEN ? THEN ? ' * len(part)} END"
        values = [v for n in range(len(columns)) for row in part for v in (row[0], row[n + 1])]
        session.execute(
            f"""UPDATE {table} SET {", ".join(f"{column} = {choice}" for column in columns)}
            WHERE sequence IN ({placeholders(len(part))})""",
            values + [row[0] for row in part],
        )

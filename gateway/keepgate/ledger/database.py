"""What the ledger's SQL needs from a database."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True, slots=True)
class Dialect:
    """The words on which SQLite and PostgreSQL differ."""

    serial_key: str
    blob: str
    concatenate: str
    has_meta_table: str


class Rows(Protocol):
    def fetchall(self) -> list[Any]: ...


class Session(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Rows:
        """Run one statement whose parameters are marked `?`."""
        ...


class Database(Protocol):
    """Connects when it has to, and turns every failure of storage into Unavailable."""

    dialect: Dialect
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

    def scrub(self) -> bool:
        """False if it has to be tried again."""
        ...

    def close(self) -> None: ...

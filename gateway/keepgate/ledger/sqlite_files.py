"""A SQLite ledger's files, which may be deleted or replaced while they are open."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

MAIN, LOG, INDEX = "", "-wal", "-shm"


class Files:
    def __init__(self, name: str) -> None:
        self._name = name
        self._opened: dict[str, int | None] = {}

    def remember(self) -> None:
        self._opened = {suffix: self._inode(suffix) for suffix in (MAIN, LOG, INDEX)}

    def changed(self, suffix: str) -> bool:
        """The file of this name is no longer the one that is open."""
        return self._inode(suffix) != self._opened[suffix]

    def flush_log(self) -> None:
        """Only the log may be opened here: closing another file would drop SQLite's locks on it."""
        with suppress(OSError), Path(self._name + LOG).open("r+b") as file:
            os.fsync(file)

    def set_aside(self, suffixes: Sequence[str], why: str) -> str:
        kept = f"{self._name}.{why}-{time.strftime('%Y%m%dT%H%M%S')}-{os.urandom(2).hex()}"
        for suffix in suffixes:
            with suppress(FileNotFoundError):
                Path(self._name + suffix).rename(kept + suffix)
        return kept

    def _inode(self, suffix: str) -> int | None:
        try:
            return os.stat(self._name + suffix).st_ino  # noqa: PTH116 (pathlib doubles the cost)
        except FileNotFoundError:
            return None

"""Disk space that is set aside, because in SQLite even a deletion needs room."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_SMALLEST, _LARGEST = 1_000_000, 24_000_000
"""The largest lets a write-ahead log of full length be moved into the file."""


class Reserve:
    def __init__(self, ledger_file: str) -> None:
        self._ledger = Path(ledger_file)
        self._log, self._file = Path(ledger_file + "-wal"), Path(ledger_file + "-reserve")

    def fill(self) -> bool:
        """Set aside what a ledger of this size needs. False if the disk cannot spare it."""
        needed = min(_SMALLEST + _size(self._ledger) + _size(self._log), _LARGEST)
        held = _size(self._file)
        if held >= needed:
            return True
        wanted = min(2 * needed, _LARGEST)
        try:
            free = shutil.disk_usage(self._ledger.parent).free
            if free + held < 2 * wanted:
                wanted = needed
            if free + held < wanted + _SMALLEST:
                return False
            with self._file.open("ab") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, wanted)
                else:
                    file.write(os.urandom(wanted - held))
        except OSError:
            return False
        return True

    def release(self) -> None:
        with suppress(OSError):
            self._file.unlink()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0

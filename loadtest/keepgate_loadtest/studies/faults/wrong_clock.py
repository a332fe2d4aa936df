"""Runs a child gateway with a system clock that its parent can move. The machine's stays put."""

import mmap
import runpy
import struct
import sys
import time
from pathlib import Path


class WrongClock:
    """The parent's side. Pass `launcher` to a `ChildGateway`."""

    def __init__(self, folder: Path, held_bytes: int | None = None) -> None:
        self._file = folder / "clock-offset"
        self._file.write_bytes(bytes(8))
        self.launcher = [sys.executable, "-m", __name__, str(self._file), str(held_bytes or 0)]

    def set(self, seconds_ahead: float) -> None:
        with self._file.open("r+b") as file, mmap.mmap(file.fileno(), 8) as shared:
            memoryview(shared).cast("d")[0] = seconds_ahead


if __name__ == "__main__":
    _, offset_file, held_bytes, _, _, *sys.argv = sys.argv
    with Path(offset_file).open("rb") as file:
        offset = mmap.mmap(file.fileno(), 8, access=mmap.ACCESS_READ)
    true_time = time.time
    time.time = lambda: true_time() + struct.unpack("d", offset)[0]

    from keepgate.ledger import recorder

    recorder.MAX_HELD_BYTES = int(held_bytes) or recorder.MAX_HELD_BYTES
    runpy.run_module(sys.argv[0], run_name="__main__")

"""Watches the config and the files that it names."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from keepgate.config.load import MAX_CONFIG_BYTES
from keepgate.config.schema import SharedSettings
from keepgate.core.files import read_at_most

Signature = tuple[int, ...] | None


POLL_SECONDS = 0.1
SETTLE_SECONDS = 0.9
"""`0.85` caught half written is the valid `0.8`, so files apply only once they stop changing."""
_QUIET_SECONDS = 2.5
"""After this long, even a file system with coarse times shows the next write in `signature`."""
_SECONDS_PER_FILE, _MAX_POLL_SECONDS = 0.005, 0.5
MAX_RETRY_SECONDS = 60.0
"""A refused config is tried again, ever more rarely: it may lack a file that nothing watches yet,
such as a new model's external data."""

Files = dict[Path, Signature]


def signature(path: Path | str) -> Signature:
    """Changes on any write, rename or symlink swap, even with equal size and modified time."""
    try:
        status = os.stat(path)  # noqa: PTH116 (`FilePoll` passes strings, which are quicker)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def named_files(value: Any) -> Iterator[Path]:
    """Every path in a section, at any depth."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, BaseModel):
        for _, child in value:
            yield from named_files(child)
    elif isinstance(value, list | tuple):
        for child in value:
            yield from named_files(child)


class FilePoll:
    """One polling loop for all watchers. It stats each file once a pass, and slows with many."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[None], dict[str, Signature]] = {}

    def changed(self, files: Files) -> asyncio.Future[None]:
        """Done once a file differs from this signature. Cancel it to stop waiting."""
        changed = asyncio.get_running_loop().create_future()
        self._waiting[changed] = {str(path): seen for path, seen in files.items()}
        changed.add_done_callback(self._waiting.pop)
        return changed

    async def run(self) -> None:
        while True:
            found = {path: signature(path) for path in set().union(*self._waiting.values())}
            for changed, files in self._waiting.items():
                if not (changed.done() or files.items() <= found.items()):
                    changed.set_result(None)
            pause = min(len(found) * _SECONDS_PER_FILE, _MAX_POLL_SECONDS)
            await asyncio.sleep(max(pause, POLL_SECONDS))


class ConfigWatcher:
    """Calls `apply` with the config's content once it, or one of `files`, has changed.

    `apply` gets None if the config cannot be read, keeps `files` up to date, and says whether the
    config is now in force.
    """

    def __init__(
        self,
        path: Path,
        content: bytes | None,
        files: Files,
        apply: Callable[[bytes | None, Files], Awaitable[bool]],
        in_force: bool = True,
    ) -> None:
        self._path = path
        self._tried = content, files
        self._apply = apply
        self._in_force = in_force

    async def run(self, poll: FilePoll | None = None) -> None:
        """With `poll`, an idle watcher sleeps until that reports a change."""
        seen, since = self._tried, time.monotonic()
        pause = SETTLE_SECONDS
        while True:
            await asyncio.sleep(POLL_SECONDS)
            if poll is not None and (quiet := time.monotonic() - since) >= _QUIET_SECONDS:
                await self._sleep_until_changed(poll, None if self._in_force else pause - quiet)
            current = self._snapshot()
            if current != seen:
                seen, since, pause = current, time.monotonic(), SETTLE_SECONDS
            elif (current != self._tried or not self._in_force) and (
                time.monotonic() - since >= pause
            ):
                self._tried = current[0], dict(current[1])
                self._in_force = await self._apply(*self._tried)
                since, pause = time.monotonic(), min(2 * pause, MAX_RETRY_SECONDS)

    async def _sleep_until_changed(self, poll: FilePoll, seconds: float | None) -> None:
        changed = poll.changed(self._tried[1] | {self._path: signature(self._path)})
        try:
            if self._snapshot() == self._tried:
                await asyncio.wait([changed], timeout=seconds)
        finally:
            changed.cancel()

    def _snapshot(self) -> tuple[bytes | None, Files]:
        content = None
        with suppress(OSError):
            content = read_at_most(self._path, MAX_CONFIG_BYTES)
        return content, {path: signature(path) for path in self._tried[1]}


def _watched_files(settings: SharedSettings) -> Iterable[Path]:
    # The ledger's own file changes all the time.
    return named_files([section for name, section in settings if name != "ledger"])


def watch(files: Files, settings: SharedSettings) -> Files:
    """Adds the files that `settings` name, and returns those alone."""
    return {path: files.setdefault(path, signature(path)) for path in _watched_files(settings)}

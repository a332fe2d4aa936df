"""Watches the config and the files that it names."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily, Metric

from keepgate.cascade.setup import Loaded
from keepgate.config.files import Signature, named_files, signature
from keepgate.config.load import parse_config, read_config
from keepgate.config.schema import Config
from keepgate.core.errors import KeepgateError

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SETTLE_SECONDS = 0.9
"""`0.85` caught half written is the valid `0.8`, so files apply only once they stop changing."""
LONGEST_RETRY_SECONDS = 60.0
"""A refused config is tried again, ever more rarely: it may lack a file that nothing watches yet,
such as a new model's external data."""

_Snapshot = tuple[bytes | None, dict[Path, Signature]]


class Reloader:
    def __init__(
        self,
        path: Path,
        content: bytes,
        loaded: Loaded,
        apply: Callable[[Config, bytes], Awaitable[Loaded]],
    ) -> None:
        self._path = path
        self._apply = apply
        self._tried: _Snapshot = content, _watched(loaded.config) | loaded.model_files
        self._succeeded_at = time.time()
        self.problem: str | None = None
        """Why the files on disk are not the ones in force."""

    async def run(self) -> None:
        seen, since = self._tried, time.monotonic()
        pause = SETTLE_SECONDS
        while True:
            await asyncio.sleep(POLL_SECONDS)
            current = self._snapshot()
            if current != seen:
                seen, since, pause = current, time.monotonic(), SETTLE_SECONDS
            elif (current != self._tried or self.problem) and time.monotonic() - since >= pause:
                await self._reload(current)
                since, pause = time.monotonic(), min(2 * pause, LONGEST_RETRY_SECONDS)

    def _snapshot(self) -> _Snapshot:
        content = None
        with suppress(OSError):
            content = self._path.read_bytes()
        return content, {path: signature(path) for path in self._tried[1]}

    async def _reload(self, snapshot: _Snapshot) -> None:
        content, files = snapshot
        try:
            content = read_config(self._path) if content is None else content
            config = parse_config(content, self._path)
            # A refused config is tried again when a file that it names changes.
            files = _watched(config) | files
            loaded = await self._apply(config, content)
        except Exception as error:
            if str(error) != self.problem:
                log.error(
                    "the config was not reloaded, and the last good one stays in force: %s",
                    error,
                    exc_info=not isinstance(error, KeepgateError),
                )
            self.problem = str(error)
        else:
            files = {path: files[path] for path in _inputs(config)} | loaded.model_files
            self.problem, self._succeeded_at = None, time.time()
            log.info("config %s is in force", loaded.config_version)
        self._tried = content, files

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily(
            "keepgate_config_last_reload_successful",
            "0 while the config on disk is refused and an older one is in force.",
            value=self.problem is None,
        )
        yield GaugeMetricFamily(
            "keepgate_config_last_reload_success_timestamp_seconds",
            "When the config in force was loaded.",
            value=self._succeeded_at,
        )


def _inputs(config: Config) -> Iterable[Path]:
    # The ledger's own file changes all the time.
    return named_files([section for name, section in config if name != "ledger"])


def _watched(config: Config) -> dict[Path, Signature]:
    return {path: signature(path) for path in _inputs(config)}

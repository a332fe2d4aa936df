"""One gateway process, and the means to harm it and nothing else."""

import random
import resource
import signal
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.faulty_cloud import FAULTS, FaultyCloud, reply
from keepgate_loadtest.studies.faults.wrong_clock import WrongClock

TIMEOUT = 0.5
HELD_BYTES = 60_000
"""About 40 decisions, so that some rounds overflow."""
_YEAR = 365 * 86400.0
_HEALTHY = reply({"prediction": "cat", "confidence": 0.99})
_CONFIG = """\
policy:
  low: 0.5
  high: 0.8
ledger:
  timeout: {timeout}
  max_age: 30d
cloud:
  url: "{cloud}"
  deadline: 0.1
  breaker_cooldown: 0.2
audit:
  rate: 0.1
guard:
  limit: 0.2
  label_delay: 1s
"""


class Rig:
    def __init__(self, folder: Path, cloud: FaultyCloud, rng: random.Random) -> None:
        self.ledger = folder / "keepgate.db"
        self._cloud, self._rng = cloud, rng
        self._config = _CONFIG.format(timeout=TIMEOUT, cloud=cloud.url)
        self._clock = WrongClock(folder, HELD_BYTES)
        self._storage_faults = ExitStack()
        self.gateway = ChildGateway(folder / "keepgate.yaml", launcher=self._clock.launcher)
        self.mend_config()
        self.mend_cloud()

    def lock_ledger(self) -> None:
        other = sqlite3.connect(self.ledger, timeout=60, isolation_level=None)
        self._storage_faults.enter_context(closing(other)).execute("BEGIN IMMEDIATE")

    def fill_disk(self) -> None:
        """Every write to a file fails, in the gateway's process alone."""
        process = self.gateway.process
        assert process is not None
        limits = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))

        def lift() -> None:
            if process.poll() is None:
                resource.prlimit(process.pid, resource.RLIMIT_FSIZE, limits)

        self._storage_faults.callback(lift)

    def mend_storage(self) -> None:
        self._storage_faults.close()

    def move_clock(self) -> None:
        """It stays where it is put, also across a restart, until the next move."""
        self._clock.set(self._rng.choice([0.0, 0.0, _YEAR, _YEAR, -_YEAR, 10 * _YEAR]))

    def damage_config(self) -> None:
        lines = self._config.encode().splitlines(keepends=True)
        truncated = b"".join(lines[: self._rng.randrange(len(lines))])
        damaged = self._rng.choice([truncated, self._rng.randbytes(100), b"policy: [", None])
        if damaged is None:
            self.gateway.config.unlink(missing_ok=True)
        else:
            self.gateway.config.write_bytes(damaged)

    def mend_config(self) -> None:
        path = self.gateway.config
        if not path.exists() or path.read_bytes() != self._config.encode():
            path.write_text(self._config)

    def break_cloud(self) -> None:
        self._cloud.behave(self._rng.choice(list(FAULTS.values())))

    def mend_cloud(self) -> None:
        self._cloud.behave(_HEALTHY)

    def kill(self) -> None:
        self.gateway.stop(signal.SIGKILL)

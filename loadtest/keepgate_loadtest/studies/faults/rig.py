"""One gateway process, what it is asked, and the means to harm it and nothing else."""

import json
import math
import random
import signal
from asyncio import StreamWriter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.studies.faults.storage import Storage
from keepgate_loadtest.studies.faults.wrong_clock import WrongClock
from keepgate_loadtest.studies.faulty_cloud import FAULTS, FaultyCloud, Received, reply

TIMEOUT = 0.5
HELD_BYTES = 60_000
"""About 40 decisions, so that some rounds overflow."""
BUDGET = 0.2
_YEAR = 365 * 86400.0
_CONFIG = """\
ledger:
  url: "{ledger}"
  timeout: {timeout}
  max_age: 30d
"""


class Answer(NamedTuple):
    id: str
    """Empty for a call that a proxy only relayed."""
    outcome: str
    differs: bool
    """From what a healthy cloud would have said."""


class Rig:
    """Fixed thresholds, audits and the guard. A subclass serves or asks in another way."""

    route, prefix = "/v1/predict", ""
    cloud_faults = tuple(FAULTS)
    passed_on: tuple[int, ...] = ()
    """The statuses by which a caller may hear of the cloud's faults."""
    cloud_section = 'cloud:\n  url: "{}"\n  deadline: 0.1\n  breaker_cooldown: 0.2\n'
    sections = f"""\
policy:
  low: 0.5
  high: 0.8
audit:
  rate: 0.1
guard:
  limit: {BUDGET}
  label_delay: 1s
"""

    def __init__(
        self, folder: Path, cloud: FaultyCloud, storage: Storage, rng: random.Random
    ) -> None:
        self._cloud, self._storage, self._rng = cloud, storage, rng
        self._config = _CONFIG.format(ledger=storage.url, timeout=TIMEOUT)
        self._config += self.cloud_section.format(cloud.url) + self.sections
        self._clock = WrongClock(folder, HELD_BYTES)
        self._storage_faults = ExitStack()
        self.gateway = self.child(folder / "keepgate.yaml", self._clock.launcher)
        self.mend_config()
        self.mend_cloud()

    def child(self, config: Path, launcher: Sequence[str]) -> ChildGateway:
        return ChildGateway(config, launcher=launcher)

    @property
    def stats_route(self) -> str | None:
        """None until there is a cascade."""
        return f"{self.prefix}/v1/stats"

    def question(self, rng: random.Random) -> dict[str, Any]:
        """The input is what the cloud will say. The edge is calibrated, and wrong on a third."""
        confidence = rng.random() ** 0.5
        truth = "cat" if rng.random() < confidence else "dog"
        return {"input": truth, "edge": {"prediction": "cat", "confidence": confidence}}

    async def healthy_cloud(self, call: Received, writer: StreamWriter) -> None:
        await reply({"prediction": json.loads(call.body)["input"]})(call, writer)

    def answer(self, question: dict[str, Any], body: Any, headers: Mapping[str, str]) -> Answer:
        return Answer(body["id"], body["outcome"], body["prediction"] != question["input"])

    def broken_promises(self, answers: Sequence[Answer], stats: Any) -> dict[str, int]:
        """Given every answer in order, and `/v1/stats` at the end."""
        wrong = sum(each.differs for each in answers if each.outcome == "escalated")
        return {"escalated answers that are not the cloud's": wrong}

    def lock_ledger(self) -> None:
        self._storage_faults.enter_context(self._storage.locked())

    def fail_ledger(self) -> None:
        self._storage_faults.enter_context(self._storage.failing(self.gateway))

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
        self._cloud.behave(FAULTS[self._rng.choice(self.cloud_faults)])

    def mend_cloud(self) -> None:
        self._cloud.behave(self.healthy_cloud)

    def kill(self) -> None:
        self.gateway.stop(signal.SIGKILL)


class AutopilotRig(Rig):
    sections = f"autopilot:\n  budget: {BUDGET}\n"

    def broken_promises(self, answers: Sequence[Answer], stats: Any) -> dict[str, int]:
        requests = differing = over = 0
        for each in answers:
            requests += each.outcome in ("kept", "escalated")
            differing += each.outcome == "kept" and each.differs
            over += differing > BUDGET * requests
        shown = stats["autopilot"]
        bound = (shown["differing_bound"] or 0) * (shown["requests"] or 0)
        return super().broken_promises(answers, stats) | {
            "moments over autopilot's budget": over,
            "differing answers beyond autopilot's bound": max(math.ceil(differing - bound), 0),
        }

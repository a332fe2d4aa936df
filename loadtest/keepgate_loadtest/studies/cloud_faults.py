"""How late is the latest reply when the cloud misbehaves, and how soon does it all recover?

One gateway process meets each fault in turn, with no restart. The requests are synthetic: each
carries an unsure edge answer, so every one wants the cloud.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from keepgate.client import AsyncClient
from keepgate.core.errors import KeepgateError
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.studies.faulty_cloud import FAULTS, FaultyCloud, healthy

ALLOWED_LATENESS = 0.1
_LONGEST_RECOVERY = 60.0
_THINKING_TIME = 0.02
_UNSURE = {"prediction": "edge", "confidence": 0.6}


@dataclass
class Trial:
    reasons: Counter[str] = field(default_factory=Counter)
    errors: list[str] = field(default_factory=list)
    """Every reply that was not a 200, and every request that got none."""
    slowest: float = 0.0
    """Seconds, as the caller saw them."""
    recovery: float | None = None
    """Seconds from the cloud's return to its first answer."""


def config_for(cloud: FaultyCloud, **link: object) -> str:
    return json.dumps({"policy": {"low": 0.5, "high": 0.9}, "cloud": {"url": cloud.url, **link}})


async def try_fault(
    url: str, cloud: FaultyCloud, fault: str, callers: int, seconds: float
) -> Trial:
    trial = Trial()

    async def keep_asking(client: AsyncClient, end: float) -> None:
        while True:
            started = time.monotonic()
            try:
                trial.reasons[(await client.predict("x", edge=_UNSURE)).reason] += 1
            except KeepgateError as error:
                trial.errors.append(str(error))
            trial.slowest = max(trial.slowest, time.monotonic() - started)
            if time.monotonic() > end:
                return
            await asyncio.sleep(_THINKING_TIME)

    async with AsyncClient(url) as client:
        cloud.behave(FAULTS[fault])
        end = time.monotonic() + seconds
        await asyncio.gather(*(keep_asking(client, end) for _ in range(callers)))
        cloud.behave(healthy)
        healed = time.monotonic()
        while trial.recovery is None and time.monotonic() < healed + _LONGEST_RECOVERY:
            if (await client.predict("x", edge=_UNSURE)).outcome == "escalated":
                trial.recovery = time.monotonic() - healed
            await asyncio.sleep(_THINKING_TIME)
    return trial


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--callers", type=int, default=64, help="requests in flight")
    parser.add_argument("--seconds", type=float, default=6.0, help="how long each fault lasts")
    parser.add_argument("--deadline", type=float, default=0.5, help="cloud.deadline, in seconds")
    args = parser.parse_args()

    met = True
    print("| Cloud | Replies | Errors | Slowest reply | Recovered in |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, FaultyCloud() as cloud:
        config = Path(folder, "keepgate.yaml")
        config.write_text(config_for(cloud, deadline=args.deadline))
        with ChildGateway(config) as gateway:
            for fault in FAULTS:
                trial = asyncio.run(
                    try_fault(gateway.url, cloud, fault, args.callers, args.seconds)
                )
                recovery = "never" if trial.recovery is None else f"{trial.recovery:.1f} s"
                print(
                    f"| {fault} | {trial.reasons.total():,} | {len(trial.errors)} "
                    f"| {trial.slowest * 1000:.0f} ms | {recovery} |",
                    flush=True,
                )
                in_time = trial.slowest <= args.deadline + ALLOWED_LATENESS
                met &= in_time and not trial.errors and trial.recovery is not None
    limit = (args.deadline + ALLOWED_LATENESS) * 1000
    print(f"\nNo error, no reply after {limit:.0f} ms, and recovery: {'met' if met else 'MISSED'}")
    return 0 if met else 3


if __name__ == "__main__":
    sys.exit(main())

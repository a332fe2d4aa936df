"""Kills, ledger locks and outages, clock jumps, config damage and cloud faults, mixed at random.

The rounds are shared out among the rigs and ledgers. On each pair, one real gateway process serves
synthetic requests throughout. It needs Linux, and `pgbouncer` needs PostgreSQL and PgBouncer.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import aiohttp

from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from keepgate_loadtest.studies.faults.proxy_rig import ProxyRig
from keepgate_loadtest.studies.faults.rig import AutopilotRig, Rig
from keepgate_loadtest.studies.faults.rounds import CHANCES, Books, Study
from keepgate_loadtest.studies.faults.storage import LEDGERS
from keepgate_loadtest.studies.faulty_cloud import FaultyCloud

RIGS = {"thresholds": Rig, "autopilot": AutopilotRig, "proxy": ProxyRig}


def draw_rounds(count: int, seed: int) -> list[list[str]]:
    rng = random.Random(seed)
    return [[name for name, p in CHANCES.items() if rng.random() < p] for _ in range(count)]


def run(
    rounds: list[list[str]], seed: int, folder: Path, rig_name: str, ledger_name: str
) -> tuple[dict[str, int], dict[str, int]]:
    rng = random.Random(f"details {seed}")

    async def play(rig: Rig) -> tuple[Books, dict[str, int]]:
        async with aiohttp.ClientSession(rig.gateway.url) as http:
            study = Study(rig, http, rng)
            await study.warm_up()
            # The last round has no fault, so that the figures are current.
            for faults in [*rounds, []]:
                await study.play(faults)
            return study.books, rig.broken_promises(study.books.answers, await study.stats())

    with FaultyCloud() as cloud, LEDGERS[ledger_name](folder) as storage:
        with (rig := RIGS[rig_name](folder, cloud, storage, rng)).gateway:
            books, broken = asyncio.run(play(rig))
        with closing(open_ledger(LedgerSettings(url=storage.url), read_only=True)) as ledger:
            figures, violations = books.audit({each.id: each for each in ledger.scan()})
    return figures, violations | broken


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rigs", nargs="+", choices=RIGS, default=list(RIGS))
    parser.add_argument("--ledgers", nargs="+", choices=LEDGERS, default=list(LEDGERS))
    args = parser.parse_args()
    drawn, clean = draw_rounds(args.rounds, args.seed), True
    pairs = list(itertools.product(args.rigs, args.ledgers))
    for index, (rig, ledger) in enumerate(pairs):
        rounds, began = drawn[index :: len(pairs)], time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            figures, violations = run(rounds, args.seed + index, Path(folder), rig, ledger)
        faults = Counter(name for each in rounds for name in each)
        print(f"{rig} on {ledger}, {len(rounds)} rounds in {time.monotonic() - began:.0f} s:")
        print(", ".join(f"{name} in {faults[name]}" for name in CHANCES))
        for name, count in (figures | violations).items():
            print(f"{count:>8,}  {name}", flush=True)
        clean &= not any(violations.values())
    return 0 if clean else 3


if __name__ == "__main__":
    sys.exit(main())

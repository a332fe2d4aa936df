"""Kills, ledger locks, a full disk, clock jumps, config damage and cloud faults, mixed at random.

One real gateway process serves synthetic requests throughout. It needs Linux.
"""

import argparse
import asyncio
import random
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import aiohttp

from keepgate.ledger.open import open_ledger
from keepgate.ledger.settings import LedgerSettings
from keepgate_loadtest.faulty_cloud import FaultyCloud
from keepgate_loadtest.studies.faults.rig import Rig
from keepgate_loadtest.studies.faults.rounds import CHANCES, Books, Study


def draw_rounds(count: int, seed: int) -> list[list[str]]:
    rng = random.Random(seed)
    return [[name for name, p in CHANCES.items() if rng.random() < p] for _ in range(count)]


def run(rounds: list[list[str]], seed: int, folder: Path) -> tuple[dict[str, int], dict[str, int]]:
    rng = random.Random(f"details {seed}")

    async def play(rig: Rig) -> Books:
        async with aiohttp.ClientSession(rig.gateway.url) as http:
            study = Study(rig, http, rng)
            for faults in rounds:
                await study.play(faults)
        return study.books

    with FaultyCloud() as cloud, (rig := Rig(folder, cloud, rng)).gateway:
        books = asyncio.run(play(rig))
    settings = LedgerSettings(url=f"sqlite:///{rig.ledger}")
    with closing(open_ledger(settings, read_only=True)) as ledger:
        return books.audit({each.id: each for each in ledger.scan()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rounds = draw_rounds(args.rounds, args.seed)
    with tempfile.TemporaryDirectory() as folder:
        figures, violations = run(rounds, args.seed, Path(folder))
    faults = Counter(name for each in rounds for name in each)
    print(f"{len(rounds)} rounds:", ", ".join(f"{name} in {faults[name]}" for name in CHANCES))
    for name, count in (figures | violations).items():
        print(f"{count:>8,}  {name}")
    return 3 if any(violations.values()) else 0


if __name__ == "__main__":
    sys.exit(main())

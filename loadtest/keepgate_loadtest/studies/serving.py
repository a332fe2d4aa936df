"""keepgate beside MLServer, a plain FastAPI server and an empty uvicorn reply."""

import argparse
import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from keepgate.core.parsing import to_json
from keepgate_loadtest.bench.arena import Arena
from keepgate_loadtest.bench.rig import split_cores
from keepgate_loadtest.bench.wrk import Burst, Load
from keepgate_loadtest.load.generator import Generator, Phase, Plan, open_session

ESCALATIONS_PER_SECOND = 200
"""Sent beside the kept requests whose p99 is measured, whether or not the cloud answers."""

MLSERVER, MLSERVER_ALONE = "MLServer, OIP JSON", "MLServer, OIP JSON, 1 connection"
MLSERVER_AGAIN = "MLServer, OIP JSON, beside the escalations"
QUARTER = "keepgate, a quarter escalated, 256 connections"
HEALTHY, HUNG = "keepgate, kept answers, cloud healthy", "keepgate, kept answers, cloud hung"

# What is measured, the figure, what it is set against, and the target for their ratio.
TARGETS = [
    ("keepgate, JSON", "throughput", MLSERVER, 3.5),
    ("keepgate, OIP JSON", "throughput", MLSERVER, 3.5),
    ("keepgate, OIP binary", "throughput", MLSERVER, 5.0),
    ("keepgate, JSON, 1 connection", "p50", MLSERVER_ALONE, 0.75),
    (QUARTER, "throughput", MLSERVER_AGAIN, 1.5),
    (HUNG, "p99", HEALTHY, 2.0),
]


def _kept_loads(arena: Arena) -> dict[str, Load]:
    """A shared host's speed wanders within seconds, so what is compared runs close together."""
    gateway = arena.gateway.url
    return {
        "keepgate, JSON": arena.native(gateway, 32),
        MLSERVER: arena.oip(arena.mlserver.url, 32),
        "keepgate, OIP binary": arena.binary(gateway, 32),
        "keepgate, OIP JSON": arena.oip(gateway, 32),
        "plain FastAPI, JSON": arena.native(arena.plain.url, 32),
        "empty uvicorn reply": arena.native(arena.empty.url, 32),
        MLSERVER_ALONE: arena.oip(arena.mlserver.url, 1),
        "keepgate, JSON, 1 connection": arena.native(gateway, 1),
    }


def _cloud_loads(arena: Arena) -> dict[str, Load]:
    gateway = arena.gateway.url
    return {
        MLSERVER_AGAIN: arena.oip(arena.mlserver.url, 32),
        QUARTER: arena.native(gateway, 256, True),
        HEALTHY: arena.native(gateway, 32),
        HUNG: arena.native(arena.cut_off.url, 32),
    }


async def _escalate(arena: Arena, url: str, seconds: int) -> None:
    examples = [(to_json({"input": pixels}), None) for pixels in arena.escalated]
    plan = Plan(url, [Phase("escalated", examples)], seconds, ESCALATIONS_PER_SECOND, 1024, 0, 0)
    async with open_session(plan) as session:
        await Generator(plan, session).run()


def _burst(arena: Arena, name: str, load: Load, seconds: int, folder: Path) -> Burst:
    # The last server's background work must not run on this one's time.
    time.sleep(0.6)
    if name not in (HEALTHY, HUNG):
        return load.run(seconds, folder)
    url = (arena.gateway if name == HEALTHY else arena.cut_off).url
    with ThreadPoolExecutor(1) as pool:
        escalating = pool.submit(asyncio.run, _escalate(arena, url, seconds))
        burst = load.run(seconds, folder)
        escalating.result()
    return burst


def _interleave(
    arena: Arena, loads: dict[str, Load], rounds: int, seconds: int, folder: Path
) -> dict[str, list[Burst]]:
    for load in loads.values():
        load.run(1, folder)
    bursts: dict[str, list[Burst]] = {name: [] for name in loads}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        for name, load in loads.items():
            bursts[name].append(_burst(arena, name, load, seconds, folder))
    return bursts


def _report(bursts: dict[str, list[Burst]], sizes: dict[str, tuple[int, int]]) -> None:
    print("| Server and load | Requests/s | p50, ms | p99, ms |\n|---|--:|--:|--:|")
    for name, rounds in bursts.items():
        rate, p50, p99 = (
            median(getattr(b, f) for b in rounds) for f in ("throughput", "p50", "p99")
        )
        print(f"| {name} | {rate:,.0f} | {p50 * 1000:.2f} | {p99 * 1000:.2f} |")
    print("\n| Figure | Against | Ratio (range) | Target | Met |\n|---|---|--:|--:|---|")
    for name, figure, against, target in TARGETS:
        pairs = zip(bursts[name], bursts[against], strict=True)
        ratios = [getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in pairs]
        ratio = median(ratios)
        met, sign = (ratio >= target, "≥") if figure == "throughput" else (ratio <= target, "≤")
        print(
            f"| {figure}: {name} | {against} | {ratio:.2f} ({min(ratios):.2f}–{max(ratios):.2f}) "
            f"| {sign} {target:g} | {'yes' if met else 'no'} |"
        )
    for name, (ours, theirs) in sizes.items():
        print(
            f"| {name}: {ours / 1e6:.0f} MB | MLServer, {theirs / 1e6:.0f} MB | "
            f"{ours / theirs:.2f} | < 1 | {'yes' if ours < theirs else 'no'} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mlserver", type=Path, help="an environment with mlserver and onnxruntime")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=2, help="the length of each burst")
    args = parser.parse_args()
    pinned = split_cores(parser)
    if not (args.mlserver / "bin" / "mlserver").exists():
        parser.error(f"{args.mlserver} has no bin/mlserver; .ci/install-peers builds one")

    with TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        arena = Arena(stack, folder, args.mlserver, pinned)
        bursts = _interleave(arena, _kept_loads(arena), args.rounds, args.seconds, folder)
        sizes = {"resident memory, after the same loads": arena.resident_bytes()}
        bursts |= _interleave(arena, _cloud_loads(arena), args.rounds, args.seconds, folder)
        sizes["resident memory, after keepgate's 256 connections"] = arena.resident_bytes()
        arena.check_honest()
        sizes |= arena.installed_bytes()
    _report(bursts, sizes)


if __name__ == "__main__":
    main()

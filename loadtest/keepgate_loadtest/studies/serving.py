"""keepgate beside MLServer, a plain FastAPI server, an empty reply and another build of itself."""

import argparse
import asyncio
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from keepgate.core.parsing import to_json
from keepgate_loadtest.bench.arena import (
    BASELINE,
    FLOORS,
    GATEWAYS,
    KEEPGATE,
    MLSERVER,
    MLSERVERS,
    TUNED,
    Arena,
)
from keepgate_loadtest.bench.rig import split_cores
from keepgate_loadtest.bench.wrk import Burst, Load
from keepgate_loadtest.load.generator import Generator, Phase, Plan, open_session

ESCALATIONS_PER_SECOND = 200
"""Sent beside the kept requests whose p99 is measured, whether or not the cloud answers."""

# Each case's description, and the servers that can run it.
CASES = {
    "json": ("JSON", GATEWAYS + FLOORS),
    "oip": ("OIP JSON", GATEWAYS + MLSERVERS),
    "binary": ("OIP binary", GATEWAYS),
    "lone": ("1 connection", GATEWAYS + MLSERVERS),
    "quarter": ("a quarter escalated", GATEWAYS + MLSERVERS),
    "healthy": ("kept answers, cloud healthy", GATEWAYS),
    "hung": ("kept answers, cloud hung", GATEWAYS),
}
CLOUD_CASES = ("quarter", "healthy", "hung")

Trial = tuple[str, str]
"""A server and a case."""

# keepgate's case, the figure, what it is set against, and the target for their ratio.
TARGETS: list[tuple[str, str, Trial, float]] = [
    ("json", "throughput", (MLSERVER, "oip"), 3.5),
    ("oip", "throughput", (MLSERVER, "oip"), 3.5),
    ("binary", "throughput", (MLSERVER, "oip"), 5.0),
    ("lone", "p50", (MLSERVER, "lone"), 0.75),
    ("quarter", "throughput", (MLSERVER, "quarter"), 1.5),
    ("hung", "p99", (KEEPGATE, "healthy"), 2.0),
]


def _comparisons() -> Iterator[tuple[str, str, Trial, float | None]]:
    yield from TARGETS
    for case, figure, (server, theirs), _ in TARGETS:
        if server == MLSERVER:
            yield case, figure, (TUNED, theirs), None
    for case in CASES:
        yield case, "throughput", (BASELINE, case), 1.0
    for server in (*MLSERVERS, BASELINE):
        yield "lone", "p99", (server, "lone"), None


def _name(trial: Trial) -> str:
    server, case = trial
    if server in MLSERVERS and case == "quarter":
        return f"{server}, OIP JSON, in the rounds with escalations"
    return f"{server}, {CASES[case][0]}"


def _load(arena: Arena, server: str, case: str) -> Load:
    url = arena.server(server, cloud_hangs=case == "hung").url
    connections = 1 if case == "lone" else 32
    if server in MLSERVERS or case == "oip":
        return arena.oip(url, connections)
    if case == "binary":
        return arena.binary(url, connections)
    return arena.native(url, 256, True) if case == "quarter" else arena.native(url, connections)


async def _escalate(arena: Arena, url: str, seconds: int) -> None:
    examples = [(to_json({"input": pixels}), None) for pixels in arena.escalated]
    plan = Plan(url, [Phase("escalated", examples)], seconds, ESCALATIONS_PER_SECOND, 1024, 0, 0)
    async with open_session(plan) as session:
        await Generator(plan, session).run()


def _burst(arena: Arena, trial: Trial, load: Load, seconds: int, folder: Path) -> Burst:
    # The last server's background work must not run on this one's time.
    time.sleep(0.6)
    server, case = trial
    if case not in ("healthy", "hung"):
        return load.run(seconds, folder)
    url = arena.server(server, cloud_hangs=case == "hung").url
    with ThreadPoolExecutor(1) as pool:
        escalating = pool.submit(asyncio.run, _escalate(arena, url, seconds))
        burst = load.run(seconds, folder)
        escalating.result()
    return burst


def _interleave(
    arena: Arena, trials: list[Trial], rounds: int, seconds: int, folder: Path
) -> dict[Trial, list[Burst]]:
    """A shared host's speed wanders within seconds, so what is compared runs close together."""
    loads = {trial: _load(arena, *trial) for trial in trials}
    for load in loads.values():
        load.run(1, folder)
    bursts: dict[Trial, list[Burst]] = {trial: [] for trial in trials}
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        # Every other round runs backward, so that no server always goes first.
        for trial in reversed(trials) if number % 2 else trials:
            bursts[trial].append(_burst(arena, trial, loads[trial], seconds, folder))
    return bursts


def _verdict(figure: str, ratio: float, target: float | None) -> str:
    if target is None:
        return "| | |"
    met, sign = (ratio >= target, "≥") if figure == "throughput" else (ratio <= target, "≤")
    return f"| {sign} {target:g} | {'yes' if met else 'no'} |"


def _report(bursts: dict[Trial, list[Burst]], sizes: dict[str, dict[str, int]]) -> None:
    print("| Server and load | Requests/s | p50, ms | p99, ms |\n|---|--:|--:|--:|")
    for trial, rounds in bursts.items():
        rate, p50, p99 = (
            median(getattr(b, f) for b in rounds) for f in ("throughput", "p50", "p99")
        )
        print(f"| {_name(trial)} | {rate:,.0f} | {p50 * 1000:.2f} | {p99 * 1000:.2f} |")
    print("\n| Figure | Against | Ratio (range) | Target | Met |\n|---|---|--:|--:|---|")
    for case, figure, against, target in _comparisons():
        if (KEEPGATE, case) in bursts and against in bursts:
            pairs = zip(bursts[KEEPGATE, case], bursts[against], strict=True)
            ratios = [getattr(ours, figure) / getattr(theirs, figure) for ours, theirs in pairs]
            ratio = median(ratios)
            print(
                f"| {figure}: {_name((KEEPGATE, case))} | {_name(against)} | {ratio:.2f} "
                f"({min(ratios):.2f}–{max(ratios):.2f}) {_verdict(figure, ratio, target)}"
            )
    for name, by_server in sizes.items():
        ours = by_server.pop(KEEPGATE)
        for server, theirs in by_server.items():
            verdict = f"< 1 | {'yes' if ours < theirs else 'no'}" if server == MLSERVER else "|"
            print(
                f"| {name}: {ours / 1e6:.0f} MB | {server}, {theirs / 1e6:.0f} MB | "
                f"{ours / theirs:.2f} | {verdict} |"
            )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("mlserver", type=Path, nargs="?", help=f"MLServer's environment; {TUNED} is beside it")
    add("--baseline", type=Path, metavar="EXECUTABLE", help="another build's keepgate command")
    rivals = (BASELINE, *MLSERVERS, *FLOORS)
    add("--against", nargs="+", choices=rivals, help="default: all that the arguments locate")
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--rounds", type=int, default=15)
    add("--seconds", type=int, default=2, help="the length of each burst")
    return parser


def _rivals(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> tuple[list[str], dict[str, Path]]:
    """The servers to run beside keepgate, and where each is installed."""
    homes = {BASELINE: args.baseline} if args.baseline else {}
    if args.mlserver:
        homes |= {MLSERVER: args.mlserver, TUNED: args.mlserver.absolute().with_name(TUNED)}
    rivals = args.against or [*homes, *FLOORS]
    if BASELINE in rivals and not (args.baseline and args.baseline.is_file()):
        parser.error("--baseline must name another build's executable, such as VENV/bin/keepgate")
    for name in set(rivals) & set(MLSERVERS):
        if name not in homes:
            parser.error(f"to run {name}, give MLServer's environment as the first argument")
        if not (homes[name] / "bin" / "mlserver").exists():
            parser.error(f"{homes[name]} has no bin/mlserver; .ci/install-peers builds one")
    return rivals, homes


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    if min(args.rounds, args.seconds) < 1:
        parser.error("--rounds and --seconds must be at least 1")
    rivals, homes = _rivals(parser, args)
    pinned = split_cores(parser)
    trials = [
        (server, case)
        for case, (_, servers) in CASES.items()
        for server in servers
        if case in args.cases and server in (KEEPGATE, *rivals)
    ]
    stages = {
        "after the kept answers": [t for t in trials if t[1] not in CLOUD_CASES],
        "after the escalations": [t for t in trials if t[1] in CLOUD_CASES],
    }
    bursts: dict[Trial, list[Burst]] = {}
    sizes: dict[str, dict[str, int]] = {}
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        arena = Arena(stack, folder, homes, pinned)
        for when, chosen in stages.items():
            if chosen:
                bursts |= _interleave(arena, chosen, args.rounds, args.seconds, folder)
                sizes[f"resident memory, {when}"] = arena.resident_bytes()
        arena.check_honest()
        if MLSERVER in rivals:
            sizes |= arena.installed_bytes()
    _report(bursts, sizes)


if __name__ == "__main__":
    main()

"""keepgate beside MLServer, a plain FastAPI server, an empty reply and another build of itself."""

import argparse
import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from keepgate.core.parsing import to_json
from keepgate_loadtest.bench.cores import split_cores
from keepgate_loadtest.bench.rounds import RATIO_HEADING, interleave, print_rates, ratio_cells
from keepgate_loadtest.bench.servers import (
    AUTOPILOT,
    BASELINE,
    FLOORS,
    FOUR,
    GATEWAYS,
    KEEPGATE,
    MLSERVER,
    MLSERVERS,
    TUNED,
    BenchmarkServers,
)
from keepgate_loadtest.bench.wrk import Burst, Load
from keepgate_loadtest.load.generator import LoadGenerator, Phase, Plan, open_session

ESCALATIONS_PER_SECOND = 200
"""Sent beside the kept requests whose p99 is measured, whether or not the cloud answers."""

# Each case's description, and the servers that can run it.
CASES = {
    "json": ("JSON", (FOUR, *GATEWAYS, *FLOORS)),
    "oip": ("OIP JSON", GATEWAYS + MLSERVERS),
    "binary": ("OIP binary", GATEWAYS),
    "lone": ("1 connection", GATEWAYS + MLSERVERS),
    "quarter": ("a quarter escalated", GATEWAYS + MLSERVERS),
    "healthy": ("kept answers, cloud healthy", GATEWAYS),
    "hung": ("kept answers, cloud hung", GATEWAYS),
    "autopilot": ("answers that the cloud agrees with", (KEEPGATE, AUTOPILOT)),
    "few": ("the same, with 3% escalated", (KEEPGATE,)),
}
CLOUD_CASES = ("quarter", "healthy", "hung")

Trial = tuple[str, str]
"""A server and a case."""

# What is measured, the figure, what it is set against, and the target for their ratio.
TARGETS: list[tuple[Trial, str, Trial, float]] = [
    ((KEEPGATE, "json"), "throughput", (TUNED, "oip"), 3.5),
    ((KEEPGATE, "oip"), "throughput", (TUNED, "oip"), 2.2),
    ((KEEPGATE, "binary"), "throughput", (TUNED, "oip"), 5.0),
    ((KEEPGATE, "lone"), "p50", (TUNED, "lone"), 1.0),
    ((KEEPGATE, "lone"), "p99", (TUNED, "lone"), 2.0),
    ((KEEPGATE, "quarter"), "throughput", (TUNED, "quarter"), 1.5),
    ((KEEPGATE, "hung"), "p99", (KEEPGATE, "healthy"), 2.0),
    ((FOUR, "json"), "throughput", (KEEPGATE, "json"), 0.9),
    # Autopilot's audits and learning count against it: the other gateway makes no cloud call.
    ((AUTOPILOT, "autopilot"), "throughput", (KEEPGATE, "autopilot"), 0.9),
]


def _comparisons() -> Iterator[tuple[Trial, str, Trial, float | None]]:
    yield from TARGETS
    for ours, figure, (server, case), _ in TARGETS:
        if server == TUNED:
            yield ours, figure, (MLSERVER, case), None
    for case in CASES:
        yield (KEEPGATE, case), "throughput", (BASELINE, case), 1.0
    yield (AUTOPILOT, "autopilot"), "throughput", (KEEPGATE, "few"), None
    yield (KEEPGATE, "lone"), "p99", (BASELINE, "lone"), None


def _name(trial: Trial) -> str:
    server, case = trial
    if server in MLSERVERS and case == "quarter":
        return f"{server}, OIP JSON, in the rounds with escalations"
    return f"{server}, {CASES[case][0]}"


def _load(bench: BenchmarkServers, server: str, case: str) -> Load:
    url = bench.server(server, cloud_hangs=case == "hung").url
    connections = 1 if case == "lone" else 32
    if server == FOUR:
        return bench.spread(url, connections)
    if server in MLSERVERS or case == "oip":
        return bench.oip(url, connections)
    if case in ("autopilot", "few"):
        # So many that callers who wait for an audit do not leave the gateway idle.
        return bench.agreed(url, 256, few_escalated=case == "few")
    if case == "binary":
        return bench.binary(url, connections)
    return bench.native(url, 256, True) if case == "quarter" else bench.native(url, connections)


async def _escalate(bench: BenchmarkServers, url: str, seconds: int) -> None:
    examples = [(to_json({"input": pixels}), None) for pixels in bench.escalated]
    plan = Plan(url, [Phase("escalated", examples)], seconds, ESCALATIONS_PER_SECOND, 1024, 0, 0)
    async with open_session(plan) as session:
        await LoadGenerator(plan, session).run()


def _burst(bench: BenchmarkServers, trial: Trial, load: Load, seconds: int, folder: Path) -> Burst:
    server, case = trial
    if case not in ("healthy", "hung"):
        return load.run(seconds, folder)
    url = bench.server(server, cloud_hangs=case == "hung").url
    with ThreadPoolExecutor(1) as pool:
        escalating = pool.submit(asyncio.run, _escalate(bench, url, seconds))
        burst = load.run(seconds, folder)
        escalating.result()
    return burst


def _interleave(
    bench: BenchmarkServers, trials: list[Trial], rounds: int, seconds: int, folder: Path
) -> dict[Trial, list[Burst]]:
    loads = {trial: _load(bench, *trial) for trial in trials}
    for (server, _), load in loads.items():
        load.run(1, folder)
        if server == AUTOPILOT:
            bench.warm_up_autopilot(load)
    runs = {t: partial(_burst, bench, t, load, seconds, folder) for t, load in loads.items()}
    return interleave(runs, rounds)


def _report(bursts: dict[Trial, list[Burst]], sizes: dict[str, dict[str, int]]) -> None:
    print_rates({_name(trial): rounds for trial, rounds in bursts.items()})
    print(f"\n{RATIO_HEADING}")
    for trial, figure, rival, target in _comparisons():
        if trial in bursts and rival in bursts:
            cells = ratio_cells(figure, bursts[trial], bursts[rival], target)
            print(f"| {figure}: {_name(trial)} | {_name(rival)} | {cells}")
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
    rivals = (BASELINE, *MLSERVERS, FOUR, AUTOPILOT, *FLOORS)
    add("--against", nargs="+", choices=rivals, help="default: those located, and no autopilot")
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
    rivals = args.against or [*homes, FOUR, *FLOORS]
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
        bench = BenchmarkServers(stack, folder, homes, pinned)
        for when, chosen in stages.items():
            if chosen:
                bursts |= _interleave(bench, chosen, args.rounds, args.seconds, folder)
                sizes[f"resident memory, {when}"] = bench.resident_bytes()
        bench.check_honest()
        if MLSERVER in rivals:
            sizes |= bench.installed_bytes()
    _report(bursts, sizes)


if __name__ == "__main__":
    main()

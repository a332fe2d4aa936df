"""Prints the figures of docs/evidence/autopilot.md: the cloud calls avoided on real streams.

Shuffles 0 to 4 are for reporting. The method's constants were chosen on shuffles from 100 up.
"""

import argparse
import csv
import os
import resource
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from keepgate_calibrators import ece
from keepgate_loadtest.studies.autopilot import peer
from keepgate_loadtest.studies.autopilot.curves import Panel, plot
from keepgate_loadtest.studies.autopilot.replay import Outcomes, Traffic, replay
from keepgate_loadtest.studies.autopilot.served import serve
from keepgate_loadtest.studies.learning.real_data import embed_once, read_intents

SWAP_AT = 6600
_SWAP_RUNS = 3
_INTENT_CASES = (("2%", 0.02, False), ("5%", 0.05, False), ("5%, classes swapped", 0.05, True))
_HEADER = (
    "| Stream | Runs | Calls avoided (range) | In the last 1,500 | Half local after | "
    "Differing at the end | Highest running share |\n|---|--:|--:|--:|--:|--:|--:|"
)


def shuffled(traffic: Traffic, seed: int, swap: bool = False) -> Traffic:
    """With `swap`, the cloud silently exchanges a fifth of its classes at request `SWAP_AT`."""
    random = np.random.default_rng(seed)
    order = random.permutation(len(traffic.cloud))
    cloud = traffic.cloud[order]
    if swap:
        new_class = np.arange(cloud.max() + 1)
        chosen = random.choice(len(new_class), round(len(new_class) / 5), replace=False)
        new_class[chosen] = np.roll(chosen, 1)
        cloud[SWAP_AT:] = new_class[cloud[SWAP_AT:]]
    columns: list[Any] = [traffic.prediction, traffic.confidence, traffic.features]
    return Traffic(cloud, *(None if each is None else each[order] for each in columns))


def run_peer(python: Path, traffic: Traffic, budget: float, seed: int, result: Path) -> Outcomes:
    """A result that is already there is used again."""
    if not result.exists():
        assert traffic.features is not None
        with tempfile.TemporaryDirectory() as folder:
            stream = Path(folder, "stream.npz")
            np.savez(stream, features=traffic.features, cloud=traffic.cloud)
            command = [python, "-I", peer.__file__, stream, budget, seed, result]
            subprocess.run(
                list(map(str, command)), check=True, env=os.environ | {"HF_HUB_OFFLINE": "1"}
            )
    found = np.load(result)
    return Outcomes(found["kept"], found["differs"])


def _print_row(name: str, runs: Sequence[Outcomes]) -> None:
    avoided = [run.calls_avoided for run in runs]
    half = [run.half_local_after for run in runs]
    cells = (
        name,
        str(len(runs)),
        f"{np.mean(avoided):.1%} ({min(avoided):.1%} to {max(avoided):.1%})",
        f"{np.mean([run.kept[-1500:].mean() for run in runs]):.0%}",
        "never" if None in half else f"{np.mean(np.array(half, float)):,.0f}",
        f"{np.mean([run.differing_share[-1] for run in runs]):.1%}",
        f"{max(run.differing_share.max() for run in runs):.1%}",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def intent_traffic(data: Path, minilm: Path, cache: Path) -> Traffic:
    """The cloud gives the true intent."""
    rows = read_intents(data)
    embed_once(rows, minilm, cache)
    cloud = np.unique([row["intent"] for row in rows], return_inverse=True)[1]
    return Traffic(cloud, features=np.load(cache))


def intents(args: argparse.Namespace) -> None:
    args.out.mkdir(exist_ok=True)
    traffic, panels = intent_traffic(args.data, args.minilm, args.out / "features.npy"), []
    print(_HEADER)
    for name, budget, swap in _INTENT_CASES:
        runs: dict[str, list[Outcomes]] = {}
        for seed in range(min(args.runs, _SWAP_RUNS) if swap else args.runs):
            stream = shuffled(traffic, seed, swap)
            runs.setdefault("keepgate", []).append(serve(stream, budget, seed))
            if args.peer:
                result = args.out / f"jevstiller-{budget}-{swap}-{seed}.npz"
                found = run_peer(args.peer, stream, budget, seed, result)
                runs.setdefault("Jevstiller", []).append(found)
        for system, found_runs in runs.items():
            _print_row(f"HWU64, {name}: {system}", found_runs)
        panels.append(Panel(f"Budget {name}", budget, runs))
    (args.out / "curves.svg").write_text(plot(panels), encoding="utf-8")


def imagenet(args: argparse.Namespace) -> None:
    with args.data.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    cloud, prediction, confidence = (
        np.array([row[name] for row in rows]).astype(kind)
        for name, kind in (("cloud_prediction", int), ("prediction", int), ("confidence", float))
    )
    traffic = Traffic(cloud, prediction, confidence)
    print(_HEADER)
    errors = []
    for budget in (0.02, 0.05):
        runs = [serve(shuffled(traffic, seed), budget, seed) for seed in range(args.runs)]
        _print_row(f"ImageNet, {budget:.0%}", runs)
        errors += [ece(run.confidence[1000:], ~run.differs[1000:]) for run in runs]
    raw = ece(confidence, prediction == cloud)
    print(f"\nECE against the cloud: {raw:.1%} raw, {np.mean(errors):.1%} as served")


def long(args: argparse.Namespace) -> None:
    """Synthetic: 16 overlapping classes. Inputs repeat, so that the stream takes little memory."""
    random, pool = np.random.default_rng(0), 100_000
    cloud = random.integers(16, size=pool)
    features = random.standard_normal((pool, 64), np.float32)
    features += 0.42 * random.standard_normal((16, 64), np.float32)[cloud]
    print("| Requests | Local | Stored MB | Peak MB of the process | Refits | Longest | In all |")
    print("|--:|--:|--:|--:|--:|--:|--:|")
    run = replay(Traffic(cloud, features=features), 0.05, 0, args.requests // pool, _report_pass)
    print(f"\nHighest running share: {run.differing_share.max():.1%}")


def _report_pass(kept: np.ndarray, fit: msgspec.Struct, seconds: Sequence[float]) -> None:
    stored = len(msgspec.msgpack.encode(fit)) / 1e6
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(
        f"| {len(kept):,} | {kept.mean():.0%} | {stored:.1f} | {peak:.0f} | {len(seconds)} | "
        f"{max(seconds):.1f} s | {sum(seconds):.0f} s |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = parser.add_subparsers(required=True)
    for study in (intents, imagenet, long):
        part = parts.add_parser(study.__name__)
        part.set_defaults(study=study)
        if study is long:
            part.add_argument("--requests", type=int, default=1_000_000)
            continue
        part.add_argument("data", type=Path)
        part.add_argument("--runs", type=int, default=5)
        if study is intents:
            part.add_argument("minilm", type=Path, help="a download of Xenova/all-MiniLM-L6-v2")
            part.add_argument("--peer", type=Path, help="a Python that has jevstiller==0.5.3")
            part.add_argument("--out", type=Path, default=Path("autopilot-study"))
    args = parser.parse_args()
    args.study(args)


if __name__ == "__main__":
    main()

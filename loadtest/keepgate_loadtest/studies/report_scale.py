"""Time and memory of `keepgate report` as synthetic records grow to a million rows.

Each report runs in a process of its own and also writes its HTML page. Each size is twice the one
before, so linear growth shows as at most twice the time.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keepgate.records.write import Block, write_records

SHAPES = {
    "classes.csv": "confidence, prediction, label, cloud_prediction, slice and one more column",
    "classes.jsonl": "the same",
    "logits.npz": "ten logits, label and slice",
    "logits.csv": "the same",
    "calls.csv": "confidence, slice, and calls as prediction and label, 6,400 distinct",
}
_BLOCK_ROWS = 50_000


def _blocks(shape: str, rows: int) -> Iterator[Block]:
    rng = np.random.default_rng(0)
    for start in range(0, rows, _BLOCK_ROWS):
        size = min(_BLOCK_ROWS, rows - start)
        confidence = rng.beta(4, 1, size)
        right = rng.random(size) < confidence**1.3
        label = rng.integers(0, 6400 if shape == "calls" else 1000, size)
        prediction = np.where(right, label, label + 1)
        block: dict[str, Any] = {"slice": [f"camera-{n}" for n in rng.integers(0, 8, size)]}
        if shape == "logits":
            logits = rng.normal(0, 3, (size, 10)).astype(np.float32)
            yield block | {
                "logits": logits,
                "label": (logits + rng.gumbel(0, 1.3, (size, 10))).argmax(1),
            }
        elif shape == "calls":
            calls = [
                [{"name": f"tool_{n // 100}", "arguments": {"value": n % 100}}] for n in range(6401)
            ]
            answers = {
                "prediction": [calls[n] for n in prediction],
                "label": [calls[n] for n in label],
            }
            yield block | answers | {"confidence": confidence}
        else:
            yield block | {
                "confidence": confidence,
                "prediction": prediction,
                "label": label,
                "cloud_prediction": np.where(rng.random(size) < 0.9, label, label + 1),
                "length": rng.integers(1, 200, size),
            }


def _write(path: Path, rows: int) -> None:
    write_records(path, _blocks(path.stem, rows))


def measure(path: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak megabytes of one report."""
    command = [sys.executable, "-m", "keepgate", "report", str(path), "--html", f"{path}.html"]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"keepgate report failed on {path.name}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="the largest size")
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: all")
    args = parser.parse_args()
    sizes = [args.rows // 4, args.rows // 2, args.rows]
    print("| File | Rows | Seconds | CPU seconds | Peak MB | CPU time, over the size before |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for shape in args.shape or SHAPES:
            path, before = Path(folder) / shape, None
            for rows in sizes:
                # A child starts with its parent's peak memory, so the parent must stay small.
                writer = multiprocessing.Process(target=_write, args=(path, rows))
                writer.start()
                writer.join()
                seconds, cpu, megabytes = measure(path)
                growth = "" if before is None else f"{cpu / before:.2f}×"
                cells = f"{seconds:.1f} | {cpu:.1f} | {megabytes:.0f} | {growth}"
                print(f"| {shape} | {rows:,} | {cells} |", flush=True)
                before = cpu
            path.unlink()


if __name__ == "__main__":
    main()

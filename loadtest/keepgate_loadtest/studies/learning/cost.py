"""What `learn` costs beside the embedding alone, and what it does to a gateway that is serving."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from keepgate.core.errors import KeepgateError
from keepgate.core.parsing import to_json
from keepgate_loadtest.bench.wrk import Load
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.studies.learning.real_data import embedding_keys, read_intents
from keepgate_loadtest.studies.learning.trial import new_config, send
from keepgate_models import ModelSettings, load_model

_BATCH, _BURST_SECONDS = 64, 2


def _start(config: Path, *flags: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "keepgate", "learn", "-c", str(config), "--source", "cloud"]
    return subprocess.Popen([*command, "--target", "0.1", *flags], stdout=subprocess.DEVNULL)


def _learn(config: Path, *flags: str) -> tuple[float, int]:
    """Seconds from its start to its exit, and its peak memory in bytes."""
    began = time.perf_counter()
    _, status, usage = os.wait4(_start(config, *flags).pid, 0)
    if status:
        raise KeepgateError("`keepgate learn` certified no head, so the run is void")
    return time.perf_counter() - began, usage.ru_maxrss * 1024


def _embed(settings: ModelSettings, texts: list[str]) -> float:
    """Seconds, without starting Python or loading the model."""
    model, began = load_model(settings), time.perf_counter()
    for start in range(0, len(texts), _BATCH):
        model.run([model.prepare(text) for text in texts[start : start + _BATCH]])
    return time.perf_counter() - began


def measure(data: Path, minilm: Path, count: int) -> Iterator[list[str]]:
    rows = read_intents(data)
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))[:count]]
    texts, edge = [row["text"] for row in rows], embedding_keys(minilm)
    with TemporaryDirectory() as name:
        folder = Path(name)
        config = new_config(folder, edge)
        send(config, texts, [row["intent"] for row in rows])
        # A second config on the same ledger, to which every row is still new.
        (again := folder / "again.yaml").write_bytes(config.read_bytes())
        alone = _embed(ModelSettings.model_validate(edge), texts)
        seconds, memory = _learn(config, "--write")
        yield ["time", f"{alone:.1f} s to embed", f"{seconds:.1f} s", f"{seconds / alone:.2f} ×"]
        yield ["peak memory", "", f"{memory / 1e6:.0f} MB", ""]

        bodies = [to_json({"input": text}) for text in texts[:1000]]
        with ChildGateway(config) as gateway:
            load = Load(
                f"{gateway.url}/v1/predict", bodies, 1, {"Content-Type": "application/json"}
            )
            load.run(1, folder)
            quiet = [load.run(_BURST_SECONDS, folder).p99 for _ in range(4)]
            busy = []
            with _start(again) as learning:
                while learning.poll() is None:
                    busy.append(load.run(_BURST_SECONDS, folder).p99)
        usual, during = statistics.median(quiet), statistics.median(busy)
        for what, p99 in (("median", during), ("worst", max(busy))):
            ratio = f"{p99 / usual:.2f} ×"
            yield [
                f"serving p99, {what} burst",
                f"{usual * 1e3:.1f} ms",
                f"{p99 * 1e3:.1f} ms",
                ratio,
            ]

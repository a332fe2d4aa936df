"""Recorded answers of Llama 1B to 405B, replayed through the chat endpoint.

    python -m keepgate_loadtest.studies.chat_replay llm-triviaqa.csv llm-mmlu.csv

Each file has `answer_1b`, `confidence_1b`, `correct_1b` and `cost_1b`, and the same for 3b, 8b,
70b and 405b. `tune` sees a random half of the rows. The other half is sent to a gateway whose
edge and cloud are mock servers that say what the file says.
"""

import argparse
import asyncio
import contextlib
import csv
import io
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from keepgate.cli.main import main as keepgate
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.studies.faulty_cloud import Behaviour, FaultyCloud, Received, reply

SIZES, CLOUD = ("1b", "3b", "8b", "70b"), "405b"
TARGETS = (0.05, 0.1)
_IN_FLIGHT = 16

Rows = list[dict[str, str]]


def _completion(text: str, chances: dict[str, float]) -> dict[str, Any]:
    top = [{"token": t, "logprob": math.log(max(p, 1e-300))} for t, p in chances.items()]
    logprobs = {"content": [top[0] | {"top_logprobs": top}]}
    message = {"role": "assistant", "content": text}
    return {"choices": [{"message": message, "finish_reason": "stop", "logprobs": logprobs}]}


def _replaying(rows: Rows) -> Behaviour:
    """A question is its row's number, and a model's name is its size."""

    async def behave(call: Received, writer: asyncio.StreamWriter) -> None:
        asked = json.loads(call.body)
        row, size = rows[int(asked["messages"][0]["content"])], asked["model"]
        answer, sure = row[f"answer_{size}"], float(row[f"confidence_{size}"])
        if len(asked["messages"]) > 1:
            await reply(_completion("yes", {"yes": sure, "no": 1 - sure}))(call, writer)
        else:
            await reply(_completion(answer, {answer: sure}))(call, writer)

    return behave


def _tune(config: Path, name: str, rows: Rows, size: str, target: float) -> dict[str, Any]:
    records = config.with_name("records.csv")
    lines = (f"{row[f'confidence_{size}']},{row[f'correct_{size}']}\n" for row in rows)
    records.write_text("confidence,correct\n" + "".join(lines))
    options = ["-c", str(config), "--model", name, "--target", str(target), "--write", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        keepgate(["tune", str(records), *options])
    found: dict[str, Any] = json.loads(printed.getvalue())
    return found


async def _kept(url: str, name: str, numbers: list[int]) -> list[bool]:
    turns = asyncio.Semaphore(_IN_FLIGHT)

    async def ask(number: int) -> bool:
        body = {"model": name, "messages": [{"role": "user", "content": str(number)}]}
        async with turns:
            response = await client.post(f"{url}/v1/chat/completions", json=body)
        return bool(response.raise_for_status().headers["X-Keepgate-Outcome"] == "kept")

    async with httpx.AsyncClient(timeout=300, trust_env=False) as client:
        return await asyncio.gather(*map(ask, numbers))


def _figures(rows: Rows, size: str, kept_rows: list[bool]) -> dict[str, float]:
    def column(name: str) -> Any:
        return np.array([float(row[name]) for row in rows])

    kept = np.array(kept_rows)
    right, cloud_right = column(f"correct_{size}"), column(f"correct_{CLOUD}")
    spent = column(f"cost_{size}").sum() + column(f"cost_{CLOUD}")[~kept].sum()
    return {
        "kept": kept.mean(),
        "kept error": 1 - right[kept].mean() if kept.any() else math.nan,
        "saved": 1 - spent / column(f"cost_{CLOUD}").sum(),
        "right": np.where(kept, right, cloud_right).mean(),
        "cloud alone": cloud_right.mean(),
    }


def study(rows: Rows, folder: Path) -> dict[tuple[str, float], dict[str, float] | None]:
    """By edge size and target. None where `tune` refused."""
    order = np.random.default_rng(0).permutation(len(rows)).tolist()
    tuning, unseen = order[: len(rows) // 2], order[len(rows) // 2 :]
    # TriviaQA's file, the one with questions, holds self-verification.
    method = "verify" if "question" in rows[0] else "tokens"
    names = {f"{size}-{target}": (size, target) for size in SIZES for target in TARGETS}
    found: dict[tuple[str, float], dict[str, float] | None] = dict.fromkeys(names.values())
    with FaultyCloud(_replaying(rows)) as server:
        url = server.url.removesuffix("/predict")
        cascades = {
            name: {
                "edge": {"chat": {"url": url, "model": size, "confidence": method}},
                "cloud": {"kind": "openai", "url": url, "openai": {"model": CLOUD}},
                "policy": {"high": "never"},
            }
            for name, (size, _) in names.items()
        }
        (config := folder / "keepgate.yaml").write_text(json.dumps({"cascades": cascades}))
        seen = [rows[number] for number in tuning]
        certified = [name for name in names if _tune(config, name, seen, *names[name])["feasible"]]
        with ChildGateway(config) as gateway:
            for name in certified:
                kept = asyncio.run(_kept(gateway.url, name, unseen))
                found[names[name]] = _figures([rows[n] for n in unseen], names[name][0], kept)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    for path in parser.parse_args().files:
        with path.open(newline="", encoding="utf-8-sig") as stream:
            rows = list(csv.DictReader(stream))
        print(f"{path.name}: {len(rows) // 2:,} rows to tune on, of {len(rows):,}")
        with tempfile.TemporaryDirectory() as folder:
            for (size, target), figures in study(rows, Path(folder)).items():
                shown = ", ".join(f"{name} {each:.1%}" for name, each in (figures or {}).items())
                print(f"  {size} at {target:.0%}: {shown or 'cannot be met'}", flush=True)


if __name__ == "__main__":
    main()

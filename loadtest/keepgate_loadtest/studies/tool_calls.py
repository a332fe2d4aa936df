"""Measure the bundled tool caller, and the demo's thresholds, on requests that it never saw.

    python -m keepgate_loadtest.studies.tool_calls --data FOLDER [--write] [--records FILE]

Only the calibration part is tuned on, and the figures are from the test part. Without `--write`,
the shipped calibrator and thresholds are measured as they are.
"""

import argparse
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.stats import binomtest

from keepgate.cascade.edge import load_edge
from keepgate.config.load import load_config
from keepgate.core.errors import KeepgateError
from keepgate.core.policy import Reason, decide
from keepgate.data.read import read_records
from keepgate.kinds.judging import grade
from keepgate.kinds.tool_calls import ToolCalls
from keepgate.offline.replay import evidence_of
from keepgate_calibrators.metrics import reliability
from keepgate_loadtest.demo import tools
from keepgate_loadtest.demo.tools import cloud_model
from keepgate_loadtest.studies.images import run_command
from keepgate_models import ModelError
from keepgate_models.toolcaller.home_requests import DataError, Request, load_requests

TEMPLATE = """\
# The tools demo's policy, from `keepgate tune --target 0.1 --write`
# on requests that the model was not trained on. A target of 0.05 cannot be certified on them.
edge:
  model: home-tools.onnx
  task: tools
  catalog: home-tools.catalog.json
policy:
  high: never  # keep the edge answer at or above this calibrated confidence
  low: never  # serve it at or above this when the cloud cannot answer
  # These spend money or speak for the user, so the edge alone never decides them.
  always_escalate: [email_sendemail, social_post, takeaway_order, transport_ticket]
guard:
  limit: 0.1  # the error budget of kept answers
"""


def score(config: Path, requests: Sequence[Request], records: Path, sliced: bool = False) -> None:
    """`keepgate score`. Slices come from the labels, so records for tuning must have none."""
    rows = (
        {"input": request.text, "label": request.label}
        | ({"slice": request.scenario, "words": len(request.text.split())} if sliced else {})
        for request in requests
    )
    examples = config.with_name("examples.jsonl")
    examples.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_command("score", "-c", config, examples, "-o", records)


def rebuild(calibration: Sequence[Request], destination: Path) -> str:
    """Write the config and its calibrator. Returns tune's report."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        config, records = folder / "keepgate.yaml", folder / "records.jsonl"
        tools.copy_model(folder)
        config.write_text(TEMPLATE)
        score(config, calibration, records)
        report = run_command("tune", records, "--target", "0.1", "-c", config, "--write")
        destination.mkdir(exist_ok=True)
        for stale in destination.glob("calibrator-*.json"):
            stale.unlink()
        for file in config, *folder.glob("calibrator-*.json"):
            shutil.copy(file, destination)
    return report


def _share(name: str, hits: NDArray[np.bool_]) -> str:
    count = int(hits.sum())
    low, high = binomtest(count, len(hits)).proportion_ci()
    return f"{name}: {hits.mean():.1%} ({count} of {len(hits)}; {low:.1%} to {high:.1%})"


def _accuracy(name: str, answers: Sequence[Any], test: Sequence[Request]) -> list[str]:
    results = [
        grade(ToolCalls(), answer, row.label) for answer, row in zip(answers, test, strict=True)
    ]
    in_scope = np.array([row.tool is not None for row in test])
    tool = np.array([result.correct_tool for result in results])
    call = np.array([result.correct for result in results])
    return [
        _share(f"{name}, tool-level", tool[in_scope]),
        _share(f"{name}, full-call", call[in_scope]),
        _share(f'{name}, "no tool" when out of scope', call[~in_scope]),
        _share(f"{name}, full-call on all requests", call),
    ]


def measure(config_path: Path, test: Sequence[Request]) -> list[str]:
    config, path = load_config(config_path), config_path.with_name("test.jsonl")
    score(config_path, test, path)
    records = read_records(path)
    assert records.predictions is not None
    evidence = evidence_of(records, load_edge(config))
    reasons, right = decide(config.policy, evidence), records.correct
    kept = reasons == Reason.CONFIDENT
    lines = _accuracy("edge", records.predictions, test)
    for name, confidence in ("raw", evidence.raw_confidence), ("calibrated", evidence.confidence):
        for bins in 10, 15:
            curve = reliability(confidence, right, bins)
            lines.append(
                f"full-call ECE, {name}, {bins} bins: {curve.ece:.3f} "
                f"(noise alone gives {curve.noise_floor:.3f})"
            )
    lines += [_share("kept", kept), _share("kept error", ~right[kept])]
    lines.append(_share("error in an outage", ~right[reasons <= Reason.UNCERTAIN]))

    answers = cloud_model().run([row.text for row in test]).predictions
    cloud = np.array(
        [grade(ToolCalls(), a, row.label).correct for a, row in zip(answers, test, strict=True)]
    )
    wins, losses = int((cloud & ~right).sum()), int((right & ~cloud).sum())
    return [
        *lines,
        *_accuracy("cloud", answers, test),
        f"only the cloud is right on {wins}, only the edge on {losses} "
        f"(sign test, p = {binomtest(wins, wins + losses).pvalue:.2g})",
        _share("as served, full-call", np.where(kept, right, cloud)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True, help="holds both data sets")
    parser.add_argument("--write", action="store_true", help="rebuild the shipped files first")
    parser.add_argument(
        "--records", type=Path, help="write raw records of both held-out parts, for `report`"
    )
    args = parser.parse_args()
    try:
        requests = sorted(load_requests(args.data), key=lambda row: row.text)
        calibration = [row for row in requests if row.part == "calibration"]
        test = [row for row in requests if row.part == "test"]
        if all(row.tool for row in test) or (args.write and not any(r.tool for r in calibration)):
            raise DataError(f"{args.data} must hold all of both data sets; see the model's card")
        if args.write:
            print(rebuild(calibration, tools.SHIPPED))
        with TemporaryDirectory() as folder:
            config = tools.write_gateway_config(Path(folder), None)
            print("\n".join(measure(config, test)))
            if args.records:
                score(config, calibration + test, args.records, sliced=True)
    except (DataError, KeepgateError, ModelError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

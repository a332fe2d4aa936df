"""A small detector at the edge and a large one as the cloud, on PASCAL VOC 2007's test frames.

Each line of the file has the `truth`, and the `small` and `large` detectors' boxes. Every other
frame goes to `tune`. The rest go through a cascade, and only they are reported.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from keepgate import Cascade, CloudAnswer, CloudRequest
from keepgate.kinds.boxes.kind import Boxes
from keepgate_models.settings import BoxSettings

Frame = dict[str, Any]

GOALS = [
    ("presence", 0.08, ()),
    ("presence", 0.05, ()),
    ("presence", 0.08, ("--max-miss", "person=0.1")),
    ("count", 0.08, ()),
    ("frame", 0.08, ()),
]


class RecordedCloud:
    def __init__(self, frames: list[Frame]) -> None:
        self._frames = frames

    async def ask(self, request: CloudRequest) -> CloudAnswer:
        return CloudAnswer(self._frames[int(request.input_json)]["large"])


def run(
    frames: list[Frame], boxes: dict[str, Any], target: float, flags: tuple[str, ...] = ()
) -> dict[str, float | None]:
    """`kept` and the figures that follow it are None if the goal cannot be met."""
    seen, unseen = frames[::2], frames[1::2]
    kind = Boxes(BoxSettings(**boxes))

    def right(answers: list[Any]) -> np.ndarray:
        pairs = zip(answers, unseen, strict=True)
        return np.array([kind.judge(kind.read(a), kind.read(f["truth"])) for a, f in pairs])

    small, large = (right([frame[name] for frame in unseen]) for name in ("small", "large"))
    figures = {"small": float(small.mean()), "large": float(large.mean())}
    with TemporaryDirectory() as folder:
        config, records = Path(folder, "keepgate.yaml"), Path(folder, "records.jsonl")
        edge = {"task": "boxes", "boxes": boxes}
        config.write_text(json.dumps({"edge": edge, "policy": {"high": "never"}}, indent=1))
        rows = ({"prediction": frame["small"], "label": frame["truth"]} for frame in seen)
        records.write_text("\n".join(map(json.dumps, rows)))
        tune = ["tune", str(records), "-c", str(config), "--target", str(target), "--write", *flags]
        tuned = subprocess.run([sys.executable, "-m", "keepgate", *tune], capture_output=True)
        if tuned.returncode == 3:
            return {**figures, "kept": None}
        tuned.check_returncode()
        with Cascade(config, cloud=RecordedCloud(unseen)) as cascade:
            replies = [
                cascade.predict(index, edge={"prediction": frame["small"]})
                for index, frame in enumerate(unseen)
            ]
    kept = np.array([reply.outcome == "kept" for reply in replies])
    has_one = np.array([bool(kind.names(kind.read(frame["truth"]))) for frame in unseen])
    said_none = np.array([not kind.names(reply.edge.prediction) for reply in replies])
    return {
        **figures,
        "kept": float(kept.mean()),
        "kept_error": float(1 - small[kept].mean()),
        "together": float(right([reply.prediction for reply in replies]).mean()),
        "overlooked": float((kept & said_none)[has_one].mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("detections", type=Path)
    frames = list(map(json.loads, parser.parse_args().detections.read_text().splitlines()))
    for question, target, flags in GOALS:
        figures = run(frames, {"question": question, "classes": ["person"]}, target, flags)
        shown = (f"{k} {'cannot be met' if v is None else f'{v:.1%}'}" for k, v in figures.items())
        print(question, f"at {target:.0%}", *flags, "->", ", ".join(shown), flush=True)


if __name__ == "__main__":
    main()

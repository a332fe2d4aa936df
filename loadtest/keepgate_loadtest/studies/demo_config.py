"""Rebuild the demo's calibrator and thresholds, then measure them on the test images.

    python -m keepgate_loadtest.studies.demo_config [--write] [--digits FILE]

Only the 5,000 held-out training images are tuned on. Without `--write`, the shipped files are
measured as they are.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec import structs

import keepgate
from keepgate.cascade.edge import load_edge
from keepgate.config.load import load_config
from keepgate.core.policy import Reason
from keepgate.offline.replay import reasons_for
from keepgate_loadtest.studies.images import edge_section, read_digits, run_command, score
from keepgate_models.bundled import model_path
from keepgate_models.fashion import DEBIAN_FOLDER, FashionSplit, load_fashion

SHIPPED = Path(keepgate.__file__).parent / "demo_files"
TUNE_FLAGS = ("--target", "0.05", "--novelty", "input")
EDGE = edge_section(model_path("fashion-relu"))
TEMPLATE = f"""\
# The demo's policy, from `keepgate tune {" ".join(TUNE_FLAGS)} --write`
# on 5,000 held-out Fashion-MNIST training images.
policy:
  high: never  # keep the edge answer at or above this calibrated confidence
  low: never  # serve it at or above this when the cloud cannot answer
guard:
  limit: 0.05  # the error budget of kept answers
"""


def rebuild(held_out: FashionSplit, destination: Path) -> str:
    """Write the config, without its `edge` section, and the calibrator. Returns tune's report."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        config, records = folder / "keepgate.yaml", folder / "records.npz"
        config.write_text(EDGE + TEMPLATE)
        score(config, held_out, records)
        report = run_command("tune", records, *TUNE_FLAGS, "-c", config, "--write")
        destination.mkdir(exist_ok=True)
        for stale in destination.glob("calibrator-*.json"):
            stale.unlink()
        shutil.copy(next(folder.glob("calibrator-*.json")), destination)
        (destination / config.name).write_text(config.read_text().removeprefix(EDGE))
    return report


def measure(
    files: Path, test: FashionSplit, digits: FashionSplit | None = None
) -> dict[str, dict[str, float]]:
    """What these files do to the test images, with the veto and without, the CNN as the cloud."""
    with TemporaryDirectory() as name:
        folder = Path(shutil.copytree(files, Path(name) / "demo"))
        path, cloud = folder / "keepgate.yaml", folder / "cloud.yaml"
        path.write_text(EDGE + path.read_text())
        cloud.write_text(edge_section(model_path("fashion-cnn")) + "policy: {high: 0}")
        fashion = score(path, test, folder / "test.npz")
        cloud_right = score(cloud, test, folder / "cloud.npz").correct
        foreign = digits and score(path, digits, folder / "digits.npz")
        config = load_config(path)
        vetoed = load_edge(config)
    assert vetoed.calibration is not None
    plain = replace(vetoed, calibration=structs.replace(vetoed.calibration, novelty=None))
    figures = {}
    for name, edge in (("with the veto", vetoed), ("without it", plain)):
        kept = reasons_for(fashion, edge, config.policy) == Reason.CONFIDENT
        figures[name] = {
            "kept": float(kept.mean()),
            "kept error": float(1 - fashion.correct[kept].mean()),
            "overall accuracy": float(np.where(kept, fashion.correct, cloud_right).mean()),
        }
        if foreign:
            reasons = reasons_for(foreign, edge, config.policy)
            figures[name]["digits kept"] = float(np.mean(reasons == Reason.CONFIDENT))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--write", action="store_true", help="rebuild the shipped files first")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the four IDX files")
    parser.add_argument("--digits", type=Path, help="an NPZ file of MNIST `images`")
    args = parser.parse_args()
    data = load_fashion(args.data)
    if args.write:
        print(rebuild(data.held_out, SHIPPED))
    digits = args.digits and read_digits(args.digits)
    for name, figures in measure(SHIPPED, data.test, digits).items():
        print(f"{name}: " + ", ".join(f"{what} {value:.2%}" for what, value in figures.items()))


if __name__ == "__main__":
    main()

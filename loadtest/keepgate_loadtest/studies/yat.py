"""Rebuild the study of a ReLU net and a Yat-kernel net on Fashion-MNIST, and go beyond it.

    cd models && python -m keepgate_loadtest.studies.yat DIGITS.npz

It needs PyTorch and the checkout's training recipes. Every net is exported to ONNX and measured
through `keepgate score`, the calibrators and `keepgate tune`. Everything is fitted on the 5,000
held-out images and measured on the 10,000 test images.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from keepgate.cascade.edge import load_edge
from keepgate.config.load import load_config
from keepgate.core.policy import Reason
from keepgate.data.records import Records
from keepgate.offline.replay import reasons_for
from keepgate_calibrators import Examples, ece, fit_calibrator, fit_novelty
from keepgate_calibrators.fitting import KINDS
from keepgate_calibrators.metrics import reliability, score_auroc
from keepgate_calibrators.parametric import Temperature
from keepgate_calibrators.scores import Bools, Floats
from keepgate_loadtest.studies.demo_config import TUNE_FLAGS
from keepgate_loadtest.studies.images import edge_section, read_digits, run_command, score
from keepgate_models.bundled import FASHION_LABELS
from keepgate_models.fashion import DEBIAN_FOLDER, Fashion, FashionSplit, load_fashion

Figure = tuple[str, float]
"""A name that ends in % marks a share."""

_RAW_THRESHOLD = 0.9


def measure(model: Path, data: Fashion, digits: FashionSplit) -> Iterator[Figure]:
    with TemporaryDirectory() as name:
        folder = Path(name)
        config = folder / "keepgate.yaml"
        config.write_text(edge_section(model) + "policy: {high: never}\n")
        held_out = score(config, data.held_out, folder / "held-out.npz")
        test = score(config, data.test, folder / "test.npz")
        foreign = score(config, digits, folder / "digits.npz")
        yield from _calibration(held_out, test)
        yield from _novelty(held_out, test, foreign)
        run_command("tune", folder / "held-out.npz", *TUNE_FLAGS, "-c", config, "--write")
        tuned = load_config(config)
        edge = load_edge(tuned)
    kept, digits_kept = (
        reasons_for(records, edge, tuned.policy) == Reason.CONFIDENT for records in (test, foreign)
    )
    yield from _kept_figures(
        "raw confidence from 0.9",
        test,
        test.confidence >= _RAW_THRESHOLD,
        foreign.confidence >= _RAW_THRESHOLD,
    )
    yield from _kept_figures("tuned", test, kept, digits_kept)
    yield "tuned: ECE %", ece(edge.evidence(test.scores).confidence, test.correct)


def _classes(records: Records) -> list[int]:
    return [FASHION_LABELS.index(label) for label in records.labels or ()]


def _calibration(held_out: Records, test: Records) -> Iterator[Figure]:
    assert test.scores.logits is not None
    probabilities = Temperature(1.0).probabilities(test.scores.logits)
    truth = np.eye(len(FASHION_LABELS))[_classes(test)]
    yield "accuracy %", float(test.correct.mean())
    yield "NLL", float(-np.log((probabilities * truth).sum(axis=1)).mean())
    yield "Brier", float(((probabilities - truth) ** 2).sum(axis=1).mean())
    examples = Examples.of(held_out.scores, held_out.correct, classes=_classes(held_out))
    yield "fitted T", Temperature.fit(examples).temperature
    for kind in (*KINDS, "auto"):
        bins = reliability(fit_calibrator(examples, kind).confidence(test.scores), test.correct)
        yield f"ECE after {kind} %", bins.ece
    yield "ECE of a perfect calibrator %", bins.noise_floor


def _novelty(held_out: Records, test: Records, foreign: Records) -> Iterator[Figure]:
    def auroc(familiar: Floats, foreign: Floats) -> float:
        values = np.concatenate([familiar, foreign])
        return score_auroc(values, np.arange(len(values)) >= len(familiar))

    yield "foreign AUROC, softmax", auroc(-test.confidence, -foreign.confidence)
    outputs = (f"output:{name}" for name in held_out.scores.outputs if name != "logits")
    for kind in ("max-logit", "energy", *outputs, "input"):
        veto = fit_novelty(held_out.scores, kind)
        yield f"foreign AUROC, {kind}", auroc(veto.score(test.scores), veto.score(foreign.scores))


def _kept_figures(name: str, test: Records, kept: Bools, digits_kept: Bools) -> Iterator[Figure]:
    yield f"{name}: kept %", float(kept.mean())
    yield f"{name}: kept error %", float(1 - test.correct[kept].mean())
    yield f"{name}: digits kept %", float(digits_kept.mean())


def _cell(name: str, values: list[float]) -> str:
    if not values:
        return ""
    mean, spread = np.mean(values), np.std(values)
    return (
        f"{mean:.2%} ± {spread * 100:.2f}" if name.endswith("%") else f"{mean:.3f} ± {spread:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("digits", type=Path, help="an NPZ file of the MNIST test `images`")
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the four IDX files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    try:
        import torch

        from training.fashion import export, train_relu, train_yat
    except ImportError as error:
        raise SystemExit(f"{error}: install torch and onnx, and run this in models/") from None
    # Sums depend on the number of threads, and so would the weights.
    torch.set_num_threads(1)
    data, digits = load_fashion(args.data), read_digits(args.digits)
    nets = {"ReLU": train_relu, "Yat": train_yat}
    table: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for net, train in nets.items():
        for seed in args.seeds:
            with TemporaryDirectory() as folder:
                export(train(data.train, seed), model := Path(folder) / "model.onnx")
                for name, value in measure(model, data, digits):
                    table[name][net].append(value)
    print(f"| Mean ± standard deviation over seeds | {' | '.join(nets)} |\n|---|---|---|")
    for name, row in table.items():
        print(f"| {name.removesuffix(' %')} | {' | '.join(_cell(name, row[n]) for n in nets)} |")


if __name__ == "__main__":
    main()

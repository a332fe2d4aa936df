"""Helpers that run keepgate's commands on a Fashion-MNIST model, as a user would."""

import contextlib
import io
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keepgate.cascade.edge import load_edge
from keepgate.cli.main import main as keepgate
from keepgate.config.load import load_config
from keepgate.data.read import read_records
from keepgate.data.records import Records
from keepgate_models.bundled import FASHION_LABELS
from keepgate_models.fashion import FashionSplit

DEVELOPMENT_DIGITS = 2000
"""The form of the input novelty score was chosen on the first digits, so they are left out."""


def edge_section(model: Path) -> str:
    edge = {"model": str(model.absolute()), "scores": "logits", "labels": FASHION_LABELS}
    return f"edge: {json.dumps(edge)}\n"


def run_command(*arguments: object) -> str:
    """Run a keepgate command in this process, and return what it printed."""
    output, problems = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(problems):
        code = keepgate([str(argument) for argument in arguments])
    if code:
        raise SystemExit(output.getvalue() + problems.getvalue())
    return output.getvalue()


def score(config: Path, split: FashionSplit, records: Path) -> Records:
    """`keepgate score`, and the records that it wrote."""
    with TemporaryDirectory() as folder:
        examples = Path(folder) / "examples.npz"
        np.savez(examples, input=split.pixels, label=np.array(FASHION_LABELS)[split.labels])
        run_command("score", "-c", config, examples, "-o", records)
    model = load_edge(load_config(config), calibrated=False).model
    return read_records(records, classes=model.labels if model else None)


def read_digits(path: Path) -> FashionSplit:
    """MNIST test images from an NPZ file. They have no Fashion class, so all get label 0."""
    with np.load(path) as arrays:
        images: NDArray[Any] = arrays["images"][DEVELOPMENT_DIGITS:]
    return FashionSplit(
        images.reshape(-1, 28, 28).astype(np.uint8), np.zeros(len(images), np.int64)
    )

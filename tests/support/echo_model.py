"""A model whose probabilities are its input, with inputs that make it misbehave."""

import time
from pathlib import Path

import numpy as np

from keepgate_models import InputError, ModelOutput

PLUGIN = f"{Path(__file__)}:EchoModel"


class EchoModel:
    fingerprint = "echo"
    labels = ("cat", "dog")

    def __init__(self, settings=None):
        self.batches = []

    def prepare(self, example):
        example = example.tolist() if isinstance(example, np.ndarray) else example
        if example == "unreadable":
            raise InputError("this input is unreadable; send two probabilities")
        return example

    def run(self, prepared):
        self.batches.append(len(prepared))
        if "crash" in prepared:
            raise RuntimeError("the kernel crashed")
        for example in prepared:
            # {"until": path} holds the model until that file exists.
            if isinstance(example, dict):
                Path(example["until"] + ".reached").touch()
                while not Path(example["until"]).exists():
                    time.sleep(0.01)
        rows = np.array([row if isinstance(row, list) else [1, 0] for row in prepared], dtype=float)
        predictions = [self.labels[index] for index in rows.argmax(axis=1)]
        return ModelOutput(predictions, rows.max(axis=1), np.log(rows.clip(1e-12)))

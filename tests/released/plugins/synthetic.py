"""A model and a cloud with nothing real behind them, on the released protocols."""

import json

import numpy as np

from keepgate import CloudAnswer, CloudFailure
from keepgate_models import InputError, ModelOutput


class Overconfident:
    """Its logits are twice its input."""

    fingerprint = "synthetic-overconfident"
    labels = ("cat", "dog", "owl")

    def __init__(self, settings):
        pass

    def prepare(self, example):
        if np.shape(example) != (3,):
            raise InputError("give three numbers")
        return np.asarray(example, dtype=float)

    def run(self, prepared):
        features = np.stack(prepared)
        odds = np.exp(2 * features)
        predictions = [self.labels[best] for best in features.argmax(1)]
        return ModelOutput(predictions, odds.max(1) / odds.sum(1), 2 * features, features)


class Echo:
    """Answers with the input's `cloud`, or fails without one."""

    def __init__(self, down=False):
        self.down = down

    async def ask(self, request):
        if self.down:
            raise CloudFailure("cloud_unreachable", "switched off")
        asked = json.loads(request.input_json)
        if "cloud" not in asked:
            raise CloudFailure("cloud_rejected", "the input names no answer")
        return CloudAnswer(asked["cloud"], confidence=0.9, input_tokens=20, output_tokens=5)

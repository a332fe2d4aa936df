"""A two-class model that decides at a probability other than one half."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from keepgate_models.classifier_outputs import sigmoid
from keepgate_models.loaded_model import LoadedModel
from keepgate_models.protocol import ModelError, ModelOutput
from keepgate_models.settings import ModelSettings

_INHERITED = (
    *("labels", "files", "inputs", "outputs", "batched", "steady", "gives_classes"),
    *("score_kind", "loaded_with", "takes_text"),
)


def with_cutoff(model: LoadedModel, settings: ModelSettings) -> LoadedModel:
    """Only for two classes. For `task: labels`, the answer kind applies the cut-offs."""
    if settings.task_needs.one_class and isinstance(settings.cutoff, float):
        return CutoffModel(model, settings.cutoff)
    return model


class CutoffModel(LoadedModel):
    """Gives no logits, because their readers take the top class for the answer."""

    def __init__(self, model: LoadedModel, cutoff: float) -> None:
        if (count := len(model.labels or ())) != 2:
            raise ModelError(
                f"edge.cutoff needs a model with two classes, and this one names {count}; remove "
                "it, or set edge.task: labels if several classes can apply at once"
            )
        vars(self).update({name: getattr(model, name) for name in _INHERITED})
        self._model, self._log_odds = model, np.log(cutoff / (1 - cutoff))
        self.fingerprint = hashlib.sha256(f"{model.fingerprint} {cutoff!r}".encode()).hexdigest()

    def example(self) -> Any:
        return self._model.example()

    def prepare(self, example: Any) -> Any:
        return self._model.prepare(example)

    def run(self, prepared: Sequence[Any]) -> ModelOutput:
        output, classes = self._model.run(prepared), self.labels or ()
        if output.logits is None and all(each is None for each in output.predictions):
            return output
        if output.logits is None:
            raise ModelError("edge.cutoff needs the model's logits; return them, or remove it")
        log_odds = output.logits[:, 1] - output.logits[:, 0]
        second = log_odds > self._log_odds
        predictions = [
            None if given is None else classes[chosen]
            for given, chosen in zip(output.predictions, second.tolist(), strict=True)
        ]
        confidence = sigmoid(np.where(second, log_odds, -log_odds))
        confidence[[each is None for each in predictions]] = np.nan
        return replace(output, predictions=predictions, confidence=confidence, logits=None)

"""From a classifier's output to predictions and raw confidence, always in float64."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keepgate_models.protocol import ModelError, ModelOutput
from keepgate_models.settings import ScoreKind
from keepgate_models.tensors import Array

# Exported probabilities stray a little past 0 and 1, and FP16 ones sum to 1 only roughly.
RANGE_SLACK = 1e-3
SUM_SLACK = 0.02
MIN_PROBABILITY = float(np.finfo(np.float32).smallest_subnormal)
"""Stands in for 0 under the logarithm, here and wherever probabilities are read from a file."""
# exp(-1000) is 0 in float64, so this gap stands in for a masked class's minus infinity.
_MASKED_GAP = 1000.0


@dataclass(frozen=True, slots=True)
class OutputReader:
    """How one model's outputs are read. This is decided at start, never per request."""

    output: str
    kind: ScoreKind | None
    """None if the output is the class itself, which needs a confidence output beside it."""
    labels: Sequence[Any] | None
    confidence_output: str | None = None
    independent: bool = False
    """Each class has its own sigmoid, so the probabilities need not sum to 1."""
    multi_label: bool = False
    """Any number of labels may apply. A prediction is then each one's probability, by name."""

    def read(self, outputs: Mapping[str, Array], features: Array | None) -> ModelOutput:
        """Rows whose scores make no sense get no prediction, and NaN for a confidence."""
        values = outputs[self.output]
        logits = failed = fault = None
        if self.kind is None:
            predictions, confidence = self._named(values.ravel().tolist()), np.empty(0)
        elif self.multi_label:
            predictions, failed = self._each_label(values)
            confidence = np.full(len(values), np.nan)
        else:
            scores = values.reshape(len(values), -1).astype(np.float64)
            convert = _from_logits if self.kind == "logits" else self._from_probabilities
            logits, confidence, failed = convert(scores)
            predictions = self._named(logits.argmax(1).tolist())
        if failed is not None:
            fault = self._explain(values[failed][0])
        if self.confidence_output:
            own = outputs[self.confidence_output].reshape(len(values)).astype(np.float64)
            confidence, unusable = own.clip(0, 1), ~is_fraction(own)
            if unusable.any():
                failed = unusable if failed is None else failed | unusable
                fault = fault or (
                    f"output {self.confidence_output!r} gave the confidence {own[unusable][0]:g}; "
                    "it must lie from 0 to 1, so export it with its sigmoid"
                )
        if failed is not None:
            predictions = [None if bad else p for p, bad in zip(predictions, failed, strict=True)]
            confidence[failed] = np.nan
            if logits is not None:
                logits[failed] = np.nan
        return ModelOutput(predictions, confidence, logits, features, outputs, fault)

    def _named(self, classes: list[Any]) -> list[Any]:
        labels = self.labels
        return classes if labels is None else [labels[index] for index in classes]

    def _each_label(self, values: Array) -> tuple[list[Any], Array | None]:
        scores = values.reshape(len(values), -1).astype(np.float64)
        scores = sigmoid(scores) if self.kind == "logits" else scores
        names = list(map(str, self.labels or range(scores.shape[1])))
        failed = ~np.logical_and.reduce(is_fraction(scores), 1)
        rows = [dict(zip(names, row, strict=True)) for row in scores.clip(0, 1).tolist()]
        return rows, failed if failed.any() else None

    def _from_probabilities(self, scores: Array) -> tuple[Array, Array, Array | None]:
        if scores.shape[1] == 1:
            scores = np.hstack([1 - scores, scores])
        valid = np.logical_and.reduce(is_fraction(scores), 1)
        scores = scores.clip(0, 1)
        if not self.independent:
            valid &= scores.sum(1) <= 1 + SUM_SLACK
        logits = np.log(np.maximum(scores, MIN_PROBABILITY))
        return logits, scores.max(1), None if valid.all() else ~valid

    def _explain(self, row: Array) -> str:
        if not np.isfinite(row).all():
            return f"output {self.output!r} holds NaN or infinity"
        shown = ", ".join(f"{value:.4g}" for value in np.ravel(row)[:5])
        remedy = "if these are logits, set edge.scores: logits"
        if is_fraction(row).all():
            remedy += ", and if several labels can apply at once, edge.task: labels"
        return (
            f"output {self.output!r} is declared as probabilities but holds "
            f"[{shown}{', ...' * (row.size > 5)}]; {remedy}"
        )


def sigmoid(logits: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-logits)))


def second_of_each_pair(pairs: Any) -> Array:
    """scikit-learn gives, for each label, every row's probabilities of no and of yes."""
    if any(np.shape(each)[1:] != (2,) for each in pairs):
        raise ModelError("a target has other than two classes; fit each label to 0 and 1")
    return np.column_stack([each[:, 1] for each in pairs])


def is_fraction(values: Array) -> Array:
    return (values >= -RANGE_SLACK) & (values <= 1 + RANGE_SLACK)


def _from_logits(logits: Array) -> tuple[Array, Array, Array | None]:
    if logits.shape[1] == 1:
        # A lone logit z is the pair (0, z): its softmax is the sigmoid.
        logits = np.hstack([np.zeros_like(logits), np.where(np.isinf(logits), np.nan, logits)])
    top, failed = np.maximum.reduce(logits, 1, keepdims=True), None
    if not np.isfinite(logits).all():
        broken = ~np.isfinite(top[:, 0])
        logits[broken] = top[broken] = 0
        logits = np.where(np.isneginf(logits), top - _MASKED_GAP, logits)
        failed = broken if broken.any() else None
    return logits, 1 / np.add.reduce(np.exp(logits - top), 1), failed

"""Labelled rows to fit a calibrator on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from keepgate_calibrators.checks import Bools, CalibrationError, check_rows
from keepgate_calibrators.scores import Floats, Scores

Index = NDArray[np.intp]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Examples:
    """Scores, and whether each answer was right. Build them with `Examples.of`."""

    scores: Scores
    correct: Bools
    weight: Floats
    """Inverse sampling chances."""
    classes: Index | None = None
    """The true class of each row, as a column of the logits; −1 where it is not one of them."""

    @classmethod
    def of(
        cls,
        scores: Scores,
        correct: ArrayLike,
        weight: ArrayLike | None = None,
        classes: ArrayLike | None = None,
    ) -> "Examples":
        _, right, weights = check_rows(scores.confidence, correct, weight)
        if not len(right):
            raise CalibrationError("there are no labelled rows to fit a calibrator on")
        return cls(
            scores, right, weights, None if classes is None else np.asarray(classes, np.intp)
        )

    def __len__(self) -> int:
        return len(self.correct)

    @property
    def evidence(self) -> Floats:
        """Weights that sum to the effective number of rows, so that priors keep their strength."""
        scaled: Floats = self.weight * (self.weight.sum() / (self.weight @ self.weight))
        return scaled

    def take(self, index: Index) -> "Examples":
        classes = None if self.classes is None else self.classes[index]
        scores = take_scores(self.scores, index)
        return Examples(scores, self.correct[index], self.weight[index], classes)


def take_scores(scores: Scores, index: Index) -> Scores:
    """The scores of some rows."""
    return Scores(
        confidence=scores.confidence[index],
        logits=None if scores.logits is None else scores.logits[index],
        predictions=_pick(scores.predictions, index),
        slices=_pick(scores.slices, index),
        features=None if scores.features is None else scores.features[index],
        outputs={name: values[index] for name, values in scores.outputs.items()},
    )


def _pick(values: Sequence[T] | None, index: Index) -> Any:
    return None if values is None else [values[row] for row in index.tolist()]

"""What may be asked of one class's boxes: when the answer is right, and how sure it is."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from keepgate.kinds.boxes.matching import match
from keepgate.kinds.boxes.reading import Box
from keepgate_models.settings import BoxSettings

Floats = NDArray[np.float64]


class BoxQuestion(ABC):
    def __init__(self, settings: BoxSettings) -> None:
        self._settings = settings

    @abstractmethod
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        """Whether the answer has too little, and whether it has too much."""

    def confidence(self, scores: Floats) -> float:
        """The chance of being right, if each box were real by a chance of its own.

        That chance is a half at `min_score`, where the user put the doubt, and runs straight to 0
        and to 1. It only has to rank frames: the calibrator makes it a probability.
        """
        cut = self._settings.min_score
        real = np.interp(scores, [0, cut, 1], [0, 0.5, 1])
        return self._chance(real, int((scores >= cut).sum()))

    @abstractmethod
    def _chance(self, real: Floats, answered: int) -> float: ...


class Presence(BoxQuestion):
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        return bool(label and not answer), bool(answer and not label)

    def _chance(self, real: Floats, answered: int) -> float:
        none = float(np.prod(1 - real))
        return 1 - none if answered else none


class Count(BoxQuestion):
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        surplus = len(answer) - len(label)
        if any(box.get("crowd") for box in label):
            found = match(answer, label, self._settings.iou)
            surplus = found.extra - found.missed
        return -surplus > self._settings.tolerance, surplus > self._settings.tolerance

    def _chance(self, real: Floats, answered: int) -> float:
        of_each_count = np.ones(1)
        for chance in real:
            of_each_count = np.convolve(of_each_count, [1 - chance, chance])
        slack = self._settings.tolerance
        return min(float(of_each_count[max(answered - slack, 0) : answered + slack + 1].sum()), 1.0)


class Frame(BoxQuestion):
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        found = match(answer, label, self._settings.iou)
        return found.missed > 0, found.extra > 0

    def _chance(self, real: Floats, answered: int) -> float:
        return float(np.prod(np.maximum(real, 1 - real)))


QUESTIONS: dict[str, type[BoxQuestion]] = {"presence": Presence, "count": Count, "frame": Frame}

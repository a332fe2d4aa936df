"""The ways to judge one class's boxes (presence, count, box by box), each with a confidence."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keepgate.kinds.boxes.reading import Box
from keepgate_calibrators.scores import Floats
from keepgate_models.detection.geometry import areas, intersections, ious
from keepgate_models.settings import BoxSettings


class Matching(NamedTuple):
    matched: int
    extra: int
    """Boxes of the answer that match nothing, and lie in no crowd."""
    missed: int


def match(answer: Sequence[Box], label: Sequence[Box], iou: float) -> Matching:
    """For one class. Strongest first, each box takes the free true box that it overlaps most."""
    found = _corners(sorted(answer, key=lambda box: -box.get("score", 1)))
    crowds = _corners([box for box in label if box.get("crowd")])
    # Reversed, since COCO gives a tie to the later box.
    singles = _corners([box for box in label if not box.get("crowd")])[::-1]
    free, extra = np.ones(len(singles), bool), 0
    for box in found:
        shares = ious(box, singles) * free
        if shares.max(initial=0) >= iou:
            free[shares.argmax()] = False
        elif not intersections(box, crowds).max(initial=0) >= iou * areas(box) > 0:
            extra += 1
    return Matching(int((~free).sum()), extra, int(free.sum()))


def _corners(boxes: Sequence[Box]) -> np.ndarray:
    """A box with no geometry overlaps nothing."""
    return np.array([box["box"] or (0, 0, 0, 0) for box in boxes], np.float64).reshape(-1, 4)


class BoxQuestion(ABC):
    def __init__(self, settings: BoxSettings) -> None:
        self._settings = settings

    @abstractmethod
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        """Whether the answer has too little, and whether it has too much."""

    def confidence(self, scores: Floats) -> float:
        """The probability that the answer is right, if the boxes were independently real.

        A box's probability of being real is linear in its score, from 0 through 0.5 at `min_score`
        to 1. The result only has to rank frames, since the calibrator corrects it.
        """
        cut = self._settings.min_score
        real = np.interp(scores, [0, cut, 1], [0, 0.5, 1])
        return self._probability_right(real, int((scores >= cut).sum()))

    @abstractmethod
    def _probability_right(self, real: Floats, answered: int) -> float: ...


class Presence(BoxQuestion):
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        return bool(label and not answer), bool(answer and not label)

    def _probability_right(self, real: Floats, answered: int) -> float:
        none = float(np.prod(1 - real))
        return 1 - none if answered else none


class Count(BoxQuestion):
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        surplus = len(answer) - len(label)
        if any(box.get("crowd") for box in label):
            found = match(answer, label, self._settings.iou)
            surplus = found.extra - found.missed
        return -surplus > self._settings.tolerance, surplus > self._settings.tolerance

    def _probability_right(self, real: Floats, answered: int) -> float:
        of_each_count = np.ones(1)
        for probability in real:
            of_each_count = np.convolve(of_each_count, [1 - probability, probability])
        slack = self._settings.tolerance
        return min(float(of_each_count[max(answered - slack, 0) : answered + slack + 1].sum()), 1.0)


class Frame(BoxQuestion):
    def faults(self, answer: Sequence[Box], label: Sequence[Box]) -> tuple[bool, bool]:
        found = match(answer, label, self._settings.iou)
        return found.missed > 0, found.extra > 0

    def _probability_right(self, real: Floats, answered: int) -> float:
        return float(np.prod(np.maximum(real, 1 - real)))


QUESTIONS: dict[str, type[BoxQuestion]] = {"presence": Presence, "count": Count, "frame": Frame}

"""Pair an answer's boxes with a label's, by the rules of COCO's evaluation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keepgate.kinds.boxes.reading import Box
from keepgate_models.detection.geometry import areas, intersections, overlaps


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
        shares = overlaps(box, singles) * free
        if shares.max(initial=0) >= iou:
            free[shares.argmax()] = False
        elif not intersections(box, crowds).max(initial=0) >= iou * areas(box) > 0:
            extra += 1
    return Matching(int((~free).sum()), extra, int(free.sum()))


def _corners(boxes: Sequence[Box]) -> np.ndarray:
    """A box with no geometry overlaps nothing."""
    return np.array([box["box"] or (0, 0, 0, 0) for box in boxes], np.float64).reshape(-1, 4)

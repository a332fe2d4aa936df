"""Arithmetic on boxes, each given as its corners: x1, y1, x2, y2."""

import numpy as np

from keepgate_models.tensors import Array


def from_centres(boxes: Array) -> Array:
    """From centre, width and height."""
    return np.hstack([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2])


def areas(boxes: Array) -> Array:
    return np.asarray(np.prod(boxes[..., 2:] - boxes[..., :2], axis=-1))


def intersections(box: Array, others: Array) -> Array:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    return np.asarray(sides.clip(0).prod(1))


def overlaps(box: Array, others: Array) -> Array:
    """Intersection over union, of one box with each of the others."""
    shared = intersections(box, others)
    union = areas(box) + areas(others) - shared
    return np.asarray(np.divide(shared, union, out=np.zeros(len(others)), where=union > 0))


def suppress(boxes: Array, classes: Array, iou: float, most: int) -> list[int]:
    """Of boxes sorted strongest first, those that no stronger one of their class overlaps."""
    kept: list[int] = []
    left = np.arange(len(boxes))
    while len(left) and len(kept) < most:
        first, left = left[0], left[1:]
        kept.append(int(first))
        left = left[
            (classes[left] != classes[first]) | (overlaps(boxes[first], boxes[left]) <= iou)
        ]
    return kept
